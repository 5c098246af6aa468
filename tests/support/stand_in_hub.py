"""A stand-in for the model hub on loopback, which records every request."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

from transformers.integrations import hub_kernels

_NAME = r"(?P<name>[^/]+/[^/]+)"
_ROUTES = {
    "info": rf"/api/models/{_NAME}(/revision/(?P<revision>[^/]+))?",
    "tree": rf"/api/models/{_NAME}/tree/(?P<revision>[^/]+)(/(?P<file>.+))?",
    "file": rf"/{_NAME}/resolve/(?P<revision>[^/]+)/(?P<file>.+)",
}


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # (name, commit or "main") to (commit, files)
        self.requests, self.downloads = [], []
        self.status = None  # if set, the answer to everything
        self.faults = {}  # by a request's number: its status, or "silence" until the client gives up
        self.withheld = None  # a file that is refused

    def publish(self, name, files):
        """Make `files`, a dict of bytes, the newest revision of a model."""
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.revisions[name, "main"] = self.revisions[name, commit] = commit, files


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        fault = self.server.faults.pop(len(self.server.requests), None)
        status, headers, body = self._answer(unquote(urlsplit(self.path).path))
        if fault == "silence":
            self.rfile.read()
            return
        if fault:
            status, headers, body = fault, {}, b""
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _answer(self, path):
        hub = self.server
        hub.requests.append(path)
        matches = {route: match for route, pattern in _ROUTES.items() if (match := re.fullmatch(pattern, path))}
        route, match = next(iter(matches.items()), (None, None))
        if hub.status or not match or (key := (match["name"], match["revision"] or "main")) not in hub.revisions:
            code = {401: "GatedRepo", None: "RepoNotFound"}.get(hub.status)
            return hub.status or 404, {"X-Error-Code": code} if code else {}, b""
        commit, files = hub.revisions[key]
        hashes = {file: hashlib.sha1(data).hexdigest() for file, data in files.items()}
        if route == "info":
            info = {"id": match["name"], "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return 200, {}, json.dumps(info).encode()
        if route == "tree":
            inside = [file for file in files if file.startswith(match["file"] or "")]
            tree = [{"type": "file", "path": file, "size": len(files[file]), "oid": hashes[file]} for file in inside]
            return 200, {}, json.dumps(tree).encode()
        if (file := match["file"]) == hub.withheld:
            return 403, {}, b""
        if file not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        if self.command == "GET":
            hub.downloads.append(file)
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{hashes[file]}"'}, files[file]

    def log_message(self, *_):
        """The requests are recorded instead."""


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextmanager
def recording_kernelized():
    """The classes of the models for which transformers looks up hub kernels."""
    models, kernelize = [], hub_kernels.kernelize

    def record(model, *args, **kwargs):
        if kwargs.get("kernel_config") is None:  # it removes them by passing an empty one
            models.append(type(model).__name__)
        return kernelize(model, *args, **kwargs)

    with mock.patch("transformers.modeling_utils.kernelize", record):
        yield models
