"""Writes one safetensors file, or a model folder of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ptreecli.engine.steps import Session, Step
from ptreecli.errors import UsageError
from ptreecli.formats.common import flat, manifest as description
from ptreecli.formats.common.plain_bytes import file_steps
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.layout import Files, Shard, models_in, packed_size, plan_files, split
from ptreecli.formats.folder.names import SAFETENSORS
from ptreecli.formats.folder.writer import ModelWriter
from ptreecli.formats.safetensors import header
from ptreecli.formats.writer import WriteOptions
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.tree.paths import Path, natural_key


class SafetensorsWriter(ModelWriter):
    weights_suffix = SAFETENSORS

    @classmethod
    def writes_folder(cls, contents: Contents, options: WriteOptions) -> bool:
        """Also under the name of a file, if the arrays need several shards."""
        if not options.name.endswith(SAFETENSORS):
            return True
        most = options.max_shard_size
        return most is not None and len(split(flat.flat_names(contents, "safetensors"), most)) > 1

    def __init__(self, contents: Contents, options: WriteOptions) -> None:
        super().__init__()
        if not self.writes_folder(contents, options):
            self._add(contents, Files({"": flat.flat_names(contents, "safetensors")}), options)
            return
        for model in models_in(contents):
            files = plan_files(model, contents, SAFETENSORS, options.max_shard_size)
            self._add(contents.with_tree(model.tree), files, options)

    def _add(self, contents: Contents, files: Files, options: WriteOptions) -> None:
        for shard in files.shards.values():
            for name, (path, leaf) in shard.items():
                _check(name, path, leaf)
        walk = {description.KEY: flat.walk_text(contents)}
        # The Hub's loaders look for `format`.
        metadata = {"format": "pt"} | {k: v for k, v in contents.metadata.items() if _is_text(k, v)}
        self.add_index(files, walk)
        if not files.index_file:
            metadata |= walk
        for key, shard in files.shards.items():
            self.steps += [(Session(), step) for step in _file_steps(key, shard, metadata, options)]


def _is_text(name: object, value: object) -> bool:
    if not (isinstance(name, str) and isinstance(value, str)) or name == description.KEY:
        return False
    return not any("\ud800" <= character <= "\udfff" for character in name + value)


def _check(name: str, path: Path, leaf: ArrayLeaf) -> None:
    if name == header.METADATA:
        raise UsageError("safetensors reserves this name", path=path, hint="Use `rename`.")
    if leaf.element not in header.CODES:
        hint = "Cast it with `cast` PATTERN=DTYPE, leave it out with `drop`, or write zarr."
        raise UsageError(f"safetensors cannot hold {leaf.element}", path=path, hint=hint)
    if header.bit_count(leaf.element, leaf.shape) % 8:
        message = f"safetensors packs {leaf.element}, and {leaf.signature} is not whole bytes"
        raise UsageError(message, path=path, hint="Write zarr instead.")


def _file_steps(
    file: str, named: Shard, metadata: Mapping[str, str], options: WriteOptions
) -> Iterator[Step]:
    # Widest first keeps every array aligned, so that readers can map it in place.
    names = sorted(named, key=lambda n: (-named[n][1].element.bits, natural_key(named[n][0])))
    entries: dict[str, Any] = {header.METADATA: metadata}
    end = 0
    for name in names:
        leaf = named[name][1]
        offsets = [end, end := end + packed_size(leaf)]
        code = header.CODES[leaf.element]
        entries[name] = {"dtype": code, "shape": list(leaf.shape), "data_offsets": offsets}
    head = header.encode(entries, file or options.name)
    return file_steps(file, head, [named[name] for name in names], options, packed=True)
