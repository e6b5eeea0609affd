"""The edits that make one array of several, and their inverses. All work on subtrees too."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ptreecli.editing import arrays as views
from ptreecli.editing.edit import Edit, check_reversible, find_arrays, no_inverse
from ptreecli.editing.regrouping import divide, exchange, join
from ptreecli.errors import UsageError
from ptreecli.tree.patterns import Match, Pattern

_MOST_DIGITS = 18


@dataclass(frozen=True)
class _Fusion(Edit):
    """Relates `parts` to their concatenation, `whole`. `sizes` may hold one -1."""

    parts: Sequence[Pattern]
    whole: Pattern
    axis: int = 0
    sizes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if len(self.parts) < 2:
            raise UsageError("needs the names of at least two parts")
        if self.sizes is not None and len(self.sizes) != len(self.parts):
            raise UsageError(f"names {len(self.parts)} parts, but has the sizes {list(self.sizes)}")

    def _mirrored(self, other: type[_Fusion]) -> Edit:
        for part in self.parts:
            check_reversible(part, self.whole)
        return other(self.parts, self.whole, self.axis, self.sizes)


class Concat(_Fusion):
    def apply(self, tree: Any) -> Any:
        holes = sorted(self.parts[0].holes)
        if any(sorted(part.holes) != holes for part in self.parts):
            raise UsageError("the parts must all have the same captures and wildcards")
        groups: dict[tuple[str, ...], dict[int, Match]] = {}
        for place, pattern in enumerate(self.parts):
            for match in find_arrays(tree, pattern):
                groups.setdefault(_captured(match, holes), {})[place] = match
        joined = [self._joined(group) for group in groups.values()]
        return exchange(tree, [m for group in groups.values() for m in group.values()], joined)

    def inverse(self) -> Edit:
        if self.sizes is None:
            hint = "State them, as in sizes = [512, 128, 128]."
            raise no_inverse("the sizes of the parts are not known", hint)
        return self._mirrored(Split)

    def _joined(self, group: Mapping[int, Match]) -> tuple[Any, Any]:
        parts = list(group.values())
        for place, pattern in enumerate(self.parts):
            if place not in group:
                message = f"is missing, although there is {parts[0].path.quoted()}"
                raise UsageError(message, path=pattern.fill(parts[0].captures))
        node = join(parts, lambda each: views.concatenated(each, self.axis, self.sizes), self.axis)
        return self.whole.fill(parts[0].captures), node


class Split(_Fusion):
    """Without `sizes`, into equal parts."""

    def apply(self, tree: Any) -> Any:
        matches, count, new = find_arrays(tree, self.whole), len(self.parts), []
        for match in matches:
            nodes = divide(match, lambda leaf: views.split(leaf, count, self.axis, self.sizes))
            paths = [part.fill(match.captures) for part in self.parts]
            new += list(zip(paths, nodes, strict=True))
        return exchange(tree, matches, new)

    def inverse(self) -> Edit:
        return self._mirrored(Concat)


@dataclass(frozen=True)
class _Stacking(Edit):
    """Relates `layers`, numbered from `start` by the one capture that `whole` lacks, to it."""

    layers: Pattern
    whole: Pattern
    axis: int = 0
    start: int = 0

    def __post_init__(self) -> None:
        spare = [hole for hole in self.layers.holes if hole not in self.whole.holes]
        if len(spare) != 1 or spare[0] not in self.layers.names:
            raise UsageError(
                f"'{self.layers}' must have one capture more than '{self.whole}'",
                hint="That one numbers the layers, as {i} does in 'layers.{i}' and 'layers'.",
            )
        if self.start < 0:
            raise UsageError(f"layers cannot be numbered from {self.start}")

    @property
    def _counter(self) -> str:
        return next(name for name in self.layers.names if name not in self.whole.names)

    def _mirrored(self, other: type[_Stacking]) -> Edit:
        if sorted(self.layers.holes) != sorted([*self.whole.holes, self._counter]):
            hint = "Use each other capture and wildcard once on both sides."
            raise no_inverse(f"'{self.layers}' cannot be spelt from '{self.whole}'", hint)
        return other(self.layers, self.whole, self.axis, self.start)


class Stack(_Stacking):
    def apply(self, tree: Any) -> Any:
        groups = self._numbered(find_arrays(tree, self.layers))
        # Stacks that part ways only after the number, as in `layers.{i}.*`, have the same layers.
        outer = self.layers.holes[: self.layers.holes.index(self._counter)]
        stops: dict[tuple[str, ...], int] = {}
        for group in groups:
            owner = _captured(group[min(group)], outer)
            stops[owner] = max(stops.get(owner, 0), max(group) + 1)
        new = []
        for group in groups:
            layers = self._in_order(group, stops[_captured(group[min(group)], outer)])
            node = join(layers, lambda arrays: views.stacked(arrays, self.axis), None)
            new.append((self.whole.fill(layers[0].captures), node))
        return exchange(tree, [match for group in groups for match in group.values()], new)

    def inverse(self) -> Edit:
        return self._mirrored(Unstack)

    def _numbered(self, matches: Sequence[Match]) -> list[dict[int, Match]]:
        """The layers of each stack. A match whose capture is no number is no layer."""
        groups: dict[tuple[str, ...], dict[int, Match]] = {}
        for match in matches:
            text = match.captures[self._counter]
            if not (text.isascii() and text.isdigit() and len(text) <= _MOST_DIGITS):
                continue
            others = [hole for hole in self.layers.holes if hole != self._counter]
            group = groups.setdefault(_captured(match, others), {})
            if int(text) >= self.start and group.setdefault(int(text), match) is not match:
                message = f"has the same number as {group[int(text)].path.quoted()}"
                raise UsageError(message, path=match.path)
        if not any(groups.values()):
            message = f"{{{self._counter}}} matches no number from {self.start} upwards"
            raise UsageError(message, path=matches[0].path)
        return [group for group in groups.values() if group]

    def _in_order(self, group: Mapping[int, Match], stop: int) -> list[Match]:
        for number in range(self.start, stop):
            if number not in group:
                raise UsageError(
                    f"is missing, which leaves a gap in the layers {self.start} to {stop - 1}",
                    path=self.layers.fill(group[min(group)].captures | {self._counter: number}),
                    hint=f"If they begin at {min(group)}, add start = {min(group)}."
                    if number == self.start
                    else None,
                )
        return [group[number] for number in range(self.start, stop)]


class Unstack(_Stacking):
    def apply(self, tree: Any) -> Any:
        matches, new = find_arrays(tree, self.whole), []
        for match in matches:
            layers = divide(match, lambda leaf: views.unstacked(leaf, self.axis))
            for number, node in enumerate(layers, self.start):
                new.append((self.layers.fill(match.captures | {self._counter: number}), node))
        return exchange(tree, matches, new)

    def inverse(self) -> Edit:
        return self._mirrored(Stack)


def _captured(match: Match, holes: Iterable[str]) -> tuple[str, ...]:
    return tuple([match.captures[hole] for hole in holes])
