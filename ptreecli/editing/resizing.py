"""The edits that make a model smaller or larger: slicing, padding and picking layers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ptreecli.arrays.deferred import np
from ptreecli.arrays.indexing import parse_slices
from ptreecli.editing import arrays as views
from ptreecli.editing.arithmetic.formulas import Means
from ptreecli.editing.edit import Edit, edit_matches, find_arrays, no_inverse
from ptreecli.errors import UsageError
from ptreecli.lazy.derived import RepeatedArray, StatisticArray
from ptreecli.lazy.leaf import ArrayLeaf, cast
from ptreecli.lazy.memory import as_leaf
from ptreecli.tree import surgery
from ptreecli.tree.branches import lookup, open_node
from ptreecli.tree.patterns import Match, Pattern

_MOST_LAYERS = 100_000


@dataclass(frozen=True)
class Slice(Edit):
    """`slices` is an index as numpy spells it."""

    patterns: Sequence[Pattern]
    slices: str

    def apply(self, tree: Any) -> Any:
        return edit_matches(tree, self.patterns, self._sliced)

    def inverse(self) -> Edit:
        raise no_inverse("what was cut off is gone")

    def _sliced(self, leaf: ArrayLeaf) -> ArrayLeaf:
        picks = parse_slices(self.slices, leaf)
        if picks == [*map(range, leaf.shape)]:
            return leaf
        view = views.sliced(leaf, picks)
        if leaf.size and not view.size:
            raise UsageError(f"the slice {self.slices!r} leaves nothing of {leaf.signature}")
        return view


@dataclass(frozen=True)
class Pad(Edit):
    """Grows each axis at its end. None, or no entry at all, keeps an axis as it is."""

    patterns: Sequence[Pattern]
    shape: Sequence[int | None]
    fill: str = "zeros"

    def __post_init__(self) -> None:
        if self.fill not in ("zeros", "mean"):
            raise UsageError(f"cannot pad with {self.fill!r}", hint="Use zeros or mean.")

    @staticmethod
    def parse(patterns: Sequence[Pattern], text: str) -> Pad:
        """`50304,-` or `50304,-:mean`."""
        shape, colon, fill = text.partition(":")
        extents = [word.strip() for word in shape.strip("[]() ").split(",")]
        if not all(re.fullmatch(r"-|[0-9]{1,18}", word) for word in extents):
            raise UsageError(f"{shape!r} is not a shape", hint="Write it like 50304,-:mean.")
        sizes = [None if word == "-" else int(word) for word in extents]
        return Pad(patterns, sizes, fill.strip() if colon else "zeros")

    def apply(self, tree: Any) -> Any:
        return edit_matches(tree, self.patterns, self.padded)

    def inverse(self) -> Edit:
        raise no_inverse("the old shape is not known", "Undo it with a slice step.")

    def padded(self, leaf: ArrayLeaf) -> ArrayLeaf:
        if len(self.shape) > leaf.ndim:
            raise UsageError(f"the shape has more axes than {leaf.signature}")
        for axis, extent in enumerate(self.shape):
            missing = 0 if extent is None else extent - leaf.shape[axis]
            if missing < 0:
                message = f"axis {axis} of {leaf.signature} is longer than {extent} already"
                raise UsageError(message, hint="To make it shorter, use `slice`.")
            if missing:
                filler = self._filler(leaf, axis, missing)
                filler = filler.annotated(leaf.facts, fixed=leaf.fixed, prng_impl=None)
                leaf = views.concatenated([leaf, filler], axis, None)
        return leaf

    def _filler(self, leaf: ArrayLeaf, axis: int, count: int) -> ArrayLeaf:
        before, after = leaf.shape[:axis], leaf.shape[axis + 1 :]
        shape = (*before, count, *after)
        if self.fill == "zeros":
            zero = as_leaf(np.zeros((1,) * leaf.ndim, leaf.dtype))
            return RepeatedArray(zero, tuple([max(extent, 1) for extent in shape]), shape)
        if not leaf.element.is_weight or not leaf.shape[axis]:
            raise UsageError(f"{leaf.signature} has no mean to pad with", hint="Pad it with zeros.")
        mean = StatisticArray(Means(leaf.shape[axis]), [leaf], (*before, 1, *after))
        cell = (*[1] * len(before), count, *[1] * len(after))
        return RepeatedArray(cast(mean, leaf.element), cell, shape)


@dataclass(frozen=True)
class PickLayers(Edit):
    """Layer `n` of the result is layer `numbers[n]`. The pattern's last capture numbers them."""

    layers: Pattern
    numbers: Sequence[int]

    def __post_init__(self) -> None:
        if not self.layers.names:
            hint = "Write it like 'model.layers.{i}'."
            raise UsageError(f"'{self.layers}' has no capture for the layers' numbers", hint=hint)
        if not self.numbers:
            raise UsageError("needs at least one layer")

    @staticmethod
    def parse(layers: Pattern, text: str) -> PickLayers:
        """`0..3,2..5,7`: ranges include their end."""
        numbers: list[int] = []
        for word in text.split(","):
            found = re.fullmatch(r"\s*([0-9]{1,18})(?:\.\.([0-9]{1,18}))?\s*", word)
            span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else ()
            if not 0 < len(span) <= _MOST_LAYERS - len(numbers):
                hint = "Write them like 0..3,2..5,7."
                raise UsageError(f"{word!r} is not a range of layers", hint=hint)
            numbers += span
        return PickLayers(layers, numbers)

    def apply(self, tree: Any) -> Any:
        counter, matches = self.layers.names[-1], find_arrays(tree, self.layers)
        stacks: dict[tuple[str, ...], dict[str, Match]] = {}
        for match in matches:
            if match.captures[counter].isdecimal():
                others = [match.captures[hole] for hole in self.layers.holes if hole != counter]
                stacks.setdefault(tuple(others), {})[match.captures[counter]] = match
        if not stacks:
            raise UsageError(f"{{{counter}}} matches no number", path=matches[0].path)
        for stack in stacks.values():
            tree = self._picked(tree, stack, counter)
        return tree

    def inverse(self) -> Edit:
        raise no_inverse("the layers that were not picked are gone")

    def _picked(self, tree: Any, stack: dict[str, Match], counter: str) -> Any:
        first = next(iter(stack.values()))
        for number in self.numbers:
            if str(number) not in stack:
                path = self.layers.fill(first.captures | {counter: number})
                raise UsageError(f"is missing: there are {len(stack)} layers", path=path)
        nodes: dict[Any, Any] = {
            n: stack[str(number)].node for n, number in enumerate(self.numbers)
        }
        holder = open_node(lookup(tree, first.path.parent)[1])
        if holder and holder.is_sequence and len(holder.children) == len(stack) > 1:
            return surgery.graft_all(tree, [(first.path.parent, holder.build(nodes))], replace=True)
        new = {self.layers.fill(first.captures | {counter: n}): node for n, node in nodes.items()}
        spare = [match.path for n, match in stack.items() if int(n) not in nodes]
        return surgery.remove(surgery.graft_all(tree, new.items(), replace=True), spare)
