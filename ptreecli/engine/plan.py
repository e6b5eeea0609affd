"""A writer's steps as tasks, and what running them will take."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ptreecli.engine.executor import Executor
from ptreecli.engine.steps import Advance, Session, Step
from ptreecli.engine.tasks import Piece, Task, group
from ptreecli.errors import blaming
from ptreecli.lazy.scratch import Scratch
from ptreecli.storage.destination import Destination
from ptreecli.storage.store import Location


class Estimate(NamedTuple):
    """All in bytes, but for `tasks`. Each byte of an array is copied, encoded or linked."""

    copied: int
    encoded: int
    linked: int
    disk: int
    memory: int
    tasks: int
    resumed: int = 0  # What an earlier run had finished.


class Outcome(NamedTuple):
    """What a task returns: each step's result, and how far it wrote into each file. Files are
    named from the output on: `/w/c/0`, or the empty string if the output is one file."""

    results: list[Any]
    files: dict[str, int]
    errors: Mapping[str, Sequence[float]] = {}  # As in `Scratch.errors`.


class Plan:
    def __init__(
        self, steps: Sequence[tuple[Session, Step]], executor: Executor, target: Location
    ) -> None:
        self.steps, self._executor, self._store = steps, executor, target.store
        self.sizes = [sum([part.size for part in step.parts]) for _, step in steps]
        self.writes = [step.writes for _, step in steps]
        self._overheads = [step.overhead for _, step in steps]
        pieces = [
            Piece(size, step.pins(executor.block), session, bool(session.batch))
            for size, (session, step) in zip(self.sizes, steps, strict=True)
        ]
        self._groups, self._teams = group(
            pieces, remote=executor.remote, is_local=executor.is_local
        )
        late = {n for n, (_, s) in enumerate(steps) if s.parts and s.parts[0].leaf.is_byproduct}
        for indices in self._groups if late else ():
            indices.sort(key=late.__contains__)

    def groups(self, wanted: Callable[[int], bool]) -> list[list[int]]:
        """The indices of each task's steps, as far as they are wanted."""
        left = (list(filter(wanted, indices)) for indices in self._groups)
        return list(filter(None, left))

    def task(self, indices: Sequence[int], output: Destination) -> Task:
        session = self.steps[indices[0]][0]
        steps = [self.steps[index][1] for index in indices]
        run = functools.partial(_run_steps, session, steps, output)
        return Task(run, *self._needs(indices), self._teams.get(indices[0]))

    def estimate(self) -> Estimate:
        moved = dict.fromkeys(("copy", "encode", "link"), 0)
        for size, (_, step) in zip(self.sizes, self.steps, strict=True):
            moved[step.action] += size
        executor = self._executor
        needs = [
            min(executor.allowance, 2 * size) + overhead
            for size, overhead in map(self._needs, self._groups)
        ]
        largest = heapq.nlargest(executor.jobs, needs)
        memory = max(min(sum(largest), executor.budget), max(largest, default=0))
        disk = sum(self.writes)
        return Estimate(moved["copy"], moved["encode"], moved["link"], disk, memory, len(needs))

    def _needs(self, indices: Sequence[int]) -> tuple[int, int]:
        """The size of a task, and its overhead."""
        session, size = self.steps[indices[0]][0], sum([self.sizes[index] for index in indices])
        largest_file = max([self.writes[index] for index in indices])
        reading = max([self._overheads[index] for index in indices])
        if session.batch:  # It never holds more than the task writes.
            return size, reading + min(session.memory, 3 * size)
        return size, reading + self._store.write_buffer(largest_file, self._executor.budget)


def _run_steps(
    session: Session, steps: Sequence[Step], output: Destination, scratch: Scratch, advance: Advance
) -> Outcome:
    results, output = [], output._replace(written={})
    with session.open(output) as destination:
        for step in steps:
            with blaming(step.parts[0].path if step.parts else None):
                results.append(step.run(destination, scratch, advance))
            advance(0)
    start = len(output.location.key)
    files = {key[start:]: end for key, end in output.written.items()}
    return Outcome(results, files, scratch.errors)
