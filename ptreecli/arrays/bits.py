"""Arrays as their bits. The small float types cannot be handed to I/O calls as they are."""

from __future__ import annotations

from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import ElementType

_UNSIGNED = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "V16"}
_INFINITY = {"bfloat16": 0x7F80, "float16": 0x7C00, "float32": 0x7F800000}


def bytes_of(array: Array) -> memoryview:
    """The memory of a C-contiguous array, without a copy."""
    assert array.flags.c_contiguous
    return array.ravel().view(np.uint8).data


def bits_of(array: Array) -> Array:
    """A view in which elements are equal exactly when their bits are."""
    return array.view(_UNSIGNED[array.itemsize])


def is_finite(block: Array) -> bool:
    """As integers, NaNs and infinities are the largest of either sign. That is several times as
    quick to find as numpy's own test is, which converts the narrow types first."""
    if not block.size or (infinity := _INFINITY.get(block.dtype.type.__name__)) is None:
        with np.errstate(invalid="ignore"):
            return bool(np.isfinite(block).all())
    bits, sign = bits_of(block), 1 << 8 * block.itemsize - 1
    return bool(bits.view(f"i{block.itemsize}").max() < infinity and bits.max() < sign | infinity)


def normalise(array: Array, element: ElementType, *, big_endian: bool = False) -> None:
    """Make freshly read elements canonical, in place: little-endian, and spare bits zero."""
    if element.bits < 8:
        bits_of(array)[...] &= np.uint8((1 << element.bits) - 1)
    elif big_endian and element.size > 1:
        (array if element.kind == "complex" else bits_of(array)).byteswap(inplace=True)


def split_nibbles(packed: Array) -> Array:
    """Each byte as two along the last axis, the low half first."""
    return np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)
