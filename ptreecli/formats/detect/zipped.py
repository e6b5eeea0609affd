"""Tells the checkpoints that come as zip archives apart, by the names of their members."""

from __future__ import annotations

from ptreecli.errors import FormatError
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.detect.table import ZARR_NODES
from ptreecli.storage.litter import is_litter
from ptreecli.storage.store import Location
from ptreecli.storage.zip import Archive


def read(probe: Probe) -> Checkpoint:
    file = probe.location
    archive = Archive(file.require())
    names = archive.members
    if any(name.partition("/")[2] == "data.pkl" for name in names):
        from ptreecli.formats.torch import reader as torch

        return torch.read_zipped(file, archive)
    if root := _zarr_root(archive.mount(file)):
        from ptreecli.formats.zarr.reader import read_hierarchy

        checkpoint = read_hierarchy(Checkpoint("zarr", file), root)
        checkpoint.details.append("zip")
        checkpoint.stored_bytes = file.size()
        return checkpoint
    if not names or any(name.endswith(".npy") for name in names):
        from ptreecli.formats.npz import reader as npz

        return npz.read_zipped(file, archive)
    for member in list(names.values())[:64]:
        member.locate()  # A name that is not recognised may be a damaged one.
    if "model.weights.h5" in names:
        from ptreecli.formats.common.unsupported import unsupported

        raise unsupported("Keras", file)
    hint = "If it holds a checkpoint's folder, unpack it first."
    raise FormatError("this zip archive is not a checkpoint", file=file, hint=hint)


def _zarr_root(top: Location) -> Location | None:
    """zarr-python puts the hierarchy at the top, and `zip -r` in a folder."""
    entries = [name for name in top.entries() or () if not is_litter(name)]
    candidates = [top, *(top / name for name in entries if len(entries) == 1)]
    return next((at for at in candidates if any((at / n).span() for n in ZARR_NODES)), None)
