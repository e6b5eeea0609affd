"""An entry for each step of a run. A damaged step is an entry too."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from ptreecli.engine.executor import Executor
from ptreecli.engine.sources import find_faults
from ptreecli.errors import DamageError, FormatError, UsageError
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.lazy.leaf import arrays_of
from ptreecli.ops.log.weights import WeightFigures, weigh
from ptreecli.ops.open import Selection, Where, name_items, narrow
from ptreecli.ops.runs.metrics import Metrics
from ptreecli.ops.runs.rewind import set_aside_in
from ptreecli.ops.runs.steps import Space, read_steps, run_at
from ptreecli.storage.locate import locate
from ptreecli.storage.store import Location
from ptreecli.tree.nodes import Opaque
from ptreecli.tree.paths import Path, natural_key


class LoggedStep(NamedTuple):
    step: int
    bytes: int
    metrics: Metrics
    damage: str | None
    weights: WeightFigures | None  # None if its arrays were not read.

    @property
    def non_finite(self) -> int | None:
        return self.weights and sum(self.weights.non_finite.values())


class Log(NamedTuple):
    location: Location
    entries: Sequence[LoggedStep]
    passed_over: Sequence[str]  # Saves in progress, and checkpoints without a number.
    set_aside: Sequence[str] = ()  # The steps that rewinds have left, by their paths in the run.
    unread: Sequence[Path] = ()  # Objects that hold arrays, which no figure counts.

    @property
    def first_non_finite(self) -> LoggedStep | None:
        return next((entry for entry in self.entries if entry.non_finite), None)

    def to_json(self) -> dict[str, Any]:
        drifts = {entry.step: entry.weights.layers for entry in self.entries if entry.weights}
        layers = sorted({layer for each in drifts.values() for layer in each}, key=natural_key)
        steps = [
            {
                "step": entry.step,
                "bytes": entry.bytes,
                "metrics": entry.metrics,
                "norm": entry.weights and entry.weights.norm,
                "drift": entry.weights and entry.weights.drift,
                "layer_drift": [*map(own.get, layers)] if (own := drifts.get(entry.step)) else None,
                "non_finite": entry.non_finite,
                "damage": entry.damage,
            }
            for entry in self.entries
        ]
        first = None
        if (entry := self.first_non_finite) and entry.weights:
            first = {"step": entry.step, "paths": [list(p.keys) for p in entry.weights.non_finite]}
        return {
            "steps": steps,
            "layers": [list(path.keys) for path in layers],
            "first_non_finite": first,
            "passed_over": list(self.passed_over),
            "set_aside": list(self.set_aside),
            "unread": [list(path.keys) for path in self.unread],
        }


def log(source: Where, selection: Selection, executor: Executor, *, quick: bool) -> Log:
    """Drift is from the nearest earlier step that could be read."""
    location = locate(source)
    run = run_at(location)
    opened = (step.checkpoint for step in read_steps(run, reversed(run.steps)))
    newest = next((each for each in opened if each and not each.faults), None)
    unread, space = [], Space()
    if newest:
        narrow([sample := copy.copy(newest)], selection)  # A mistyped pattern is an error, once.
        unread = [
            p for p, leaf in sample.leaves() if isinstance(leaf, Opaque) and leaf.holds_arrays
        ]
    entries, passed_over, before = [], [*run.unfinished, *run.unnumbered], None
    for step in read_steps(run, run.steps):
        if step.is_unfinished:
            passed_over.append(step.location)
            continue
        size, weights = sum(map(space.added_by, run.files_of(step.number))), None
        damage = _damage(step.checkpoint) if step.checkpoint else None
        if step.checkpoint and newest and not (damage or quick):
            try:
                tree = _chosen(step.checkpoint, newest, selection)
                weights, before = weigh(tree, before, executor), tree
            except (DamageError, FormatError) as error:
                damage = error.summary
        if step.error and not damage:
            damage = step.error.summary
        entries.append(LoggedStep(step.number, size, step.metrics, damage, weights))
    aside = [each.name for each in run.leaving]
    aside += [
        f"{at}/{x.name}" for at, old in set_aside_in(location).items() for x in old.steps.values()
    ]
    return Log(location, entries, [each.name for each in passed_over], aside, unread)


def _damage(checkpoint: Checkpoint) -> str | None:
    """What keeps its arrays from being read, as far as the metadata and the sizes of files show."""
    if faults := checkpoint.faults or checkpoint.item_faults:
        return faults[0].summary
    findings = find_faults(arrays_of(checkpoint.tree), thorough=False)
    return next((each.summary for each in findings if each.severity == "error"), None)


def _chosen(checkpoint: Checkpoint, newest: Checkpoint, selection: Selection) -> Any:
    """A step may lack parts of the newest one, since old steps get slimmed."""
    both = [checkpoint, copy.copy(newest)]
    name_items(both)
    try:
        if any(selection):
            narrow(both, selection)
    except UsageError:
        return {}
    return checkpoint.tree
