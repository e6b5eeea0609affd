"""What `diff` is asked, and the JSON that it answers with."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ptreecli.engine.executor import Executor
from ptreecli.errors import UsageError
from ptreecli.formats.contents import by_folder
from ptreecli.ops.diff.changes import Change
from ptreecli.ops.diff.diff import Comparison, diff, movements
from ptreecli.ops.diff.distance import Distance, Tolerance
from ptreecli.ops.open import Selection, Where


class Comparing(NamedTuple):
    structure: bool = False  # No values are compared.
    atol: float | None = None
    rtol: float | None = None
    subtree: Sequence[str] = ()  # One for both sides, or one for each.
    dequantize: bool = False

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
    return diff(
        sources,
        selection,
        executor,
        tolerance=checks.tolerance,
        structure_only=checks.structure,
        subtrees=checks.subtree,
        dequantize=checks.dequantize,
    )


def not_compared(comparison: Comparison) -> list[str]:
    """All that was neither of the trees nor among the files that count."""
    names = set[str]()
    for checkpoint in (comparison.first, comparison.second):
        compared = comparison.compared_files
        files = by_folder(dict.fromkeys(checkpoint.contents.files.keys() - compared, ""), compared)
        names.update(
            checkpoint.attachments, (each.name for each in [*files, *checkpoint.contents.left_out])
        )
    return sorted(names | {path.quoted() for path in comparison.unreadable})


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
        "equal": comparison.is_equal,
        "changes": changes,
        "files": [each._asdict() for each in comparison.files],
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
    return math.prod(change.shape)
