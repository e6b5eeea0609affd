"""Compares two checkpoints, whatever their formats and chunkings, a block at a time."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from ptreecli.arrays.deferred import np
from ptreecli.engine.executor import Executor
from ptreecli.errors import UsageError, warn
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.lazy.leaf import ArrayLeaf, arrays_of
from ptreecli.lazy.memory import as_leaf
from ptreecli.lazy.views import SlicedArray
from ptreecli.ops.diff import companions
from ptreecli.ops.diff.changes import Change, narrow_together, pair_up, same_value
from ptreecli.ops.diff.companions import FileChange
from ptreecli.ops.diff.distance import Distance, Tolerance
from ptreecli.ops.diff.pairs import ArrayPair
from ptreecli.ops.diff.values import distances
from ptreecli.ops.open import Selection, Where, narrow, open_all
from ptreecli.ops.unread import unread_objects
from ptreecli.tree.align import compare
from ptreecli.tree.layers import by_layer
from ptreecli.tree.nodes import Opaque
from ptreecli.tree.paths import Path, natural_key
from ptreecli.tree.values import shape_of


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


class Comparison(NamedTuple):
    first: Checkpoint
    second: Checkpoint
    changes: list[Change]
    compared: int  # The leaves that both have.
    unreadable: list[Path]  # Those among them that ptree cannot read, and so cannot compare.
    files: Sequence[FileChange] = ()
    compared_files: Sequence[str] = ()

    @property
    def is_equal(self) -> bool:
        return not (self.changes or self.files)


class Movement(NamedTuple):
    """How far the arrays of one subtree moved."""

    path: Path
    elements: int
    distance: Distance

    @property
    def rms(self) -> float:
        return math.sqrt(self.distance.sum_of_squares / self.elements)


def diff(
    sources: Sequence[Where], checks: Comparing, selection: Selection, executor: Executor
) -> Comparison:
    tolerance = checks.tolerance
    first, second = open_all(
        sources, Selection(selection.step), with_companions=True, needs_all=False
    )
    _as_loaded(first, second, dequantize=checks.dequantize)
    _narrow(first, second, selection, checks.subtree)
    for checkpoint in (first, second):
        checkpoint.insist_on(checkpoint.tree)
        unread_objects(checkpoint.contents, checkpoint.location)
    alike, found = pair_up(first.tree, second.tree)
    compared = len(alike) + sum(change.kind in ("shape", "dtype") for change in found)
    unreadable = []
    if not checks.structure:
        unreadable = [path for path, a, b in alike if isinstance(a, Opaque) and a == b]
        found += [Change(path, "values", a, b) for path, a, b in alike]
        found = _with_distances(found, tolerance, executor)
    found.sort(key=lambda change: natural_key(change.path))
    sides = first.contents, second.contents
    is_whole = not (checks.structure or checks.subtree or selection.select)
    files, names = companions.file_changes(*sides) if is_whole else ([], [])
    one, other = map(companions.attributes, sides)
    files += companions.attribute_changes(one, other, *sides)
    return Comparison(first, second, found, compared, unreadable, files, names)


def _as_loaded(first: Checkpoint, second: Checkpoint, *, dequantize: bool) -> None:
    """An adapter beside a model stands for that model with it folded in."""
    from ptreecli.models.adapter import is_adapter

    for each in (first, second) if dequantize else ():
        from ptreecli.models.quantization import dequantized

        each.contents = dequantized(each.contents, None)
    if is_adapter(second.contents) and not is_adapter(first.contents):
        from ptreecli.models.refit import refit
        from ptreecli.models.tuned import fold

        second.contents = refit(fold(first.contents, [(second, 1.0)]).contents, ())


def _narrow(
    first: Checkpoint, second: Checkpoint, selection: Selection, subtrees: Sequence[str]
) -> None:
    """One subtree is taken from each side that has it. Two are one for each side."""
    if len(subtrees) > 2:
        raise UsageError("`subtree` is given once, or once for each side")
    wholes = first.tree, second.tree
    if len(subtrees) == 2:
        for checkpoint, subtree in zip((first, second), subtrees, strict=True):
            narrow([checkpoint], Selection(subtree=subtree))
    elif subtrees:
        narrow_together([first, second], Selection(subtree=subtrees[0]))
        if first.tree is not wholes[0] and second.tree is not wholes[1]:
            _hint_at_sides(subtrees[0], wholes, (first.tree, second.tree))
    narrow_together([first, second], selection)


def _hint_at_sides(subtree: str, wholes: Sequence[Any], parts: Sequence[Any]) -> None:
    """A training state keeps its model under `model`, and so does a Llama its own layers."""
    pairs, differences = compare(*parts)
    options = {"first": (parts[0], wholes[1]), "second": (wholes[0], parts[1])}
    for side, trees in options.items() if differences else ():
        if len(compare(*trees)[0]) > len(pairs):
            values = f"{subtree!r} and ''" if side == "first" else f"'' and {subtree!r}"
            message = (
                f"both sides have {subtree!r}, but more leaves pair up if it is taken from the "
                f"{side} only: give `subtree` twice, as {values}"
            )
            warn(message)


def _with_distances(
    candidates: list[Change], tolerance: Tolerance | None, executor: Executor
) -> list[Change]:
    """Read what both sides have of each leaf, and drop the candidates that turn out equal."""
    pairs = {
        n: (change.path, ArrayPair(*[_common(x, change) for x in (change.first, change.second)]))
        for n, change in enumerate(candidates)
        if _has_elements(change.first) and _has_elements(change.second)
        if change.kind != "shape" or _is_resized(change)
    }
    totals = dict(zip(pairs, distances([*pairs.values()], tolerance, executor), strict=True))
    changes = []
    for n, (path, kind, a, b, _) in enumerate(candidates):
        total = totals.get(n)
        if kind != "values" or (total.differing if total else not same_value(a, b)):
            changes.append(Change(path, kind, a, b, total))
    return changes


def _is_resized(change: Change) -> bool:
    """Along one axis, as a vocabulary grows. A transposed array has no rows in common."""
    one, other = shape_of(change.first), shape_of(change.second)
    return len(one) == len(other) and sum(map(operator.ne, one, other)) == 1 and all(change.shape)


def _common(side: Any, change: Change) -> ArrayLeaf:
    leaf = as_leaf(side)
    return SlicedArray(leaf, [*map(range, change.shape)]) if change.kind == "shape" else leaf


def _has_elements(leaf: Any) -> bool:
    """No dtype holds an int of more than 64 bits."""
    if isinstance(leaf, ArrayLeaf):
        return True
    return isinstance(leaf, int | float | complex) and np.asarray(leaf).dtype != object


def movements(comparison: Comparison) -> list[Movement]:
    """The layers, and the subtrees beside them, whose arrays changed: the most moved first."""
    arrays = arrays_of(comparison.first.tree)
    moved = {change.path.keys: change.distance for change in comparison.changes if change.distance}
    found = []
    for layer, members in by_layer(arrays).items():
        # A step counter or a PRNG key would outweigh all else.
        weights = [(path.keys, leaf.size) for path, leaf in members if not leaf.fixed]
        total = Distance.total([moved[keys] for keys, _ in weights if keys in moved])
        if total.differing:
            found.append(Movement(layer, sum([size for _, size in weights]), total))
    return sorted(found, key=lambda each: -each.rms)
