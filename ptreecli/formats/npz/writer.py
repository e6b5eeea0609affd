"""Writes a tree as an npz archive, or one array as an npy file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ptreecli.arrays import windows
from ptreecli.engine.steps import Part, Session
from ptreecli.errors import UsageError, warn
from ptreecli.formats.common import flat
from ptreecli.formats.common.plain_bytes import file_steps
from ptreecli.formats.common.zip_step import WriteZip, ZipEntry
from ptreecli.formats.contents import Contents
from ptreecli.formats.npz import header, walk_block
from ptreecli.formats.writer import WriteOptions, Writer
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.storage.destination import Destination
from ptreecli.tree.paths import ROOT, Path

_LONGEST_NAME = 0xFFFF - len(header.SUFFIX)


class _FileWriter(Writer):
    @classmethod
    def writes_folder(cls, contents: Contents, options: WriteOptions) -> bool:
        return False

    def finish(self, output: Destination, results: Sequence[Any]) -> None:
        pass


class NpyWriter(_FileWriter):
    def __init__(self, contents: Contents, options: WriteOptions) -> None:
        tree: ArrayLeaf = contents.tree
        if not tree.element.in_numpy:
            view = f"np.load(file).view(ml_dtypes.{tree.element})"
            message = f"npy has no name for {tree.element}: read the file with {view}"
            warn(message)
        steps = file_steps("", header.encode(tree), [(ROOT, tree)], options, packed=False)
        self.steps = [(Session(), step) for step in steps]


class NpzWriter(_FileWriter):
    def __init__(self, contents: Contents, options: WriteOptions) -> None:
        named = flat.flat_names(contents, "npz")
        if not named:
            raise UsageError("npz cannot hold a tree without arrays", hint="Write zarr instead.")
        for name, (path, _) in named.items():
            _check(name, path, named)
        entries = [
            ZipEntry(name + header.SUFFIX, header.encode(x), Part(path, x, windows.whole(x.shape)))
            for name, (path, x) in named.items()
        ]
        walk = walk_block.encode(flat.walk_text(contents))
        self._archive = WriteZip("", entries, tail=walk, comment=walk_block.MARK)
        self.steps = [(Session(), step) for step in self._archive.steps(options)]

    def finish(self, output: Destination, results: Sequence[Any]) -> None:
        self._archive.finish(output, iter(results))


def _check(name: str, path: Path, named: Mapping[str, object]) -> None:
    # Unpacking the archive must not write outside a folder.
    escapes = name.startswith("/") or ".." in name.split("/")[:-1]
    if escapes or "\0" in name or len(name.encode()) > _LONGEST_NAME:
        raise UsageError("npz cannot hold this name", path=path, hint="Use `rename`.")
    if name.endswith(header.SUFFIX) and name.removesuffix(header.SUFFIX) in named:
        message = f"numpy would take this for the file of {name.removesuffix(header.SUFFIX)!r}"
        raise UsageError(message, path=path, hint="Use `rename`.")
