"""The local file system."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from ptreecli.errors import StorageError, changed, missing, os_failure, reporting, truncated
from ptreecli.storage.staging import SUFFIX
from ptreecli.storage.store import (
    UNFINISHED,
    Location,
    Sink,
    Stamp,
    Store,
    WriteMode,
    still_written,
)
from ptreecli.units import MiB

HIDDEN = (SUFFIX, "lost+found")
"""At a mount point these are no content: our work folder, and the file system's own."""

_WRITE_BACK_EVERY = 2 * MiB
_MOST_BUFFERS = 1024  # IOV_MAX
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


class LocalStore(Store):
    """Keys are paths as the user typed them. They keep their meaning in another process."""

    can_patch = can_link = True

    def __init__(self) -> None:
        super().__init__()
        self._base: str | None = None
        with suppress(FileNotFoundError):
            self._base = os.getcwd()

    def path(self, key: str) -> str:
        if key.startswith("/"):
            return key
        if self._base is None:
            hint = "Change to another folder, or give the full path."
            raise StorageError("the current folder no longer exists", file=key, hint=hint)
        return f"{self._base}/{key}"

    def describe(self, key: str) -> str:
        return key or "."

    def absolute(self, key: str) -> str:
        return os.path.normpath(self.path(key))

    def identity(self, key: str) -> str:
        return os.path.realpath(self.path(key))

    def stat(self, key: str) -> Stamp | None:
        try:
            return _stamp(os.stat(self.path(key)))
        except UnicodeError:
            return None
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise os_failure(error, "read", key) from error

    def is_same(self, first: Stamp, now: Stamp | None) -> bool:
        if now is None or (now.size, now.version) != (first.size, first.version):
            return False
        # Inode numbers differ between mounts of one bucket, so an equal ctime has to be enough.
        # Another one is harmless if a hard link or a chmod explains it, and else means `cp -p`.
        is_explained = first.rights != now.rights or max(first.links, now.links) > 1
        return first.ctime == now.ctime or (first.inode == now.inode and is_explained)

    def entries(self, key: str) -> dict[str, bool] | None:
        try:
            with os.scandir(self.path(key)) as found:
                names = {each.name: each.is_dir() for each in found if each.name not in HIDDEN}
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise os_failure(error, "list", self.describe(key)) from error
        if UNFINISHED in names and self.stat(self.join(key, UNFINISHED)):
            with suppress(OSError), open(f"{self.path(key)}/{UNFINISHED}", "rb") as marker:
                raise still_written(self.describe(key), marker.read(4096))
        return names

    def scan(self, key: str) -> dict[str, Stamp]:
        found: dict[str, Stamp] = {}
        pending = [(self.path(key), "")]
        with reporting("list", self.describe(key)):
            while pending:
                folder, prefix = pending.pop()
                with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
                    for entry in entries:
                        if entry.is_dir(follow_symlinks=False):
                            if entry.name not in HIDDEN:
                                pending.append((entry.path, f"{prefix}{entry.name}/"))
                        elif entry.is_file() and (stamp := _stamp(entry.stat())):
                            found[prefix + entry.name] = stamp
        return found

    def times(self, key: str) -> dict[str, float]:
        found = {"": stamp} if (stamp := self.stat(key)) else self.scan(key)
        return {name: int(each.version) / 1e9 for name, each in found.items()}

    def names(self, key: str) -> Iterator[str]:
        root, closed = os.path.join(self.path(key), ""), list[str]()
        for folder, subfolders, files in os.walk(
            root, onerror=lambda error: closed.append(error.filename)
        ):
            links = [name for name in subfolders if os.path.islink(os.path.join(folder, name))]
            inner = folder[len(root) :]
            yield from (f"{inner}/{name}" if inner else name for name in files + links)
            if inner and not (subfolders or files):
                yield inner
        yield from filter(None, (folder[len(root) :] for folder in closed))

    def open(self, key: str) -> _LocalReader:
        first_seen = self.stamp(key)
        if first_seen is None:
            raise missing(key)
        try:
            reader = _LocalReader(os.open(self.path(key), os.O_RDONLY), key)
        except FileNotFoundError:
            raise changed(key) from None
        except OSError as error:
            raise os_failure(error, "read", key) from error
        if not self.is_same(first_seen, _stamp(os.fstat(reader.descriptor))):
            reader.close()
            raise changed(key)
        return reader

    @contextmanager
    def create(self, key: str, size: int, mode: WriteMode) -> Iterator[Sink]:
        # No O_TRUNC: a second run of the same task must not empty the file under the first.
        with self.patch(key, 0, mode) as sink:
            yield sink
            if not sink.is_new:
                with reporting("write", key):
                    os.ftruncate(sink.descriptor, sink.offset)

    @contextmanager
    def patch(self, key: str, offset: int, mode: WriteMode) -> Iterator[_LocalSink]:
        with reporting("write", key):
            descriptor, is_new = _open_for_writing(self.path(key))
        try:
            yield _LocalSink(descriptor, offset, key, is_new=is_new)
            if mode.flush:
                with reporting("write", key):
                    os.fsync(descriptor)
        finally:
            with reporting("write", key):
                os.close(descriptor)

    def link(self, key: str, original: Location) -> bool:
        path = self.path(key)
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.link(original.identity, path)
        except FileExistsError:
            return os.path.samefile(original.identity, path)
        except OSError:
            return False
        return True

    def delete(self, key: str) -> None:
        with reporting("remove", key), suppress(FileNotFoundError):
            os.unlink(self.path(key))


