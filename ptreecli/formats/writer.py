"""What a format gives the engine in order to be written: independent steps, and a finish."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ptreecli.arrays.windows import Shape
from ptreecli.engine.steps import Session, Step
from ptreecli.formats.contents import Contents
from ptreecli.formats.labels import is_coded
from ptreecli.refusals import refuse
from ptreecli.storage.destination import Destination
from ptreecli.tree.paths import Path

_NO_ROOM = "no room in this output"


class WriteOptions(NamedTuple):
    budget: int
    name: str = ""  # Of the output.
    compress: str | None = None  # With None, stored chunks keep theirs and new ones have none.
    chunk_size: int | None = None
    tiles: Mapping[Path, Shape] = {}  # Grids that the chunks of these arrays should fit.
    max_shard_size: int | None = None
    link: bool = False
    keep_sharding: bool = False
    can_patch: bool = True  # Several steps may write parts of one file.


class Writer(ABC):
    steps: list[tuple[Session, Step]]
    home: str | None = None
    """The companions of this home are written beside the tree as files, if it is a folder."""
    guests: tuple[str, ...] = ()
    """So are those of these homes, whose files the format's own loader passes over."""
    weights_suffix: str | None = None
    """The suffix of the weight files, if it writes model folders."""
    holds_metadata = True
    """It has room for the metadata and the attachments."""
    holds_everything = False
    """It stores all companions and attributes itself."""

    @abstractmethod
    def __init__(self, contents: Contents, options: WriteOptions) -> None:
        """Write nothing yet, and refuse whatever the format cannot hold."""

    @classmethod
    def writes_folder(cls, contents: Contents, options: WriteOptions) -> bool:
        """Whether the output is a folder, and not one file."""
        return True

    @classmethod
    def of(cls, contents: Contents, options: WriteOptions) -> Writer:
        return cls(contents, options)

    def holding(self, contents: Contents, beside: Collection[str]) -> Contents:
        """`contents` with all that this output has no room for named as left out. The files
        `beside` are written next to the tree."""
        groups = [keys for keys in contents.attributes if keys]  # The root's are the metadata.
        if self.holds_everything:
            paths = [path.keys for path, _ in contents.leaves] if groups else []
            present = {keys[:n] for keys in paths for n in range(len(keys) + 1)}
            gone = [_attributes_of(Path.of(keys)) for keys in groups if keys not in present]
            return contents.leaving_out(gone, "the group is gone, or has moved")
        contents = contents.without_files(contents.files.keys() - beside, _NO_ROOM)
        if not self.holds_metadata:
            # `format` only tells the Hub's loaders which framework a safetensors file is for.
            metadata = ["the metadata"] if contents.metadata.keys() - {"format"} else []
            contents = contents.leaving_out([*contents.attachments, *metadata], _NO_ROOM)
        labelled = [p for p, x in contents.arrays if x.facts.attributes or x.facts.dimension_names]
        for path in [p for p, x in contents.arrays if x.facts.attributes and is_coded(x)]:
            message = "is packed or marks missing data by a number, and this output cannot say so"
            hint = "Write zarr, or leave it out with `drop`."
            refuse("unlike-labels", message, path=path, hint=hint)
        names = map(_attributes_of, [*map(Path.of, groups), *labelled])
        return contents.leaving_out(names, "no room for zarr attributes in this output")

    def begin(self, output: Destination) -> None:  # noqa: B027
        """Write what must be there before any step runs."""

    @abstractmethod
    def finish(self, output: Destination, results: Sequence[Any]) -> None:
        """Write last of all the files that make the output open, given each step's result."""


def _attributes_of(path: Path) -> str:
    return f"the attributes of {path.quoted()}"
