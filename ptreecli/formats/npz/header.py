"""The header of an npy file, which is a Python literal.

The format has no names for the ml_dtypes types. ptree stores them as raw bytes, and names the dtype
in a comment after the literal, where numpy skips it.
"""

from __future__ import annotations

import math
import re

from ptreecli.arrays.dtypes import BY_NAME, BY_TYPE_CODE, ElementType
from ptreecli.arrays.windows import Shape, c_strides
from ptreecli.errors import trailing
from ptreecli.findings import Finding
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common.documents import malformed, parsing
from ptreecli.formats.pickles.machine import PickleFile, unpickle
from ptreecli.formats.pickles.objects import ArrayFinder
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.strided import fortran_strides, strided_array
from ptreecli.limits import check_limit, checked_shape
from ptreecli.storage.store import Location, Span
from ptreecli.tree.nodes import Opaque
from ptreecli.tree.paths import Path

SUFFIX = ".npy"
_MAGIC = b"\x93NUMPY"
_LENGTH_BYTES = {b"\1\0": 2, b"\2\0": 4, b"\3\0": 4}  # By version.
_LONGEST_HEADER = 10_000  # numpy's own limit.
_LARGEST_CONFIG = 256 << 10  # A larger pickle is taken to hold arrays.
_READ_AHEAD = 128  # The usual header, and none of the data.
_VALUES = {
    "descr": r"""('[^']*'|"[^"]*"|\[.*\])""",
    "fortran_order": r"(True|False)",
    "shape": r"\(([^()]*)\)",
}
_PATTERNS = [
    re.compile(rf"""['"]{key}['"]\s*:\s*{value}\s*[,}}]""") for key, value in _VALUES.items()
]
_OTHER_CODE = re.compile(r"\[.*\]|[<>|=]?([SUV]\d+|[mM]8(\[\w+\])?|f1[26]|c24|c32)")

# What numpy writes for two of the ml_dtypes types. The other types all come out as `<V1`.
_TELLTALE_CODES = {"<V2": BY_NAME["bfloat16"], "<f1": BY_NAME["float8_e5m2"]}


def encode(leaf: ArrayLeaf) -> bytes:
    element = leaf.element
    code = leaf.dtype.str if element.in_numpy else f"|V{element.size}"
    text = repr(dict(zip(_VALUES, (code, False, leaf.shape), strict=True)))
    text += "" if element.in_numpy else f" # {element}"
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return _MAGIC + b"\1\0" + len(text).to_bytes(2, "little") + text.encode()


def read(checkpoint: Checkpoint, span: Span, path: Path | None = None) -> ArrayLeaf | Opaque:
    """The array that fills `span`."""
    leaf, length = read_first(checkpoint, span, path)
    if length < span.length:
        raise trailing(checkpoint.location, span.length - length)
    return leaf


def starts_array(span: Span) -> bool:
    return span.part(0, min(span.length, len(_MAGIC))).read() == _MAGIC


def read_first(
    checkpoint: Checkpoint, span: Span, path: Path | None = None
) -> tuple[ArrayLeaf | Opaque, int]:
    """The array at the start of `span`, and its bytes. One that is unread takes all the rest."""
    file = checkpoint.location
    with parsing(file, "npy header"):
        text, start = _text(span, file)
        code, fortran, extents = _fields(text)
    shape, element = checked_shape(extents, file), _element(code, text.partition("#")[2].strip())
    if "|O" in code:
        return _pickled(span.part(start, span.length - start), shape, file), span.length
    if element is None and code == "|V2":
        element, message = BY_NAME["bfloat16"], "raw elements of two bytes are read as bfloat16"
        checkpoint.findings.append(Finding("warning", "guessed-dtype", message, str(file), path))
    if element is None:
        if not _OTHER_CODE.fullmatch(code):
            raise malformed(file, f"the npy header has the dtype {code!r:.40}, which numpy has not")
        return Opaque(f"an array of shape {shape} and the numpy dtype {code!r:.60}"), span.length
    data = span.part(start, math.prod(shape) * element.size)
    strides = fortran_strides(shape) if fortran else c_strides(shape)
    leaf = strided_array(file, data, element, shape, strides, big_endian=code[0] == ">")
    return leaf, start + data.length


def _pickled(data: Span, shape: Shape, file: Location) -> Opaque:
    """`savez` pickles whatever is no array, such as a config, or a dict of arrays."""
    if shape or data.length > _LARGEST_CONFIG:
        return Opaque(f"pickled Python objects of shape {shape}")
    with PickleFile(data) as stream, parsing(file, "pickle"):
        holds_arrays = ArrayFinder().found_in(unpickle(stream).value)
    return Opaque("a pickled Python object", holds_arrays)


def _text(span: Span, file: Location) -> tuple[str, int]:
    """The header, and where the data starts."""
    head = span.part(0, max(min(span.length, _READ_AHEAD), 10)).read()
    if not head.startswith(_MAGIC) or head[6:8] not in _LENGTH_BYTES:
        raise ValueError("it has the wrong magic number or version")
    start = 8 + _LENGTH_BYTES[head[6:8]]
    whole = span.part(0, start + int.from_bytes(head[8:start], "little"))
    check_limit("the size of the header", whole.length - start, _LONGEST_HEADER, file)
    head = head if whole.length <= len(head) else whole.read()
    return head[start : whole.length].decode("latin-1"), whole.length


def _fields(text: str) -> tuple[str, bool, list[int]]:
    """The dtype's code, or the text of a structured dtype; the order; and the shape."""
    code, order, shape = (found and found[1] for found in (p.search(text) for p in _PATTERNS))
    if code is None or order is None or shape is None:
        raise ValueError("it does not give a dtype, an order and a shape")
    extents = [int(n.strip().removesuffix("L")) for n in shape.split(",") if n.strip()]
    return code.strip("'\""), order == "True", extents


def _element(code: str, comment: str) -> ElementType | None:
    named = BY_NAME.get(comment)
    if named and code == f"|V{named.size}":
        return named
    return _TELLTALE_CODES.get(code) or BY_TYPE_CODE.get(code.lstrip("<>|="))
