"""Training runs: folders that hold one checkpoint for each step."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from ptreecli.errors import UsageError
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.common.unfinished import is_unfinished
from ptreecli.formats.detect.table import recognise
from ptreecli.storage.store import Location

_STEP = re.compile(
    r"(?P<prefix>.*[_=-]|[a-z]*|global_step)(?P<number>[0-9]{1,18})(?P<suffix>\.[a-z]+)?"
)
# Lightning writes `epoch=2-step=150.ckpt`, with any metrics anywhere in the name.
_LIGHTNING = [
    re.compile(
        rf"(?P<prefix>[^=]*?)(\w+=.*[_-])?{counter}=(?P<number>[0-9]{{1,18}})([_-].*)?\.ckpt"
    )
    for counter in ("step", "epoch")
]
_STEP_SUFFIXES = (".zarr", ".ocdbt", ".safetensors", ".msgpack", ".npz", ".pt", ".pth", ".ckpt")
_PART = re.compile(
    r"(.*[_.-])?(rank|shard|part|layer|block|expert|worker|process|host|tp|pp)s?[_=-]?",
    re.IGNORECASE,
)
_WORDED = re.compile(r"(?:[^.].*[_-])?(final|last|latest|best)(?:[_-][^.]*)?(\.[a-z]+)?")


class RunFolder(NamedTuple):
    steps: dict[int, Location]  # In rising order.
    unfinished: list[Location]
    unnumbered: Sequence[Location] = ()  # Such as `model_final.pth`, `last.ckpt` or `model.pt`.

    @property
    def final(self) -> Location | None:
        """The model that was saved when training ended, which is later than every step."""
        found = [each for each in self.unnumbered if _word(each.name) == "final"]
        return found[0] if len(found) == 1 else None

    @property
    def maybe_later(self) -> list[Location]:
        """Those of `unnumbered` that may be newer than every step."""
        return [each for each in self.unnumbered if _word(each.name) != "best"]


def find_run(probe: Probe) -> RunFolder | None:
    series: dict[tuple[str, str], dict[int, Location]] = {}
    names = sorted(probe.files | probe.folders)
    for name in names:
        if numbered := _numbered(name):
            prefix, number, suffix = numbered
            steps = series.setdefault((prefix, suffix), {})
            if twin := steps.get(number):
                message = f"holds {twin.name} and {name}, which are the same step"
                raise UsageError(message, file=probe.location, hint="Name the one that you mean.")
            steps[number] = probe.location / name
    if len(series) > 1:
        kinds = ", ".join(f"{prefix}N{suffix}" for prefix, suffix in list(series)[:6])
        hint = "Name the checkpoint that you mean."
        raise UsageError(f"holds several series of steps: {kinds}", file=probe.location, hint=hint)
    pending = [probe.location / name for name in names if is_unfinished(name)]
    if not series:
        return RunFolder({}, pending) if pending else None
    (((prefix, suffix), steps),) = series.items()
    return RunFolder(
        dict(sorted(steps.items())), pending, _unnumbered(probe, steps, prefix, suffix)
    )


def _numbered(name: str) -> tuple[str, int, str] | None:
    """The step's number, between what all the names of its series start and end with."""
    if name[0] == "." or is_unfinished(name) or "-of-" in name:
        return None
    for pattern in _LIGHTNING:
        if step := pattern.fullmatch(name):
            return step["prefix"], int(step["number"]), ".ckpt"
    step = _STEP.fullmatch(name)
    # A piece of a model is no step: no later one supersedes it.
    if not step or _PART.fullmatch(step["prefix"]) or step["suffix"] not in (None, *_STEP_SUFFIXES):
        return None
    return step["prefix"], int(step["number"]), step["suffix"] or ""


def _word(name: str) -> str | None:
    match = _WORDED.fullmatch(name)
    return match[1] if match else None


def _unnumbered(
    probe: Probe, steps: dict[int, Location], prefix: str, suffix: str
) -> list[Location]:
    """The checkpoints beside the steps, such as `last.ckpt`, unless they are links to a step."""
    are_files = any(step.name in probe.files for step in steps.values())
    found = [
        probe.location / name
        for name in sorted(probe.files if are_files else probe.folders)
        if _word(name) or name == prefix.rstrip("_=-") + suffix
        if not _numbered(name) and not is_unfinished(name)
        if name.endswith(suffix) and (suffix or not are_files)
    ]
    known = {step.identity for step in steps.values()} if found else ()
    return [each for each in found if each.identity not in known and (suffix or _opens(each))]


def _opens(folder: Location) -> object:
    """Whether it is a checkpoint, as `final_model` is and `final_plots` is not."""
    probe = Probe.of(folder)
    return probe and (recognise(probe, certain=True) or recognise(probe, certain=False))
