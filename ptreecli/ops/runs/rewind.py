"""Going back: the later steps are set aside, in a folder where nothing counts them.

The move is one empty file, which hides those steps from every reader. They are then carried to
their new place one by one, and the file goes last, so a cut-off move can be finished at any time.
"""

from __future__ import annotations

import itertools
import os
from contextlib import suppress

from ptreecli.errors import DamageError
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.detect.runs import REWINDING, SET_ASIDE, RunFolder, find_run
from ptreecli.storage.locate import locate
from ptreecli.storage.removal import move_whole, write_mark
from ptreecli.storage.store import Location


def rewind(folder: Location, step: int) -> None:
    """Set aside the steps after this one."""
    taken = (folder / SET_ASIDE).entries() or {}
    names = (f"after-{step}" + f".{n}" * (n > 1) for n in itertools.count(1))
    write_mark(folder / f".{next(name for name in names if name not in taken)}{REWINDING}")
    finish_rewind(_listed(locate(str(folder))))


def finish_rewind(run: RunFolder) -> None:
    """Only the run's writer may: after it, later steps belong to the run again."""
    if mark := run.rewinding:
        aside = mark.parent / SET_ASIDE / mark.name[1 : -len(REWINDING)]
        for step in run.leaving:
            move_whole(step, aside / step.name)
        write_mark(mark, remove=True)


def set_aside_in(folder: Location) -> dict[str, RunFolder]:
    """What earlier moves have set aside, by its path in the run. Each is a run of its own."""
    names = sorted((folder / SET_ASIDE).entries() or ())
    runs = {f"{SET_ASIDE}/{n}": folder / SET_ASIDE / n for n in names if n.startswith("after-")}
    return {name: run for name, place in runs.items() if (run := _listed(place)).steps}


def remove_if_empty(aside: Location) -> None:
    """One of those folders, and then the one that holds them. A bucket has no empty folders."""
    with suppress(OSError):
        for folder in () if aside.store.remote else (aside, aside.parent):
            os.rmdir(folder.identity)


def _listed(folder: Location) -> RunFolder:
    try:
        probe = Probe.of(folder)
    except DamageError:
        probe = None
    return (probe and find_run(probe)) or RunFolder({}, [])
