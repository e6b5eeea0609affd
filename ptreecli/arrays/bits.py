"""Arrays as their bits. The small float types cannot be handed to I/O calls as they are."""

from __future__ import annotations

from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import ElementType


def bytes_of(array: Array) -> memoryview:
    """The memory of a C-contiguous array, without a copy."""
    assert array.flags.c_contiguous
    return array.reshape(-1).view(np.uint8).data


def bits_of(array: Array) -> Array:
    """A view in which elements are equal exactly when their bits are."""
    return array.view("V16" if array.itemsize == 16 else f"u{array.itemsize}")


def normalise(array: Array, element: ElementType, *, big_endian: bool = False) -> None:
    """Make freshly read elements canonical, in place: little-endian, and spare bits zero."""
    if element.bits < 8:
        bits_of(array)[...] &= (1 << element.bits) - 1
    elif big_endian and element.size > 1:
        (array if element.kind == "complex" else bits_of(array)).byteswap(inplace=True)
