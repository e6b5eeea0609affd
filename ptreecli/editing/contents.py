"""Edits of contents: the tree changes, and each kind of companion follows by its own method."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ptreecli.editing.datasets import Labels
from ptreecli.editing.tracing import Move, trace
from ptreecli.formats.contents import Contents, named_in
from ptreecli.formats.folder.layout import ModelFiles
from ptreecli.formats.orbax.items import Items
from ptreecli.formats.torch.nesting import Dictionaries
from ptreecli.lazy.ties import update_ties
from ptreecli.tree import surgery
from ptreecli.tree.paths import Path

_FOLLOWERS = (ModelFiles(), Items(), Dictionaries(), Labels())


def subtree(contents: Contents, text: str) -> Contents:
    root = Path.parse(contents.within(text))
    part = with_ties(contents, surgery.subtree(contents.tree, root)).replace(is_part=bool(root))
    for follower in _FOLLOWERS:
        part = follower.below(part, root)
    return part


def edited(contents: Contents, tree: Any) -> tuple[Contents, list[Move]]:
    """`contents` with a tree that edits have made of its own, and what they have moved."""
    result = contents.with_tree(tree)
    moves = trace(contents.leaves, result.leaves)
    result = with_ties(contents, tree, result)
    for follower in _FOLLOWERS:
        pairs = ((old[0].path, new.path) for old, new in moves if len(old) == 1 and new)
        result = follower.moved(result, pairs)
    return result, moves


def with_ties(contents: Contents, tree: Any, result: Contents | None = None) -> Contents:
    """`contents` with `tree`, in which each tie names the path that its partner has now."""
    result = result or contents.with_tree(tree)
    is_tied = any(leaf.facts.tie for _, leaf in contents.arrays)
    return result.with_tree(update_ties(contents.tree, tree)) if is_tied else result


def joined(tree: Any, inputs: Sequence[Contents]) -> Contents:
    """What a merge has made of `inputs`. Later metadata wins."""
    result = inputs[0].with_tree(tree)
    if len(inputs) == 1:
        return result
    # What all leave out for one reason, as each step of a run does, is named once.
    shared = set(inputs[0].left_out).intersection(*[each.left_out for each in inputs])
    own = [named_in(each, lost) for each in inputs for lost in each.left_out if lost not in shared]
    result = result.replace(
        metadata={name: value for each in inputs for name, value in each.metadata.items()},
        left_out=[*sorted(shared), *own],
        sources=[source for each in inputs for source in each.sources],
    )
    for follower in _FOLLOWERS:
        result = follower.joined(result, inputs)
    return result
