"""`inspect --stats`: a summary of each array, from one read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ptreecli.arrays import windows
from ptreecli.arrays.deferred import Array
from ptreecli.arrays.summary import Summary, summarise, summarise_rows
from ptreecli.engine.executor import Executor
from ptreecli.engine.scan import parts_of, read_rows, scan
from ptreecli.engine.sources import check_sources
from ptreecli.engine.steps import Advance, Part
from ptreecli.lazy.leaf import arrays_of
from ptreecli.lazy.scratch import Scratch
from ptreecli.tree.paths import Path


def statistics(tree: Any, executor: Executor) -> dict[Path, Summary]:
    arrays = arrays_of(tree)
    check_sources(arrays, executor.budget)
    found = {path: Summary.empty(leaf.element) for path, leaf in arrays}
    parts = parts_of(arrays)
    summaries = scan(parts, _summarise, executor, _summarise_rows)
    for (path, _, _), summary in zip(parts, summaries, strict=True):
        found[path] = found[path].merge(summary)
    return found


def _summarise(part: Part, scratch: Scratch, advance: Advance) -> Summary:
    def blocks() -> Iterator[Array]:
        for _, block in part.leaf.blocks(part.window, scratch):
            yield block
            advance(block.nbytes)

    return summarise(blocks(), part.leaf.element, windows.volume(part.window))


def _summarise_rows(parts: list[Part], scratch: Scratch) -> list[Summary]:
    return summarise_rows(read_rows(parts, scratch), parts[0].leaf.element)
