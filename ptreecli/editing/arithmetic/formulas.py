"""The arithmetic of merging, a block at a time. `dtype` is what a formula computes in.

Task vectors follow Ilharco et al. (2023), TIES Yadav et al. (2023), DARE Yu et al. (2024), and
spherical interpolation Shoemake (1985).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ptreecli.arrays import windows
from ptreecli.arrays.casting import widened
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import BY_TAG
from ptreecli.arrays.windows import Shape, Window
from ptreecli.lazy.derived import Sweep

_NEARLY_PARALLEL = 0.9995  # A cosine.
_DIGIT_BITS = 16


class Mean(NamedTuple):
    """The weights are relative, and not zero."""

    weights: Sequence[float]
    dtype: str

    def __call__(self, blocks: Iterator[Array], window: Window) -> Array:
        weights, divisor = _scaled(tuple(self.weights))
        low = high = next(blocks)
        total: Array = np.multiply(low, weights[0], dtype=self.dtype)
        # Doubles have no wider type to round in. Keeping their mean between the least and the
        # greatest input at least leaves equal values, such as frozen weights, as they were.
        bounded = low.dtype == np.float64
        for block, weight in zip(blocks, weights[1:], strict=True):
            total += np.multiply(block, weight, dtype=self.dtype)
            if bounded:
                low, high = np.minimum(low, block), np.maximum(high, block)
        if divisor != 1:
            total /= divisor
        return np.clip(total, low, high) if bounded else total


@functools.lru_cache(maxsize=1)
def _scaled(weights: Sequence[float]) -> tuple[list[float], float]:
    """Times a power of two, which changes no digit, and their sum. That is at most 1, so that
    every partial sum of values stays within range."""
    scale = -math.frexp(max(weights))[1]
    scale -= math.ceil(math.log2(math.fsum(math.ldexp(weight, scale) for weight in weights)))
    scaled = [math.ldexp(weight, scale) for weight in weights]
    return scaled, math.fsum(scaled)


def _task_vectors(blocks: Iterator[Array], dtype: str) -> Iterator[Array]:
    """The first block, which is the base's, and then each other block less that one."""
    base = widened(next(blocks), dtype)
    # A mask of -inf that is the same in both has not changed, although inf - inf is NaN.
    is_finite = np.isfinite(base).all()
    yield base
    for block in blocks:
        tuned = widened(block, dtype)
        if is_finite:
            tuned -= base
        yield tuned if is_finite else np.where(tuned == base, 0, tuned - base)


class TaskArithmetic(NamedTuple):
    """The base plus the weighted task vectors."""

    weights: Sequence[float]
    dtype: str

    def __call__(self, blocks: Iterator[Array], window: Window) -> Array:
        vectors = _task_vectors(blocks, self.dtype)
        base, total = next(vectors), next(vectors)
        total *= self.weights[0]
        for vector, weight in zip(vectors, self.weights[1:], strict=True):
            vector *= weight
            total += vector
        total += base
        return total


class Drop(NamedTuple):
    """Whether an element is kept depends only on its place in `shape` and on its input's seed.
    What is kept is multiplied by its input's gain."""

    densities: Sequence[float]
    gains: Sequence[float]
    seeds: Sequence[int]
    shape: Shape

    def __call__(self, vectors: Iterator[Array], window: Window) -> Iterator[Array]:
        places = np.zeros((), np.uint64)
        for span, extent in zip(window, self.shape, strict=True):
            places = np.add.outer(places * np.uint64(extent), np.arange(*span, dtype=np.uint64))
        for vector, density, gain, seed in zip(vectors, *self[:3], strict=True):
            yield vector * (_random_bits(seed, places) <= math.ceil(density * 2**64) - 1) * gain


class Dare(NamedTuple):
    weights: Sequence[float]
    dtype: str
    drop: Drop

    def __call__(self, blocks: Iterator[Array], window: Window) -> Array:
        vectors = _task_vectors(blocks, self.dtype)
        total = next(vectors).copy()
        for vector, weight in zip(self.drop(vectors, window), self.weights, strict=True):
            total += vector * weight
        return total


def _random_bits(seed: int, places: Array) -> Array:
    """The outputs of SplitMix64 (Steele et al., 2014), which can be had in any order."""
    bits: Array = places * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> shift
        bits *= np.uint64(factor)
    bits ^= bits >> 31
    return bits


class Thresholds(NamedTuple):
    """For each task vector, the size of its element number `keep[n]`, counted from the largest.

    Sizes sort as their bits do. Each pass counts the values of one more digit of those bits.
    """

    keep: Sequence[int]
    dtype: str

    def __call__(self, sweep: Sweep, shape: Shape) -> Array:
        word = np.dtype(self.dtype.replace("float", "uint"))
        found, wanted = [0] * shape[0], list(self.keep)
        shifts = range(8 * word.itemsize - _DIGIT_BITS, -1, -_DIGIT_BITS)
        for shift in shifts:
            counts = np.zeros((shape[0], 1 << _DIGIT_BITS), np.int64)
            for _, blocks in sweep():
                vectors = _task_vectors(blocks, self.dtype)
                next(vectors)
                for n, vector in enumerate(vectors):
                    bits = np.abs(vector, out=vector).reshape(-1).view(word)
                    if shift != shifts[0]:
                        bits -= found[n] << shift + _DIGIT_BITS  # Smaller ones wrap around.
                        bits = bits.compress(bits < 1 << shift + _DIGIT_BITS)
                    bits >>= shift
                    counted = np.bincount(bits.view(word.str.replace("u", "i")))
                    counts[n, : len(counted)] += counted
            for n, each in enumerate(counts):
                digit = len(each) - 1 - int(np.searchsorted(each[::-1].cumsum(), wanted[n]))
                found[n] = found[n] << _DIGIT_BITS | digit
                wanted[n] -= int(each[digit + 1 :].sum())
        return np.array(found, word).view(self.dtype)


