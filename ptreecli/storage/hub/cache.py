"""What the Hub's client leaves on disk: its cache, and the notes of `hf download --local-dir`."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from ptreecli.storage.local.store import LocalStore
from ptreecli.storage.store import Location, Stamp

SHA256 = re.compile(r"[0-9a-f]{64}")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_NOTES = ".cache/huggingface/download"
_CLOCK_SLACK = 1  # Seconds, as the client itself allows.


class Published(NamedTuple):
    """The SHA-256 that the Hub gave for a file."""

    sha256: str
    is_rewritten: bool = False  # The file was written to after its download.


def snapshot_of(repository: Location, revision: str) -> Location | None:
    """The folder of a revision's files, in a cache folder such as `models--org--name`."""
    if span := (repository / "refs" / revision).span():
        revision = span.part(0, min(span.length, 64)).read().decode(errors="replace").strip()
    if not _COMMIT.fullmatch(revision):
        return None
    snapshot = repository / "snapshots" / revision
    return None if snapshot.entries() is None else snapshot


def listing(repository: Location, commit: str) -> dict[str, Stamp]:
    """All the files of a commit, downloaded or not, if `snapshot_download` has noted them."""
    span = (repository / f"trees/{commit}.json").span()
    try:
        files = json.loads(span.read())["files"] if span else {}
        return {k: Stamp(x["size"], x.get("lfs_sha256") or x["blob_id"]) for k, x in files.items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}


def published(file: Location) -> Published | None:
    """The Hub keeps a SHA-256 of each large file. It names the cache's blobs."""
    store, key = file
    if not isinstance(store, LocalStore):
        stamp = store.stamp(key) if store.versions_are_digests else None
        return Published(stamp.version) if stamp and SHA256.fullmatch(stamp.version) else None
    path = Path(os.path.abspath(store.path(key)))
    try:
        blob = path.readlink() if path.is_symlink() else path
        if blob.parent.name == "blobs" and SHA256.fullmatch(blob.name):
            return Published(blob.name)
        for folder in path.parents:
            note = folder / _NOTES / f"{path.relative_to(folder)}.metadata"
            if note.is_file():
                with note.open() as text:
                    _, etag, time = text.read(256).split()
                is_rewritten = path.stat().st_mtime > float(time) + _CLOCK_SLACK
                return Published(etag, is_rewritten) if SHA256.fullmatch(etag) else None
    except (OSError, ValueError):  # The client, too, goes on without a note that it cannot read.
        pass
    return None
