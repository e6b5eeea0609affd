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
from ptreecli.errors import DamageError, FormatError, NotFoundError, PtreeError, UsageError
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.detect.examine import check_step, examine_step
from ptreecli.formats.detect.runs import RunFolder, find_run
from ptreecli.formats.detect.table import recognise
from ptreecli.formats.orbax.step import as_step
from ptreecli.frameworks.table import job_process
from ptreecli.ops.api import validate
from ptreecli.ops.keep.keeper import Keeper
from ptreecli.ops.keep.rule import Keep
from ptreecli.ops.keep.watch import Watch
from ptreecli.ops.load.load import load
from ptreecli.ops.open import Where
from ptreecli.ops.resources import Resources
from ptreecli.ops.runs.metrics import METRICS, numbers_in
from ptreecli.ops.runs.rewind import finish_rewind, rewind
from ptreecli.ops.runs.steps import read_steps, resolve_step
from ptreecli.ops.save.background import Saving, settle
from ptreecli.ops.save.request import Save, fixed_path
from ptreecli.ops.save.save import checked_metadata, contents_of
from ptreecli.ops.write.write import Output
from ptreecli.storage.locate import clear_leftovers, locate
from ptreecli.storage.parallel import ask_each
from ptreecli.storage.removal import finish_removals, remove_whole
from ptreecli.storage.staging import SUFFIX
from ptreecli.storage.store import Location
from ptreecli.tree.auto import auto
from ptreecli.tree.cursor import Walk
from ptreecli.units import parse_size, some

_LEFTOVER = re.compile(rf"\.(([0-9]+)({re.escape(PEERS)})?){re.escape(SUFFIX)}")
_FORMATS = ("zarr", "orbax")


