"""Casts between any two element types that round once and count what they could not keep."""

from __future__ import annotations

import functools
import math
from typing import Any

from ptreecli import kernels
from ptreecli.arrays.bits import bits_of
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import ElementType, element_type
from ptreecli.arrays.scalars import float_format, integer_range
from ptreecli.arrays.windows import selector, slabs, whole
from ptreecli.errors import UsageError

# Bounds the temporaries, and keeps a block in cache between its range check and its cast.
_BLOCK_ELEMENTS = 1 << 18


def check_cast(source: ElementType, target: ElementType) -> None:
    if source.kind == "complex" and target.kind != "complex":
        raise UsageError(
            f"casting {source} to {target} would drop the imaginary part",
            hint="Leave this leaf out of the cast.",
        )


def cast_into(source: Array, out: Array) -> int:
    """Fill `out` from `source`, of the same shape, and count the values that did not fit.

    Floats round to nearest, ties to even; they overflow to infinity, or saturate in types under
    16 bits. Into an integer type, integers wrap, and floats go toward zero and saturate, with NaN
    as 0. Rounding is not counted; a NaN or an infinity that the target lacks is.
    """
    if source.shape != out.shape:
        raise UsageError(f"cast_into: the shapes differ: {source.shape} and {out.shape}")
    element, target = element_type(source.dtype), element_type(out.dtype)
    check_cast(element, target)
    if not out.size:
        return 0
    if element == target:
        np.copyto(out, source)
        return 0
    if element.kind == target.kind == "float" and kernels.run("cast", out, source) is not None:
        return 0
    if target.kind == "complex":
        if element.kind == "complex":
            return cast_into(source.real, out.real) + cast_into(source.imag, out.imag)
        out.imag[...] = 0
        return cast_into(source, out.real)
    if not out.ndim:
        source, out = source[None], out[None]
    cast = {"bool": _to_bool, "float": _to_float}.get(target.kind, _to_integer)
    with np.errstate(all="ignore"):
        if out.size <= _BLOCK_ELEMENTS:
            return cast(source, element, out, target)
        blocks = map(selector, slabs(whole(out.shape), _BLOCK_ELEMENTS))
        return sum(cast(source[block], element, out[block], target) for block in blocks)


def count_lost(source: Array, out: Array) -> int:
    """How many values a cast has rounded to zero or, into a type of whole numbers, changed."""
    element = element_type(source.dtype)
    if element_type(out.dtype).kind not in ("float", "complex"):
        if element.kind != "float":
            return 0
        return int(np.count_nonzero(_computable(source, element) != out.astype(np.float64)))
    is_half = out.dtype.itemsize == 2 and out.dtype.kind not in "iu"
    if is_half and out.size and bits_of(out).min() > 0 and out.view("i2").min() > -(2**15):
        return 0  # Neither zero is there. Half floats are slow to count, so their bits stand in.
    kept = np.count_nonzero(bits_of(out) << 1 if is_half else out)
    return 0 if kept == out.size else max(int(np.count_nonzero(source != 0) - kept), 0)


def widened(block: Array, dtype: Any) -> Array:
    """`block` in a dtype that holds its values: itself, if it has that one."""
    if block.itemsize == 1 and block.dtype.kind not in "iub" and block.ndim:
        block = _byte_values(block.dtype, np.dtype(dtype)).take(bits_of(block))
    return np.asarray(block, dtype)


@functools.cache
def _byte_values(narrow: Any, wide: Any) -> Array:
    """Looking a small float up is several times as fast as converting it."""
    values: Array = np.arange(256, dtype=np.uint8).view(narrow).astype(wide)
    return values


def _computable(source: Array, element: ElementType) -> Array:
    """The same values, in a type that numpy computes quickly and that casts to every other."""
    if element.kind == "float" and element.bits < 32:
        return source.astype(np.float32)
    return source if element.in_numpy else source.astype(np.int8)


def _to_bool(source: Array, element: ElementType, out: Array, target: ElementType) -> int:
    np.not_equal(_computable(source, element), 0, out=out)
    return 0


