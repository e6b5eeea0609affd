"""Writes a file that `torch.load` takes, or a model folder of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ptreecli.arrays import windows
from ptreecli.engine.steps import Part, Session
from ptreecli.errors import UsageError, blaming
from ptreecli.formats.common.zip_step import WriteZip, ZipEntry
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.layout import models_in, plan_files
from ptreecli.formats.folder.names import TORCH
from ptreecli.formats.folder.writer import ModelWriter
from ptreecli.formats.torch.nesting import Nesting
from ptreecli.formats.torch.pickling import check_array, pickled
from ptreecli.formats.writer import WriteOptions
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.ties import true_ties
from ptreecli.storage.destination import Destination
from ptreecli.tree.paths import Path, listing
from ptreecli.tree.stored import map_leaves

_FILE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".tar")
_ALIGNMENT = 64  # PyTorch's own, which `mmap=True` keeps in memory.


class TorchWriter(ModelWriter):
    weights_suffix = TORCH
    holds_metadata = False

    @classmethod
    def writes_folder(cls, contents: Contents, options: WriteOptions) -> bool:
        return not options.name.endswith(_FILE_SUFFIXES)

    def __init__(self, contents: Contents, options: WriteOptions) -> None:
        super().__init__()
        self._archives: list[WriteZip] = []
        for path, leaf in contents.arrays:
            with blaming(path):
                check_array(leaf)
        # One leaf may stand at two paths that are not tied, so each path gets its own.
        tree = map_leaves(
            contents.tree, lambda _, x: x.annotated() if isinstance(x, ArrayLeaf) else x
        )
        contents = contents.with_tree(tree)
        if not self.writes_folder(contents, options):
            if options.max_shard_size is not None:
                raise UsageError("`max_shard_size` needs a folder, and this name is a file's")
            value = Nesting.of(contents).restored(tree)
            self._add(_archive("", value, contents.arrays), options)
            return
        if others := [path for path, leaf in contents.leaves if not isinstance(leaf, ArrayLeaf)]:
            message = f"a model folder holds only arrays, and not {listing(others, 3)}"
            raise UsageError(message, hint="Take the weights with `subtree`, or write a .pt file.")
        for model in models_in(contents):
            files = plan_files(model, contents, TORCH, options.max_shard_size)
            self.add_index(files, {})
            for key, shard in files.shards.items():
                value = {name: leaf for name, (_, leaf) in shard.items()}
                self._add(_archive(key, value, list(shard.values())), options)

    def _add(self, archive: WriteZip, options: WriteOptions) -> None:
        self._archives.append(archive)
        self.steps += [(Session(), step) for step in archive.steps(options)]

    def finish(self, output: Destination, results: Sequence[Any]) -> None:
        remaining = iter(results)
        for archive in self._archives:
            archive.finish(output, remaining)
        super().finish(output, results)


def _archive(file: str, value: Any, arrays: Sequence[tuple[Path, ArrayLeaf]]) -> WriteZip:
    ties = true_ties(arrays)
    stored = [(path, leaf) for path, leaf in arrays if leaf not in ties]
    keys = {leaf: str(number) for number, (_, leaf) in enumerate(stored)}
    program = pickled(value, lambda leaf: keys[ties.get(leaf, leaf)])
    entries = [ZipEntry("archive/data.pkl", program), ZipEntry("archive/byteorder", b"little")]
    for path, leaf in stored:
        part = Part(path, leaf, windows.whole(leaf.shape))
        entries.append(ZipEntry(f"archive/data/{keys[leaf]}", part=part, packed=True))
    return WriteZip(file, [*entries, ZipEntry("archive/version", b"3\n")], alignment=_ALIGNMENT)
