"""Tied weights: a leaf's note that it is the same array as the one at another path."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ptreecli.arrays import windows
from ptreecli.arrays.windows import Window
from ptreecli.lazy.leaf import ArrayLeaf, arrays_of, uncast
from ptreecli.lazy.scratch import Scratch
from ptreecli.tree.paths import Path
from ptreecli.tree.stored import map_leaves


def update_ties(before: Any, after: Any) -> Any:
    """`after`, in which each tie names the path that its partner has now, or is gone with it.

    Two arrays that were cast to one dtype stay tied.
    """
    if not arrays_of(after, _tie_of):
        return after
    paths = {(uncast(leaf), leaf.element): path.quoted() for path, leaf in arrays_of(after)}
    partners = {path.quoted(): uncast(leaf) for path, leaf in arrays_of(before)}

    def update(_: Path, leaf: Any) -> Any:
        if not isinstance(leaf, ArrayLeaf) or not (tie := _tie_of(leaf)):
            return leaf
        moved = paths.get((partners[tie], leaf.element)) if tie in partners else None
        return leaf if moved == leaf.facts.tie else leaf.annotated(tie=moved)

    return map_leaves(after, update)


def _tie_of(leaf: ArrayLeaf) -> str | None:
    return leaf.facts.tie or uncast(leaf).facts.tie


def true_ties(arrays: Sequence[tuple[Path, ArrayLeaf]]) -> dict[ArrayLeaf, ArrayLeaf]:
    """The partner of each tied array, for a writer that stores the two once. A note may be stale,
    as after a merge that replaced one of them, so it counts only if the values bear it out."""
    untied = {path.quoted(): leaf for path, leaf in arrays if not leaf.facts.tie}
    pairs = [(leaf, untied.get(leaf.facts.tie)) for _, leaf in arrays if leaf.facts.tie]
    return {leaf: partner for leaf, partner in pairs if partner and are_equal(leaf, partner)}


def are_equal(first: ArrayLeaf, second: ArrayLeaf, window: Window | None = None) -> bool:
    """Bit for bit. Unless both are made of the same stored bytes, this reads up to a difference."""
    if first.signature != second.signature or _are_made_alike(first, second):
        return first.signature == second.signature
    window = window or windows.whole(first.shape)
    with Scratch() as one, Scratch() as other:
        pairs = zip(first.blocks(window, one), second.blocks(window, other), strict=True)
        return all(a.tobytes() == b.tobytes() for (_, a), (_, b) in pairs)


def _are_made_alike(first: ArrayLeaf, second: ArrayLeaf) -> bool:
    one, other = ((type(x), x.signature, x.fingerprint(), len(x.inputs)) for x in (first, second))
    return one == other and all(map(_are_made_alike, first.inputs, second.inputs))
