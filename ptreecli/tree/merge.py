"""Merging trees, in memory or lazy, with the results of Orbax's `tree.merge`.

Trees are folded from the left. Mappings merge by key, sequences of one length by index, and
named tuples, dataclasses and custom nodes by field. None is a leaf. Without `overwrite`, two leaves
at one path, or two containers of different types, are a conflict. With it the later side wins,
but None never erases anything.

Where we depart from Orbax:

- Any dataclass merges by field, registered with JAX or not, and so does a value with `__walk__`.
  A dataclass field that is None takes the other side's value, even without `overwrite`.
- No key is lost or turned into a value. With `overwrite`, a mapping and a sequence replace one
  another whole; a dataclass that meets a mapping stays a dataclass if the keys fit, and else
  becomes a dict; a tuple merges by index into a named tuple; and a dataclass that has no room
  for the fields of another replaces it whole.
- A dict whose keys are all indices, which is what selecting from a list leaves, merges into a
  list or tuple by index. Integer and string keys may be mixed in one dict.
- `is_leaf` adds to the default test, and never drops a subtree without `overwrite`.
- All conflicts are reported at once.

Stored trees are allowed more: whatever meets in `align` merges. A `Record` counts as a dataclass,
and `Names` take the other side's kind. Nodes whose cases or integers differ are never mixed: they
conflict, or with `overwrite` the later replaces the earlier whole.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

from ptreecli.arrays.shaped import Shaped
from ptreecli.errors import MergeError
from ptreecli.tree.align import align_keys, are_alike_groups, containers_meet, nested_like
from ptreecli.tree.branches import Branch, is_empty, leaf_nodes, match_keys, open_node, own_reports
from ptreecli.tree.cursor import Case
from ptreecli.tree.nodes import (
    Names,
    Noted,
    Record,
    describe,
    is_reports_only,
    noted,
    reports_of,
    unnoted,
    variant_of,
)
from ptreecli.tree.paths import ROOT, Key, Path, as_number
from ptreecli.tree.values import is_plain_array
from ptreecli.units import plural

_SHOWN_CONFLICTS = 20


class MergeChange(NamedTuple):
    """What a later tree did to one leaf. The side that has no leaf is None."""

    path: Path
    change: Literal["added", "replaced", "dropped"]
    before: Any
    after: Any


class Conflict(NamedTuple):
    """`needs_overwrite` tells that overwriting would settle it."""

    path: Path
    reason: str
    needs_overwrite: bool = True


def merge(
    *trees: Any, overwrite: bool = False, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """One tree with the parts of all. The inputs are not changed, and no array is copied.

    A node for which `is_leaf` holds is taken whole. Raises `MergeError` with every conflict.
    """
    return _Merger(trees, overwrite, is_leaf, None).run()


def merge_with_report(
    trees: Iterable[Any], overwrite: bool = False
) -> tuple[Any, list[MergeChange]]:
    """As `merge`, with what each later tree changed. None and empty containers are not listed."""
    changes: list[MergeChange] = []
    return _Merger(tuple(trees), overwrite, None, changes).run(), changes


class _Merger:
    def __init__(
        self,
        trees: tuple[Any, ...],
        overwrite: bool,
        is_leaf: Callable[[Any], bool] | None,
        changes: list[MergeChange] | None,
    ) -> None:
        self.trees = trees
        self.overwrite = overwrite
        self.is_leaf = is_leaf
        self.changes = changes
        self.conflicts: list[Conflict] = []

    @functools.cached_property
    def stored(self) -> bool:
        """Whether some tree came from a checkpoint."""
        return any(map(_is_stored, self.trees))

    def run(self) -> Any:
        if not self.trees:
            return {}
        merged = functools.reduce(functools.partial(self._merge, ROOT), self.trees)
        if self.conflicts:
            heading = f"cannot merge, {plural(len(self.conflicts), 'conflict')}"
            settled = any(each.needs_overwrite for each in self.conflicts)
            hint = "To let the later tree win, add `overwrite=True`." if settled else None
            raise conflict_error(heading, self.conflicts, hint)
        return merged

    def _open(self, node: Any) -> Branch | None:
        return None if self.is_leaf and self.is_leaf(unnoted(node)) else open_node(node)

    def _merge(self, path: Path, earlier: Any, later: Any, in_dataclass: bool = False) -> Any:
        if self.overwrite and is_plain_array(type(earlier)) and is_plain_array(type(later)):
            if self.changes is not None:
                self.changes.append(MergeChange(path, "replaced", earlier, later))
            return later
        if are_alike_groups((earlier, later)) and not self.is_leaf:
            keys, merge = path.keys, self._merge
            return Names({k: merge(Path.of((*keys, k)), x, later[k]) for k, x in earlier.items()})
        old, new = unnoted(earlier), unnoted(later)
        if old is None or new is None:
            free = self.overwrite or in_dataclass or _is_blank(old) or _is_blank(new)
            if not free:
                return self._replace(path, earlier, later)
            if new is None:
                return earlier
            self._note(path, None, later)
            return later
        if variant_of(earlier) and variant_of(later):
            if variant_of(earlier) != variant_of(later):
                return self._replace(path, earlier, later)
            if is_reports_only(earlier) and is_reports_only(later):
                return later
        first, second = self._open(earlier), self._open(later)
        if first and second:
            return self._merge_containers(path, earlier, later, first, second)
        if not (first or second or reports_of(later) or is_reports_only(earlier)):
            later = noted(reports_of(earlier), later)  # its format could not record them
        return self._replace(path, earlier, later)

    def _merge_containers(
        self, path: Path, earlier: Any, later: Any, first: Branch, second: Branch
    ) -> Any:
        old, new = unnoted(earlier), unnoted(later)
        if type(old) is type(new) and hasattr(type(new), "__walk__"):
            facts = own_reports(old), own_reports(new)
            if facts[0] != facts[1] or first.children.keys() != second.children.keys():
                if facts[0][:1] != facts[1][:1] and any(isinstance(f, Case) for f in facts[1][:1]):
                    return self._replace(path, earlier, later)
                reason = f"the walks of two {type(new).__name__} values do not have the same parts"
                return self._refuse(earlier, Conflict(path, reason, needs_overwrite=False))
        if self.overwrite and first.is_sequence != second.is_sequence:
            first, second = _as_tuple(old, first, second), _as_tuple(new, second, first)
        container = self._container(old, new, first, second)
        if container is None:
            return self._replace(path, earlier, later)
        sizes = len(first.children), len(second.children)
        if first.is_sequence and second.is_sequence and sizes[0] != sizes[1]:
            reason = f"sequences of {sizes[0]} and {sizes[1]} members do not line up"
            return self._refuse(earlier, Conflict(path, reason, needs_overwrite=False))
        children = self._merge_children(path, first, second, _has_fields(old) or _has_fields(new))
        reports = second.reports if variant_of(later) else first.reports or second.reports
        return noted(reports, container.build(children))

    def _container(self, old: Any, new: Any, first: Branch, second: Branch) -> Branch | None:
        """The side whose type the result takes, or None if the two do not merge."""
        if type(old) is type(new):
            return second
        if first.is_sequence != second.is_sequence:
            listed, keyed = (first, second) if first.is_sequence else (second, first)
            indices = keyed.children and all(isinstance(key, int) for key in keyed.children)
            meet = containers_meet(first, second) and keyed.is_numbered
            return listed if meet and (indices or self.stored) else None
        if "names" in (first.kind, second.kind):
            return first if second.kind == "names" else second
        from_records = isinstance(old, Record) or isinstance(new, Record)
        if not (self.overwrite or from_records or (first.is_sequence and self.stored)):
            return None
        if first.kind != "record" or isinstance(old, tuple):
            return second
        if second.kind == "dict":
            fits = len(match_keys(second.children, first.children)) == len(second.children)
            return first if fits else second
        return second if from_records or first.children.keys() <= second.children.keys() else None

    def _merge_children(
        self, path: Path, first: Branch, second: Branch, in_dataclass: bool
    ) -> dict[Key, Any]:
        first, second = _spelt_like(first, second), _spelt_like(second, first)
        if (nested := nested_like(second, first)) is not second and self.stored:
            second = nested
        children: dict[Key, Any] = {}
        for key, (mine, other) in align_keys([first, second]).items():
            if mine is not None and other is not None:
                if mine == other or self.stored:
                    key = other if isinstance(other, int) else mine
                    old, new = first.children[mine], second.children[other]
                    children[key] = self._merge(path / key, old, new, in_dataclass)
                    continue
                if not self.overwrite:
                    reason = f"{mine!r} and {other!r} print alike"
                    self.conflicts.append(Conflict(path / key, reason))
            if mine is not None:
                children[mine] = first.children[mine]
            if other is not None:
                children[other] = second.children[other]
                self._note(path / other, None, children[other])
        return children

    def _replace(self, path: Path, earlier: Any, later: Any) -> Any:
        if not self.overwrite:
            reason = f"{describe(earlier)} meets {describe(later)}"
            return self._refuse(earlier, Conflict(path, reason))
        self._note(path, earlier, later)
        return later

    def _refuse(self, earlier: Any, conflict: Conflict) -> Any:
        self.conflicts.append(conflict)
        return earlier

    def _note(self, path: Path, earlier: Any, later: Any) -> None:
        if self.changes is None:
            return
        before, after = [
            {at: unnoted(leaf) for at, leaf in leaf_nodes(path, node) if not is_empty(leaf)}
            for node in (earlier, later)
        ]
        for at, leaf in before.items():
            if at in after:
                self.changes.append(MergeChange(at, "replaced", leaf, after.pop(at)))
            else:
                self.changes.append(MergeChange(at, "dropped", leaf, None))
        self.changes += [MergeChange(at, "added", None, leaf) for at, leaf in after.items()]


def _is_stored(node: Any) -> bool:
    if isinstance(node, Shaped | Record | Names | Noted):
        return True
    branch = open_node(node)
    return branch is not None and any(map(_is_stored, branch.children.values()))


def _is_blank(node: Any) -> bool:
    """Whether a node is what another format would have stored as None."""
    return isinstance(node, Record | Names) and not node


def _has_fields(node: Any) -> bool:
    return isinstance(node, Record) or dataclasses.is_dataclass(node)


def _spelt_like(branch: Branch, other: Branch) -> Branch:
    """Flat names cannot tell digits from integers, so they follow the other side."""
    if branch.kind != "names" or not any(isinstance(key, int) for key in other.children):
        return branch
    return branch._replace(children={as_number(k): child for k, child in branch.children.items()})


def _as_tuple(node: Any, branch: Branch, other: Branch) -> Branch:
    """A named tuple as a plain one, for when it meets a sequence."""
    if not (isinstance(node, tuple) and branch.kind == "record" and other.is_sequence):
        return branch
    names = list(branch.children)
    return Branch(
        "tuple",
        dict(enumerate(node)),
        lambda children: branch.build(dict(zip(names, children.values(), strict=True))),
    )


def conflict_error(heading: str, conflicts: list[Conflict], hint: str | None) -> MergeError:
    lines = [f"{each.path.quoted()}: {each.reason}" for each in conflicts[:_SHOWN_CONFLICTS]]
    if len(conflicts) > len(lines):
        lines.append(f"and {len(conflicts) - len(lines):,} more")
    return MergeError("\n  ".join([f"{heading}:", *lines]), conflicts=tuple(conflicts), hint=hint)
