"""As much of a W&B server as the real client needs, on the loopback."""

import base64
import gzip
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "k" * 40
ENTITY = "lab"


@dataclass
class StoredRun:
    project: str
    config: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    exit_code: int | None = None


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}
        self.can_rewind, self.is_down = True, False
        self.elsewhere = []  # what the client asked of other hosts, with this server as its proxy

    def graphql(self, operation, variables):
        run = self.runs.get(name := variables.get("name") or variables.get("runName"))
        if operation == "Viewer":
            return {"data": {"viewer": {"id": "1", "entity": ENTITY, "username": ENTITY, "teams": {"edges": []}}}}
        if operation == "UpsertBucket":
            run = self.runs.setdefault(name, StoredRun(variables["project"])) if name else None
            if run and variables.get("config"):
                run.config = {key: item["value"] for key, item in json.loads(variables["config"]).items()}
            return {"data": {"upsertBucket": {"bucket": run and _bucket(name, run)}}}
        if operation == "RunResumeStatus":
            return {"data": {"model": run and {"bucket": _bucket(name, run)}}}
        if operation == "RewindRun":
            if not self.can_rewind:
                return {"errors": [{"message": 'Cannot query field "rewindRun" on type "Mutation".'}]}
            run.history = [row for row in run.history if row["_step"] <= variables["metricValue"]]
            return {"data": {"rewindRun": {"rewoundRun": _bucket(name, run)}}}
        if operation == "CreateRunFiles":
            files = [{"name": file, "uploadUrl": f"{self.url}/uploads/{file}"} for file in variables["files"]]
            return {"data": {"createRunFiles": {"runID": name, "uploadHeaders": [], "files": files}}}
        return {"data": {"serverInfo": {"features": []}} if operation == "ServerFeaturesQuery" else {}}

    def file_stream(self, name, request):
        run = self.runs[name]
        if chunk := request.get("files", {}).get("wandb-history.jsonl"):
            offset, rows = chunk["offset"], list(map(json.loads, chunk["content"]))
            run.history[offset : offset + len(rows)] = rows
        run.exit_code = request.get("exitcode")
        return {"exitcode": None, "limits": {}}


def _bucket(name, run):
    return {
        "id": name,
        "name": name,
        "displayName": name,
        "project": {"name": run.project, "entity": {"name": ENTITY}},
        "config": json.dumps({key: {"value": value} for key, value in run.config.items()}),
        "wandbConfig": '{"t": 1}',
        "historyLineCount": len(run.history),
        "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
        "eventsLineCount": 0,
        "logLineCount": 0,
        "eventsTail": "[]",
        "summaryMetrics": json.dumps(run.history[-1] if run.history else {}),
    }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self._answer(gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_PUT = do_CONNECT = do_POST

    def _answer(self, body):
        server = self.server
        if not self.path.startswith("/"):
            server.elsewhere.append(self.path)
            return 403, {}
        if server.is_down:
            return 503, {}
        if self.path.startswith("/uploads/"):
            return 200, {}
        if self.headers.get("Authorization") != "Basic " + base64.b64encode(f"api:{KEY}".encode()).decode():
            return 401, {"errors": [{"message": "user is not logged in"}]}
        if self.path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
            return 200, server.graphql(operation, request.get("variables") or {})
        if match := re.fullmatch(r"/files/.+/(.+)/file_stream", self.path):
            return 200, server.file_stream(match[1], json.loads(body))
        return 404, {}

    def log_message(self, *_):
        """Keeps the requests out of the test's output."""


@contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
