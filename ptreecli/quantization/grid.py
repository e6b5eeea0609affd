"""The arithmetic of codes that share a scale with their neighbours in a row: a `group` of them,
or fewer at the row's end."""

from __future__ import annotations

import functools

from ptreecli.arrays.bits import bits_of
from ptreecli.arrays.casting import widened
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import BY_TAG, ElementType
from ptreecli.arrays.scalars import float_format
from ptreecli.kernels import kernel

ROUNDED = tuple([BY_TAG[tag] for tag in ("i8", "u8", "u4", "fp8e4m3", "fp4e2m1")])
"""The codes that `rounded` makes."""


@functools.cache
def values_of(code: ElementType) -> Array:
    """What each code stands for."""
    return np.arange(1 << code.bits, dtype=np.uint8).view(code.numpy).astype(np.float32)


def counting(bits: int, start: int = 0) -> Array:
    return np.arange(start, start + (1 << bits), dtype=np.float32)


def unpacked(stream: Array, bits: int) -> Array:
    """Each row is a little-endian stream of bits. This gives a byte for each field of it."""
    data = np.ascontiguousarray(stream).view(np.uint8)
    if bits in (4, 8):
        halves = [data] if bits == 8 else [data & 15, data >> 4]
        return np.stack(halves, -1).reshape(*data.shape[:-1], -1)
    flags = np.unpackbits(data, -1, data.shape[-1] * 8 // bits * bits, "little")
    return np.packbits(flags.reshape(*data.shape[:-1], -1, bits), -1, "little")[..., 0]


def largest(values: Array, group: int) -> Array:
    """The largest magnitude in each group."""
    out = np.empty((*values.shape[:-1], -(-values.shape[-1] // group)), np.float32)
    _group_largest(values, out, values.shape[-1], group)
    return out


def rounded(
    values: Array, group: int, code: ElementType, scales: Array, zeros: Array | None = None
) -> Array:
    """The codes nearest to `value / scale`, plus `zero`, as bytes. Those of 4 bits are packed, and
    unsigned ones count from the most negative value."""
    *outer, count = values.shape
    out = np.empty((*outer, count * code.bits // 8), np.uint8)
    factors = _for_each_row(values, scales), _for_each_row(values, zeros)
    _round_to_codes(values, *factors, out, count, group, ROUNDED.index(code))
    return out


def scaled(
    stream: Array, table: Array, count: int, group: int, scales: Array, zeros: Array | None = None
) -> Array:
    """`(table[code] - zero) * scale` for the first `count` codes in each row of `stream`."""
    out = np.empty((*stream.shape[:-1], count), np.float32)
    data, factors = np.ascontiguousarray(stream).view(np.uint8), _for_each_row(out, scales)
    # To work the usual values out is quicker than to look them up.
    kind = next((n for n, code in enumerate(ROUNDED) if table is values_of(code)), -1)
    _scale_codes(data, table, factors, _for_each_row(out, zeros), out, count, group, kind)
    return out


def squares(values: Array, minus: Array | None = None) -> float:
    """The sum of the squares of float32 values, or of their differences."""
    total = np.empty(1)
    _sum_squares(values, np.empty(0, np.float32) if minus is None else minus, total)
    return float(total[0])


def _for_each_row(values: Array, factors: Array | None) -> Array:
    if factors is None:
        return np.empty(0, np.float32)
    shape = (*values.shape[:-1], factors.shape[-1])
    wide = widened(factors, np.float32)
    return np.ascontiguousarray(wide if wide.shape == shape else np.broadcast_to(wide, shape))


def _spread(factors: Array, count: int, group: int) -> Array:
    return factors if factors.shape[-1] == 1 else factors.repeat(group, -1)[..., :count]


@kernel
def _group_largest(values: Array, out: Array, count: int, group: int) -> int:
    np.maximum.reduceat(np.abs(values), range(0, count, group), -1, out=out)
    return 0


@kernel
def _round_to_codes(
    values: Array, scales: Array, zeros: Array, out: Array, count: int, group: int, kind: int
) -> int:
    code, exact = ROUNDED[kind], values / _spread(scales, count, group)
    if code.kind == "float":
        most = float_format(code).largest
        codes = bits_of(exact.clip(-most, most).astype(code.numpy))
    else:
        half, zero = 1 << code.bits - 1, _spread(zeros, count, group) if zeros.size else 0
        codes = bits_of((np.rint(exact) + zero).clip(-half, half - 1).astype(np.int8))
        codes = codes + half if code.kind == "uint" else codes
    out[...] = codes if code.bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4
    return 0


@kernel
def _scale_codes(
    data: Array, table: Array, scales: Array, zeros: Array, out: Array, *sizes: int
) -> int:
    count, group, _ = sizes
    table.take(unpacked(data, len(table).bit_length() - 1)[..., :count], out=out)
    if zeros.size:
        out -= _spread(zeros, count, group)
    out *= _spread(scales, count, group)
    return 0


@kernel
def _sum_squares(values: Array, minus: Array, out: Array) -> int:
    flat = (values - minus if minus.size else values).reshape(-1)
    out[0] = np.einsum("i,i", flat, flat, dtype=np.float64)
    return 0
