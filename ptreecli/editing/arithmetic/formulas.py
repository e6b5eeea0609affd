"""The arithmetic of merging, a block at a time. `dtype` is what a formula computes in.

Task vectors follow Ilharco et al. (2023), TIES Yadav et al. (2023), DARE Yu et al. (2024), and
spherical interpolation Shoemake (1985).
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ptreecli import kernels
from ptreecli.arrays import windows
from ptreecli.arrays.casting import widened
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.windows import Shape, Window
from ptreecli.lazy.derived import Sweep

_NEARLY_PARALLEL = 0.9995  # A cosine.
_DIGIT_BITS = 16
_TERM = struct.Struct("dddQQ")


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

    def fused(self, blocks: list[Array], window: Window, out: Array) -> int | None:
        return _weighted_sum(out, self.dtype, *_scaled(tuple(self.weights)), blocks)


def _weighted_sum(
    out: Array, dtype: str, weights: Sequence[float], divisor: float, blocks: Sequence[Array]
) -> int | None:
    packed = struct.pack(f"{len(weights)}d", *weights)
    return kernels.run("weighted_sum", out, dtype == "float64", packed, divisor, *blocks)


@functools.lru_cache(maxsize=1)
def _scaled(weights: Sequence[float]) -> tuple[list[float], float]:
    """Times a power of two, which changes no digit, and their sum. That is at most 1, so that
    every partial sum of values stays within range."""
    scale = -math.frexp(max(weights))[1]
    scale -= math.ceil(math.log2(math.fsum(math.ldexp(weight, scale) for weight in weights)))
    scaled = [math.ldexp(weight, scale) for weight in weights]
    return scaled, math.fsum(scaled)


def task_vectors(blocks: Iterator[Array], dtype: str) -> Iterator[Array]:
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


class Dropout(NamedTuple):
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
        for vector, gain, seed, highest in zip(vectors, *self.draws, strict=True):
            yield vector * (_random_bits(seed, places) <= highest) * gain

    @property
    def draws(self) -> tuple[Sequence[float], Sequence[int], Sequence[int]]:
        """The gains, the seeds, and the highest random bits that keep an element."""
        return self.gains, self.seeds, [math.ceil(each * 2**64) - 1 for each in self.densities]


def _terms(
    weights: Sequence[float], least: Sequence[float], drop: Dropout | None, window: Window
) -> tuple[bytes, int] | None:
    """The kernels' `Term` for each task vector, and the place of the window's first element."""
    count = len(weights)
    start, stop = windows.flat_range(window, drop.shape) if drop else (0, windows.volume(window))
    if stop - start != windows.volume(window):
        return None
    gains, seeds, highest = drop.draws if drop else ([1] * count, [0] * count, [2**64 - 1] * count)
    return b"".join(map(_TERM.pack, weights, gains, least, seeds, highest)), start


class TaskArithmetic(NamedTuple):
    """The base plus the weighted task vectors. With `drop`, this is DARE."""

    weights: Sequence[float]
    dtype: str
    drop: Dropout | None = None

    def __call__(self, blocks: Iterator[Array], window: Window) -> Array:
        vectors = task_vectors(blocks, self.dtype)
        base = next(vectors)
        vectors = self.drop(vectors, window) if self.drop else vectors
        total = next(vectors) * self.weights[0]
        for vector, weight in zip(vectors, self.weights[1:], strict=True):
            vector *= weight
            total += vector
        total += base
        return total

    def fused(self, blocks: list[Array], window: Window, out: Array) -> int | None:
        if terms := _terms(self.weights, [0] * len(self.weights), self.drop, window):
            return kernels.run("add_task_vectors", out, self.dtype == "float64", *terms, *blocks)
        return None


def _random_bits(seed: int, places: Array) -> Array:
    """The outputs of SplitMix64 (Steele et al., 2014), which can be had in any order."""
    bits: Array = places * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


class Thresholds(NamedTuple):
    """For each task vector, the size of its element number `keep[n]`, counted from the largest.

    Sizes sort as their bits do. Each pass counts the values of one more digit of those bits.
    """

    keep: Sequence[int]
    dtype: str

    @property
    def is_fused(self) -> bool:
        return True

    def __call__(self, sweep: Sweep, shape: Shape) -> Array:
        word = np.dtype(self.dtype.replace("float", "uint"))
        found, wanted = [0] * shape[0], list(self.keep)
        shifts = range(8 * word.itemsize - _DIGIT_BITS, -1, -_DIGIT_BITS)

        def count(shift: int, counts: Array, slab: Window, blocks: Iterator[Array]) -> None:
            base = next(blocks)
            for row, upper, block in zip(counts, found, blocks, strict=True):
                upper = -1 if shift == shifts[0] else upper
                if word.itemsize == 4 and kernels.run("count_digits", row, upper, base, block) == 0:
                    continue
                _, vector = task_vectors(iter([base, block]), self.dtype)
                bits = np.abs(vector, out=vector).reshape(-1).view(word)
                if upper >= 0:
                    bits -= upper << shift + _DIGIT_BITS  # Smaller ones wrap around.
                    bits = bits.compress(bits < 1 << shift + _DIGIT_BITS)
                bits >>= shift
                counted = np.bincount(bits.view(word.str.replace("u", "i")))
                row[: len(counted)] += counted

        zeros = np.zeros((shape[0], 1 << _DIGIT_BITS), np.int64)
        for shift in shifts:
            counts = sweep(zeros, functools.partial(count, shift))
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
    drop: Dropout | None = None

    def __call__(self, blocks: Iterator[Array], window: Window) -> Array:
        thresholds = self._least(next(blocks))
        vectors = task_vectors(blocks, self.dtype)
        base = next(vectors)
        vote, total, weights = (np.zeros_like(base) for _ in range(3))
        trimmed, vectors = [], self.drop(vectors, window) if self.drop else vectors
        for vector, least, weight in zip(vectors, thresholds, self.weights, strict=True):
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

    def fused(self, blocks: list[Array], window: Window, out: Array) -> int | None:
        terms = _terms(self.weights, self._least(blocks[0]), self.drop, window)
        if not terms or self.dtype != "float32":
            return None
        return kernels.run("ties", out, self.normalize, self.scale, *terms, *blocks[1:])

    def _least(self, thresholds: Array) -> list[float]:
        """A change of zero has no vote."""
        tiny = float(np.finfo(self.dtype).smallest_subnormal)
        return [max(each, tiny) for each in thresholds.reshape(-1).tolist()]


class Arc(NamedTuple):
    """The factors of two arrays that give the point at `t` on the arc between them."""

    t: float

    @property
    def is_fused(self) -> bool:
        return True

    def __call__(self, sweep: Sweep, shape: Shape) -> Array:
        sums = sweep(np.zeros(3), lambda total, _, blocks: _add_products(total, *blocks))
        cosine, shares = sums[2] / np.sqrt(sums[:2]).prod(), np.array([1 - self.t, self.t])
        if not abs(cosine) <= _NEARLY_PARALLEL:  # Or it is NaN, as for an array of zeros.
            return shares
        angle = math.acos(cosine)
        return np.asarray(np.sin(shares * angle) / math.sin(angle))


@kernels.kernel
def _add_products(sums: Array, a: Array, b: Array) -> int:
    a, b = widened(a, "float64"), widened(b, "float64")
    sums += np.vdot(a, a), np.vdot(b, b), np.vdot(a, b)
    return 0


class Weighted(NamedTuple):
    """Takes the factors, and then the arrays to sum with them."""

    dtype: str

    def __call__(self, blocks: Iterator[Array], window: Window) -> Array:
        terms = zip(next(blocks).reshape(-1).tolist(), blocks, strict=True)
        return np.asarray(sum((widened(x, self.dtype) * by for by, x in terms if by), -0.0))

    def fused(self, blocks: list[Array], window: Window, out: Array) -> int | None:
        factors = blocks[0].reshape(-1).tolist()
        return _weighted_sum(out, self.dtype, factors, 1, blocks[1:]) if all(factors) else None


class Sum(NamedTuple):
    dtype: str

    def __call__(self, blocks: Iterator[Array], window: Window) -> Array:
        total = widened(next(blocks), self.dtype)
        total += widened(next(blocks), self.dtype)
        return total

    def fused(self, blocks: list[Array], window: Window, out: Array) -> int | None:
        return _weighted_sum(out, self.dtype, (1, 1), 1, blocks)


class Product(NamedTuple):
    def __call__(self, blocks: Iterator[Array], window: Window) -> Array:
        values, factors = next(blocks), next(blocks)
        dtype = "float64" if values.itemsize == 8 else "float32"
        return np.asarray(widened(values, dtype) * widened(factors, dtype))


class Ratio(NamedTuple):
    def __call__(self, blocks: Iterator[Array], window: Window) -> Array:
        return np.asarray(widened(next(blocks), "float64") / next(blocks))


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
    axes = tuple([axis for axis, n in enumerate(shape) if n == 1])

    def add(totals: Array, slab: Window, blocks: Iterator[Array]) -> None:
        at = windows.selector(windows.broadcast(slab, shape))
        totals[at] += (widened(next(blocks), "float64") ** power).sum(axes, keepdims=True)

    return sweep(np.zeros(shape), add)
