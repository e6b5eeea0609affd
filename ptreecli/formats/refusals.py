"""Explains why a location is not a checkpoint."""

from __future__ import annotations

import difflib

from ptreecli.errors import FormatError, NotFoundError, PtreeError
from ptreecli.formats.probe import Probe
from ptreecli.formats.table import CERTAIN
from ptreecli.storage.staging import SUFFIX
from ptreecli.storage.store import Location, truncated

_KNOWN = "ptree reads Orbax, zarr, safetensors, PyTorch, npz and flax msgpack checkpoints."
_TENSORFLOW_FILES = (".pb", ".tflite", ".keras", ".index", ".data-00000-of-00001")
_INNER_FILES = ("_METADATA", "_CHECKPOINT_METADATA", "zarr.json", ".zarray", ".zgroup", ".ocdbt")


def not_found(location: Location) -> NotFoundError:
    siblings = location.parent.entries() or {}
    near = difflib.get_close_matches(location.name, siblings, 1, 0.7)
    hint = f"Did you mean {location.parent / near[0]}?" if near else None
    if f".{location.name}{SUFFIX}" in siblings:
        hint = "A ptree command that writes it is at work, or was cut off: run that one again."
    if location.name in siblings:
        return NotFoundError("is a broken link, or neither a file nor a folder", file=location)
    return NotFoundError("no such file or folder", file=location, hint=hint)


def unrecognised(probe: Probe) -> PtreeError:
    location = probe.location
    if name := _foreign_format(probe):
        message = f"this is a {name} file, and that format is not supported"
        return FormatError(message, file=location, hint=_KNOWN)
    if probe.is_named(*_INNER_FILES):
        hint = f"Open the folder that holds it: {location.parent}"
        return FormatError("this is one file of a checkpoint", file=location, hint=hint)
    if probe.head == b"":
        return truncated(location, 0, 1)
    if probe.head is not None:
        return FormatError("this file is of an unknown format", file=location, hint=_KNOWN)
    if not probe.files and not probe.folders:
        return FormatError("this folder is empty", file=location)
    inside = _checkpoints_inside(probe)
    hint = f"Did you mean {' or '.join(inside[:4])}?" if inside else _KNOWN
    return FormatError("this folder is not a checkpoint", file=location, hint=hint)


def _foreign_format(probe: Probe) -> str | None:
    if probe.starts_with(b"GGUF"):
        return "GGUF"
    if probe.starts_with(b"\x89HDF"):
        return "HDF5"
    if probe.is_named(".onnx"):
        return "ONNX"
    if probe.is_named(*_TENSORFLOW_FILES) or probe.files_named(*_TENSORFLOW_FILES):
        return "TensorFlow"
    return None


def _checkpoints_inside(probe: Probe) -> list[str]:
    """Also looks into `snapshots`, for the root of a model in the Hub's cache."""
    folder = probe.location / "snapshots" if "snapshots" in probe.folders else probe.location
    found = []
    for name in sorted(folder.entries() or ())[:32]:
        try:
            inner = Probe.of(folder / name)
            if inner and any(readable.recognises(inner) for readable in CERTAIN):
                found.append(str(inner.location))
        except PtreeError:
            continue
    return found
