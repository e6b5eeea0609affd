"""The lazy transpose."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

from ptreecli.arrays import windows
from ptreecli.arrays.bits import bits_of, bytes_of
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.windows import Shape, Window, c_strides
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.raw import gather
from ptreecli.lazy.scratch import Scratch
from ptreecli.lazy.team import Shared, Spill, Spread
from ptreecli.lazy.views import boxes
from ptreecli.units import KiB

T = TypeVar("T")

_MOST_PASSES = 4  # Over the source. Beyond this, a detour through the disk is faster.
_SMALL_MATRIX = 32 * KiB
_CACHE_LINE = 64


class TransposedArray(ArrayLeaf):
    """Axis `i` is axis `axes[i]` of `source`, as in numpy.

    Leading axes that stay in place number independent *matrices*, of any rank. Where a window is
    scattered thinly over its matrix, that matrix is read once in its own order and spilled as
    transposed tiles, from which this and all later windows are gathered. Transposes that are made
    anew for each window share those tiles if they have the same `key`.
    """

    def __init__(self, source: ArrayLeaf, axes: Sequence[int], key: object = None) -> None:
        super().__init__(source.element, tuple([source.shape[axis] for axis in axes]))
        self.inputs, self._fixed, self.axes = (source,), source.fixed, tuple(axes)
        self._key = key
        self._leading = next((i for i, axis in enumerate(axes) if i != axis), len(axes))

    def pins(self, window: Window, block: int) -> Iterable[Hashable]:
        source, inner = self.inputs[0], self._inner(window)
        matrices = self._matrices(inner)
        if inner == matrices or self._is_small(block):
            return source.pins(inner, block)
        own = [Shared((self, index)) for index in windows.cells(inner, self._matrix)]
        return [*own, *source.pins(matrices, block)]

    def fingerprint(self) -> object:
        return self.axes

    def fill(self, window: Window, out: Array, scratch: Scratch) -> None:
        inner, key = self._inner(window), self._key or self
        # A sweep asks for about a block at a time. Anything else may well be the only read.
        sweeping = scratch.block // 4 <= out.nbytes <= 2 * scratch.kernel_block
        if self._is_cheap(inner, scratch.block) or (scratch.team.is_new(key) and not sweeping):
            self._fill_directly(inner, out, scratch)
            return
        for index in windows.cells(inner, self._matrix):
            matrix = windows.cell_window(index, self._matrix)
            spill = functools.partial(self._spill, matrix, scratch)
            part = self._outer(matrix[: self._leading] + inner[self._leading :])
            within = windows.relative(part, self._outer(matrix))
            target = out[windows.selector(part, window)]
            self._gather(scratch.team.once((key, index), spill, scratch), within, target, scratch)

    @property
    def _matrix(self) -> Shape:
        trailing = self.inputs[0].shape[self._leading :]
        return (1,) * self._leading + tuple([max(extent, 1) for extent in trailing])

    def _matrices(self, inner: Window) -> Window:
        """The whole matrices that a window of the source touches."""
        return inner[: self._leading] + windows.whole(self.inputs[0].shape)[self._leading :]

    def _inner(self, window: Window) -> Window:
        return tuple([window[self.axes.index(axis)] for axis in range(len(window))])

    def _outer(self, inner: tuple[T, ...]) -> tuple[T, ...]:
        return tuple([inner[axis] for axis in self.axes])

    def _is_small(self, block: int) -> bool:
        return math.prod(self._matrix) * self.element.size <= min(block, _SMALL_MATRIX)

    def _is_cheap(self, inner: Window, block: int) -> bool:
        """Whether a window of the source is dense in its matrices, or made of long runs."""
        part, shape = inner[self._leading :], self._matrix[self._leading :]
        start, stop = windows.flat_range(part, shape)
        if self._is_small(block) or stop - start <= _MOST_PASSES * windows.volume(part):
            return True
        run = self.element.size
        for taken, extent in zip(reversed(windows.extents(part)), reversed(shape), strict=True):
            run *= taken
            if taken < extent:
                break
        return run >= max(block // _MOST_PASSES, _SMALL_MATRIX)

    def _fill_directly(self, inner: Window, out: Array, scratch: Scratch) -> None:
        target = bits_of(out).transpose(np.argsort(self.axes))
        by_columns = self.ndim > 1 and self.axes[-1] != self.ndim - 1
        for slab, block in self.inputs[0].blocks(inner, scratch):
            bits = _padded(bits_of(block)) if by_columns else bits_of(block)
            target[windows.selector(slab, inner)] = bits

    def _tile(self, scratch: Scratch) -> Shape:
        """The larger the tiles, the fewer and longer the reads that gather a window."""
        most = max(scratch.allowance // 8, scratch.block) // self.element.size
        grid = windows.grid_shape(self._matrix, windows.slab_shape(self._matrix, most))
        return windows.grid_shape(self._matrix, grid)

    def _spill(self, matrix: Window, scratch: Scratch, spread: Spread) -> Spill:
        """Transposed tiles in the source's order, all of one size: those at the edge are padded."""
        cell = self._tile(scratch)
        indices, size = [*windows.cells(matrix, cell)], math.prod(cell) * self.element.size
        spill = scratch.team.spill(len(indices) * size)

        def write(number: int, scratch: Scratch) -> None:
            tile = windows.cell_window(indices[number], cell, self.inputs[0].shape)
            buffer, window = np.zeros(self._outer(cell), self.dtype), self._outer(tile)
            self._fill_directly(tile, buffer[windows.selector(window, window)], scratch)
            spill.write(number * size, bytes_of(buffer))

        list(spread(write, range(len(indices))))
        return spill

    def _gather(self, spilled: Spill, window: Window, out: Array, scratch: Scratch) -> None:
        """Read a window of one matrix. With each axis split into the number of a tile and the
        place within it, the spilled tiles are one strided array."""
        cell = self._tile(scratch)
        grid, steps = windows.grid_shape(self._matrix, cell), self._outer(cell)
        between = [stride * math.prod(cell) for stride in self._outer(c_strides(grid))]
        strides = sum(zip(between, c_strides(steps), strict=True), ())
        axes = zip(window, self._outer(grid), steps, strict=True)
        for pairs in itertools.product(*[boxes(*span, (n, step)) for span, n, step in axes]):
            spans = zip(pairs, self._outer(grid), steps, strict=True)
            part = tuple([windows.flat_range(pair, (n, step)) for pair, n, step in spans])
            split = sum(pairs, ())
            target = out[windows.selector(part, window)].reshape(windows.extents(split))
            gather(spilled.read_into, strides, split, target, scratch.block)


def _padded(block: Array) -> Array:
    """Rows that lie whole kibibytes apart compete for the same few lines of the processor's cache.
    Moving them apart first makes a walk down the columns about four times as fast."""
    if block.shape[-1] * block.itemsize % KiB:
        return block
    spare = _CACHE_LINE // block.itemsize
    padded = np.empty((*block.shape[:-1], block.shape[-1] + spare), block.dtype)[..., :-spare]
    padded[...] = block
    return padded
