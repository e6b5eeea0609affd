"""One model has both names of a tied weight in a PyTorch file, and just one in safetensors. And
one fine-tune may have untied what another has not. Jobs on several of them line those up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import CONFIG
from ptreecli.lazy.leaf import ArrayLeaf, arrays_of
from ptreecli.lazy.ties import true_ties
from ptreecli.models.consistency import embeddings
from ptreecli.models.parameters import Parameters
from ptreecli.tree import surgery
from ptreecli.tree.paths import Path


def with_heads(inputs: Sequence[Contents]) -> list[Contents]:
    """Where one input stores a head that another's config ties, that one gets its embedding."""
    trees = named_alike([each.tree for each in inputs])
    inputs = [each.with_tree(tree) for each, tree in zip(inputs, trees, strict=True)]
    return [_storing(each, inputs) for each in inputs]


def with_winning_heads(inputs: Sequence[Contents]) -> list[Contents]:
    """An embedding that overwrites another takes its tied head along, however that is stored."""
    result = list(inputs[:1])
    for each in inputs[1:]:
        each, heads = _storing(each, result), dict[str, tuple[Path, ArrayLeaf]]()
        for earlier in result:
            heads = {name: head for name, head in heads.items() if name not in earlier.named}
            for path, source in _stored_twice(earlier):
                if str(path) not in each.named and str(source) in each.named:
                    leaf = each.named[str(source)].annotated(tie=earlier.named[str(path)].facts.tie)
                    heads[str(path)] = path, leaf
        result.append(_grafted(each, [*heads.values()]))
    return result


def _storing(contents: Contents, others: Sequence[Contents]) -> Contents:
    """With the arrays that its loader makes by tying, as far as one of `others` stores them."""
    is_model = CONFIG in contents.files or "gguf" in contents.layout
    lacking = {n for each in others if is_model for n in each.named if n not in contents.named}
    if lacking and CONFIG in contents.files:
        model = Parameters(contents)
        return _grafted(contents, [(model.path(n), x) for n, x in model.unstored() if n in lacking])
    head, table = "output.weight", contents.named.get("token_embd.weight")
    # llama.cpp ties where the file has no head. A part of a file may have left its head behind.
    is_part = head in contents.unedited.named or "stale" in contents.layout.get("gguf", ())
    is_tied = table is not None and head in lacking and not is_part
    return _grafted(contents, [(Path.dotted(head), table)] if is_tied else [])


def _stored_twice(contents: Contents) -> list[tuple[Path, Path]]:
    """Each tied head with its embedding."""
    if CONFIG not in contents.files:
        return [x for x in _tied_pairs(contents.arrays) if str(x[1]) in embeddings(contents.named)]
    model = Parameters(contents)
    stored = {name: model.loaded[name][0].stored for name in model.loaded}
    paths = {name: model.path(each) for name, each in stored.items() if each in model.stored}
    pairs = [(a, b) for a, b in model.ties.items() if a in paths and b in paths]
    return [(paths[a], paths[b]) for a, b in pairs if model.owner(a) == b]


def _grafted(contents: Contents, grafts: Sequence[tuple[Path, Any]]) -> Contents:
    return contents.with_tree(surgery.graft_all(contents.tree, grafts)) if grafts else contents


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
