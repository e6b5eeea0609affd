"""Goes through the steps of a run, and past those that do not open."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ptreecli.errors import (
    ChangedError,
    DamageError,
    FormatError,
    NotFoundError,
    PtreeError,
    UsageError,
)
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.detect.examine import examine, examine_step, run_of
from ptreecli.formats.detect.runs import RunFolder
from ptreecli.ops.runs.history import History
from ptreecli.ops.runs.metrics import Criterion, Metrics, best_named_in, metrics_of
from ptreecli.refusals import refuse
from ptreecli.storage.parallel import REMOTE_REQUESTS, ask_each
from ptreecli.storage.store import Location, Stamp
from ptreecli.units import plural

UNREADABLE = (ChangedError, DamageError, FormatError, NotFoundError, UsageError)
StepChoice = int | str | None
"""A step's number, `min:METRIC` or `max:METRIC`, or None for the latest."""


class RunStep(NamedTuple):
    """`error` says why there is no `checkpoint`, or no `metrics`."""

    number: int
    location: Location
    checkpoint: Checkpoint | None
    metrics: Metrics
    error: PtreeError | None
    best: frozenset[str] = frozenset()  # The names of the steps that its trainer calls so.

    @property
    def is_unfinished(self) -> bool:
        return isinstance(self.error, DamageError) and self.error.code == "unfinished"


def run_at(location: Location) -> RunFolder:
    found = run_of(examine(location))
    if found is None:
        hint = "Name the folder that holds the steps."
        raise UsageError("is one checkpoint, and not a run", file=location, hint=hint)
    return found


def read_steps(run: RunFolder, numbers: Iterable[int]) -> Iterator[RunStep]:
    """A few at a time, since the trees of a long run would not fit in memory."""

    def read(number: int) -> RunStep:
        checkpoint = None
        try:
            checkpoint = examine_step(run, number)
            metrics, best = metrics_of(checkpoint), best_named_in(checkpoint)
            return RunStep(number, run.steps[number], checkpoint, metrics, None, best)
        except UNREADABLE as error:
            return RunStep(number, run.steps[number], checkpoint, {}, error)

    waiting = list(numbers)
    while waiting:
        where = run.steps[waiting[0]]
        count = REMOTE_REQUESTS // 4 if where.store.remote else 1
        yield from ask_each(where, read, waiting[:count])
        del waiting[:count]


def last_steps(location: Location, count: int) -> list[Location]:
    """The last finished steps of a run, in rising order."""
    run = run_at(location)
    finished = (each for each in read_steps(run, reversed(run.steps)) if not each.is_unfinished)
    found, history = [], History(run)
    for step in itertools.islice(finished, max(count, 0)):
        found.append(step.location)
        history.add(step.number, step.checkpoint)
    history.check()
    if len(found) < count:
        raise UsageError(f"has only {plural(len(found), 'finished step')}", file=location)
    return found[::-1]


def stamps_at(step: Location) -> dict[str, Stamp]:
    """Of its files. If it is one, that has the empty key."""
    stamp = step.store.stamp(step.key)
    return {"": stamp} if stamp else step.files()


class Space:
    """Counts the bytes of steps, and those of a file that has several names only once."""

    def __init__(self) -> None:
        self._names = Counter[int]()  # Of each such file, so far.

    def added_by(self, step: Location) -> int:
        """Beyond what the steps before it hold."""
        return sum(x.size for x in stamps_at(step).values() if self._count(x) == 1)

    def freed_by(self, step: Location) -> int:
        """If it goes after the steps before it."""
        return sum(x.size for x in stamps_at(step).values() if self._count(x) == x.links)

    def _count(self, file: Stamp) -> int:
        if file.links > 1:
            self._names[file.inode] += 1
        return self._names[file.inode] if file.links > 1 else 1


def resolve_step(found: Checkpoint | RunFolder, step: StepChoice, location: Location) -> int | None:
    """The number that `step` stands for. Any will do for what is no run: that refuses them all."""
    if not isinstance(step, str):
        return step
    criterion, metrics = Criterion.parse(step), {}
    if (run := run_of(found)) is None:
        return 0
    for each in read_steps(run, run.steps):
        metrics[each.number] = each.metrics
        # A trainer may only just have made the folder of the last one.
        is_begun = isinstance(each.error, FormatError) and each.number == max(run.steps)
        if each.error and not (each.is_unfinished or is_begun):
            message = f"step {each.number} may be the best, but is damaged: {each.error.summary}"
            hint = "Move it out of the run, or name a step by its number."
            refuse("unranked-step", message, file=location, hint=hint)
    if ranked := criterion.ranked(metrics):
        return ranked[0]
    raise criterion.unmet(metrics, location)