class Run:
    """A folder of numbered steps, which saves in the background and keeps those that matter.

    A step stays if it is among the `keep_last`, a multiple of `keep_every`, or among the
    `keep_best` by a metric, as in `by="min:loss"`. With none of these, all stay. The last step
    without NaNs always does. With `format="orbax"`, Orbax's manager reads the run and can go on
    with it. In a job of several JAX or PyTorch processes, or with `process`, every process must
    call `save`.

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
        format: str = "zarr",
        process: tuple[int, int] | None = None,
        timeout: float = TIMEOUT,
        max_memory: int | str = DEFAULT_BUDGET,
        compress: str | None = None,
    ) -> None:
        if format not in _FORMATS:
            raise UsageError(f"the `format` of a run is zarr or orbax, not {format!r}")
        keep = Keep.of(keep_last, keep_every, keep_best, by)
        resources, is_orbax = Resources(parse_size(max_memory)), format == "orbax"
        self._path, self._membership = fixed_path(path), Membership.of(process, timeout)
        self._output = Output(
            format, compress=compress, keep_sharding=is_orbax, resources=resources
        )
        self._keeper = Keeper(keep, resources, trusting=True)
        self._watch = Watch(for_nans=keep.has_rules)
        self._saving: Saving | None = None
        self._loaded: int | None = None  # Since the last save.
        self._saved: int | None = None  # The last that this object committed.
        self._items: tuple[str, ...] | None = None
        self._has_metric = False
        self._settled: set[str] = set()  # Steps that stay for their number, and bear on no other.

    @property
    def steps(self) -> list[int]:
        """The numbers of the finished steps, in rising order."""
        self.wait()
        steps = self._listed().steps
        finished = ask_each(locate(self._path), _is_finished, steps.values())
        return [number for number, is_so in zip(steps, finished, strict=True) if is_so]

    @property
    def latest(self) -> int | None:
        self.wait()
        return _latest(self._listed())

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
        After the `load` of an earlier step, a save at or below the latest first rewinds to that.
        """
        self.wait()
        step, noted = _checked_step(step), checked_metadata(metadata or {})
        if metrics is not None:
            noted[METRICS] = checked_metadata(_numbers(METRICS, metrics))
        membership = self._membership._replace(process=self._membership.process or job_process())
        rank, count = membership.process or (0, 1)
        if rank == 0:
            self._check_metrics(noted.get(METRICS))
        if self._saved is None or step <= self._saved:
            self._settled.clear()
            if count == 1:  # The first of several checks later, when it can tell the others.
                self._going_back(self._listed(), step, force)
        contents = contents_of(walk, tree).replace(metadata=noted)
        if self._output.format == "orbax":
            contents = as_step(contents.replace(items=self._orbax_items()))
        revise = self._watch.revising(lambda: self._before(step))
        output, leading = self._output._replace(force=force), self._tidying(step, force)
        request = Save(contents, f"{self._path}/{step}", output, membership, leading, revise)
        self._saving = request.start() if background else request.run()
        return self._saving

    def load(self, step: int | str | None = None, **options: Any) -> Any:
        """The latest step, that of a number, or the best as in "min:loss". The options are those of
        `ptreecli.load`. A damaged step raises, and is never passed over in silence."""
        steps = self.steps
        options.setdefault("process", self._membership.process)
        if not steps:
            hint = "Load only if `latest` is not None."
            raise NotFoundError("the run has no finished step", file=self._path, hint=hint)
        if isinstance(step, str):
            step = resolve_step(self._listed(), step, locate(self._path))
        step = steps[-1] if step is None else step
        try:
            loaded = load(self._path, step=step, **options)
        except (DamageError, FormatError) as error:
            newest = next((n for n in reversed(steps) if _is_sound(f"{self._path}/{n}")), None)
            error.hint = (
                "No step of the run is sound."
                if newest is None
                else f"The newest sound step is {newest}: load it with `step={newest}`."
            )
            raise
        self._loaded = step
        return loaded

    def rewind(self, step: int) -> None:
        """Make `step` the latest. Those after it are set aside, and not deleted.

        Of several processes only the first does it, and the others do not wait."""
        self.wait()
        run, step = self._listed(), _checked_step(step)
        examine_step(check_step(run, step, locate(self._path)), step)
        if (self._membership.process or job_process() or (0, 1))[0] == 0:
            finish_rewind(run)
            self._set_aside(run, step)
        self._loaded = self._saved = None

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

    def _listed(self) -> RunFolder:
        probe = Probe.of(locate(self._path))
        if probe and (probe.head is not None or recognise(probe, certain=True)):
            hint = "Name the folder that holds the steps."
            raise UsageError("is a file or one checkpoint, not a run", file=self._path, hint=hint)
        return (probe and find_run(probe)) or RunFolder({}, [])

    def _unsettled(self) -> RunFolder:
        """The part of the listing that a save needs, so that it costs no more in a long run."""
        if not self._settled:
            return self._listed()
        entries = (folder := locate(self._path)).entries() or {}
        names = frozenset(entries.keys() - self._settled)
        folders = frozenset(filter(entries.get, names))
        return find_run(Probe(folder, None, names - folders, folders)) or RunFolder({}, [])

    def _check_metrics(self, metrics: Any) -> None:
        """A misspelt name would cost the best step."""
        if (by := self._keeper.keep.by) and metrics and not self._has_metric:
            names, run = numbers_in(metrics), self._listed()
            earlier = (each.metrics for each in read_steps(run, reversed(run.steps)))
            if by.metric not in names and not any(by.metric in each for each in earlier):
                message = f"`by` names {by.metric!r}, but the metrics are {some(names, 12)}"
                hint = "Name one of them. Until it is first measured, pass it as NaN."
                raise UsageError(message, file=self._path, hint=hint)
            self._has_metric = True

    def _going_back(self, run: RunFolder, step: int, force: bool) -> int | None:
        """The step to rewind to before this one is saved. Raises if it has no place in the run."""
        if self._saved is None:
            self._check_kind(run)
        if (latest := _latest(run)) is None or step > latest:
            return None
        back = self._loaded if self._loaded is not None and self._loaded < latest else None
        if back is not None and (back < step or (force and back == step)):
            return back
        if step in run.steps and force:
            return None
        hint = "To go back, `load` or `rewind` to an earlier step first."
        if step in run.steps:
            hint += " To replace it, add `force=True`."
            raise UsageError(f"step {step} already exists", file=self._path, hint=hint)
        message = f"step {step} is before the latest, {latest}, which a restart would load"
        raise UsageError(message, file=self._path, hint=f"{hint} Or save to another folder.")

    def _check_kind(self, run: RunFolder) -> None:
        for number, location in run.steps.items():
            if location.name != str(number):
                message = f"holds steps that are named like {location.name}, not by number alone"
                raise UsageError(message, file=self._path, hint="Save to another folder.")
        if (newest := _newest(run)) and newest.format != self._output.format:
            ours = (
                f"Pass `format={newest.format!r}`, or save" if newest.format in _FORMATS else "Save"
            )
            message = f"holds {newest.format} steps, and this run writes {self._output.format}"
            raise UsageError(message, file=self._path, hint=f"{ours} to another folder.")

    def _orbax_items(self) -> tuple[str, ...]:
        """Those of the steps that are there, so that their reader can go on."""
        if self._items is None:
            newest = _newest(self._listed())
            if lost := newest and {*newest.attachments, *newest.other_items} - {METRICS}:
                message = f"its steps have items that `save` would leave out: {some(sorted(lost))}"
                raise UsageError(message, file=self._path, hint="Save to another folder.")
            self._items = newest.contents.items if newest else ()
        return self._items

    def _before(self, step: int) -> Checkpoint | None:
        """The step that this one follows, and which therefore stays where it is."""
        run, loaded = self._unsettled(), self._loaded
        below = loaded + 1 if loaded is not None and step <= max(run.steps, default=0) else step
        with suppress(PtreeError, ValueError):
            return examine_step(run, max(n for n in run.steps if n < min(below, step)))
        return None

    def _set_aside(self, run: RunFolder, step: int) -> None:
        if later := [number for number in run.steps if number > step]:
            self._keeper.forget(later)
            rewind(locate(self._path), step)

    @contextmanager
    def _tidying(self, step: int, force: bool) -> Iterator[None]:
        """What the first process does before a save, and after its commit."""
        folder, run = locate(self._path), self._unsettled()
        back = self._going_back(run, step, force)
        # After the first save, what lies beside a finished step is the work of a `prune`.
        in_use = () if self._saved is None else run.steps
        for name in sorted((each.name for each in run.unfinished), key=lambda n: PEERS not in n):
            leftover = _LEFTOVER.fullmatch(name)
            if leftover and int(leftover[2]) not in (step, *in_use):
                clear_leftovers(folder / leftover[1], keep_resumable=False)
        if self._saved is None:
            finish_removals(folder)
        finish_rewind(run)
        if back is not None:
            self._set_aside(run, back)
        self._saved = None
        yield
        self._loaded = None
        if self._keeper.keep.has_rules:
            self._remove_spare(step)
        self._saved = max(step, _latest(run) or 0) if force else step

    def _remove_spare(self, step: int) -> None:
        self._keeper.saved(run := self._unsettled(), step, self._watch.non_finite)
        decision = self._keeper.decide(thorough=bool(self._keeper.keep.every))
        if decision.spared and self._settled:  # One of those may have to stand in.
            self._settled.clear()
            self._remove_spare(step)
            return
        for number in decision.spare:
            remove_whole(run.steps[number])
        if not decision.spared:
            every = [f"every {self._keeper.keep.every}"]
            self._settled |= {str(n) for n, rules in decision.kept.items() if rules == every}


def _latest(run: RunFolder) -> int | None:
    return next((number for number in reversed(run.steps) if _is_finished(run.steps[number])), None)


def _newest(run: RunFolder) -> Checkpoint | None:
    return next(filter(None, (x.checkpoint for x in read_steps(run, reversed(run.steps)))), None)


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
