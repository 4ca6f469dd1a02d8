"""Real servers on loopback: moto's S3, a web server that can misbehave, and enough of the Hub's API."""

import collections
import contextlib
import gzip
import hashlib
import http.server
import json
import re
import threading
import uuid
from pathlib import Path
from urllib.parse import unquote, urlsplit

import boto3
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from tests.support import free_port

SECRET = "dummy-secret-9f3"


class S3:
    """`requests` has each one's method, path and range. `fault(request, respond)` may answer in moto's place."""

    def __init__(self):
        self.port, self.bucket, self.requests, self.fault = free_port(), uuid.uuid4().hex, [], None
        self._app = DomainDispatcherApplication(create_backend_app)
        endpoint = f"http://127.0.0.1:{self.port}"
        self.options = {
            "key": "dummy",
            "secret": SECRET,
            "endpoint_url": endpoint,
            "client_kwargs": {"region_name": "us-east-1"},
        }
        self.start()
        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": SECRET}
        self.client = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **keys)
        self.client.create_bucket(Bucket=self.bucket)

    def __call__(self, request, respond):
        self.requests.append((request["REQUEST_METHOD"], request["PATH_INFO"], request.get("HTTP_RANGE")))
        return (self.fault and self.fault(request, respond)) or self._app(request, respond)

    def start(self):
        self._server = make_server("127.0.0.1", self.port, self, threaded=True)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def upload(self, *paths):
        for path in paths:
            self.client.put_object(Bucket=self.bucket, Key=str(path), Body=Path(path).read_bytes())

    def url(self, path):
        return f"s3://{self.bucket}/{path}"

    def downloads(self, size):
        """How often each object of this size was fetched whole."""
        return collections.Counter(path for _, path, span in self.requests if span == f"bytes=0-{size - 1}")


class Web:
    """Serves the current folder with Apache's index pages.

    `faults` maps a path to what its next requests get: a status, one with headers, "reset", "cut" for half of the
    body, or a function to call first.
    """

    def __init__(self):
        self.root, self.faults, self.requests, self.sent = Path.cwd(), {}, [], 0
        self.has_ranges, self.has_stamps, self.gzips = True, True, False
        handler = type("Handler", (_Handler,), {"site": self})
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
        self.host = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.host}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, path, query):
        """The status, the body and more headers."""
        file = self.root / (query.partition("name=")[2] or path.lstrip("/"))
        if not file.is_dir():
            return (200, file.read_bytes(), {}) if file.exists() else (404, b"", {})
        if not path.endswith("/"):
            return 301, b"", {"Location": path + "/"}
        links = ["?C=N;O=D", "?C=M;O=A", path.rstrip("/").rpartition("/")[0] + "/", "mailto:admin@example.org"]
        links += [entry.name + "/" * (entry.is_dir() and entry.name != "bare") for entry in file.iterdir()]
        return 200, "".join(f'<a href="{link}">x</a>' for link in links).encode(), {"Content-Type": "text/html"}


class Hub(Web):
    """Serves the current folder as every repository. `commit()` publishes what the folder then holds."""

    def commit(self):
        files = {path.relative_to(self.root).as_posix(): path.read_bytes() for path in self.root.rglob("*.*")}
        self.head = uuid.uuid4().hex + "0" * 8
        self.commits = getattr(self, "commits", {}) | {self.head: files, "main": files}

    @property
    def api_calls(self):
        return sum(path.startswith("/api/") for path in self.requests)

    def answer(self, path, query):
        if found := re.search("/resolve/([^/]+)/(.*)", path):
            headers, data = {"X-Repo-Commit": self.head}, self.commits[found[1]].get(found[2])
            return (404, b"", headers | {"X-Error-Code": "EntryNotFound"}) if data is None else (200, data, headers)
        if not (found := re.search("/tree/([^/]+)/?(.*)", path)):
            return 200, json.dumps({"id": "owner/name", "sha": self.head}).encode(), {}
        entries, folder = {}, found[2] + "/" * bool(found[2])
        for name, data in self.commits[found[1]].items():
            if name.startswith(folder):
                first, slash, _ = name.removeprefix(folder).partition("/")
                entries[folder + first] = {"type": "directory", "oid": "0"}
                if not slash or "recursive=true" in query.lower():
                    entries[name] = {"type": "file", "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        return 200, json.dumps([{"path": name, **entry} for name, entry in entries.items()]).encode(), {}


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        site, url = self.site, urlsplit(self.path)
        site.requests.append(path := unquote(url.path))
        fault = site.faults[path].pop(0) if site.faults.get(path) else None
        if fault == "reset":
            return
        if callable(fault):
            fault = fault()
        fault = (fault, {}) if isinstance(fault, int) else fault
        status, body, headers = (fault[0], b"", fault[1]) if isinstance(fault, tuple) else site.answer(path, url.query)
        if site.has_stamps:
            headers["ETag"] = f'"{hashlib.sha1(body).hexdigest()}"'
        if status == 200 and site.gzips and "gzip" in self.headers.get("Accept-Encoding", ""):
            body, headers["Content-Encoding"] = gzip.compress(body), "gzip"
        if (
            status == 200
            and site.has_ranges
            and (span := re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")))
        ):
            status, body = 206, body[int(span[1]) : int(span[2]) + 1]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            site.sent += len(body)
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    do_HEAD = do_GET
