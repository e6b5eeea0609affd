"""Reads an npz archive as a tree, an npy file as one array, and an Equinox file as a list."""

from __future__ import annotations

from typing import Any

from ptreecli.errors import FormatError, trailing
from ptreecli.formats.checkpoint import DAMAGED, Checkpoint
from ptreecli.formats.common import flat
from ptreecli.formats.common.documents import parse_json
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.npz import header, walk_block
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.strided import audit_members
from ptreecli.limits import MAX_LEAVES, check_limit
from ptreecli.storage.parallel import ask_each
from ptreecli.storage.store import Location
from ptreecli.storage.zip import Archive
from ptreecli.tree.nodes import Opaque
from ptreecli.tree.paths import Path
from ptreecli.tree.stored import from_names
from ptreecli.units import MiB


def read_arrays(probe: Probe) -> Checkpoint:
    """Equinox writes a model's leaves as npy files, end to end, without their names."""
    checkpoint, file = Checkpoint("npy", probe.location), probe.location
    span, arrays = file.require(), list[Any]()
    checkpoint.stored_bytes, start = span.length, _read_settings(checkpoint, probe)
    while not arrays or header.starts_array(span.part(start, span.length - start)):
        check_limit("the number of arrays", len(arrays), MAX_LEAVES, file)
        leaf, length = header.read_first(checkpoint, span.part(start, span.length - start))
        arrays.append(leaf)
        start += length
    if start < span.length:
        raise trailing(file, span.length - start)
    checkpoint.tree = arrays[0]
    if len(arrays) > 1 or probe.is_named(".eqx"):
        checkpoint.format, checkpoint.tree = "equinox", arrays
    return checkpoint


def _read_settings(checkpoint: Checkpoint, probe: Probe) -> int:
    """Equinox's manual puts the hyperparameters first, as a line of JSON. Returns its length."""
    if not probe.starts_with(b"{"):
        return 0
    span = probe.location.require()
    line = span.part(0, min(span.length, MiB)).read().partition(b"\n\x93NUMPY")[0]
    checkpoint.update(metadata=parse_json(line, probe.location))
    return len(line) + 1


def read_zipped(file: Location, archive: Archive) -> Checkpoint:
    checkpoint = Checkpoint("npz", file)
    members = {name.removesuffix(header.SUFFIX): each for name, each in archive.members.items()}
    if len(members) < len(archive.members):
        raise FormatError("two members have the same name, but for .npy", file=file)

    if file.store.remote:
        archive.fetch_heads(file)

    def read_member(name: str) -> Any:
        member, path = members[name], Path(*name.split("."))
        with checkpoint.noting_faults(path):
            member.locate()
            if member.name.endswith(header.SUFFIX):
                return header.read(checkpoint, member.span(), path)
            return Opaque(f"a file of {member.size():,} bytes")
        return DAMAGED

    leaves = dict(zip(members, ask_each(file, read_member, members), strict=True))
    arrays = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, ArrayLeaf)}
    walk = None
    with checkpoint.noting_faults():
        walk = walk_block.read(checkpoint, archive)
    flat.set_tree(checkpoint, arrays, walk)
    if len(arrays) < len(leaves):
        checkpoint.tree = from_names(leaves)
    unread = [members[name] for name in leaves if name not in arrays]
    checkpoint.audit = lambda: audit_members(unread)
    checkpoint.stored_bytes = file.size()
    if any(member.is_compressed for member in members.values()):
        checkpoint.details.append("compressed")
    return checkpoint
