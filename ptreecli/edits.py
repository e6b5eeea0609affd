"""Edits as functions from trees to trees. None of them changes its input.

The lazy arrays of `ptreecli.open(path).tree` stay lazy, so that `ptreecli.save` streams the result.
PyTorch's tensors give tensors, and other arrays in memory numpy's. Leaves that are not edited, or
only moved, stay the same objects. A pattern is a string or a tuple of keys, and takes in all that
lies below a match; where several are allowed, they come in a list.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ptreecli.arrays.const import Const
from ptreecli.arrays.dtypes import element_type
from ptreecli.editing import quantized
from ptreecli.editing.arithmetic import methods
from ptreecli.editing.assign import Set, Typed
from ptreecli.editing.casting import Cast
from ptreecli.editing.edit import Edit
from ptreecli.editing.joining import Concat, Split, Stack, Unstack
from ptreecli.editing.naming import Drop, Rename, Select
from ptreecli.editing.recipe import run
from ptreecli.editing.recipe_file import read_recipe
from ptreecli.editing.resizing import Pad, PickLayers, Slice
from ptreecli.editing.shaping import Reshape, Transpose
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.frameworks.table import in_framework_of
from ptreecli.lazy.leaf import ArrayLeaf, arrays_of
from ptreecli.lazy.memory import as_leaf
from ptreecli.lazy.ties import update_ties
from ptreecli.models import tuned
from ptreecli.quantization.settings import Settings
from ptreecli.tree.branches import open_node
from ptreecli.tree.nodes import Names
from ptreecli.tree.patterns import Pattern, PatternLike
from ptreecli.tree.stored import map_leaves
from ptreecli.tree.surgery import across_dots
from ptreecli.tree.values import is_array

__all__ = [
    "apply_recipe",
    "cast",
    "combine",
    "concat",
    "dequantize",
    "drop",
    "fold_lora",
    "pad",
    "pick_layers",
    "rename",
    "reshape",
    "select",
    "set",
    "slice",
    "split",
    "stack",
    "transpose",
    "unstack",
]


def select(tree: Any, patterns: PatternLike | list[PatternLike]) -> Any:
    """Only what the patterns match."""
    return _apply(tree, Select(_parsed(patterns)))


def drop(tree: Any, patterns: PatternLike | list[PatternLike]) -> Any:
    """All but what the patterns match."""
    return _apply(tree, Drop(_parsed(patterns)))


def rename(tree: Any, pattern: PatternLike, to: PatternLike) -> Any:
    """Move each match to the path that `to` spells with its captures."""
    return _apply(tree, Rename(Pattern.parse(pattern), Pattern.parse(to)))


def cast(tree: Any, dtype: Any, patterns: PatternLike | list[PatternLike] | None = None) -> Any:
    """Cast the weights or, with patterns, all the arrays that they match."""
    covered = [None] if patterns is None else _parsed(patterns)
    return _apply(tree, Cast([(pattern, element_type(dtype)) for pattern in covered]))


def set(tree: Any, path: PatternLike, value: Any) -> Any:
    """Put `value` at `path`. A Python number takes the type of the scalar that it replaces, and
    must fit it; anything else is stored as it is."""
    if isinstance(value, Const):
        value = value.to_array()
    is_number = type(value) in (bool, int, float)
    return _apply(tree, Set(Pattern.parse(path), Typed(repr(value)) if is_number else value))


def transpose(
    tree: Any, patterns: PatternLike | list[PatternLike], axes: Sequence[int] | None = None
) -> Any:
    """Reorder axes as numpy does. Without `axes`, the arrays must be matrices."""
    return _apply(tree, Transpose(_parsed(patterns), axes))


def reshape(tree: Any, patterns: PatternLike | list[PatternLike], shape: Sequence[int]) -> Any:
    """Reshape in C order. One extent may be -1."""
    return _apply(tree, Reshape(_parsed(patterns), tuple(shape)))


def slice(tree: Any, patterns: PatternLike | list[PatternLike], slices: str) -> Any:
    """Keep a part of each array. `slices` is an index as numpy spells it: `":100,::2"`."""
    return _apply(tree, Slice(_parsed(patterns), slices))


def pad(
    tree: Any,
    patterns: PatternLike | list[PatternLike],
    shape: Sequence[int | None],
    fill: str = "zeros",
) -> Any:
    """Grow each array to `shape`, where None keeps an axis, with `"zeros"` or with the `"mean"`."""
    return _apply(tree, Pad(_parsed(patterns), tuple(shape), fill))


def pick_layers(tree: Any, pattern: PatternLike, numbers: Sequence[int]) -> Any:
    """Pick, repeat and renumber layers: `pick_layers(tree, "layers.{i}", [0, 1, 1, 4])`."""
    return _apply(tree, PickLayers(Pattern.parse(pattern), list(numbers)))


def split(
    tree: Any,
    pattern: PatternLike,
    to: Sequence[PatternLike],
    *,
    axis: int = 0,
    sizes: Sequence[int] | None = None,
) -> Any:
    """Cut each match into the parts `to`, which are equal unless `sizes` says otherwise."""
    return _apply(tree, Split(_each_parsed(to), Pattern.parse(pattern), axis, sizes))


def concat(tree: Any, patterns: Sequence[PatternLike], to: PatternLike, *, axis: int = 0) -> Any:
    """Join the matches that have the same captures, in the order of the patterns."""
    return _apply(tree, Concat(_each_parsed(patterns), Pattern.parse(to), axis))


def stack(
    tree: Any, pattern: PatternLike, to: PatternLike, *, axis: int = 0, start: int = 0
) -> Any:
    """Stack layers on a new axis, in numeric order: `stack(tree, "layers.{i}", "layers")`."""
    return _apply(tree, Stack(Pattern.parse(pattern), Pattern.parse(to), axis, start))


def unstack(
    tree: Any, pattern: PatternLike, to: PatternLike, *, axis: int = 0, start: int = 0
) -> Any:
    """Make a layer of each index of an axis: `unstack(tree, "layers", "layers.{i}")`."""
    return _apply(tree, Unstack(Pattern.parse(to), Pattern.parse(pattern), axis, start))


def combine(
    trees: Sequence[Any],
    method: str = "average",
    *,
    base: Any = None,
    weights: Sequence[float] | None = None,
    density: float | Sequence[float] | None = None,
    seed: int | None = None,
) -> Any:
    """Merge the weights of trees that are alike: by `average` or `slerp`, or with a `base` by
    `task`, `ties`, `dare` or `dare-ties`. Other leaves come from the base, else from the last."""
    checked = methods.Method.checked(method, len(trees), base is not None, weights, density, seed)
    checked.check_base(base is not None)
    named = {"the base": base} if base is not None else {}
    named |= {f"tree {n}": tree for n, tree in enumerate(trees)}
    return _on_leaves(
        lambda *lazy: methods.combine([*map(methods.Input, named, lazy)], checked).tree,
        *named.values(),
    )


def fold_lora(
    tree: Any, adapter: Checkpoint, scale: float = 1.0, *, config: Mapping[str, Any] | None = None
) -> Any:
    """Add a LoRA adapter, from `ptreecli.open`, to its base. `config` is the base's config.json,
    which says what model it is."""
    return _on_leaves(lambda lazy: tuned.fold_tree(lazy, adapter, scale, config), tree)


def dequantize(
    tree: Any, dtype: Any = "float32", *, quantization_config: Mapping[str, Any] | None = None
) -> Any:
    """Turn quantised weights into `dtype`, and drop their scales. `quantization_config` is that of
    the model's config, which GPTQ, AWQ and MLX need."""
    settings = Settings([quantization_config] if quantization_config else [])

    def plain(lazy: Any) -> Any:
        layers = quantized.layers_of(arrays := arrays_of(lazy), settings)
        quantized.check_understood(arrays, layers, settings)
        return quantized.dequantize(lazy, layers, settings, element_type(dtype))

    return _on_leaves(plain, tree)


