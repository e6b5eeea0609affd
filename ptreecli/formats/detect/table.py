"""The one table of formats: how each is recognised, and where its reader and writer are.

Both are imported only when they are needed, to keep start-up short.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ptreecli.formats.common.probe import Probe
from ptreecli.formats.folder import choice, names
from ptreecli.formats.orbax import files as orbax
from ptreecli.formats.torch import signs as torch

if TYPE_CHECKING:
    from ptreecli.formats.checkpoint import Checkpoint
    from ptreecli.formats.writer import Writer


class Sign(NamedTuple):
    """A way to recognise a format, and the reader for what it recognises.

    A sign that is not `certain` counts only for a folder that is no run of steps.
    """

    recognises: Callable[[Probe], object]
    reader: str
    certain: bool = True

    def read(self, probe: Probe) -> Checkpoint:
        checkpoint: Checkpoint = _load(self.reader)(probe)
        return checkpoint


class Format(NamedTuple):
    name: str
    signs: Sequence[Sign]
    writer: str = ""
    suffix: str = ""  # An output of this name is in this format.
    options: Collection[str] = ()  # The options of an output that mean something in it.
    on_clusters: bool = False  # Many machines can write one output.
    more_suffixes: tuple[str, ...] = ()  # These name it too, but other kinds of file have them.

    def is_named_by(self, name: str) -> bool:
        return name.endswith((self.suffix or "/", *self.more_suffixes))

    def load_writer(self) -> type[Writer]:
        writer: type[Writer] = _load(self.writer)
        return writer


def _load(name: str) -> Any:
    module, attribute = name.split(":")
    return getattr(importlib.import_module(f"ptreecli.formats.{module}"), attribute)


ZARR_NODES = ("zarr.json", ".zgroup", ".zarray")
_MSGPACK_MAPS = [bytes([tag]) for tag in (*range(0x81, 0x90), 0xDE, 0xDF)]
_MOST_ITEMS = 16
_CHUNKED = ("compress", "chunk_size", "mesh", "link", "keep_sharding")


def _is_zip(probe: Probe) -> bool:
    # The length of a safetensors header may spell the same bytes, and a .distcp is many zips.
    lookalike = probe.starts_with(b"PK\3\4\0\0\0\0{") or probe.is_named(".distcp")
    return probe.starts_with(b"PK\3\4", b"PK\5\6") and not lookalike


def _is_index(probe: Probe) -> bool:
    return probe.head is not None and bool(names.suffix_of_index(probe.location.name))


def _is_safetensors(probe: Probe) -> bool:
    if probe.head is None or torch.is_legacy_torch(probe):  # Whatever its name.
        return False
    return probe.is_named(".safetensors") or probe.head[4:9] == b"\0\0\0\0{"


def _is_msgpack(probe: Probe) -> bool:
    is_map = probe.starts_with(*_MSGPACK_MAPS) and not probe.starts_with(b"\x89HDF")
    return is_map or probe.head == b"\x80" or probe.is_named(".msgpack")


def _is_orbax(probe: Probe) -> object:
    if probe.holds(orbax.TREE_METADATA, orbax.STEP_METADATA, orbax.V1_MARKER):
        return True
    if not probe.holds(orbax.MSGPACK):
        return orbax.is_merged_database(probe.files, probe.folders)
    # TensorFlow has a text file of the same name.
    structure = Probe.of(probe.location / orbax.MSGPACK)
    return structure is not None and (structure.head or b"\0")[0] >= 0x80


def _is_old_orbax_step(probe: Probe) -> object:
    """Before 0.6, nothing marked a folder of items as a step."""
    if probe.files or len(probe.folders) > _MOST_ITEMS:
        return False
    items = [item for name in probe.folders if (item := Probe.of(probe.location / name))]
    # An item with a mark of its own is a checkpoint, unless it lies where a manager looks for one.
    is_one_step = probe.folders == {"default"} or not any(
        i.holds(orbax.STEP_METADATA) for i in items
    )
    return is_one_step and any(map(_is_orbax, items))


def _is_json_item(probe: Probe) -> bool:
    names = probe.files - {orbax.COMMIT_MARKER}
    return not probe.folders and len(names) == 1 and names.issubset(orbax.JSON_ITEM_FILES)


def _is_zarr(probe: Probe) -> bool:
    if probe.holds(*ZARR_NODES):
        return True
    folders = sorted(probe.folders)[:_MOST_ITEMS]
    return probe.location.name.endswith(".zarr") and any(
        (probe.location / folder / name).span() for folder in folders for name in ZARR_NODES
    )


def _is_zero(probe: Probe) -> object:
    return torch.may_be_zero(probe) and _load("torch.zero:is_zero")(probe)


def _holds_numbered_ranks(probe: Probe) -> object:
    return torch.may_hold_numbered_ranks(probe) and _load("torch.reader:are_ranks")(probe)


# The first sign that matches wins.
FORMATS = (
    Format(
        "orbax",
        [
            Sign(_is_orbax, "orbax.reader:read"),
            Sign(_is_old_orbax_step, "orbax.reader:read", certain=False),
            Sign(_is_json_item, "orbax.reader:read", certain=False),
        ],
        "orbax.writer:OrbaxWriter",
        options=_CHUNKED,
        on_clusters=True,
    ),
    Format(
        "zarr",
        [Sign(_is_zarr, "zarr.reader:read")],
        "zarr.native.writer:ZarrWriter",
        ".zarr",
        _CHUNKED,
        on_clusters=True,
    ),
    Format(
        "ocdbt",
        [Sign(lambda probe: probe.holds("manifest.ocdbt"), "zarr.reader:read_database")],
        "zarr.native.writer:OcdbtWriter",
        ".ocdbt",
        _CHUNKED,
    ),
    Format("zip", [Sign(_is_zip, "detect.zipped:read")]),  # With PyTorch, npz or zarr inside.
    Format(
        "npz",
        [Sign(lambda probe: probe.starts_with(b"\x93NUMPY"), "npz.reader:read_arrays")],
        "npz.writer:NpzWriter",
        ".npz",
    ),
    Format(
        "safetensors",
        [
            Sign(torch.is_exported, "dcp.export:read"),
            Sign(_is_safetensors, "safetensors.reader:read"),
        ],
        "safetensors.writer:SafetensorsWriter",
        ".safetensors",
        ["max_shard_size"],
        on_clusters=True,
    ),
    Format("DeepSpeed", [Sign(_is_zero, "torch.zero:read")]),
    Format(
        "model folder",  # With safetensors, PyTorch or flax inside.
        [
            Sign(_is_index, "detect.models:read_index"),
            Sign(choice.is_model_folder, "detect.models:read"),
            Sign(choice.may_be_model_folder, "detect.models:read", certain=False),
        ],
    ),
    Format(
        "torch",
        [
            Sign(torch.is_legacy_torch, "torch.reader:read_legacy"),
            Sign(torch.is_unzipped_torch, "torch.reader:read_unzipped"),
            Sign(_holds_numbered_ranks, "torch.reader:read_ranks"),
            Sign(torch.holds_rank_files, "torch.reader:read_ranks", certain=False),
        ],
        "torch.writer:TorchWriter",
        ".pt",
        ["max_shard_size"],
        more_suffixes=(".pth", ".bin"),
    ),
    Format(
        "dcp",
        [
            Sign(lambda probe: probe.files_named(".distcp"), "dcp.reader:read"),
            Sign(lambda probe: probe.holds(".metadata"), "dcp.reader:read", certain=False),
        ],
    ),
    Format(
        "gguf",
        [
            Sign(lambda probe: probe.starts_with(b"GGUF"), "gguf.reader:read"),
            Sign(lambda probe: probe.files_named(".gguf"), "gguf.reader:read", certain=False),
        ],
        "gguf.writer:GgufWriter",
        ".gguf",
        on_clusters=True,
    ),
    Format("equinox", [Sign(lambda probe: probe.is_named(".eqx"), "npz.reader:read_arrays")]),
    Format("flax", [Sign(_is_msgpack, "flax:read")]),
)
WRITABLE = {format.name: format for format in FORMATS if format.writer}
UNWRITABLE_SUFFIXES = (
    *(".pt", ".pth", ".bin", ".ckpt", ".pkl", ".msgpack", ".npy", ".zip"),
    *(".gguf", ".onnx", ".h5", ".hdf5", ".keras", ".pb", ".tflite"),
)


def shard_reader(suffix: str) -> Callable[[Probe], Checkpoint]:
    readers = {names.SAFETENSORS: "safetensors.reader:read", names.FLAX: "flax:read_model"}
    reader: Callable[[Probe], Checkpoint] = _load(readers.get(suffix, "torch.reader:read_model"))
    return reader


def recognise(probe: Probe, *, certain: bool) -> Sign | None:
    signs = (sign for format in FORMATS for sign in format.signs if sign.certain == certain)
    return next((sign for sign in signs if sign.recognises(probe)), None)
