"""`--cast`: which arrays change their dtype."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ptreecli.arrays.dtypes import ElementType, element_type
from ptreecli.errors import blaming
from ptreecli.formats.cast import CastArray
from ptreecli.formats.leaf import ArrayLeaf
from ptreecli.tree.paths import Path
from ptreecli.tree.patterns import Pattern, find, split_assignment
from ptreecli.tree.record import map_leaves

CastRule = tuple[Pattern | None, ElementType]
"""With no pattern, a rule covers every position; with one, fixed arrays too."""


def parse_cast(text: str) -> CastRule:
    """`DTYPE` or `PATTERN=DTYPE`."""
    assignment = split_assignment(text)
    if assignment is None:
        return None, element_type(text)
    return Pattern.parse(assignment[0]), element_type(assignment[1])


def cast(tree: Any, rules: Sequence[CastRule]) -> tuple[Any, list[Path]]:
    """The cast tree, and the fixed arrays that a bare rule spared. The last rule that covers an
    array decides, so that it is rounded once."""
    spared: list[Path] = []
    bare = [element for pattern, element in rules if pattern is None]
    for pattern, _ in rules:
        if pattern is not None:
            find(tree, pattern)

    def cast_leaf(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, ArrayLeaf):
            return leaf
        for pattern, element in reversed(rules):
            if not leaf.fixed if pattern is None else pattern.covers(path):
                with blaming(path):
                    return (
                        leaf if element == leaf.element else CastArray(leaf, element, path.quoted())
                    )
        if bare and leaf.element != bare[-1]:
            spared.append(path)
        return leaf

    return map_leaves(tree, cast_leaf), spared
