"""The names and codes that Orbax uses on disk."""

from __future__ import annotations

from collections.abc import Collection

TREE_METADATA = "_METADATA"
STEP_METADATA = "_CHECKPOINT_METADATA"
STRINGS = "_strings.json"
SHARDINGS = "_sharding"
ARRAY_METADATA = "array_metadatas"
MSGPACK = "checkpoint"
DELETION_RECORD = "_CHECKPOINT_DELETION"
COMMIT_MARKER = "commit_success.txt"
JSON_ITEM_FILES = ("metadata", "data.json", "metrics")
V1_MARKER = "orbax.checkpoint"
OWN_FILES = (TREE_METADATA, STEP_METADATA, STRINGS, SHARDINGS, MSGPACK, COMMIT_MARKER, V1_MARKER)

POSITION, KEY = 1, 2
# Ours, beside a key's type. Orbax passes over them, and gives digits and a list instead.
INTEGER_FLAG, TUPLE_FLAG = "ptree_integer", "ptree_tuple"
FIXED_FLAG = "ptree_fixed"  # Ours too, beside the type of a floating array that is no weight.
NESTING = "ptree_torch"  # And in the metadata of a step's only tree, PyTorch's dictionaries.
FILL_FLAG = "store_array_data_equal_to_fill_value"
TREE_HANDLER = (
    "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
)
PYTREE_HANDLER = "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler"


def has_tree_parts(names: Collection[str], folders: Collection[str]) -> bool:
    """Whether a folder with these files and folders holds something that only a tree has."""
    databases = any(name.startswith("ocdbt.process_") for name in folders)
    return databases or ARRAY_METADATA in folders or STRINGS in names or SHARDINGS in names


def is_merged_database(names: Collection[str], folders: Collection[str]) -> bool:
    """Orbax merges the databases of its processes last, so this one lists all of the arrays."""
    return "manifest.ocdbt" in names and any(name.startswith("ocdbt.process_") for name in folders)


def array_folder(name: str) -> str:
    """Where the array of this name lies. Orbax's store ignores a final slash."""
    return name.removesuffix("/")


def string_keys(name: str) -> list[str]:
    """Where a string lies in the strings file: Orbax uses its name as a JSON Pointer, unescaped."""
    return [key.replace("~1", "/").replace("~0", "~") for key in name.split("/")]
