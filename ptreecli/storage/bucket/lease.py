"""A lock in a bucket: an object that its holder keeps renewing."""

from __future__ import annotations

import io
import json
import os
import socket
import threading
import uuid
from contextlib import suppress
from email.utils import parsedate_to_datetime

from ptreecli.errors import StorageError
from ptreecli.storage.bucket import uploads
from ptreecli.storage.bucket.ranges import Headers
from ptreecli.storage.bucket.s3 import RequestError
from ptreecli.storage.bucket.store import BucketStore
from ptreecli.storage.local import syscalls

LAPSE_SECONDS = 90
_RENEW_SECONDS = 15

_held_here: set[str] = set()


class Lease:
    """It expires when it is not renewed, and at once if its holder was on this machine and died."""

    def __init__(self, store: BucketStore, key: str, guarded: str) -> None:
        self._store, self._bucket, self._key, self._guarded = store, store.bucket, key, guarded
        self._token = uuid.uuid4().hex
        holder = {"host": socket.gethostname(), "pids": _process_space(), "pid": os.getpid()}
        self._text = json.dumps({**holder, "token": self._token}).encode()
        self._done = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="ptree-lease", daemon=True)

    def acquire(self) -> None:
        _held_here.add(self._token)
        try:
            self._take()
        except RequestError as error:
            error.file = self._guarded
            raise
        self.check()
        self._renewer.start()

    def check(self) -> Headers:
        """Raise unless it is still ours."""
        text, headers = self._bucket.read(self._key) or (None, {})
        if text != self._text:
            raise self._taken()
        return headers

    def release(self) -> None:
        self._done.set()
        _held_here.discard(self._token)
        if self._renewer.is_alive():
            self._renewer.join()

    def remove(self) -> None:
        self.release()
        self._store.delete(self._key)

    def _take(self) -> None:
        other = self._bucket.read(self._key)
        if other and not _has_expired(*other):
            raise self._taken()
        self._write(other[1] if other else None)

    def _write(self, seen: Headers | None) -> None:
        """Over the lock that was read with these headers, or over none. So of two writers that
        find it free or expired only one gets through, and a late renewal undoes no takeover."""
        condition = (
            {"IfMatch": self._bucket.service.version(seen)} if seen else {"IfNoneMatch": "*"}
        )
        try:
            uploads.put(self._bucket, self._key, io.BytesIO(self._text), **condition)
        except RequestError as error:
            if error.status == 501:  # This server has no conditional writes.
                uploads.put(self._bucket, self._key, io.BytesIO(self._text))
            elif error.status != 412 and not (seen and error.status == 404):
                raise

    def _renew(self) -> None:
        while not self._done.wait(_RENEW_SECONDS):
            with suppress(StorageError):  # The commit finds out if it was lost.
                self._write(self.check())

    def _taken(self) -> StorageError:
        hint = f"Wait for it. If it has died, its claim lapses within {LAPSE_SECONDS} seconds."
        return StorageError("another ptree is writing this output", file=self._guarded, hint=hint)


def _has_expired(text: bytes, headers: Headers) -> bool:
    with suppress(ValueError, LookupError, TypeError):
        holder = json.loads(text)
        if holder["pids"] and holder["pids"] == _process_space():
            if holder["pid"] == os.getpid():
                return holder["token"] not in _held_here
            if not os.path.exists(f"/proc/{int(holder['pid'])}"):
                return True
    # Both times are the server's, so that no two clocks need agree.
    now, renewed = (parsedate_to_datetime(headers[name]) for name in ("date", "last-modified"))
    return (now - renewed).total_seconds() > LAPSE_SECONDS


def _process_space() -> str | None:
    """Names this boot, pid namespace and user: within those, a holder's pid can be checked."""
    with suppress(OSError):
        if boot := syscalls.boot_id():
            return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    return None
