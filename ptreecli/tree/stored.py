"""From any value to a stored tree, and the plain ways to go through one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ptreecli.errors import UsageError
from ptreecli.tree.auto import auto
from ptreecli.tree.branches import open_node
from ptreecli.tree.cursor import (
    Apply,
    Case,
    Cursor,
    Fact,
    Int,
    Kind,
    Length,
    Operation,
    Present,
    Walk,
)
from ptreecli.tree.nodes import ABSENT, Json, Names, Opaque, Record, noted, unnoted
from ptreecli.tree.objects import stored_form
from ptreecli.tree.paths import MAX_DEPTH, Key, Path
from ptreecli.tree.values import is_plain_array, is_python_scalar


def record(walk: Walk, value: Any, store: Callable[[Path, Any, bool], Any]) -> Any:
    """`value` as a stored tree, which keeps the paths, roles and reports that `walk` gives it.

    `store(path, x, fixed)` gives the stored leaf for each visited value other than a Python
    scalar, a `Json` or an `Opaque`.
    """
    recorder = _Recorder(store)
    recorder.run(walk, value)
    return recorder.drafts[()].finish()


def leaves(tree: Any, where: Callable[[Any], object] | None = None) -> list[tuple[Path, Any]]:
    """Everything with nothing below it, in walk order.

    That is arrays, scalars, `Json`, `Opaque`, None, empty containers, and the plain value of a path
    that has reports alone. With `where`, only the leaves for which it holds, which saves the time
    of making the others' paths.
    """
    found: list[tuple[Path, Any]] = []
    path_of = Path.of

    # The same as the walk, but ten times as quick over the groups of arrays that most trees are.
    def add(keys: tuple[Key, ...], node: Any) -> None:
        members = _plain_members(node, keys)
        if members is None:
            auto(Cursor(path_of(keys), lister := _Lister()), node)
            found.extend(each for each in lister.found if where is None or where(each[1]))
            return
        for key, child in members:
            if not is_plain_array(type(child)):
                add((*keys, key), child)
            elif where is None or where(child):
                found.append((path_of((*keys, key)), child))

    add((), tree)
    return found


def map_leaves(tree: Any, f: Callable[[Path, Any], Any]) -> Any:
    """`tree` with `f(path, leaf)` for each array, scalar, `Json` and `Opaque`."""

    def mapped(keys: tuple[Key, ...], node: Any) -> Any:
        if is_plain_array(type(node)):
            return f(Path.of(keys), node)
        members = _plain_members(node, keys)
        if members is None:
            return auto(Cursor(Path.of(keys), Apply(f)), node)
        result = type(node)(node)  # A dictionary keeps its own order.
        for key, child in members:
            result[key] = mapped((*keys, key), child)
        return result

    return mapped((), tree)


def _plain_members(node: Any, keys: tuple[Key, ...]) -> Iterable[tuple[Key, Any]] | None:
    """A mapping's members in walk order, if the walk would do no more than go through them."""
    cls = type(node)
    if cls is Names or cls is Record:
        return node.items() if node and len(keys) < MAX_DEPTH else None
    if cls is dict and len(keys) < MAX_DEPTH and set(map(type, node)) == {str}:
        return sorted(node.items())
    return None


def plain(tree: Any, *, objects: bool = False) -> Any:
    """A stored tree in builtin containers, without its reports. With `objects`, the sets, paths and
    the like that were saved are made again."""
    value = unnoted(tree)
    if (branch := open_node(value)) is not None:
        children = {key: plain(child, objects=objects) for key, child in branch.children.items()}
        value = branch.build(children) if branch.is_sequence else children
    elif isinstance(value, Json):
        value = value.value
    return form.made(value) if objects and (form := stored_form(tree)) else value