def _open_for_writing(path: str) -> tuple[int, bool]:
    """A descriptor, and whether the file is new. Among many threads each system call costs a turn
    at the interpreter, so this makes few."""
    flags = os.O_WRONLY | os.O_CREAT
    try:
        try:
            return os.open(path, flags | os.O_EXCL, 0o666), True
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            return os.open(path, flags | os.O_EXCL, 0o666), True
    except FileExistsError:
        return os.open(path, flags, 0o666), False


def _stamp(status: os.stat_result) -> Stamp | None:
    return stamp_of(status) if stat.S_ISREG(status.st_mode) else None


def stamp_of(status: os.stat_result) -> Stamp:
    version, rights = str(status.st_mtime_ns), (status.st_mode, status.st_uid, status.st_gid)
    return Stamp(
        status.st_size, version, status.st_ctime_ns, status.st_ino, status.st_nlink, rights
    )


class _LocalReader:
    def __init__(self, descriptor: int, name: str) -> None:
        self.descriptor, self._name = descriptor, name

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.scatter(offset, [buffer])

    def scatter(self, offset: int, buffers: Sequence[memoryview]) -> None:
        end = offset + sum(map(len, buffers))
        while offset < end:
            try:
                count = os.preadv(self.descriptor, buffers[:_MOST_BUFFERS], offset)
            except OSError as error:
                raise os_failure(error, "read", self._name) from error
            if not count:
                raise truncated(self._name, os.fstat(self.descriptor).st_size, end)
            if (offset := offset + count) < end:
                buffers = _after(count, buffers)

    def close(self) -> None:
        os.close(self.descriptor)


def _after(count: int, buffers: Sequence[memoryview]) -> list[memoryview]:
    """What is left of the buffers once `count` bytes are done."""
    full = 0
    while count >= len(buffers[full]):
        count -= len(buffers[full])
        full += 1
    return [buffers[full][count:], *buffers[full + 1 :]]


class _LocalSink:
    def __init__(self, descriptor: int, offset: int, name: str, *, is_new: bool) -> None:
        self.descriptor, self.offset, self._name = descriptor, offset, name
        self.is_new, self._written_back = is_new, offset

    def tell(self) -> int:
        return self.offset

    def write(self, data: bytes | memoryview, /) -> None:
        self.write_all([memoryview(data)])

    def write_all(self, pieces: Sequence[memoryview]) -> None:
        end = self.offset + sum(map(len, pieces))
        try:
            while self.offset < end:
                count = os.pwritev(self.descriptor, pieces[:_MOST_BUFFERS], self.offset)
                self.offset += count
                pieces = _after(count, pieces) if self.offset < end else ()
        except OSError as error:
            raise os_failure(error, "write", self._name) from error
        pending = self.offset - self._written_back
        if pending >= _WRITE_BACK_EVERY and hasattr(os, "posix_fadvise"):
            # This starts the disk now, without waiting for it, and leaves little for the commit.
            with suppress(OSError):
                advice = os.POSIX_FADV_DONTNEED
                os.posix_fadvise(self.descriptor, self._written_back, pending, advice)
            self._written_back = self.offset
