"""Reads arrays in parallel, part by part, for the jobs that write nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.windows import extents
from ptreecli.engine.executor import Executor
from ptreecli.engine.sources import Arrays
from ptreecli.engine.steps import Advance, Part
from ptreecli.engine.tasks import TASK_BYTES, Piece, Task, group
from ptreecli.errors import blaming
from ptreecli.lazy.scratch import Scratch

Result = TypeVar("Result")
Visit = Callable[[Part, Scratch, Advance], Result]
VisitRows = Callable[[list[Part], Scratch], list[Result]]

_SMALL = 4096  # Elements. With fewer, the calls into numpy take longer than the arithmetic.
_BATCH = 1 << 15


def parts_of(arrays: Arrays) -> list[Part]:
    return [
        Part(path, leaf, window) for path, leaf in arrays for window in leaf.regions(TASK_BYTES)
    ]


def scan(
    parts: Sequence[Part],
    visit: Visit[Result],
    executor: Executor,
    visit_rows: VisitRows[Result] | None = None,
) -> list[Result]:
    """`visit(part, scratch, advance)` for each part. It reports its progress, at most a block of
    data apart, so that it can be interrupted.

    `visit_rows(parts, scratch)`, if given, takes small arrays of one type and shape all at once.
    """
    pieces = [Piece(part.size, part.leaf.pins(part.window, executor.block)) for part in parts]
    groups, teams = group(pieces, remote=executor.remote, is_local=executor.is_local)
    tasks = [
        Task(
            functools.partial(_visit_all, [parts[place] for place in places], visit, visit_rows),
            sum([pieces[place].size for place in places]),
            max([parts[place].leaf.overhead for place in places]),
            teams.get(places[0]),
        )
        for places in groups
    ]
    results: dict[int, Result] = {}
    for places, found in zip(groups, executor.run(tasks), strict=True):
        results.update(zip(places, found, strict=True))
    return [results[place] for place in range(len(parts))]


def _visit_all(
    parts: list[Part],
    visit: Visit[Result],
    visit_rows: VisitRows[Result] | None,
    scratch: Scratch,
    advance: Advance,
) -> list[Result]:
    results: dict[int, Result] = {}
    alike: dict[tuple[Hashable, ...], list[int]] = {}
    most = min(_BATCH, scratch.block // 16)
    for n, (path, leaf, window) in enumerate(parts):
        if visit_rows and leaf.size < min(_SMALL, most):
            kind = window, leaf.element, *[each.element for each in leaf.inputs]
            alike.setdefault(kind, []).append(n)
        else:
            with blaming(path):
                results[n] = visit(parts[n], scratch, advance)
    for places in alike.values():
        count = most // parts[places[0]].leaf.size
        for at in range(0, len(places), count):
            assert visit_rows
            batch = [parts[n] for n in places[at : at + count]]
            results.update(zip(places[at : at + count], visit_rows(batch, scratch), strict=True))
            advance(len(batch) * batch[0].size)
    return [results[n] for n in range(len(parts))]


def read_rows(parts: Sequence[Part], scratch: Scratch) -> Array:
    """A matrix with a row for each of these parts, which have one type and shape."""
    rows = np.empty((len(parts), *extents(parts[0].window)), parts[0].leaf.dtype)
    for n, (path, leaf, window) in enumerate(parts):
        with blaming(path):
            leaf.fill(window, rows[n, ...], scratch)
    return rows.reshape(len(parts), -1)
