"""Saves that go on while training does: the snapshot, the thread, and the wait at exit."""

from __future__ import annotations

import concurrent.futures.thread
import contextvars
import copy
import functools
import itertools
import mmap
import operator
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ptreecli.arrays import windows
from ptreecli.arrays.deferred import Array, np
from ptreecli.engine.executor import Executor
from ptreecli.lazy.leaf import ArrayLeaf, arrays_of
from ptreecli.lazy.memory import HeldArray
from ptreecli.ops.load.read import read_into
from ptreecli.tree.paths import Path
from ptreecli.tree.stored import map_leaves

THREADS = min(max(os.cpu_count() or 1, 2), 16)  # More than cores only hold training up.

_unsettled: set[Saving] = set()  # In flight, or failed without anybody's knowing.
os.register_at_fork(after_in_child=_unsettled.clear)
_failing_exits: list[_FailingExit] = []
_spare: list[mmap.mmap] = []  # The last snapshot's memory. New pages can cost more than a copy.


class Saving:
    """A save in the background."""

    def __init__(self, tree: Any, write: Callable[[], object]) -> None:
        memory = _take_snapshot(tree)
        self._outcome = outcome = concurrent.futures.Future[None]()

        def run() -> None:
            failure = None
            try:
                write()
            except BaseException as error:
                failure = error
            _drop_snapshot(tree, memory)
            if failure:
                outcome.set_exception(failure)
            else:
                outcome.set_result(None)
                _unsettled.discard(self)

        _wait_at_exit()
        _unsettled.add(self)
        context = contextvars.copy_context()  # What the caller has allowed holds there too.
        threading.Thread(target=context.run, args=[run], name="ptree-save").start()

    def done(self) -> bool:
        """Whether it has finished or failed."""
        return self._outcome.done()

    def result(self, timeout: float | None = None) -> None:
        """Wait until it is durable, and raise what went wrong, or `TimeoutError`."""
        self._outcome.exception(timeout)
        _unsettled.discard(self)
        self._outcome.result()


def settle(saving: Saving) -> None:
    """Wait for it, and raise a failure that has not been raised yet."""
    if saving in _unsettled:
        saving.result()


def detached(tree: Any) -> Any:
    """A snapshot changes the leaves in memory, so those below the caller's lazy ones are copied."""
    copies: dict[int, Any] = {}

    def own(_: Path, leaf: Any) -> Any:
        sources = [*leaf.sources()] if isinstance(leaf, ArrayLeaf) and leaf.inputs else []
        if not any(isinstance(each, HeldArray) for each in sources):
            return leaf
        for each in sources:
            copies.setdefault(id(each), copy.copy(each) if isinstance(each, HeldArray) else each)
        return copy.deepcopy(leaf, copies)

    return map_leaves(tree, own)


def _held(tree: Any) -> list[HeldArray]:
    sources = (each for _, leaf in arrays_of(tree) for each in leaf.sources())
    return [leaf for leaf in sources if isinstance(leaf, HeldArray)]


def _take_snapshot(tree: Any) -> mmap.mmap | None:
    """Give the arrays in memory shards that their owner cannot change. Tied ones share theirs."""
    held = _held(tree)
    distinct = {id(leaf.pieces): leaf for leaf in held}
    copies: dict[int, dict[Any, Any]] = {key: {} for key in distinct}
    memory = None
    for keep in {leaf.pieces.keep for leaf in held}:
        shards = [
            (key, leaf, window)
            for key, leaf in distinct.items()
            if leaf.pieces.keep is keep
            for window in leaf.pieces.shards
        ]
        if keep:
            arrays = keep([leaf.pieces.shards[window] for _, leaf, window in shards])
        else:
            arrays, memory = _copied([(leaf, window) for _, leaf, window in shards])
        for (key, _, window), array in zip(shards, arrays, strict=True):
            copies[key][window] = array
    for leaf, own in [(leaf, copies[id(leaf.pieces)]) for leaf in held]:
        leaf.pieces = leaf.pieces._replace(shards=own, to_host=operator.getitem, keep=None)
    return memory


def _copied(shards: list[tuple[HeldArray, windows.Window]]) -> tuple[list[Array], mmap.mmap]:
    """All in one piece of memory, each at a multiple of 64 bytes."""
    sizes = [windows.volume(window) * leaf.element.size for leaf, window in shards]
    *starts, total = itertools.accumulate([-(-size // 64) * 64 for size in sizes], initial=0)
    memory = None
    with suppress(IndexError):
        memory = _spare.pop()
    if memory is None or len(memory) < total:
        memory = mmap.mmap(-1, max(total, 1), mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    arrays, targets, whole = [], {}, np.frombuffer(memory, np.uint8)
    for n, ((leaf, window), start, size) in enumerate(zip(shards, starts, sizes, strict=True)):
        part = whole[start : start + size].view(leaf.dtype).reshape(windows.extents(window))
        arrays.append((path := Path(n), leaf))
        targets[path] = {window: part}
    read_into(arrays, targets, Executor(jobs=THREADS))
    return [part for each in targets.values() for part in each.values()], memory


def _drop_snapshot(tree: Any, memory: mmap.mmap | None) -> None:
    """Free the copies now, since a traceback may keep the tree alive for long."""
    for leaf in _held(tree):
        leaf.pieces = leaf.pieces._replace(shards={})
    if memory is not None:
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_FREE)  # The system takes the pages back if it needs them.
            _spare[:] = [memory]


@functools.cache
def _wait_at_exit() -> None:
    # No public hook is early enough: by `atexit`, and even once the main thread can be joined,
    # thread pools refuse new work. These hooks run last first, so this one runs before that of the
    # pools, which is why their module is imported above.
    threading._register_atexit(_settle_all)  # type: ignore[attr-defined]


def _settle_all() -> None:
    for saving in list(_unsettled):
        try:
            saving.result()
        except Exception as error:
            print("ptree: a background save failed:", file=sys.stderr)
            traceback.print_exception(error)
            _failing_exits.append(_FailingExit())


class _FailingExit:
    """An exit hook cannot set the status. This does, once all the other hooks have run."""

    def __del__(self, exit: Callable[[int], object] = os._exit) -> None:
        exit(1)
