"""The plain merge: every leaf of every input, where it lies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ptreecli.editing.datasets import without_repeated_coordinates
from ptreecli.errors import MergeError, warn
from ptreecli.formats.contents import Contents
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.models.quantization import check_joined
from ptreecli.tree.merge import MergeChange, merge_with_report
from ptreecli.tree.nodes import describe, unnoted
from ptreecli.tree.values import same_type, shape_of


class Union(NamedTuple):
    tree: Any
    changes: Sequence[MergeChange]

    def of_kind(self, kind: str) -> list[MergeChange]:
        return [change for change in self.changes if change.change == kind]

    @property
    def retyped(self) -> list[MergeChange]:
        """The replacements that change a shape or a dtype."""
        return [change for change in self.of_kind("replaced") if _differ(change)]

    def to_json(self) -> dict[str, Any]:
        kinds = ("added", "replaced", "dropped")
        return {kind: [list(each.path.keys) for each in self.of_kind(kind)] for kind in kinds} | {
            "retyped": [
                {"path": list(path.keys), "before": describe(before), "after": describe(after)}
                for path, _, before, after in self.retyped
            ]
        }


def _differ(change: MergeChange) -> bool:
    _, _, before, after = change
    if isinstance(before, ArrayLeaf) and isinstance(after, ArrayLeaf):
        return before.shape != after.shape or before.element != after.element
    before, after = unnoted(before), unnoted(after)
    return shape_of(before) != shape_of(after) or not same_type(before, after)


def union(inputs: Sequence[Contents], *, overwrite: bool) -> Union:
    try:
        tree, changes = merge_with_report(without_repeated_coordinates(inputs), overwrite)
    except MergeError as error:
        if any(conflict.needs_overwrite for conflict in error.conflicts):
            error.hint = (
                "Add `overwrite=True` to let later inputs win, or leave parts out with `drop`."
            )
        raise
    if overwrite and all(change.change == "added" for change in changes):
        message = "`overwrite` replaced nothing: the inputs have no path in common"
        warn(message)
    if len(inputs) > 1:
        check_joined(inputs, tree)
    return Union(tree, changes)
