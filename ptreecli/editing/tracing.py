"""Tells, from two trees alone, which leaves of the first went into each leaf of the second."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.tree.branches import is_empty
from ptreecli.tree.paths import Path

Name = tuple[str, ...]
Leaves = Sequence[tuple[Path, Any]]


class Placed(NamedTuple):
    path: Path
    leaf: Any


class Move(NamedTuple):
    """A new leaf has no `sources`, and a dropped one no `result`."""

    sources: tuple[Placed, ...]
    result: Placed | None


def name_of(path: Path) -> Name:
    """An index and the key that prints like it are one name."""
    return tuple(map(str, path.keys))


def named_leaves(leaves: Leaves) -> dict[Name, Placed]:
    return {
        name_of(path): Placed(path, leaf)
        for path, leaf in leaves
        if isinstance(leaf, ArrayLeaf) or not is_empty(leaf)
    }


def trace(before: Leaves, after: Leaves) -> list[Move]:
    """What became of each leaf that did not stay as and where it was."""
    gone, new = named_leaves(before), named_leaves(after)
    for name in [name for name, x in new.items() if name in gone and gone[name].leaf is x.leaf]:
        del gone[name], new[name]
    names: dict[int, list[Name]] = {}
    for name, placed in gone.items():
        names.setdefault(id(placed.leaf), []).append(name)

    used, known = set[Name](), dict[ArrayLeaf, tuple[Placed, ...]]()

    def origins(leaf: Any) -> tuple[Placed, ...]:
        if candidates := names.get(id(leaf)):
            # Equal scalars are often one object, so those take turns.
            candidates.append(name := candidates.pop(0))
            used.add(name)
            return (gone[name],)
        if not isinstance(leaf, ArrayLeaf):
            return ()
        if leaf not in known:  # The many slices of a stack share one answer.
            parts = [origins(source) for source in dict.fromkeys(leaf.inputs)]
            known[leaf] = parts[0] if len(parts) == 1 else _distinct(parts)
        return known[leaf]

    found = [origins(leaf) for _, leaf in new.values()]
    moves = []
    for (name, result), sources in zip(new.items(), found, strict=True):
        if not sources and name in gone and name not in used:
            sources = (gone[name],)
            used.add(name)
        moves.append(Move(sources, result))
    return moves + [Move((placed,), None) for name, placed in gone.items() if name not in used]


def _distinct(parts: list[tuple[Placed, ...]]) -> tuple[Placed, ...]:
    distinct = {id(part): part for part in parts}.values()
    return tuple({id(placed): placed for part in distinct for placed in part}.values())
