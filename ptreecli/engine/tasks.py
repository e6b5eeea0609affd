"""Tasks, and how small pieces of work are grouped into them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from ptreecli.engine.steps import Advance
from ptreecli.lazy.elementwise import Loss
from ptreecli.lazy.scratch import Scratch
from ptreecli.lazy.team import Shared, Team
from ptreecli.units import MiB

TASK_BYTES = 16 * MiB
_MOST_PIECES = 512
_MOST_BATCHED = 32_768  # Each commit leaves a file, with a new copy of part of the index.
_MOST_REMOTE_PIECES = 4  # Each costs a round trip, so they are better spread over threads.
_MOST_REMOTE_BATCHED = 64  # The commit of a batch costs several.


class Performed(NamedTuple):
    result: Any
    losses: Counter[Loss]


class Task(NamedTuple):
    """`run` can be pickled, and run twice. It needs `overhead` bytes beyond its scratch. The
    tasks of one `team` run together, and share what they work out."""

    run: Callable[[Scratch, Advance], Any]
    size: int
    overhead: int = 0
    team: int | None = None

    def perform(
        self, allowance: int, spill_folder: str | None, advance: Advance, team: Team | None = None
    ) -> Performed:
        with Scratch(allowance, spill_folder, team) as scratch:
            return Performed(self.run(scratch, advance), scratch.losses)


class Piece(NamedTuple):
    """What grouping needs to know of a piece of work. Only those of one `kind` share a task."""

    size: int
    pins: Iterable[Hashable] = ()
    kind: Hashable = None
    is_batched: bool = False


def group(
    pieces: Sequence[Piece], *, remote: bool, is_local: bool
) -> tuple[list[list[int]], dict[int, int]]:
    """The indices of the pieces of each task, in order, and the team of each piece that has one."""
    groups, teams = [], dict[int, int]()
    for indices in _group(pieces, remote):
        split = []
        if is_local and len(indices) > 1 and sum(pieces[n].size for n in indices) > TASK_BYTES:
            bound = [
                [pin for pin in pieces[n].pins if not isinstance(pin, Shared)] for n in indices
            ]
            loose = [pieces[n]._replace(pins=pins) for n, pins in zip(indices, bound, strict=True)]
            split = _group(loose, remote)
        if len(split) > 1:
            groups += [[indices[n] for n in each] for each in split]
            teams.update(dict.fromkeys(indices, indices[0]))
        else:
            groups.append(indices)
    return groups, teams


def _group(pieces: Sequence[Piece], remote: bool) -> list[list[int]]:
    """Pieces with a common pin stay together, whatever their size; others fill handy tasks."""
    leaders = list(range(len(pieces)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    first_user: dict[Hashable, int] = {}
    for index, piece in enumerate(pieces):
        for pin in piece.pins:
            leaders[leader(index)] = leader(first_user.setdefault((piece.kind, pin), index))
    bound: dict[int, list[int]] = {}
    for index in range(len(pieces)):
        bound.setdefault(leader(index), []).append(index)

    groups: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for indices in bound.values():
        kind, size = pieces[indices[0]].kind, sum(pieces[index].size for index in indices)
        most = _MOST_REMOTE_PIECES if remote else _MOST_PIECES
        if pieces[indices[0]].is_batched:
            most = _MOST_REMOTE_BATCHED if remote else _MOST_BATCHED
        members, filled = filling.get(kind, ([], 0))
        if not members or filled + size > TASK_BYTES or len(members) >= most:
            groups.append(members := [])
            filled = 0
        members += indices
        filling[kind] = members, filled + size
    return groups
