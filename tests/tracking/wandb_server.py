"""Just enough of a wandb server, on loopback, for the real client to start, log to and resume a run."""

import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests += 1
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        if self.path.endswith("/file_stream"):
            reply = self.stream(self.path.split("/")[-2], json.loads(body).get("files", {}))
        else:
            reply = {"data": self.graphql(json.loads(body))} if self.path == "/graphql" else {}
        self.send_response(401 if self.server.refuses else 200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def stream(self, run_id, files):
        self.server.histories[run_id] += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", []))
        return {}

    def graphql(self, request):
        run_id = (request.get("variables") or {}).get("name")
        if "upsertBucket" in request["query"]:
            if run_id:
                self.server.histories.setdefault(run_id, [])
            project = {"name": "project", "entity": {"name": "user"}}
            return {"upsertBucket": {"bucket": {"id": run_id, "name": run_id, "project": project}}}
        if "createRunFiles" in request["query"]:
            return {"createRunFiles": {"runID": "", "uploadHeaders": [], "files": []}}
        if "historyTail" in request["query"] and (history := self.server.histories.get(run_id)):
            bucket = {
                "name": run_id,
                "config": "{}",
                "wandbConfig": '{"t": 1}',
                "summaryMetrics": json.dumps(history[-1]),
                "historyTail": json.dumps([json.dumps(history[-1])]),
                "historyLineCount": len(history),
                "eventsTail": "[]",
                "eventsLineCount": 0,
                "logLineCount": 0,
            }
            return {"model": {"bucket": bucket}}
        return {"viewer": {"entity": "user", "username": "user", "flags": "{}"}}

    def log_message(self, *arguments):
        pass


@contextmanager
def serve():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.histories, server.requests, server.refuses = {}, 0, False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
