"""Publishing on a local disk: build in a hidden sibling of the target, flush, and rename."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import zlib
from collections.abc import Callable
from contextlib import suppress

from ptreecli.errors import StorageError
from ptreecli.storage import syscalls
from ptreecli.storage.local import LocalStore, reporting
from ptreecli.storage.staging import SUFFIX, Staging
from ptreecli.storage.store import Location


def staging_folder(target: str) -> str:
    parent, name = os.path.split(target)
    encoded = os.fsencode(name)
    short = name if len(encoded) <= 200 else f"{zlib.crc32(encoded):08x}"
    return os.path.join(parent, f".{short}{SUFFIX}")


class LocalStaging(Staging):
    """The sibling holds `lock`, the output `new` and, between two renames, the target as `old`."""

    def __init__(self, store: LocalStore, key: str) -> None:
        self._shown, self._target = key, store.identity(key)
        self._folder = self.spill_folder = staging_folder(self._target)
        self._new, self._old = (os.path.join(self._folder, name) for name in ("new", "old"))
        self._lock: int | None = None
        self.output = Location(store, self._new)

    def free_space(self) -> int | None:
        folder = os.path.dirname(self._target)
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        usage = shutil.disk_usage(folder)
        return usage.free if usage.total else None  # Some FUSE mounts report only zeros.

    def claim(self) -> None:
        if (os.getcwd() + "/").startswith(self._target.rstrip("/") + "/"):
            hint = "The output is swapped as a whole, so run the command from outside it."
            raise StorageError("holds the current folder", file=self._shown, hint=hint)
        with reporting("write", self._shown):
            while self._lock is None:
                self._lock = self._try_lock()
            self._finish_swap()

    def begin(self) -> None:
        with reporting("write", self._shown):
            self._clear()

    def commit(self, replaces: Callable[[str], bool] | None) -> None:
        with reporting("write", self._shown):
            occupied = os.path.lexists(self._target)
            if occupied and replaces and os.path.isdir(self._target):
                self._keep_strangers(replaces)
            if occupied and os.path.isdir(self._target) == os.path.isdir(self._new):
                with suppress(OSError):  # A private checkpoint stays private, where modes exist.
                    shutil.copymode(self._target, self._new)
            syscalls.flush_tree(self._new)
            if not occupied:
                os.rename(self._new, self._target)
            elif replaces is None:
                os.rmdir(self._target)  # Fails unless it is the empty folder that we were given.
                os.rename(self._new, self._target)
            elif not (os.path.isdir(self._new) or os.path.isdir(self._target)):
                os.replace(self._new, self._target)
            elif not syscalls.exchange(self._new, self._target):
                os.rename(self._target, self._old)
                self._finish_swap()
            syscalls.flush(os.path.dirname(self._target))

    def release(self) -> None:
        if self._lock is None:
            return
        # What cannot be removed now is removed by the next run.
        with suppress(OSError):
            self._finish_swap()
            self._clear()
            os.unlink(os.path.join(self._folder, "lock"))
        os.close(self._lock)
        self._lock = None
        with suppress(OSError):
            os.rmdir(self._folder)

    def _try_lock(self) -> int | None:
        """The held lock, or None if its last holder removed it under us."""
        path = os.path.join(self._folder, "lock")
        leftover = os.path.lexists(path)
        os.makedirs(self._folder, exist_ok=True)
        if os.path.islink(self._folder):
            raise StorageError("is a link, and ptree needs this name", file=self._folder)
        try:
            lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except FileNotFoundError:
            return None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Where the file system has no locks, the lock file itself stands for one.
            held = error.errno in (errno.EAGAIN, errno.EACCES)
            if held or leftover:
                os.close(lock)
                hint = "Wait for it." if held else f"If none is, remove {self._folder}."
                raise StorageError(
                    "another ptree is writing this output", file=self._shown, hint=hint
                ) from None
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(lock), os.stat(path)):
                return lock
        os.close(lock)
        return None

    def _finish_swap(self) -> None:
        # `old` appears only after `new` is complete and on disk.
        if os.path.lexists(self._old) and not os.path.lexists(self._target):
            os.rename(self._new if os.path.lexists(self._new) else self._old, self._target)

    def _clear(self) -> None:
        # `old` goes first: beside a half-built `new` it would look like a swap to finish.
        for name in sorted(os.listdir(self._folder), key=lambda name: name != "old"):
            path = os.path.join(self._folder, name)
            if os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(path)
            elif name != "lock":
                os.unlink(path)

    def _keep_strangers(self, replaces: Callable[[str], bool]) -> None:
        """Link into the new output whatever the target holds besides the old checkpoint."""
        for folder, subfolders, names in os.walk(self._target):
            links = [name for name in subfolders if os.path.islink(os.path.join(folder, name))]
            if not (names or subfolders) and os.path.isdir(self._new):
                empty = os.path.join(self._new, os.path.relpath(folder, self._target))
                os.makedirs(empty, exist_ok=True)
            for name in names + links:
                original = os.path.join(folder, name)
                key = os.path.relpath(original, self._target)
                kept = os.path.join(self._new, key)
                if replaces(key) or os.path.isfile(kept):
                    continue
                try:
                    os.makedirs(os.path.dirname(kept), exist_ok=True)
                    _link_or_copy(original, kept)
                except OSError as error:
                    raise StorageError(
                        f"holds {key}, which is no part of the checkpoint and cannot be kept",
                        file=self._shown,
                        hint="Move it away, or choose another output.",
                    ) from error


def _link_or_copy(original: str, kept: str) -> None:
    if os.path.lexists(kept):
        raise FileExistsError(kept)
    try:
        os.link(original, kept, follow_symlinks=False)
    except OSError:
        shutil.copy2(original, kept, follow_symlinks=False)
