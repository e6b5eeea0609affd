"""Values in memory, as leaves."""

from __future__ import annotations

import operator
from typing import Any

from ptreecli.arrays import windows
from ptreecli.arrays.bits import normalise
from ptreecli.arrays.deferred import Array
from ptreecli.arrays.windows import Window
from ptreecli.errors import UsageError
from ptreecli.frameworks.table import take_apart
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.scratch import Scratch
from ptreecli.tree.values import sort_of


def as_leaf(value: Any) -> ArrayLeaf:
    """The leaf for an array of any framework, a constant or a number. Nothing is copied."""
    return value if isinstance(value, ArrayLeaf) else HeldArray(value)


class HeldArray(ArrayLeaf):
    """Its shards are read where they lie, and never gathered."""

    def __init__(self, value: Any) -> None:
        self.pieces = take_apart(value.to_array() if sort_of(value) == "const" else value)
        super().__init__(self.pieces.element, self.pieces.shape)
        self.facts = self.pieces.facts

    def fingerprint(self) -> object:
        return (block.tobytes() for _, block in self.blocks(windows.whole(self.shape), Scratch()))

    @property
    def is_snapshot(self) -> bool:
        return self.pieces.to_host is operator.getitem

    def view(self, window: Window) -> Array | None:
        """The window without a copy, if a snapshot has it in one piece and as it is stored."""
        for held, shard in self.pieces.shards.items() if self.is_snapshot else ():
            if self.element.bits >= 8 and windows.intersect(held, window) == window:
                found: Array = shard[windows.selector(window, held)]
                return found if found.flags.c_contiguous else None
        return None

    def fill(self, window: Window, out: Array, scratch: Scratch) -> None:
        filled = 0
        for held, shard in self.pieces.shards.items():
            if (part := windows.intersect(held, window)) is not None:
                found = self.pieces.to_host(shard, windows.selector(part, held))
                out[windows.selector(part, window)] = found
                filled += found.size
        if filled < out.size:
            raise UsageError(
                "save: this process holds only some of the shards",
                hint="Gather the array, or save it as it is from every process, with `process`.",
            )
        normalise(out, self.element)