def apply_recipe(tree: Any, file: str | os.PathLike[str], *, reverse: bool = False) -> Any:
    """Run the steps of a TOML recipe or, with `reverse`, undo them."""
    steps = read_recipe(file, reverse=reverse)
    if not reverse:  # Nobody is there to be told that a step could not be undone.
        steps = [step._replace(opposite=None) for step in steps]
    return _finished(tree, run(tree, steps).tree)


def _parsed(patterns: PatternLike | list[PatternLike]) -> list[Pattern]:
    return _each_parsed(patterns) if isinstance(patterns, list) else [Pattern.parse(patterns)]


def _each_parsed(patterns: Sequence[PatternLike]) -> list[Pattern]:
    return [Pattern.parse(each) for each in ([patterns] if isinstance(patterns, str) else patterns)]


def _apply(tree: Any, edit: Edit) -> Any:
    return _finished(tree, across_dots(edit.apply, tree), is_part=isinstance(edit, Select))


def _on_leaves(edit: Callable[..., Any], *trees: Any) -> Any:
    """For the edits that work on lazy arrays only."""
    originals: dict[ArrayLeaf, Any] = {}

    def enter(_: Any, value: Any) -> Any:
        if isinstance(value, ArrayLeaf) or not is_array(value):
            return value
        originals[leaf := as_leaf(value)] = value
        return leaf

    def leave(_: Any, leaf: Any) -> Any:
        if not isinstance(leaf, ArrayLeaf):
            return leaf
        if leaf in originals:
            return originals[leaf]
        return leaf if is_lazy else in_framework_of(next(iter(originals.values())), leaf.read())

    is_lazy = any(map(arrays_of, trees))
    edited = map_leaves(edit(*[map_leaves(tree, enter) for tree in trees]), leave)
    return edited if is_lazy else _with_dicts(edited)


def _finished(before: Any, after: Any, *, is_part: bool = False) -> Any:
    if arrays := arrays_of(before):
        return update_ties(before, quantized.together(arrays, after, is_part=is_part))
    return _with_dicts(after)


def _with_dicts(node: Any) -> Any:
    """New containers are of no kind yet. In a user's tree they are dicts, which JAX looks into."""
    branch = open_node(node)
    if branch is None:
        return node
    children = {key: _with_dicts(child) for key, child in branch.children.items()}
    if isinstance(node, Names):
        return children
    same = all(children[key] is child for key, child in branch.children.items())
    return node if same else branch.rebuild(children)
