"""Takes leaves and companions out of a step, in place."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ptreecli.errors import PtreeWarning, UsageError
from ptreecli.formats.accounting import account
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.companions import Companion
from ptreecli.formats.detect.table import WRITABLE
from ptreecli.lazy.leaf import arrays_of
from ptreecli.ops.open import Selection, narrow
from ptreecli.ops.resources import Resources
from ptreecli.ops.runs.remove import is_part_of
from ptreecli.ops.write.write import Output, Written, write


class Slimming(NamedTuple):
    """`checkpoint` is without the parts that go, which hold about `size` bytes."""

    checkpoint: Checkpoint
    matched: set[str]  # The patterns that take something.
    files: Sequence[str]  # Those that can simply be deleted.
    needs_rewriting: bool
    size: int

    @staticmethod
    def of(checkpoint: Checkpoint, patterns: Sequence[str]) -> Slimming:
        account(checkpoint)
        folder, matched = checkpoint.location, set()
        held, beside, count = _held(checkpoint), _beside(checkpoint), _count(checkpoint)
        for pattern in patterns:
            with suppress(UsageError):  # It may have been slimmed before.
                narrow([checkpoint], Selection(drop=[pattern]))
                matched.add(pattern)
        gone = [f"{name}/" for name in beside - _beside(checkpoint)]
        stamps = folder.files() if folder.size() is None else {}
        files = {
            key: stamp.size
            for key, stamp in stamps.items()
            if f"{key}/".startswith(tuple(gone)) and not checkpoint.owns(key)
            if is_part_of(checkpoint, key)
        }
        lost = held - _held(checkpoint)
        changed = lost > 0 or _count(checkpoint) != count
        # Compression and metadata make the stored bytes differ from the arrays' own.
        stored = folder.size() or sum(x.size for key, x in stamps.items() if checkpoint.owns(key))
        size = stored * lost // max(held, 1) + sum(files.values())
        return Slimming(checkpoint, matched, sorted(files), changed, size)

    def check(self, resources: Resources) -> None:
        """Raise unless the step can be written again with all else that it holds."""
        if not self.needs_rewriting:
            return
        file, format = self.checkpoint.location, self.checkpoint.format
        if not arrays_of(self.checkpoint.tree):
            raise UsageError("`slim` would leave no array in this step", file=file)
        if format not in WRITABLE:
            message = (
                f"ptree does not write {format}, so `slim` cannot take leaves out of this step"
            )
            raise UsageError(message, file=file)
        if left_out := self._write(resources, dry_run=True).left_out:
            name, reason = left_out[0]
            raise UsageError(f"`slim` would also lose {name}: {reason}", file=file)

    def run(self, resources: Resources) -> None:
        folder = self.checkpoint.location
        if self.needs_rewriting:
            self._write(resources, dry_run=False)
        for key in self.files:
            folder.store.delete((folder / key).key)

    def _write(self, resources: Resources, *, dry_run: bool) -> Written:
        checkpoint = self.checkpoint
        options = WRITABLE[checkpoint.format].options
        output = Output(
            checkpoint.format,
            force=True,
            dry_run=dry_run,
            link="link" in options,
            keep_sharding="keep_sharding" in options,
            in_place=True,
            resources=resources,
        )
        contents = checkpoint.contents.replace(
            files=_inner_files(checkpoint), left_out=(), sources=()
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PtreeWarning)  # What is lost is refused by `check`.
            return write(contents, str(checkpoint.location), output)


def _count(checkpoint: Checkpoint) -> int:
    return len(checkpoint.leaves()) + len(checkpoint.attachments)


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
    arrays = [leaf for _, leaf in arrays_of(checkpoint.tree)]
    return sum(
        leaf.nbytes for leaf in [*arrays, *[f.data for f in _inner_files(checkpoint).values()]]
    )
