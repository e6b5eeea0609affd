"""One model has both names of a tied weight in a PyTorch file, and just one in safetensors. Jobs
must not treat the two differently in silence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ptreecli.lazy.leaf import ArrayLeaf, arrays_of
from ptreecli.lazy.ties import true_ties
from ptreecli.tree import surgery
from ptreecli.tree.paths import Path


def named_alike(trees: Sequence[Any]) -> list[Any]:
    """The trees, with the same names for what any of them ties.

    A tree with one name of such a pair gains the other. But a name that the first tree lacks goes,
    if it is only a second name everywhere.
    """
    pairs = [_tied_pairs(arrays_of(tree)) for tree in trees]
    trees = list(trees)
    for pair in dict.fromkeys(pair for each in pairs for pair in each):
        arrays = [dict(arrays_of(tree)) for tree in trees]
        for name, other in (pair, pair[::-1]):
            lacking = [n for n, each in enumerate(arrays) if name not in each and other in each]
            having = [n for n, each in enumerate(arrays) if name in each]
            if 0 in lacking and all({pair, pair[::-1]} & {*pairs[n]} for n in having):
                for n in having:
                    trees[n] = surgery.remove(trees[n], [name])
            else:
                for n in lacking:
                    trees[n] = surgery.graft_all(trees[n], [(name, arrays[n][other])])
    return trees


def _tied_pairs(arrays: Sequence[tuple[Path, ArrayLeaf]]) -> list[tuple[Path, Path]]:
    if not any(leaf.facts.tie for _, leaf in arrays):
        return []
    paths: dict[ArrayLeaf, Path] = {leaf: path for path, leaf in arrays}
    return [(paths[leaf], paths[partner]) for leaf, partner in true_ties(arrays).items()]
