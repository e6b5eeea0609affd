"""Reads a GGUF file, the files of a split model, or a folder that holds one of these."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from ptreecli.arrays.dtypes import BY_TAG
from ptreecli.errors import damaged, trailing, truncated
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common.documents import malformed, parsing
from ptreecli.formats.common.probe import Probe, several_checkpoints
from ptreecli.formats.gguf import header
from ptreecli.formats.gguf.blocks import BLOCK_TYPES, PLAIN_TYPES
from ptreecli.lazy.raw import RawArray
from ptreecli.storage.parallel import ask_each
from ptreecli.storage.store import Location, Span
from ptreecli.tree.nodes import Opaque
from ptreecli.tree.stored import from_names

_PART = re.compile(r"-[0-9]{5}(-of-([0-9]{5})\.gguf)$")


def read(probe: Probe) -> Checkpoint:
    """As in llama.cpp, the other parts of a split model are found by their names."""
    checkpoint = Checkpoint("gguf", probe.location)
    named = probe.location if probe.head is not None else _only_model(probe)
    files = _parts(named)

    def read_part(file: Location) -> header.Header | None:
        with checkpoint.noting_faults():
            if file.size() is None:
                raise damaged("missing-shard", "this shard is missing", file)
            return header.read(file)
        return None

    leaves: dict[str, RawArray | Opaque] = {}
    parts = ask_each(named, read_part, files)
    for number, (file, part) in enumerate(zip(files, parts, strict=True)):
        if part is not None:
            with checkpoint.noting_faults(), parsing(file, "header"):
                _check_place(file, part, number, len(files))
                leaves |= _leaves(checkpoint, file, part)
    metadata = parts[0].metadata if parts[0] else {}
    total = metadata.get("split.tensors.count", sum(len(part.tensors) for part in parts if part))
    if not checkpoint.faults and total != len(leaves):
        message = f"the shards have {len(leaves)} tensors, and should have {total!r:.20}"
        checkpoint.faults.append(malformed(files[0], message))
    checkpoint.tree = from_names(leaves)
    checkpoint.update(metadata={k: v for k, v in metadata.items() if not k.startswith("split.")})
    types = parts[0].types if parts[0] else {}
    checkpoint.contents = checkpoint.contents.with_layout("gguf", {"types": types})
    checkpoint.stored_bytes = sum(file.size() or 0 for file in files)
    checkpoint.owns = {file.name for file in files}.__contains__
    if len(files) > 1:
        checkpoint.details.append(f"{len(files)} shards")
    return checkpoint


def _only_model(folder: Probe) -> Location:
    models = {_PART.sub(r"\1", name): name for name in reversed(folder.files_named(".gguf"))}
    names = sorted(models.values())
    if len(names) > 1:
        raise several_checkpoints(folder.location, names)
    return folder.location / names[0]


def _parts(file: Location) -> list[Location]:
    split = _PART.search(file.name)
    if not split or int(split[2]) < 2:
        return [file]
    stem = file.name[: split.start()]
    return [file.parent / f"{stem}-{n + 1:05}{split[1]}" for n in range(int(split[2]))]


def _check_place(file: Location, part: header.Header, number: int, count: int) -> None:
    # A model that was merged again has a count of 0.
    says = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
    if says != (number, count):
        error = malformed(file, f"this is shard {says[0] + 1} of {says[1]!r:.20}, despite its name")
        error.hint = "Put the shards in one folder, named as in NAME-00001-of-00002.gguf."
        raise error


def _leaves(
    checkpoint: Checkpoint, file: Location, part: header.Header
) -> Mapping[str, RawArray | Opaque]:
    start, size = part.aligned(part.length), file.require().length
    leaves = {name: _leaf(file, part, start, entry) for name, entry in part.tensors.items()}
    arrays = [leaf for leaf in leaves.values() if isinstance(leaf, RawArray)]
    all_known, end = len(arrays) == len(leaves), part.length
    for _, offset, length in sorted((leaf.span for leaf in arrays), key=lambda span: span[1:]):
        if offset < end:
            raise damaged("overlapping-offsets", "the data of two tensors overlaps", file)
        if all_known and offset != part.aligned(end):
            raise damaged("unclaimed-bytes", "some bytes belong to no tensor", file)
        end = offset + length
    if size < end:
        checkpoint.faults.append(truncated(file, size, end))
    elif all_known and size > part.aligned(end):
        checkpoint.faults.append(trailing(file, size - part.aligned(end)))
    return leaves


def _leaf(
    file: Location, part: header.Header, start: int, entry: header.TensorInfo
) -> RawArray | Opaque:
    shape, blocks = entry.shape, BLOCK_TYPES.get(entry.type)
    if entry.type in PLAIN_TYPES:
        element = BY_TAG[PLAIN_TYPES[entry.type]]
    elif blocks and not part.big_endian:
        element, shape = BY_TAG["u8"], blocks.stored_shape(shape)
    else:
        kind = f"big-endian {blocks.name}" if blocks else f"the ggml type {entry.type}"
        return Opaque(f"a tensor of shape {list(shape)} and {kind}")
    span = Span(file, start + entry.offset, math.prod(shape) * element.size)
    leaf = RawArray(file, span, element, shape, big_endian=part.big_endian)
    return leaf.annotated(encoding=blocks.encoding(shape)) if blocks else leaf
