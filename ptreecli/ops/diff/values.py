"""Reads pairs of arrays, and measures those that differ."""

from __future__ import annotations

import functools

from ptreecli.arrays import windows
from ptreecli.arrays.deferred import Array, np
from ptreecli.engine.executor import Executor
from ptreecli.engine.scan import parts_of, read_rows, scan
from ptreecli.engine.sources import Arrays, check_sources
from ptreecli.engine.steps import Advance, Part
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.scratch import Scratch
from ptreecli.ops.diff.distance import (
    SINGLE_FROM,
    Buffers,
    Distance,
    Tolerance,
    measure,
    measure_fused,
)
from ptreecli.ops.diff.pairs import BLOCK_BYTES, side_by_side

Found = tuple[Distance, bool]
"""Also whether all was measured: equal blocks before the first change may have been passed over."""


def distances(pairs: Arrays, tolerance: Tolerance | None, executor: Executor) -> list[Distance]:
    """For each `ArrayPair`."""
    check_sources(pairs, executor.budget)
    parts = parts_of(pairs)
    visit = functools.partial(_compare, tolerance, lazily=True)
    found = scan(parts, visit, executor, functools.partial(_compare_rows, tolerance))
    # Equal arrays need no arithmetic. The norm of one that differs needs its equal parts too.
    differing = {part.leaf for part, (each, _) in zip(parts, found, strict=True) if each.differing}
    if again := [n for n, part in enumerate(parts) if not found[n][1] and part.leaf in differing]:
        visit = functools.partial(_compare, tolerance, lazily=False)
        for n, each in zip(again, scan([parts[n] for n in again], visit, executor), strict=True):
            found[n] = each
    by_pair: dict[ArrayLeaf, list[Distance]] = {pair: [] for _, pair in pairs}
    for part, (distance, _) in zip(parts, found, strict=True):
        by_pair[part.leaf].append(distance)
    return [*map(Distance.total, by_pair.values())]


def _compare(
    tolerance: Tolerance | None, part: Part, scratch: Scratch, advance: Advance, *, lazily: bool
) -> Found:
    measured: list[Distance] = []
    is_whole, buffers = True, Buffers()
    for window, (a, b) in side_by_side(part, scratch, advance, scratch.block):
        if lazily and not measured and a.dtype == b.dtype and _same_bytes(a, b):
            is_whole = False
        elif found := tolerance is None and a.size >= SINGLE_FROM and measure_fused(a, b, window):
            measured.append(found)
        else:
            at = 0  # numpy does better with less at a time.
            for slab in windows.slabs(window, BLOCK_BYTES // max(a.itemsize, b.itemsize)):
                rows = None, slice(at, at := at + windows.volume(slab))
                measured += measure(a[rows], b[rows], slab, tolerance, buffers)
    return Distance.total(measured), is_whole


def _compare_rows(tolerance: Tolerance | None, parts: list[Part], scratch: Scratch) -> list[Found]:
    a, b = (
        read_rows([Part(path, pair.inputs[side], window) for path, pair, window in parts], scratch)
        for side in (0, 1)
    )
    if a.dtype == b.dtype and _same_bytes(a.ravel(), b.ravel()):
        return [(Distance(), False)] * len(parts)
    return [(each, True) for each in measure(a, b, parts[0].window, tolerance)]


def _same_bytes(first: Array, second: Array) -> bool:
    word = np.uint8 if first.nbytes % 8 else np.uint64
    a, b = first.view(word), second.view(word)
    return bool((a[:8] == b[:8]).all() and (a == b).all())
