"""Opens checkpoints for use, and narrows them to the parts that were asked for."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ptreecli.editing.contents import subtree, with_ties
from ptreecli.editing.datasets import with_coordinates
from ptreecli.engine.sources import warn_of
from ptreecli.errors import UsageError, naming
from ptreecli.findings import Finding
from ptreecli.formats.accounting import account, is_carried
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.companions import path_of
from ptreecli.formats.detect.examine import examine, pick_step, run_of
from ptreecli.formats.orbax.items import LOST_ITEM
from ptreecli.formats.orbax.run_metadata import with_run_metadata
from ptreecli.ops.runs.steps import StepChoice, resolve_step
from ptreecli.refusals import refuse_finding
from ptreecli.storage.locate import locate
from ptreecli.tree import surgery
from ptreecli.tree.patterns import Pattern, find
from ptreecli.tree.surgery import across_dots, split_keys

# What loaders pass over too, so that the tree is the one that they get.
_HARMLESS = (
    "stale-index",
    "stale-walk",
    "stray-file",
    "missing-index",
    "passed-over",
    "guessed-dtype",
)

Where = str | os.PathLike[str]


class Selection(NamedTuple):
    """Applied in this order. Patterns start at the subtree."""

    step: StepChoice = None
    subtree: str | None = None
    select: Sequence[str] = ()
    drop: Sequence[str] = ()
    carry: Sequence[str] = ()  # Files to take for companions, though no loader reads them.


def open_checkpoint(path: Where, *, step: int | str | None = None) -> Checkpoint:
    """Open a checkpoint of any format, reading its metadata only.

    A folder of steps gives `step`, or its latest finished one. `step="min:loss"` is the best.
    """
    (checkpoint,) = open_all([path], Selection(step), needs_all=False)
    warn_of(map(Finding.of, checkpoint.item_faults))
    return checkpoint


def open_all(
    paths: Sequence[Where],
    selection: Selection,
    *,
    with_companions: bool = False,
    needs_all: bool = True,
    loading: bool = False,
    narrowed: int | None = None,
) -> list[Checkpoint]:
    """A step applies to those inputs that are runs, and a pattern must match in at least one.

    Unless it `needs_all` that is selected, the caller must `insist_on` what it does use.
    For `loading`, arrays must be known to be whole.
    Only the first so many are `narrowed`; by default, all.
    """
    locations = [locate(path) for path in paths]
    found = [examine(location) for location in locations]
    any_run = any(map(run_of, found))
    checkpoints = []
    for location, each in zip(locations, found, strict=True):
        step = selection.step if run_of(each) or not any_run else None
        checkpoint = pick_step(each, resolve_step(each, step, location), location)
        _insist_sound(checkpoint)
        if with_companions:
            account(checkpoint, selection.carry)
            if checkpoint.format == "orbax":
                checkpoint.contents = with_run_metadata(checkpoint.contents, checkpoint.location)
        checkpoints.append(checkpoint)
    for pattern in selection.carry:
        if not any(is_carried(key, pattern) for each in checkpoints for key in each.contents.files):
            hint = "Name files by their path in the input's folder, as in 'eval/*.json'."
            raise UsageError(f"`carry` {pattern} matches no file", file=paths[0], hint=hint)
    name_items(checkpoints)
    if any(selection[1:]):
        narrow(checkpoints[:narrowed], selection)
    for checkpoint in checkpoints:
        if needs_all:
            checkpoint.insist_on(checkpoint.tree)
        if needs_all and with_companions:
            _refuse_doubts(checkpoint)
            continue
        for doubt in checkpoint.findings:
            if loading and doubt.code == "one-rank":
                refuse_finding(doubt._replace(code="damaged-input"))
        warn_of(checkpoint.findings)
    return checkpoints


def name_items(checkpoints: Sequence[Checkpoint]) -> None:
    """Beside a step of several items, one that has only one of them is keyed by its name too."""
    for checkpoint, other in itertools.permutations(checkpoints, 2):
        own, theirs = checkpoint.contents.items, other.contents.items
        if (
            len(own) == 1 < len(theirs)
            and own[0] in theirs
            and not checkpoint.contents.within(own[0])
        ):
            checkpoint.update(tree={own[0]: checkpoint.tree}, items=theirs)


def narrow(checkpoints: Sequence[Checkpoint], selection: Selection) -> None:

    for checkpoint in checkpoints:
        checkpoint.stored_bytes = None
        checkpoint.update(original=checkpoint.contents.unedited)
        if selection.subtree:
            with naming(checkpoint.location):
                checkpoint.contents = subtree(checkpoint.contents, selection.subtree)
    for edit, texts in ((surgery.select, selection.select), (surgery.drop, selection.drop)):
        matching: list[list[Pattern]] = [[] for _ in checkpoints]
        for text in texts:
            found = False
            for each, matched in zip(checkpoints, matching, strict=True):
                pattern = Pattern.parse(each.contents.within(text))
                if pattern.matches(each.tree) or pattern.matches(split_keys(each.tree)):
                    matched.append(pattern)
                    found = True
            # Only a pattern that is not meant for a tree may take a companion.
            if not found and edit is surgery.drop:
                found = sum(_drop_companions(each, Pattern.parse(text)) for each in checkpoints) > 0
            if not found:
                find(split_keys(checkpoints[0].tree), text)  # Raises, and suggests near names.
        for checkpoint, matched in zip(checkpoints, matching, strict=True):
            if texts:
                tree = across_dots(partial(edit, patterns=matched), checkpoint.tree)
                whole = checkpoint.contents
                checkpoint.contents = with_ties(whole, tree)
                if edit is surgery.select:
                    checkpoint.contents = with_coordinates(checkpoint.contents, whole)
                    checkpoint.update(is_part=True)


def _drop_companions(checkpoint: Checkpoint, pattern: Pattern) -> int:
    """Returns how many files, attachments and left-out things `pattern` took."""
    contents = checkpoint.contents
    names = [*contents.files, *contents.attachments, *[each.name for each in contents.left_out]]
    gone = {name for name in names if name == str(pattern) or pattern.covers(path_of(name))}
    checkpoint.update(
        left_out=[each for each in contents.left_out if each.name not in gone],
        files={name: each for name, each in contents.files.items() if name not in gone},
        attachments={name: each for name, each in contents.attachments.items() if name not in gone},
    )
    return len(gone)


def _insist_sound(checkpoint: Checkpoint) -> None:
    if checkpoint.faults:
        fault = checkpoint.faults[0]
        if len(checkpoint.faults) > 1:
            fault.hint = f"{fault.hint or ''} `ptree validate` lists the other faults.".lstrip()
        raise fault


def _refuse_doubts(checkpoint: Checkpoint) -> None:
    """An output would pass for whole, although its input may not be."""
    contents, harmless = checkpoint.contents, []
    for found in checkpoint.findings:
        is_beside = found.code in ("missing-item", "missing-file")
        if found.code in _HARMLESS or (
            found.code == "unfinished"
            and checkpoint.step is not None
            and not f"{found.file}/".startswith(f"{checkpoint.location}/")
        ):
            harmless.append(found)
        elif found.code == "missing-item" and not any(
            x.reason == LOST_ITEM for x in contents.left_out
        ):
            continue  # The user has dropped it.
        elif not (is_beside and contents.is_part):
            refuse_finding(found._replace(code="damaged-input"))
    warn_of(harmless)
