"""PyTorch's own quantised tensors, as their integers with a scale and a zero point."""

from __future__ import annotations

import math
import struct
from typing import Any

from ptreecli.arrays.dtypes import BY_NAME
from ptreecli.formats.pickles.objects import Call, Name
from ptreecli.formats.torch.tensors import Tensors, view_of
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.raw import RawArray
from ptreecli.lazy.views import ReshapedArray
from ptreecli.storage.store import InMemory

QUANTIZED_DTYPES = {"qint8": "int8", "quint8": "uint8", "qint32": "int32"}


def quantized(call: Call, tensors: Tensors) -> tuple[ArrayLeaf, dict[str, ArrayLeaf]] | None:
    """The integers, and what gives their values as `(integers - zero_point) * scale`."""
    if call.name != "torch._utils._rebuild_qtensor":
        return None
    view = view_of(Call("torch._utils._rebuild_tensor", call.arguments[:4]), tensors.file)
    if view is None or view.dtype not in QUANTIZED_DTYPES:
        return None
    match call.arguments[4]:
        case (Name("torch.per_tensor_affine"), float(scale), int(zero_point)):
            terms = [_number(scale, "d", tensors), _number(zero_point, "q", tensors)]
        case (Name("torch.per_channel_affine"), Call() as scales, Call() as zero_points, int(axis)):
            shape = tuple([n if at == axis else 1 for at, n in enumerate(view.shape)])
            terms = [_along(each, shape, tensors) for each in (scales, zero_points)]
        case _:
            return None
    integers = tensors.leaf(view._replace(dtype=QUANTIZED_DTYPES[view.dtype]))
    assert isinstance(integers, ArrayLeaf)
    fixed = [term.annotated(fixed=True) for term in terms]
    named = dict(zip(("scale", "zero_point"), fixed, strict=True))
    return integers.annotated(encoding=view.dtype), named


def _number(value: float, code: str, tensors: Tensors) -> ArrayLeaf:
    span = InMemory(struct.pack(f"<{code}", value), tensors.file).span()
    return RawArray(tensors.file, span, BY_NAME["float64" if code == "d" else "int64"], ())


def _along(tensor: Any, shape: tuple[int, ...], tensors: Tensors) -> ArrayLeaf:
    view = view_of(tensor, tensors.file)
    leaf = view and tensors.leaf(view)
    if not isinstance(leaf, ArrayLeaf) or leaf.shape != (math.prod(shape),):
        raise ValueError("a quantised tensor's scales do not fit its shape")
    return ReshapedArray(leaf, shape)
