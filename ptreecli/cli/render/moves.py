"""Shows what edits do, old name and shape beside new, with repeated layers on one line."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Sequence

from ptreecli.cli.render.columns import Column, print_columns
from ptreecli.editing.tracing import Move, Placed
from ptreecli.tree.layers import fold
from ptreecli.tree.nodes import describe

_LAYER_NUMBER = re.compile(r"(?<![^._])([0-9]{1,9})(?![^._])")
_NAME, _TYPE = Column(), Column({"dim": True})


def print_moves(moves: Sequence[Move]) -> None:
    alike: dict[Hashable, list[Move]] = {}
    for move in moves:
        alike.setdefault(_likeness(move), []).append(move)
    rows = []
    for group in alike.values():
        old = _folded([source for move in group for source in move.sources]) or [["(new)", ""]]
        new = _folded([move.result for move in group if move.result]) or [["(dropped)", ""]]
        rows += [[*part, "+", "", ""] for part in old[:-1]]
        rows.append([*old[-1], "->", *new[0]])
        rows += [["", "", "", *part] for part in new[1:]]
    print_columns([_NAME, _TYPE, Column(wraps=True), _NAME, _TYPE], rows)


def _pieces(placed: Placed) -> list[str]:
    """A name's texts, with a layer's number between each two."""
    return _LAYER_NUMBER.split(placed.path.quoted())


def _form(placed: Placed) -> Hashable:
    return tuple(_pieces(placed)[::2]), describe(placed.leaf)


def _likeness(move: Move) -> Hashable:
    """Moves share a line if they differ only in numbers, and none of them renumbers a layer."""
    ends = [*move.sources[:1], *filter(None, [move.result])]
    numbers = [tuple(_pieces(end)[1::2]) for end in ends]
    renumbers = len({len(each) for each in numbers}) < len(set(numbers))
    forms = tuple(dict.fromkeys(map(_form, move.sources))), move.result and _form(move.result)
    return forms, tuple(numbers) if renumbers else ()


def _folded(leaves: Iterable[Placed]) -> list[list[str]]:
    """A name, such as `layers.{0..11}.w`, and a type for each form among `leaves`."""
    folds = fold((path, describe(leaf), leaf) for path, leaf in dict(leaves).items())
    return [[each.label, describe(each.members[0])] for each in folds]
