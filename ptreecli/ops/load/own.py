"""Gives a process of a job the values that it had for itself when the job was saved."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ptreecli.errors import missing
from ptreecli.formats import processes
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.companions import Companion
from ptreecli.frameworks.pieces import Process
from ptreecli.limits import MAX_MANIFEST_BYTES, check_limit
from ptreecli.refusals import refuse
from ptreecli.tree.branches import lookup
from ptreecli.tree.nodes import ABSENT
from ptreecli.tree.paths import Path, listing
from ptreecli.tree.surgery import graft_all


def take_own(
    checkpoint: Checkpoint, process: Process, subtree: str | None, wanted: Iterable[Path] | None
) -> None:
    """Put them in the checkpoint's tree. Only the paths `wanted` below `subtree` will be read."""
    found = _values(checkpoint, process.rank) or _values(checkpoint, 0)
    if found is None:
        return
    rank, values, count = found
    paths = [path for path in values if lookup(checkpoint.tree, path)[1] is not ABSENT]
    if count == process.of:
        if rank != process.rank:
            raise missing(checkpoint.location / processes.file_name(process.rank))
        checkpoint.tree = graft_all(checkpoint.tree, [(at, values[at]) for at in paths], True)
        return
    # By name, since a key may hold dots.
    root = _prefix(Path.parse(checkpoint.contents.within(subtree or "")))
    names = {root + _prefix(path) for path in wanted or ()}
    paths = [
        path
        for path in paths
        if (name := _prefix(path)).startswith(root) or root.startswith(name)
        if wanted is None or any(each.startswith(name) for each in names)
    ]
    if paths:
        refuse(
            "process-count",
            f"each of {count} processes saved its own {listing(paths, 5) or 'state'}, "
            f"but {process.of} are loading",
            hint="Pass process=(0, 1) to give all of them the values of process 0, "
            "and then seed each anew.",
        )


def _prefix(path: Path) -> str:
    return f"{path}." if path else ""


def _values(checkpoint: Checkpoint, rank: int) -> tuple[int, dict[Path, Any], int] | None:
    file = checkpoint.location / (name := processes.file_name(rank))
    companion = checkpoint.contents.files.get(name)
    if checkpoint.format == "orbax" and file.span():
        companion = Companion.of_file(file, processes.HOME)
    if companion is None:
        return None
    check_limit("the size of a process's values", companion.data.size, MAX_MANIFEST_BYTES, file)
    return rank, *processes.unpack(companion.read(), file)
