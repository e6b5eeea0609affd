"""The edits that rearrange the elements of an array, and leave it where it is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ptreecli.editing import arrays as views
from ptreecli.editing.edit import Edit, edit_matches, no_inverse
from ptreecli.errors import UsageError
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.tree.patterns import Pattern


@dataclass(frozen=True)
class Transpose(Edit):
    """Without `axes`, the arrays must be matrices."""

    patterns: Sequence[Pattern]
    axes: Sequence[int] | None = None

    def apply(self, tree: Any) -> Any:
        return edit_matches(tree, self.patterns, lambda leaf: views.transposed(leaf, self.axes))

    def inverse(self) -> Edit:
        if self.axes is None:
            return self
        order = [axis + len(self.axes) if axis < 0 else axis for axis in self.axes]
        if sorted(order) != list(range(len(order))):
            raise UsageError(f"{list(self.axes)} is not an order of axes")
        return Transpose(self.patterns, [order.index(axis) for axis in range(len(order))])


@dataclass(frozen=True)
class Reshape(Edit):
    """`before` is the shape that the arrays must have. Either shape may hold one -1."""

    patterns: Sequence[Pattern]
    shape: Sequence[int]
    before: Sequence[int] | None = None

    def apply(self, tree: Any) -> Any:
        return edit_matches(tree, self.patterns, self._reshaped)

    def inverse(self) -> Edit:
        if self.before is None:
            raise no_inverse("the old shape is not known", "State it, as in from = [-1, 64].")
        return Reshape(self.patterns, self.before, self.shape)

    def _reshaped(self, leaf: ArrayLeaf) -> ArrayLeaf:
        if self.before is not None and views.completed_shape(self.before, leaf.size) != leaf.shape:
            raise UsageError(f"is {leaf.signature}, and the step expects {list(self.before)}")
        return views.reshaped(leaf, self.shape)
