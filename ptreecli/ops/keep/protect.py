"""What keeps a step from being removed, whatever the rules say."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from ptreecli.errors import PtreeError
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.companions import Companion
from ptreecli.formats.detect.examine import examine_unnumbered
from ptreecli.formats.detect.runs import RunFolder
from ptreecli.ops.keep.record import IN_PROGRESS, StepRecord, is_part_of
from ptreecli.ops.runs.metrics import base_name, best_named_in
from ptreecli.ops.runs.steps import RunStep, read_steps
from ptreecli.storage.litter import is_litter
from ptreecli.storage.removal import Links, mounts_in
from ptreecli.storage.staging import SUFFIX
from ptreecli.storage.store import Location
from ptreecli.units import KiB

_MADE_WITH_A_MODEL = re.compile(r".*\.(py|json|txt|model|codes|md)")
_GENERATED_CARD = re.compile(rb"---\n.*\n- generated_from_trainer\n.*", re.DOTALL)


def named_steps(run: RunFolder, best: Collection[str]) -> dict[int, tuple[str, bool]]:
    """The steps that a trainer will look for: why, and whether it would resume from that one."""
    best = set(best)
    for location in run.maybe_later:
        with suppress(PtreeError):
            best |= best_named_in(examine_unnumbered(run, location))
    names = dict.fromkeys(best, ("the trainer's best", False))
    for file in run.pointers:
        if span := file.span():
            text = span.part(0, min(span.length, 4 * KiB)).read().decode(errors="replace")
            names[base_name(text.strip())] = f"named by {file.name}", True
    return {
        number: names[name]
        for number in (run.steps if names else ())
        for name in (str(number), *[each.name for each in run.files_of(number)])
        if name in names
    }


class Protector:
    def __init__(self) -> None:
        self._links = Links()

    def reasons(
        self, run: RunFolder, numbers: Iterable[int], *, newest: Location | None
    ) -> dict[int, str]:
        """Those of these steps that must not be removed in favour of the `newest`. Without that,
        those that must not be changed."""
        links: Mapping[str, str] | None = None
        reasons = {}
        for step in read_steps(run, numbers):
            links = self._links.targets(step.location.parent) if links is None else links
            held = (_held_by(run, each, links) for each in run.files_of(step.number))
            if reason := next(filter(None, held), None) or _in_the_way(step, newest):
                reasons[step.number] = reason
        return reasons


def _held_by(run: RunFolder, step: Location, links: Mapping[str, str]) -> str | None:
    name, inside = step.name, f"{step.identity}/"
    if any(each.name == f".{name}{SUFFIX}" for each in run.unfinished):
        return IN_PROGRESS
    if name in links:
        return "it is a link"
    for link, target in links.items():
        if f"{target}/".startswith(inside) and not link.startswith(f"{name}/"):
            return f"the link {link} points to it"
    return None


def _in_the_way(step: RunStep, newest: Location | None) -> str | None:
    checkpoint, folder = step.checkpoint, step.location
    if (problem := StepRecord.of(step).problem) or checkpoint is None:
        return problem
    if newest is None:
        return "it is damaged" if checkpoint.faults or checkpoint.item_faults else None
    files = sorted(folder.files()) if folder.size() is None else []
    foreign = (key for key in files if not _is_spare(checkpoint, folder, key, newest))
    if name := next(foreign, None) or min(mounts_in(folder), default=None):
        return f"it holds {name}, which is no part of a checkpoint"
    return None


def _is_spare(checkpoint: Checkpoint, folder: Location, key: str, newest: Location) -> bool:
    """A model's own code and rare tokenizers go by any name, but every step has the same copy."""
    if is_part_of(checkpoint, key) or is_litter(key):
        return True
    with suppress(PtreeError):
        if _MADE_WITH_A_MODEL.fullmatch(key) and (folder / key).size() and (newest / key).size():
            file, other = (Companion.of_file(each / key, "") for each in (folder, newest))
            is_card = key == "README.md" and file.data.size < 1024 * KiB
            return file.is_same(other) or bool(is_card and _GENERATED_CARD.match(file.read()))
    return False
