"""What an `ElementwiseArray` computes, and what rounding its results may lose."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from ptreecli import kernels
from ptreecli.arrays.deferred import Array
from ptreecli.arrays.dtypes import BY_NAME
from ptreecli.arrays.windows import Window
from ptreecli.refusals import refuse

# Sound models have tiny values too: dead channels are 43% of a layer of ResNet-50, and a bias that
# a norm cancels is all noise.
_MOST_FLUSHED = 0.9
_SECOND_MOMENT = re.compile(r"\b(nu|v_row|v_col|square_avg|(max_)?exp_avg_sq)\b")


def slab_limit(block: int) -> int:
    """How many elements to compute with at a time: a block of doubles. Fewer would stay in the
    processor's cache, but lose more than that in handing the interpreter from thread to thread."""
    return max(block // 8, 1)


def fused_limit(block: int, sizes: Sequence[int]) -> int:
    """The same for a kernel, whose inputs have elements of these sizes: three blocks in all."""
    return max(3 * block // max(sum(sizes), 6), 1)


class Formula(Protocol):
    """A named tuple, so that its fields tell it from any other.

    It may also have a kernel, `fused(blocks, window, out)`, which computes and rounds in one go.
    That returns how many values a cast flushed to zero, or None if it leaves the work to numpy.
    """

    def __call__(self, blocks: Iterator[Array], window: Window) -> Array:
        """The values in `window`, not yet rounded. Each input's block is read when it is taken,
        and may be overwritten."""


class Identity(NamedTuple):
    """For a cast: rounding is all that there is to do."""

    def __call__(self, blocks: Iterator[Array], window: Window) -> Array:
        return next(blocks)

    def fused(self, blocks: list[Array], window: Window, out: Array) -> int | None:
        return kernels.run("cast", out, *blocks)


class Loss(NamedTuple):
    """A way in which values of the array `label`, of `size` elements, did not fit `dtype`."""

    overflowed: bool  # Or else floats became zero, or lost their fractions to an integer type.
    dtype: str
    label: str
    size: int = 0


def refuse_losses(counts: Mapping[Loss, int]) -> None:
    for (overflowed, dtype, label, size), count in sorted(counts.items(), reverse=True):
        wider = "f64" if dtype in ("bfloat16", "float32") else "bf16"
        if overflowed:
            hint = "Choose a type with more range, such as bf16 or f32, with `cast`."
            refuse("overflow", f"{label}: some values are out of the range of {dtype}", hint=hint)
        elif BY_NAME[dtype].kind not in ("float", "complex"):
            message = f"{label}: the cast to {dtype} would change values that it cannot hold"
            hint = "Cast weights to a floating type such as bf16, or scale them with `quantize`."
            refuse("integer-cast", message, hint=hint)
        elif _SECOND_MOMENT.search(label):
            message = f"{label}: {dtype} would round values to zero that an optimiser divides by"
            refuse("underflow", message, hint=f"Cast to {wider}, or `drop` the optimiser's state.")
        elif count > _MOST_FLUSHED * size and "bias" not in label:
            message = f"{label}: {dtype} would round nearly all values to zero"
            refuse("underflow", message, hint=f"Cast to {wider}, or scale weights with `quantize`.")
