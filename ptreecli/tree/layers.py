"""Long lists of paths made short: what is true of many numbered layers is said once."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from ptreecli.tree.paths import ROOT_NAME, Key, Path, quote

T = TypeVar("T")
_Box = tuple[tuple[int, ...], ...]  # For each number in a path, the values that it takes.

_NUMBER = re.compile(r"(0|[1-9][0-9]{0,17})(?![0-9])")
_LAYER = re.compile(r"(.*[_-])?[0-9]+")


class Fold(NamedTuple, Generic[T]):
    """`members` lie at the paths that `segments` spell, such as `layers`, `{0..3,7}`, `bias`."""

    segments: tuple[str, ...]
    members: list[T]

    @property
    def label(self) -> str:
        """A pattern that matches just those paths."""
        return ".".join(self.segments) or ROOT_NAME


def fold(entries: Iterable[tuple[Path, Hashable, T]]) -> list[Fold[T]]:
    """Join the entries whose paths differ in numbers only, and whose second fields are equal."""
    families: dict[tuple[Hashable, tuple[tuple[str, ...], ...]], dict[_Box, list[T]]] = {}
    for path, alike, member in entries:
        form, numbers = zip(*map(_split, path.keys), strict=True) if path.keys else ((), ())
        families.setdefault((alike, form), {}).setdefault(sum(numbers, ()), []).append(member)
    folds = []
    for (_, form), boxes in families.items():
        for box, members in _joined(boxes).items():
            rest = iter(box)
            folds.append(Fold(tuple([_segment(texts, rest) for texts in form]), members))
    return folds


def by_layer(entries: Sequence[tuple[Path, T]]) -> dict[Path, list[tuple[Path, T]]]:
    """The entries of each numbered layer, and of each other part of the model, such as
    `model.embed`."""
    paths = [path.keys for path, _ in entries]
    divided: set[tuple[Key, ...]] = set()  # The nodes that are too large to stand as one part.
    shared = paths[0] if paths else ()
    for keys in paths:
        while keys[: len(shared)] != shared:
            shared = shared[:-1]
        depth = len(keys) - 1
        while depth > 0 and not _is_layer(keys[depth]):
            depth -= 1
        if keys[:depth] not in divided:
            divided.update(keys[:n] for n in range(max(depth, 0) + 1))
    divided.update(shared[:depth] for depth in range(len(shared) + 1))
    layers: dict[tuple[Key, ...], list[tuple[Path, T]]] = {}
    for keys, entry in zip(paths, entries, strict=True):
        while keys and keys[:-1] not in divided:
            keys = keys[:-1]
        layers.setdefault(keys, []).append(entry)
    return {Path.of(keys): members for keys, members in layers.items()}


@functools.lru_cache(maxsize=4096)
def _is_layer(key: Key) -> bool:
    return bool(_LAYER.fullmatch(str(key)))


def number_ranges(numbers: Iterable[int], dash: str = "..") -> str:
    """For example `0..3,7`."""
    ranges = []
    for _, pairs in itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        ranges.append(f"{run[0]}{dash}{run[-1]}" if len(run) > 1 else str(run[0]))
    return ",".join(ranges)


@functools.lru_cache(maxsize=4096)  # Layers repeat their keys.
def _split(key: Key) -> tuple[tuple[str, ...], _Box]:
    """The texts around the numbers of a key, and those numbers."""
    parts = _NUMBER.split(str(key))
    return tuple(parts[::2]), tuple([(int(digits),) for digits in parts[1::2]])


def _joined(boxes: dict[_Box, list[T]]) -> dict[_Box, list[T]]:
    """Boxes that differ in one number become one, from the last number to the first."""
    for axis in reversed(range(len(next(iter(boxes))) if len(boxes) > 1 else 0)):
        rows: dict[tuple[_Box, _Box], tuple[list[int], list[T]]] = {}
        for box, members in boxes.items():
            numbers, joined = rows.setdefault((box[:axis], box[axis + 1 :]), ([], []))
            numbers += box[axis]
            joined += members
        boxes = {(*a, tuple(sorted(ns)), *b): joined for (a, b), (ns, joined) in rows.items()}
    return boxes


def _segment(texts: Sequence[str], box: Iterator[tuple[int, ...]]) -> str:
    """One key, with the next numbers of `box`. Ranges stand outside any quotes."""
    done, text = "", texts[0]
    for after, numbers in zip(texts[1:], box, strict=False):
        if len(numbers) == 1:
            text += f"{numbers[0]}{after}"
        else:
            done, text = f"{done}{text and quote(text)}{{{number_ranges(numbers)}}}", after
    return done if done and not text else done + quote(text)
