"""Which files belong to which zarr array."""

from __future__ import annotations

import re
from collections.abc import Container

_ARRAY_FILE = re.compile(r"zarr\.json|\.zarray|\.zattrs|(c|\d+)([./]\d+)*")


def owner_of(key: str, arrays: Container[str]) -> str | None:
    """The one of `arrays` (keys of folders) whose metadata or chunk lies at `key`."""
    folder = key
    while folder:
        folder = folder.rpartition("/")[0]
        if folder in arrays and _ARRAY_FILE.fullmatch(key[len(folder) :].lstrip("/")):
            return folder
    return None
