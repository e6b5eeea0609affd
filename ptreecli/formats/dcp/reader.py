"""Reads a folder that `torch.distributed.checkpoint` wrote."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from ptreecli.arrays.windows import Shape, Window
from ptreecli.errors import FormatError, damaged, trailing
from ptreecli.formats.checkpoint import DAMAGED, Checkpoint
from ptreecli.formats.common.documents import parsing, refuse_stand_in
from ptreecli.formats.common.pieced import box_at, check_cover
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.common.unfinished import unfinished
from ptreecli.formats.dcp.chunks import ChunkedTensor
from ptreecli.formats.dcp.records import RecordMachine
from ptreecli.formats.pickles.machine import MAX_PICKLE_BYTES
from ptreecli.formats.pickles.objects import Call
from ptreecli.formats.torch.containers import Meter
from ptreecli.formats.torch.files import load_zipped
from ptreecli.formats.torch.nesting import Nesting
from ptreecli.formats.torch.tensors import (
    FLOAT4_PAIRS,
    Float4Pairs,
    dtype_name,
    integers,
    stored_element,
)
from ptreecli.formats.torch.values import Translator, grouped
from ptreecli.limits import MAX_LEAVES, check_limit, checked_shape
from ptreecli.storage.parallel import ask_each
from ptreecli.storage.store import Location, Span
from ptreecli.storage.zip import Archive, looks_zipped
from ptreecli.tree.nodes import Opaque
from ptreecli.tree.paths import MAX_DEPTH, ROOT, Key, Path

_METADATA = ".metadata"
_MOST_FIELDS = 32

Keys = tuple[Key, ...]


def read(probe: Probe) -> Checkpoint:
    if not probe.holds(_METADATA):
        if probe.files_named(_METADATA):
            message = "distributed checkpoints with metadata for each rank are not supported"
            raise FormatError(message, file=probe.location, hint="Save with use_collectives=True.")
        raise unfinished(probe.location)
    checkpoint = Checkpoint("dcp", probe.location)
    with parsing(probe.location / _METADATA):
        _Folder(checkpoint).read()
    return checkpoint


class _Folder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._folder = checkpoint, checkpoint.location
        self._file = self._folder / _METADATA
        span = self._file.require()
        check_limit("the size of the metadata", span.length, MAX_PICKLE_BYTES, self._file)
        fields = _fields(_unpickled(span.read(), self._file))
        self._entries = _by_name(fields["state_dict_metadata"])
        check_limit("the number of entries", len(self._entries), MAX_LEAVES, self._file)
        nesting = fields["planner_data"]
        self._paths = _by_name(nesting) if isinstance(nesting, Call) else {}
        self._meter, self._chunks_left = Meter(), span.length  # An honest chunk takes many bytes.
        self._ends: dict[str, int] = {}
        self._files: dict[str, Location] = {}
        self._stored: dict[str, dict[Shape | None, Span]] = {}
        self._shape_of = functools.cache(integers)  # The same few sizes occur again and again.
        self._boxes_of = functools.cache(self._checked_boxes)
        for index, info in fields["storage_data"].pairs():
            self._add_stored(_fields(index), _fields(info))

    def _add_stored(self, index: dict[str, Any], info: dict[str, Any]) -> None:
        if info.get("transform_descriptors"):
            message = "distributed checkpoints with stream transforms are not supported"
            raise FormatError(message, hint="Save it without extensions such as ZStandard.")
        name, key = _text(index["fqn"]), _text(info["relative_path"])
        corner = None if index.get("offset") is None else self._shape(index["offset"])
        offset, length = info["offset"], info["length"]
        if not (type(offset) is type(length) is int and 0 <= offset <= offset + length < 1 << 63):
            raise ValueError("an offset is not a size")
        if key not in self._files:
            self._files[key], self._ends[key] = self._folder / key, 0
        self._stored.setdefault(name, {})[corner] = Span(self._files[key], offset, length)
        self._ends[key] = max(self._ends[key], offset + length)

    def _shape(self, size: Any) -> Shape:
        return self._shape_of(size) if type(size) is Call else integers(size)

    def read(self) -> None:
        checkpoint, names = self._checkpoint, list(self._entries)
        checkpoint.owns = {_METADATA, *self._ends}.__contains__
        checkpoint.stored_bytes = sum(self._ends.values())
        for key, end in self._ends.items():
            with checkpoint.noting_faults():
                Span(self._folder / key, 0, end).check()
        if checkpoint.faults:
            return
        nodes = ask_each(self._folder, self._node, names)
        nesting = Nesting()
        checkpoint.tree = _nested(zip(map(self._path, names), nodes, strict=True), ROOT, nesting)
        checkpoint.contents = nesting.added_to(checkpoint.contents)
        for key, end in self._ends.items():
            if extra := (self._folder / key).require().length - end:
                checkpoint.faults.append(trailing(self._folder / key, extra))

    def _path(self, name: str) -> Keys:
        keys = self._paths.get(name, (name,))
        check_limit("the depth of the tree", len(keys), MAX_DEPTH // 2, self._file)
        if not all(type(key) in (str, int) for key in keys) or ".".join(map(str, keys)) != name:
            raise ValueError(f"the path of {name!r} does not spell its name")
        return tuple(keys)

    def _node(self, name: str) -> Any:
        entry = self._entries[name]
        with self._checkpoint.noting_faults(Path.dotted(name)):
            if entry.name.endswith(".BytesStorageMetadata"):
                return self._value(self._find(name, [None])[0])
            return self._tensor(name, _fields(entry))
        return DAMAGED

    def _find(self, name: str, corners: Sequence[Shape | None]) -> list[Span]:
        stored = self._stored.get(name, {})
        if not all(map(stored.__contains__, corners)):
            raise damaged("missing-chunk", "no file is listed for some of its data", self._file)
        return [stored[corner] for corner in corners]

    def _value(self, span: Span) -> Any:
        assert isinstance(span.source, Location)
        if not looks_zipped(span):
            return Opaque(f"{span.length:,} bytes from a custom planner")
        saved = load_zipped(span.source, Archive(span))
        tree = Translator(self._checkpoint, saved.tensors, self._meter).tree(saved.value)
        for member in saved.unread.values():
            member.verify()
        return tree

    def _tensor(self, name: str, fields: dict[str, Any]) -> Any:
        properties = fields["properties"]
        is_listed = isinstance(properties.state, tuple)
        dtype = dtype_name(properties.state[0] if is_listed else _fields(properties)["dtype"])
        element, shape = stored_element(dtype), checked_shape(integers(fields["size"]), self._file)
        if element is None:
            return Opaque(f"a tensor of {dtype}")
        self._chunks_left -= len(fields["chunks"])
        if self._chunks_left < 0:
            raise ValueError("its tensors share their lists of chunks")
        chunks = [
            (self._shape(chunk["offsets"]), self._shape(chunk["sizes"]))
            for chunk in map(_fields, fields["chunks"])
        ]
        boxes, corners = self._boxes_of(shape, tuple(chunks))
        leaf = ChunkedTensor(self._folder, element, shape, boxes, self._find(name, corners), dtype)
        return Float4Pairs(leaf) if dtype == FLOAT4_PAIRS else leaf

    def _checked_boxes(
        self, shape: Shape, chunks: tuple[tuple[Shape, Shape], ...]
    ) -> tuple[list[Window], list[Shape]]:
        """The boxes that hold something, and their corners. Most tensors are cut as others are."""
        corners = {box_at(corner, sizes): corner for corner, sizes in chunks if 0 not in sizes}
        check_cover(list(corners), shape, self._folder)
        return list(corners), list(corners.values())


def _unpickled(data: bytes, file: Location) -> Any:
    refuse_stand_in(data, file)
    machine = RecordMachine(data)
    value = machine.load().value
    if extra := len(data) - machine.file.tell():
        raise trailing(file, extra)
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("a name is not text")
    return value


def _by_name(dictionary: Call) -> dict[str, Any]:
    items = iter(dictionary.items)
    members = {key: value for key, value in zip(items, items, strict=False) if type(key) is str}
    if 2 * len(members) != len(dictionary.items):
        raise ValueError("a name is repeated, or is not text")
    return members


def _fields(instance: Call) -> dict[str, Any]:
    if len(instance.state.items) > 2 * _MOST_FIELDS:
        raise ValueError("a record has too many fields")
    return _by_name(instance.state)


def _nested(entries: Iterable[tuple[Keys, Any]], path: Path, nesting: Nesting) -> Any:
    """In these paths a string is a key, and an integer is a place in a list."""
    groups: dict[Key, list[tuple[Keys, Any]]] = {}
    for keys, node in entries:
        groups.setdefault(keys[0], []).append((keys[1:], node))
    children = {
        key: below[0][1]
        if len(below) == 1 and not below[0][0]
        else _nested(below, path / key, nesting)
        for key, below in groups.items()
    }
    if children and children.keys() == set(range(len(children))):
        return [children[place] for place in range(len(children))]
    nesting.note_dict(path, children)
    return grouped(children)
