"""Writes what Orbax restores, in its old and new interfaces, with or without a target."""

from __future__ import annotations

import base64
import json
import re
import time
from collections.abc import Collection, Sequence
from typing import Any

from ptreecli.engine.steps import Put, Session, Step
from ptreecli.errors import UsageError
from ptreecli.formats import processes
from ptreecli.formats.common.documents import parsing
from ptreecli.formats.contents import Contents
from ptreecli.formats.orbax import files
from ptreecli.formats.orbax.shardings import ON_FIRST_DEVICE, record_of
from ptreecli.formats.orbax.step import as_step
from ptreecli.formats.writer import WriteOptions, Writer
from ptreecli.formats.zarr.layout import V3_METADATA
from ptreecli.formats.zarr.steps import ArrayPlan, database_session
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.memory import as_leaf
from ptreecli.storage.destination import Destination
from ptreecli.storage.ocdbt import MANIFEST
from ptreecli.tree.branches import open_node
from ptreecli.tree.nodes import Record, describe
from ptreecli.tree.paths import Key, Path
from ptreecli.tree.stored import leaves

# tensorstore, through which Orbax reads, lacks these.
_UNREADABLE = ("uint2", "uint4", "float6_e2m3fn", "float6_e3m2fn", "float8_e4m3")
_RESERVED = {name.casefold() for name in (*files.OWN_FILES, files.ARRAY_METADATA, MANIFEST)}
_FOLDER_NAME = re.compile(r"(?!\.)[^\x00-\x1f/\\]+(?<!\.__lock)")
_OTHER_FORMAT = "Leave it out with `drop`, or write zarr."


class OrbaxWriter(Writer):
    home = "orbax"
    guests = (processes.HOME,)

    def __init__(self, contents: Contents, options: WriteOptions) -> None:
        # Another format's step, converted into a folder that is named as the manager's are.
        if options.name.isdigit() and contents.sources and self.home not in contents.layout:
            contents = as_step(contents)
        self._contents, self._keeps_handlers = contents, options.keep_sharding
        carried = [key for key, file in contents.files.items() if file.home == self.home]
        self._other_items = {key.partition("/")[0] for key in carried}
        self._trees = {
            name: _Tree(name, prefix, item, options)
            for name, (prefix, item) in _items(contents, self._other_items).items()
        }
        self.steps = [(each.session, step) for each in self._trees.values() for step in each.chunks]
        self.steps += [(Session(), put) for each in self._trees.values() for put in each.side_files]
        for name, attachment in contents.attachments.items():
            if not all(map(_FOLDER_NAME.fullmatch, (name, attachment.file))) or name in self._trees:
                raise UsageError(f"the attachment {name!r} cannot be an Orbax item of that name")
            put = Put(f"{name}/{attachment.file}", json.dumps(attachment.value).encode())
            self.steps.append((Session(), put))
        taken = {*self._trees, *contents.attachments, *carried}
        for name in sorted(self._other_items):
            if name in taken or not _FOLDER_NAME.fullmatch(name) or name.casefold() in _RESERVED:
                raise UsageError(f"two Orbax items would be named {name!r}", hint=_OTHER_FORMAT)

    def begin(self, output: Destination) -> None:
        # It lists the items, so a step that lacks one of them never passes for whole.
        (output / files.STEP_METADATA).write(self._step_metadata(None))

    def finish(self, output: Destination, results: Sequence[Any]) -> None:
        nesting = len(self._trees) == 1 and self._contents.layout.get("torch")
        for name, tree in self._trees.items():
            metadata = tree.metadata | ({files.NESTING: nesting} if nesting else {})
            (output / name / files.TREE_METADATA).write(json.dumps(metadata).encode())
        (output / files.STEP_METADATA).write(self._step_metadata(time.time_ns()))
        if "" not in self._trees:
            (output / files.V1_MARKER).write(b"")
        unmarked = {
            n for n in self._other_items if f"{n}/{files.COMMIT_MARKER}" not in self._contents.files
        }
        for name in sorted(
            {"", *self._trees, *self._contents.attachments, *unmarked}, reverse=True
        ):
            (output / name / files.COMMIT_MARKER).write(b"Checkpoint commit was successful\n")

    def _step_metadata(self, commit_time: int | None) -> bytes:
        handlers = {name: each.handler for name, each in self._contents.attachments.items()}
        original = self._contents.layout.get("orbax", {})
        handlers |= {name: original.get(name) for name in sorted(self._other_items)}
        for name, tree in self._trees.items():
            is_kept = self._keeps_handlers and tree.handler == files.TREE_HANDLER
            handlers[name] = (is_kept and original.get(name)) or tree.handler
        handlers = {name: handler for name, handler in handlers.items() if handler}
        document = {
            "item_handlers": handlers.get("", handlers),
            "metrics": {},
            "performance_metrics": {},
            "init_timestamp_nsecs": commit_time or time.time_ns(),
            "commit_timestamp_nsecs": commit_time,
            "custom_metadata": dict(self._contents.metadata),
        }
        # A step that is written again in its place keeps its times, by which Orbax removes steps.
        earlier = self._contents.layout.get(files.STEP_METADATA, {}) if commit_time else {}
        return json.dumps(
            document | earlier | {"item_handlers": document["item_handlers"]}
        ).encode()