def _to_integer(source: Array, element: ElementType, out: Array, target: ElementType) -> int:
    wide, values = _computable(source, element), integer_range(target)
    lost = 0
    if not values.start <= wide.min().item() <= wide.max().item() < values.stop:
        if element.kind == "float":
            wide, lost = _saturated(wide, values)
        else:
            lost = int(np.count_nonzero((wide < values.start) | (wide >= values.stop)))
    np.copyto(out, wide if target.in_numpy else wide.astype(np.int8), casting="unsafe")
    return lost


def _saturated(floats: Array, values: range) -> tuple[Array, int]:
    truncated = np.trunc(floats)
    # Both limits are zero or a power of two, so exact as floats; the largest value may not be.
    below, above = truncated < float(values.start), truncated >= float(values.stop)
    lost = below | above | np.isnan(floats)
    integers = np.where(lost, 0, truncated).astype(np.int64 if values.start else np.uint64)
    integers[below], integers[above] = values[0], values[-1]
    return integers, int(np.count_nonzero(lost))


def _to_float(source: Array, element: ElementType, out: Array, target: ElementType) -> int:
    if target.bits == 64 or (target.bits == 32 and element.tag != "f64"):
        np.copyto(out, source, casting="unsafe")
        return 0
    wide = _computable(source, element)
    if not target.in_numpy:
        wide = _without_false_ties(wide)
    np.copyto(out, source if target.in_numpy else wide, casting="unsafe")
    if _is_finite(out, target) if target.bits >= 16 else _is_in_range(wide, target):
        return 0
    return _to_float_with_losses(wide.astype(np.float64), out, target)


def _is_finite(floats: Array, element: ElementType) -> bool:
    """By their bits, which is fastest: the largest signed is positive, and unsigned, negative."""
    bits, sign = bits_of(floats), 1 << element.bits - 1
    infinity = sign - (1 << float_format(element).fraction_bits)
    positive = np.maximum.reduce(bits.view(f"i{element.size}"), None)
    return bool(positive < infinity and np.maximum.reduce(bits, None) < sign | infinity)


def _is_in_range(wide: Array, target: ElementType) -> bool:
    largest = float_format(target).largest
    lowest = 2.0**-127 if target.tag == "fp8e8m0" else -largest  # e8m0 has no sign and no zero.
    return bool(lowest <= wide.min().item() and wide.max().item() <= largest)


def _to_float_with_losses(exact: Array, out: Array, target: ElementType) -> int:
    form = float_format(target)
    halfway = form.largest + 2.0 ** (math.frexp(form.largest)[1] - form.fraction_bits - 2)
    overflows = np.greater if form.round(halfway) == form.largest else np.greater_equal
    lost = np.isfinite(exact) & overflows(np.abs(exact), halfway)
    if target.bits < 16:
        exact[lost] = np.copysign(form.largest, exact[lost])
    np.copyto(out, exact, casting="unsafe")
    kept = out.astype(np.float32)
    lost |= (np.isnan(kept) != np.isnan(exact)) | (np.isinf(exact) & ~np.isinf(kept))
    return int(np.count_nonzero(lost))


def _without_false_ties(wide: Array) -> Array:
    """Cut short and made odd if inexact, so that float32 holds it and two roundings act as one.

    ml_dtypes goes through a float32 rounded to nearest, which can turn a near tie into a tie.
    """
    if np.can_cast(wide.dtype, np.float32):
        return wide.astype(np.float32, copy=False)
    if wide.dtype.kind != "f" and wide.dtype.itemsize == 8:
        # Integers past 2**53 first need the same treatment on their way into a double.
        dropped = wide & 0x7FF
        folded = (wide - dropped) | ((dropped + 0x7FF) & 0x800)
        wide = np.where((wide >= 2**53) | (wide <= -(2**53)), folded, wide)
    # Ten bits are two more than bfloat16 has, and few enough for float32's subnormal numbers.
    bits, low = wide.astype(np.float64, copy=False).view(np.uint64), np.uint64(2**43 - 1)
    odd: Array = bits & low
    odd += low
    odd |= bits
    odd &= ~low
    return odd.view(np.float64)
