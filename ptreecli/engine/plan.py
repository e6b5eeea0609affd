"""A writer's steps as tasks, and what running them will take."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ptreecli.engine.executor import Executor
from ptreecli.engine.tasks import Piece, Task, group
from ptreecli.errors import blaming
from ptreecli.formats.scratch import Scratch
from ptreecli.formats.writer import Advance, Session, Step, Writer
from ptreecli.storage.store import Location


class Estimate(NamedTuple):
    """All in bytes, but for `tasks`. The first three split the arrays by how they get across."""

    copied: int
    encoded: int
    linked: int
    disk: int
    memory: int
    tasks: int


class Plan:
    def __init__(self, writer: Writer, executor: Executor, destination: Location) -> None:
        self.writer, self._executor = writer, executor
        self._write_buffer = destination.store.write_buffer
        self._sizes = [sum(part.size for part in step.parts) for _, step in writer.steps]
        pieces = [
            Piece(size, step.pins(executor.block), session)
            for size, (session, step) in zip(self._sizes, writer.steps, strict=True)
        ]
        self.groups = group(pieces, remote=executor.remote)
        """The places of each task's steps."""

    def tasks(self, output: Location) -> list[Task]:
        tasks = []
        for places in self.groups:
            session = self.writer.steps[places[0]][0]
            steps = [self.writer.steps[place][1] for place in places]
            size = sum(self._sizes[place] for place in places)
            reading = max((p.leaf.overhead for step in steps for p in step.parts), default=0)
            # A batch never holds more than the task writes.
            writing = min(session.memory, 3 * size) if session.batch else self._write_buffer
            run = functools.partial(_run_steps, session, steps, output)
            tasks.append(Task(run, size, reading + writing))
        return tasks

    def step_results(self, task_results: Sequence[Sequence[Any]]) -> list[Any]:
        results: list[Any] = [None] * len(self._sizes)
        for places, found in zip(self.groups, task_results, strict=True):
            for place, result in zip(places, found, strict=True):
                results[place] = result
        return results

    def estimate(self, output: Location) -> Estimate:
        moved = dict.fromkeys(("copy", "encode", "link"), 0)
        for size, (_, step) in zip(self._sizes, self.writer.steps, strict=True):
            moved[step.action] += size
        executor = self._executor
        needs = [min(executor.allowance, 2 * t.size) + t.overhead for t in self.tasks(output)]
        largest = sorted(needs, reverse=True)[: executor.jobs]
        memory = max(min(sum(largest), executor.budget), max(largest, default=0))
        disk = sum(step.writes for _, step in self.writer.steps)
        return Estimate(moved["copy"], moved["encode"], moved["link"], disk, memory, len(needs))


def _run_steps(
    session: Session, steps: Sequence[Step], output: Location, scratch: Scratch, advance: Advance
) -> list[Any]:
    results = []
    with session.open(output) as destination:
        for step in steps:
            with blaming(step.parts[0].path if step.parts else None):
                results.append(step.run(destination, scratch, advance))
            advance(0)
    return results
