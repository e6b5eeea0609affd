"""Takes leaves and companions out of a step, in place, and changes nothing else."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ptreecli.errors import UsageError
from ptreecli.formats.accounting import account
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common.documents import read_object
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.companions import Companion
from ptreecli.formats.detect.table import WRITABLE
from ptreecli.formats.folder.beside import is_training_state
from ptreecli.formats.orbax import files as orbax
from ptreecli.formats.torch.cutting import ArchiveWriter, members_without
from ptreecli.formats.writer import WriteOptions
from ptreecli.lazy.leaf import arrays_of
from ptreecli.ops.keep.record import is_part_of
from ptreecli.ops.open import Selection, narrow
from ptreecli.ops.resources import Resources
from ptreecli.ops.runs.metrics import SLIMMED_STATE, TRAINER_STATE
from ptreecli.ops.runs.steps import stamps_at
from ptreecli.ops.write.job import Job, PlannedJob, run_job
from ptreecli.ops.write.write import Output, checked_job
from ptreecli.storage.locate import locate
from ptreecli.storage.removal import keeping_times, move_whole


class Slimming(NamedTuple):
    """`checkpoint` is without the parts that go, which hold about `size` bytes."""

    checkpoint: Checkpoint
    matched: set[str]  # The patterns that take something.
    files: Sequence[str]  # Those that can simply be deleted.
    leaves: set[str]  # The paths of those that go.
    needs_rewriting: bool
    size: int

    @staticmethod
    def of(checkpoint: Checkpoint, patterns: Sequence[str]) -> Slimming:
        account(checkpoint)
        folder, matched, paths = checkpoint.location, set(), _paths(checkpoint)
        held, beside, items = _held(checkpoint), _beside(checkpoint), checkpoint.attachments.keys()
        for pattern in patterns:
            with suppress(UsageError):  # It may have been slimmed before.
                narrow([checkpoint], Selection(drop=[pattern]))
                matched.add(pattern)
        gone = [f"{name}/" for name in beside - _beside(checkpoint)]
        stamps = stamps_at(folder)
        files = {
            key: stamp.size
            for key, stamp in stamps.items()
            if f"{key}/".startswith(tuple(gone)) and not checkpoint.owns(key)
            if is_part_of(checkpoint, key)
        }
        lost, leaves = held - _held(checkpoint), paths - _paths(checkpoint)
        changed = bool(lost or leaves) or checkpoint.attachments.keys() != items
        # Compression and metadata make the stored bytes differ from the arrays' own.
        stored = sum(x.size for key, x in stamps.items() if not key or checkpoint.owns(key))
        size = stored * lost // max(held, 1) + sum(files.values())
        return Slimming(checkpoint, matched, sorted(files), leaves, changed, size)

    def check(self, resources: Resources) -> None:
        """Raise unless the step can be written again with all else that it holds. That there is
        room for it is not asked, since other steps may go first."""
        if self.needs_rewriting and (left_out := PlannedJob(self._job(resources)).left_out):
            name, reason = left_out[0]
            raise UsageError(
                f"`slim` would also lose {name}: {reason}", file=self.checkpoint.location
            )

    def run(self, resources: Resources) -> None:
        folder = self.checkpoint.location
        with keeping_times(folder):  # Trainer goes by them when it removes steps.
            if self.needs_rewriting:
                run_job(self._job(resources))
            # Trainer would resume without the rest of its state, and not say so.
            if any(map(is_training_state, self.files)) and (folder / TRAINER_STATE).span():
                move_whole(folder / TRAINER_STATE, folder / SLIMMED_STATE)
            for key in (SLIMMED_STATE if x == TRAINER_STATE else x for x in self.files):
                folder.store.delete((folder / key).key)

    def _job(self, resources: Resources) -> Job:
        checkpoint, format = self.checkpoint, self.checkpoint.format
        if not arrays_of(checkpoint.tree):
            raise UsageError("`slim` would leave no array in this step", file=checkpoint.location)
        if format == "torch":
            return self._cutting_job(resources)
        is_native = any(each.startswith("ptree v") for each in checkpoint.details)
        if format not in ("orbax", "safetensors", "npz") and not is_native:
            raise self._unable(f"ptree does not write {format} as its own program does")
        options = WRITABLE[format].options
        output = Output(format, force=True, in_place=True, resources=resources)._replace(
            link="link" in options, keep_sharding="keep_sharding" in options
        )
        contents = checkpoint.contents.replace(
            files=_inner_files(checkpoint), left_out=(), sources=()
        )
        if format == "orbax" and (own := checkpoint.location / orbax.STEP_METADATA).span():
            contents = contents.with_layout(orbax.STEP_METADATA, read_object(own))
        return checked_job(contents, str(checkpoint.location), output)

    def _cutting_job(self, resources: Resources) -> Job:
        checkpoint, step = self.checkpoint, self.checkpoint.location
        files = [
            step / key if key else step
            for key in stamps_at(step)
            if not key or checkpoint.owns(key)
        ]
        probe = Probe.of(files[0]) if len(files) == 1 else None
        if not (probe and probe.starts_with(b"PK\3\4")):
            raise self._unable("it is not one file in PyTorch's present format")
        members = members_without(files[0], self.leaves, _paths(checkpoint))
        if members is None:
            raise self._unable("they are not whole entries of a dict, and more would change")
        executor = resources.executor([step])
        options = WriteOptions(executor.budget)
        target = locate(str(files[0]))
        return Job(members, target, ArchiveWriter, options, executor, force=True, in_place=True)

    def _unable(self, cause: str) -> UsageError:
        message = f"`slim` cannot take these leaves out of this step: {cause}"
        return UsageError(message, file=self.checkpoint.location, hint="Leave `slim` out.")


def _paths(checkpoint: Checkpoint) -> set[str]:
    return {str(path) for path, _ in checkpoint.leaves()}


def _beside(checkpoint: Checkpoint) -> set[str]:
    return {*checkpoint.contents.files, *[each.name for each in checkpoint.contents.left_out]}


def _inner_files(checkpoint: Checkpoint) -> dict[str, Companion]:
    """The companions that are written with the tree. The others stay where they lie."""
    return {
        key: file
        for key, file in checkpoint.contents.files.items()
        if checkpoint.owns(key) or (checkpoint.location / key).size() is None
    }


def _held(checkpoint: Checkpoint) -> int:
    arrays = [leaf for _, leaf in checkpoint.contents.arrays]
    files = [file.data for file in _inner_files(checkpoint).values()]
    return sum(leaf.nbytes for leaf in arrays + files)
