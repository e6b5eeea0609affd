"""How an array is cut and encoded, to and from zarr 2 and zarr 3 metadata."""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ptreecli.arrays import windows
from ptreecli.arrays.dtypes import BY_NAME, BY_TYPE_CODE, ElementType
from ptreecli.arrays.windows import Shape
from ptreecli.errors import FormatError
from ptreecli.formats.common.documents import compact_json, parsing, read_object
from ptreecli.formats.zarr import compression
from ptreecli.lazy.codecs import CHECKED_ZSTD, CHECKSUM_BYTES, KNOWN_CODECS, Codec, Encoding
from ptreecli.limits import MAX_CHUNKS, MAX_HEADER_BYTES, check_limit, checked_shape
from ptreecli.storage.store import Location

V2_METADATA, V3_METADATA = ".zarray", "zarr.json"
INDEX_ENTRY_BYTES = 16

_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_NUMBER = re.compile(r"[0-9]{1,18}")
_V3_FIELDS = {
    *("zarr_format", "node_type", "shape", "data_type", "chunk_grid", "chunk_key_encoding"),
    *("fill_value", "codecs", "attributes", "storage_transformers", "dimension_names"),
}


class UnsupportedArrayError(FormatError):
    """Valid zarr, but not numbers, or encoded in a way that ptree does not read."""


class Layout(NamedTuple):
    element: ElementType
    shape: Shape
    chunk: Shape
    encoding: Encoding
    shard: Shape | None = None  # With the sharding codec, the part of the array in one file.
    fill: Any = None
    key_prefix: tuple[str, ...] = ("c",)
    separator: str = "/"
    big_endian: bool = False
    order: tuple[int, ...] | None = None  # The axes from slowest to fastest, if not C order.
    index_first: bool = False
    index_checksum: bool = True
    inner: Layout | None = None  # If each chunk decodes to a shard, that as an array of its own.

    @property
    def file(self) -> Shape:
        return self.chunk if self.shard is None else self.shard

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk) * self.element.size

    @property
    def grid(self) -> Shape:
        return windows.grid_shape(self.shape, self.chunk)

    @property
    def chunks_per_file(self) -> Shape:
        return windows.grid_shape(self.file, self.chunk)

    @property
    def index_bytes(self) -> int:
        if self.shard is None:
            return 0
        entries = math.prod(self.chunks_per_file)
        return entries * INDEX_ENTRY_BYTES + CHECKSUM_BYTES * self.index_checksum

    def key(self, file_index: tuple[int, ...]) -> str:
        return self.separator.join([*self.key_prefix, *map(str, file_index)]) or "0"

    def file_indices(self) -> Iterator[tuple[int, ...]]:
        """Of all files, in C order. `itertools.product` would allocate by the shape's claims."""
        grid = windows.grid_shape(self.shape, self.file)
        steps = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
        for place in range(math.prod(grid)):
            yield tuple([place // step % extent for step, extent in zip(steps, grid, strict=True)])

    def file_index(self, key: str) -> tuple[int, ...] | None:
        """The inverse of `key`. None for a key that is no file of this array."""
        numbers = key.split(self.separator)[len(self.key_prefix) :] if self.shape else []
        if len(numbers) != len(self.shape) or not all(map(_NUMBER.fullmatch, numbers)):
            return None
        index = tuple(map(int, numbers))
        inside = all(i * n < end for i, n, end in zip(index, self.file, self.shape, strict=True))
        return index if inside and self.key(index) == key else None

    def chunks_of(self, file_index: tuple[int, ...]) -> windows.Window:
        """The part of the chunk grid that one file holds."""
        return windows.cell_window(file_index, self.chunks_per_file, self.grid)

    def to_json(self) -> dict[str, Any]:
        """zarr 3 metadata, for the layouts that ptree writes."""
        from ptreecli.arrays.literals import zero_fill

        packers = [compression.to_json(each, self.element.size) for each in self.encoding.codecs]
        codecs: list[dict[str, Any]] = [_LITTLE_ENDIAN, *packers, {"name": "crc32c"}]
        if self.shard is not None:
            sharding = {
                "chunk_shape": list(self.chunk),
                "codecs": codecs,
                "index_codecs": [_LITTLE_ENDIAN, {"name": "crc32c"}],
                "index_location": "end",
            }
            codecs = [{"name": "sharding_indexed", "configuration": sharding}]
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.shape),
            "data_type": self.element.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(self.file)}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": zero_fill(self.element) if self.fill is None else self.fill,
            "codecs": codecs,
        }


