"""One task's working memory: open files, and half-read chunks."""

from __future__ import annotations

import functools
import resource
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from contextlib import closing
from typing import Any, Self, TypeVar

from ptreecli.lazy.codecs import CHECKSUM_BYTES, Chunk, Decoder
from ptreecli.lazy.elementwise import Loss
from ptreecli.lazy.team import Spill, Team
from ptreecli.storage.store import InMemory, Reader, Source
from ptreecli.units import MiB

T = TypeVar("T")

_OPEN_FILES = 4
_REMEMBERED = 64
_thread = threading.local()  # Its last task's `buffer`: a new one is cleared under the GIL.


def block_size(allowance: int, most: int = 2 * MiB) -> int:
    """How many bytes to move at a time. A few such blocks are alive at once."""
    return max(min(allowance // 16, most), 16)


def is_large(chunk_bytes: int, block: int) -> bool:
    """A large chunk is streamed, never held, and all that reads it belongs in one task."""
    return chunk_bytes > 2 * block


class Scratch:
    """Lets leaves be read window by window, in any order, in about `allowance` bytes.

    Reading in storage order decodes each chunk once. A chunk that is needed again after it was let
    go is decoded once more, to disk. Leave the `with` block, or call `settle`, before trusting what
    was read: the checksum of a half-read chunk is verified only then.
    """

    def __init__(
        self, allowance: int = 64 * MiB, spill_folder: str | None = None, team: Team | None = None
    ) -> None:
        self.allowance, self.block = allowance, block_size(allowance)
        self.kernel_block = block_size(allowance, 4 * MiB)
        """Kernels need no temporaries, and the fewer their calls, the less the GIL is held."""
        self.team, self._is_alone = team or Team(spill_folder), team is None
        self._readers, self._stream_readers = _OpenFiles(_OPEN_FILES), _OpenFiles(_most_streams())
        self._held: OrderedDict[Chunk, InMemory | _Stream] = OrderedDict()
        self._costs: dict[Chunk, int] = {}  # Of those that are held.
        self._held_bytes = 0
        self._let_go: set[Chunk] = set()
        self._spilled: dict[Chunk, Spill] = {}
        self._remembered: OrderedDict[Hashable, Any] = OrderedDict()
        self.kept: dict[Hashable, Any] = {}
        """What leaves have worked out once, within their `overhead`, and need for every window."""
        self.losses: Counter[Loss] = Counter()
        """How many values casts could not keep."""
        self.errors: dict[str, tuple[float, float]] = {}
        """For each weight that was quantised, the sums of its squared errors and squared values."""
        self.owed_checks: dict[Hashable, Callable[[], None]] = {}
        """For leaves with checksums of their own: what `settle` must run."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                self.settle()
        finally:
            self.abandon()
            self._readers.close_all()
            if "buffer" in vars(self):
                _thread.buffer = vars(self).pop("buffer")
            if self._is_alone:
                self.team.close()

    def settle(self) -> None:
        """Verify and let go of all half-read chunks."""
        while self.owed_checks:
            self.owed_checks.popitem()[1]()
        while self._held:
            self.release(next(iter(self._held)))

    def abandon(self) -> None:
        """Let go of all half-read chunks unverified, after an error."""
        self.owed_checks.clear()
        self._held.clear()
        self._costs.clear()
        self._stream_readers.close_all()
        self._held_bytes = 0

    @functools.cached_property
    def buffer(self) -> memoryview:
        """For bytes that only pass through, with room for a chunk's checksum."""
        spare, size = vars(_thread).pop("buffer", b""), self.block + CHECKSUM_BYTES
        return memoryview(spare if len(spare) == size else bytearray(size))

    def reader(self, source: Source) -> Reader:
        """An open file, good until a few others have been asked for."""
        return self._readers.get(source, source)

    def remember(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Keep something small, such as a shard's index, while it is in use."""
        if key not in self._remembered:
            if len(self._remembered) >= _REMEMBERED:
                self._remembered.popitem(last=False)
            self._remembered[key] = compute()
        self._remembered.move_to_end(key)
        value: T = self._remembered[key]
        return value

    def decode_whole(self, chunk: Chunk, buffer: memoryview) -> None:
        decoder = Decoder(chunk, self.reader(chunk.span.source))
        decoder.read_into(0, buffer)
        decoder.finish()

    def read_chunk(self, chunk: Chunk, offset: int, buffer: memoryview) -> None:
        """Fill `buffer` from the decoded bytes of `chunk`."""
        if not chunk.encoding.codecs and not chunk.encoding.checksum:
            chunk.check_length()
            self.reader(chunk.span.source).read_into(chunk.span.offset + offset, buffer)
            return
        held = self._held.get(chunk)
        if held is None and len(buffer) == chunk.size:
            self.decode_whole(chunk, buffer)
            return
        if isinstance(held, _Stream) and offset < held.decoder.position:
            self.release(chunk)
            held = None
        if held is None and chunk in self._let_go:
            (self._spilled.get(chunk) or self._spill(chunk)).read_into(offset, buffer)
            return
        (held or self._hold(chunk)).read_into(offset, buffer)
        self._held.move_to_end(chunk)

    def release(self, chunk: Chunk) -> None:
        """Say that `chunk` is probably not needed again."""
        held = self._held.pop(chunk, None)
        if held is None:
            return
        self._held_bytes -= self._costs.pop(chunk)
        if isinstance(held, _Stream):
            self._let_go.add(chunk)
            with closing(held):
                held.decoder.finish()

    def _hold(self, chunk: Chunk) -> InMemory | _Stream:
        streamed = is_large(chunk.size, self.block) and chunk.encoding.streams
        cost = chunk.stream_memory() if streamed else chunk.size
        while self._held and self._held_bytes + cost > self.allowance // 2:
            oldest = next(iter(self._held))
            self._let_go.add(oldest)
            self.release(oldest)
        held: InMemory | _Stream
        if is_large(chunk.size, self.block):
            held = _Stream(chunk, self._stream_readers)
        else:
            held = InMemory(bytearray(chunk.size), chunk.name)
            self.decode_whole(chunk, memoryview(held.data))
        self._held[chunk], self._costs[chunk] = held, cost
        self._held_bytes += cost
        return held

    def _spill(self, chunk: Chunk) -> Spill:
        spill = self.team.spill(chunk.size)
        buffer = memoryview(bytearray(min(self.block, chunk.size)))
        with closing(_Stream(chunk, self._stream_readers)) as stream:
            for offset in range(0, chunk.size, len(buffer)):
                piece = buffer[: chunk.size - offset]
                stream.read_into(offset, piece)
                spill.write(offset, piece)
            stream.decoder.finish()
        return self._spilled.setdefault(chunk, spill)


def _most_streams() -> int:
    """The files that one of up to some tens of threads may keep open for its streams."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 64 if limit == resource.RLIM_INFINITY else min(max(limit // 64, 1), 64)


class _OpenFiles:
    """At most `most` readers. The least recently used is closed, and opened again if need be."""

    def __init__(self, most: int) -> None:
        self._most, self._readers = most, OrderedDict[object, Reader]()

    def get(self, key: object, source: Source) -> Reader:
        reader = self._readers.get(key)
        if reader is None:
            if len(self._readers) >= self._most:
                self._readers.popitem(last=False)[1].close()
            reader = self._readers[key] = source.open()
        else:
            self._readers.move_to_end(key)
        return reader

    def close(self, key: object) -> None:
        if key in self._readers:
            self._readers.pop(key).close()

    def close_all(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()


class _StreamFile:
    """A reader for one chunk alone, so that a download runs on between reads."""

    def __init__(self, chunk: Chunk, files: _OpenFiles) -> None:
        self._source, self._files = chunk.span.source, files

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._files.get(self, self._source).read_into(offset, buffer)

    def close(self) -> None:
        self._files.close(self)


class _Stream:
    def __init__(self, chunk: Chunk, files: _OpenFiles) -> None:
        file = _StreamFile(chunk, files)
        self.decoder = Decoder(chunk, file)
        self.read_into, self.close = self.decoder.read_into, file.close
