"""Reads many windows of an array in one pass over its storage."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from ptreecli.arrays import windows
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.windows import Window
from ptreecli.engine import tasks
from ptreecli.engine.executor import Executor
from ptreecli.engine.scan import scan
from ptreecli.engine.sources import Arrays, check_sources, is_remote
from ptreecli.engine.steps import Advance, Part
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.scratch import Scratch
from ptreecli.lazy.ties import are_equal
from ptreecli.sharding.shards import aligned_empty
from ptreecli.tree.paths import Path

Buffers: TypeAlias = dict[Window, Array]
Put: TypeAlias = Callable[[Window, Array], None]
"""Takes the blocks of a window whose memory numpy cannot see, each with its place in that."""
Targets: TypeAlias = Mapping[Window, Any]
"""An array for each window, or a `Put` for a single one."""


def new_buffers(leaf: ArrayLeaf, needed: Iterable[Window]) -> Buffers:
    return {window: aligned_empty(windows.extents(window), leaf.element) for window in needed}


def reader_of(arrays: Arrays) -> Executor:
    """Raises for the damage that shows without reading."""
    executor = Executor(remote=is_remote(arrays))
    check_sources(arrays, executor.budget)
    return executor


def read_into(arrays: Arrays, targets: Mapping[Path, Targets], executor: Executor) -> None:
    """A chunk that several windows share is decoded once."""
    parts = [Part(path, x, at) for path, x in arrays for at in _regions(x, targets[path])]
    scan(parts, functools.partial(_fill_part, targets), executor)


def differing(
    arrays: Sequence[tuple[Path, ArrayLeaf, Collection[Window]]],
    others: Mapping[Path, ArrayLeaf],
    executor: Executor,
) -> set[Path]:
    """Which of these arrays differ from their `others` within these windows."""
    parts = [Part(path, x, at) for path, x, needed in arrays for at in _regions(x, needed)]
    equal = scan(parts, lambda p, *_: are_equal(p.leaf, others[p.path], p.window), executor)
    return {part.path for part, is_equal in zip(parts, equal, strict=True) if not is_equal}


def _regions(leaf: ArrayLeaf, needed: Collection[Window]) -> Iterator[Window]:
    """What holds the windows, in storage order."""
    for region in leaf.regions(tasks.TASK_BYTES):
        if overlaps := _overlaps(needed, region):
            yield _cover(overlaps.values())


def _overlaps(needed: Iterable[Window], region: Window) -> dict[Window, Window]:
    found = {window: windows.intersect(window, region) for window in needed}
    return {window: overlap for window, overlap in found.items() if overlap is not None}


def _cover(overlaps: Iterable[Window]) -> Window:
    axes = zip(*overlaps, strict=True)
    return tuple([(min(a for a, _ in spans), max(b for _, b in spans)) for spans in axes])


def _fill_part(
    all_buffers: Mapping[Path, Targets], part: Part, scratch: Scratch, advance: Advance
) -> None:
    leaf, buffers = part.leaf, all_buffers[part.path]
    needed = _overlaps(buffers, part.window)
    if callable(put := buffers[first := next(iter(needed))]):
        for slab, block in leaf.blocks(part.window, scratch):
            put(windows.relative(slab, first), block)
    elif len(needed) == 1:
        _fill(leaf, needed, buffers, scratch)
    else:
        # Tile by tile, and slab by slab within one, so that no decoder ever has to go back.
        for index in windows.cells(part.window, leaf.tile):
            tile = windows.intersect(windows.cell_window(index, leaf.tile), part.window) or ()
            sharers = _overlaps(needed, tile)
            limit = scratch.block // leaf.element.size if len(sharers) > 1 else leaf.size
            for slab in windows.slabs(tile, limit):
                _fill(leaf, _overlaps(sharers, slab), buffers, scratch)
    advance(part.size)


def _fill(
    leaf: ArrayLeaf, overlaps: Mapping[Window, Window], buffers: Targets, scratch: Scratch
) -> None:
    """Straight into the buffer of a single window, or else through one block that they share."""
    targets = {at: buffers[window][windows.selector(at, window)] for window, at in overlaps.items()}
    if len(targets) == 1:
        leaf.fill(*targets.popitem(), scratch)
    elif targets:
        cover = _cover(targets)
        block = np.empty(windows.extents(cover), leaf.dtype)
        leaf.fill(cover, block, scratch)
        for overlap, target in targets.items():
            target[...] = block[windows.selector(overlap, cover)]
