"""A loopback server that keeps what is posted to it: a webhook, or a stand-in for Alertmanager."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.received += body["alerts"] if isinstance(body, dict) else body
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


class FakeReceiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.received = f"http://127.0.0.1:{self.server_port}", []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def alerts(self, name=None):
        return [alert for alert in list(self.received) if name in (None, alert["labels"]["alertname"])]
