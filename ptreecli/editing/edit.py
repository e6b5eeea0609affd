"""What every edit is, and what several of them share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from ptreecli.editing.arrays import derive
from ptreecli.errors import UsageError, blaming
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.tree.branches import leaf_nodes
from ptreecli.tree.nodes import unnoted
from ptreecli.tree.paths import Path
from ptreecli.tree.patterns import Match, Pattern, find
from ptreecli.tree.stored import map_leaves
from ptreecli.tree.values import has_dtype


class Edit(ABC):
    """A function from trees to trees. The leaves that it does not change stay the same objects."""

    @abstractmethod
    def apply(self, tree: Any) -> Any: ...

    @abstractmethod
    def inverse(self) -> Edit:
        """The edit that undoes this one, or else `no_inverse` raised."""

    def spared(self, tree: Any) -> list[Path]:
        """The arrays that it leaves alone although one might expect otherwise."""
        return []


def no_inverse(reason: str, hint: str = "Take the step out of the recipe.") -> UsageError:
    return UsageError(f"cannot be reversed: {reason}", hint=hint)


def check_reversible(source: Pattern, target: Pattern) -> None:
    """A name can be spelt back only if each capture went into it, once."""
    if sorted(source.holes) != sorted(target.holes):
        raise no_inverse(
            f"'{source}' and '{target}' do not have the same captures and wildcards",
            "Use each of them once on both sides.",
        )


def find_arrays(tree: Any, pattern: Pattern) -> list[Match]:
    """The matches of a pattern that must take in at least one array."""
    matches = find(tree, pattern)
    if not any(has_dtype(unnoted(leaf)) for m in matches for _, leaf in leaf_nodes(m.path, m.node)):
        raise UsageError(f"'{pattern}' matches no array", path=matches[0].path)
    return matches


def edit_array(path: Path, array: Any, edit: Callable[[ArrayLeaf], ArrayLeaf]) -> Any:
    with blaming(path):
        return derive([array], lambda leaf: [edit(leaf)])[0]


def edit_matches(
    tree: Any, patterns: Sequence[Pattern], edit: Callable[[ArrayLeaf], ArrayLeaf]
) -> Any:
    """`tree` with each array edited once, however many of the patterns cover it."""
    matches = [match for pattern in patterns for match in find_arrays(tree, pattern)]
    covered = {path for match in matches for path, _ in leaf_nodes(match.path, match.node)}

    def visit(path: Path, leaf: Any) -> Any:
        return edit_array(path, leaf, edit) if path in covered and has_dtype(leaf) else leaf

    return map_leaves(tree, visit)
