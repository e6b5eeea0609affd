"""Edits of single arrays. Each checks its arguments, and gives lazy leaves that move no data."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from ptreecli.arrays.facts import Kept
from ptreecli.arrays.windows import Shape
from ptreecli.errors import UsageError
from ptreecli.frameworks.table import in_framework_of
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.memory import as_leaf
from ptreecli.lazy.transposed import TransposedArray
from ptreecli.lazy.views import JoinedArray, ReshapedArray, SlicedArray
from ptreecli.tree.values import describe_value, is_prng_key


def derive(arrays: Sequence[Any], edit: Callable[..., Sequence[ArrayLeaf]]) -> list[Any]:
    """`edit(*arrays)`. If all of them are in memory, so are the results."""
    for array in arrays:
        if is_prng_key(array) or not hasattr(array, "__array__"):
            raise UsageError(f"{describe_value(array)} has no plain elements to edit")
    views = edit(*map(as_leaf, arrays))
    if any(isinstance(array, ArrayLeaf) for array in arrays):
        return list(views)
    return [in_framework_of(arrays[0], view.read()) for view in views]


def transposed(leaf: ArrayLeaf, axes: Sequence[int] | None) -> ArrayLeaf:
    if axes is None and leaf.ndim != 2:
        hint = "Give its axes in their new order, or narrow the pattern."
        raise UsageError(f"{leaf.signature} is not a matrix", hint=hint)
    axes = (1, 0) if axes is None else axes
    order = [axis + leaf.ndim if axis < 0 else axis for axis in axes]
    if sorted(order) != list(range(leaf.ndim)):
        raise UsageError(f"{list(axes)} is not an order of the axes of {leaf.signature}")
    if order == sorted(order):
        return leaf
    return with_facts(TransposedArray(leaf, order), order, order[-1] == leaf.ndim - 1)


def reshaped(leaf: ArrayLeaf, shape: Sequence[int]) -> ArrayLeaf:
    full = completed_shape(shape, leaf.size)
    if full is None:
        raise UsageError(f"{leaf.signature} does not fit the shape {list(shape)}")
    if full == leaf.shape:
        return leaf
    return with_facts(ReshapedArray(leaf, full), [None] * len(full), full[-1:] == leaf.shape[-1:])


def completed_shape(shape: Sequence[int], size: int) -> Shape | None:
    """`shape` with its -1 worked out, if it can hold exactly `size` elements."""
    known = [extent for extent in shape if extent != -1]
    if min(known, default=0) < 0 or len(shape) - len(known) > bool(math.prod(known)):
        return None
    full = tuple([size // math.prod(known) if extent == -1 else extent for extent in shape])
    return full if math.prod(full) == size else None


def split(leaf: ArrayLeaf, count: int, axis: int, sizes: Sequence[int] | None) -> list[ArrayLeaf]:
    axis = _axis(axis, leaf)
    extent = leaf.shape[axis]
    full = _completed_sizes(sizes or [extent // count] * count, extent)
    if sum(full) != extent or min(full) < 0:
        parts = f"{count} equal parts" if sizes is None else f"parts of {list(sizes)}"
        raise UsageError(f"axis {axis} of {leaf.signature} cannot be cut into {parts}")
    edges = itertools.pairwise([0, *itertools.accumulate(full)])
    return [_picked(leaf, axis, range(start, stop)) for start, stop in edges]


def concatenated(parts: Sequence[ArrayLeaf], axis: int, sizes: Sequence[int] | None) -> ArrayLeaf:
    axis = _axis(axis, parts[0])
    found = [part.shape[axis] for part in parts]
    if sizes is not None and _completed_sizes(sizes, sum(found)) != found:
        raise UsageError(f"the parts have the sizes {found} on axis {axis}, not {list(sizes)}")
    return with_facts(JoinedArray(parts, axis), None, axis < parts[0].ndim - 1)


def stacked(parts: Sequence[ArrayLeaf], axis: int) -> ArrayLeaf:
    axis, shape = _axis(axis, parts[0], added=1), parts[0].shape
    layers = [reshaped(part, (*shape[:axis], 1, *shape[axis:])) for part in parts]
    return concatenated(layers, axis, None)


def unstacked(leaf: ArrayLeaf, axis: int) -> list[ArrayLeaf]:
    axis = _axis(axis, leaf)
    if not leaf.shape[axis]:
        raise UsageError(f"{leaf.signature} has no layers on axis {axis}")
    is_joined = isinstance(leaf, JoinedArray) and leaf.axis == axis
    if is_joined and all(part.shape[axis] == 1 for part in leaf.inputs):
        # So each layer comes from its own part, and not from all of the stack.
        return [_picked(part, axis, 0).annotated(fixed=leaf.fixed) for part in leaf.inputs]
    # Slices of an inner axis would each take a pass over the array. They share one transpose.
    whole = transposed(leaf, [axis, *[other for other in range(leaf.ndim) if other != axis]])
    return [_picked(whole, 0, index) for index in range(whole.shape[0])]


def can_join(first: ArrayLeaf, second: ArrayLeaf, free_axis: int | None) -> bool:
    """Whether they agree in dtype and shape, but for the extent of `free_axis`."""
    free = None if free_axis is None else _axis(free_axis, first)
    shapes = [[n for axis, n in enumerate(each.shape) if axis != free] for each in (first, second)]
    return (first.element, first.ndim, shapes[0]) == (second.element, second.ndim, shapes[1])


def _axis(axis: int, leaf: ArrayLeaf, added: int = 0) -> int:
    rank = leaf.ndim + added
    if not -rank <= axis < rank:
        raise UsageError(f"axis {axis} is out of range for {leaf.signature}")
    return axis % rank


def _completed_sizes(sizes: Sequence[int], total: int) -> list[int]:
    if list(sizes).count(-1) != 1:
        return list(sizes)
    return [total - sum(sizes) - 1 if size == -1 else size for size in sizes]


def _picked(leaf: ArrayLeaf, axis: int, pick: range | int) -> ArrayLeaf:
    picks = [pick if other == axis else range(n) for other, n in enumerate(leaf.shape)]
    return sliced(leaf, picks)


def sliced(leaf: ArrayLeaf, picks: Sequence[range | int]) -> ArrayLeaf:
    axes = [axis for axis, pick in enumerate(picks) if isinstance(pick, range)]
    return with_facts(SlicedArray(leaf, picks), axes, picks[-1] == range(leaf.shape[-1]))


def with_facts(
    view: ArrayLeaf, axes: Sequence[int | None] | None, keeps_last_axis: bool
) -> ArrayLeaf:
    """`view` rearranges the elements of its inputs."""
    kept: list[Kept] = ["bits", "values", "last axis"] if keeps_last_axis else ["bits", "values"]
    first, *others = [leaf.facts for leaf in view.inputs]
    view.facts = first.shared_with(others).after(kept, axes)
    # Quantised numbers stay so, but no longer stand for the shape in `Q4_K[4096, 1024]`.
    for encoding in filter(None, [leaf.facts.encoding for leaf in view.inputs]):
        view.facts = view.facts._replace(encoding=re.sub(r"\[.*", "[edited]", encoding))
    return view
