"""What a format gives the engine in order to be written: independent steps, and a finish."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ptreecli.arrays.windows import Shape
from ptreecli.engine.steps import Session, Step
from ptreecli.formats.checkpoint import Extras
from ptreecli.storage.destination import Destination
from ptreecli.tree.paths import Path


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
    weights_suffix: str | None = None
    """The suffix of the weight files, if it writes model folders."""
    holds_metadata = True
    """It has room for the metadata and the attachments."""
    holds_everything = False
    """It stores all companions and attributes itself."""

    @abstractmethod
    def __init__(self, tree: Any, extras: Extras, options: WriteOptions) -> None:
        """Write nothing yet, and refuse whatever the format cannot hold."""

    @classmethod
    def writes_folder(cls, tree: Any, options: WriteOptions) -> bool:
        """Whether the output is a folder, and not one file."""
        return True

    @classmethod
    def of(cls, tree: Any, extras: Extras, options: WriteOptions) -> Writer:
        return cls(tree, extras, options)

    def begin(self, output: Destination) -> None:  # noqa: B027
        """Write what must be there before any step runs."""

    @abstractmethod
    def finish(self, output: Destination, results: Sequence[Any]) -> None:
        """Write last of all the files that make the output open, given each step's result."""
