"""A span as a file, and several spans as one source."""

from __future__ import annotations

import bisect
import io
import itertools
from collections.abc import Sequence
from typing import Any

from ptreecli.errors import FormatError
from ptreecli.storage.store import Reader, Source, Span
from ptreecli.units import MiB

_LARGEST_READ = 512 * MiB


class SpanFile(io.RawIOBase):
    """A span as a file, for parsers that want one."""

    def __init__(self, span: Span) -> None:
        self._span, self._position = span, 0
        self._reader: Reader | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._span.length)[whence]
        if position < 0:
            raise OSError("an offset lies before the start")
        self._position = position
        return position

    def read(self, size: int = -1, /) -> bytes:
        left = max(self._span.length - self._position, 0)
        count = left if size < 0 else min(size, left)
        if count > _LARGEST_READ:
            raise FormatError(f"it has {count:,} bytes of metadata", file=self._span.source)
        data = self._span.part(self._position, count).read() if count else b""
        self._position += count
        return data

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(self._span.length - self._position, 0)]
        if len(view):
            self._reader = self._reader or self._span.source.open()
            self._reader.read_into(self._span.offset + self._position, view)
        self._position += len(view)
        return len(view)

    def close(self) -> None:
        if self._reader and not self.closed:
            self._reader.close()
        super().close()


class Joined:
    """A source made of spans, end to end."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = spans
        self.starts = [0, *itertools.accumulate(span.length for span in spans)]

    def __str__(self) -> str:
        return str(self.spans[0].source)

    def fingerprint(self) -> object:
        return self.spans

    def size(self) -> int:
        return self.starts[-1]

    def span(self) -> Span:
        return Span(self, 0, self.size())

    def open(self) -> Reader:
        return _JoinedReader(self)


class _JoinedReader:
    def __init__(self, joined: Joined) -> None:
        self._joined = joined
        self._readers: dict[Source, Reader] = {}

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while len(buffer):
            place = bisect.bisect_right(self._joined.starts, offset) - 1
            span, within = self._joined.spans[place], offset - self._joined.starts[place]
            if span.source not in self._readers:
                self._readers[span.source] = span.source.open()
            count = min(len(buffer), span.length - within)
            self._readers[span.source].read_into(span.offset + within, buffer[:count])
            buffer, offset = buffer[count:], offset + count

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()
