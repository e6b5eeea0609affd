"""Asks for byte ranges of objects, at a fraction of the CPU that botocore takes for each.

botocore makes the first request to a bucket, which shows its address and its region. Later ones go
out on plain connections. Whatever does not get exactly the expected answer is asked again through
botocore, which redirects or explains.
"""

from __future__ import annotations

import functools
import os
import ssl
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from ptreecli.storage.ranged import Body

Headers = dict[str, str]
Authorise = Callable[[str, Headers, str], Headers]
"""From the path, the headers and the region of a GET to the headers to send."""


class Answer(NamedTuple):
    body: Body
    etag: str
    length: int | None
    encoding: str | None


class _Route(NamedTuple):
    """How to reach a bucket. A key goes after `path`."""

    scheme: str
    host: str
    path: str
    region: str


class Ranges:
    """Makes ranged reads, on a pool of connections. Threads may share one."""

    def __init__(self, client: Any, authorise: Authorise, ca_bundle: str | None) -> None:
        self._client, self._authorise, self._ca_bundle = client, authorise, ca_bundle
        self._routes: dict[str, _Route] = {}
        self._idle: dict[tuple[str, str], list[HTTPConnection]] = {}
        client.meta.events.register("after-call.s3.GetObject", _show_request)

    def get(self, bucket: str, key: str, start: int, stop: int) -> Answer:
        covered = f"{start}-{stop - 1}"
        if route := self._routes.get(bucket):
            if answer := self._directly(route, key, covered):
                return answer
            self._routes.pop(bucket, None)  # So that a busy server is not asked everything twice.
        parsed = self._client.get_object(Bucket=bucket, Key=key, Range=f"bytes={covered}")
        if route := _route_of(key, *parsed["Request"]):
            self._routes[bucket] = route
        length, encoding = parsed.get("ContentLength"), parsed.get("ContentEncoding")
        return Answer(parsed["Body"], parsed.get("ETag", ""), length, encoding)

    def _directly(self, route: _Route, key: str, covered: str) -> Answer | None:
        path = route.path + quote(key)
        asked = {"Host": route.host, "Range": f"bytes={covered}"}
        headers = self._authorise(path, asked, route.region) | {"User-Agent": "ptree"}
        idle = self._idle.setdefault((route.scheme, route.host), [])
        try:
            connection = self._connection(route, idle)
        except OSError:
            return None
        try:
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
        except (OSError, HTTPException):
            connection.close()
            with suppress(IndexError):  # These have lain idle for longer, and are likely dead too.
                while True:
                    idle.pop().close()
            return None
        body, sent = _DirectBody(response, connection, idle), response.getheader("Content-Range")
        if response.status == 206 and str(sent).startswith(f"bytes {covered}/"):
            etag, encoding = response.getheader("ETag", ""), response.getheader("Content-Encoding")
            return Answer(body, etag, response.length, encoding)
        body.close()
        return None

    def _connection(self, route: _Route, idle: list[HTTPConnection]) -> HTTPConnection:
        with suppress(IndexError):
            return idle.pop()
        config = self._client.meta.config
        connection = (
            HTTPSConnection(route.host, timeout=config.connect_timeout, context=self._tls)
            if route.scheme == "https"
            else HTTPConnection(route.host, timeout=config.connect_timeout)
        )
        connection.connect()
        connection.sock.settimeout(config.read_timeout)
        return connection

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        """Trusts what botocore trusts."""
        from botocore.httpsession import get_cert_path

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        named = self._ca_bundle or os.environ.get("REQUESTS_CA_BUNDLE")
        context.load_verify_locations(named or get_cert_path(True))
        return context


class _DirectBody:
    """Once it has been read to its end, its connection serves another request."""

    def __init__(
        self, response: HTTPResponse, connection: HTTPConnection, idle: list[HTTPConnection]
    ) -> None:
        self._response, self._connection, self._idle = response, connection, idle

    def readinto(self, buffer: memoryview, /) -> int:
        try:
            return self._response.readinto(buffer)
        except (OSError, HTTPException) as error:
            raise ConnectionError from error

    def close(self) -> None:
        self._response.close()
        if self._response.length == 0 and not self._response.will_close:
            self._idle.append(self._connection)
        else:
            self._connection.close()


def _show_request(http_response: Any, parsed: Any, context: Any, **_: object) -> None:
    parsed["Request"] = http_response.url, context


def _route_of(key: str, url: str, context: dict[str, Any]) -> _Route | None:
    """None if there is more to the way than a route can say: a proxy, or another signature."""
    from botocore.utils import get_environ_proxies

    parts, signing = urlsplit(url), context.get("signing", {})
    if get_environ_proxies(url).get(parts.scheme) or parts.username or parts.query:
        return None
    path = parts.path.removesuffix(quote(key))
    if path == parts.path or signing.get("signing_name", "s3") != "s3":
        return None
    return _Route(parts.scheme, parts.netloc, path, signing.get("region", ""))
