"""An array whose rows are picked from another's, in any order."""

from __future__ import annotations

import hashlib
import itertools

from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.windows import Window
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.scratch import Scratch


class GatheredArray(ArrayLeaf):
    """`source.take(picks, axis)`. Neighbours that stay neighbours are read together."""

    def __init__(self, source: ArrayLeaf, picks: Array, axis: int = 0) -> None:
        shape = (*source.shape[:axis], len(picks), *source.shape[axis + 1 :])
        super().__init__(source.element, shape)
        self.inputs, self._fixed, self._picks, self._axis = (source,), source.fixed, picks, axis

    def fingerprint(self) -> object:
        return self._axis, hashlib.sha256(self._picks.tobytes()).hexdigest()

    def fill(self, window: Window, out: Array, scratch: Scratch) -> None:
        axis = self._axis
        picks = self._picks[slice(*window[axis])]
        breaks = np.flatnonzero(np.diff(picks) != 1) + 1
        for start, stop in itertools.pairwise([0, *breaks.tolist(), len(picks)]):
            run = int(picks[start]), int(picks[start]) + stop - start
            part = out[(*[slice(None)] * axis, slice(start, stop))]
            self.inputs[0].fill((*window[:axis], run, *window[axis + 1 :]), part, scratch)