def read_layout(file: Location) -> Layout:
    span = file.require()
    check_limit("the size of the metadata", span.length, MAX_HEADER_BYTES, file)
    if span.length > 4096:
        return parse_layout(read_object(file), file)
    with parsing(file):
        return _parse_text(span.read())


@functools.lru_cache(maxsize=256)
def _parse_text(text: bytes) -> Layout:
    """A model's many arrays have few distinct descriptions."""
    return _parse(json.loads(text))


def parse_layout(document: Any, file: object) -> Layout:
    with parsing(file):
        return _parse(document)


def _parse(document: Any) -> Layout:
    return _checked({2: _parse_v2, 3: _parse_v3}[document["zarr_format"]](document))


def _checked(layout: Layout) -> Layout:
    if layout.separator not in (".", "/"):
        raise ValueError(f"the separator {layout.separator!r}")
    if not len(layout.shape) == len(layout.chunk) == len(layout.file):
        raise ValueError("the chunks have another rank than the array")
    if not isinstance(layout.fill, int | float | str | list | None):
        raise ValueError(f"the fill value {layout.fill!r}")
    if 0 in layout.shape:  # Some writers then give chunks no extent either.
        return layout._replace(chunk=tuple([max(n, 1) for n in layout.chunk]), shard=None)
    if 0 in layout.file or any(f % c for f, c in zip(layout.file, layout.chunk, strict=True)):
        raise ValueError("the chunks do not tile the array")
    count = max(math.prod(layout.grid), math.prod(layout.chunks_per_file))
    check_limit("an array's chunk count", count, MAX_CHUNKS, None)
    return layout


def _parse_v2(document: dict[str, Any]) -> Layout:
    code, shape = document["dtype"], checked_shape(document["shape"], None)
    element = isinstance(code, str) and (BY_NAME.get(code) or BY_TYPE_CODE.get(code[1:]))
    if not element:
        raise UnsupportedArrayError(f"a zarr array of dtype {code!s:.60}")
    steps = [*(document.get("filters") or ()), *filter(None, [document["compressor"]])]
    return Layout(
        element,
        shape,
        checked_shape(document["chunks"], None),
        _encoding([(step["id"], step) for step in steps], checksum=False),
        fill=document.get("fill_value"),
        key_prefix=(),
        separator=document.get("dimension_separator") or ".",
        big_endian=code[0] == ">",
        order={"C": None, "F": tuple(reversed(range(len(shape))))}[document["order"]],
    )


def _parse_v3(document: dict[str, Any]) -> Layout:
    name, _ = _extension(document["data_type"])
    if name not in BY_NAME:
        raise UnsupportedArrayError(f"a zarr array of dtype {name:.60}")
    for field in document.keys() - _V3_FIELDS:
        if isinstance(document[field], dict) and document[field].get("must_understand", True):
            raise UnsupportedArrayError(f"a zarr array with the extension {field:.60}")
    grid_name, grid = _extension(document["chunk_grid"])
    if grid_name != "regular" or document.get("storage_transformers"):
        raise UnsupportedArrayError("a zarr array with an irregular grid or a storage transformer")
    scheme, keys = _extension(document["chunk_key_encoding"])
    prefix, separator = {"default": (("c",), "/"), "v2": ((), ".")}[scheme]
    layout = Layout(
        BY_NAME[name],
        checked_shape(document["shape"], None),
        checked_shape(grid["chunk_shape"], None),
        Encoding(),
        fill=document["fill_value"],
        key_prefix=prefix,
        separator=keys.get("separator", separator),
    )
    return _with_pipeline(layout, [_extension(codec) for codec in document["codecs"]])


