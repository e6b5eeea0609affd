"""A bucket of an object store."""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime
from typing import Any

from ptreecli.errors import changed, missing
from ptreecli.storage.bucket import uploads
from ptreecli.storage.bucket.bucket import Bucket
from ptreecli.storage.bucket.downloads import MOST_UNPACKED, Download, unpacked
from ptreecli.storage.bucket.s3 import RequestError
from ptreecli.storage.parallel import ask_at_once
from ptreecli.storage.store import (
    UNFINISHED,
    InMemory,
    Location,
    Reader,
    Stamp,
    Store,
    WriteMode,
    still_written,
)

_NAMED = re.compile(r"(^|/)_[^/]*$|\.[A-Za-z]\w*$")  # Chunks are named by numbers.


class BucketStore(Store):
    """A listing answers all later questions about the objects that it covered."""

    remote = can_link = True

    def __init__(self, bucket: Bucket) -> None:
        super().__init__()
        self.bucket = bucket
        self._listing: dict[str, Stamp] = {}
        self._unpacked: dict[str, bytes | None] = {}  # None for an object that is stored as it is.
        self._unpacked_bytes, self._has_plain_chunks = 0, False
        self._no_objects: set[str] = set()
        self._listed: dict[str, bool] = {}  # Prefixes, and whether their subfolders were too.

    def describe(self, key: str) -> str:
        return self.bucket.describe(key)

    def stat(self, key: str) -> Stamp | None:
        if not key:
            return None
        try:
            answer = self.bucket.call("read", key, "head_object")
        except RequestError as error:
            if error.status == 404:
                return None
            if error.status not in (400, 401, 403):
                raise
            entry = self.bucket.find(key)  # Which names the cause, unlike the answer to HEAD.
            return None if entry is None else _stamp(entry)
        return Stamp(answer["ContentLength"], answer.get("ETag", "").strip('"'))

    def stamp(self, key: str) -> Stamp | None:
        stamp = self.seen.get(key) or self._listing.get(key)
        is_folder = key in self._no_objects and _prefix(key) in self._listed
        if stamp is None and not is_folder and self._listing_of(key) is None:
            stamp = self.stat(key)
        if stamp is None:
            self._no_objects.add(key)
            return None
        self.seen[key] = stamp
        if self.bucket.kind.unpacks_gzip and key not in self._unpacked:
            self._look_for_gzip(key, stamp)
        data = self._unpacked.get(key)
        return stamp if data is None else stamp._replace(size=len(data))

    @property
    def rewrite_seconds(self) -> float:
        return self.bucket.kind.rewrite_seconds

    def entries(self, key: str) -> dict[str, bool] | None:
        prefix = _prefix(key)
        files, folders = self._list(prefix, deep=False)
        if prefix + UNFINISHED in files and (advice := self.bucket.fetch(prefix + UNFINISHED)):
            raise still_written(self.describe(key), advice)
        self._remember(prefix, files, deep=False)
        if key and not files and not folders:
            return None
        names = {name[len(prefix) :]: False for name in files}
        names |= {name[len(prefix) : -1]: True for name in folders}
        return {name: is_folder for name, is_folder in names.items() if name}

    def scan(self, key: str) -> dict[str, Stamp]:
        prefix = _prefix(key)
        return _below(prefix, self._list(prefix, deep=True)[0])

    def files(self, key: str) -> dict[str, Stamp]:
        prefix = _prefix(key)
        if not any(deep and prefix.startswith(each) for each, deep in list(self._listed.items())):
            self._remember(prefix, self._list(prefix, deep=True)[0], deep=True)
        return _below(prefix, self._listing)

    def times(self, key: str) -> dict[str, float]:
        if self.stamp(key):
            found = list(filter(None, [self.bucket.find(key)]))
        else:
            found = [x for page in self._pages(key, f"{key}/") for x in page.get("Contents", ())]
        return {
            each["Key"][len(key) + 1 :]: datetime.fromisoformat(each["LastModified"]).timestamp()
            for each in found
            if "LastModified" in each
        }

    def check_unchanged(self) -> None:
        seen = dict(self.seen)
        sources = {key: self._listing_of(key) for key in seen}
        now: dict[str, Stamp | None] = {}
        for prefix in {each for each in sources.values() if each is not None}:
            now |= self._list(prefix, deep=self._listed[prefix])[0]
        unlisted = [key for key, prefix in sources.items() if prefix is None]
        now.update(zip(unlisted, ask_at_once(self.stat, unlisted), strict=True))
        for key, stamp in seen.items():
            if now.get(key) != stamp:
                raise changed(self.describe(key))

    def open(self, key: str, *, ahead: bool = True) -> Reader:
        stamp = self.stamp(key)
        if stamp is None:
            raise missing(self.describe(key))
        if (data := self._unpacked.get(key)) is not None:
            return InMemory(data, self.describe(key))
        return Download(self.bucket, key, stamp, ahead=ahead)

    def read_into(self, key: str, offset: int, buffer: memoryview) -> None:
        with closing(self.open(key, ahead=False)) as download:
            download.read_into(offset, buffer)

    def write_buffer(self, size: int, budget: int) -> int:
        return min(size, math.prod(uploads.shape(size, budget)))

    def create(self, key: str, size: int, mode: WriteMode) -> uploads.Upload:
        return uploads.Upload(self.bucket, key, size, mode.budget)

    def link(self, key: str, original: Location) -> bool:
        """There are no links, but the server can copy within one bucket."""
        if is_near := str(original) == self.describe(original.key):
            uploads.copy(self.bucket, original.key, key, original.require().length)
        return is_near

    def delete(self, key: str) -> None:
        try:
            self.bucket.call("delete", key, "delete_object")
        except RequestError as error:
            if error.status != 404:
                raise

    def abort_uploads(self, key: str) -> None:
        """Drop the parts of uploads that were cut off, which are billed but never listed."""
        with suppress(RequestError):  # It takes a permission that writing does not.
            prefix = _prefix(posixpath.dirname(key)) if self.bucket.is_directory_bucket else key
            answer = self.bucket.list(key, "list_multipart_uploads", Prefix=prefix)
            for each in answer.get("Uploads", ()):
                if each["Key"] == key or each["Key"].startswith(_prefix(key)):
                    self.bucket.call(
                        "write", each["Key"], "abort_multipart_upload", UploadId=each["UploadId"]
                    )

    def _look_for_gzip(self, key: str, stamp: Stamp) -> None:
        """A listing does not tell, and gives the packed size. Chunks are too many to ask about, so
        just one is, and only if another file was packed."""
        is_chunk = not _NAMED.search(key)
        if is_chunk and (self._has_plain_chunks or not self._unpacked_bytes):
            return
        data = None
        if self.bucket.call("read", key, "head_object").get("ContentEncoding") == "gzip":
            room = 0 if is_chunk else MOST_UNPACKED - self._unpacked_bytes
            data = unpacked(self.bucket, key, stamp, room)
            self._unpacked_bytes += len(data)
        self._unpacked[key] = data
        self._has_plain_chunks |= is_chunk

    def _listing_of(self, key: str) -> str | None:
        """The widest listed prefix that tells whether there is such an object."""
        end = 0
        while not self._listed.get(key[:end]):
            following = key.find("/", end) + 1
            if not following:
                return key[:end] if key[:end] in self._listed else None
            end = following
        return key[:end]

    def _remember(self, prefix: str, files: dict[str, Stamp], *, deep: bool) -> None:
        for key, stamp in files.items():
            self._listing.setdefault(key, stamp)
        self._listed[prefix] = deep or self._listed.get(prefix, False)

    def _list(self, prefix: str, *, deep: bool) -> tuple[dict[str, Stamp], list[str]]:
        files, folders = dict[str, Stamp](), list[str]()
        for page in self._pages(prefix[:-1], prefix, **({} if deep else {"Delimiter": "/"})):
            files |= _stamps(page)
            folders += [each["Prefix"] for each in page.get("CommonPrefixes", ())]
        return files, folders

    def _pages(self, shown: str, prefix: str, **arguments: Any) -> Iterator[Any]:
        while True:
            yield (page := self.bucket.list(shown, "list_objects_v2", Prefix=prefix, **arguments))
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]


def _prefix(key: str) -> str:
    return posixpath.join(key, "")


def _below(prefix: str, files: dict[str, Stamp]) -> dict[str, Stamp]:
    return {key[len(prefix) :]: each for key, each in list(files.items()) if key.startswith(prefix)}


def _stamps(page: Any) -> dict[str, Stamp]:
    """Less the empty objects with which consoles and some libraries mark folders."""
    return {
        each["Key"]: _stamp(each)
        for each in page.get("Contents", ())
        if not each["Key"].endswith(("/", "_$folder$"))
    }


def _stamp(entry: Any) -> Stamp:
    return Stamp(int(entry["Size"]), entry.get("ETag", "").strip('"'))
