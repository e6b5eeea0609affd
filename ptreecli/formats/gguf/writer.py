"""Writes one GGUF file. The tree has llama.cpp's names, and the metadata has its keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ptreecli.arrays.deferred import np
from ptreecli.engine.steps import Session
from ptreecli.errors import UsageError
from ptreecli.formats.common.flat import flat_names
from ptreecli.formats.common.plain_bytes import file_steps
from ptreecli.formats.contents import Contents
from ptreecli.formats.gguf import header
from ptreecli.formats.gguf.blocks import NUMBERS, block_type
from ptreecli.formats.writer import WriteOptions, Writer
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.memory import as_leaf
from ptreecli.storage.destination import Destination
from ptreecli.tree.paths import Path, natural_key
from ptreecli.units import MiB

_MOST_AXES, _LONGEST_NAME = 4, 63  # ggml's limits


class GgufWriter(Writer):
    @classmethod
    def writes_folder(cls, contents: Contents, options: WriteOptions) -> bool:
        return False

    def __init__(self, contents: Contents, options: WriteOptions) -> None:
        alignment = contents.metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment.bit_count() != 1 or not 0 < alignment <= MiB:
            raise UsageError("general.alignment is not a power of two, of at most 1 MiB")
        named = flat_names(contents, "GGUF")
        entries, arrays, offset = {}, [], 0
        for name in sorted(named, key=lambda name: natural_key(named[name][0])):
            path, leaf = named[name]
            entries[name] = _entry(path, leaf, offset)
            arrays.append((path, leaf))
            if padding := -leaf.nbytes % alignment:
                arrays.append((path, as_leaf(np.zeros(padding, np.uint8))))
            offset += leaf.nbytes + padding
        types = contents.layout.get("gguf", {}).get("types", {})
        head = header.encode(contents.metadata, types, entries)
        head += bytes(-len(head) % alignment)
        steps = file_steps("", head, arrays, options, packed=False)
        self.steps = [(Session(), step) for step in steps]

    def finish(self, output: Destination, results: Sequence[Any]) -> None:
        """The steps have written it all."""


def _entry(path: Path, leaf: ArrayLeaf, offset: int) -> header.TensorInfo:
    if leaf.ndim > _MOST_AXES or len(str(path).encode()) > _LONGEST_NAME:
        message = (
            f"a GGUF tensor has at most {_MOST_AXES} axes, and a name of {_LONGEST_NAME} bytes"
        )
        raise UsageError(message, path=path)
    if blocks := block_type(leaf):
        return header.TensorInfo(blocks.logical_shape(leaf.shape), NUMBERS[blocks], offset)
    if leaf.facts.encoding or leaf.element.tag not in NUMBERS:
        hint = "Make plain floats of it, with `dequantize` or `cast`."
        message = f"GGUF cannot hold {leaf.facts.encoding or leaf.element}"
        raise UsageError(message, path=path, hint=hint)
    return header.TensorInfo(leaf.shape, NUMBERS[leaf.element.tag], offset)
