"""Removes steps from a run, and nothing that is not plainly one."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping

from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.detect.runs import RunFolder
from ptreecli.formats.folder.beside import is_training_state
from ptreecli.ops.runs.keep import Keep
from ptreecli.ops.runs.metrics import Metrics
from ptreecli.ops.runs.steps import RunStep, read_steps, run_at
from ptreecli.storage.litter import is_litter
from ptreecli.storage.removal import finish_removals, link_targets, mounts_in, remove_whole
from ptreecli.storage.staging import SUFFIX
from ptreecli.storage.store import Location

IN_PROGRESS = "a save is in progress"

# What Trainer saves with a model besides its state. A conversion carries more along, such as notes
# and results, but nobody could make those again.
_SAVED_WITH_A_MODEL = re.compile(
    r"""
    (\w*config|tokenizer|vocab|added_tokens|special_tokens_map|chat_template)\.json
    | (merges|vocab)\.txt | \w*(tokenizer|spiece)\.model | chat_template\.jinja
    | training_args\.bin | README\.md | \w*_optim_states\.pt
    """,
    re.VERBOSE,
)


def apply_keep(
    location: Location,
    keep: Keep,
    known: dict[int, Metrics] | None = None,
    newest: float = math.inf,
) -> list[int]:
    """Remove the steps that `keep` does not, and return their numbers. Steps that are in `known`
    are not opened for their metrics, and the others are added to it. Steps after `newest` are
    neither counted nor removed."""
    finish_removals(location)
    if not keep.has_rules:
        return []
    run, known = run_at(location), {} if known is None else known
    unknown = [number for number in run.steps if number not in known]
    known |= {each.number: each.metrics for each in read_steps(run, unknown) if not each.error}
    steps = {number: known[number] for number in run.steps if number in known and number <= newest}
    unwanted = sorted(steps.keys() - keep.reasons(steps).keys())
    removed = sorted(set(unwanted) - protected(run, unwanted).keys())
    for number in removed:
        remove_whole(run.steps[number])
        del known[number]
    return removed


def protected(run: RunFolder, numbers: Iterable[int], *, removing: bool = True) -> dict[int, str]:
    """Those of these steps that must not be removed, or else changed, each with the reason."""
    links: Mapping[str, str] | None = None
    reasons = {}
    for step in read_steps(run, numbers):
        links = link_targets(step.location.parent) if links is None else links
        if reason := _not_ours(run, step, links) or _in_the_way(step, removing):
            reasons[step.number] = reason
    return reasons


def _not_ours(run: RunFolder, step: RunStep, links: Mapping[str, str]) -> str | None:
    name = step.location.name
    if step.is_unfinished or any(each.name == f".{name}{SUFFIX}" for each in run.unfinished):
        return IN_PROGRESS
    if name in links:
        return "it is a link"
    inside = f"{step.location.identity}/"
    for link, target in links.items():
        if f"{target}/".startswith(inside) and not link.startswith(f"{name}/"):
            return f"the link {link} points to it"
    return None


def _in_the_way(step: RunStep, removing: bool) -> str | None:
    checkpoint, folder = step.checkpoint, step.location
    if checkpoint is None:
        return f"it does not open ({step.error and step.error.message})"
    if any(finding.code == "unfinished" for finding in checkpoint.findings):
        return IN_PROGRESS
    if not removing:
        return "it is damaged" if checkpoint.faults or checkpoint.item_faults else None
    files = [*folder.files()] if folder.size() is None else []
    if foreign := [*(key for key in files if not is_part_of(checkpoint, key)), *mounts_in(folder)]:
        return f"it holds {min(foreign)}, which is no part of a checkpoint"
    return None


def is_part_of(checkpoint: Checkpoint, key: str) -> bool:
    is_known = is_training_state(key) or is_litter(key) or _SAVED_WITH_A_MODEL.fullmatch(key)
    return bool(is_known) or checkpoint.owns(key)
