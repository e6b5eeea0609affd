"""The header of one GGUF file: typed metadata, then each tensor's name, shape, type and offset."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from ptreecli.arrays.windows import Shape
from ptreecli.errors import FormatError, UsageError, damaged, truncated
from ptreecli.formats.common.documents import parsing, refuse_stand_in
from ptreecli.limits import MAX_HEADER_BYTES, MAX_LEAVES, MAX_RANK, check_limit, checked_shape
from ptreecli.storage.spans import SpanFile
from ptreecli.storage.store import Location
from ptreecli.units import KiB

_VERSIONS = (2, 3)
_MOST_VALUES = 4_000_000  # The largest vocabularies take about a million.
_CODES = "BbHhIif?s[Qqd"  # By type number: struct's letters, and those for text and an array.
_DEEPEST_ARRAY = 8

Type: TypeAlias = "str | list[Type]"
"""That of a value, as JSON: a letter such as `I`, `[I` for an array, a list for nested ones."""


class TensorInfo(NamedTuple):
    """`shape` is in numpy's order, the reverse of ggml's. `offset` counts from the data's start."""

    shape: Shape
    type: int
    offset: int


class Header(NamedTuple):
    metadata: dict[str, Any]
    types: dict[str, Type]
    tensors: dict[str, TensorInfo]
    length: int
    alignment: int
    big_endian: bool

    def aligned(self, offset: int) -> int:
        return offset + -offset % self.alignment


def read(file: Location) -> Header:
    span = file.require()
    refuse_stand_in(span.part(0, min(span.length, 32)).read(), file)
    with io.BufferedReader(SpanFile(span), 256 * KiB) as stream, parsing(file, "header"):
        return _Parser(stream, file, span.length).header()


class _Parser:
    def __init__(self, stream: io.BufferedReader[Any], file: Location, size: int) -> None:
        self._stream, self._file, self._size = stream, file, size
        self._order, self._position, self._values = "<", 0, 0

    def header(self) -> Header:
        if self._take(4) != b"GGUF":
            raise ValueError("it has the wrong magic number")
        version = self._take(4)
        self._order = ">" if version[:2] == b"\0\0" else "<"  # Nothing else tells the byte order.
        if (number := struct.unpack(self._order + "I", version)[0]) not in _VERSIONS:
            raise FormatError(f"this is version {number} of GGUF, and ptree reads 2 and 3")
        tensor_count, key_count = self._numbers("Q", 2)
        self._expect(tensor_count + key_count, 13)
        check_limit("the number of entries", tensor_count + key_count, MAX_LEAVES, self._file)
        typed = self._named([(self._text(), self._value()) for _ in range(key_count)])
        metadata = {key: value for key, (_, value) in typed.items()}
        types = {key: kind for key, (kind, _) in typed.items()}
        tensors = self._named([(self._text(), self._entry()) for _ in range(tensor_count)])
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError("its alignment is not a power of two")
        return Header(metadata, types, tensors, self._position, alignment, self._order == ">")

    def _named(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        named = {}
        for name, value in pairs:
            if name in named:
                message = f"the header has the name {name!r:.80} twice"
                raise damaged("duplicate-name", message, self._file)
            named[name] = value
        return named

    def _entry(self) -> TensorInfo:
        (rank,) = self._numbers("I")
        if rank > MAX_RANK:
            raise ValueError(f"a tensor has {rank:,} axes")
        shape = checked_shape(self._numbers("Q", rank)[::-1], self._file)
        return TensorInfo(shape, *self._numbers("I"), *self._numbers("Q"))

    def _value(self) -> tuple[Type, Any]:
        code = self._code()
        return self._array(1) if code == "[" else (code, self._plain(code, 1)[0])

    def _array(self, depth: int) -> tuple[Type, list[Any]]:
        code, (count,) = self._code(), self._numbers("Q")
        self._expect(count, 1)
        self._values += count
        check_limit("the number of metadata values", self._values, _MOST_VALUES, self._file)
        if code != "[":
            return "[" + code, self._plain(code, count)
        if depth == _DEEPEST_ARRAY:
            raise ValueError("its arrays are nested too deeply")
        inner = [self._array(depth + 1) for _ in range(count)]
        return [kind for kind, _ in inner], [values for _, values in inner]

    def _code(self) -> str:
        if (number := self._numbers("I")[0]) >= len(_CODES):
            raise ValueError(f"a value has the type {number}")
        return str(_CODES[number])

    def _plain(self, code: str, count: int) -> list[Any]:
        return (
            [self._text() for _ in range(count)] if code == "s" else [*self._numbers(code, count)]
        )

    def _numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        data = self._take(count * struct.calcsize(self._order + code))
        return struct.unpack(f"{self._order}{count}{code}", data)

    def _text(self) -> str:
        length = int.from_bytes(self._take(8), "little" if self._order == "<" else "big")
        return self._take(length).decode(errors="surrogateescape")  # A token may be half a letter.

    def _expect(self, count: int, least_size: int) -> None:
        if (end := self._position + count * least_size) > self._size:
            raise truncated(self._file, self._size, end)

    def _take(self, length: int) -> bytes:
        self._position += length
        if self._position > self._size or self._position > MAX_HEADER_BYTES:
            self._expect(0, 0)
            check_limit("the size of the header", self._position, MAX_HEADER_BYTES, self._file)
        return self._stream.read(length)


def type_of(value: Any) -> str:
    """The type that llama.cpp expects of a key with this value."""
    if isinstance(value, list):
        return "[" + type_of(value[0] if value else "").replace("I", "i")
    return {str: "s", bool: "?", int: "I", float: "f"}[type(value)]


def encode(
    metadata: Mapping[str, Any], types: Mapping[str, Type], tensors: Mapping[str, TensorInfo]
) -> bytes:
    """Version 3, little-endian, without the padding that follows it."""
    pieces = [struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        try:
            kind = types[key] if key in types else type_of(value)
            pieces += [_packed("s", [key]), *_typed(kind, value)]
        except (struct.error, OverflowError, ValueError, TypeError, KeyError, AttributeError):
            raise UsageError(f"GGUF cannot hold {value!r:.60} as the value of {key!r}") from None
    for name, (shape, number, offset) in tensors.items():
        fields = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], number, offset)
        pieces += [_packed("s", [name]), fields]
    return b"".join(pieces)


def _typed(kind: Type, value: Any) -> Iterator[bytes]:
    yield struct.pack("<I", _CODES.index("[" if isinstance(kind, list) else kind[0]))
    if isinstance(kind, list):
        yield struct.pack("<IQ", _CODES.index("["), len(value))
        for pair in zip(kind, value, strict=True):
            _, *inner = _typed(*pair)  # Its type is already said.
            yield from inner
    elif kind[0] == "[":
        yield struct.pack("<IQ", _CODES.index(kind[1:]), len(value)) + _packed(kind[1:], value)
    else:
        yield _packed(kind, [value])


def _packed(code: str, values: list[Any]) -> bytes:
    if code != "s":
        return struct.pack(f"<{len(values)}{code}", *values)
    data = bytearray()
    for text in values:
        encoded = text.encode(errors="surrogateescape")
        data += len(encoded).to_bytes(8, "little") + encoded
    return bytes(data)
