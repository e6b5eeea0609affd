"""Removes or moves a checkpoint so that, whenever it is cut off, what is left does not open as one.

On a disk a folder is first renamed to a hidden name. A bucket has no rename, so there it is marked.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress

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
        with reporting("remove", location), suppress(FileNotFoundError):
            _remove_folder(hidden)
            os.rename(os.path.join(parent, name), hidden)
            syscalls.flush(parent)  # Or a power cut could undo this, and keep the deletions.
            _remove_folder(hidden)


def _remove_folder(path: str) -> None:
    """A trainer and a `prune` may both be at it."""
    while os.path.lexists(path):
        with suppress(FileNotFoundError):
            folders.remove(path)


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
                _remove_folder(os.path.join(folder.identity, name))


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


def move_whole(source: Location, target: Location) -> None:
    """If that is cut off, one of the two is whole, and it can be done again."""
    store = source.store
    if not store.remote:
        with reporting("move", source), suppress(FileNotFoundError):
            os.makedirs(parent := target.parent.identity, exist_ok=True)
            os.rename(os.path.join(source.parent.identity, source.name), f"{parent}/{target.name}")
            for folder in (parent, os.path.dirname(parent), source.parent.identity):
                syscalls.flush(folder)
        return
    if store.stat(source.key):
        store.link(target.key, source)
    elif not _is_marked(source) and (names := source.files().keys()):
        (target / UNFINISHED).write(
            b"This step was being moved. Its run's next save finishes that."
        )
        ask_at_once(lambda name: store.link((target / name).key, source / name), names)
        if UNFINISHED not in names:
            store.delete((target / UNFINISHED).key)
    remove_whole(source)


@contextmanager
def keeping_times(location: Location) -> Iterator[None]:
    """What is written there meanwhile looks no newer than what was there. Not so in a bucket."""
    root = location.identity
    before = None if location.store.remote else folders.contents(root)
    try:
        yield
    finally:
        if before and before.files:
            latest = max(each.st_mtime_ns for each in before.files.values())
            now = folders.contents(root)
            for key, status in (now.files | now.folders).items():
                old = before.folders.get(key) or before.files.get(key)
                if status.st_mtime_ns != (time := old.st_mtime_ns if old else latest):
                    with suppress(OSError):
                        os.utime(folders.below(root, key), ns=(status.st_atime_ns, time))


def write_mark(file: Location, *, remove: bool = False) -> None:
    """Make or remove an empty file, so that a power cut does not undo it."""
    file.store.delete(file.key) if remove else file.write(b"")
    if not file.store.remote:
        with reporting("write", file):
            syscalls.flush(file.parent.identity)


class Links:
    """Finds the links in a folder and in the folders directly in it. It looks into one of those
    again only if that has changed."""

    def __init__(self) -> None:
        self._inside: dict[str, tuple[int, list[str]]] = {}

    def targets(self, folder: Location) -> dict[str, str]:
        """The `identity` of what each points to."""
        if folder.store.remote:
            return {}
        root, links, known, self._inside = folder.identity, [], self._inside, {}
        with reporting("list", folder), os.scandir(root) as entries:
            for top in entries:
                if top.is_symlink():
                    links.append(top.path)
                elif top.is_dir():
                    try:
                        version, found = top.stat().st_ctime_ns, known.get(top.path)
                        if not found or found[0] != version:
                            found = version, [x.path for x in os.scandir(top) if x.is_symlink()]
                    except FileNotFoundError:  # A save may have been committed meanwhile.
                        continue
                    self._inside[top.path] = found
                    links += found[1]
        return {posixpath.relpath(link, root): os.path.realpath(link) for link in links}


def mounts_in(location: Location) -> list[str]:
    """The mount points at or below `location`: what they hold is not its own."""
    if location.store.remote:
        return []
    root = location.identity
    sealed = ["", *folders.contents(root).sealed]
    return [key or "." for key in sealed if folders.is_mount(folders.below(root, key))]