def _items(contents: Contents, others: Collection[str]) -> dict[str, tuple[Path, Any]]:
    """Each item's place in `tree`, and its own tree. The name is empty for a flat checkpoint."""
    names = [name for name in contents.items if _FOLDER_NAME.fullmatch(name)]
    branch = open_node(tree := contents.tree)
    parts = branch.children if branch and len(names) > 1 else {}
    # Edits may have renamed, added or removed some of the items.
    if parts.keys() & names and all(_FOLDER_NAME.fullmatch(str(name)) for name in parts):
        return {str(name): (Path(name), item) for name, item in parts.items()}
    if len(names) == 1:
        return {names[0]: (Path(), tree)}
    return {"state" if contents.attachments or others else "": (Path(), tree)}


class _Tree:
    def __init__(self, item: str, prefix: Path, tree: Any, options: WriteOptions) -> None:
        self._prefix, self._entries = prefix, dict[str, Any]()
        self._arrays: dict[str, tuple[Path, ArrayLeaf]] = {}
        self._strings: dict[str, Any] = {}
        if (branch := open_node(tree)) and not branch.children:
            raise UsageError("Orbax cannot hold an empty tree", path=prefix)
        positions = _Positions(tree)
        for path, leaf in leaves(tree):
            self._add(path, leaf, positions)
        folder = item and item + "/"
        plain = _fit_folders(list(self._arrays))
        self.session = Session() if plain else database_session(item, options.budget)
        plans = [
            ArrayPlan(path, leaf, (folder if plain else "") + name, options, self.session)
            for name, (path, leaf) in self._arrays.items()
        ]
        self.chunks: list[Step] = []
        for plan in plans:
            document = json.dumps(plan.layout.to_json()).encode()
            self.chunks += [*plan.steps(), Put(plan.key(V3_METADATA), document)]
        shardings, described = {}, []
        for plan in plans:
            within = plan.path.keys[len(prefix) :]
            with parsing(plan.path.quoted(), "record of its sharding"):
                sharding = options.keep_sharding and record_of(plan.leaf)
            if plan.leaf.facts.prng_impl:  # Without a sharding, a key comes back as plain words.
                sharding = sharding or ON_FIRST_DEVICE
            if sharding:
                shardings[base64.urlsafe_b64encode(str(Path(*within)).encode()).decode()] = sharding
                value = self._entries[repr(tuple(map(str, within)))]["value_metadata"]
                value["value_type"] = "jax.Array"
                described.append(_array_record(plan, prefix))
        documents = {
            files.STRINGS: self._strings,
            f"{files.ARRAY_METADATA}/process_0": described and {"array_metadatas": described},
            files.SHARDINGS: shardings,
        }
        self.side_files = [
            Put(folder + name, json.dumps(document).encode())
            for name, document in documents.items()
            if document
        ]
        self.handler = files.PYTREE_HANDLER if self._strings else files.TREE_HANDLER
        self.metadata = {
            "tree_metadata": self._entries,
            "use_ocdbt": not plain,
            "use_zarr3": True,
            files.FILL_FLAG: True,
            "custom_metadata": None,
        }

    def _add(self, path: Path, leaf: Any, positions: _Positions) -> None:
        full, name = Path(*self._prefix, *path), str(path)
        if name != name.encode(errors="replace").decode():
            raise UsageError("Orbax cannot hold a name that is not valid Unicode", path=full)
        kind = _value_type(leaf, full)
        if kind == "string":
            self._add_string(name, leaf, full)
        elif kind in ("np.ndarray", "scalar"):
            array = as_leaf(leaf)
            other, _ = self._arrays.setdefault(files.array_folder(name), (full, array))
            if other is not full:
                raise _collision(full, other.quoted())
        entry_name = repr(tuple(map(str, path.keys)))
        if entry_name in self._entries:
            raise _collision(full, "a key that prints alike")
        stored = kind in ("np.ndarray", "scalar", "string")
        is_fixed = isinstance(leaf, ArrayLeaf) and leaf.fixed and leaf.element.is_weight
        role = {files.FIXED_FLAG: True} if is_fixed else {}
        self._entries[entry_name] = {
            "key_metadata": [
                positions.segment(path.keys[:depth], key) for depth, key in enumerate(path.keys)
            ],
            "value_metadata": {"value_type": kind, "skip_deserialize": not stored, **role},
        }

    def _add_string(self, name: str, value: str, path: Path) -> None:
        if re.search(r"~(?![01])", name):
            message = "Orbax cannot hold a string whose name has a '~'"
            raise UsageError(message, path=path, hint=_OTHER_FORMAT)
        *parents, last = files.string_keys(name)
        holder = self._strings
        for key in parents:
            holder = holder.setdefault(key, {}) if isinstance(holder, dict) else holder
        if not isinstance(holder, dict) or last in holder:
            raise _collision(path, "another string")
        holder[last] = value


