"""Formulas that scale task vectors by what a pass over them has found."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ptreecli.arrays import windows
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.windows import Shape, Window
from ptreecli.editing.arithmetic.formulas import Thresholds, task_vectors
from ptreecli.lazy.derived import Sweep

_TINY = 1e-6


class StockRatio(NamedTuple):
    """How far Model Stock (Jang et al., 2024) goes from the base to the mean of the others. It
    follows from the mean cosine of their task vectors, over the axes on which `shape` is 1."""

    inputs: int

    def __call__(self, sweep: Sweep, shape: Shape) -> Array:
        count, axes = self.inputs, tuple([axis for axis, n in enumerate(shape) if n == 1])
        pairs = [*itertools.combinations_with_replacement(range(count), 2)]

        def visit(totals: Array, slab: Window, blocks: Iterator[Array]) -> None:
            _, *vectors = task_vectors(blocks, "float64")
            at = windows.selector(windows.broadcast(slab, shape))
            for n, (a, b) in enumerate(pairs):
                totals[n, ...][at] += (vectors[a] * vectors[b]).sum(axes, keepdims=True)

        dots = dict(zip(pairs, sweep(np.zeros((len(pairs), *shape)), visit), strict=True))
        cosines = [
            dots[a, b] / np.maximum(np.sqrt(dots[a, a] * dots[b, b]), _TINY)
            for a, b in itertools.combinations(range(count), 2)
        ]
        cosine = np.mean(cosines, 0)
        divisor = 1 + (count - 1) * cosine  # It is zero if the task vectors cancel out.
        return np.where(abs(divisor) < _TINY, 0, count * cosine / divisor)


class Stock(NamedTuple):
    """Takes that ratio, the base and the others."""

    def __call__(self, blocks: Iterator[Array], window: Window) -> Array:
        ratio = next(blocks)
        base, *vectors = task_vectors(blocks, "float64")
        return np.asarray(base + ratio * sum(vectors) / len(vectors))


class Trim(NamedTuple):
    """The threshold of one task vector, and the gain that restores its L1 norm."""

    keep: int

    def __call__(self, sweep: Sweep, shape: Shape) -> Array:
        (least,) = Thresholds([self.keep], "float64")(sweep, (1,))

        def visit(sums: Array, slab: Window, blocks: Iterator[Array]) -> None:
            sizes = abs([*task_vectors(blocks, "float64")][1])
            sums += sizes.sum(), (sizes * (sizes >= least)).sum()

        whole, kept = sweep(np.zeros(2), visit)
        return np.array([least, whole / kept if kept else 1])


class Trimmed(NamedTuple):
    """Takes those two, the base and the input, and gives the input with its task vector so cut."""

    def __call__(self, blocks: Iterator[Array], window: Window) -> Array:
        least, gain = next(blocks).reshape(-1).tolist()
        base, vector = task_vectors(blocks, "float64")
        return np.asarray(base + vector * (abs(vector) >= least) * gain)
