"""Plans what to remove from a run and what to slim, and then does it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ptreecli.errors import DamageError, PtreeError, UsageError
from ptreecli.formats.detect.examine import examine_step
from ptreecli.formats.detect.runs import RunFolder
from ptreecli.ops.keep.keeper import Keeper
from ptreecli.ops.keep.record import IN_PROGRESS
from ptreecli.ops.keep.rule import Decision, Keep
from ptreecli.ops.open import Selection, Where, narrow, open_checkpoint
from ptreecli.ops.prune.slim import Slimming
from ptreecli.ops.resources import Resources
from ptreecli.ops.runs.history import History
from ptreecli.ops.runs.rewind import remove_if_empty, set_aside_in
from ptreecli.ops.runs.steps import Space, run_at
from ptreecli.storage.locate import clear_leftovers, locate
from ptreecli.storage.removal import finish_removals, remove_whole
from ptreecli.storage.staging import SUFFIX
from ptreecli.storage.store import Location
from ptreecli.tree.patterns import Pattern


class Pruning(NamedTuple):
    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    by: str | None = None
    slim: Sequence[str] = ()
    remove_set_aside: bool = False


class Pruned(NamedTuple):
    """Every step is in one of `kept`, `spared` and `removed`. Sizes are the bytes that go."""

    kept: Mapping[int, Sequence[str]]  # With the rules that keep each.
    spared: Mapping[int, str]  # With why it is not touched, whatever the rules say.
    removed: Mapping[int, int]
    slimmed: Mapping[int, int]  # Of those kept.
    set_aside: Mapping[str, int]  # Those that are removed, by their paths in the run.

    @property
    def freed(self) -> int:
        return sum([*self.removed.values(), *self.slimmed.values(), *self.set_aside.values()])

    def to_json(self, *, dry_run: bool) -> dict[str, Any]:
        return {
            "kept": sorted([*self.kept, *self.spared]),
            "removed": list(self.removed),
            "slimmed": list(self.slimmed),
            "spared": [{"step": step, "reason": reason} for step, reason in self.spared.items()],
            "removed_set_aside": list(self.set_aside),
            "freed_bytes": self.freed,
            "dry_run": dry_run,
        }


class Pruner:
    """A trainer may save and remove steps all the while."""

    def __init__(self, source: Where, request: Pruning, resources: Resources) -> None:
        keep = Keep.of(request.keep_last, request.keep_every, request.keep_best, request.by)
        if not (keep.has_rules or request.slim or request.remove_set_aside):
            hint = "Add `keep_last`, `keep_every`, `keep_best` or `slim`."
            raise UsageError("there is no rule for what to keep", hint=hint)
        for pattern in request.slim:  # `Slimming` would take a malformed one for a miss.
            Pattern.parse(pattern)
        self._source, self._request, self._resources = source, request, resources
        self._keeper = Keeper(keep, resources)

    def plan(self, *, dry_run: bool) -> Pruned:
        """Unless `dry_run`, this first clears what an earlier prune left when it was cut off."""
        if not dry_run:
            self._finish_interrupted()
        run, decision = self._decide()
        space = Space()
        removed = {n: sum(map(space.freed_by, run.files_of(n))) for n in decision.spare}
        aside = {name: space.freed_by(step) for name, step in self._set_aside(run, decision)}
        older = [n for n in decision.kept if n not in decision.whole and self._request.slim]
        older = [n for n in older if n < decision.whole[0]]
        untouchable = self._keeper.protector.reasons(run, older, newest=None)
        kept = decision.kept | {
            n: [*decision.kept[n], f"not slimmed: {reason}"] for n, reason in untouchable.items()
        }
        slimmed = self._slimmed(run, [n for n in older if n not in untouchable], decision.whole[0])
        kept, spared = dict(sorted(kept.items())), dict(sorted(decision.spared.items()))
        return Pruned(kept, spared, removed, slimmed, aside)

    def carry_out(self, planned: Pruned) -> Pruned:
        """What was done: that part of the plan which still holds, since the user may have taken
        time to answer. Steps are removed first, which makes room for slimming."""
        run, decision = self._decide()
        removed = {n: size for n, size in planned.removed.items() if n in decision.spare}
        aside = {name: x for name, x in self._set_aside(run, decision) if name in planned.set_aside}
        for step in [*[each for n in removed for each in run.files_of(n)], *aside.values()]:
            remove_whole(step)
        for step in aside.values():
            remove_if_empty(step.parent)
        slimmed = {}
        for number in planned.slimmed:
            if number in decision.kept and number not in decision.whole:
                with _unless_gone(run.steps[number]):
                    slimmed[number] = sum(map(self._slim, map(str, run.files_of(number))))
        gone = {name: planned.set_aside[name] for name in aside}
        kept = {n: decision.kept[n] for n in planned.removed if n in decision.kept}
        spared = {n: why for n, why in decision.spared.items() if n in planned.removed}
        return Pruned(
            {**planned.kept, **kept}, {**planned.spared, **spared}, removed, slimmed, gone
        )

    def _decide(self) -> tuple[RunFolder, Decision]:
        keeper, source = self._keeper, self._source
        run = run_at(locate(source))
        while True:
            keeper.look(run, history := History(run))
            history.check()
            decision = keeper.decide(
                thorough=bool(self._request.slim or self._request.remove_set_aside)
            )
            metrics, by = {n: each.metrics for n, each in keeper.records.items()}, keeper.keep.by
            if decision.whole and not (by and not by.ranked(metrics)):
                return run, decision
            seen, run = run, run_at(locate(source))
            if list(seen.steps) != list(run.steps):
                continue
            if decision.whole and by:
                raise by.unmet(metrics, source)
            if faults := [
                f"{n}: {why}" for n, why in decision.spared.items() if why != IN_PROGRESS
            ]:
                raise DamageError(
                    f"no step is sound, so nothing is removed; step {faults[0]}", file=source
                )
            raise UsageError("has no finished step", file=source)

    def _set_aside(self, run: RunFolder, decision: Decision) -> Iterator[tuple[str, Location]]:
        """A rewind that is under way is its writer's to finish."""
        if self._request.remove_set_aside and not run.rewinding:
            newest = run.steps[decision.whole[0]]
            for name, aside in set_aside_in(newest.parent).items():
                spared = self._keeper.protector.reasons(aside, aside.steps, newest=newest)
                yield from (
                    (f"{name}/{x.name}", x) for n, x in aside.steps.items() if n not in spared
                )

    def _finish_interrupted(self) -> None:
        finish_removals(folder := locate(self._source))
        for name in set_aside_in(folder):
            finish_removals(folder / name)
        run = run_at(locate(self._source))
        pending = {each.name for each in run.unfinished}
        for step in (step for step in run.steps.values() if f".{step.name}{SUFFIX}" in pending):
            clear_leftovers(folder / step.name, keep_resumable=True)

    def _slimmed(self, run: RunFolder, numbers: Sequence[int], newest: int) -> dict[int, int]:
        sizes, matched, patterns = {}, set[str](), self._request.slim
        for number in numbers:
            with _unless_gone(run.steps[number]):
                slimming = Slimming.of(examine_step(run, number), patterns)
                slimming.check(self._resources)
                matched |= slimming.matched
                if slimming.needs_rewriting or slimming.files:
                    sizes[number] = slimming.size
        for pattern in (pattern for pattern in patterns if pattern not in matched):
            with _unless_gone(run.steps[newest]):
                whole = Slimming.of(examine_step(run, newest), [])
                narrow([whole.checkpoint], Selection(drop=[pattern]))  # It suggests near names.
        return sizes

    def _slim(self, step: str) -> int:
        """A store remembers what it has seen, and would take each change for someone else's."""
        before = Space().freed_by(locate(step))
        Slimming.of(open_checkpoint(step), self._request.slim).run(self._resources)
        return before - Space().freed_by(locate(step))


@contextmanager
def _unless_gone(step: Location) -> Iterator[None]:
    """It is no failure if the trainer removes the step meanwhile."""
    try:
        yield
    except PtreeError:
        if step.name in (locate(str(step)).parent.entries() or ()):
            raise
