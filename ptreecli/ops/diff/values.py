"""Reads pairs of arrays, and measures those that differ."""

from __future__ import annotations

import functools

from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.windows import Window
from ptreecli.engine.executor import Executor
from ptreecli.engine.scan import parts_of, scan_together
from ptreecli.engine.sources import Arrays, check_sources
from ptreecli.engine.steps import Advance, Part
from ptreecli.errors import blaming
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.scratch import Scratch
from ptreecli.ops.diff.distance import LARGE_FROM, Buffers, Distance, Tolerance, measure
from ptreecli.ops.diff.pairs import side_by_side

_BATCH_ELEMENTS = 1 << 15
_EQUAL = Distance()

Found = tuple[Distance, bool]
"""Also whether all was measured: equal blocks before the first change may have been passed over."""


def distances(pairs: Arrays, tolerance: Tolerance | None, executor: Executor) -> list[Distance]:
    """For each `ArrayPair`."""
    check_sources(pairs, executor.budget)
    parts = parts_of(pairs)
    found = scan_together(parts, functools.partial(_compare, tolerance, lazily=True), executor)
    # Equal arrays need no arithmetic. The norm of one that differs needs its equal parts too.
    differing = {part.leaf for part, (each, _) in zip(parts, found, strict=True) if each.differing}
    if again := [n for n, part in enumerate(parts) if not found[n][1] and part.leaf in differing]:
        visit = functools.partial(_compare, tolerance, lazily=False)
        redone = scan_together([parts[n] for n in again], visit, executor)
        for n, each in zip(again, redone, strict=True):
            found[n] = each
    by_pair: dict[ArrayLeaf, list[Distance]] = {pair: [] for _, pair in pairs}
    for part, (distance, _) in zip(parts, found, strict=True):
        by_pair[part.leaf].append(distance)
    return [*map(Distance.total, by_pair.values())]


def _compare(
    tolerance: Tolerance | None,
    parts: list[Part],
    scratch: Scratch,
    advance: Advance,
    *,
    lazily: bool,
) -> list[Found]:
    """Small arrays of one type and shape wait for one another, to be measured at once."""
    found: dict[int, Found] = {}
    waiting: dict[tuple[Window, str, str], list[tuple[int, Array, Array]]] = {}
    room = most = min(_BATCH_ELEMENTS, scratch.block // 16)
    buffers = Buffers()

    def measure_waiting() -> None:
        while waiting:
            (window, _, _), rows = waiting.popitem()
            places, *sides = zip(*rows, strict=True)
            a, b = (np.array(side).reshape(len(rows), -1) for side in sides)
            for n, each in zip(places, measure(a, b, window, tolerance, buffers), strict=True):
                found[n] = each, True
            advance(a.nbytes)

    for n, part in enumerate(parts):
        path, pair, window = part
        with blaming(path):
            if (size := pair.size) >= min(LARGE_FROM, most):
                found[n] = _compare_blocks(tolerance, part, scratch, advance, buffers, lazily)
                continue
            first, second = pair.inputs
            a, b = first.block(window, scratch), second.block(window, scratch)
        if lazily and a.dtype == b.dtype and a.tobytes() == b.tobytes():
            found[n] = _EQUAL, False
            advance(a.nbytes)
            continue
        waiting.setdefault((window, first.element.name, second.element.name), []).append((n, a, b))
        if (room := room - size) <= 0:
            measure_waiting()
            room = most
    measure_waiting()
    return [found[n] for n in range(len(parts))]


def _compare_blocks(
    tolerance: Tolerance | None,
    part: Part,
    scratch: Scratch,
    advance: Advance,
    buffers: Buffers,
    lazily: bool,
) -> Found:
    measured: list[Distance] = []
    is_whole = True
    for window, (a, b) in side_by_side(part, scratch, advance):
        if lazily and not measured and a.dtype == b.dtype and _same_bytes(a, b):
            is_whole = False
        else:
            measured += measure(a[None], b[None], window, tolerance, buffers)
    return Distance.total(measured), is_whole


def _same_bytes(first: Array, second: Array) -> bool:
    word = np.uint8 if first.nbytes % 8 else np.uint64
    return bool((first.view(word) == second.view(word)).all())
