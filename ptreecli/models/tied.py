"""One model has both names of a tied weight in a PyTorch file, and just one in safetensors. And
one fine-tune may have untied what another has not. Jobs on several of them line those up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import CONFIG
from ptreecli.lazy.leaf import ArrayLeaf, arrays_of
from ptreecli.lazy.ties import true_ties
from ptreecli.models.parameters import Parameters
from ptreecli.tree import surgery
from ptreecli.tree.paths import Path


def with_heads(inputs: Sequence[Contents]) -> list[Contents]:
    """Where one input stores a head that another's config ties, that one gets its embedding."""
    trees = named_alike([each.tree for each in inputs])
    inputs = [each.with_tree(tree) for each, tree in zip(inputs, trees, strict=True)]
    if all(CONFIG not in each.files for each in inputs):
        return inputs
    names = [set(each.named) for each in inputs]
    for n, each in enumerate(inputs):
        if (lacking := set().union(*names) - names[n]) and CONFIG in each.files:
            model = Parameters(each)
            tied = [(model.path(name), leaf) for name, leaf in model.unstored() if name in lacking]
            inputs[n] = each.with_tree(surgery.graft_all(each.tree, tied)) if tied else each
    return inputs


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