class Ties(NamedTuple):
    """Takes the thresholds, the base and the others. Signs are those of the weighted vectors. Their
    agreeing sum is divided by its weights if it is to `normalize`, and multiplied by `scale`."""

    weights: Sequence[float]
    dtype: str
    normalize: bool = True
    scale: float = 1.0
    drop: Drop | None = None

    def __call__(self, blocks: Iterator[Array], window: Window) -> Array:
        thresholds = next(blocks).reshape(-1).tolist()
        vectors = _task_vectors(blocks, self.dtype)
        base = next(vectors)
        vote, total, weights = (np.zeros_like(base) for _ in range(3))
        trimmed, vectors = [], self.drop(vectors, window) if self.drop else vectors
        for vector, threshold, weight in zip(vectors, thresholds, self.weights, strict=True):
            least = max(threshold, np.finfo(self.dtype).smallest_subnormal)
            rises, falls = vector >= least, vector <= -least
            if weight < 0:
                rises, falls = falls, rises
            if weight != 1:
                vector *= weight
            vote += vector * (rises | falls)
            trimmed.append((vector, rises, falls, base.dtype.type(weight)))
        is_up, is_down = vote >= 0, vote < 0
        for vector, rises, falls, weight in trimmed:
            agrees = rises & is_up | falls & is_down
            vector *= agrees  # Ten times as fast as `where`.
            total += vector
            weights += agrees * weight
        if self.normalize:
            weights += weights == 0
            total /= weights
        if self.scale != 1:
            total *= self.scale
        base += total
        return base


class Arc(NamedTuple):
    """The factors of two arrays that give the point at `t` on the arc between them."""

    t: float

    def __call__(self, sweep: Sweep, shape: Shape) -> Array:
        sums = np.zeros(3)
        for _, blocks in sweep():
            a, b = (widened(block, "float64") for block in blocks)
            sums += np.vdot(a, a), np.vdot(b, b), np.vdot(a, b)
        cosine, shares = sums[2] / np.sqrt(sums[:2]).prod(), np.array([1 - self.t, self.t])
        if not abs(cosine) <= _NEARLY_PARALLEL:  # Or it is NaN, as for an array of zeros.
            return shares
        angle = math.acos(cosine)
        return np.asarray(np.sin(shares * angle) / math.sin(angle))


class Weighted(NamedTuple):
    """Takes the factors, and then the arrays to sum with them."""

    dtype: str

    def __call__(self, blocks: Iterator[Array], window: Window) -> Array:
        terms = zip(next(blocks).reshape(-1).tolist(), blocks, strict=True)
        return np.asarray(sum(widened(block, self.dtype) * by for by, block in terms if by))


class Sum(NamedTuple):
    dtype: str

    def __call__(self, blocks: Iterator[Array], window: Window) -> Array:
        total = widened(next(blocks), self.dtype)
        total += widened(next(blocks), self.dtype)
        return total


class Scaled(NamedTuple):
    """Takes values, their scales and, if there are any, their zero points."""

    def __call__(self, blocks: Iterator[Array], window: Window) -> Array:
        values, scales = next(blocks), next(blocks)
        dtype = "float64" if values.itemsize == 8 else "float32"
        values = widened(values, dtype)
        for zero_points in blocks:
            values -= widened(zero_points, dtype)
        values *= widened(scales, dtype)
        return values


class Ratio(NamedTuple):
    def __call__(self, blocks: Iterator[Array], window: Window) -> Array:
        return np.asarray(widened(next(blocks), "float64") / next(blocks))


class PowerOfTwo(NamedTuple):
    """Of bytes that hold an exponent, biased by 127."""

    def __call__(self, blocks: Iterator[Array], window: Window) -> Array:
        return next(blocks).view(BY_TAG["fp8e8m0"].numpy)


class Norms(NamedTuple):
    """Over the axes on which `shape` has the extent 1."""

    def __call__(self, sweep: Sweep, shape: Shape) -> Array:
        return np.sqrt(_totals(sweep, shape, 2))


class Means(NamedTuple):
    """Over the axes on which `shape` has the extent 1, which hold `length` elements."""

    length: int

    def __call__(self, sweep: Sweep, shape: Shape) -> Array:
        return _totals(sweep, shape, 1) / self.length


def _totals(sweep: Sweep, shape: Shape, power: int) -> Array:
    totals, axes = np.zeros(shape), tuple([axis for axis, n in enumerate(shape) if n == 1])
    for slab, (block,) in sweep():
        at = windows.selector(windows.broadcast(slab, shape))
        totals[at] += (widened(block, "float64") ** power).sum(axes, keepdims=True)
    return totals
