"""What every kind of storage offers, and the two ways to point into one: locations and spans."""

from __future__ import annotations

import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, closing
from typing import NamedTuple, Protocol

from ptreecli.errors import DamageError, StorageError, changed, missing, truncated

UNFINISHED = ".ptree-unfinished"
"""A folder that holds this file is being written. Its text says what to do about it."""

_NO_BYTES = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")  # Surrogates that stand for no byte.


class Stamp(NamedTuple):
    """A file's size, and a value that changes whenever its content does."""

    size: int
    version: str
    # On a disk the version is the modification time, which programs can set. These tell more.
    ctime: int = 0
    inode: int = 0
    links: int = 1
    rights: tuple[int, ...] = ()


class Reader(Protocol):
    """An open file, for one thread."""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill all of `buffer`, or raise."""

    def close(self) -> None: ...


def scatter(reader: Reader, offset: int, buffers: Sequence[memoryview]) -> None:
    """Fill the buffers from bytes that lie end to end: on a disk, in one call."""
    if hasattr(reader, "scatter"):
        reader.scatter(offset, buffers)
        return
    for buffer in buffers:
        reader.read_into(offset, buffer)
        offset += len(buffer)


class Sink(Protocol):
    def write(self, data: bytes | memoryview, /) -> object:
        """Append all of `data`, which the caller may then reuse."""

    def tell(self) -> int:
        """The offset in the file that has been reached."""


def write_all(sink: Sink, pieces: Sequence[memoryview]) -> None:
    """On a disk, in one call."""
    if hasattr(sink, "write_all"):
        sink.write_all(pieces)
        return
    for piece in pieces:
        sink.write(piece)


class WriteMode(NamedTuple):
    budget: int = 0  # The job's memory, a share of which uploads may take.
    flush: bool = False  # Flush each file: a commit cannot flush what another machine wrote.


class Source(Protocol):
    """Anything that holds bytes at offsets. `str()` names it in messages."""

    def size(self) -> int | None: ...

    def open(self) -> Reader: ...


class Store(ABC):
    """Files under `/`-separated keys. It remembers the stamp of each file that it was asked about,
    so that it asks once, and can tell later whether an input has changed."""

    remote = False  # Requests are slow: make few, and many at once.
    versions_are_digests = False  # A stamp's version is a hash of the file's content.
    can_patch = can_link = False

    def __init__(self) -> None:
        self.seen: dict[str, Stamp] = {}

    @abstractmethod
    def describe(self, key: str) -> str:
        """The key as messages show it."""

    def is_out_of_reach(self, key: str) -> bool:
        """The file is listed, but cannot be fetched now."""
        return False

    @abstractmethod
    def stat(self, key: str) -> Stamp | None:
        """The present stamp of a file; None for a folder or for nothing."""

    @abstractmethod
    def entries(self, key: str) -> dict[str, bool] | None:
        """The names in a folder, each with whether it is a folder too. None if it is no folder."""

    @abstractmethod
    def scan(self, key: str) -> dict[str, Stamp]:
        """All files below a folder, by their keys relative to it."""

    @abstractmethod
    def open(self, key: str) -> Reader: ...

    def read_into(self, key: str, offset: int, buffer: memoryview) -> None:
        """One read that no other follows, so that nothing more need be fetched."""
        with closing(self.open(key)) as reader:
            reader.read_into(offset, buffer)

    def create(self, key: str, size: int, mode: WriteMode) -> AbstractContextManager[Sink]:
        """Write a whole file, of about `size` bytes if that is known. Doing so twice with the same
        bytes, even at once, is harmless."""
        raise self._read_only(key)

    def patch(self, key: str, offset: int, mode: WriteMode) -> AbstractContextManager[Sink]:
        """Write part of a file, while other threads write other parts. Needs `can_patch`."""
        raise self._read_only(key)

    def link(self, key: str, original: Location) -> bool:
        """Give `key` the bytes of `original`, whose store `can_link`, without sending them."""
        return False

    def delete(self, key: str) -> None:
        """Remove a file, if it is there."""
        raise self._read_only(key)

    @property
    def rewrite_seconds(self) -> float:
        """The least time between two writes of one file."""
        return 0

    def write_buffer(self, size: int, budget: int) -> int:
        """The memory that writing a file of this size takes."""
        return 0

    def _read_only(self, key: str) -> StorageError:
        return StorageError("cannot be written", file=self.describe(key))

    def absolute(self, key: str) -> str:
        """A name that is the same from any current folder."""
        return self.describe(key)

    def identity(self, key: str) -> str:
        """One spelling for all the names of a file or folder."""
        return self.describe(key)

    def join(self, key: str, name: str) -> str:
        """The key of `name` in a folder. Names come from untrusted files."""
        escapes = name.startswith("/") or ".." in name.split("/")
        if escapes or "\0" in name or (not name.isascii() and _NO_BYTES.search(name)):
            cause = "lies outside its folder" if escapes else "no file can be called"
            raise DamageError(
                f"names {name!r}, which {cause}",
                code="unsafe-name",
                file=self.describe(key),
                hint="Do not trust this checkpoint.",
            )
        # posixpath.join takes four times as long, and a plan joins several times for each chunk.
        return f"{key}/{name}" if name and key and key[-1] != "/" else key + name

    def stamp(self, key: str) -> Stamp | None:
        """The stamp that a file had when it was first seen."""
        stamp = self.seen.get(key)
        if stamp is None and (stamp := self.stat(key)):
            self.seen[key] = stamp
        return stamp

    def files(self, key: str) -> dict[str, Stamp]:
        """`scan`, which also answers later questions about files in that folder."""
        found, folder = self.scan(key), posixpath.join(key, "")
        for name, stamp in found.items():
            self.seen.setdefault(folder + name, stamp)
        return found

    def times(self, key: str) -> dict[str, float]:
        """When each file of `scan` was written, if that is known. A lone file has the empty key."""
        return {}

    def names(self, key: str) -> Iterable[str]:
        """The keys of `scan`, and of whatever lies there that is no file and holds none."""
        return self.scan(key)

    def span(self, key: str) -> Span | None:
        stamp = self.stamp(key)
        return None if stamp is None else Span(Location(self, key), 0, stamp.size)

    def is_same(self, first: Stamp, now: Stamp | None) -> bool:
        """Whether a file that had the `first` stamp still has the same content."""
        return first == now

    def check_unchanged(self) -> None:
        """Raise if a file is no longer as it was first seen."""
        for key, stamp in list(self.seen.items()):
            if not self.is_same(stamp, self.stat(key)):
                raise changed(self.describe(key))


class Location(NamedTuple):
    """A file or a folder in a store, whether or not it exists."""

    store: Store
    key: str

    def __truediv__(self, name: str) -> Location:
        return Location(self.store, self.store.join(self.key, name))

    def __str__(self) -> str:
        return self.store.describe(self.key)

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def parent(self) -> Location:
        return Location(self.store, posixpath.dirname(self.key))

    @property
    def identity(self) -> str:
        return self.store.identity(self.key)

    def size(self) -> int | None:
        stamp = self.store.stamp(self.key)
        return None if stamp is None else stamp.size

    def entries(self) -> dict[str, bool] | None:
        return self.store.entries(self.key)

    def files(self) -> dict[str, Stamp]:
        return self.store.files(self.key)

    def span(self) -> Span | None:
        """Where this file's bytes lie, which in a database or an archive is in another file."""
        return self.store.span(self.key)

    def require(self) -> Span:
        span = self.span()
        if span is None:
            raise missing(self)
        return span

    def open(self) -> Reader:
        return self.store.open(self.key)

    def read_once(self, offset: int, buffer: memoryview) -> None:
        """Fetch these bytes and no others, whereas an open reader may fetch ahead."""
        self.store.read_into(self.key, offset, buffer)

    def create(self, size: int = 0) -> AbstractContextManager[Sink]:
        return self.store.create(self.key, size, WriteMode())

    def write(self, data: bytes) -> None:
        with self.create(len(data)) as sink:
            sink.write(data)


