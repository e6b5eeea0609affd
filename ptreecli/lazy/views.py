"""Lazy slices, concatenations and reshapes."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

from ptreecli.arrays import windows
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.windows import Shape, Window, c_strides
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.raw import gather
from ptreecli.lazy.scratch import Scratch


class SlicedArray(ArrayLeaf):
    """`picks` has a rising range for each axis of `source`, or an index, which removes the axis."""

    def __init__(self, source: ArrayLeaf, picks: Sequence[range | int]) -> None:
        super().__init__(source.element, tuple([len(p) for p in picks if isinstance(p, range)]))
        self.inputs, self._fixed, self.picks = (source,), source.fixed, picks

    def pins(self, window: Window, block: int) -> Iterable[Hashable]:
        return self.inputs[0].pins(_cover(self._ranges(window)), block)

    def fingerprint(self) -> object:
        return repr(self.picks)

    def fill(self, window: Window, out: Array, scratch: Scratch) -> None:
        ranges = self._ranges(window)
        out = out[(*[slice(None) if isinstance(p, range) else None for p in self.picks], ...)]
        if all(taken.step == 1 for taken in ranges):
            self.inputs[0].fill(_cover(ranges), out, scratch)
            return
        for slab, block in self.inputs[0].blocks(_cover(ranges), scratch):
            source, target = [], []
            for taken, (start, stop) in zip(ranges, slab, strict=True):
                first, last = (-((taken.start - edge) // taken.step) for edge in (start, stop))
                source.append(slice(taken.start + first * taken.step - start, None, taken.step))
                target.append(slice(first, last))
            out[tuple(target)] = block[tuple(source)]

    def _ranges(self, window: Window) -> list[range]:
        spans = iter(window)
        return [
            pick[slice(*next(spans))] if isinstance(pick, range) else range(pick, pick + 1)
            for pick in self.picks
        ]


def _cover(ranges: Sequence[range]) -> Window:
    return tuple([(taken.start, taken[-1] + 1) if taken else (0, 0) for taken in ranges])


class JoinedArray(ArrayLeaf):
    """`parts`, end to end along `axis`. They agree in their dtype and their other extents."""

    def __init__(self, parts: Sequence[ArrayLeaf], axis: int) -> None:
        self._edges = (0, *itertools.accumulate(part.shape[axis] for part in parts))
        shape = parts[0].shape
        super().__init__(parts[0].element, (*shape[:axis], self._edges[-1], *shape[axis + 1 :]))
        self.inputs, self.axis = tuple(parts), axis
        self._fixed = any(part.fixed for part in parts)

    @functools.cached_property
    def overhead(self) -> int:
        return super().overhead  # Each of the many slices that may be cut from this one asks.

    def pins(self, window: Window, block: int) -> Iterable[Hashable]:
        return [pin for part, inner, _ in self._shares(window) for pin in part.pins(inner, block)]

    def fingerprint(self) -> object:
        return self.axis

    def fill(self, window: Window, out: Array, scratch: Scratch) -> None:
        for part, inner, outer in self._shares(window):
            part.fill(inner, out[windows.selector(outer, window)], scratch)

    def _shares(self, window: Window) -> Iterator[tuple[ArrayLeaf, Window, Window]]:
        """Each part that `window` touches, with its share in its own indices and in these."""
        before, (start, stop), after = (
            window[: self.axis],
            window[self.axis],
            window[self.axis + 1 :],
        )
        first = bisect.bisect_right(self._edges, start) - 1
        for place in range(first, bisect.bisect_left(self._edges, stop)):
            edge = self._edges[place]
            low, high = max(start, edge), min(stop, self._edges[place + 1])
            if low < high:
                inner = (*before, (low - edge, high - edge), *after)
                yield self.inputs[place], inner, (*before, (low, high), *after)


class ReshapedArray(ArrayLeaf):
    """The elements of `source`, in C order, in another shape of the same size.

    Most windows are one box of the source. Any other is read as rising ranges of its elements.
    """

    def __init__(self, source: ArrayLeaf, shape: Shape) -> None:
        super().__init__(source.element, shape)
        self.inputs, self._fixed = (source,), source.fixed
        self._groups = _groups(shape, source.shape) if source.size else []

    def pins(self, window: Window, block: int) -> Iterable[Hashable]:
        return self.inputs[0].pins(self._cover(window), block) if windows.volume(window) else ()

    def fingerprint(self) -> object:
        return None

    def fill(self, window: Window, out: Array, scratch: Scratch) -> None:
        cover = self._cover(window)
        shape = windows.extents(cover)
        can_view = out.flags.c_contiguous or _squeezed(shape) == _squeezed(out.shape)
        if can_view and math.prod(shape) == out.size:
            self.inputs[0].fill(cover, out.reshape(shape), scratch)
            return
        read_into = functools.partial(self._read_range, scratch)
        gather(read_into, c_strides(self.shape), window, out, scratch.block)

    def _cover(self, window: Window) -> Window:
        """The smallest window of the source that holds all of `window`."""
        source = self.inputs[0].shape
        cover = list(windows.whole(source))
        for own, theirs in self._groups:
            start, stop = windows.flat_range(window[own], self.shape[own])
            for axis, stride in enumerate(c_strides(source[theirs]), theirs.start):
                first, last = start // stride, (stop - 1) // stride
                cover[axis] = first % source[axis], last % source[axis] + 1
                if first != last:
                    break
        return tuple(cover)

    def _read_range(self, scratch: Scratch, offset: int, buffer: memoryview) -> None:
        flat, start = np.frombuffer(buffer, self.dtype), offset // self.element.size
        for box in boxes(start, start + len(flat), self.inputs[0].shape):
            part, flat = flat[: windows.volume(box)], flat[windows.volume(box) :]
            self.inputs[0].fill(box, part.reshape(windows.extents(box)), scratch)


def _squeezed(shape: Shape) -> Shape:
    return tuple([extent for extent in shape if extent != 1])


def _groups(first: Shape, second: Shape) -> list[tuple[slice, slice]]:
    """The shortest runs of axes of two shapes that hold equally many elements, side by side."""
    ends = {math.prod(second[:count]): count for count in range(len(second) + 1)}
    cuts = [(0, 0)]
    for count in range(1, len(first) + 1):
        if (other := ends.get(math.prod(first[:count]))) is not None:
            cuts.append((count, other))
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in itertools.pairwise(cuts)]


def boxes(start: int, stop: int, shape: Shape) -> Iterator[Window]:
    """A range of C-order places as windows, in order: fewer than two for each axis."""
    strides = c_strides(shape)
    while start < stop:
        box, size = [], 0
        for extent, stride in zip(shape, strides, strict=True):
            at = start // stride % extent
            if not size and not start % stride:
                count = min(extent - at, (stop - start) // stride)
                size = count * stride
                box.append((at, at + max(count, 1)))
            else:
                box.append((0, extent) if size else (at, at + 1))
        yield tuple(box)
        start += size or 1