def from_names(named: Mapping[str, Any], dot: str = ".") -> Names:
    """Split flat names at their dots, so that each leaf's path prints as its name.

    A name is not split after a part that is a name itself: `a` and `a.b` stay siblings.
    """
    root, most = Names(), MAX_DEPTH // 2  # leaves room to move the tree below a prefix

    @functools.cache
    def place(head: str) -> tuple[Names, int]:
        """The group of the names that go on from `head` with a dot, and where their key starts."""
        before, has_dot, _ = head.rpartition(dot)
        node, start = place(before) if has_dot else (root, 0)
        return (
            (node, start)
            if head in named
            else (node.setdefault(head[start:], Names()), len(head) + 1)
        )

    for name, leaf in named.items():
        head, has_dot, _ = name.rpartition(dot)
        if head.count(dot) >= most:
            head = dot.join(head.split(dot, most)[:most])
        node, start = place(head) if has_dot else (root, 0)
        node[name[start:]] = leaf
    place.cache_clear()
    return root


class _Lister(Operation):
    def __init__(self) -> None:
        self.found: list[tuple[Path, Any]] = []

    def array(self, c: Cursor, x: Any) -> Any:
        self.found.append((c.path, x))
        return x

    def empty(self, c: Cursor, x: Any) -> None:
        self.found.append((c.path, x))


class _Draft:
    """What a walk has said about one path so far."""

    __slots__ = ("children", "kind", "leaf", "reports")

    def __init__(self) -> None:
        self.children: dict[Key, _Draft] = {}
        self.kind: Kind | None = None
        self.leaf: Any = ABSENT
        self.reports: list[Fact] = []

    def finish(self) -> Any:
        value = self.leaf if self.leaf is not ABSENT else self._container()
        return noted(self.reports, value)

    def _container(self) -> Any:
        """The node that the visits spell out. The reports that it implies are taken off."""
        kind, reports = self.kind, self.reports
        children = {key: draft.finish() for key, draft in self.children.items()}
        numbered = kind != "dict" and list(children) == list(range(len(children)))
        if kind in (None, "list") and numbered and Length(len(children)) in reports:
            reports.remove(Length(len(children)))
            return list(children.values())
        if kind == "dict" or (kind is None and children):
            implied = [Int(len(children)), *[Case(str(key)) for key in children]]
            for start in range(len(reports) - len(implied), -1, -1):
                if reports[start : start + len(implied)] == implied:
                    del reports[start : start + len(implied)]
                    return children
        if kind is None and not children:
            if reports[-1:] == [Present(False)]:
                reports.pop()
                return None
            return ABSENT if reports else Record()
        if kind in (None, "tuple") and numbered:
            return tuple(children.values())
        return Names(children) if kind == "names" else Record(children)


class _Recorder(Operation):
    def __init__(self, store: Callable[[Path, Any, bool], Any]) -> None:
        self.store = store
        self.drafts: dict[tuple[Key, ...], _Draft] = {(): _Draft()}

    def _draft(self, keys: tuple[Key, ...]) -> _Draft:
        draft = self.drafts.get(keys)
        if draft is None:
            parent = self._draft(keys[:-1])
            if parent.leaf is not ABSENT:
                raise _leaf_with_parts(Path.of(keys[:-1]))
            draft = self.drafts[keys] = parent.children[keys[-1]] = _Draft()
        return draft

    def _keep(self, c: Cursor, x: Any, fixed: bool) -> Any:
        draft = self._draft(c.path.keys)
        if draft.leaf is not ABSENT:
            raise UsageError(
                "the walk visits two leaves at this path",
                path=c.path,
                hint="Give each part its own field or index.",
            )
        if draft.children:
            raise _leaf_with_parts(c.path)
        as_it_is = is_python_scalar(x) or isinstance(x, Json | Opaque)
        draft.leaf = x if as_it_is else self.store(c.path, x, fixed)
        return x

    def weight(self, c: Cursor, x: Any) -> Any:
        return self._keep(c, x, False)

    def fixed(self, c: Cursor, x: Any) -> Any:
        return self._keep(c, x, True)

    def report(self, c: Cursor, fact: Fact) -> None:
        self._draft(c.path.keys).reports.append(fact)

    def container(self, c: Cursor, kind: Kind) -> None:
        self._draft(c.path.keys).kind = kind


def _leaf_with_parts(path: Path) -> UsageError:
    return UsageError(
        "the walk visits a leaf at this path, and parts below it",
        path=path,
        hint="Give the leaf a field of its own.",
    )
