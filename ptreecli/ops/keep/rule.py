"""The rule: a step goes only if a later one stays that is complete, sound and as finite."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from ptreecli.errors import UsageError
from ptreecli.ops.keep.record import StepRecord, unfit
from ptreecli.ops.runs.metrics import Criterion
from ptreecli.units import some


class Keep(NamedTuple):
    """A step stays if any rule keeps it. With no rules, all stay."""

    last: int | None = None
    every: int | None = None  # The steps whose numbers are multiples of it.
    best: int | None = None
    by: Criterion | None = None

    @staticmethod
    def of(
        last: int | None = None,
        every: int | None = None,
        best: int | None = None,
        by: str | None = None,
    ) -> Keep:
        for name, count in (("keep_last", last), ("keep_every", every), ("keep_best", best)):
            if count is not None and not (isinstance(count, int) and count >= 1):
                raise UsageError(f"`{name}` must be a whole number of at least 1, not {count!r}")
        if (best is None) != (by is None):
            raise UsageError("`keep_best` and `by` need each other", hint="`by` is like min:loss.")
        return Keep(last, every, best, None if by is None else Criterion.parse(by))

    @property
    def has_rules(self) -> bool:
        return any(self)


class Health(NamedTuple):
    damage: str | None = None
    non_finite: frozenset[str] = frozenset()  # The paths of such arrays.


class Judge:
    """Tells what only reading a step shows. This one reads nothing, and finds no fault."""

    def health(self, number: int) -> Health:
        return Health()

    def is_non_finite_in(self, number: int, paths: frozenset[str]) -> bool:
        """In all of these arrays. It may be quicker than `health`."""
        return paths <= self.health(number).non_finite


class Decision(NamedTuple):
    """Every step is in one of `kept`, `spared` and `spare`."""

    kept: dict[int, list[str]]  # With the rules that keep each.
    spared: dict[int, str]  # With why it is not touched, whatever the rules say.
    spare: list[int]
    whole: list[int]  # Those of `kept` that training might go on from, the newest first.


def decide(keep: Keep, records: Mapping[int, StepRecord], judge: Judge) -> Decision:
    """`judge` is asked only about the steps on whose account others go."""
    numbers, reasons = sorted(records, reverse=True), unfit(records)
    spared: dict[int, str] = {}

    def counts(number: int) -> bool:
        if reason := reasons.get(number) or judge.health(number).damage:
            spared[number] = reason
        return not reason

    last = list(islice(filter(counts, numbers), keep.last or 1))
    if not last:
        return Decision({}, spared, [], [])
    fit = [number for number in numbers if number not in reasons]
    resumable = [number for number in fit if records[number].has_optimiser]
    newest = list(islice(filter(counts, resumable), 1))
    pools = [resumable] if newest == last[:1] else [fit, resumable]
    finite = [number for pool in pools for number in _most_finite(pool, judge)]
    bad = some(sorted(judge.health(last[0]).non_finite), 1)
    whole: dict[str, Iterable[int]] = {
        f"newest, not finite in {bad}" if bad else "newest": last[:1],
        "last with an optimiser": set(newest) - {last[0]},
        "last before it diverged": set(finite) - {last[0], *newest},
    }
    rules = whole | {
        f"last {keep.last}": last[1:],
        f"every {keep.every}": [n for n in numbers if keep.every and n % keep.every == 0],
    }
    if keep.by:
        ranked = keep.by.ranked({number: each.metrics for number, each in records.items()})
        usual = max(len(judge.health(number).non_finite) for number in finite)
        # A model full of NaNs may log a loss of 0, and must not displace the true best.
        healthy = (n for n in ranked if counts(n) and len(judge.health(n).non_finite) <= usual)
        best = {*islice(filter(counts, ranked), keep.best), *islice(healthy, keep.best)}
        rules[f"best {keep.by.metric}"] = best
    kept: dict[int, list[str]] = {} if keep.has_rules else {number: [] for number in numbers}
    for rule, chosen in rules.items():
        for number in chosen:
            kept.setdefault(number, []).append(rule)
    kept = {number: why for number, why in sorted(kept.items()) if number not in spared}
    spare = sorted(records.keys() - kept.keys() - spared.keys())
    return Decision(kept, spared, spare, [n for chosen in whole.values() for n in chosen])


def _most_finite(numbers: Sequence[int], judge: Judge) -> list[int]:
    """The first sound step of those with the fewest arrays that are not finite, if there is one.
    That is not always none: a mask of infinities is in every step."""
    found, fewest = list[int](), frozenset[str]()
    for number in numbers:
        if found and judge.is_non_finite_in(number, fewest):
            continue
        damage, non_finite = judge.health(number)
        if not damage and (not found or len(non_finite) < len(fewest)):
            found, fewest = [number], non_finite
            if not fewest:
                break
    return found
