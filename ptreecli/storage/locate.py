"""From what the user typed to a location."""

from __future__ import annotations

import os
import re

from ptreecli.errors import UsageError
from ptreecli.storage.local import LocalStore
from ptreecli.storage.store import Location

_URL = re.compile(r"([a-z][a-z0-9+]*)://(.*)", re.DOTALL)


def locate(where: str | os.PathLike[str]) -> Location:
    """Each call makes a new store, and so sees files as they are now."""
    text = os.fspath(where)
    if url := _URL.fullmatch(text):
        if url[1] != "file":
            raise UsageError(f"{url[1]}:// locations are not supported")
        text = url[2]
    if not text:
        raise UsageError("the path is empty")
    return Location(LocalStore(), os.path.expanduser(text).rstrip("/") or "/")