def _with_pipeline(layout: Layout, codecs: list[tuple[str, Any]]) -> Layout:
    """Only a shard that is a file as it is can be read in parts."""
    if [name for name, _ in codecs] == ["sharding_indexed"]:
        sharding = codecs[0][1]
        index = [_extension(codec) for codec in sharding["index_codecs"]]
        if [name for name, _ in index] not in (["bytes"], ["bytes", "crc32c"]) or _is_big(index):
            raise UnsupportedArrayError("a zarr array with an unusual shard index")
        layout = layout._replace(
            shard=layout.chunk,
            chunk=checked_shape(sharding["chunk_shape"], None),
            index_first={"start": True, "end": False}[sharding.get("index_location", "end")],
            index_checksum=len(index) == 2,
        )
        codecs = [_extension(codec) for codec in sharding["codecs"]]
    return _with_codecs(layout, codecs)


def _with_codecs(layout: Layout, codecs: list[tuple[str, Any]]) -> Layout:
    axes = order = tuple(range(len(layout.shape)))
    while codecs[0][0] == "transpose":
        permutation = codecs.pop(0)[1]["order"]
        if sorted(permutation) != list(axes):
            raise ValueError(f"the axis order {permutation}")
        order = tuple([order[axis] for axis in permutation])
    if codecs[0][0] == "sharding_indexed":
        shape = tuple([layout.chunk[axis] for axis in order])
        whole = Layout(layout.element, shape, shape, Encoding(), fill=layout.fill)
        layout = layout._replace(inner=_checked(_with_pipeline(whole, codecs[:1])))
        codecs[0] = "bytes", {}
    checksum = codecs[-1][0] == "crc32c"
    steps = [
        # zarr 3 puts this checksum last, and numcodecs must be told so.
        (name, {"location": "end"}) if name == "crc32c" else (name, settings)
        for name, settings in codecs[: len(codecs) - checksum]
        if name != "bytes"
    ]
    encoding = _encoding(steps, checksum=checksum)
    if [name for name, _ in codecs].count("bytes") != 1:
        raise ValueError("it has no bytes codec")
    # Filters are undone on bytes here, which is right only if nothing has rearranged those.
    if codecs[0][0] != "bytes" and (order != axes or _is_big(codecs)):
        raise UnsupportedArrayError("a zarr array with a filter on transposed or big-endian data")
    return layout._replace(
        encoding=encoding,
        big_endian=_is_big(codecs),
        order=None if order == axes else order,
    )


def _is_big(codecs: list[tuple[str, Any]]) -> bool:
    orders = [settings.get("endian", "little") for name, settings in codecs if name == "bytes"]
    return any({"little": False, "big": True}[order] for order in orders)


def _encoding(steps: list[tuple[str, Any]], *, checksum: bool) -> Encoding:
    codecs = []
    for name, settings in steps:
        name = name.removeprefix("numcodecs.")
        if name not in KNOWN_CODECS:
            raise UnsupportedArrayError(f"a zarr array with the codec {name:.60}")
        # A filter allocates by the dtypes that its settings name.
        for dtype in filter(None, [settings.get(key) for key in settings if key.endswith("type")]):
            if dtype not in BY_NAME and dtype.lstrip("<>|=") not in BY_TYPE_CODE:
                raise UnsupportedArrayError(f"a zarr array with a filter to dtype {dtype:.60}")
        codecs.append(_codec(name, settings))
    return Encoding(tuple(codecs), checksum)


def _codec(name: str, settings: Any) -> Codec:
    if name == "zstd" and settings.get("checksum"):
        return CHECKED_ZSTD
    if (
        name == "blosc"
        and settings.get("cname") == "zstd"
        and settings.get("shuffle") in (1, "shuffle")
    ):
        return compression.SHUFFLED_ZSTD
    # These say all that decoding needs in their own headers.
    return Codec(name) if name in ("zstd", "gzip", "blosc") else Codec(name, compact_json(settings))


def _extension(value: Any) -> tuple[str, Any]:
    if isinstance(value, str):
        return value, {}
    return str(value["name"]), value.get("configuration") or {}
