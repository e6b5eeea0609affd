"""What `diff` is asked, and the JSON that it answers with."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ptreecli.engine.executor import Executor
from ptreecli.errors import UsageError, warn
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.contents import by_folder
from ptreecli.formats.zarr.attributes import fields_of
from ptreecli.lazy.leaf import arrays_of
from ptreecli.ops.diff.changes import Change
from ptreecli.ops.diff.diff import Comparison, diff, movements
from ptreecli.ops.diff.distance import Distance, Tolerance
from ptreecli.ops.open import Selection, Where
from ptreecli.tree.paths import Path, listing


class Comparing(NamedTuple):
    structure: bool = False  # No values are compared.
    atol: float | None = None
    rtol: float | None = None
    subtree: Sequence[str] = ()  # One for both sides, or one for each.

    @property
    def tolerance(self) -> Tolerance | None:
        if self.atol is None and self.rtol is None:
            return None
        allowed = Tolerance(self.atol or 0.0, self.rtol or 0.0)
        if not all(0 <= each < math.inf for each in allowed):
            raise UsageError("a tolerance is a finite number, and not negative")
        if self.structure:
            raise UsageError("`structure` compares no values, so it takes no tolerance")
        return allowed


def compare(
    sources: Sequence[Where], checks: Comparing, selection: Selection, executor: Executor
) -> Comparison:
    found = diff(
        sources,
        selection,
        executor,
        tolerance=checks.tolerance,
        structure_only=checks.structure,
        subtrees=checks.subtree,
    )
    if found.unreadable:
        message = f"ptree cannot read these, and did not compare them: {listing(found.unreadable)}"
        warn(message)
    if _attributes(found.first) != _attributes(found.second):
        message = "their zarr attributes or dimension names differ, which the result does not count"
        warn(message)
    return found


def _attributes(checkpoint: Checkpoint) -> str:
    """Those of the root are the metadata, which formats keep in different ways."""
    groups = {
        str(Path.of(keys)): each for keys, each in checkpoint.contents.attributes.items() if keys
    }
    arrays = {
        str(path): fields_of(leaf)
        for path, leaf in arrays_of(checkpoint.tree, lambda leaf: any(leaf.facts))
    }
    return json.dumps(
        {name: each for name, each in (groups | arrays).items() if each}, sort_keys=True
    )


def not_compared(comparison: Comparison) -> list[str]:
    """All that lies beside the two trees."""
    names = set[str]()
    for checkpoint in (comparison.first, comparison.second):
        files = by_folder(dict.fromkeys(checkpoint.contents.files, ""))
        names.update(
            checkpoint.attachments, (each.name for each in [*files, *checkpoint.contents.left_out])
        )
    return sorted(names)


def to_json(comparison: Comparison) -> dict[str, Any]:

    changes = []
    for change in comparison.changes:
        first, second = change.sides
        entry: dict[str, Any] = {"path": list(change.path.keys), "change": change.kind}
        entry |= {} if change.kind == "added" else {"first": first}
        entry |= {} if change.kind == "removed" else {"second": second}
        if change.distance:
            index = list(change.distance.first_index) if change.distance.differing else None
            entry |= {**_figures(change.distance, size_of(change)), "first_index": index}
            sums = change.distance.sums
            entry |= {"rel_l2": sums.relative, "cosine": sums.cosine}
        changes.append(entry)
    moved = [
        {"path": list(each.path.keys), "rms": each.rms, **_figures(each.distance, each.elements)}
        for each in (movements(comparison) if comparison.changes else ())
    ]
    unread = [list(path.keys) for path in comparison.unreadable]
    return {
        "equal": not changes,
        "changes": changes,
        "moved": moved,
        "unreadable": unread,
        "not_compared": not_compared(comparison),
    }


def _figures(distance: Distance, elements: int) -> dict[str, Any]:
    return {
        "count": distance.differing,
        "elements": elements,
        "max_abs": distance.largest_absolute,
        "max_rel": distance.largest_relative,
        "non_finite": distance.non_finite,
    }


def size_of(change: Change) -> int:
    return int(getattr(change.first, "size", 1))
