"""Arrays that lie in a file as plain bytes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from ptreecli.arrays import windows
from ptreecli.arrays.bits import bits_of, bytes_of, normalise
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import ElementType
from ptreecli.arrays.windows import Shape, Window, c_strides
from ptreecli.errors import DamageError
from ptreecli.findings import Finding
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.scratch import Scratch
from ptreecli.storage.store import Location, Reader, Span
from ptreecli.units import KiB

ReadInto = Callable[[int, memoryview], None]

# Reading over a gap this long costs about as much as making another call.
GAP_WORTH_READING = 32 * KiB


def gather(read_into: ReadInto, strides: Shape, window: Window, out: Array, block: int) -> None:
    """Fill `out` with a window of an array that has these strides, in elements.

    With C-order strides the offsets that are read only rise.
    """
    size = out.itemsize
    start = sum(first * stride for (first, _), stride in zip(window, strides, strict=True))
    moving = [axis for axis, extent in enumerate(out.shape) if extent > 1]
    if out.flags.c_contiguous and all(out.strides[axis] == strides[axis] * size for axis in moving):
        read_into(start * size, bytes_of(out))
        return
    axis = max(moving, key=strides.__getitem__)
    extent, stride = out.shape[axis], strides[axis]
    slice_reach = 1 + sum((out.shape[each] - 1) * strides[each] for each in moving if each != axis)
    dense = (stride - slice_reach) * size <= GAP_WORTH_READING
    # Dense slices are read with their gaps, and short ones that lie apart are read side by side.
    pitch = stride if dense else slice_reach
    batched = dense or slice_reach * size <= GAP_WORTH_READING
    count = max((block // size - slice_reach) // max(pitch, 1) + 1, 0) if batched else 0
    if extent <= count:
        covered = np.empty((extent - 1) * pitch + slice_reach, bits_of(out).dtype)
        buffer = bytes_of(covered)
        length = len(buffer) if dense else pitch * size
        for place, at in enumerate(range(0, len(buffer), length)):
            read_into((start + place * stride) * size, buffer[at : at + length])
        steps = [(pitch if each == axis else step) * size for each, step in enumerate(strides)]
        bits_of(out)[...] = np.ndarray(out.shape, covered.dtype, covered, strides=steps)
        return
    count = max(count, 1)
    for first in range(0, extent, count):
        part = out[(slice(None),) * axis + (slice(first, first + count),)]
        at = window[axis][0] + first
        narrowed = (*window[:axis], (at, at + part.shape[axis]), *window[axis + 1 :])
        gather(read_into, strides, narrowed, part, block)


def gathered(shape: Shape, strides: Shape, size: int, block: int) -> int:
    """How many elements `gather` reads for a window of this shape: its own, and short gaps."""
    covered = reach = 1
    for stride, extent in sorted(zip(strides, shape, strict=True)):
        together = 1
        if (stride - reach) * size <= GAP_WORTH_READING:
            together = max((block // size - reach) // max(stride, 1) + 1, 1)
        reads = -(-extent // together)
        covered = extent * covered if reads == extent else reads * reach + (extent - reads) * stride
        reach += (extent - 1) * stride
    return covered


class RawArray(ArrayLeaf):
    """Elements in `span`, in C order unless `strides` (in elements) say otherwise."""

    def __init__(
        self,
        origin: Location,
        span: Span,
        element: ElementType,
        shape: Shape,
        *,
        strides: Shape | None = None,
        big_endian: bool = False,
    ) -> None:
        super().__init__(element, shape)
        self.origin, self.span = origin, span
        self._strides, self._big_endian = strides, big_endian

    @property
    def strides(self) -> Shape:
        return self._strides or c_strides(self.shape)

    @property
    def stored_bytes(self) -> int:
        return self.span.length

    def fingerprint(self) -> object:
        return self.span, self.strides, self._big_endian

    def fill(self, window: Window, out: Array, scratch: Scratch) -> None:
        source, start, length = self.span
        reader = scratch.reader(source)
        first, stop = windows.flat_range(window, self.shape)
        is_run = stop - first == out.size and stop * out.itemsize <= length
        if is_run and not self._strides and out.flags.c_contiguous:
            reader.read_into(start + first * out.itemsize, bytes_of(out))
        else:
            gather(
                functools.partial(self._read_part, reader), self.strides, window, out, scratch.block
            )
        normalise(out, self.element, big_endian=self._big_endian)

    def _read_part(self, reader: Reader, offset: int, buffer: memoryview) -> None:
        reader.read_into(self.span.part(offset, len(buffer)).offset, buffer)

    def read_cost(self, window: Window, scratch: Scratch) -> int:
        size = self.element.size
        return gathered(windows.extents(window), self.strides, size, scratch.block) * size

    def scalar_bytes(self) -> bytes:
        if self._big_endian or self.element.bits < 8:
            return super().scalar_bytes()
        return self.span.part(0, self.element.size).read()

    def faults(self, *, thorough: bool) -> Iterator[Finding]:
        try:
            self.span.check()
        except DamageError as error:
            yield Finding.of(error)


class PackedArray(RawArray):
    """Elements of 4 or 6 bits, packed from the least significant bit of each byte upwards."""

    def read_cost(self, window: Window, scratch: Scratch) -> int:
        return super().read_cost(window, scratch) * self.element.bits // 8

    def fill(self, window: Window, out: Array, scratch: Scratch) -> None:
        reader, width = scratch.reader(self.span.source), self.element.bits

        def unpack_into(offset: int, buffer: memoryview) -> None:
            first_bit, bit_count = offset * width, len(buffer) * width
            packed = np.empty((first_bit % 8 + bit_count + 7) // 8, np.uint8)
            reader.read_into(self.span.offset + first_bit // 8, packed.data)
            bits = np.unpackbits(packed, bitorder="little")[first_bit % 8 :][:bit_count]
            buffer[:] = bytes_of(np.packbits(bits.reshape(-1, width), axis=1, bitorder="little"))

        limit = scratch.block // 8  # Unpacking takes a byte for each bit.
        for slab in windows.slabs(window, limit):
            part = out[windows.selector(slab, window)]
            gather(unpack_into, self.strides, slab, part, limit)


def pack(blocks: Iterator[Array], width: int) -> Iterator[memoryview]:
    """The bytes of a `PackedArray` that holds `blocks`, one after another."""
    spare = np.empty(0, np.uint8)
    for block in blocks:
        column = bits_of(block).reshape(-1, 1)
        bits = np.unpackbits(column, axis=1, count=width, bitorder="little")
        bits = np.concatenate([spare, bits.reshape(-1)])
        whole_bytes = len(bits) // 8 * 8
        spare = bits[whole_bytes:]
        yield np.packbits(bits[:whole_bytes], bitorder="little").data
