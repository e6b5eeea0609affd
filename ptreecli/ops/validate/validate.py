"""Validates checkpoints, and every step of the runs among them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from ptreecli.engine.executor import Executor
from ptreecli.errors import DamageError, FormatError, NotFoundError, UsageError
from ptreecli.findings import Finding, Verdict
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common.unfinished import unfinished
from ptreecli.formats.detect import runs
from ptreecli.formats.detect.examine import (
    check_step,
    examine,
    examine_step,
    examine_unnumbered,
    pick_step,
    run_of,
)
from ptreecli.ops.open import Where
from ptreecli.ops.runs.steps import resolve_step
from ptreecli.ops.validate.verdict import Checks as Checks, Validator
from ptreecli.storage.locate import locate
from ptreecli.storage.store import Location


def validate(sources: Sequence[Where], checks: Checks, executor: Executor) -> list[Verdict]:
    """A verdict on each checkpoint, and on each step of a run.

    Damage is a finding. A wrong path or an unknown format raises, before any array is read.
    """
    if checks.quick and checks.finite:
        raise UsageError("`finite` reads every array, so it does not go with `quick`")
    step, reference = checks.selection.step, None
    if checks.against is not None:
        from ptreecli.ops.validate.against import Reference

        reference = Reference.open(checks.against, step)
    found = [(location, _examine(location)) for location in map(locate, sources)]
    any_run = any(not isinstance(each, Finding) and run_of(each) for _, each in found)
    chosen: dict[Location, int | None] = {}
    for location, each in found if step is not None else ():
        if not isinstance(each, Finding) and (run_of(each) or not any_run):
            chosen[location] = resolve_step(each, step, location)
            check_step(each, chosen[location] or 0, location)
    validator = Validator(checks, reference, executor)
    verdicts: list[Verdict] = []
    for location, each in found:
        if isinstance(each, Finding):
            verdicts.append(Verdict(str(location), [each]))
        elif isinstance(each, Checkpoint) and location not in chosen:
            verdicts += _of_model(validator, each, location)
        elif run := run_of(each):
            verdicts += _of_run(validator, run, chosen.get(location))
    return verdicts


def _examine(location: Location) -> Checkpoint | runs.RunFolder | Finding:
    try:
        return examine(location)
    except DamageError as error:
        return Finding.of(error)


def _of_run(validator: Validator, run: runs.RunFolder, chosen: int | None) -> Iterator[Verdict]:
    steps = list(run.steps) if chosen is None else [chosen]
    # Digests describe the step that they were taken of, or else what the run stands for.
    locked, beside = _locked_step(validator), None if chosen is not None else _stands_for(run)
    if locked not in steps:
        locked = None if beside else max(steps, default=None)
    for step in steps:
        opened = functools.partial(examine_step, run, step)
        yield _of_member(validator, opened, run.steps[step], is_locked=step == locked)
    if chosen is not None:
        return
    for location in run.unnumbered:
        opened = functools.partial(examine_unnumbered, run, location)
        judge = validator if location == beside else validator._replace(reference=None)
        yield _of_member(judge, opened, location, is_locked=locked is None)
    for location in run.unfinished:
        yield Verdict(str(location), [Finding.of(unfinished(location))])


def _stands_for(run: runs.RunFolder) -> Location | None:
    """The checkpoint without a number that is later than every step."""
    with suppress(DamageError, FormatError):
        if run.steps and run.maybe_later and not run.final:
            latest = pick_step(run, None, run.maybe_later[0].parent)
            return latest.location if latest.step is None else None
    return run.final


def _of_model(validator: Validator, model: Checkpoint, subject: Location) -> Iterator[Verdict]:
    """A checkpoint, and then the steps in its folder."""
    is_locked = _locked_step(validator) not in model.inner_steps
    yield validator.verdict(model, subject, is_locked=is_locked)
    judge = validator._replace(reference=None) if is_locked else validator
    for step in _of_run(judge, runs.RunFolder(model.inner_steps, []), None):
        # The model is no worse for a step of a kind that ptree does not know.
        findings = [
            each._replace(severity="warning") if each.code == "unsupported" else each
            for each in step.findings
        ]
        yield step._replace(findings=findings)


def _locked_step(validator: Validator) -> int | None:
    return validator.reference.lock.step if validator.reference else None


def _of_member(
    validator: Validator, opened: Callable[[], Checkpoint], subject: Location, *, is_locked: bool
) -> Verdict:
    try:
        checkpoint = opened()
    except (DamageError, FormatError, NotFoundError) as error:
        return Verdict(str(subject), [Finding.of(error)])
    return validator.verdict(checkpoint, subject, is_locked=is_locked)
