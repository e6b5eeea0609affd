"""Applies the rule to a run's folder, and remembers what it has read."""

from __future__ import annotations

from collections.abc import Iterable

from ptreecli.formats.detect.examine import examine_step
from ptreecli.formats.detect.runs import RunFolder
from ptreecli.formats.zarr.layout import V3_METADATA
from ptreecli.ops.keep.protect import Protector, named_steps
from ptreecli.ops.keep.record import StepRecord
from ptreecli.ops.keep.rule import Decision, Health, Judge, Keep, decide
from ptreecli.ops.resources import Resources
from ptreecli.ops.runs.history import History
from ptreecli.ops.runs.steps import UNREADABLE, read_steps, stamps_at
from ptreecli.ops.validate.contents import verify
from ptreecli.ops.validate.verdict import Checks, Validator
from ptreecli.storage.store import Location
from ptreecli.tree.values import shape_of


class Keeper(Judge):
    """A step is read again only if its files change. One that is `trusting` does not read the
    values of a step that `Run` has saved and that nothing has written to since."""

    def __init__(self, keep: Keep, resources: Resources, *, trusting: bool = False) -> None:
        self.keep, self._resources, self._trusting = keep, resources, trusting
        self.records: dict[int, StepRecord] = {}
        self.protector = Protector()
        self._health: dict[int, tuple[int, Health]] = {}  # With the version of the step's files.
        self._partly_read: dict[tuple[int, frozenset[str]], bool] = {}
        self._run, self._current = RunFolder({}, []), set[int]()

    def look(self, run: RunFolder, history: History | None = None) -> None:
        """Catch up with this listing, and add the steps that are new to `history`."""
        self._run, self._current = run, set()
        self.forget(self.records.keys() - run.steps.keys())
        unread = [n for n in run.steps if n not in self.records or self.records[n].problem]
        for step in read_steps(run, unread):
            self.records[step.number] = StepRecord.of(step)
            if history:
                history.add(step.number, step.checkpoint)

    def forget(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.records.pop(number, None)
            self._health.pop(number, None)
            self._partly_read.clear()

    def saved(self, run: RunFolder, number: int, non_finite: frozenset[str]) -> None:
        """`look`, when this process has just written a step and knows what is in it."""
        self.forget([number])
        self.look(run)
        self.records[number] = self.records[number]._replace(non_finite=non_finite)
        self._health[number] = _version(run.steps[number]), Health(None, non_finite)
        self._current.add(number)

    def decide(self, *, thorough: bool = False) -> Decision:
        """Unless `thorough`, no values are read if no step would go anyway."""
        run, before = self._run, dict(self.records)
        kept, spared, spare, whole = decide(self.keep, before, Judge())
        if spare or thorough:
            kept, spared, spare, whole = decide(self.keep, before, self)
        if self.records != before:  # A step has been slimmed or damaged since it was read.
            return self.decide(thorough=thorough)
        if not whole:
            return Decision(kept, spared, spare, whole)
        best = self.records[whole[0]].best
        for number, (reason, is_resumed) in named_steps(run, best).items():
            if number not in spared:
                kept[number] = [*kept.get(number, ()), reason]
                whole += [number] * is_resumed
        spare = [number for number in spare if number not in kept]
        spared |= self.protector.reasons(run, spare, newest=run.steps[whole[0]])
        return Decision(kept, spared, [number for number in spare if number not in spared], whole)

    def health(self, number: int) -> Health:
        if number not in self._current:
            self._current.add(number)
            version, known = _version(self._run.steps[number]), self._health.get(number)
            if not known or known[0] != version:
                self._health[number] = version, self._read(number, is_changed=bool(known))
        return self._health[number][1]

    def is_non_finite_in(self, number: int, paths: frozenset[str]) -> bool:
        if (noted := self.records[number].non_finite) is not None:
            return paths <= noted
        if (number, paths) not in self._partly_read:
            try:
                contents = examine_step(self._run, number).contents
                arrays = [each for each in contents.arrays if str(each[0]) in paths]
                executor = self._resources.executor([self._run.steps[number]])
                found = verify(arrays, executor, finite=True).findings
            except UNREADABLE:
                found = []
            self._partly_read[number, paths] = paths <= {str(each.path) for each in found}
        return self._partly_read[number, paths]

    def _read(self, number: int, *, is_changed: bool) -> Health:
        (step,) = read_steps(self._run, [number])
        self.records[number] = record = StepRecord.of(step)
        if record.problem or not step.checkpoint:
            return Health(record.problem)
        is_trusted = self._trusting and not is_changed and _is_untouched(step.location)
        noted = record.non_finite if is_trusted else None
        checks = Checks(quick=noted is not None, finite=noted is None, model=False)
        validator = Validator(checks, None, self._resources.executor([step.location]))
        try:
            verdict = validator.verdict(step.checkpoint, step.location, is_locked=False)
        except UNREADABLE as error:
            return Health(f"it is damaged: {error.summary}")
        leaves, non_finite = dict(step.checkpoint.leaves()), set(noted or ())
        for each in verdict.findings:
            if each.code == "non-finite":
                # An infinite scalar is how a loop says that it has no best loss yet.
                if each.path not in leaves or shape_of(leaves[each.path]) or "NaN" in each.message:
                    non_finite.add(str(each.path))
            elif each.severity == "error" or each.code == "zeroed":
                return Health(f"it is damaged: {each.summary}")
        return Health(None, frozenset(non_finite))


def _version(step: Location) -> int:
    return hash(frozenset((key, stamp[:2]) for key, stamp in stamps_at(step).items()))


def _is_untouched(step: Location) -> bool:
    """The root document of a native step is written last."""
    times = step.store.times(step.key)
    return times.get(V3_METADATA) == max(times.values(), default=0)
