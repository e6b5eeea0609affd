"""How far apart the elements of two arrays are.

Blocks come as the rows of a matrix, so that many small arrays take one call into numpy.
"""

from __future__ import annotations

import array
import math
from collections.abc import Iterable
from typing import NamedTuple

from ptreecli import kernels
from ptreecli.arrays.bits import bits_of
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import element_type
from ptreecli.arrays.summary import dot
from ptreecli.arrays.windows import Shape, Window, extents

SINGLE_FROM = 4096  # Elements. For fewer, doubles cost no more.
_LEAST_SINGLE = 1e-20  # Terms of a smaller sum of squares may have vanished.


class Tolerance(NamedTuple):
    """Elements agree if `|first - second| <= absolute + relative * |second|`, as in numpy."""

    absolute: float
    relative: float


class Sums(NamedTuple):
    """Of the squares of two arrays and of their difference, and of their products."""

    first: float = 0.0
    second: float = 0.0
    difference: float = 0.0
    product: float = 0.0

    @classmethod
    def of(cls, a: Array, b: Array, gap: Array) -> list[Sums]:
        factors = (a, a), (b, b), (gap, gap), (a, b)
        return [*map(cls, *[dot(x, y).tolist() for x, y in factors])]

    @classmethod
    def total(cls, sums: Iterable[Sums]) -> Sums:
        return cls(*map(sum, zip(*sums, strict=True)))

    @property
    def relative(self) -> float:
        """The norm of the difference over that of the second."""
        if not self.second:
            return self.difference and self.difference * math.inf
        return math.sqrt(self.difference / self.second)

    @property
    def cosine(self) -> float | None:
        """None if either is all zeros."""
        norms = math.sqrt(self.first) * math.sqrt(self.second)
        return max(min(self.product / norms, 1.0), -1.0) if norms else None


class Distance(NamedTuple):
    """Of the elements that differ; only `sums` takes in the others too. All magnitudes leave out
    the elements that are not finite on both sides."""

    differing: int = 0
    first_index: tuple[int, ...] = ()
    largest_absolute: float = 0.0
    largest_relative: float = 0.0
    sum_of_squares: float = 0.0
    non_finite: int = 0
    sums: Sums = Sums()

    @classmethod
    def total(cls, distances: Iterable[Distance]) -> Distance:
        distances = list(distances)
        if len(distances) == 1:
            return distances[0]
        sums = Sums.total(each.sums for each in distances)
        found = [each for each in distances if each.differing]
        if not found:
            return cls(sums=sums)
        counts, indices, absolute, relative, squares, non_finite, _ = zip(*found, strict=True)
        largest = max(absolute), max(relative)
        return cls(sum(counts), min(indices), *largest, sum(squares), sum(non_finite), sums)


