"""A proxy in front of the real Prometheus, which can spoil its answers."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode

from support.daemon_process import fetch


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        front = self.server
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        front.authorizations.append(self.headers["Authorization"])
        if front.present and form["query"] == "vector(time())":
            form["time"] = front.present
        status, text = fetch(f"{front.behind}{self.path}?{urlencode(form)}")
        status, body, *promised = front.change(status, text.encode())
        self.send_response(status)
        self.send_header("Content-Length", str(promised[0] if promised else len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Front(ThreadingHTTPServer):
    """``change`` takes a status and a body, and returns them, with a length to promise if it likes.

    ``present`` is the time that Prometheus seems to have.
    """

    def __init__(self, behind, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.behind, self.authorizations, self.present = behind, [], None
        self.change = lambda *answer: answer
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients give up on spoilt answers."""
