"""Takes each process's own values through a merge and edits, which see only those of process 0.

They stay wherever the output has the very leaves that were saved, under the same names.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from ptreecli.errors import missing
from ptreecli.formats import processes
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.companions import Companion
from ptreecli.formats.contents import Contents
from ptreecli.formats.writer import Writer
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.limits import MAX_MANIFEST_BYTES, check_limit
from ptreecli.ops.convert.editing import Edited
from ptreecli.refusals import refuse
from ptreecli.tree.paths import Path

_HINT = "Leave such leaves out with `drop`. To give all those of process 0, allow this."


def with_own_values(
    edited: Edited, inputs: Sequence[Checkpoint], subtree: str | None, writer: type[Writer]
) -> Contents:
    holders = [each for each in inputs if any(map(processes.is_file, each.contents.files))]
    if not holders:
        return edited.contents
    contents = edited.contents.with_files({}, [*filter(processes.is_file, edited.contents.files)])
    if not (writer.holds_everything or processes.HOME in writer.guests):
        reason = "no room in this output, which has the values of process 0"
        return contents.leaving_out(["_PROCESS_*.json"], reason)
    kept: dict[Checkpoint, dict[Path, Path]] = {}
    count = 0
    for holder in holders:
        values, own_count = _values(holder, 0)
        moves = dict(_followed(holder, [*values], inputs, subtree, edited))
        if moves and count not in (0, own_count):
            message = (
                f"holds own values of {own_count} processes, and another input those of {count}"
            )
            refuse("process-values", message, file=holder.location, hint=_HINT)
        elif moves:
            kept[holder], count = moves, own_count
            if len(holders) == 1 and moves == dict(zip(values, values, strict=True)):
                files = holder.contents.files.items()
                return contents.with_files({k: x for k, x in files if processes.is_file(k)})
    joined, size = {}, 0
    for rank in range(count):
        own: dict[Path, Any] = {}
        for holder, moves in kept.items():
            own |= {moves[at]: x for at, x in _values(holder, rank)[0].items() if at in moves}
        size += len(data := processes.pack(own, count))
        check_limit("the size of the processes' values", size, MAX_MANIFEST_BYTES, holder.location)
        joined[processes.file_name(rank)] = Companion.of_bytes(data, processes.HOME)
    return contents.with_files(joined)


def _values(holder: Checkpoint, rank: int) -> tuple[dict[Path, Any], int]:
    file = holder.location / (name := processes.file_name(rank))
    if (companion := holder.contents.files.get(name)) is None:
        raise missing(file)
    check_limit("the size of a process's values", companion.data.size, MAX_MANIFEST_BYTES, file)
    return processes.unpack(companion.read(), file)


def _followed(
    holder: Checkpoint,
    paths: Sequence[Path],
    inputs: Sequence[Checkpoint],
    subtree: str | None,
    edited: Edited,
) -> Iterator[tuple[Path, Path]]:
    """Where each lies in the output, unless it was dropped, set or overwritten."""
    whole = holder.contents.unedited
    item = whole.tree if len(whole.items) > 1 == len(whole.tree) else ()  # See `name_items`.
    saved_as = {path: _name(Path.of((*item, *path.keys))) for path in paths}
    root = _name(Path.parse(whole.within(subtree or "")))
    # A subtree of a process's own value is all its own.
    names = {at: x[len(root) :] for at, x in saved_as.items() if x[: len(root)] == root[: len(x)]}
    saved, wanted = _parts(whole, {*saved_as.values()}), {*names.values()}
    given = {each: _parts(each.contents, wanted) for each in inputs}
    output = _parts(edited.contents, wanted)
    for path, name in names.items():
        dotted, now = Path.dotted(name[:-1]), output.get(name)
        is_set = any(each.covers(dotted) for each in edited.assigned)
        if is_set or name not in given[holder]:
            continue
        sources = [each for each in inputs if _is_same(given[each].get(name), now)]
        if sources and sources[-1] is not holder:
            continue
        if now and _is_same(saved.get(saved_as[path]), now):
            yield path, now[0]
        else:
            message = "is each process's own, and only that of process 0 would be edited or merged"
            refuse("process-values", message, file=holder.location, path=path, hint=_HINT)


_Part = tuple[Path, dict[str, Any]]
"""Where a node lies, and its leaves by their names below it."""


def _name(path: Path) -> str:
    """The same for the keys `a`, `b` and for the key `a.b`."""
    return "".join([f"{key}." for key in path.keys])


def _parts(contents: Contents, names: Container[str]) -> Mapping[str, _Part]:
    found: dict[str, _Part] = {}
    for path, leaf in contents.leaves:
        for head in (Path.of(path.keys[:n]) for n in range(len(path) + 1)):
            if (name := _name(head)) in names:
                found.setdefault(name, (head, {}))[1][_name(path)[len(name) :]] = leaf
    return found


def _is_same(one: _Part | None, other: _Part | None) -> bool:
    if not (one and other and one[1].keys() == other[1].keys()):
        return False
    pairs = [(x, other[1][name]) for name, x in one[1].items()]
    return all(
        x is y or (not isinstance(x, ArrayLeaf) and type(x) is type(y) and x == y) for x, y in pairs
    )
