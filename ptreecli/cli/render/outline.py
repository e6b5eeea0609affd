"""A tree folded to fit a screen: repeated layers stand once, and chains of single keys join."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.tree import layers
from ptreecli.tree.branches import open_node
from ptreecli.tree.nodes import Opaque, unnoted, variant_of
from ptreecli.tree.paths import ROOT, Key, Path, natural_key, quote


class Outline(NamedTuple):
    """`copies` like nodes, of which the first lies at `path`. The totals are those of one."""

    label: str
    path: Path
    node: Any
    children: Sequence[Outline]
    arrays: int
    nbytes: int
    form: Hashable  # Equal for nodes that would look alike.
    copies: int = 1
    values: int = 0  # Its leaves, if none of them is an array or unread.


def outline(node: Any, path: Path = ROOT) -> Outline:
    label, branch = quote(path.keys[-1]) if path else "", open_node(node)
    if branch is None or not branch.children:
        leaf = unnoted(node)
        if not isinstance(leaf, ArrayLeaf):
            return Outline(label, path, node, (), 0, 0, repr(node), 1, not isinstance(leaf, Opaque))
        form = (leaf.element, leaf.shape, leaf.fixed, *leaf.facts.notes.items(), *variant_of(node))
        # A 0-d array shows its value, and one must not stand for the others.
        return Outline(label, path, node, (), 1, leaf.nbytes, form if leaf.shape else path)
    keys: Iterable[Key] = branch.children
    if branch.kind in ("dict", "names"):
        keys = sorted(keys, key=_order)
    children = [outline(branch.children[key], path / key) for key in keys]
    arrays, nbytes = sum(c.arrays for c in children), sum(c.nbytes for c in children)
    form = (variant_of(node), *[(child.label, child.form) for child in children])
    values = sum(c.values for c in children) if all(c.values for c in children) else 0
    return Outline(label, path, node, _folded(children), arrays, nbytes, form, 1, values)


@functools.lru_cache(maxsize=1024)  # Layers repeat their keys.
def _order(key: Key) -> tuple[Any, ...]:
    return natural_key(Path.of((key,)))


def _folded(children: list[Outline]) -> list[Outline]:
    folds = layers.fold((Path.of(child.path.keys[-1:]), child.form, child) for child in children)
    return [each.members[0]._replace(label=each.label, copies=len(each.members)) for each in folds]
