"""Taking stored trees apart and putting them together. No function changes its input."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ptreecli.errors import UsageError
from ptreecli.tree.branches import Branch, leaf_nodes, lookup, open_node
from ptreecli.tree.nodes import ABSENT, Names, describe, variant_of
from ptreecli.tree.paths import ROOT, Key, Path, PathLike, as_number, find_key
from ptreecli.tree.patterns import NoMatchError, Pattern, PatternLike, find
from ptreecli.tree.stored import from_names
from ptreecli.tree.values import has_dtype

# Stands where a node was taken out, until the end: so a move within a list leaves it a list.
_GAP: Any = object()


def subtree(tree: Any, path: PathLike) -> Any:
    """The node at `path`. That may lead into the dotted names of a state dict."""
    path = Path.parse(path)
    reached, node = lookup(tree, path)
    if node is not ABSENT:
        return node
    holder, rest = open_node(lookup(tree, reached.parent)[1]), path.keys[len(reached) - 1 :]
    members, name = holder.children if holder else {}, ".".join(map(str, rest))
    below = {
        key[len(name) + 1 :]: member
        for key, member in members.items()
        if isinstance(key, str) and key.startswith(f"{name}.")
    }
    return members[name] if name in members else below or _existing(tree, path, {})


def select(tree: Any, patterns: Iterable[PatternLike]) -> Any:
    """Only what the patterns match. Some members of a list become a dict with integer keys."""
    return _finished(_take_out(tree, _trie(_matched(tree, patterns)), keep=True), tree)


def drop(tree: Any, patterns: Iterable[PatternLike]) -> Any:
    """All but what the patterns match. A container that loses all its members goes too."""
    return _finished(_take_out(tree, _trie(_matched(tree, patterns))), tree)


def remove(tree: Any, paths: Iterable[PathLike]) -> Any:
    """As `drop`, for exact paths."""
    opened: dict[tuple[Key, ...], Branch | None] = {}
    exact = [_existing(tree, path, opened)[0] for path in paths]
    return _finished(_take_out(tree, _trie(exact)), tree)


def graft_all(tree: Any, nodes: Iterable[tuple[PathLike, Any]], replace: bool = False) -> Any:
    """`tree` with each node at its path, which must be free unless `replace` is set. Containers
    that are missing become `Names`."""
    grafts = [_Graft(Path.parse(path).keys, node, None) for path, node in nodes]
    return _insert(ROOT, tree, ROOT, grafts, replace)


def rename(tree: Any, source: PatternLike, target: PatternLike) -> Any:
    """Move every match of `source` to `target`, filled with its captures, all at once.

    Subtrees that arrive at one path are joined; two leaves are refused.
    """
    target, matches = Pattern.parse(target), find(tree, source)
    grafts = [_Graft(target.fill(m.captures).keys, m.node, m.path) for m in matches]
    rest = _take_out(tree, _trie([match.path for match in matches]))
    return _finished(_insert(ROOT, rest, ROOT, grafts, False), tree)


def split_keys(node: Any) -> Any:
    """With the keys of each dictionary of arrays split at their dots; itself if there are none."""
    branch = open_node(node)
    if branch is None:
        return node
    children = {key: split_keys(child) for key, child in branch.children.items()}
    named = {key: child for key, child in children.items() if isinstance(key, str)}
    if len(named) == len(children) and any("." in key and has_dtype(named[key]) for key in named):
        return from_names(named)
    is_same = all(children[key] is child for key, child in branch.children.items())
    return node if is_same else branch.rebuild(children)


def across_dots(edit: Callable[[Any], Any], tree: Any) -> Any:
    """`edit(tree)`, with the keys split if a pattern matches nothing otherwise. They stay split
    only if the edit makes new names. So patterns lead into a state dict that was saved whole."""
    try:
        return edit(tree)
    except NoMatchError:
        if (split := split_keys(tree)) is tree:
            raise
    edited = edit(split)
    before = dict(leaf_nodes(ROOT, tree))
    paths = {str(path): path for path in before}
    after = {str(path): leaf for path, leaf in leaf_nodes(ROOT, edited)}
    if len(paths) < len(before) or not after.keys() <= paths.keys():
        return edited
    changed = [(paths[name], x) for name, x in after.items() if x is not before[paths[name]]]
    gone = [path for name, path in paths.items() if name not in after]
    return remove(graft_all(tree, changed, replace=True), gone)


def _existing(
    tree: Any, path: PathLike, opened: dict[tuple[Key, ...], Branch | None]
) -> tuple[Path, Any]:
    path = Path.parse(path)
    found = lookup(tree, path, opened)
    if found[1] is ABSENT:
        raise UsageError("no such path", path=path, hint=Pattern.parse(path).suggestion(tree))
    return found


def _matched(tree: Any, patterns: Iterable[PatternLike]) -> list[Path]:
    patterns = [patterns] if isinstance(patterns, str) else patterns
    return [match.path for pattern in patterns for match in find(tree, pattern)]


def _trie(paths: Iterable[Path]) -> dict[Key | None, Any]:
    """Nested dicts of keys, with the key None where a path ends."""
    root: dict[Key | None, Any] = {}
    for path in paths:
        level = root
        for key in (*path.keys, None):
            level = level.setdefault(key, {})
    return root


def _take_out(node: Any, trie: dict[Key | None, Any], keep: bool = False) -> Any:
    """Put a gap at each path in `trie`; with `keep`, everywhere else."""
    if None in trie:
        return node if keep else _GAP
    branch = open_node(node) if trie else None
    if branch is None:
        return _GAP if keep else node
    children = branch.children.items()
    return branch.rebuild(
        {key: _take_out(child, trie.get(key, {}), keep) for key, child in children}
    )


def _without_gaps(node: Any) -> Any:
    branch = open_node(node)
    if branch is None or not branch.children:
        return node
    members = {key: _without_gaps(child) for key, child in branch.children.items()}
    if all(members[key] is child and child is not _GAP for key, child in branch.children.items()):
        return node
    kept = {key: child for key, child in members.items() if child is not _GAP}
    if not kept:
        return _GAP
    if branch.is_sequence and len(kept) < len(members):
        branch = branch._replace(build=dict)  # even the first few members keep their numbers
    return branch.rebuild(kept)


def _finished(node: Any, original: Any) -> Any:
    """The tree without its gaps. The root stays, even when it is empty."""
    node = _without_gaps(node)
    if node is not _GAP:
        return node
    branch = open_node(original)
    return branch.build({}) if branch else Names()


class _Graft(NamedTuple):
    """A node on its way to `target`. One that has an `origin` was moved, and may be joined."""

    target: tuple[Key, ...]
    node: Any
    origin: Path | None


def _insert(path: Path, node: Any, origin: Path, grafts: list[_Graft], replace: bool) -> Any:
    """`node`, which came from `origin`, with the grafts whose targets start with `path`."""
    depth = len(path)
    below = [each for each in grafts if len(each.target) > depth]
    for arrival in [each for each in grafts if len(each.target) == depth]:
        if replace or _without_gaps(node) is _GAP:
            node, origin = arrival.node, path if arrival.origin is None else arrival.origin
            continue
        here, there = open_node(node), open_node(arrival.node)
        variants = {variant_of(node), variant_of(arrival.node)} - {()}
        if arrival.origin is None or not here or not there or len(variants) > 1:
            raise _taken(path, node, origin, arrival)
        kept = there if here.kind == "names" else here
        node = kept._replace(reports=here.reports or there.reports).rebuild(here.children)
        below += [
            _Graft((*arrival.target, key), child, arrival.origin / key)
            for key, child in there.children.items()
        ]
    if not below:
        return node

    branch = open_node(Names() if node is _GAP or (replace and node is None) else node)
    if branch is None:
        raise _taken(path, node, origin, below[0])
    # A new key is spelt like its siblings, since JAX cannot sort strings among integers.
    numbered = branch.is_sequence or any(isinstance(key, int) for key in branch.children)
    groups: dict[Key, list[_Graft]] = {}
    for each in below:
        typed = each.target[depth]
        key = find_key(branch.children, typed)
        if key is None:
            key = as_number(typed) if numbered else str(typed)
        groups.setdefault(key, []).append(each)
    children = dict(branch.children)
    for key, group in groups.items():
        children[key] = _insert(path / key, children.get(key, _GAP), origin / key, group, replace)
    return branch.rebuild(children)


def _taken(path: Path, node: Any, origin: Path, arrival: _Graft) -> UsageError:
    target = Path.of(arrival.target)
    if arrival.origin is None:
        inside = "" if len(target) == len(path) else f", so {target.quoted()} cannot lie below it"
        return UsageError(f"the path already holds {describe(node)}{inside}", path=path)
    where = "both end up here" if len(target) == len(path) else "end up here and below it"
    return UsageError(
        f"{origin.quoted()} and {arrival.origin.quoted()} would {where}",
        path=path,
        hint="Drop or rename one of them first.",
    )
