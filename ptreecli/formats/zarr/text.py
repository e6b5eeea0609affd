"""Arrays of strings, such as a dataset's station names. zarr-python decodes and encodes them; in
between, each string is a row of code points, so that edits and comparisons need no other leaf."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Mapping
from typing import Any

from ptreecli.arrays.deferred import Array, np
from ptreecli.formats.common.documents import parsing
from ptreecli.formats.zarr.attributes import labels_in
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.memory import as_leaf
from ptreecli.limits import check_limit
from ptreecli.storage.store import Location
from ptreecli.units import MiB

_TYPES = {"string": "T", "fixed_length_utf32": "U", "null_terminated_bytes": "S", "|O": "T"}
# Others may run code, as numcodecs' `pickle` does.
_CODECS = {"vlen-utf8", "bytes", "crc32c", "zstd", "blosc", "gzip", "zlib", "lz4"}
_MOST_STRINGS, _MOST_BYTES = 1_000_000, 64 * MiB


def text_kind(document: Mapping[str, Any]) -> str | None:
    """numpy's letter for its strings, if it is an array of strings that is safe to decode."""
    dtype = document.get("data_type") or document.get("dtype")
    name = str(dtype.get("name") if isinstance(dtype, dict) else dtype)
    codecs = [
        *(document.get("codecs") or document.get("filters") or ()),
        document.get("compressor"),
    ]
    if any(
        not isinstance(x, dict) or str(x.get("name", x.get("id"))) not in _CODECS
        for x in codecs
        if x
    ):
        return None
    return _TYPES.get(name) or {"<U": "U", "|S": "S"}.get(name[:2])


def read_text(folder: Location, document: Mapping[str, Any], attributes: Any) -> ArrayLeaf:
    import zarr

    files, kind = folder.files(), text_kind(document)
    check_limit("the size of the strings", sum(x.size for x in files.values()), _MOST_BYTES, folder)
    buffer = zarr.core.buffer.default_buffer_prototype().buffer
    held = {key: buffer.from_bytes((folder / key).require().read()) for key in files}
    with parsing(folder, "array of strings"), warnings.catch_warnings(action="ignore"):
        array = zarr.open_array(zarr.storage.MemoryStore(held, read_only=True), mode="r")
        count = max(array.size, math.prod(array.chunks))
        check_limit("the number of strings", count, _MOST_STRINGS, folder)
        check_limit("the size of the strings", count * array.dtype.itemsize, _MOST_BYTES, folder)
        try:
            strings = np.ravel(array[...]).tolist()
        except RuntimeError as error:  # As the compressors report damage.
            raise ValueError(error) from None
    strings = [x.decode("latin-1") if isinstance(x, bytes) else str(x) for x in strings]
    width = max([1, *map(len, strings)])
    check_limit("the size of the strings", 4 * width * len(strings), _MOST_BYTES, folder)
    codes = np.array(strings, f"U{width}").view(np.uint32).reshape(*array.shape, width)
    facts = labels_in(document, attributes, array.ndim)
    names = (*(facts.dimension_names or [None] * array.ndim), None)
    return as_leaf(codes).annotated(facts, text=kind, dimension_names=names)


def strings_of(codes: Array, kind: str) -> Array:
    strings: Array = np.ascontiguousarray(codes).view(f"U{codes.shape[-1]}")[..., 0]
    return np.char.encode(strings, "latin-1") if kind == "S" else strings


def encode_text(leaf: ArrayLeaf) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Its zarr 3 document, and its chunks by their keys."""
    import zarr

    strings, held = strings_of(leaf.read(), leaf.facts.text or "U"), dict[str, Any]()
    with warnings.catch_warnings(action="ignore"):  # That zarr 3 has no settled fixed-width type.
        zarr.create_array(
            zarr.storage.MemoryStore(held),
            shape=strings.shape,
            dtype=str if leaf.facts.text == "T" else strings.dtype,
            compressors=[{"name": "crc32c"}],
            attributes=json.loads(leaf.facts.attributes or "{}"),
            dimension_names=(leaf.facts.dimension_names or ())[:-1] or None,
            config={"write_empty_chunks": True},
        )[...] = strings
    files = {key: buffer.to_bytes() for key, buffer in held.items()}
    return json.loads(files.pop("zarr.json")), files
