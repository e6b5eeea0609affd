"""From a location to a checkpoint."""

from __future__ import annotations

from contextlib import suppress

from ptreecli.errors import DamageError, FormatError, NotFoundError, UsageError, missing
from ptreecli.findings import Finding
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common.documents import read_object, refuse_stand_in
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.common.times import WriteTime
from ptreecli.formats.common.unfinished import is_unfinished, unfinished
from ptreecli.formats.detect import runs
from ptreecli.formats.detect.pointers import pointed_to
from ptreecli.formats.detect.table import recognise
from ptreecli.formats.orbax import files as orbax
from ptreecli.storage.staging import SUFFIX
from ptreecli.storage.store import Location
from ptreecli.tree.branches import lookup
from ptreecli.tree.nodes import unnoted
from ptreecli.tree.paths import Path

_MOST_LOOKS = 4
_COUNTERS = ("global_step", "step", "iteration", "iter_num", "iter", "epoch")


def examine(location: Location) -> Checkpoint | runs.RunFolder:
    """What lies at `location`. A damaged checkpoint may come back too, with its `faults`."""
    probe = Probe.of(location)
    if probe is None:
        from ptreecli.formats.detect.refusals import not_found

        raise not_found(location)
    *folders, name = location.identity.split("/")
    if any(map(is_unfinished, [name, *folders[-1:]])) or any(f.endswith(SUFFIX) for f in folders):
        raise unfinished(location)
    refuse_stand_in(probe.head or b"", location)
    sign = recognise(probe, certain=True)
    run = None if sign else runs.find_run(probe)
    if not sign and not (run and run.steps):
        sign = recognise(probe, certain=False)
    if sign:
        return sign.read(probe)
    if run:
        return run
    if inner := pointed_to(probe):
        found = examine(inner)
        if isinstance(found, Checkpoint):
            found.opened_as = location
        return found
    from ptreecli.formats.detect.refusals import unrecognised

    _refuse_remains(probe)
    raise unrecognised(probe)


def _refuse_remains(probe: Probe) -> None:
    """A folder that has lost the very file by which it is recognised is damaged, not unknown."""
    from ptreecli.formats.zarr.native import nodes, reader

    if orbax.has_tree_parts(probe.files, probe.folders):
        raise missing(probe.location / orbax.TREE_METADATA)
    for name in sorted(probe.folders)[:_MOST_LOOKS]:
        try:
            node = read_object(probe.location / name / "zarr.json")
        except (DamageError, FormatError):
            continue
        if nodes.is_ours(node) and not nodes.is_root(node):
            raise reader.rootless(probe.location)


def examine_step(run: runs.RunFolder, step: int) -> Checkpoint:
    try:
        found = examine(run.steps[step])
    except (DamageError, FormatError, NotFoundError):
        _refuse_uncommitted(run, step)
        raise
    if isinstance(found, runs.RunFolder) or found.format == "orbax":
        _refuse_uncommitted(run, step)
    if isinstance(found, runs.RunFolder):
        hint = f"Name one of them, such as {run.steps[step]}."
        raise UsageError("holds runs, not steps", file=run.steps[step].parent, hint=hint)
    found.step, found.steps, found.opened_as = step, list(run.steps), run.steps[step].parent
    return found


def _refuse_uncommitted(run: runs.RunFolder, step: int) -> None:
    """Where folders cannot be renamed, Orbax writes a step under its final name, and a marker last.
    Old versions wrote none, so its absence counts only after a step that has it."""
    location = run.steps[step]
    probe = Probe.of(location)
    if probe is None and not location.store.remote:
        return
    if probe is None or probe == Probe(location):  # Only the folder has been made.
        raise unfinished(location)
    if probe.head is not None or not probe.files <= {*orbax.OWN_FILES} - {orbax.COMMIT_MARKER}:
        return
    earlier = [each for number, each in run.steps.items() if number < step][-_MOST_LOOKS:]
    if any((each / orbax.COMMIT_MARKER).span() for each in reversed(earlier)):
        with suppress(DamageError, FormatError):
            if read_object(location / orbax.STEP_METADATA).get("commit_timestamp_nsecs"):
                return
        raise unfinished(location)


def examine_unnumbered(run: runs.RunFolder, location: Location) -> Checkpoint:
    found = pick_step(examine(location), None, location)
    found.steps, found.opened_as = list(run.steps), location.parent
    return found


def _latest_beside(run: runs.RunFolder, latest: Checkpoint) -> Checkpoint:
    """The newest step, or a checkpoint such as `last.ckpt` if that is later."""
    for location in run.maybe_later:
        other = examine_unnumbered(run, location)
        latest = other if _is_later(other, latest) else latest
    return latest


def _is_later(one: Checkpoint, other: Checkpoint) -> bool:
    """By the counters that they hold. Else its name is believed, unless it is plainly older."""
    for name in _COUNTERS:
        own, theirs = (unnoted(lookup(each.tree, Path(name))[1]) for each in (one, other))
        if type(own) is type(theirs) is int and (own != theirs or name != "epoch"):
            return own > theirs
    written, before = WriteTime.of(one), WriteTime.of(other)
    return not (written and before and before.is_after(written))


def run_of(found: Checkpoint | runs.RunFolder) -> runs.RunFolder | None:
    """A run, or the steps that lie in the folder of a final model."""
    if isinstance(found, runs.RunFolder):
        return found
    return runs.RunFolder(found.inner_steps, []) if found.inner_steps else None


def check_step(found: Checkpoint | runs.RunFolder, step: int, location: Location) -> runs.RunFolder:
    """`found` as a run that has this step."""
    run = run_of(found)
    if run is None:
        raise UsageError("is one checkpoint, so `step` does not apply", file=location)
    if step not in run.steps:
        known = ", ".join(map(str, list(run.steps)[-12:])) or "none"
        raise UsageError(f"has no finished step {step}", file=location, hint=f"Latest: {known}.")
    return run


def pick_step(
    found: Checkpoint | runs.RunFolder, step: int | None, location: Location
) -> Checkpoint:
    """The checkpoint itself, a given step of a run, or its final model or latest finished step."""
    if step is not None:
        return examine_step(check_step(found, step, location), step)
    if isinstance(found, Checkpoint):
        return found
    if found.final:
        return examine_unnumbered(found, found.final)
    skipped = []
    for step in reversed(found.steps):
        try:
            checkpoint = examine_step(found, step)
        except DamageError as error:
            if error.code != "unfinished":
                raise
            skipped.append(Finding.of(error, "warning"))
        else:
            checkpoint = _latest_beside(found, checkpoint)
            checkpoint.findings += skipped
            return checkpoint
    raise unfinished([*found.steps.values(), *found.unfinished][-1])
