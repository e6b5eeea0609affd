"""Arrays as their bits. The small float types cannot be handed to I/O calls as they are."""

from __future__ import annotations

from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import ElementType

_UNSIGNED = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "V16"}


def bytes_of(array: Array) -> memoryview:
    """The memory of a C-contiguous array, without a copy."""
    assert array.flags.c_contiguous
    return array.ravel().view(np.uint8).data


def bits_of(array: Array) -> Array:
    """A view in which elements are equal exactly when their bits are."""
    return array.view(_UNSIGNED[array.itemsize])


def normalise(array: Array, element: ElementType, *, big_endian: bool = False) -> None:
    """Make freshly read elements canonical, in place: little-endian, and spare bits zero."""
    if element.bits < 8:
        bits_of(array)[...] &= np.uint8((1 << element.bits) - 1)
    elif big_endian and element.size > 1:
        (array if element.kind == "complex" else bits_of(array)).byteswap(inplace=True)


def split_nibbles(packed: Array) -> Array:
    """Each byte as two along the last axis, the low half first."""
    return np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)
