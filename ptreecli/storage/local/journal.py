"""The journal on a local disk: a file that grows by a line for each finished task."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ptreecli.errors import reporting
from ptreecli.storage.local import syscalls
from ptreecli.storage.staging import FLUSH_SECONDS, Journal


class LocalJournal(Journal):
    """Work that was not flushed is safe until the machine goes down. So a note counts if it is
    from this boot, or if a line that marks a flush follows it."""

    _FLUSHED = b"flushed\n"

    def __init__(self, path: str, output: str) -> None:
        self._path, self._output = path, output
        self._boot = syscalls.boot_id()
        self._flushed_at = time.monotonic()

    def read(self) -> list[Any]:
        notes, pending, trusted_bytes = [], [], 0
        with reporting("read", self._path), suppress(FileNotFoundError):
            with open(self._path, "rb") as file, suppress(ValueError, TypeError):
                for line in file:
                    if line != self._FLUSHED:
                        boot, note = json.loads(line if line.endswith(b"\n") else b"")
                        pending.append(note)
                        if len(pending) > 1 or boot is None or boot != self._boot:
                            continue
                    notes += pending
                    pending, trusted_bytes = [], file.tell()
            # A later mark must not vouch for the rest.
            os.truncate(self._path, trusted_bytes)
        return notes

    def add(self, note: Any, size: int) -> None:
        self._append(json.dumps([self._boot, note], separators=(",", ":")).encode() + b"\n")
        if time.monotonic() - self._flushed_at > FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        with reporting("write", self._output):
            self.flush_output(growing=True)
            self._append(self._FLUSHED)
            syscalls.flush(self._path)
        self._flushed_at = time.monotonic()

    def flush_output(self, *, growing: bool = False) -> None:
        try:
            if os.path.lexists(self._output):
                syscalls.flush_tree(self._output, growing=growing)
        except OSError:
            self.discard()  # Any write may be the one that failed.
            raise

    def discard(self) -> None:
        with reporting("write", self._path), suppress(FileNotFoundError):
            os.unlink(self._path)
            syscalls.flush(os.path.dirname(self._path))

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Discard it, and bring it back if the system refuses what is done meanwhile."""
        if not self.exists():
            yield
            return
        os.replace(self._path, aside := f"{self._path}.aside")
        syscalls.flush(os.path.dirname(self._path))
        try:
            yield
        except OSError:
            os.replace(aside, self._path)
            raise

    def exists(self) -> bool:
        return os.path.lexists(self._path)

    def _append(self, line: bytes) -> None:
        with reporting("write", self._path):
            descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            try:  # A file object would take twice the system calls, for every task.
                while line:
                    line = line[os.write(descriptor, line) :]
            finally:
                os.close(descriptor)
