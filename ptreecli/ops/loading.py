"""`ptreecli.load`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ptreecli.arrays import windows
from ptreecli.arrays.deferred import Array, np
from ptreecli.engine.executor import Executor
from ptreecli.engine.scan import parts_of, scan
from ptreecli.engine.sources import Arrays, check_sources, is_remote
from ptreecli.errors import PtreeError
from ptreecli.formats.leaf import arrays_of
from ptreecli.formats.scratch import Scratch
from ptreecli.formats.writer import Advance, Part
from ptreecli.ops.reading import Where, open_checkpoint
from ptreecli.tree.auto import auto
from ptreecli.tree.cursor import Walk
from ptreecli.tree.record import map_leaves, plain
from ptreecli.tree.restore import Request, restore


def load(path: Where, *, like: Any = None, walk: Walk = auto, step: int | None = None) -> Any:
    """Read a checkpoint of any format into dicts, lists and tuples of numpy arrays.

    With `like`, the result has that value's types instead, as `walk` goes through it. Another
    variant, length, shape or dtype raises `MismatchError` before any array is read.
    """
    checkpoint = open_checkpoint(path, step=step)
    if like is None:
        arrays = arrays_of(checkpoint.tree)
        loaded = dict(zip((path for path, _ in arrays), _read_all(arrays), strict=True))
        return plain(map_leaves(checkpoint.tree, loaded.get))

    def read(requests: list[Request]) -> Sequence[Any]:
        return _read_all([(path, stored) for path, _, stored in requests])

    try:
        return restore(walk, like, checkpoint.tree, read)
    except PtreeError as error:
        error.file = error.file or str(checkpoint.location)
        raise


def _read_all(arrays: Arrays) -> list[Array]:
    executor = Executor(remote=is_remote(arrays))
    check_sources(arrays, executor.budget)
    buffers = {path: np.empty(leaf.shape, leaf.dtype) for path, leaf in arrays}

    def fill(part: Part, scratch: Scratch, advance: Advance) -> None:
        part.leaf.fill(part.window, buffers[part.path][windows.selector(part.window)], scratch)
        advance(part.size)

    scan(parts_of(arrays), fill, executor)
    return list(buffers.values())
