"""The leaves that feed an elementwise formula with more than the elements of its inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Protocol, TypeAlias

from ptreecli import kernels
from ptreecli.arrays import windows
from ptreecli.arrays.casting import widened
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import BY_TAG, ElementType
from ptreecli.arrays.windows import Shape, Window
from ptreecli.lazy.elementwise import fused_limit, slab_limit
from ptreecli.lazy.leaf import ArrayLeaf, operand_sizes
from ptreecli.lazy.scratch import Scratch
from ptreecli.lazy.team import Shared, Spread

Visit: TypeAlias = Callable[[Array, Window, Iterator[Array]], object]
Sweep: TypeAlias = Callable[[Array, Visit], Array]
"""`sweep(zeros, visit)` is one pass over some arrays, and returns a sum. For each slab,
`visit(total, slab, blocks)` adds to a total that began as `zeros`, on any thread."""

_BLOCKS_IN_A_PORTION = 8


class Statistic(Protocol):
    """A named tuple, like a formula. If it `is_fused`, it has a kernel, and takes larger slabs."""

    def __call__(self, sweep: Sweep, shape: Shape) -> Array: ...


class StatisticArray(ArrayLeaf):
    """A few doubles that depend on all the elements of `inputs`, such as norms. They are
    worked out once, by all the threads that need them."""

    def __init__(self, statistic: Statistic, inputs: Sequence[ArrayLeaf], shape: Shape) -> None:
        super().__init__(BY_TAG["f64"], shape)
        self._statistic, self.inputs = statistic, tuple(inputs)

    @property
    def overhead(self) -> int:
        return self.nbytes + sum(leaf.overhead for leaf in self.inputs)

    def pins(self, window: Window, block: int) -> Iterable[Hashable]:
        in_order = any(not isinstance(pin, Shared) for pin in super().pins(window, block))
        return [self if in_order else Shared(self)]

    def fingerprint(self) -> object:
        return repr(self._statistic)

    def fill(self, window: Window, out: Array, scratch: Scratch) -> None:
        values = scratch.team.once(self, functools.partial(self._compute, scratch), scratch)
        out[...] = values[windows.selector(window)]

    def _compute(self, scratch: Scratch, spread: Spread) -> Array:
        first, count = self.inputs[0], slab_limit(scratch.block)
        is_fused = kernels.in_use != "numpy" and getattr(self._statistic, "is_fused", False)
        if is_fused and (sizes := operand_sizes(self.inputs)):
            count = fused_limit(scratch.kernel_block, sizes)
        slabs = [*first.regions(count * first.element.size)]
        step = max(_BLOCKS_IN_A_PORTION * scratch.block // (count * first.element.size), 1)
        portions = [slabs[at : at + step] for at in range(0, len(slabs), step)]

        def sweep(zeros: Array, visit: Visit) -> Array:
            def add_up(portion: list[Window], scratch: Scratch) -> Array:
                total = zeros.copy()
                with np.errstate(all="ignore"):
                    for slab in portion:
                        visit(total, slab, (leaf.operand(slab, scratch) for leaf in self.inputs))
                return total

            # In order, so that the sum does not depend on which thread was quicker.
            return functools.reduce(np.add, spread(add_up, portions)) if portions else zeros

        with np.errstate(all="ignore"):
            return np.reshape(self._statistic(sweep, self.shape), self.shape)


class ProductArray(ArrayLeaf):
    """`scale` times a tall matrix times a flat one, which is kept in memory while it is in use."""

    def __init__(
        self, tall: ArrayLeaf, flat: ArrayLeaf, scale: float, element: ElementType
    ) -> None:
        super().__init__(element, (tall.shape[0], flat.shape[1]))
        self.inputs, self._scale = (tall, flat), scale

    @property
    def overhead(self) -> int:
        return super().overhead + 2 * self.inputs[1].size * self.element.size

    def fingerprint(self) -> object:
        return self._scale

    def operand(self, window: Window, scratch: Scratch) -> Array:
        (tall, flat), (rows, columns) = self.inputs, window
        if self not in scratch.kept:
            stored = flat.operand(windows.whole(flat.shape), scratch)
            scratch.kept[self] = widened(stored, self.dtype) * self._scale
        left = widened(tall.operand((rows, (0, tall.shape[1])), scratch), self.dtype)
        product: Array = left @ scratch.kept[self][:, slice(*columns)]
        if (rows[1], columns[1]) == self.shape:
            del scratch.kept[self]
        return product

    def fill(self, window: Window, out: Array, scratch: Scratch) -> None:
        for slab in windows.slabs(window, slab_limit(scratch.block)):
            out[windows.selector(slab, window)] = self.operand(slab, scratch)


class RepeatedArray(ArrayLeaf):
    """Each element of `source` fills one `cell` of `shape`, as a scale covers its block."""

    def __init__(self, source: ArrayLeaf, cell: Shape, shape: Shape) -> None:
        super().__init__(source.element, shape)
        self.inputs, self._cell, self._fixed = (source,), cell, source.fixed

    def pins(self, window: Window, block: int) -> Iterable[Hashable]:
        return self.inputs[0].pins(self._cells(window), block)

    def fingerprint(self) -> object:
        return self._cell

    def fill(self, window: Window, out: Array, scratch: Scratch) -> None:
        for slab in windows.slabs(window, slab_limit(scratch.block)):
            cells = self._cells(slab)
            block = np.empty(windows.extents(cells), self.dtype)
            self.inputs[0].fill(cells, block, scratch)
            for axis, (span, step) in reversed([*enumerate(zip(slab, self._cell, strict=True))]):
                if step > 1 and block.shape[axis] > 1:
                    edges = np.clip(np.arange(cells[axis][0], cells[axis][1] + 1) * step, *span)
                    block = block.repeat(np.diff(edges), axis)
            out[windows.selector(slab, window)] = block

    def _cells(self, window: Window) -> Window:
        return tuple([(a // n, -(-b // n)) for (a, b), n in zip(window, self._cell, strict=True)])
