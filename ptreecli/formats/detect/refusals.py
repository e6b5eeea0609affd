"""Explains why a location is not a checkpoint."""

from __future__ import annotations

import difflib
import re

from ptreecli.errors import FormatError, NotFoundError, PtreeError, damaged, truncated
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.common.unsupported import unsupported
from ptreecli.formats.detect.runs import find_run
from ptreecli.formats.detect.table import recognise
from ptreecli.storage.staging import SUFFIX
from ptreecli.storage.store import Location

_KNOWN = "ptree reads Orbax, zarr, safetensors, PyTorch, GGUF, npz and flax msgpack checkpoints."
_TENSORFLOW_FILES = (".pb", ".tflite", ".index", ".data-00000-of-00001")
_INNER_FILES = (
    *("_METADATA", "_CHECKPOINT_METADATA", "zarr.json", ".zarray", ".zgroup", ".ocdbt"),
    *(".metadata", ".distcp"),
)
_SIGNED_FILES = {".pt": "PyTorch", ".pth": "PyTorch", ".npz": "npz", ".npy": "npy", ".gguf": "GGUF"}
_SIGNATURES = {
    "HDF5": rb"\x89HDF",
    "TensorFlow": rb"....TFL3",
    "ONNX": rb"\x08[\x01-\x1f]\x12[\x01-\x3f][\w.-]{4}",  # A version, then the producer's name.
    "pickle": rb"\x80[\x02-\x05][^\x8a]",
    "gzip": rb"\x1f\x8b\x08",
}
_TAR_BLOCK = 512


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
    if probe.is_named(*_INNER_FILES):
        hint = f"Open the folder that holds it: {location.parent}"
        return FormatError("this is one file of a checkpoint", file=location, hint=hint)
    if name := _foreign_format(probe):
        return unsupported(name, location)
    if probe.head == b"":
        return truncated(location, 0, 1)
    for suffix, name in _SIGNED_FILES.items():
        if probe.is_named(suffix):
            return damaged("bad-metadata", f"the file does not start as {name} files do", location)
    if probe.head is not None:
        return FormatError("this file is of an unknown format", file=location, hint=_KNOWN)
    if not probe.files and not probe.folders:
        return FormatError("this folder is empty", file=location)
    inside = _checkpoints_inside(probe)
    hint = f"Did you mean {' or '.join(inside[:4])}?" if inside else _KNOWN
    return FormatError("this folder is not a checkpoint", file=location, hint=hint)


def _foreign_format(probe: Probe) -> str | None:
    for name, signature in _SIGNATURES.items():
        if re.match(signature, probe.head or b"", re.DOTALL):
            return name
    span = probe.location.span()
    if span and span.length >= _TAR_BLOCK and span.part(257, 5).read() == b"ustar":
        return "tar"
    if probe.is_named(".onnx"):
        return "ONNX"
    if probe.is_named(*_TENSORFLOW_FILES) or probe.files_named(*_TENSORFLOW_FILES):
        return "TensorFlow"
    return None


def _checkpoints_inside(probe: Probe) -> list[str]:
    """Also looks further down, where the Hub's cache and Lightning keep them."""
    folder = probe.location
    for name in probe.folders & {"snapshots", "lightning_logs"}:
        folder = probe.location / name
    found = []
    for name in sorted(folder.entries() or ())[:32]:
        name += "/checkpoints" * (folder.name == "lightning_logs")
        try:
            inner = Probe.of(folder / name)
            if inner and (recognise(inner, certain=True) or find_run(inner)):
                found.append(str(inner.location))
        except PtreeError:
            continue
    return found
