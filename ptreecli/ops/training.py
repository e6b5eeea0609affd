"""`ptreecli.Run`: the checkpoints of a training run."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Self

from ptreecli.engine.executor import DEFAULT_BUDGET
from ptreecli.engine.group import PEERS, TIMEOUT, Membership
from ptreecli.errors import DamageError, FormatError, NotFoundError, UsageError, warn
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.contents import Contents
from ptreecli.formats.detect.runs import find_run
from ptreecli.formats.detect.table import recognise
from ptreecli.frameworks.table import job_process
from ptreecli.ops.api import validate
from ptreecli.ops.load.load import load
from ptreecli.ops.open import Where
from ptreecli.ops.resources import Resources
from ptreecli.ops.runs.keep import Keep
from ptreecli.ops.runs.metrics import Metrics
from ptreecli.ops.runs.remove import apply_keep
from ptreecli.ops.save.background import Saving, settle
from ptreecli.ops.save.request import Save, fixed_path
from ptreecli.ops.save.save import checked_metadata, stored_tree
from ptreecli.ops.write.write import Output
from ptreecli.storage.locate import clear_leftovers, locate
from ptreecli.storage.parallel import ask_each
from ptreecli.storage.staging import SUFFIX
from ptreecli.storage.store import Location
from ptreecli.tree.auto import auto
from ptreecli.tree.cursor import Walk
from ptreecli.units import parse_size

_LEFTOVER = re.compile(rf"\.(([0-9]+)({re.escape(PEERS)})?){re.escape(SUFFIX)}")


class Run:
    """A folder of numbered steps, which saves in the background and keeps those that matter.

    A step stays if it is among the `keep_last`, a multiple of `keep_every`, or among the
    `keep_best` by a metric, as in `by="min:loss"`. With none of these, all stay. In a job of
    several JAX or PyTorch processes, or with `process`, every process must call `save`.

    Every call first waits for the save in flight, and raises its failure. So does leaving a `with`.
    """

    def __init__(
        self,
        path: Where,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        by: str | None = None,
        process: tuple[int, int] | None = None,
        timeout: float = TIMEOUT,
        max_memory: int | str = DEFAULT_BUDGET,
        compress: str | None = None,
    ) -> None:
        self._path, self._keep = fixed_path(path), Keep.of(keep_last, keep_every, keep_best, by)
        self._membership, self._compress = Membership.of(process, timeout), compress
        self._resources = Resources(parse_size(max_memory))
        self._saving: Saving | None = None
        self._metrics: dict[int, Metrics] = {}

    @property
    def steps(self) -> list[int]:
        """The numbers of the finished steps, in rising order."""
        self.wait()
        steps = self._locations()
        finished = ask_each(locate(self._path), _is_finished, steps.values())
        return [number for number, is_so in zip(steps, finished, strict=True) if is_so]

    @property
    def latest(self) -> int | None:
        return max(self.steps, default=None)

    def save(
        self,
        step: int,
        tree: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        walk: Walk = auto,
        force: bool = False,
        background: bool = True,
    ) -> Saving | None:
        """Save a step as `ptreecli.save` would, and then remove those that no rule keeps.

        `metrics` are numbers or 0-d arrays. They and `metadata` are taken from the first process.
        """
        self.wait()
        step, noted = _checked_step(step), checked_metadata(metadata or {})
        if metrics is not None:
            noted["metrics"] = checked_metadata(_numbers("metrics", metrics))
        membership = self._membership._replace(process=self._membership.process or job_process())
        output = Output("zarr", force, compress=self._compress, resources=self._resources)
        contents, path = Contents(stored_tree(walk, tree), noted), f"{self._path}/{step}"
        request = Save(contents, path, output, membership, self._tidying(step))
        self._saving = request.start() if background else request.run()
        return self._saving

    def load(self, step: int | str | None = None, **options: Any) -> Any:
        """The latest step, that of a number, or the best as in "min:loss". The options are those of
        `ptreecli.load`. A damaged step raises, and is never passed over in silence."""
        steps = self.steps
        if not steps:
            hint = "Load only if `latest` is not None."
            raise NotFoundError("the run has no finished step", file=self._path, hint=hint)
        try:
            return load(self._path, step=steps[-1] if step is None else step, **options)
        except (DamageError, FormatError) as error:
            newest = next((n for n in reversed(steps) if _is_sound(f"{self._path}/{n}")), None)
            error.hint = (
                "No step of the run is sound."
                if newest is None
                else f"The newest sound step is {newest}: load it with `step={newest}`, "
                "and move the damaged one away."
            )
            raise

    def wait(self) -> None:
        """Until the save in flight is durable, and the steps that it displaces are gone."""
        if self._saving:
            settle(self._saving)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()

    def __repr__(self) -> str:
        return f"<run at {self._path}>"

    def _locations(self) -> dict[int, Location]:
        probe = Probe.of(locate(self._path))
        if probe and (probe.head is not None or recognise(probe, certain=True)):
            hint = "Name the folder that holds the steps."
            raise UsageError("is a file or one checkpoint, not a run", file=self._path, hint=hint)
        run = probe and find_run(probe)
        return run.steps if run else {}

    @contextmanager
    def _tidying(self, step: int) -> Iterator[None]:
        """What the first process does before a save, and after its commit."""
        folder, steps = locate(self._path), self._locations()
        for number, location in steps.items():
            if location.name != str(number):
                message = (
                    f"holds steps that are named like {location.name}, and not by number alone"
                )
                raise UsageError(message, file=folder, hint="Save to another folder.")
        for name in sorted(folder.entries() or (), key=lambda name: PEERS not in name):
            if (leftover := _LEFTOVER.fullmatch(name)) and int(leftover[2]) != step:
                clear_leftovers(folder / leftover[1], keep_resumable=False)
        yield
        self._metrics.pop(step, None)
        removed = apply_keep(locate(self._path), self._keep, self._metrics, newest=step)
        if (latest := max(self._locations())) > step:
            self._warn(
                f"step {step} is saved, but {latest} is still the latest, which a restart loads"
            )
        if removed and (by := self._keep.by) and not by.ranked(self._metrics):
            self._warn(f"no step is kept as the best, since none has a finite {by.metric!r}")

    def _warn(self, message: str) -> None:
        warn(f"{self._path}: {message}")


def _is_finished(step: Location) -> bool:
    """In a bucket a step is built in place, under a marker. On a disk it appears whole."""
    with suppress(DamageError):
        step.entries()
        return True
    return False


def _is_sound(step: str) -> bool:
    with suppress(FormatError):
        return bool(validate(step).ok)
    return False


def _checked_step(step: Any) -> int:
    with suppress(TypeError):
        if 0 <= (number := operator.index(step)) < 10**18:
            return number
    raise UsageError(f"a step is a whole number that is not negative, not {step!r}")


def _numbers(name: str, value: Any) -> Any:
    """Metrics as strict JSON."""
    if isinstance(value, Mapping):
        return {key: _numbers(key, each) for key, each in value.items()}
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, int | float):
        raise UsageError(
            f"{name!r} is no number, but a {type(value).__name__}", hint="Put it in `metadata`."
        )
    return number if math.isfinite(number) else str(number)
