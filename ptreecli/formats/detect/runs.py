"""Training runs: folders that hold one checkpoint for each step."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ptreecli.errors import UsageError
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.common.unfinished import is_unfinished
from ptreecli.formats.detect.table import recognise
from ptreecli.storage.store import Location

_STEP = re.compile(
    r"(?P<prefix>.*[_=-]|[A-Za-z]*|.*(?:step|epoch|iter))(?P<number>[0-9]{1,18})(?P<suffix>\.[a-z]+)?"
)
# Lightning writes `epoch=2-step=150.ckpt`, with any metrics anywhere in the name.
_LIGHTNING = [
    re.compile(
        rf"(?P<prefix>[^=]*?)(\w+=.*[_-])?{counter}=(?P<number>[0-9]{{1,18}})([_-].*)?\.ckpt"
    )
    for counter in ("step", "epoch")
]
# In other formats it must be just so: the `seed=1-step=150.pt` of a sweep is no step of one run.
_EPOCH = re.compile(r"epoch=([0-9]{1,18})[_-](step=[0-9]+)([_-]\w+=-?[0-9]+\.[0-9]+)*")
_STEP_SUFFIXES = (".zarr", ".ocdbt", ".safetensors", ".msgpack", ".npz", ".pt", ".pth", ".ckpt")
# `seed_1`, `fold_2` and `shard_3` are no steps: no later one supersedes them.
_MEANS_STEP = re.compile(
    r"""(.*[_.-])?( (global_?|train_?)?steps? | check_?points? | ch?kpts? | iter(ation)?s? | it
      | epochs? | ep | updates? | batch | snapshot | save | state | model | net | weights | params
    )[_=-]? |""",
    re.IGNORECASE | re.VERBOSE,
)
_WORDED = re.compile(r"(?:[^.].*[_-])?(final|last|latest|best)(?:[_-][^.]*)?(\.[a-z]+)?")
_VERSIONED = re.compile(r"(.*?)(?:-v([0-9]{1,9}))?\.ckpt")  # Lightning's, for a name that is taken.
_TEMPORARY = ("tmp_", "tmp-")  # Before a step's name, until its trainer renames it.
_POINTERS = ("latest", "last_checkpoint", "latest_checkpointed_iteration.txt")

SET_ASIDE, REWINDING = "set-aside", ".ptree-rewind"
_REWIND_MARK = re.compile(rf"\.after-([0-9]{{1,18}})(\.[0-9]+)?{re.escape(REWINDING)}")


class RunFolder(NamedTuple):
    steps: dict[int, Location]  # In rising order.
    unfinished: list[Location]
    unnumbered: Sequence[Location] = ()  # Such as `model_final.pth`, `last.ckpt` or `model.pt`.
    twins: Mapping[int, Sequence[Location]] = {}  # Earlier files of the same step.
    pointers: Sequence[Location] = ()  # Files that name the step to resume from.
    rewinding: Location | None = None  # The mark of a rewind that is under way.
    leaving: Sequence[Location] = ()  # The steps that it has set aside, but not yet moved.

    @property
    def final(self) -> Location | None:
        """The model that was saved when training ended, which is later than every step."""
        found = [each for each in self.unnumbered if _word(each.name) == "final"]
        return found[0] if len(found) == 1 else None

    @property
    def maybe_later(self) -> list[Location]:
        """Those of `unnumbered` that may be newer than every step."""
        return [each for each in self.unnumbered if _word(each.name) != "best"]

    def files_of(self, step: int) -> list[Location]:
        return [*self.twins.get(step, ()), self.steps[step]]


def find_run(probe: Probe) -> RunFolder | None:
    folder, pending = probe.location, []
    series: dict[tuple[str, str], dict[int, list[str]]] = {}
    for name in probe.files | probe.folders:
        if numbered := _numbered(name):
            series.setdefault((numbered[0], numbered[2]), {}).setdefault(numbered[1], []).append(
                name
            )
        elif is_unfinished(name) or (name.startswith(_TEMPORARY) and _numbered(name[4:])):
            pending.append(name)
    series = {
        kind: series[kind] for kind in sorted(series) if _are_steps(probe, kind, series[kind])
    }
    if len(series) > 1:
        kinds = ", ".join(f"{prefix}N{suffix}" for prefix, suffix in list(series)[:6])
        hint = "Name the checkpoint that you mean."
        raise UsageError(f"holds several series of steps: {kinds}", file=folder, hint=hint)
    unfinished = [folder / name for name in sorted(pending)]
    if not series:
        return RunFolder({}, unfinished) if unfinished else None
    (((prefix, suffix), names),) = series.items()
    twins = {n: _by_version(folder, each) for n, each in names.items() if len(each) > 1}
    steps = {n: twins[n].pop() if n in twins else folder / names[n][0] for n in sorted(names)}
    named = [_EPOCH.search(names[n][0]) for n in steps] if suffix != ".ckpt" else []
    if (epochs := [int(each[1]) for each in named if each]) != sorted(epochs):
        message = "holds steps that do not rise with their epochs"
        raise UsageError(message, file=folder, hint="Name the checkpoint that you mean.")
    mark = next(filter(None, map(_REWIND_MARK.fullmatch, probe.files)), None)
    leaving = [steps.pop(n) for n in list(steps) if n > int(mark[1])] if mark else []
    pointers = [folder / name for name in _POINTERS if name in probe.files]
    others = _unnumbered(probe, steps, prefix, suffix)
    return RunFolder(steps, unfinished, others, twins, pointers, mark and folder / mark[0], leaving)


@functools.lru_cache(maxsize=1 << 16)  # `Run` lists its folder at every save.
def _numbered(name: str) -> tuple[str, int, str] | None:
    """The step's number, between what all the names of its series start and end with."""
    if name.startswith((".", *_TEMPORARY)) or is_unfinished(name) or "-of-" in name:
        return None
    for pattern in _LIGHTNING:
        if step := pattern.fullmatch(name):
            return f"{step['prefix']}step=", int(step["number"]), ".ckpt"
    step = _STEP.fullmatch(re.sub(r"(?<=[0-9])-v[0-9]+(?=\.ckpt$)", "", _EPOCH.sub(r"\2", name)))
    if not step or step["suffix"] not in (None, *_STEP_SUFFIXES):
        return None
    return step["prefix"], int(step["number"]), step["suffix"] or ""


