"""Publishing on a local disk: build in a hidden folder, flush, and swap or move into place."""

from __future__ import annotations

import errno
import fcntl
import functools
import os
import shutil
import stat
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress

from ptreecli.errors import StorageError, UsageError, os_failure, reporting, warn
from ptreecli.storage.local import folders, privacy, syscalls
from ptreecli.storage.local.journal import LocalJournal
from ptreecli.storage.local.move_in import MoveIn
from ptreecli.storage.local.store import HIDDEN, LocalStore, stamp_of
from ptreecli.storage.local.swap import Swap
from ptreecli.storage.staging import SUFFIX, Staging, advising, parents
from ptreecli.storage.store import Location, Stamp, folders_above

_MOST_LOOKS = 200


class LocalStaging(Staging):
    """The work folder holds `lock`, `journal` and the output `new`. It is the target's sibling
    `.NAME.ptree-tmp`, or lies inside a target from whose side nothing could be moved in."""

    journal: LocalJournal

    def __init__(self, store: LocalStore, key: str) -> None:
        super().__init__(Location(store, key))
        self._target = target = _resolve(store.path(key))
        self._parents = [os.path.dirname(target)]  # Up to the first that exists already.
        while not os.path.exists(self._parents[-1]):
            self._parents.append(os.path.dirname(self._parents[-1]))
        self._is_fixed = folders.is_mount(target) or not folders.is_writable(self._parents[-1])
        # A run that saw the target as a mount point may have begun inside it.
        self._is_inside = os.path.isdir(target if self._is_fixed else f"{target}/{SUFFIX}")
        self._base = target if self._is_inside else self._parents[-1]  # Must be writable.
        self._folder = f"{target}/{SUFFIX}" if self._is_inside else _sibling(target)
        self.spill_folder, self._new = self._folder, f"{self._folder}/new"
        self._swap, self._move_in = Swap(self._folder, target), MoveIn(self._folder, target)
        self._lock: int | None = None
        self._closed = 0  # The permissions that the output must not have.
        self._draining = ExitStack()
        self._found = folders.Listing({}, {}, {})
        self.output = Location(store, self._new)
        self.journal = LocalJournal(f"{self._folder}/journal", self._new)

    def free_space(self) -> int | None:
        usage = shutil.disk_usage(self._base)
        return usage.free if usage.total else None  # Some FUSE mounts report only zeros.

    def claim(self) -> None:
        with reporting("write", self._shown):
            while self._lock is None:
                self._lock = self._try_lock()
            self._draining.enter_context(syscalls.draining(self._lock))
            self._swap.finish()
        self._finish_move()

    def prepare(self, owns: Callable[[str], bool] | None, *, is_folder: bool) -> None:
        if not folders.is_writable(self._base):
            hint = "Check its permissions, or write somewhere else."
            raise StorageError(f"cannot write in {self._base}", file=self._shown, hint=hint)
        if (self._is_fixed or self._is_inside) and not (self._is_inside and is_folder):
            message = "is a mount point or has a read-only parent, so no file can take its place"
            hint = "Name a file inside a writable folder."
            raise StorageError(message, file=self._shown, hint=hint)
        super().prepare(owns, is_folder=is_folder)
        blocked = sorted(self._replaced.keys() & self._found.sealed.keys())
        for key in sorted({os.path.dirname(key) for key in self._replaced if key}):
            is_ours = key and self._found.folders[key].st_uid == os.geteuid()
            if not (is_ours or folders.is_writable(folders.below(self._target, key))):
                blocked.append(key)
        if blocked:
            message = "is part of the checkpoint to replace, but is mounted or not writable"
            file = folders.below(self._shown, blocked[0])
            raise StorageError(message, file=file, hint="Choose another output.")
        if owns and not is_folder:  # One file has no place even for an empty folder.
            self._others += sorted(self._found.folders.keys() - parents(self._replaced) - {""})
        self.check_names([] if is_folder else [""])

    def check_inputs(self, files: Iterable[Location]) -> None:
        @functools.cache
        def identity(folder: str) -> tuple[int, int] | None:
            with suppress(OSError):
                status = os.stat(folder)
                return status.st_dev, status.st_ino
            return None

        def entry(path: str) -> tuple[object, str]:
            """Equal through links and mounts, but not for a hard link, which outlives another."""
            return identity(os.path.dirname(path)), os.path.basename(path)

        doomed = {entry(folders.below(self._target, key)) for key in self._replaced}
        for store, key in files if doomed else ():
            chain = folders.link_chain(store.path(key)) if isinstance(store, LocalStore) else ()
            if not doomed.isdisjoint(map(entry, chain)):
                message = f"the output holds the input {key}, under another name"
                hint = "ptree never changes an input. Choose another output."
                raise UsageError(message, file=self._shown, hint=hint)

    def keep_private(self, inputs: Collection[Location]) -> None:
        paths = [folders.below(self._target, key) for key in _private(self._replaced)]
        for store in {store for store, _ in inputs if isinstance(store, LocalStore)}:
            keys = {key for each, key in inputs if each is store}
            # There may be a million chunks: their stamps tell which are worth a look.
            outer = keys & {above for key in keys for above in folders_above(key)}
            read = keys - outer
            closed = [key for key in _private(store.seen) if read & {key, *folders_above(key)}]
            paths += map(store.path, [*outer, *closed[:_MOST_LOOKS], *sorted(read)[:_MOST_LOOKS]])
        group = os.stat(self._folder).st_gid
        with suppress(OSError):  # Where it can, the output takes the group of what it replaces.
            old, user = self._replaced_status(), os.geteuid()
            if user == 0 or (old.st_uid == user and old.st_gid in os.getgroups()):
                group = old.st_gid
        self._closed = privacy.closed_bits(paths, self._folder, group)
        if self._closed:
            with suppress(OSError):
                os.chmod(self._folder, os.stat(self._folder).st_mode & ~self._closed)

    def begin(self, *, resuming: bool) -> None:
        with reporting("write", self._shown):
            if not resuming:
                self.journal.discard()
                self._clear()
                self._check_renaming()
                return
            for folder, _, names in os.walk(self._new):
                for name in names:
                    if name.endswith(".__lock"):  # A file that tensorstore had half written.
                        os.unlink(os.path.join(folder, name))

    def commit(self, last: Sequence[str]) -> None:
        with reporting("write", self._shown):
            self._keep_rights()
            if self._closed:
                privacy.close(self._new, self._closed)
            self.journal.flush_output()
            self._check_target(self._look(), lambda: folders.contents(self._new).files)
            # After an exchange `new` is the old checkpoint, which no run may take for its own work.
            with self.journal.set_aside():
                replaced = self._replaced.keys() & self._found.files.keys()
                if self._must_stay() or not self._swap.commit(self._found, replaced):
                    self._move_in.begin(replaced, [key[len(self._new) + 1 :] for key in last])
            self._finish_move()
            for parent in self._parents:
                syscalls.flush(parent)

    def release(self) -> None:
        if self._lock is None:
            return
        self._draining.close()
        try:
            with reporting("write", self._shown):
                self._swap.finish()
                if not (self.journal.exists() or self._move_in.is_under_way):
                    self._clear()
        except StorageError as error:  # The next run tries again.
            warn(str(error))
        finally:
            with suppress(OSError):
                os.unlink(os.path.join(self._folder, "lock"))
            os.close(self._lock)
            self._lock = None
        with suppress(OSError):
            for made in [self._folder, *self._parents[:-1]]:
                os.rmdir(made)  # Fails unless it is empty.

    def _look(self) -> dict[str, Stamp]:
        with reporting("list", self._shown):
            self._found = found = folders.contents(self._target)
        present = (found.files | found.sealed).items()
        return {key: stamp_of(each) for key, each in present if key.split("/")[0] not in HIDDEN}

    def _must_stay(self) -> bool:
        """Whether the target is a folder that something holds on to: a mount, or this process."""
        if not (self._found.folders and self._is_folder):
            return False
        with suppress(FileNotFoundError):
            if f"{os.getcwd()}/".startswith(f"{self._target}/"):
                return True
        return bool(self._found.sealed)

    def _replaced_status(self) -> os.stat_result:
        return os.stat(folders.below(self._target, next(iter(self._replaced), "")))

    def _keep_rights(self) -> None:
        """A private checkpoint stays private, and stays its owner's when root replaces it."""
        with suppress(OSError):
            old = self._replaced_status()
            folders.hand_over(self._new, old)
            if "" in self._replaced and not self._is_folder:
                os.chmod(self._new, stat.S_IMODE(old.st_mode))

    def _finish_move(self) -> None:
        if self._move_in.is_under_way:
            with advising(self._move_in.advice), reporting("write", self._shown):
                self.journal.discard()
                self._move_in.finish()

    def _check_renaming(self) -> None:
        """Every commit renames files, which some mounts of buckets cannot. Better to know now."""
        os.close(os.open(probe := f"{self._folder}/probe", os.O_WRONLY | os.O_CREAT, 0o666))
        try:
            os.replace(probe, f"{probe}d")
        except OSError as error:
            failure = os_failure(error, "rename files here", self._shown)
            failure.hint = "If this is a mounted bucket, write to its s3:// or gs:// address."
            raise failure from error

    def _try_lock(self) -> int | None:
        """The held lock, or None if its last holder removed it under us."""
        path = os.path.join(self._folder, "lock")
        leftover = os.path.lexists(path)
        if os.path.islink(self._folder):
            raise StorageError("is a link, and ptree needs this name", file=self._folder)
        os.makedirs(self._folder, exist_ok=True)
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
                hint = "Wait for it." if held else f"If none is, remove {path}."
                raise StorageError(
                    "another ptree is writing this output", file=self._shown, hint=hint
                ) from None
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(lock), os.stat(path)):
                return lock
        os.close(lock)
        return None

    def _clear(self) -> None:
        # `old` and `last` go first: beside a half-built `new` they would look like a commit.
        names = set(os.listdir(self._folder)) - {"lock"}
        for name in sorted(names, key=lambda name: name not in ("old", "last")):
            try:
                folders.remove(path := f"{self._folder}/{name}")
            except OSError as error:
                failure = os_failure(error, "remove this leftover of an earlier write", path)
                failure.hint = f"Have its owner move it away: it blocks writing {self._shown}."
                raise failure from error


def _private(stamps: Mapping[str, Stamp]) -> list[str]:
    return [key for key, stamp in stamps.items() if not stamp.rights[0] & stat.S_IROTH]


def _resolve(path: str) -> str:
    """A link to a folder is written through. A link to a file is itself replaced, since other
    links may lead to that file, as in the Hub's cache."""
    if not os.path.isfile(path):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def _sibling(target: str) -> str:
    parent, name = os.path.split(target)
    encoded = os.fsencode(name)
    short = name if len(encoded) <= 200 else f"{zlib.crc32(encoded):08x}"
    return os.path.join(parent, f".{short}{SUFFIX}")
