"""A loopback server that answers every request with the bytes it is given, be they HTTP or not."""

import socketserver
import threading
from contextlib import suppress


def answer(body, status="200 OK", headers=""):
    return f"HTTP/1.1 {status}\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.requests.append(
            b"".join(iter(lambda: self.rfile.readline().strip(b"\r\n"), b"")).decode()
        )
        with suppress(OSError):
            self.wfile.write(self.server.answer)
            while self.server.drips and not self.server.done.wait(0.01):
                self.wfile.write(b"x")


class ScriptedServer(socketserver.ThreadingTCPServer):
    """With ``drips``, it goes on after its ``answer``, a byte at a time."""

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.drips, self.requests, self.done = answer, False, [], threading.Event()
        self.target = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()

    def __exit__(self, *_):
        self.done.set()
        self.shutdown()
        self.server_close()