class Buffers:
    """Arrays to use again for each block: getting new ones from the system takes longer than the
    arithmetic in them."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, type], Array] = {}

    def get(self, name: str, shape: Shape, dtype: type) -> Array:
        kept, size = self._kept.get((name, dtype)), math.prod(shape)
        if kept is None or len(kept) < size:
            kept = self._kept[name, dtype] = np.empty(size, dtype)
        return kept[:size].reshape(shape)

    def converted(self, name: str, block: Array, dtype: type) -> Array:
        if block.dtype == dtype:
            return block
        np.copyto(out := self.get(name, block.shape, dtype), block, casting="unsafe")
        return out


def with_difference(
    first: Array, second: Array, buffers: Buffers, *, exact: bool = False
) -> tuple[Array, Array, Array, list[Sums]]:
    """Two matrices and their difference in a type to compute in, and the sums of each row. That is
    float32 where it loses nothing but the last digits, since it is three times as fast."""

    def in_type(wide: type) -> tuple[Array, Array, Array, list[Sums]]:
        a, b = buffers.converted("a", first, wide), buffers.converted("b", second, wide)
        gap = np.subtract(a, b, out=buffers.get("gap", a.shape, wide))
        if first.dtype == second.dtype and first.dtype.kind in "iu" and first.itemsize == 8:
            # A double cannot tell large neighbours apart.
            gap[:] = (np.maximum(first, second) - np.minimum(first, second)).view(np.uint64)
        return a, b, gap, Sums.of(a, b, gap)

    elements = element_type(first.dtype), element_type(second.dtype)
    is_narrow = all(each.kind == "float" and each.bits <= 32 for each in elements)
    if is_narrow and not exact and len(first) == 1 and first.size >= SINGLE_FROM:
        found = in_type(np.float32)
        checked = zip(found[3][0], found[:3], strict=False)
        if all(_LEAST_SINGLE < total < math.inf or not block.any() for total, block in checked):
            return found
    return in_type(np.complex128 if any(e.kind == "complex" for e in elements) else np.float64)


def measure_fused(first: Array, second: Array, window: Window) -> Distance | None:
    """`measure` of two flat blocks without a tolerance, if a kernel can do it."""
    found = array.array("d", bytes(7 * 8))
    if (differing := kernels.run("distance", found, first, second)) is None:
        return None
    place, absolute, relative, *totals = found
    sums, index = Sums(*totals), list[int]()
    for start, stop in reversed(window):
        place, within = divmod(place, stop - start)
        index.insert(0, start + int(within))
    measured = Distance(differing, tuple(index), absolute, relative, sums.difference, 0, sums)
    return measured if differing else Distance(sums=sums)


def measure(
    first: Array,
    second: Array,
    window: Window,
    tolerance: Tolerance | None,
    buffers: Buffers | None = None,
) -> list[Distance]:
    """Each row of `first` and `second` holds `window` of an array. This takes at most some 100
    bytes an element."""
    with np.errstate(all="ignore"):
        return _measure(first, second, window, tolerance, buffers or Buffers())


def _measure(
    first: Array, second: Array, window: Window, tolerance: Tolerance | None, buffers: Buffers
) -> list[Distance]:
    a, b, gap, sums = with_difference(first, second, buffers, exact=tolerance is not None)
    gap = np.abs(gap, out=None if gap.dtype.kind == "c" else gap)
    is_finite = math.isfinite(sum([each.first + each.second for each in sums]))
    finite = None if is_finite else np.isfinite(a) & np.isfinite(b)
    if first.dtype == second.dtype and (tolerance is None or first.dtype == bool):
        differs = bits_of(first) != bits_of(second)
    else:
        differs = gap > (tolerance.absolute + tolerance.relative * np.abs(b) if tolerance else 0)
        if finite is not None:
            differs = np.where(finite, differs, (a != b) & ~(np.isnan(a) & np.isnan(b)))
    counts, non_finite = _counts(differs), [0] * len(differs)
    if finite is not None:
        non_finite = _counts(differs & ~finite)
        a, b, gap = (np.where(finite, x, 0) for x in (a, b, gap))
        sums = Sums.of(a, b, gap)
    if not any(counts):
        return [Distance(sums=each) for each in sums]
    if tolerance:
        gap = np.where(differs, gap, 0)
    squares = dot(gap, gap).tolist() if tolerance else [each.difference for each in sums]
    largest = gap.max(-1).tolist()
    gap /= np.abs(b) if b.dtype.kind == "c" else b
    relative = np.fmax.reduce(np.abs(gap, out=gap), -1, initial=0.0)  # fmax passes over 0 / 0.
    indices = first_indices(differs, window)
    found = map(Distance, counts, indices, largest, relative.tolist(), squares, non_finite, sums)
    return [each if each.differing else Distance(sums=each.sums) for each in found]


def _counts(masks: Array) -> list[int]:
    return [int(np.count_nonzero(mask)) for mask in masks]  # Ten times as fast as with an axis.


def first_indices(masks: Array, window: Window) -> list[tuple[int, ...]]:
    """Where in its whole array the first true element of each row over `window` lies."""
    places, indices = masks.argmax(-1), np.empty((len(masks), len(window)), np.int64)
    for axis, extent in reversed([*enumerate(extents(window))]):
        places, indices[:, axis] = np.divmod(places, extent)
        indices[:, axis] += window[axis][0]
    return [*map(tuple, indices.tolist())]
