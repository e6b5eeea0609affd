"""Statistics of an array, gathered block by block in any order."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from ptreecli import kernels
from ptreecli.arrays.bits import bits_of
from ptreecli.arrays.const import CONST_TAGS, Const, ConstType
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import ElementType
from ptreecli.arrays.histogram import MOST_BINS, Histogram, bin_of, finest_exponent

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
    patterns = 1 << 8 * element.size
    with np.errstate(all="ignore"):
        if size > patterns:
            # There are few possible values, and counting each is quicker than any arithmetic.
            counts = np.zeros(patterns, np.int64)
            for block in blocks:
                _count_patterns(counts, bits_of(block))
            (seen,) = np.nonzero(counts)
            values = seen.astype(f"u{element.size}").view(element.numpy)
            return _of_rows(empty, _widened(values[None], element), counts[seen])[0]
        for piece in _pieces(blocks):
            found = _fused(empty, piece) or _of_rows(empty, _widened(piece[None], element), None)[0]
            summary = summary.merge(found)
    return summary


@kernels.kernel
def _count_patterns(counts: Array, bits: Array) -> int:
    for piece in _pieces([bits]):
        counts += np.bincount(piece, minlength=len(counts))
    return 0


def _fused(empty: Summary, values: Array) -> Summary | None:
    """Of float32, if it is all finite and there is a kernel."""
    found = np.empty(5)
    if values.itemsize != 4 or (zeros := kernels.run("moments", found, values)) is None:
        return None
    low, high, origin, plain, squared = found.tolist()
    span = _Range(low, high, finest_exponent(low, high, _LEAST_EXPONENT[4]))
    sums = _from_zero(_exact(plain), _exact(squared), origin, values.size)
    (histogram,) = _histograms(values[None], None, [span])
    return Summary(empty.dtype, low, high, values.size, zeros, 0, 0, *sums, histogram)


def summarise_rows(rows: Array, element: ElementType) -> list[Summary]:
    """Of many small arrays at once."""
    with np.errstate(all="ignore"):
        return _of_rows(Summary.empty(element), _widened(rows, element), None)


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


def _of_rows(empty: Summary, rows: Array, counts: Array | None) -> list[Summary]:
    """Of each row, whose values are taken once or, with `counts`, so many times."""

    def count(chosen: Array) -> int:
        return int(np.count_nonzero(chosen) if counts is None else counts[chosen].sum())

    def of_finite(values: Array) -> Summary:
        finite, summary = np.isfinite(values), empty
        if finite.any():
            kept = None if counts is None else counts[finite]
            (summary,) = _of_rows(empty, values[finite][None], kept)
        return summary._replace(nans=count(np.isnan(values)), infinities=count(np.isinf(values)))

    low, high = rows.min(-1, keepdims=True), rows.max(-1, keepdims=True)
    if not (np.isfinite(low) & np.isfinite(high)).all():
        return [*map(of_finite, rows)]
    size = rows.shape[1] if counts is None else int(counts.sum())
    least = _LEAST_EXPONENT[rows.itemsize] if rows.dtype.kind == "f" else 0
    bounds = zip(low.ravel().tolist(), high.ravel().tolist(), strict=True)
    ranges = [_Range(*each, finest_exponent(*each, least)) for each in bounds]
    origins = np.minimum(np.maximum(low, 0), high)
    zeros = [0] * len(rows) if origins.all() else [*map(count, rows == 0)]
    sums, histograms = _sums(rows, counts, size, origins, ranges), _histograms(rows, counts, ranges)
    return [
        Summary(empty.dtype, each.low, each.high, size, zero, 0, 0, *both, histogram)
        for each, zero, both, histogram in zip(ranges, zeros, sums, histograms, strict=True)
    ]


class _Range(NamedTuple):
    """Of one row's values. The bins of its histogram are `2**exponent` wide."""

    low: float
    high: float
    exponent: int


def _sums(
    rows: Array, counts: Array | None, size: int, origins: Array, ranges: list[_Range]
) -> Iterator[tuple[Fraction, Fraction]]:
    """Of each row's values and of their squares. Measuring from an origin that lies among the
    values keeps a large offset from swamping their spread."""
    if rows.dtype.kind == "f":
        offsets = rows.astype(np.float64)
        if origins.any():
            offsets -= origins
    else:
        offsets = (rows - origins).astype(np.float64)
    # Beyond this, the squares would overflow, or vanish.
    scales = [each.exponent if abs(each.exponent) > 256 else 0 for each in ranges]
    if any(scales):
        offsets *= np.ldexp(1.0, -np.array(scales))[:, None]
    weighted = offsets if counts is None else offsets * counts
    found = np.einsum("ij->i", weighted), dot(weighted, offsets), origins.ravel()
    for scale, plain, squared, origin in zip(scales, *[x.tolist() for x in found], strict=True):
        total, squares = _exact(plain), _exact(squared)
        if scale:
            total, squares = total * Fraction(2) ** scale, squares * Fraction(4) ** scale
        yield _from_zero(total, squares, origin, size)


def _from_zero(
    total: Fraction, squares: Fraction, origin: float, size: int
) -> tuple[Fraction, Fraction]:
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
        return _dot(first, second)
    pieces = (x[..., :cut].reshape(*x.shape[:-1], -1, _ROW) for x in (first, second))
    total: Array = _dot(*pieces).sum(-1) + _dot(first[..., cut:], second[..., cut:])
    return total


def _dot(first: Array, second: Array) -> Array:
    """numpy 2's `vecdot`."""
    return (first.conj()[..., None, :] @ second[..., None])[..., 0, 0].real


def _histograms(rows: Array, counts: Array | None, ranges: list[_Range]) -> list[Histogram]:
    if counts is None and rows.shape[1] >= _SAMPLED_FROM:
        samples = _histograms(rows[:, ::_SAMPLE_STEP], None, ranges)
        return [_estimated(sample, rows.shape[1]) for sample in samples]
    exponents = np.array([each.exponent for each in ranges])[:, None]
    if rows.dtype.kind == "f":
        scaled: Array = rows * np.ldexp(rows.dtype.type(1), -exponents)
        np.floor(scaled, out=scaled)
        if exponents.max() > 0:  # A tiny negative value may have been scaled to zero.
            scaled[(scaled == 0) & (rows < 0)] = -1
    else:
        scaled = rows >> exponents.astype(rows.dtype)
    firsts = [bin_of(low, exponent) for low, _, exponent in ranges]
    scaled -= np.array(firsts, rows.dtype)[:, None]
    bins = scaled.astype(np.intp) + MOST_BINS * np.arange(len(rows))[:, None]
    found = np.bincount(bins.ravel(), counts, MOST_BINS * len(rows)).astype(np.int64)
    return [
        Histogram(exponent, first, tuple(row[: bin_of(high, exponent) - first + 1]))
        for (_, high, exponent), first, row in zip(
            ranges, firsts, found.reshape(-1, MOST_BINS).tolist(), strict=True
        )
    ]


def _estimated(sample: Histogram, size: int) -> Histogram:
    counts = [count * _SAMPLE_STEP for count in sample.counts]
    counts[0], counts[-1] = max(counts[0], 1), max(counts[-1], 1)  # They hold the extremes.
    counts[counts.index(max(counts))] += size - sum(counts)
    return sample._replace(counts=tuple(counts), sampled=True)
