"""How two trees differ, as far as their metadata shows. `diff` and `against` both start here."""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ptreecli.arrays.facts import NO_FACTS
from ptreecli.arrays.shaped import Shaped
from ptreecli.errors import UsageError
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.ops.open import Selection, narrow
from ptreecli.tree import nodes
from ptreecli.tree.align import Pair, compare
from ptreecli.tree.branches import lookup
from ptreecli.tree.layers import Fold, fold
from ptreecli.tree.paths import Path
from ptreecli.tree.values import same_type, shape_of

if TYPE_CHECKING:
    from ptreecli.ops.diff.distance import Distance

Kind = Literal["added", "removed", "structure", "shape", "dtype", "values"]


class Change(NamedTuple):
    """`first` and `second` are the two sides, with `ABSENT` where one has nothing."""

    path: Path
    kind: Kind
    first: Any
    second: Any
    distance: Distance | None = None

    @property
    def sides(self) -> tuple[str, str]:
        return describe(self.first), describe(self.second)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the elements that both sides have."""
        return tuple(map(min, shape_of(self.first), shape_of(self.second)))


def pair_up(first: Any, second: Any) -> tuple[list[Pair], list[Change]]:
    """The leaves that agree in all but perhaps their values, and every other difference."""
    paired, unpaired = compare(first, second)
    changes = [
        Change(
            path,
            kind,
            nodes.ABSENT if kind == "added" else a,
            nodes.ABSENT if kind == "removed" else b,
        )
        for path, kind, a, b in unpaired
    ]
    alike = []
    for path, a, b in paired:
        if (
            isinstance(a, ArrayLeaf)
            and isinstance(b, ArrayLeaf)
            and (a.element, a.shape, a.facts) == (b.element, b.shape, b.facts)
        ):
            alike.append((path, a, b))
            continue
        one, other = key_type(a), key_type(b)  # Not every format can record one.
        if shape_of(a) != shape_of(b):
            changes.append(Change(path, "shape", a, b))
        elif not same_type(a, b) or (one and other and one != other):
            changes.append(Change(path, "dtype", a, b))
        else:
            alike.append((path, a, b))
    return alike, changes


def describe(node: Any) -> str:
    return nodes.describe(node) + (f" ({key_type(node)} key)" if key_type(node) else "")


def key_type(leaf: Any) -> str | None:
    """The generator of a typed PRNG key."""
    return getattr(leaf, "facts", NO_FACTS).prng_impl if isinstance(leaf, Shaped) else None


def same_value(first: Any, second: Any) -> bool:
    """For leaves that are no arrays. Floats compare by their bits."""
    if isinstance(first, float | complex) and isinstance(second, float | complex):
        return len({struct.pack("dd", x.real, x.imag) for x in (first, second)}) == 1
    if isinstance(first, nodes.Json) and isinstance(second, nodes.Json):
        return len({json.dumps(x.value, sort_keys=True) for x in (first, second)}) == 1
    return bool(first == second)


def narrow_together(checkpoints: Sequence[Checkpoint], selection: Selection) -> None:
    """A subtree is taken from those that have it, so a training state meets its exported model."""
    refusals = []
    for checkpoint in checkpoints if selection.subtree else ():
        try:
            narrow([checkpoint], Selection(subtree=selection.subtree))
        except UsageError as error:
            refusals.append(error)
    if len(refusals) == len(checkpoints):
        raise refusals[0]
    if selection.select or selection.drop:
        narrow(checkpoints, selection._replace(subtree=None))


def fold_changes(changes: Sequence[Change], first: Any, second: Any) -> list[Fold[Change]]:
    """A subtree that only one side has stands for its leaves, and like changes to layers join."""
    wholes: dict[Path, list[Change]] = {}
    for change in changes:
        other = {"added": first, "removed": second}.get(change.kind, nodes.ABSENT)
        depth = None if other is nodes.ABSENT else len(lookup(other, change.path)[0])
        whole = Path.of(change.path.keys[:depth])
        wholes.setdefault(whole, []).append(change)
    folds = fold(
        (whole, group[0].kind, group)
        if len(group) > 1
        else (group[0].path, (group[0].kind, group[0].sides), group)
        for whole, group in wholes.items()
    )
    return [Fold(each.segments, [c for group in each.members for c in group]) for each in folds]
