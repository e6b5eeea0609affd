"""An output is never more open than what it is made from, or than what it replaces."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePath

from ptreecli.storage.local import folders

_EVERYBODY_ELSE = stat.S_IRWXG | stat.S_IRWXO


def closed_bits(paths: Iterable[str], work: str, group: int) -> int:
    """The permissions of those who cannot read all of `paths`, for an output of `group` in the
    folder `work`. A private folder that holds the output too keeps them out by itself."""
    shared, closed = set(PurePath(work).parents), 0
    real = [PurePath(os.path.realpath(path)) for path in paths]
    for path in {above for each in real for above in (each, *each.parents)} - shared:
        with suppress(OSError):
            status = os.stat(path)
            needed = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
            if not status.st_mode & needed:
                is_for_group = status.st_mode & needed << 3 and status.st_gid == group
                closed |= stat.S_IRWXO if is_for_group else _EVERYBODY_ELSE
    return closed


def close(root: str, bits: int) -> None:
    """A file with a second name is an input's, and is only linked here."""
    found = folders.contents(root)
    own = {key: status for key, status in found.files.items() if status.st_nlink == 1}
    for key, status in (found.folders | own).items():
        with suppress(OSError):  # Some file systems have no modes.
            os.chmod(folders.below(root, key), stat.S_IMODE(status.st_mode) & ~bits)
