"""Arrays that are already in memory, as leaves."""

from __future__ import annotations

from ptreecli.arrays import windows
from ptreecli.arrays.bits import normalise
from ptreecli.arrays.deferred import Array
from ptreecli.arrays.dtypes import element_type
from ptreecli.arrays.windows import Window
from ptreecli.formats.leaf import ArrayLeaf
from ptreecli.formats.scratch import Scratch


class HeldArray(ArrayLeaf):
    def __init__(self, array: Array) -> None:
        super().__init__(element_type(array.dtype), array.shape)
        self.array = array

    def fill(self, window: Window, out: Array, scratch: Scratch) -> None:
        out[...] = self.array[windows.selector(window)]
        normalise(out, self.element)
