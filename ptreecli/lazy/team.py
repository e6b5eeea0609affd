"""Work that many windows need, such as a matrix's norm, done once by all threads that need it."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

from ptreecli.errors import reporting

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")
Spread: TypeAlias = Callable[[Callable[[Any, Any], Any], Iterable[Any]], Iterator[Any]]
"""Like `map`, over the team's threads. The function takes an item and its thread's scratch."""


class Shared(NamedTuple):
    """A pin that threads can share. Only on a cluster does it bind its windows to one task."""

    key: Hashable


class Team:
    """What the tasks with a `Shared` pin have in common. Any other task is a team of one."""

    def __init__(self, spill_folder: str | None = None) -> None:
        self._folder, self._lock = spill_folder, threading.Lock()
        self._efforts: dict[Hashable, tuple[Future[Any], Any]] = {}  # Each with a queue of jobs.
        self._results: dict[Hashable, Any] = {}
        self._seen: set[Hashable] = set()
        self._file: IO[bytes] | None = None
        self._spilled_bytes = 0

    def once(self, key: Hashable, compute: Callable[[Spread], T], scratch: Any) -> T:
        """The first thread to ask computes it. The others do what that one spreads."""
        if key in self._results:
            return self._results[key]  # type: ignore[no-any-return]
        from concurrent.futures import Future
        from queue import Empty, SimpleQueue

        with self._lock:
            if is_first := key not in self._efforts:
                self._efforts[key] = Future(), SimpleQueue()
        whole, queue = self._efforts[key]

        def spread(function: Callable[[Any, Any], Any], items: Iterable[Any]) -> Iterator[Any]:
            jobs = deque((Future[Any](), function, item) for item in items)
            for job in jobs:
                queue.put(job)
            while jobs:
                future = jobs.popleft()[0]
                with suppress(Empty):
                    while not future.done():
                        _settle(*queue.get_nowait(), scratch)
                yield future.result()

        if is_first:
            _settle(whole, compute, spread)
        while not whole.done() and (job := queue.get()):
            _settle(*job, scratch)
        queue.put(None)  # Wakes the next thread that waits.
        result: T = self._results.setdefault(key, whole.result())
        return result

    def is_new(self, key: Hashable) -> bool:
        """True the first time that `key` is given."""
        new = key not in self._seen
        self._seen.add(key)
        return new

    def spill(self, size: int) -> Spill:
        """Room in a nameless temporary file."""
        import tempfile

        folder = self._folder or tempfile.gettempdir()
        with self._lock, reporting("write a temporary file", folder):
            self._file = self._file or tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            self._spilled_bytes += size
            return Spill(self._file.fileno(), self._spilled_bytes - size, folder)

    def close(self) -> None:
        if self._file:
            self._file.close()


def _settle(future: Future[Any], function: Callable[..., Any], *arguments: Any) -> None:
    try:
        future.set_result(function(*arguments))
    except BaseException as error:  # It is raised in each thread that wants the result.
        future.set_exception(error)


class Spill(NamedTuple):
    descriptor: int
    start: int
    folder: str

    def write(self, offset: int, data: memoryview) -> None:
        with reporting("write a temporary file", self.folder):
            while len(data):
                count = os.pwrite(self.descriptor, data, self.start + offset)
                data, offset = data[count:], offset + count

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while len(buffer):
            count = os.preadv(self.descriptor, [buffer], self.start + offset)
            assert count, "read past the end of a spilled region"
            buffer, offset = buffer[count:], offset + count
