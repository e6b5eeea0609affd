"""Makes one subtree of several alike, or several of one, and puts them in their places."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ptreecli.editing import arrays as views
from ptreecli.errors import MismatchError, UsageError, blaming
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.memory import as_leaf
from ptreecli.tree import surgery
from ptreecli.tree.branches import lookup, open_node
from ptreecli.tree.fitting import Fit
from ptreecli.tree.nodes import describe
from ptreecli.tree.paths import ROOT, Path
from ptreecli.tree.patterns import Match
from ptreecli.tree.stored import leaves, map_leaves
from ptreecli.tree.values import has_dtype

_ALIKE = "All parts must hold the same leaves. Drop the odd ones, or narrow the pattern."


def join(
    parts: Sequence[Match], combine: Callable[[Sequence[ArrayLeaf]], ArrayLeaf], axis: int | None
) -> Any:
    """One subtree, each of whose arrays combines those of `parts`, which may differ on `axis`.

    What is not an array must be equal in all of them, and is kept once.
    """
    first = parts[0]
    found = [_counterparts(first, other) for other in parts[1:]]

    def visit(path: Path, leaf: Any) -> Any:
        others = [each.get(path) for each in found]
        for part, other in zip(parts[1:], others, strict=True):
            with blaming(_below(first, path)):
                fits = _fit_together(leaf, other, axis)
            if not fits:
                theirs = f"{_below(first, path).quoted()} is {describe(leaf)}"
                raise UsageError(f"is {describe(other)}, but {theirs}", path=_below(part, path))
        if not has_dtype(leaf):
            return leaf
        with blaming(_below(first, path)):
            return views.derive([leaf, *others], lambda *arrays: [combine(arrays)])[0]

    return map_leaves(first.node, visit)


def divide(whole: Match, cut: Callable[[ArrayLeaf], Sequence[ArrayLeaf]]) -> list[Any]:
    """A subtree for each piece that `cut` makes of the arrays. Each gets all other leaves."""
    pieces: dict[Path, list[Any]] = {}
    for path, leaf in leaves(whole.node):
        if has_dtype(leaf):
            with blaming(_below(whole, path)):
                pieces[path] = views.derive([leaf], cut)
    if not pieces:
        raise UsageError("holds no array", path=whole.path)
    first = next(iter(pieces))
    count = len(pieces[first])
    for path, each in pieces.items():
        if len(each) != count:
            message = f"has {len(each)} layers, but {_below(whole, first).quoted()} has {count}"
            raise UsageError(message, path=_below(whole, path))

    def part(place: int) -> Any:
        return map_leaves(whole.node, lambda at, leaf: pieces[at][place] if at in pieces else leaf)

    return [part(place) for place in range(count)]


def exchange(tree: Any, old: Iterable[Match], new: Sequence[tuple[Path, Any]]) -> Any:
    """`tree` without the nodes `old`, and with the nodes `new`, whose leaves need free places."""
    rest = surgery.remove(tree, [match.path for match in old])
    if [path for path, _ in new] == [ROOT] and not _children(rest):
        return new[0][1]
    return surgery.graft_all(rest, [graft for each in new for graft in _spread(rest, *each)])


def _spread(tree: Any, path: Path, node: Any) -> Iterator[tuple[Path, Any]]:
    """A container that arrives where there is one already adds its members to it."""
    if not _children(node) or open_node(lookup(tree, path)[1]) is None:
        yield path, node
        return
    for key, child in _children(node).items():
        yield from _spread(tree, path / key, child)


def _children(node: Any) -> dict[Any, Any]:
    branch = open_node(node)
    return branch.children if branch else {}


def _below(match: Match, path: Path) -> Path:
    return Path.of(match.path.keys + path.keys)


def _counterparts(first: Match, other: Match) -> dict[Path, Any]:
    """The leaves of `other`, by their paths within `first`."""
    try:
        fit = Fit(first.node, other.node, strict=False)
    except MismatchError as error:
        message = f"is {error.second}, but {_below(first, error.path).quoted()} is {error.first}"
        raise UsageError(message, path=_below(other, error.path), hint=_ALIKE) from None
    for has, lacks, alone in ((first, other, fit.missing), (other, first, fit.extra)):
        for path, _ in alone:
            message = f"is missing, although there is {_below(has, path).quoted()}"
            raise UsageError(message, path=_below(lacks, path), hint=_ALIKE)
    return {path: leaf for path, _, leaf in fit.pairs}


def _fit_together(first: Any, second: Any, axis: int | None) -> bool:
    if has_dtype(first) and has_dtype(second):
        return views.can_join(as_leaf(first), as_leaf(second), axis)
    return type(first) is type(second) and repr(first) == repr(second)
