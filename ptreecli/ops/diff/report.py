"""The JSON that `diff` answers with."""

from __future__ import annotations

import math
from typing import Any

from ptreecli.formats.contents import by_folder
from ptreecli.ops.diff.changes import Change
from ptreecli.ops.diff.diff import Comparison, movements
from ptreecli.ops.diff.distance import Distance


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
