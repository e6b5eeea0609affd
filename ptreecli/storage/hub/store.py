"""A repository of the Hub at one commit, read by ranges or from the client's cache."""

from __future__ import annotations

import functools
import re
from contextlib import closing
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from huggingface_hub import constants, hf_hub_url

from ptreecli.errors import StorageError, UsageError, missing, warn
from ptreecli.storage.hub import cache, client
from ptreecli.storage.local.store import LocalStore
from ptreecli.storage.mounted import folders_of
from ptreecli.storage.store import Location, Reader, Stamp, Store

_FORM = "The form is hf://ORG/MODEL[@REVISION][/PATH], and a token comes from the environment."
_ADDRESS = re.compile(
    r"""hf://((?P<kind>model|dataset|space)s/)? (?P<repository>\w[\w.-]*/\w[\w.-]*)
        (@(?P<revision>refs/(pr|convert)/[^/]+|[^/]+))? (/(?P<path>.*))?""",
    re.VERBOSE,
)


class _Pinned(NamedTuple):
    commit: str
    files: dict[str, Stamp]  # A version is the file's SHA-256, or else the name of its Git blob.
    is_offline: bool = False


class HubStore(Store):
    """The revision becomes a commit at the first question, and stays that one."""

    remote = versions_are_digests = True

    def __init__(self, name: str, kind: str, repository: str, revision: str) -> None:
        super().__init__()
        self._name, self._kind, self._repository, self._revision = name, kind, repository, revision
        self._addresses: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A worker gets the commit, and has a cache, a token and addresses of its own."""
        mine = ("_cache", "_folders")
        kept = {name: value for name, value in vars(self).items() if name not in mine}
        return kept | {"_pinned": self._pinned, "_addresses": {}}

    def describe(self, key: str) -> str:
        return f"{self._name}/{key}" if key else self._name

    def stat(self, key: str) -> Stamp | None:
        return self._pinned.files.get(key)

    def entries(self, key: str) -> dict[str, bool] | None:
        return self._folders.get(key)

    def scan(self, key: str) -> dict[str, Stamp]:
        prefix, files = key and f"{key}/", self._pinned.files
        return {name[len(prefix) :]: files[name] for name in files if name.startswith(prefix)}

    def open(self, key: str, *, ahead: bool = True) -> Reader:
        stamp, commit = self.stamp(key), self._pinned.commit
        if stamp is None:
            raise missing(self.describe(key))
        if copy := self._cached(key, stamp):
            return copy.open()
        url = hf_hub_url(self._repository, key, repo_type=self._kind, revision=commit)
        return client.Download(self.describe(key), stamp.size, url, self._addresses, ahead=ahead)

    def is_out_of_reach(self, key: str) -> bool:
        stamp = self._pinned.is_offline and self.stat(key)
        return bool(stamp and not self._cached(key, stamp))

    def _cached(self, key: str, stamp: Stamp) -> Location | None:
        """A blob serves every revision that has the same file."""
        names = f"snapshots/{self._pinned.commit}/{key}", f"blobs/{stamp.version}"
        return next((x for name in names if (x := self._cache / name).size() == stamp.size), None)

    def read_into(self, key: str, offset: int, buffer: memoryview) -> None:
        with closing(self.open(key, ahead=False)) as reader:
            reader.read_into(offset, buffer)

    @functools.cached_property
    def _cache(self) -> Location:
        folder = f"{self._kind}s--{self._repository.replace('/', '--')}"
        return Location(LocalStore(), str(constants.HF_HUB_CACHE)) / folder

    @functools.cached_property
    def _folders(self) -> dict[str, dict[str, bool]]:
        return folders_of(self._pinned.files)

    @functools.cached_property
    def _pinned(self) -> _Pinned:
        snapshot = cache.snapshot_of(self._cache, self._revision)
        try:
            return client.attempt(self._name, self._ask, is_patient=snapshot is None)
        except client.UnreachableError as error:
            if snapshot is None:
                raise
            if not constants.HF_HUB_OFFLINE:
                warn(f"{error.summary}, so the cached commit {snapshot.name[:7]} is read")
        files = snapshot.files()
        for key, stamp in files.items():
            if known := cache.published(snapshot / key):
                files[key] = stamp._replace(version=known.sha256)
        # A file that was never downloaded is still the model's, and a job that needs it must fail.
        return _Pinned(snapshot.name, cache.listing(self._cache, snapshot.name) | files, True)

    def _ask(self) -> _Pinned:
        api = f"{constants.ENDPOINT}/api/{self._kind}s/{self._repository}"
        try:
            commit = str(
                next(client.pages(f"{api}/revision/{quote(self._revision, safe='')}"))["sha"]
            )
            files = {
                each["path"]: Stamp(each["size"], (each.get("lfs") or each)["oid"])
                for page in client.pages(f"{api}/tree/{commit}?recursive=true")
                for each in page
                if each["type"] == "file"
            }
        except (KeyError, TypeError):
            raise StorageError("the Hub's answer lists no files", file=self._name) from None
        return _Pinned(commit, files)


def on_hub(url: str) -> Location:
    found = _ADDRESS.fullmatch(url := url.rstrip("/"))
    if not found:  # It is not shown, since it may hold a token.
        raise UsageError("this hf:// address names no repository", hint=_FORM)
    path, revision = found["path"] or "", unquote(found["revision"] or "main")
    if ".." in path.split("/"):
        raise UsageError("this hf:// address is not in a repository", file=url, hint=_FORM)
    name = url.removesuffix(path).rstrip("/")
    return Location(HubStore(name, found["kind"] or "model", found["repository"], revision), path)
