"""Plans what to remove from a run and what to slim, and then does it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ptreecli.errors import DamageError, StorageError, UsageError, warn
from ptreecli.findings import Finding
from ptreecli.formats.detect.examine import examine_step
from ptreecli.formats.detect.runs import RunFolder
from ptreecli.formats.folder.beside import is_optimiser
from ptreecli.ops.open import Selection, Where, narrow, open_checkpoint
from ptreecli.ops.prune.slim import Slimming
from ptreecli.ops.resources import Resources
from ptreecli.ops.runs.keep import Keep
from ptreecli.ops.runs.metrics import TRAINER_STATE, Metrics, best_of_trainer
from ptreecli.ops.runs.remove import IN_PROGRESS, protected
from ptreecli.ops.runs.steps import bytes_at, read_steps, run_at
from ptreecli.ops.validate.validate import Checks, validate
from ptreecli.storage.locate import clear_leftovers, locate
from ptreecli.storage.removal import finish_removals, remove_whole
from ptreecli.storage.staging import SUFFIX
from ptreecli.tree.paths import Path
from ptreecli.tree.patterns import Pattern
from ptreecli.tree.values import shape_of

_FALLBACK = "last before it diverged"


class Pruning(NamedTuple):
    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    by: str | None = None
    slim: Sequence[str] = ()


class Pruned(NamedTuple):
    """Every step is in one of `kept`, `spared` and `removed`. Sizes are the bytes that go."""

    source: Where
    kept: Mapping[int, Sequence[str]]  # With the rules that keep each.
    spared: Mapping[int, str]  # With why it is not touched, whatever the rules say.
    removed: Mapping[int, int]
    slimmed: Mapping[int, int]  # Of those kept.
    patterns: Sequence[str]

    @property
    def freed(self) -> int:
        return sum([*self.removed.values(), *self.slimmed.values()])

    def to_json(self, *, dry_run: bool) -> dict[str, Any]:
        return {
            "kept": sorted([*self.kept, *self.spared]),
            "removed": list(self.removed),
            "slimmed": list(self.slimmed),
            "spared": [{"step": step, "reason": reason} for step, reason in self.spared.items()],
            "freed_bytes": self.freed,
            "dry_run": dry_run,
        }


def plan(source: Where, request: Pruning, resources: Resources, *, dry_run: bool) -> Pruned:
    """Unless `dry_run`, this first clears what an earlier prune left when it was cut off."""
    keep = Keep.of(request.keep_last, request.keep_every, request.keep_best, request.by)
    if not (keep.has_rules or request.slim):
        hint = "Add `keep_last`, `keep_every`, `keep_best` or `slim`."
        raise UsageError("there is no rule for what to keep", hint=hint)
    if not dry_run:
        _finish_interrupted(source)
    run = run_at(locate(source))
    metrics, spared = _finished(run)
    if not metrics:
        raise UsageError("has no finished step", file=source)
    if keep.by and not keep.by.ranked(metrics):
        raise keep.by.unmet(metrics, source)
    readable = {n: each for n, each in metrics.items() if n not in spared}
    kept = keep.reasons(readable)
    # Without that step, a resumed Trainer ends with the last weights and calls them the best.
    best = best_of_trainer(examine_step(run, max(readable))) if readable else None
    kept |= {n: [*kept.get(n, ()), "Trainer's best"] for n in readable if run.steps[n].name == best}
    spared |= protected(run, [n for n in metrics if n not in kept and n not in spared])
    removed = {n: bytes_at(run.steps[n]) for n in metrics if n not in kept and n not in spared}
    older = [n for n in sorted(kept) if n != max(metrics)] if request.slim else []
    untouchable = protected(run, older, removing=False)
    kept |= {n: [*kept[n], f"not slimmed: {reason}"] for n, reason in untouchable.items()}
    older = [n for n in older if n not in untouchable]
    slimmed = _slimmed(run, older, max(metrics), request.slim, resources)
    if removed or slimmed:
        fallback = _before_divergence(run, {*readable, max(metrics)}, resources)
        if fallback is not None and fallback not in spared:
            kept[fallback] = [*kept.get(fallback, ()), _FALLBACK]
            removed.pop(fallback, None)
            slimmed.pop(fallback, None)
    kept, spared = dict(sorted(kept.items())), dict(sorted(spared.items()))
    return Pruned(source, kept, spared, removed, slimmed, request.slim)


def carry_out(planned: Pruned, resources: Resources) -> Pruned:
    """What was done. The run is looked at again, since the user may have taken time to answer."""
    run = run_at(locate(planned.source))
    if not run.steps.keys() >= {*planned.kept, *planned.removed}:
        message = "a step has gone since the plan was made, so nothing is removed"
        raise StorageError(message, file=planned.source, hint="RunFolder the command again.")
    spared = protected(run, planned.removed)
    removed = {n: size for n, size in planned.removed.items() if n not in spared}
    for number in removed:
        remove_whole(run.steps[number])
    slimmed = {}
    for number in planned.slimmed:
        # A store remembers what it has seen, and would take each change here for someone else's.
        step = str(run.steps[number])
        before, checkpoint = bytes_at(locate(step)), open_checkpoint(step)
        Slimming.of(checkpoint, planned.patterns).run(resources)
        slimmed[number] = before - bytes_at(locate(step))
    return planned._replace(spared={**planned.spared, **spared}, removed=removed, slimmed=slimmed)


def _finish_interrupted(source: Where) -> None:
    finish_removals(folder := locate(source))
    run = run_at(locate(source))
    pending = {each.name for each in run.unfinished}
    for step in (step for step in run.steps.values() if f".{step.name}{SUFFIX}" in pending):
        clear_leftovers(folder / step.name, keep_resumable=True)


def _finished(run: RunFolder) -> tuple[dict[int, Metrics], dict[int, str]]:
    """The metrics of the finished steps, and the steps that no rule may count on or remove."""
    metrics, spared = {}, {}
    for step in read_steps(run, run.steps):
        if step.is_unfinished:
            spared[step.number] = IN_PROGRESS
            continue
        metrics[step.number] = step.metrics
        if step.error:
            spared[step.number] = f"it does not open ({step.error.message})"
    # Trainer writes a step in place, and its state last of all.
    states = [(n, (run.steps[n] / TRAINER_STATE).size()) for n in list(metrics)[-2:]]
    if len(states) == 2 and states[0][1] is not None and states[1][1] is None:
        spared[states[1][0]] = IN_PROGRESS
        del metrics[states[1][0]]
    return metrics, spared


def _slimmed(
    run: RunFolder,
    numbers: Sequence[int],
    newest: int,
    patterns: Sequence[str],
    resources: Resources,
) -> dict[int, int]:
    for pattern in patterns:  # `Slimming` would take a malformed one for one that matches nothing.
        Pattern.parse(pattern)
    sizes, matched, loses_optimiser = {}, set[str](), False
    for number in numbers:
        slimming = Slimming.of(examine_step(run, number), patterns)
        slimming.check(resources)
        matched |= slimming.matched
        if any(map(is_optimiser, slimming.files)):
            loses_optimiser |= (run.steps[number] / TRAINER_STATE).size() is not None
        if slimming.needs_rewriting or slimming.files:
            sizes[number] = slimming.size
    for pattern in (pattern for pattern in patterns if pattern not in matched):
        whole = Slimming.of(examine_step(run, newest), [])
        narrow([whole.checkpoint], Selection(drop=[pattern]))  # Raises, and suggests near names.
    if loses_optimiser:
        warn("if Trainer is resumed from a slimmed step, it silently starts a new optimiser")
    return sizes


def _before_divergence(run: RunFolder, numbers: set[int], resources: Resources) -> int | None:
    """The step to go back to, if the newest has diverged. Raises if that one is damaged."""
    *older, newest = sorted(numbers)
    damage, non_finite = _checked(run, newest, resources)
    if damage:
        message = f"the newest step fails validation, so nothing is removed: {damage[0].summary}"
        hint = "Wait if it is being saved. Otherwise move it out of the run."
        raise DamageError(message, code=damage[0].code, hint=hint)
    if not non_finite:
        return None
    # What the oldest step has too, such as a mask of infinities, tells no step from another.
    usual = _checked(run, older[0], resources)[1].keys()
    new = [path for path in non_finite if path not in usual]
    path = (new or [*non_finite])[0]
    warn(f"the newest step may have diverged: {path.quoted()} {non_finite[path]}")
    for number in reversed(older if new else []):
        damage, non_finite = _checked(run, number, resources)
        if not damage and non_finite.keys() <= usual:
            return number
    return None


def _checked(
    run: RunFolder, number: int, resources: Resources
) -> tuple[list[Finding], dict[Path, str]]:
    """A step's damage, and what is not finite in each of its arrays."""
    step = run.steps[number]
    (verdict,) = validate([str(step)], Checks(finite=True), resources.executor([step]))
    if damage := [each for each in verdict.failures() if each.code != "non-finite"]:
        return damage, {}
    # A scalar does not count: a best loss is infinite before the first evaluation.
    leaves = dict(examine_step(run, number).leaves())
    return [], {x.path: x.message for x in verdict.failures() if shape_of(leaves.get(x.path))}
