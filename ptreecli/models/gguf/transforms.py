"""How the values of a tensor differ between transformers and llama.cpp, in both directions."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from ptreecli.arrays import windows
from ptreecli.arrays.casting import widened
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import BY_TAG
from ptreecli.arrays.windows import Window
from ptreecli.lazy.leaf import ArrayLeaf, ElementwiseArray, uncast
from ptreecli.lazy.scratch import Scratch
from ptreecli.models.gguf.model import GgufModel


def transformed(model: GgufModel, name: str, leaf: ArrayLeaf, *, back: bool) -> ArrayLeaf:
    """`name` is the tensor's in GGUF. What must be float32 in the end is not rounded on the way."""
    family = model.family
    if family.pairs_rows and name.split(".")[-2] in ("attn_q", "attn_k"):
        head = model.config["head_dim"]
        source = leaf if leaf.ndim > 1 or back else uncast(leaf)
        return _Interleaved(source, head, head // 2 if back else 2)
    if family.norm_offset and name.endswith("norm.weight"):
        # In a narrower type, the 1 would take the place of most of a weight's bits.
        offset = -family.norm_offset if back else family.norm_offset
        element = leaf.element if back else BY_TAG["f32"]
        return ElementwiseArray(_Plus(offset), [uncast(leaf)], leaf, element, name)
    return leaf


class _Plus(NamedTuple):
    offset: float

    def __call__(self, blocks: Iterator[Array], window: Window) -> Array:
        return widened(next(blocks), "float32") + self.offset


class _Interleaved(ArrayLeaf):
    """The rows of each head, cut into `runs` equal runs that then take turns."""

    def __init__(self, source: ArrayLeaf, head: int, runs: int) -> None:
        super().__init__(source.element, source.shape)
        self.inputs, self._head, self._runs = (source,), head, runs

    @property
    def overhead(self) -> int:
        return super().overhead + 2 * self.nbytes // self.shape[0] * self._head

    def pins(self, window: Window, block: int) -> Iterable[Hashable]:
        return self.inputs[0].pins(self._heads(window), block)

    def fingerprint(self) -> object:
        return self._head, self._runs

    def fill(self, window: Window, out: Array, scratch: Scratch) -> None:
        order = np.arange(self._head).reshape(self._runs, -1).T.ravel()
        for start in range(*self._heads(window)[0], self._head):
            head = ((start, start + self._head), *window[1:])
            last, rows = scratch.kept.pop(self, (None, None))
            rows = rows if last == head else self.inputs[0].block(head, scratch)
            shared = windows.intersect(head, window) or head
            if shared[0][1] < head[0][1]:  # The next window has the rest.
                scratch.kept[self] = head, rows
            out[windows.selector(shared, window)] = rows[order[windows.selector(shared, head)[0]]]

    def _heads(self, window: Window) -> Window:
        (start, stop), *others = window
        return ((start - start % self._head, stop + -stop % self._head), *others)
