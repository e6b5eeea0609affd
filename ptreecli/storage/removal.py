"""Removes a checkpoint so that, whenever it is cut off, what is left does not open as one.

On a disk a folder is first renamed to a hidden name. A bucket has no rename, so there it is marked.
"""

from __future__ import annotations

import os
import posixpath
from contextlib import suppress

from ptreecli.errors import DamageError, reporting
from ptreecli.storage.local import folders, syscalls
from ptreecli.storage.parallel import ask_at_once
from ptreecli.storage.store import UNFINISHED, Location, folders_above

_RENAMED = ".ptree-removed"
_MARK = "This step was being removed. `ptree prune` finishes that."


def remove_whole(location: Location) -> None:
    """Links inside are removed, and never followed."""
    store = location.store
    if store.stat(location.key):
        store.delete(location.key)
    elif store.remote:
        _remove_objects(location)
    else:
        parent, name = location.parent.identity, location.name  # As the system takes `link/..`.
        hidden = os.path.join(parent, f".{name}{_RENAMED}")
        with reporting("remove", location):
            os.rename(os.path.join(parent, name), hidden)
            syscalls.flush(parent)  # Or a power cut could undo this, and keep the deletions.
            folders.remove(hidden)


def finish_removals(folder: Location) -> None:
    """Of what lay directly in `folder`."""
    names = [name for name, is_folder in (folder.entries() or {}).items() if is_folder]
    if folder.store.remote:
        marked = ask_at_once(lambda name: _is_marked(folder / name), names)
        for name in (name for name, is_marked in zip(names, marked, strict=True) if is_marked):
            _remove_objects(folder / name)
        return
    for name in names:
        if name.startswith(".") and name.endswith(_RENAMED):
            with reporting("remove", folder / name):
                folders.remove(os.path.join(folder.identity, name))


def _is_marked(folder: Location) -> bool:
    try:
        folder.entries()
    except DamageError as error:
        return error.hint == _MARK
    return False


def _remove_objects(folder: Location) -> None:
    store, prefix = folder.store, f"{folder.key}/"
    (folder / UNFINISHED).write(_MARK.encode())
    names = store.scan(folder.key).keys() - {UNFINISHED}
    # Some libraries mark each folder with an empty object, which would keep it in listings.
    markers = {f"{above}/" for name in names for above in folders_above(name)}
    top = {name for name in names if "/" not in name}  # First, so that other tools stop opening it.
    for group in [top, names - top, markers, [""], [UNFINISHED]]:
        ask_at_once(store.delete, [prefix + name for name in group])


def link_targets(folder: Location) -> dict[str, str]:
    """The links in `folder` and in the folders directly in it, and the `identity` of each."""
    if folder.store.remote:
        return {}
    root, found = folder.identity, dict[str, str]()
    with reporting("list", folder):
        for top in os.scandir(root):
            entries = [top]
            if top.is_dir(follow_symlinks=False):
                with suppress(FileNotFoundError):  # A save may have been committed meanwhile.
                    entries = list(os.scandir(top))
            links = [each.path for each in entries if each.is_symlink()]
            found |= {posixpath.relpath(link, root): os.path.realpath(link) for link in links}
    return found


def mounts_in(location: Location) -> list[str]:
    """The mount points at or below `location`: what they hold is not its own."""
    if location.store.remote:
        return []
    root = location.identity
    sealed = ["", *folders.contents(root).sealed]
    return [key or "." for key in sealed if folders.is_mount(folders.below(root, key))]
