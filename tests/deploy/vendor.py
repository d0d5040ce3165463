"""One HTTP server that stands in for a model's provider and for a collector of traces."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from containers import HOST

URL = "http://vendor:4318"
TURN = {
    "choices": [{"index": 0, "delta": {"content": "Hello"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 3, "completion_tokens": 1},
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        if self.path == "/v1/traces":
            self.server.exports.append((self.headers["X-Key"], body))
            self.end_headers()
        else:
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            self.wfile.write(f"data: {json.dumps(TURN)}\n\ndata: [DONE]\n\n".encode())


@contextlib.contextmanager
def serving():
    """Gives the growing list of exports of traces, each as its X-Key header and its body."""
    with ThreadingHTTPServer((HOST, 4318), Handler) as server:
        server.exports = []
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.exports
        finally:
            server.shutdown()
