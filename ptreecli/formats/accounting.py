"""Accounts for every file in a checkpoint's folder: it is read, carried along, or left out."""

from __future__ import annotations

from collections.abc import Iterable

from ptreecli.errors import StorageError
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.companions import Companion
from ptreecli.formats.contents import by_folder
from ptreecli.storage.litter import is_litter
from ptreecli.storage.store import Location, folders_above

_FOREIGN = "not part of the checkpoint"
_NO_FILE = "not a file, but an empty or closed folder, a link or a device"


def account(checkpoint: Checkpoint) -> None:
    """Add the companions to its contents, and name all else as left out.

    Opening does not do this, since it takes a listing that most readers have no use for.
    """
    folder, named = checkpoint.location, {each.name for each in checkpoint.contents.left_out}
    files, used, strays = dict(checkpoint.contents.files), [], {}
    keys = sorted(folder.store.names(folder.key)) if folder.span() is None else []
    for key in keys:
        if checkpoint.owns(key) and not checkpoint.home_of(key):
            used.append(key)
        elif is_litter(key) or not named.isdisjoint([key, *folders_above(key)]):
            continue
        elif (folder / key).span() is None:
            # The reader may have gone through a link to a folder, which a listing does not.
            if any(checkpoint.owns(f"{key}/{name}") for name in _inside(folder / key)):
                keys += sorted(f"{key}/{name}" for name in folder.store.names((folder / key).key))
            else:
                strays[key] = _NO_FILE
        elif home := checkpoint.home_of(key):
            files[key] = Companion.of_file(folder / key, home)
        else:
            strays[key] = _FOREIGN
    checkpoint.update(files=files, sources=[checkpoint.opened_as])
    checkpoint.leave_out(*by_folder(strays, [*used, *files]))


def _inside(folder: Location) -> Iterable[str]:
    try:
        return folder.entries() or ()
    except StorageError:
        return ()
