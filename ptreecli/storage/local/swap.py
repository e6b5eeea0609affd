"""The usual commit on a disk: the output and the target trade places, as wholes."""

from __future__ import annotations

import errno
import os
from collections.abc import Collection
from contextlib import ExitStack, suppress

from ptreecli.storage.local import folders, syscalls
from ptreecli.storage.local.folders import Listing, below
from ptreecli.storage.staging import parents

# No hard links, no renaming of folders (gcsfuse says EMFILE), an image's lower layer, or a folder
# of somebody else's.
_CANNOT = (
    *syscalls.UNSUPPORTED,
    *(errno.EMFILE, errno.EXDEV, errno.EBUSY, errno.EPERM, errno.EACCES, errno.EMLINK),
)


class Swap:
    """The folder `work` holds the output `new` and, between two renames, the target as `old`."""

    def __init__(self, work: str, target: str) -> None:
        self._new, self._old, self._target = f"{work}/new", f"{work}/old", target

    def commit(self, found: Listing, replaced: Collection[str]) -> bool:
        """`found` is what the target holds. False, with nothing changed, if a folder cannot be
        swapped here."""
        undo = ExitStack()
        try:
            self._copy_layout(found, replaced, undo)
            displaced = self._rename(found)
        except OSError as error:
            if os.path.lexists(self._old):  # Halfway, and `finish` needs `new` as it is.
                raise
            undo.close()
            if error.errno in _CANNOT and os.path.isdir(self._new) and "" not in found.files:
                return False
            raise
        if displaced:
            with suppress(OSError):  # The commit has happened.
                self._rescue(displaced, found, replaced)
        return True

    def finish(self) -> None:
        """Complete a swap that was cut off between its two renames."""
        # `old` appears only after `new` is complete and on disk. Without `new`, the swap is over,
        # and `old` may be half removed.
        is_cut_off = os.path.lexists(self._old) and os.path.lexists(self._new)
        if is_cut_off and not os.path.lexists(self._target):
            os.rename(self._new, self._target)
            syscalls.flush(os.path.dirname(self._target))

    def _copy_layout(self, found: Listing, replaced: Collection[str], undo: ExitStack) -> None:
        """Link the target's other files into the output, in folders with the same rights."""
        if not (found.folders and os.path.isdir(self._new)):
            return
        others = [key for key in found.files if key not in replaced]
        filled = parents([*found.files, *found.folders])
        needed = parents(others) | (found.folders.keys() - filled)
        needed |= parents(needed)
        made = [key for key in found.folders if key in needed and not self._has(key)]
        for key in made:
            os.mkdir(below(self._new, key))
            undo.callback(os.rmdir, below(self._new, key))
        for key in others:
            os.link(below(self._target, key), below(self._new, key), follow_symlinks=False)
            undo.callback(os.unlink, below(self._new, key))
        undo.callback(folders.make_writable, self._new, ["", *made])
        for key in [*reversed(made), ""]:
            folders.copy_rights(found.folders[key], below(self._new, key))
        if made or others:
            syscalls.flush_tree(self._new)

    def _has(self, key: str) -> bool:
        return os.path.lexists(below(self._new, key))

    def _rename(self, found: Listing) -> str | None:
        """Returns where the target now lies, if it was a folder or gave way to one."""
        if not found.folders and not (found.files and os.path.isdir(self._new)):
            os.rename(self._new, self._target)
            return None
        if syscalls.exchange(self._new, self._target):
            return self._new
        os.rename(self._target, self._old)
        try:
            os.rename(self._new, self._target)
        except OSError:
            os.rename(self._old, self._target)
            raise
        return self._old

    def _rescue(self, displaced: str, found: Listing, replaced: Collection[str]) -> None:
        """Bring over what other programs wrote into the target since it was looked through."""
        for key, status in folders.contents(displaced).files.items():
            linked, path = found.files.get(key), below(self._target, key)
            is_there = os.path.samestat(linked, status) if linked else os.path.lexists(path)
            if key not in replaced and not is_there:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.replace(below(displaced, key), path)
