"""Reads two arrays of one shape side by side, whatever their chunks."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator

from ptreecli.arrays import windows
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.windows import Shape, Window
from ptreecli.engine.steps import Advance, Part
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.scratch import Scratch
from ptreecli.units import MiB

BLOCK_BYTES = MiB  # Smaller ones cost more calls, and larger ones leave the processor's cache.


class ArrayPair(ArrayLeaf):
    """Two arrays of one shape, planned as one so that neither is decoded twice. It reads as the
    first."""

    def __init__(self, first: ArrayLeaf, second: ArrayLeaf) -> None:
        super().__init__(first.element, first.shape)
        self.inputs = (first, second)

    @functools.cached_property
    def tile(self) -> Shape:
        # A side that is one tile, and needs no decoding from its start, suits any order.
        whole = windows.whole(self.shape)
        tiles = [
            leaf.tile
            for leaf in self.inputs
            if math.prod(leaf.tile) < leaf.size or any(leaf.pins(whole, BLOCK_BYTES))
        ]
        return tuple(map(max, zip(*tiles, strict=True))) if tiles else self.inputs[0].tile

    @property
    def overhead(self) -> int:
        return self.inputs[0].overhead + self.inputs[1].overhead

    def pins(self, window: Window, block: int) -> Iterable[Hashable]:
        return [*self.inputs[0].pins(window, block), *self.inputs[1].pins(window, block)]

    def fingerprint(self) -> object:
        return None

    def fill(self, window: Window, out: Array, scratch: Scratch) -> None:
        self.inputs[0].fill(window, out, scratch)


def side_by_side(
    part: Part, scratch: Scratch, advance: Advance, most: int = BLOCK_BYTES
) -> Iterator[tuple[Window, list[Array]]]:
    """A flat block of each array of a pair, or of a single array. The next ones overwrite them."""
    sides = part.leaf.inputs if isinstance(part.leaf, ArrayPair) else (part.leaf,)
    limit = max(min(scratch.block, most) // max([x.element.size for x in sides]), 1)
    if 0 < windows.volume(part.window) <= limit:
        blocks = [side.block(part.window, scratch).ravel() for side in sides]
        yield part.window, blocks
        advance(blocks[0].nbytes)
        return
    buffers = [np.empty(min(limit, windows.volume(part.window)), x.dtype) for x in sides]
    for window in _blocks(part, limit):
        blocks = [buffer[: windows.volume(window)] for buffer in buffers]
        for side, block in zip(sides, blocks, strict=True):
            side.fill(window, block.reshape(windows.extents(window)), scratch)
        yield window, blocks
        advance(blocks[0].nbytes)


def _blocks(part: Part, limit: int) -> Iterator[Window]:
    """Boxes of at most `limit` elements that finish one tile before they start on the next."""
    tile, shape = part.leaf.tile, part.leaf.shape
    counts = windows.slab_shape(windows.grid_shape(shape, tile), limit // math.prod(tile))
    cell = tuple([count * extent for count, extent in zip(counts, tile, strict=True)])
    sides = [
        [(max(at, start), min(at + step, stop)) for at in range(start - start % step, stop, step)]
        for (start, stop), step in zip(part.window, cell, strict=True)
    ]
    for box in itertools.product(*sides):
        yield from windows.slabs(box, limit) if windows.volume(box) > limit else (box,)
