"""A Hub on loopback with one repository. Like the real one, it redirects to large files."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "org/model"


class Hub:
    def __init__(self):
        self.commits, self.main = {}, None
        self.requests = []  # The host, the path, the token and the bytes of files that were sent.
        self.refusal = None  # A status and an error code, for the paths that hold `refused`.
        self.refused = ""
        self.limited = 0  # So many requests meet the rate limit.
        self.breaks = 0  # So many downloads break off.
        self.signature = 0  # Addresses with another have expired.
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in range(2)]
        self.url, self.storage = (f"http://127.0.0.1:{s.server_port}" for s in self._servers)
        for server in self._servers:
            server.hub, server.is_storage = self, server is self._servers[1]
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def commit(self, folder):
        files = [file for file in folder.rglob("*") if file.is_file()]
        self.main = f"{len(self.commits) + 1:040x}"
        self.commits[self.main] = {str(f.relative_to(folder)): f.read_bytes() for f in files}

    @property
    def sent(self):
        return sum(count for *_, count in self.requests)

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()


def _is_large(name):
    return name.endswith((".safetensors", ".bin"))


def _oid(name, data):
    large, blob = hashlib.sha256(data), hashlib.sha1(b"blob %d\0%b" % (len(data), data))
    return (large if _is_large(name) else blob).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, (_, _, path, query, _) = self.server.hub, urlsplit(self.path)
        self.record = [self.server.is_storage, path, self.headers["Authorization"], 0]
        hub.requests.append(self.record)
        parts = unquote(path).strip("/").split("/")
        is_api = parts[0] == "api"
        organisation, model, action, revision, *rest = [*parts[2 * is_api :], "", ""]
        commit = hub.main if revision in ("", "main") else revision
        name = "/".join(filter(None, rest))
        if hub.limited:
            hub.limited -= 1
            return self.answer(429, {"RateLimit": '"api";r=0;t=0'})
        if hub.refusal and hub.refused in path:
            return self.answer(hub.refusal[0], {"X-Error-Code": hub.refusal[1]})
        if f"{organisation}/{model}" != REPOSITORY:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if is_api:
            listed = [self.entry(*file) for file in files.items()]
            info = {"id": REPOSITORY, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            return self.answer(200, {}, json.dumps(listed if action == "tree" else info).encode())
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        data, etag = files[name], f'"{_oid(name, files[name])}"'
        if self.server.is_storage and query != f"signature={hub.signature}":
            return self.answer(403)
        if _is_large(name) and not self.server.is_storage:
            address = hub.storage + path
            headers = {"X-Linked-Etag": etag, "X-Linked-Size": len(data), "X-Repo-Commit": commit}
            if "xet" in self.headers.get("Accept", ""):  # Such a client is not redirected.
                return self.answer(200, headers)
            return self.answer(302, headers | {"Location": f"{address}?signature={hub.signature}"})
        return self.send_file(data, {"ETag": etag, "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def entry(self, name, data):
        entry = {"type": "file", "path": name, "size": len(data), "oid": _oid("", data)}
        large = {"oid": _oid(name, data), "size": len(data), "pointerSize": 130}
        return entry | ({"lfs": large} if _is_large(name) else {})

    def send_file(self, data, headers):
        hub, status = self.server.hub, 200
        if wanted := self.headers["Range"]:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            status, data = 206, data[first : last + 1]
        breaks = self.command == "GET" and hub.breaks > 0 and len(data) > 1000
        hub.breaks -= breaks
        self.record[-1] = len(data) * (self.command == "GET")
        self.close_connection = breaks
        self.answer(status, headers, data, 900 if breaks else None)

    def answer(self, status, headers={}, body=b"", cut=None):  # noqa: B006
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])
