"""One real element to and from its little-endian bytes. Only floats under 16 bits need numpy."""

from __future__ import annotations

import functools
import math
import struct
from typing import NamedTuple, TypeAlias

from ptreecli.arrays.deferred import np
from ptreecli.arrays.dtypes import ElementType

Number: TypeAlias = bool | int | float


class FloatFormat(NamedTuple):
    fraction_bits: int
    min_exponent: int
    largest: float

    def round(self, value: float) -> float:
        """The nearest value, ties to even, as if the exponent had no upper limit."""
        if not math.isfinite(value) or self.fraction_bits == 52:
            return value
        step = 2.0 ** (max(math.frexp(value)[1] - 1, self.min_exponent) - self.fraction_bits)
        return math.copysign(round(value / step) * step, value)


_STRUCT_CODES = {"f16": "<e", "f32": "<f", "f64": "<d"}
_WIDE_FORMATS = {
    "f16": FloatFormat(10, -14, 65504.0),
    "bf16": FloatFormat(7, -126, (2 - 2**-7) * 2.0**127),
    "f32": FloatFormat(23, -126, (2 - 2**-23) * 2.0**127),
    "f64": FloatFormat(52, -1022, (2 - 2**-52) * 2.0**1023),
}


@functools.cache
def float_format(element: ElementType) -> FloatFormat:
    if element.tag in _WIDE_FORMATS:
        return _WIDE_FORMATS[element.tag]
    import ml_dtypes

    info = ml_dtypes.finfo(element.numpy)  # type: ignore[no-untyped-call, unused-ignore]
    return FloatFormat(int(info.nmant), int(info.minexp), float(info.max))


def integer_range(element: ElementType) -> range:
    """Every value of a boolean or integer type."""
    if element.kind == "bool":
        return range(2)
    lowest = -(2 ** (element.bits - 1)) if element.kind == "int" else 0
    return range(lowest, lowest + 2**element.bits)


def encode(element: ElementType, value: Number) -> bytes:
    """Integers wrap. Floats round once; past the largest, those under 16 bits saturate."""
    if element.kind == "bool":
        return bytes([bool(value)])
    if element.kind != "float":
        return (int(value) % (1 << element.bits)).to_bytes(element.size, "little")
    form = float_format(element)
    rounded = form.round(float(value))
    if math.isfinite(value) and abs(rounded) > form.largest:
        rounded = math.copysign(math.inf if element.bits >= 16 else form.largest, value)
    if element.tag in _STRUCT_CODES:
        return struct.pack(_STRUCT_CODES[element.tag], rounded)
    if element.tag == "bf16":
        return struct.pack("<f", rounded)[2:]
    with np.errstate(all="ignore"):
        return np.array(rounded).astype(element.numpy).tobytes()


def decode(element: ElementType, data: bytes) -> Number:
    if element.kind == "bool":
        return any(data)
    if element.kind != "float":
        lowest = integer_range(element).start
        return int((int.from_bytes(data, "little") - lowest) % 2**element.bits + lowest)
    if element.tag in _STRUCT_CODES:
        return float(struct.unpack(_STRUCT_CODES[element.tag], data)[0])
    if element.tag == "bf16":
        return float(struct.unpack("<f", b"\0\0" + data)[0])
    return float(np.frombuffer(data, element.numpy)[0])
