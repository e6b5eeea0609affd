"""Whether an output may be written where the user asked, and what it would replace."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ptreecli.errors import PtreeError, StorageError, UsageError
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.common.unfinished import is_unfinished
from ptreecli.formats.detect.examine import examine
from ptreecli.formats.detect.runs import RunFolder
from ptreecli.formats.detect.table import WRITABLE
from ptreecli.formats.writer import WriteOptions
from ptreecli.storage.store import Location
from ptreecli.units import format_size

_OUR_SUFFIXES = (".npy", *filter(None, (each.suffix for each in WRITABLE.values())))


def check_apart(target: Location, inputs: Iterable[Location]) -> None:
    """Inputs are never changed, so the output may not be one, hold one, or lie in one."""
    if is_unfinished(target.name):
        raise UsageError("this name marks an unfinished save", file=target, hint="Choose another.")
    outer = target.identity.rstrip("/") + "/"
    for source in inputs:
        inner = source.identity.rstrip("/") + "/"
        if inner.startswith(outer) or outer.startswith(inner):
            relation = "is" if inner == outer else "holds" if len(inner) > len(outer) else "lies in"
            hint = "ptree never changes an input. Choose another output."
            raise UsageError(f"the output {relation} the input {source}", file=target, hint=hint)


def check_space(target: Location, free: int | None, needed: int, options: WriteOptions) -> None:
    """What compression saves is not known beforehand, so such a job may try."""
    if free is not None and needed > free and options.compress in (None, "none"):
        message = f"needs {format_size(needed)}, and its disk has {format_size(free)} free"
        raise StorageError(message, file=target, hint="Free some space, or write elsewhere.")


def replaced_files(target: Location, *, force: bool) -> Callable[[str], bool] | None:
    """Tells which files at `target` the output replaces. None if the place is free."""
    probe = Probe.of(target)
    if probe is None or (probe.head is None and not probe.files and not probe.folders):
        return None
    if not force:
        raise UsageError("already exists", file=target, hint="Add `force=True` to replace it.")
    if probe.head == b"" or probe.is_named(*_OUR_SUFFIXES):
        return lambda key: True
    try:
        found = examine(target)
        # Many kinds of file begin like a damaged checkpoint: a PNG, say, like msgpack.
        if probe.head and not isinstance(found, RunFolder) and found.faults:
            raise found.faults[0]
    except PtreeError as error:
        if isinstance(error, StorageError):
            raise
        raise UsageError(
            f"`force` replaces only a checkpoint, and this does not open as one ({error.message})",
            file=target,
            hint="Move it away, or choose another output.",
        ) from None
    if isinstance(found, RunFolder):
        hint = f"Name one step, such as {target / str(max(found.steps, default=0) + 1)}."
        raise UsageError(
            "is a run of steps, which `force` does not replace", file=target, hint=hint
        )
    if probe.head is None and found.location != target:
        hint = f"That is {found.location}."
        raise UsageError("only points to a checkpoint, which lies below it", file=target, hint=hint)
    return found.owns
