"""The daemon's HTTP endpoint."""

import contextlib
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator, Mapping
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

from fabricwatch.config import split_address
from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.serving.access import Access

MAX_CONNECTIONS = 32
ROOM_WAIT = 1  # seconds for a dropped connection's thread to end


class Response(NamedTuple):
    status: int
    content_type: str
    body: bytes


Route = Callable[[str], Response]  # takes the Accept header


def text(status: int, message: str) -> Response:
    return Response(status, "text/plain; charset=utf-8", f"{message}\n".encode(errors="replace"))


def _refuse(_: str) -> Response:
    return text(401, "a bearer token is needed: see run.token")


class _Handler(BaseHTTPRequestHandler):
    server: "Server"
    timeout = 10

    def do_GET(self) -> None:
        routes = self.server.routes
        route = routes.get(path := self.path.partition("?")[0])
        if self.server.access and not self.server.access.allows(path, self.headers.get("Authorization", "")):
            route = _refuse
        try:
            with self.server.answering(self.request):
                accept = self.headers.get("Accept", "")
                response = route(accept) if route else text(404, f"try {', '.join(routes)}")
        except Exception:
            self.server.bug()
            response = text(500, "internal error; see the daemon's log")
        self.send_response(response.status)
        self.send_header("Content-Type", response.content_type)
        self.send_header("Content-Length", str(len(response.body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        if response.status == 401:
            self.send_header("WWW-Authenticate", "Bearer")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(response.body)

    do_HEAD = do_GET

    def handle(self) -> None:
        try:
            super().handle()
        except OSError:
            self.close_connection = True

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are too frequent to log."""


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(
        self, address: str, routes: Mapping[str, Route], bug: Callable[[], None], access: Access | None = None
    ) -> None:
        host, port = split_address(address)
        self.routes, self.bug, self.access = routes, bug, access
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._room = threading.Semaphore(MAX_CONNECTIONS)
        self._lock = threading.Lock()
        self._idle: dict[socket.socket, None] = {}  # those that wait for their peer, the longest first
        try:
            super().__init__((host, port), _Handler)
        except (OSError, UnicodeError) as error:
            raise FabricwatchError(f"cannot listen on {address}: {reason(error)}") from None
        self.address = f"{address.rpartition(':')[0]}:{self.server_address[1]}"
        self.url = f"{'https' if access and access.tls else 'http'}://{self.address}"

    def get_request(self) -> tuple[Any, Any]:
        request, peer = super().get_request()
        if self.access and self.access.tls:
            # The handshake happens at the first read, in the connection's own thread.
            request = self.access.tls.wrap_socket(request, server_side=True, do_handshake_on_connect=False)
        return request, peer

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Makes room for a connection, if need be by dropping the one that has been idle for longest."""
        if not self._room.acquire(blocking=False):
            with self._lock, contextlib.suppress(OSError):
                if oldest := next(iter(self._idle), None):
                    del self._idle[oldest]
                    # TLS's own shutdown would take the connection's state from under its thread.
                    socket.socket.shutdown(oldest, socket.SHUT_RDWR)
            if not self._room.acquire(timeout=ROOM_WAIT):
                return False
        with self._lock:
            self._idle[request] = None
        return True

    @contextlib.contextmanager
    def answering(self, request: socket.socket) -> Iterator[None]:
        """Keeps a connection from being dropped while its answer is made."""
        with self._lock:
            self._idle.pop(request, None)
        try:
            yield
        finally:
            with self._lock:
                self._idle[request] = None

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            self._idle.pop(request, None)
        super().shutdown_request(request)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._room.release()

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, args=(3600,), name="http", daemon=True).start()
