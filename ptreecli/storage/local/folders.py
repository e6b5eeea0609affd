"""Looking through, handing over and removing local folders, without ever entering a mount."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ptreecli.storage.staging import SUFFIX


class Listing(NamedTuple):
    """By relative key, parents first. The root has the empty key, be it a file or a folder."""

    files: dict[str, os.stat_result]  # Links too, which are not followed.
    folders: dict[str, os.stat_result]
    sealed: dict[str, os.stat_result]  # Not entered: mounts, unreadable folders, our own.


def contents(root: str) -> Listing:
    found, mounts, pending = Listing({}, {}, {}), _mounts(), [""]
    while pending:
        path = below(root, key := pending.pop())
        try:
            status = os.lstat(path)
            is_folder = stat.S_ISDIR(status.st_mode)
            if key and (
                path in mounts or (is_folder and status.st_dev != found.folders[""].st_dev)
            ):
                found.sealed[key] = status
            elif not is_folder:
                found.files[key] = status
            elif key != SUFFIX and os.access(path, os.R_OK | os.X_OK):
                pending += [f"{key}/{name}" if key else name for name in os.listdir(path)]
                found.folders[key] = status
            else:
                found.sealed[key] = status
        except (FileNotFoundError, NotADirectoryError):
            continue
    return found


def below(root: str, key: str) -> str:
    return f"{root}/{key}" if key else root


def is_mount(path: str) -> bool:
    return path in _mounts() or os.path.ismount(path)


def _mounts() -> set[str]:
    """All mount points. `ismount` goes by device numbers, so it misses some bind mounts."""
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as table:
        escaped = (line.split(b" ")[4] for line in table)
        return {os.fsdecode(re.sub(rb"\\(\d{3})", _unescape, path)) for path in escaped}
    return set()


def _unescape(octal: re.Match[bytes]) -> bytes:
    return bytes([int(octal[1], 8)])


def is_writable(folder: str) -> bool:
    return os.access(folder, os.W_OK | os.X_OK)


def link_chain(path: str) -> Iterator[str]:
    """`path` and, for as long as it is a link, each path that it leads to."""
    with suppress(OSError):
        for _ in range(40):  # Where the kernel gives up too.
            yield path
            path = os.path.join(os.path.dirname(path), os.readlink(path))


def hand_over(root: str, like: os.stat_result) -> None:
    """Give a new output the owner and group of `like`, if that is allowed."""
    with suppress(OSError):
        if _owner(os.lstat(root)) != _owner(like):
            found = contents(root)
            # A file with a second name is an input's, and is only linked here.
            own = [key for key, status in found.files.items() if status.st_nlink == 1]
            for key in [*found.folders, *own]:
                os.lchown(below(root, key), *_owner(like))


def copy_rights(like: os.stat_result, path: str) -> None:
    """Raises if the owner cannot be kept. Some file systems have no modes to keep."""
    if _owner(os.lstat(path)) != _owner(like):
        os.lchown(path, *_owner(like))
    with suppress(OSError):
        os.chmod(path, stat.S_IMODE(like.st_mode))


def _owner(status: os.stat_result) -> tuple[int, int]:
    return status.st_uid, status.st_gid


def make_writable(root: str, keys: Iterable[str]) -> None:
    """The folders of a checkpoint may be read-only, and then nothing can be removed from them."""
    for key in keys:
        if os.path.isdir(path := below(root, key)) and not is_writable(path):
            os.chmod(path, os.stat(path).st_mode | stat.S_IRWXU)


def remove(root: str) -> None:
    """Unlike `shutil.rmtree`, this fails at a mount and does not empty it."""
    found = contents(root)
    make_writable(root, found.folders)
    for key in found.files:
        os.unlink(below(root, key))
    for key in [*found.sealed, *reversed(found.folders)]:
        os.rmdir(below(root, key))