def _are_steps(probe: Probe, kind: tuple[str, str], names: Mapping[int, list[str]]) -> bool:
    """Orbax's manager takes any prefix, but only it writes the items `default` and `metrics`."""
    if _MEANS_STEP.fullmatch(kind[0]):
        return True
    first = probe.location / names[min(names)][0]
    items = ("default/_METADATA", "metrics/metrics") if first.name in probe.folders else ()
    return any((first / each).size() is not None for each in items)


def _by_version(folder: Location, names: list[str]) -> list[Location]:
    found = [each for name in names if (each := _VERSIONED.fullmatch(name))]
    if len(found) < len(names) or len({each[1] for each in found}) > 1:
        message = f"holds {' and '.join(sorted(names)[:2])}, which are the same step"
        raise UsageError(message, file=folder, hint="Name the one that you mean.")
    return [folder / each[0] for each in sorted(found, key=lambda each: int(each[2] or 0))]


def _word(name: str) -> str | None:
    match = _WORDED.fullmatch(name)
    return match[1] if match else None


def _unnumbered(
    probe: Probe, steps: dict[int, Location], prefix: str, suffix: str
) -> list[Location]:
    """The checkpoints beside the steps, such as `last.ckpt`, unless they are links to a step."""
    are_files = bool(probe.files) and any(step.name in probe.files for step in steps.values())
    stem = prefix.removesuffix("step=").rstrip("_=-")
    found = [
        probe.location / name
        for name in (probe.files if are_files else probe.folders)
        if not _numbered(name) and not is_unfinished(name)
        if _word(name) or name == stem + suffix
        if name.endswith(suffix) and (suffix or not are_files)
    ]
    known = {step.identity for step in steps.values()} if found else ()
    found.sort(key=str)
    return [each for each in found if each.identity not in known and (suffix or _opens(each))]


def _opens(folder: Location) -> object:
    """Whether it is a checkpoint, as `final_model` is and `final_plots` is not."""
    probe = Probe.of(folder)
    return probe and (recognise(probe, certain=True) or recognise(probe, certain=False))
