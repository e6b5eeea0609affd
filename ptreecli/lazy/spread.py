"""An array whose shards lie in several processes."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from ptreecli.arrays import windows
from ptreecli.arrays.deferred import Array
from ptreecli.arrays.windows import Window
from ptreecli.errors import MismatchError
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.memory import HeldArray
from ptreecli.lazy.scratch import Scratch


class SpreadArray(ArrayLeaf):
    """This process can read its `own` shards, and the parts that it has `received`.

    `holders` has the ranks that hold each shard. Files of `file_bytes` share the work out evenly.
    """

    def __init__(
        self, own: HeldArray, holders: Mapping[Window, Sequence[int]], file_bytes: int
    ) -> None:
        super().__init__(own.element, own.shape)
        self.facts, self._fixed = own.facts, own.fixed
        self.own, self.holders, self.file_bytes = own, holders, file_bytes
        self.received: dict[Window, ArrayLeaf] = {}
        self.spans = [sorted({shard[axis] for shard in holders}) for axis in range(self.ndim)]
        is_grid = len(holders) == math.prod(map(len, self.spans)) and all(
            [0, *(stop for _, stop in spans)] == [*(start for start, _ in spans), extent]
            for spans, extent in zip(self.spans, self.shape, strict=True)
        )
        if not is_grid:
            raise MismatchError(
                f"the shards of all the processes do not make up {self.signature}",
                hint="Every process that holds a shard must save, and all must cut it alike.",
            )

    def fingerprint(self) -> object:
        return None  # Such a save is never resumed.

    def overlaps(self, window: Window) -> Iterator[tuple[Window, Window]]:
        """Each shard that a non-empty window touches, and what they have in common."""
        touched = [
            spans[bisect.bisect(spans, (start, math.inf)) - 1 : bisect.bisect(spans, (stop, 0))]
            for spans, (start, stop) in zip(self.spans, window, strict=True)
        ]
        for shard in itertools.product(*touched):
            yield shard, windows.intersect(shard, window) or ()

    def fill(self, window: Window, out: Array, scratch: Scratch) -> None:
        for shard, part in self.overlaps(window):
            target = out[windows.selector(part, window)]
            sent = next((at for at in self.received if windows.intersect(at, part) == part), None)
            if sent is None or shard in self.own.pieces.shards:
                self.own.fill(part, target, scratch)  # Raises if it is not here either.
            else:
                self.received[sent].fill(windows.relative(part, sent), target, scratch)
