"""A PyTorch file less some of its leaves. What ptree cannot read stays in it, as it was."""

from __future__ import annotations

import io
from collections.abc import Collection, Sequence
from typing import Any

from ptreecli.arrays.dtypes import BY_TAG
from ptreecli.engine.steps import Part, Session
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common.documents import parsing
from ptreecli.formats.common.zip_step import WriteZip, ZipEntry
from ptreecli.formats.companions import Companion
from ptreecli.formats.contents import Contents
from ptreecli.formats.pickles.cutting import Keys, without_entries
from ptreecli.formats.pickles.machine import unpickle
from ptreecli.formats.torch.containers import Meter
from ptreecli.formats.torch.files import load_zipped
from ptreecli.formats.torch.tensors import Storage
from ptreecli.formats.torch.values import Translator
from ptreecli.formats.writer import WriteOptions, Writer
from ptreecli.lazy.raw import RawArray
from ptreecli.storage.destination import Destination
from ptreecli.storage.store import Location
from ptreecli.storage.zip import Archive
from ptreecli.tree.paths import Path
from ptreecli.tree.stored import leaves


def members_without(
    file: Location, gone: Collection[str], kept: Collection[str]
) -> Contents | None:
    """For `ArchiveWriter`, given the paths of all leaves. None unless just those `kept` remain."""
    archive = Archive(file.require())
    saved = load_zipped(file, archive)
    name = next(name for name in archive.members if name.partition("/")[2] == "data.pkl")
    with parsing(file, "pickle"):
        program = without_entries(archive.members[name].span().read(), _above(gone), _above(kept))
        value, references = unpickle(io.BytesIO(program), len(program))
        used = {Storage.of(each).key for each in references if each.arguments[:1] != ("module",)}
    tree = Translator(Checkpoint("torch", file), saved.tensors, Meter()).tree(value)
    if {str(path) for path, _ in leaves(tree)} != set(kept):
        return None
    members: dict[str, Any] = {name: Companion.of_bytes(program, "").data}
    for key, member in archive.members.items():
        inner = key.partition("/")[2]
        is_unused = inner.startswith("data/") and inner.removeprefix("data/") not in used
        # With `.format_version`, PyTorch may work out offsets that hold only for its own writer.
        if key != name and not is_unused and inner != ".format_version":
            members[key] = RawArray(file, member.span(), BY_TAG["u8"], (member.size(),))
    return Contents(members)


def _above(paths: Collection[str]) -> set[Keys]:
    split = [tuple(path.split(".")) for path in paths]
    return {keys[:depth] for keys in split for depth in range(len(keys) + 1)}


class ArchiveWriter(Writer):
    """Its tree has the bytes of each member, by name."""

    @classmethod
    def writes_folder(cls, contents: Contents, options: WriteOptions) -> bool:
        return False

    def __init__(self, contents: Contents, options: WriteOptions) -> None:
        entries = [
            ZipEntry(name, part=Part(Path(name), leaf, ((0, leaf.size),)))
            for name, leaf in contents.tree.items()
        ]
        self.steps = [(Session(), WriteZip("", entries, alignment=64))]

    def finish(self, output: Destination, results: Sequence[Any]) -> None:
        """The one step has written all of it."""
