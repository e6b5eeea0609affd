"""Goes through the steps of a run, and past those that do not open."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ptreecli.errors import DamageError, FormatError, NotFoundError, PtreeError, UsageError, warn
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.detect.examine import examine, examine_step, run_of
from ptreecli.formats.detect.runs import RunFolder
from ptreecli.ops.runs.metrics import Criterion, Metrics, metrics_of
from ptreecli.storage.parallel import REMOTE_REQUESTS, ask_each
from ptreecli.storage.store import Location
from ptreecli.units import plural

StepChoice = int | str | None
"""A step's number, `min:METRIC` or `max:METRIC`, or None for the latest."""


class RunStep(NamedTuple):
    """`error` says why there is no `checkpoint`, or no `metrics`."""

    number: int
    location: Location
    checkpoint: Checkpoint | None
    metrics: Metrics
    error: PtreeError | None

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
            return RunStep(number, run.steps[number], checkpoint, metrics_of(checkpoint), None)
        except (DamageError, FormatError, NotFoundError, UsageError) as error:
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
    found = [each.location for each in itertools.islice(finished, max(count, 0))]
    if len(found) < count:
        raise UsageError(f"has only {plural(len(found), 'finished step')}", file=location)
    return found[::-1]


def bytes_at(location: Location) -> int:
    size = location.size()
    return sum(stamp.size for stamp in location.files().values()) if size is None else size


def resolve_step(found: Checkpoint | RunFolder, step: StepChoice, location: Location) -> int | None:
    """The number that `step` stands for. Any will do for what is no run: that refuses them all."""
    if not isinstance(step, str):
        return step
    criterion, metrics = Criterion.parse(step), {}
    if (run := run_of(found)) is None:
        return 0
    for each in read_steps(run, run.steps):
        metrics[each.number] = each.metrics
        if each.error and not each.is_unfinished:
            message = f"step {each.number} is not ranked: {each.error.summary}"
            warn(message)
    if ranked := criterion.ranked(metrics):
        return ranked[0]
    raise criterion.unmet(metrics, location)
