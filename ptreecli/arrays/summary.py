"""Statistics of an array, gathered block by block in any order."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from ptreecli.arrays.bits import bits_of
from ptreecli.arrays.const import CONST_TAGS, Const, ConstType
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import ElementType
from ptreecli.arrays.histogram import Histogram, bin_of, finest_exponent

# Few enough to stay in the processor's cache through a dozen passes, and enough for threads to
# spend their time in numpy rather than waiting for the interpreter.
_BLOCK_ELEMENTS = 1 << 19
_ROW = 4096
_LEAST_EXPONENT = {4: -126, 8: -1022}  # Of a normal float, by its size.
_DOUBLE = ConstType("f64")
# Binning every value would take longer than all the other passes together. The step is a prime, so
# that it visits every column of the usual widths.
_SAMPLED_FROM, _SAMPLE_STEP = 1 << 17, 31


class Summary(NamedTuple):
    """Of the finite values; the others are only counted. Complex values count by their size.

    The sums are fractions, so that adding blocks loses nothing and cannot overflow.
    """

    dtype: ConstType
    low: float  # Or an int.
    high: float
    finite: int = 0
    zeros: int = 0
    nans: int = 0
    infinities: int = 0
    total: Fraction = Fraction(0)
    squares: Fraction = Fraction(0)
    histogram: Histogram = Histogram()

    @staticmethod
    @functools.cache
    def empty(element: ElementType) -> Summary:
        """The identity of `merge`."""
        tag = element.tag
        if tag not in CONST_TAGS:
            tag = {"int": "i8", "uint": "u8", "float": "f32", "complex": "f64"}[element.kind]
        return Summary(ConstType(tag), math.inf, -math.inf)

    def merge(self, other: Summary) -> Summary:
        if not (self.finite or self.nans or self.infinities):
            return other
        return Summary(
            self.dtype,
            min(self.low, other.low),
            max(self.high, other.high),
            self.finite + other.finite,
            self.zeros + other.zeros,
            self.nans + other.nans,
            self.infinities + other.infinities,
            self.total + other.total,
            self.squares + other.squares,
            self.histogram.merge(other.histogram),
        )

    @property
    def figures(self) -> tuple[float, float, float, float] | None:
        """The minimum, the maximum, the mean, and the standard deviation of the population (as
        numpy's `std` is by default). None if no value is finite."""
        if not (count := self.finite):
            return None
        # In whole numbers, which fractions would reduce after each step.
        total, unit = self.total.as_integer_ratio()
        squares, square_unit = self.squares.as_integer_ratio()
        above = max(squares * unit**2 * count - total**2 * square_unit, 0)
        below = square_unit * (unit * count) ** 2
        scale = self.histogram.exponent  # The variance itself may be out of a double's range.
        variance = (above << max(-2 * scale, 0)) / (below << max(2 * scale, 0))
        return self.low, self.high, total / (unit * count), math.sqrt(variance) * 2.0**scale

    @property
    def minimum(self) -> Const:
        return self._constant(self.dtype, 0)

    @property
    def maximum(self) -> Const:
        return self._constant(self.dtype, 1)

    @property
    def mean(self) -> Const:
        return self._constant(_DOUBLE, 2)

    @property
    def deviation(self) -> Const:
        return self._constant(_DOUBLE, 3)

    def _constant(self, dtype: ConstType, place: int) -> Const:
        return Const(dtype, figures[place]) if (figures := self.figures) else Const.invalid(dtype)

    def to_json(self) -> dict[str, Any]:
        edges = self.histogram.edges(float if self.dtype.element.kind == "float" else int)
        return {
            "min": self.minimum.item(),
            "max": self.maximum.item(),
            "mean": self.mean.item(),
            "std": self.deviation.item(),
            "zeros": self.zeros,
            "nan": self.nans,
            "inf": self.infinities,
            "histogram": {
                "edges": edges,
                "counts": list(self.histogram.counts),
                "sampled": self.histogram.sampled,
            },
        }


def summarise(blocks: Iterable[Array], element: ElementType, size: int) -> Summary:
    """Of `size` elements in all, which come in C-contiguous `blocks`."""
    summary = empty = Summary.empty(element)
    pieces = _pieces(blocks)
    patterns = 1 << 8 * element.size
    with np.errstate(all="ignore"):
        if size > patterns:
            # There are few possible values, and counting each is quicker than any arithmetic.
            counts = np.zeros(patterns, np.int64)
            for piece in pieces:
                counts += np.bincount(bits_of(piece), minlength=patterns)
            (seen,) = np.nonzero(counts)
            values = seen.astype(f"u{element.size}").view(element.numpy)
            return _of_block(empty, _widened(values, element), counts[seen])
        for piece in pieces:
            summary = summary.merge(_of_block(empty, _widened(piece, element), None))
    return summary


def _pieces(blocks: Iterable[Array]) -> Iterator[Array]:
    for block in blocks:
        for at in range(0, block.size, _BLOCK_ELEMENTS):
            yield block.ravel()[at : at + _BLOCK_ELEMENTS]


def _widened(values: Array, element: ElementType) -> Array:
    if element.kind == "complex":
        return np.hypot(values.real, values.imag, dtype=np.float64)  # type: ignore[no-any-return]
    if element.kind == "float":
        return values if element.bits >= 32 else values.astype(np.float32)
    return values if element.bits == 64 else values.astype(np.int64)


def _of_block(empty: Summary, values: Array, counts: Array | None) -> Summary:
    """Of `values`, each taken once or, with `counts`, so many times."""

    def count(chosen: Array) -> int:
        return int(np.count_nonzero(chosen) if counts is None else counts[chosen].sum())

    low, high = np.minimum.reduce(values).item(), np.maximum.reduce(values).item()
    if not (math.isfinite(low) and math.isfinite(high)):
        finite, summary = np.isfinite(values), empty
        if finite.any():
            summary = _of_block(empty, values[finite], None if counts is None else counts[finite])
        return summary._replace(nans=count(np.isnan(values)), infinities=count(np.isinf(values)))
    size = len(values) if counts is None else int(counts.sum())
    least = _LEAST_EXPONENT[values.itemsize] if isinstance(low, float) else 0
    exponent = finest_exponent(low, high, least)
    return Summary(
        empty.dtype,
        low,
        high,
        size,
        count(values == 0) if low <= 0 <= high else 0,
        0,
        0,
        *_sums(values, counts, size, min(max(0, low), high), exponent),
        _histogram(values, counts, low, high, exponent),
    )


def _sums(
    values: Array, counts: Array | None, size: int, origin: float, exponent: int
) -> tuple[Fraction, Fraction]:
    """Of the values and of their squares. Measuring from `origin`, which lies among the values,
    keeps a large offset from swamping their spread."""
    if values.dtype.kind == "f":
        offsets = values.astype(np.float64)
        if origin:
            offsets -= origin
    else:
        offsets = (values - origin).astype(np.float64)
    is_extreme = abs(exponent) > 256  # The squares would overflow, or vanish.
    if is_extreme:
        offsets *= 2.0**-exponent
    weighted = offsets if counts is None else offsets * counts
    total, squares = _exact(np.einsum("i->", weighted)), _exact(float(dot(weighted, offsets)))
    if is_extreme:
        total, squares = total * Fraction(2) ** exponent, squares * Fraction(4) ** exponent
    if not origin:
        return total, squares
    shift = _exact(origin)
    return total + size * shift, squares + shift * (2 * total + size * shift)


def _exact(value: float) -> Fraction:
    return Fraction(*value.as_integer_ratio())  # Twice as quick as `Fraction(value)`.


def dot(first: Array, second: Array) -> Array:
    """Along the last axis, in pieces too short for BLAS to start threads of its own."""
    cut = first.shape[-1] // _ROW * _ROW
    if not cut:
        return np.vecdot(first, second).real  # type: ignore[no-any-return]
    pieces = (x[..., :cut].reshape(*x.shape[:-1], -1, _ROW) for x in (first, second))
    total: Array = np.vecdot(*pieces).sum(-1) + np.vecdot(first[..., cut:], second[..., cut:])
    return total.real


def _histogram(
    values: Array, counts: Array | None, low: float, high: float, exponent: int
) -> Histogram:
    if counts is None and len(values) >= _SAMPLED_FROM:
        return _estimated(values, low, high, exponent)
    first, last = bin_of(low, exponent), bin_of(high, exponent)
    if values.dtype.kind == "f":
        scaled: Array = values * 2.0**-exponent
        np.floor(scaled, out=scaled)
        if exponent > 0 and low < 0:  # A tiny negative value may have been scaled to zero.
            scaled[(scaled == 0) & (values < 0)] = -1
    else:
        scaled = values >> exponent
    scaled -= values.dtype.type(first)
    found = np.bincount(scaled.astype(np.uint8), counts, last - first + 1)
    return Histogram(exponent, first, tuple(map(int, found.tolist())))


def _estimated(values: Array, low: float, high: float, exponent: int) -> Histogram:
    sample = _histogram(values[::_SAMPLE_STEP], None, low, high, exponent)
    counts = [count * _SAMPLE_STEP for count in sample.counts]
    counts[0], counts[-1] = max(counts[0], 1), max(counts[-1], 1)  # They hold the extremes.
    counts[counts.index(max(counts))] += len(values) - sum(counts)
    return sample._replace(counts=tuple(counts), sampled=True)
