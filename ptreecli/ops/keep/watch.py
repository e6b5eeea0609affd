"""What `Run` learns from a state while it is still in memory: NaNs, and what has not changed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ptreecli.arrays import windows
from ptreecli.arrays.bits import bytes_of, is_finite
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.windows import Window
from ptreecli.engine.executor import Executor
from ptreecli.engine.scan import scan
from ptreecli.engine.sources import Arrays
from ptreecli.engine.steps import Advance, Part
from ptreecli.engine.tasks import TASK_BYTES
from ptreecli.errors import PtreeError
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.memory import HeldArray
from ptreecli.lazy.scratch import Scratch
from ptreecli.ops.runs.history import RUN
from ptreecli.ops.save.collective import Revise
from ptreecli.ops.write.job import Job
from ptreecli.tree.paths import Path
from ptreecli.tree.stored import map_leaves

_SAMPLE = 256  # Elements.


class Watch:
    """Each process looks at its own shards."""

    def __init__(self, *, for_nans: bool) -> None:
        self._for_nans, self._samples = for_nans, dict[Path, int]()
        self.non_finite = frozenset[str]()
        """The paths of such arrays in the last state."""

    def revising(self, before: Callable[[], Checkpoint | None]) -> Revise:
        """Notes the NaNs in the step, and takes from the step `before` it what is the same."""

        def revise(job: Job, gather: Callable[[Any], list[Any]]) -> Job:
            contents, executor = job.contents, job.executor
            bad = _non_finite(contents.arrays, executor) if self._for_nans else []
            alike = self._maybe_unchanged(contents.arrays)
            old = before() if alike else None
            same = _unchanged(alike, old, executor) if old else {}
            every = gather([bad, old and old.step, [path.quoted() for path in same]])
            self.non_finite = frozenset(path for paths, _, _ in every for path in paths)
            noted = sorted(self.non_finite) if self._for_nans else None
            contents = contents.with_layout(RUN, {"non_finite": noted})
            agreed = set.intersection(*[set(x[2] if x[1] == every[0][1] else ()) for x in every])
            if not agreed:
                return job._replace(contents=contents)
            tree = map_leaves(contents.tree, lambda p, x: same[p] if p.quoted() in agreed else x)
            options = job.options._replace(link=True)
            return job._replace(contents=contents.replace(tree=tree), options=options)

        return revise

    def _maybe_unchanged(self, arrays: Arrays) -> Arrays:
        """Their first elements tell most arrays from the last save's, without a look at that."""
        held = [(path, leaf) for path, leaf in arrays if isinstance(leaf, HeldArray) and _own(leaf)]
        with Scratch() as scratch:
            samples = {path: _sample(leaf, _own(leaf)[0], scratch) for path, leaf in held}
        before, self._samples = self._samples, samples
        return [each for each in held if before.get(each[0], new := samples[each[0]]) == new]


def _own(leaf: ArrayLeaf) -> list[Window]:
    shards = leaf.pieces.shards if isinstance(leaf, HeldArray) else [windows.whole(leaf.shape)]
    return list(filter(windows.volume, shards))


def _sample(leaf: ArrayLeaf, window: Window, scratch: Scratch) -> int:
    return hash(leaf.block(next(iter(windows.slabs(window, _SAMPLE))), scratch).tobytes())


def _non_finite(arrays: Arrays, executor: Executor) -> list[str]:
    parts = [
        Part(path, leaf, slab)
        for path, leaf in arrays
        if leaf.element.kind in ("float", "complex")
        for window in _own(leaf)
        for slab in windows.slabs(window, TASK_BYTES // leaf.element.size)
    ]
    found = zip(parts, scan(parts, _is_non_finite, executor), strict=True)
    return sorted({str(part.path) for part, is_so in found if is_so})


def _is_non_finite(part: Part, scratch: Scratch, advance: Advance) -> bool:
    def is_so(block: Array) -> bool:
        advance(block.nbytes)
        # An infinite scalar is how a loop says that it has no best loss.
        return not is_finite(block) if part.leaf.shape else bool(np.isnan(block))

    with np.errstate(invalid="ignore"):
        return any(is_so(block) for _, block in part.leaf.blocks(part.window, scratch))


def _unchanged(arrays: Arrays, before: Checkpoint, executor: Executor) -> dict[Path, ArrayLeaf]:
    """The stored arrays that are sound and have the very bytes of these, to be written for them."""
    stored = {path.quoted(): leaf for path, leaf in before.contents.arrays}
    olds = {
        path: old.annotated(leaf.facts, fixed=leaf.fixed)
        for path, leaf in arrays
        if (old := stored.get(path.quoted())) and old.signature == leaf.signature
    }

    def differs(part: Part, scratch: Scratch, advance: Advance) -> bool:
        pair, window = (part.leaf, olds[part.path]), part.window
        try:
            if _sample(pair[0], window, scratch) == _sample(pair[1], window, scratch):
                blocks = zip(*[leaf.blocks(window, scratch) for leaf in pair], strict=True)
                for (_, new), (_, old) in blocks:
                    if not np.array_equal(bytes_of(new), bytes_of(old)):
                        break
                    advance(new.nbytes)
                else:
                    scratch.settle()
                    return False
        except PtreeError:  # A damaged copy is not passed on.
            pass
        scratch.abandon()
        return True

    parts = [Part(path, leaf, at) for path, leaf in arrays if path in olds for at in _own(leaf)]
    found = zip(parts, scan(parts, differs, executor), strict=True)
    changed = {part.path for part, is_so in found if is_so}
    return {path: leaf for path, leaf in olds.items() if path not in changed}
