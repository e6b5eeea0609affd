"""Writes a labelled dataset, such as xarray's, as plain zarr 3.

Its readers take every attribute for part of the data, so the native format's own would change it.
The chunks have checksums all the same.
"""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from typing import Any

from ptreecli.engine.steps import Put, Session
from ptreecli.formats.common.documents import compact_json
from ptreecli.formats.contents import Contents
from ptreecli.formats.writer import WriteOptions, Writer
from ptreecli.formats.zarr.attributes import fields_of
from ptreecli.formats.zarr.layout import V3_METADATA
from ptreecli.formats.zarr.native.nodes import GROUP
from ptreecli.formats.zarr.steps import ArrayPlan
from ptreecli.formats.zarr.text import encode_text
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.storage.destination import Destination
from ptreecli.tree.nodes import Names
from ptreecli.tree.paths import Key, Path


def is_dataset(contents: Contents) -> bool:
    """Whether it has dimension names or was a plain array, and plain zarr can hold all of it."""
    if contents.files or contents.attachments or contents.items:
        return False
    is_lone = isinstance(contents.tree, ArrayLeaf) and bool(contents.layout.get("zarr"))
    is_labelled = any(leaf.facts.dimension_names for _, leaf in contents.arrays)
    return (is_lone or is_labelled) and _is_plain(contents.tree)


def _is_plain(node: Any) -> bool:
    if type(node) is dict:  # A program's, which may be a training state with a variable in it.
        arrays = [each for each in node.values() if isinstance(each, ArrayLeaf) and each.ndim]
        return all(each.facts.dimension_names for each in arrays) and _is_plain(Names(node))
    if isinstance(node, Names):
        return all(_is_name(key) and _is_plain(child) for key, child in node.items())
    return isinstance(node, ArrayLeaf) and node.facts.notes.keys() <= {"text"}


def _is_name(key: Key) -> bool:
    is_text = isinstance(key, str) and key.isprintable() and "/" not in key
    return is_text and key not in ("", ".", "..", V3_METADATA)


class DatasetWriter(Writer):
    holds_everything = True

    def __init__(self, contents: Contents, options: WriteOptions) -> None:
        self.steps, self._documents = [], dict[str, dict[str, Any]]()
        attributes = {(): contents.metadata, **contents.attributes}
        for path, leaf in contents.leaves:
            for keys in [path.keys[:depth] for depth in range(len(path) + 1)]:
                group = GROUP | {"attributes": dict(attributes.get(keys, {}))}
                self._documents.setdefault(_key(Path.of(keys)), group)
            if isinstance(leaf, ArrayLeaf) and leaf.facts.text:
                self._documents[_key(path)], chunks = encode_text(leaf)
                puts = [Put(posixpath.join(_key(path), key), data) for key, data in chunks.items()]
                self.steps += [(Session(), put) for put in puts]
            elif isinstance(leaf, ArrayLeaf):
                plan = ArrayPlan(path, leaf, _key(path), options, Session())
                self._documents[_key(path)] = plan.layout.to_json() | fields_of(leaf)
                self.steps += [(Session(), step) for step in plan.steps()]
        self._root = self._documents.pop("")
        for key, document in self._documents.items():
            put = Put(f"{key}/{V3_METADATA}", compact_json(document).encode())
            self.steps.append((Session(), put))
        # One array of a type that zarr-python lacks would keep it from reading this record.
        if self._documents and all(leaf.element.in_numpy for _, leaf in contents.arrays):
            record = {"kind": "inline", "must_understand": False, "metadata": self._documents}
            self._root = self._root | {"consolidated_metadata": record}

    def finish(self, output: Destination, results: Sequence[Any]) -> None:
        (output / V3_METADATA).write(compact_json(self._root).encode())


def _key(path: Path) -> str:
    return "/".join(map(str, path.keys))
