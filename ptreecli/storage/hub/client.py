"""Requests to the Hub, with the token and the endpoint that `huggingface_hub` finds.

They go through `requests`, since each major version of that library has another HTTP client, and
users' versions are pinned by transformers.
"""

from __future__ import annotations

import functools
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
import urllib3
from huggingface_hub import constants, get_token
from huggingface_hub.utils import build_hf_headers

from ptreecli.errors import NotFoundError, StorageError
from ptreecli.storage.ranged import Body, RangedReader

Answer = TypeVar("Answer")

_ATTEMPTS = 4
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 300  # The Hub counts requests in windows of five minutes.
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class UnreachableError(StorageError):
    """The Hub gave no answer, so its cache may have to do."""


class _StatusError(Exception):
    """Its arguments are the status and the headers of an answer."""


def attempt(file: object, request: Callable[[], Answer], *, is_patient: bool = True) -> Answer:
    """Run `request`, and again if the connection breaks or the server falters or asks us to wait.

    No error quotes the library's own, which may hold a header or a signed address.
    """
    if constants.HF_HUB_OFFLINE:
        hint = "Unset HF_HUB_OFFLINE, or fetch it with `hf download` first."
        message = "is not in the Hub's cache, and offline mode is on"
        raise UnreachableError(message, file=file, hint=hint)
    asked = 0
    for tries in range(_ATTEMPTS):
        time.sleep(max(tries and _FIRST_PAUSE * 2**tries, asked * is_patient))
        try:
            return request()
        except (requests.exceptions.InvalidHeader, UnicodeError):
            hint = f"The token may hold a stray character: {_LOG_IN}."
            raise StorageError("the request cannot be sent", file=file, hint=hint) from None
        except _StatusError as error:
            status, headers = error.args
            if status < 500 and status != 429:
                raise _refusal(status, headers, file) from None
            reason = "that is its rate limit" if status == 429 else "it is faltering"
            reason, asked = f"status {status}: {reason}", _pause_asked(headers)
        except (requests.RequestException, urllib3.exceptions.HTTPError, ConnectionError) as error:
            reason = type(error).__name__
    host = urlsplit(constants.ENDPOINT).hostname
    hint = "Try again later, or check the network, any proxy, and HF_ENDPOINT."
    raise UnreachableError(f"cannot reach the Hub at {host} ({reason})", file=file, hint=hint)


def pages(url: str) -> Iterator[Any]:
    """The JSON at an address of the API, and that of the pages which follow it."""
    while url:
        response = _get(url, {}, is_hub=_is_hub(url))
        yield response.json()
        url = response.links.get("next", {}).get("url", "")


class Download(RangedReader):
    """`addresses` remembers where the Hub sent us for each URL: it limits how often we ask."""

    def __init__(
        self, name: str, size: int, url: str, addresses: dict[str, str], *, ahead: bool
    ) -> None:
        super().__init__(name, size, ahead=ahead)
        self._url, self._addresses = url, addresses

    def attempt(self, read: Callable[[], int]) -> int:
        return attempt(self.name, read)

    def fetch(self, start: int, end: int) -> tuple[Body, int | None]:
        address = self._addresses.get(self._url, self._url)
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        try:
            response = _get(address, headers, is_hub=_is_hub(address))
        except _StatusError as error:
            if _is_hub(address) or error.args[0] != 403:
                raise
            self._addresses.pop(self._url, None)
            raise ConnectionError("the signed address has expired") from None
        self._addresses[self._url] = response.url
        length = response.headers.get("Content-Length", "")
        announced = end - start if response.status_code == 206 else None
        body: Any = response.raw
        return body, int(length) if length.isdigit() else announced


def _is_hub(url: str) -> bool:
    return urlsplit(url)[:2] == urlsplit(str(constants.ENDPOINT))[:2]


def _get(url: str, headers: Mapping[str, str], *, is_hub: bool) -> requests.Response:
    """The token goes to the Hub alone: `requests` drops it where a redirect leads elsewhere."""
    response = _session(os.getpid()).get(
        url,
        headers={**build_hf_headers(token=None if is_hub else False), **headers},
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        stream=True,
    )
    if not response.ok:
        response.close()
        raise _StatusError(response.status_code, response.headers)
    return response


@functools.cache
def _session(process: int) -> requests.Session:
    """A forked process must not share its parent's connections."""
    session = requests.Session()
    session.verify = os.environ.get("SSL_CERT_FILE") or True
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=128))
    return session


def _pause_asked(headers: Mapping[str, str]) -> int:
    told = f"t={headers.get('Retry-After')};{headers.get('RateLimit')}"
    seconds = re.search(r"\bt=([0-9]{1,9})\b", told)
    return min(int(seconds[1]), _LONGEST_PAUSE) if seconds else 0


def _refusal(status: int, headers: Mapping[str, str], file: object) -> StorageError:
    code = headers.get("X-Error-Code")
    access = "make sure that your token may read it" if get_token() else _LOG_IN
    if code == "GatedRepo":
        hint = f"Ask for access on its page on the Hub, and {access}."
        return StorageError("this repository is gated", file=file, hint=hint)
    if code == "RevisionNotFound":
        hint = "Name a branch, a tag or a commit after the @."
        return NotFoundError("the repository has no such revision", file=file, hint=hint)
    said = headers.get("X-Error-Message", "")
    if code == "RepoNotFound" or (status == 401 and "Invalid credentials" not in said):
        hint = f"Check its spelling. If it is private, {access}."
        return NotFoundError("the Hub has no such repository", file=file, hint=hint)
    if "is disabled" in said:
        return StorageError("the Hub has disabled this repository", file=file)
    hints = {
        401: f"The token may be revoked: {_LOG_IN}.",
        403: f"Check its spelling, and {access}.",
        404: "Check its name and its revision, and HF_ENDPOINT.",
    }
    kind = NotFoundError if status == 404 else StorageError
    return kind(f"the Hub answers with status {status}", file=file, hint=hints.get(status))
