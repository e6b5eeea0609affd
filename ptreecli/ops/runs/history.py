"""Whether the steps in a folder come from one training."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import NamedTuple

from ptreecli.errors import DamageError, FormatError, StorageError
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common.times import WriteTime
from ptreecli.formats.detect.examine import examine_unnumbered
from ptreecli.formats.detect.runs import RunFolder
from ptreecli.formats.folder.beside import is_optimiser
from ptreecli.lazy.ties import are_equal
from ptreecli.ops.runs.metrics import trainer_log
from ptreecli.refusals import refuse
from ptreecli.tree.paths import Path

RUN = "run"
"""Under this name in a checkpoint's layout, `Run` notes what it knew of a step."""

_OPTIMISER = re.compile(r"(.*_)?(opt|optim|optimi[sz]ers?)(_states?(_dict)?)?")


def is_of_optimiser(path: Path) -> bool:
    return any(_OPTIMISER.fullmatch(str(key)) for key in path.keys)


def has_optimiser(checkpoint: Checkpoint) -> bool:
    tops = {Path.of(path.keys[:2]) for path, _ in checkpoint.contents.arrays}
    return any(map(is_optimiser, checkpoint.other_items)) or any(map(is_of_optimiser, tops))


class _Origin(NamedTuple):
    written: WriteTime | None
    has_optimiser: bool
    is_vouched: bool  # `Run` or Trainer's log says which history it is of, so its time need not.
    logged: int  # The length of Trainer's log.
    last_entry: str


class History:
    """Add the steps, and then `check` them."""

    def __init__(self, run: RunFolder) -> None:
        self._run, self._origins = run, dict[int, _Origin]()
        self._newest_log: tuple[int, list[object]] = -1, []

    def add(self, number: int, checkpoint: Checkpoint | None) -> None:
        """A step that cannot be read tells nothing."""
        with suppress(DamageError, FormatError, StorageError):
            if checkpoint:
                self._add(number, checkpoint)

    def _add(self, number: int, checkpoint: Checkpoint) -> None:
        log = trainer_log(checkpoint)
        if log and number > self._newest_log[0]:
            self._newest_log = number, log
        is_vouched = bool(log) or RUN in checkpoint.contents.layout
        origin = WriteTime.of(checkpoint), has_optimiser(checkpoint), is_vouched
        self._origins[number] = _Origin(*origin, len(log), json.dumps(log[-1:]))
        for twin in self._run.twins.get(number, ()):
            other = dict(examine_unnumbered(self._run, twin).contents.arrays)
            shared = [(x, other[path]) for path, x in checkpoint.contents.arrays if path in other]
            if not (shared and all(are_equal(*pair) for pair in shared)):
                self._refuse(f"{twin.name} and {checkpoint.location.name} hold other weights")

    def check(self) -> None:
        newest, log = self._newest_log
        for number, each in sorted(self._origins.items()):
            if each.logged and json.dumps(log[each.logged - 1 : each.logged]) != each.last_entry:
                self._refuse(f"the log of step {newest} does not go on from that of step {number}")
        # A step that lacks the optimiser of the others may have been written again to slim it.
        wanted = any(each.has_optimiser for each in self._origins.values())
        timed = sorted(
            (each.written, number)
            for number, each in self._origins.items()
            if each.written and each.has_optimiser == wanted
        )
        # A copy writes steps in any order, but without a pause.
        before_pause = highest = -1
        for place, (written, number) in enumerate(timed):
            if place and written.is_after(timed[place - 1][0]):
                before_pause = highest
            highest = max(highest, number)
            if number < before_pause and not all(
                self._origins[n].is_vouched for n in (number, before_pause)
            ):
                self._refuse(f"step {number} was saved after step {before_pause}")

    def _refuse(self, evidence: str) -> None:
        folder = next(iter(self._run.steps.values())).parent
        hint = "Move the steps of one training to another folder."
        refuse(
            "mixed-history", f"its steps are not one history: {evidence}", file=folder, hint=hint
        )
