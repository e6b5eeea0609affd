"""Windows: one contiguous range of indices per axis."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

Shape: TypeAlias = tuple[int, ...]
Window: TypeAlias = tuple[tuple[int, int], ...]


def whole(shape: Shape) -> Window:
    return tuple([(0, extent) for extent in shape])


def extents(window: Window) -> Shape:
    return tuple([stop - start for start, stop in window])


def volume(window: Window) -> int:
    count = 1
    for start, stop in window:
        count *= stop - start
    return count


def intersect(first: Window, second: Window) -> Window | None:
    """The elements that both hold, or None when there are none."""
    common = tuple([(max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True)])
    return common if all(start < stop for start, stop in common) else None


def relative(window: Window, outer: Window) -> Window:
    """`window`, counted from the corner of `outer`."""
    return tuple([(a - at, b - at) for (a, b), (at, _) in zip(window, outer, strict=True)])


def selector(window: Window, outer: Window | None = None) -> tuple[Any, ...]:
    """The numpy index that views `window` in an array that holds `outer`, even at rank 0."""
    window = window if outer is None else relative(window, outer)
    return (*[slice(start, stop) for start, stop in window], ...)


@functools.lru_cache(maxsize=256)
def grid_shape(shape: Shape, cell: Shape) -> Shape:
    """How many cells of shape `cell` cover each axis."""
    return tuple([-(-extent // step) for extent, step in zip(shape, cell, strict=True)])


def cells(window: Window, cell: Shape) -> Iterator[tuple[int, ...]]:
    """The indices, in C order, of the cells of a regular grid that `window` touches."""
    if not volume(window):
        return iter(())
    spans = zip(window, cell, strict=True)
    return itertools.product(*[range(a // step, -(-b // step)) for (a, b), step in spans])


def cell_window(index: tuple[int, ...], cell: Shape, shape: Shape | None = None) -> Window:
    """The window of one cell; cut off at the edge of `shape`, if that is given."""
    if shape is None:
        return tuple([(i * step, (i + 1) * step) for i, step in zip(index, cell, strict=True)])
    window = []
    for i, step, end in zip(index, cell, shape, strict=True):
        start, stop = i * step, (i + 1) * step
        window.append((start, stop) if stop <= end else (min(start, end), end))
    return tuple(window)


def slab_shape(shape: Shape, limit: int) -> Shape:
    """The largest box of at most `limit` elements that is contiguous in C order."""
    slab, room = [], max(limit, 1)
    for extent in reversed(shape):
        slab.append(max(min(extent, room), 1))
        room //= max(extent, 1)
    return tuple(reversed(slab))


def slabs(window: Window, limit: int) -> Iterator[Window]:
    """Cut `window` into boxes of at most `limit` elements that follow one another in C order."""
    if (count := volume(window)) <= max(limit, 1):
        yield from [window] if count else []
        return
    (start, stop), rest = window[0], window[1:]
    if step := max(limit, 1) // (count // (stop - start)):
        for at in range(start, stop, step):
            yield ((at, min(at + step, stop)), *rest)
    else:
        yield from (((at, at + 1), *x) for at in range(start, stop) for x in slabs(rest, limit))


def flat_index(index: tuple[int, ...], shape: Shape) -> int:
    """The place of `index` in C order."""
    place = 0
    for i, extent in zip(index, shape, strict=True):
        place = place * extent + i
    return place


def flat_range(window: Window, shape: Shape) -> tuple[int, int]:
    """The shortest range of C-order places that covers a non-empty window."""
    first = last = 0
    for (start, stop), extent in zip(window, shape, strict=True):
        first, last = first * extent + start, last * extent + stop - 1
    return first, last + 1


def c_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= extent
    return tuple(reversed(strides))


def broadcast(window: Window, shape: Shape) -> Window:
    """What `window` needs of an array that numpy would broadcast over it."""
    extra = len(shape) - len(window)
    spans = zip((*whole(shape)[:extra], *window), shape, strict=True)
    return tuple([(0, 1) if extent == 1 else span for span, extent in spans])