class Span(NamedTuple):
    """A range of bytes."""

    source: Source
    offset: int
    length: int

    def part(self, offset: int, length: int) -> Span:
        if offset < 0 or length < 0 or offset + length > self.length:
            raise truncated(self.source, self.offset + self.length, self.offset + offset + length)
        return Span(self.source, self.offset + offset, length)

    def check(self) -> None:
        """Raise unless the file is there and long enough."""
        size = self.source.size()
        if size is None:
            raise missing(self.source)
        if size < self.offset + self.length:
            raise truncated(self.source, size, self.offset + self.length)

    def read(self) -> bytes:
        self.check()
        buffer = bytearray(self.length)
        if read_once := getattr(self.source, "read_once", None):
            read_once(self.offset, memoryview(buffer))
        else:
            with closing(self.source.open()) as reader:
                reader.read_into(self.offset, memoryview(buffer))
        return bytes(buffer)


class InMemory:
    """Bytes at hand, as a source and as its own reader."""

    __slots__ = ("_name", "data")

    def __init__(self, data: bytes | bytearray, name: object) -> None:
        self.data, self._name = data, name

    def __str__(self) -> str:
        return str(self._name)

    def fingerprint(self) -> object:
        return self.data

    def size(self) -> int:
        return len(self.data)

    def span(self) -> Span:
        return Span(self, 0, len(self.data))

    def open(self) -> InMemory:
        return self

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = memoryview(self.data)[offset : offset + len(buffer)]

    def close(self) -> None:
        pass


def still_written(folder: str, advice: bytes) -> DamageError:
    """For a folder that holds the file `UNFINISHED`, with this text."""
    message = "this save is unfinished: a ptree command is at work on it, or was cut off"
    hint = advice[:2048].decode(errors="replace")
    return DamageError(message, code="unfinished", file=folder, hint=hint)


def folders_above(key: str) -> list[str]:
    """From the top down: `a` and `a/b` for `a/b/c`."""
    parts = key.split("/")
    return ["/".join(parts[:depth]) for depth in range(1, len(parts))]
