"""Accounts for every file in a checkpoint's folder: it is read, carried along, or left out."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from ptreecli.errors import StorageError
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.companions import CARRIED, Companion
from ptreecli.formats.contents import by_folder
from ptreecli.formats.folder.loaded import kind_of
from ptreecli.storage.litter import is_litter
from ptreecli.storage.store import Location, folders_above

_FOREIGN = "no loader reads them; `carry` brings them along"
_NO_FILE = "not a file, but an empty or closed folder, a link or a device"
_LINKED = "a link to a file of another name or place; `carry` follows it"
_BY_HASH = re.compile(r"[0-9a-f]{30,}")  # As the Hub's cache, DVC and git-annex name their files.
_NOTES = (".cache/huggingface/", "trainer_state.slimmed.json")  # Of `hf download`, and `prune`.
_HUB_BLOB = re.compile(r".*/blobs/(.*/)?[0-9a-f]{40,64}")


def account(checkpoint: Checkpoint, carry: Sequence[str] = ()) -> None:
    """Add the companions to its contents, with the files that the patterns `carry` match, and name
    all else as left out. Opening does not do this, since it takes a listing."""
    folder, left_out = checkpoint.location, checkpoint.contents.left_out
    named, files = {each.name for each in left_out}, dict(checkpoint.contents.files)
    used, strays = [], {}
    keys = sorted(folder.store.names(folder.key)) if folder.span() is None else []
    for key in keys:
        home, is_asked = checkpoint.home_of(key), any(is_carried(key, each) for each in carry)
        is_known = key.startswith(_NOTES) or named & {key, *folders_above(key)}
        if checkpoint.owns(key) and not home:
            used.append(key)
        elif is_litter(key) or (is_known and not is_asked):
            continue
        elif (folder / key).span() is None:
            # A loader may go through a link to a folder, which a listing does not.
            inner = [f"{key}/{name}" for name in _inside(folder / key)]
            is_read = any(checkpoint.owns(each) or checkpoint.home_of(each) for each in inner)
            if is_read and not _leads_back(folder, key):
                keys += sorted(f"{key}/{name}" for name in folder.store.names((folder / key).key))
            else:
                strays[key] = _NO_FILE
        elif is_asked or (home and _may_follow(folder, key)):
            files[key] = Companion.of_file(folder / key, home or CARRIED)
        else:
            strays[key] = _LINKED if home else _FOREIGN
    left_out = [each for each in left_out if not any(is_carried(each.name, p) for p in carry)]
    left_out += by_folder(strays, [*used, *files])
    checkpoint.update(files=files, sources=[checkpoint.opened_as], left_out=left_out)


def is_carried(key: str, pattern: str) -> bool:
    """As in a shell: a folder stands for what it holds, and hidden names must be spelt out."""
    names, wanted = key.split("/"), posixpath.normpath(pattern).split("/")
    pairs = zip(names, wanted + ["*"] * len(names), strict=False)
    return len(wanted) <= len(names) and all(
        fnmatchcase(name, part) and (name[0] != "." or part[0] == ".") for name, part in pairs
    )


def _may_follow(folder: Location, key: str) -> bool:
    """A link must not pass off a private file as a licence or a vocabulary."""
    real, root = (folder / key).identity, folder.identity.rstrip("/")
    if folder.store.remote or real == f"{root}/{key}" or _HUB_BLOB.fullmatch(real):
        return True
    name = posixpath.basename(real)
    is_alike = name == posixpath.basename(key) or bool(_BY_HASH.search(name))
    is_alike = is_alike or (kind_of(name) or "") == kind_of(key)
    return is_alike and (real.startswith(f"{root}/") or kind_of(key) != "card")


def _leads_back(folder: Location, key: str) -> bool:
    return f"{(folder / key).parent.identity}/".startswith(f"{(folder / key).identity}/")


def _inside(folder: Location) -> Iterable[str]:
    try:
        return folder.entries() or ()
    except StorageError:
        return ()
