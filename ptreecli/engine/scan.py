"""Reads arrays in parallel, part by part, for the jobs that write nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from ptreecli.engine.executor import Executor
from ptreecli.engine.sources import Arrays
from ptreecli.engine.steps import Advance, Part
from ptreecli.engine.tasks import TASK_BYTES, Piece, Task, group
from ptreecli.errors import blaming
from ptreecli.lazy.scratch import Scratch

Result = TypeVar("Result")
Visit = Callable[[Part, Scratch, Advance], Result]
VisitAll = Callable[[list[Part], Scratch, Advance], list[Result]]


def parts_of(arrays: Arrays) -> list[Part]:
    return [
        Part(path, leaf, window) for path, leaf in arrays for window in leaf.regions(TASK_BYTES)
    ]


def scan(parts: Sequence[Part], visit: Visit[Result], executor: Executor) -> list[Result]:
    """`visit(part, scratch, advance)` for each part. It reports its progress, at most a block of
    data apart, so that it can be interrupted."""
    return scan_together(parts, functools.partial(_visit_each, visit), executor)


def scan_together(
    parts: Sequence[Part], visit: VisitAll[Result], executor: Executor
) -> list[Result]:
    """As `scan`, but `visit` gets all the parts of a task, and must read them in order."""
    pieces = [Piece(part.size, part.leaf.pins(part.window, executor.block)) for part in parts]
    groups = group(pieces, remote=executor.remote)
    tasks = [
        Task(
            functools.partial(visit, [parts[place] for place in places]),
            sum([pieces[place].size for place in places]),
            max([parts[place].leaf.overhead for place in places]),
        )
        for places in groups
    ]
    results: dict[int, Result] = {}
    for places, found in zip(groups, executor.run(tasks), strict=True):
        results.update(zip(places, found, strict=True))
    return [results[place] for place in range(len(parts))]


def _visit_each(
    visit: Visit[Result], parts: list[Part], scratch: Scratch, advance: Advance
) -> list[Result]:
    results = []
    for part in parts:
        with blaming(part.path):
            results.append(visit(part, scratch, advance))
    return results
