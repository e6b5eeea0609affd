"""The one table of formats: how each is recognised, and where its reader and writer are.

Both are imported only when they are needed, to keep start-up short.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ptreecli.formats.orbax import files as orbax
from ptreecli.formats.probe import Probe

if TYPE_CHECKING:
    from ptreecli.formats.checkpoint import Checkpoint
    from ptreecli.formats.writer import Writer


class Readable(NamedTuple):
    recognises: Callable[[Probe], object]
    reader: str

    def read(self, probe: Probe) -> Checkpoint:
        checkpoint: Checkpoint = _load(self.reader)(probe)
        return checkpoint


class Writable(NamedTuple):
    suffix: str
    writer: str

    def load(self) -> type[Writer]:
        writer: type[Writer] = _load(self.writer)
        return writer


def _load(name: str) -> Any:
    module, attribute = name.split(":")
    return getattr(importlib.import_module(f"ptreecli.formats.{module}"), attribute)


_ZARR_NODES = ("zarr.json", ".zgroup", ".zarray")
_MSGPACK_MAPS = [bytes([tag]) for tag in (*range(0x81, 0x90), 0xDE, 0xDF)]
_MODEL_FILES = ("model.safetensors", ".safetensors.index.json")
_MOST_ITEMS = 16


def _is_safetensors(probe: Probe) -> object:
    if probe.head is None:
        return probe.files_named(*_MODEL_FILES)
    return probe.is_named(".safetensors", *_MODEL_FILES) or probe.head[4:9] == b"\0\0\0\0{"


def _is_msgpack(probe: Probe | None) -> bool:
    return probe is not None and (probe.starts_with(*_MSGPACK_MAPS) or probe.head == b"\x80")


def _is_orbax(probe: Probe) -> object:
    if probe.holds(orbax.TREE_METADATA, orbax.STEP_METADATA, orbax.V1_MARKER):
        return True
    if not probe.holds(orbax.MSGPACK):
        return False
    # TensorFlow has a text file of the same name.
    structure = Probe.of(probe.location / orbax.MSGPACK)
    return structure is not None and (structure.head or b"\0")[0] >= 0x80


def _is_old_orbax_step(probe: Probe) -> object:
    """Before 0.6, nothing marked a folder of items as a step."""
    if probe.files or len(probe.folders) > _MOST_ITEMS:
        return False
    items = [item for name in probe.folders if (item := Probe.of(probe.location / name))]
    return any(map(_is_orbax, items)) and not any(i.holds(orbax.STEP_METADATA) for i in items)


def _is_json_item(probe: Probe) -> bool:
    names = probe.files - {orbax.COMMIT_MARKER}
    return not probe.folders and len(names) == 1 and names < {"metadata", "data.json", "metrics"}


def _holds_zarr_nodes(probe: Probe) -> bool:
    folders = sorted(probe.folders)[:_MOST_ITEMS]
    return probe.location.name.endswith(".zarr") and any(
        (probe.location / folder / name).span() for folder in folders for name in _ZARR_NODES
    )


# The first match wins.
CERTAIN = (
    Readable(_is_orbax, "orbax.reader:read"),
    Readable(lambda probe: probe.holds(*_ZARR_NODES), "zarr.reader:read"),
    Readable(lambda probe: probe.holds("manifest.ocdbt"), "zarr.reader:read_database"),
    Readable(_is_safetensors, "safetensors.reader:read"),
    Readable(lambda probe: probe.is_named(".msgpack") or _is_msgpack(probe), "msgpack_tree:read"),
    Readable(_holds_zarr_nodes, "zarr.reader:read"),
)

# For a folder that is none of those, and not a run of steps either.
LIKELY = (
    Readable(lambda probe: probe.files_named(".safetensors"), "safetensors.reader:read"),
    Readable(_is_old_orbax_step, "orbax.reader:read"),
    Readable(_is_json_item, "orbax.reader:read"),
)

WRITABLE = {
    "zarr": Writable(".zarr", "native.writer:ZarrWriter"),
    "ocdbt": Writable(".ocdbt", "native.writer:OcdbtWriter"),
    "orbax": Writable("", "orbax.writer:OrbaxWriter"),
    "safetensors": Writable(".safetensors", "safetensors.writer:SafetensorsWriter"),
}

UNWRITABLE_SUFFIXES = (
    *(".pt", ".pth", ".bin", ".ckpt", ".pkl", ".msgpack", ".npy", ".zip"),
    *(".gguf", ".onnx", ".h5", ".hdf5", ".keras", ".pb", ".tflite"),
)