class _Positions:
    """Tells the members of lists and tuples from integer keys, which Orbax stores as strings."""

    def __init__(self, tree: Any) -> None:
        self._branches: dict[tuple[Key, ...], Any] = {(): open_node(tree)}

    def segment(self, parent: tuple[Key, ...], key: Key) -> dict[str, Any]:
        if parent not in self._branches:
            self._branches[parent] = open_node(self._branches[parent[:-1]].children[parent[-1]])
        if (kind := self._branches[parent].kind) in ("list", "tuple"):
            flag = {files.TUPLE_FLAG: True} if kind == "tuple" else {}
            return {"key": str(key), "key_type": files.POSITION, **flag}
        flag = {files.INTEGER_FLAG: True} if isinstance(key, int) else {}
        return {"key": str(key), "key_type": files.KEY, **flag}


def _value_type(leaf: Any, path: Path) -> str:
    if isinstance(leaf, ArrayLeaf):
        if leaf.element.name in _UNREADABLE:
            raise UsageError(f"Orbax cannot read {leaf.element}", path=path, hint=_OTHER_FORMAT)
        return "np.ndarray"
    if leaf is None or isinstance(leaf, Record):  # Orbax writes optax's empty states as None too.
        return "None"
    for kind, name in ((str, "string"), (dict, "Dict"), (list, "List"), (tuple, "Tuple")):
        if isinstance(leaf, kind):
            return name
    if isinstance(leaf, float | complex) or (isinstance(leaf, int) and -(2**63) <= leaf < 2**64):
        return "scalar"
    raise UsageError(f"Orbax cannot hold {describe(leaf)}", path=path, hint=_OTHER_FORMAT)


def _collision(path: Path, other: str) -> UsageError:
    message = f"Orbax would store this and {other} under one name"
    return UsageError(message, path=path, hint="Rename one with `rename`, or write zarr.")


def _fit_folders(names: list[str]) -> bool:
    """Whether each name can be a folder of its own, on any file system."""
    folded = {name.casefold() for name in names}
    fit = all(_FOLDER_NAME.fullmatch(name) and len(name.encode()) <= 200 for name in names)
    return fit and len(folded) == len(names) and folded.isdisjoint(_RESERVED)


def _array_record(plan: ArrayPlan, prefix: Path) -> dict[str, Any]:
    key_type = plan.leaf.facts.prng_impl
    record = {
        "param_name": str(Path(*plan.path.keys[len(prefix) :])),
        "write_shape": plan.layout.file,
        "chunk_shape": plan.layout.chunk,
        "ext_metadata": {"random_key_impl": key_type} if key_type else None,
    }
    return {"array_metadata": record}
