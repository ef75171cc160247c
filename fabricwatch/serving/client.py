"""The one HTTP client, for scrapes, Prometheus, Alertmanager and ``top``. urllib3 does the talking.

This module adds the guards that urllib3 lacks or leaves off:

- A deadline for the whole request. A socket's timeout bounds neither a name look-up nor a server that
  drips, so each request runs in a thread that the caller stops waiting for.
- A limit on the size of a response.
- No redirects, which would carry credentials to a host that nobody configured.
- No secret in a message. The library's errors quote the URL and the server's bytes, so none is passed on.
"""

import base64
import http.client
import logging
import socket
import ssl
import threading
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import NamedTuple, cast
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.serving.access import is_loopback

CUT_SHORT = "the response was cut short"
_DEFAULT_PORTS = {"http": 80, "https": 443}
_CHUNK = 1 << 16

# Its warnings quote the URL, whose query may hold a token.
logging.getLogger("urllib3").propagate = False


class RequestFailed(FabricwatchError):
    """There was no whole response. The message gives the cause, and leaves naming the server to the caller."""


class TooSlow(RequestFailed):
    def __init__(self, deadline: float) -> None:
        super().__init__(f"no complete answer within {deadline:g} s")


class TooLarge(RequestFailed):
    def __init__(self, limit: int) -> None:
        super().__init__(f"the response is larger than the limit of {limit:,} bytes")


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes  # as it was sent: a packed body stays packed

    def status_in_words(self) -> str:
        redirected = self.status // 100 == 3
        return f"HTTP {self.status}" + (": redirects are not followed" if redirected else "")


class Endpoint:
    """One server, asked by one thread at a time, over a new connection for each request.

    Credentials in the URL become basic authentication. With ``use_proxy``, the proxy variables apply to
    every host but this one. Raises ValueError for a wrong URL, with a message that may quote a password.
    """

    def __init__(
        self,
        url: str,
        *,
        tls: ssl.SSLContext | None = None,
        server_name: str | None = None,
        use_proxy: bool = False,
    ) -> None:
        self.url = urlsplit(url)
        if self.url.scheme not in _DEFAULT_PORTS or not self.url.hostname:
            raise ValueError("not an HTTP URL")
        self.host = self.url.hostname
        self.name = _host_and_port(self.url)  # safe to show
        self.is_local = self.host in ("0.0.0.0", "::") or _is_local_name(self.host)
        self._tls, self._server_name = tls, server_name
        self._use_proxy = use_proxy and not self.is_local
        self._last: _Exchange | None = None

    def request(
        self,
        method: str,
        path: str,
        *,
        deadline: float,
        max_bytes: int,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        read_body_of: Container[int] = (200,),
    ) -> Reply:
        """Sends one request, with the URL's query after ``path``. Raises RequestFailed.

        The reply's body is empty unless its status is in ``read_body_of``.
        """
        url = f"{self.url.scheme}://{self.name}{path}" + (f"?{self.url.query}" if self.url.query else "")
        sent = {"User-Agent": "fabricwatch", **_basic_auth(self.url, "Authorization"), **(headers or {})}

        def ask() -> Reply:
            with self._manager(url) as manager:
                response = manager.urlopen(
                    method, url, body=body, headers=sent, timeout=deadline,
                    redirect=False, retries=False, preload_content=False, decode_content=False,
                )  # fmt: skip
                with response:
                    content = _read(response, max_bytes) if response.status in read_body_of else b""
                    return Reply(response.status, response.headers, content)

        # Threads must not pile up while name look-ups hang.
        if self._last and not self._last.ends_within(deadline):
            raise RequestFailed("the previous request is still stuck")
        self._last = _Exchange(ask, deadline)
        return self._last.reply()

    def _manager(self, url: str) -> urllib3.PoolManager:
        tls = (self._tls or _system_trust()) if self.url.scheme == "https" else None
        manager: urllib3.PoolManager
        if proxy := self._proxy():
            manager = urllib3.ProxyManager(
                f"{proxy.scheme}://{_host_and_port(proxy)}",
                proxy_headers=_basic_auth(proxy, "Proxy-Authorization"),
                ssl_context=tls,
                server_hostname=self._server_name,
            )
        else:
            manager = urllib3.PoolManager(ssl_context=tls, server_hostname=self._server_name)
        pool = manager.connection_from_url(url)
        pool.ConnectionCls = _TlsConnection if pool.scheme == "https" else _Connection
        return manager

    def _proxy(self) -> SplitResult | None:
        address = self._use_proxy and getproxies().get(self.url.scheme)
        if not address or proxy_bypass(self.name):
            return None
        with suppress(ValueError):
            proxy = urlsplit(address if "://" in address else f"http://{address}")
            if proxy.scheme in _DEFAULT_PORTS and proxy.hostname and proxy.port != 0:
                return proxy
        raise RequestFailed(f"{self.url.scheme}_proxy should look like http://HOST:PORT")


def _host_and_port(url: SplitResult) -> str:
    host, port = url.hostname or "", url.port or _DEFAULT_PORTS[url.scheme]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _is_local_name(host: str) -> bool:
    return is_loopback(host) or f".{host}".rstrip(".").endswith(".localhost")


def _basic_auth(url: SplitResult, header: str) -> dict[str, str]:
    if url.username is None:
        return {}
    pair = f"{url.username}:{url.password or ''}".encode(errors="surrogateescape")
    return {header: "Basic " + base64.b64encode(unquote_to_bytes(pair)).decode()}


@cache
def _system_trust() -> ssl.SSLContext:
    return ssl.create_default_context()


def _read(response: urllib3.BaseHTTPResponse, limit: int) -> bytes:
    chunks, size = [], 0
    for chunk in response.stream(_CHUNK, decode_content=False):
        if (size := size + len(chunk)) > limit:
            raise TooLarge(limit)
        chunks.append(chunk)
    return b"".join(chunks)


class _Exchange(threading.Thread):
    """One request in a thread of its own, which is hung up on at the deadline."""

    def __init__(self, ask: Callable[[], Reply], deadline: float) -> None:
        super().__init__(name="http-request", daemon=True)
        self._ask, self._deadline = ask, deadline
        self._outcome: list[Reply | Exception] = []
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._over = False

    def reply(self) -> Reply:
        self.start()
        if not self.ends_within(self._deadline):
            self._hang_up()
            raise TooSlow(self._deadline)
        if isinstance(outcome := self._outcome.pop(), Exception):
            raise outcome from None
        return outcome

    def ends_within(self, seconds: float) -> bool:
        self.join(seconds)
        return not self.is_alive()

    def run(self) -> None:
        try:
            self._outcome.append(self._ask())
        except (urllib3.exceptions.HTTPError, http.client.HTTPException, OSError, ValueError) as error:
            self._outcome.append(_without_secrets(error, self._deadline))
        except Exception as error:
            self._outcome.append(error)
        finally:
            self._hang_up()

    def watch(self, connected: socket.socket) -> None:
        """Keeps a handle on the connection. It is a copy, because TLS takes the original over."""
        with self._lock:
            if self._over:
                connected.close()
                raise TimeoutError
            self._socket = connected.dup()

    def _hang_up(self) -> None:
        with self._lock:
            self._over = True
            if self._socket:
                with suppress(OSError), self._socket:
                    self._socket.shutdown(socket.SHUT_RDWR)
            self._socket = None


class _Connection(HTTPConnection):
    def _new_conn(self) -> socket.socket:
        """Shows each new socket to its exchange. urllib3's own SOCKS support overrides the same method."""
        connected = super()._new_conn()
        cast(_Exchange, threading.current_thread()).watch(connected)
        return connected


class _TlsConnection(_Connection, HTTPSConnection):
    pass


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _without_secrets(error: Exception, deadline: float) -> RequestFailed:
    """Says why a request failed, in the system's words or ours and never in the library's."""
    for cause in _causes(error):
        if isinstance(cause, TimeoutError):
            return TooSlow(deadline)
        if isinstance(cause, ssl.SSLCertVerificationError):
            return RequestFailed(f"its certificate is not trusted: {cause.verify_message}")
        if isinstance(cause, OSError):
            return RequestFailed(reason(cause))
        if isinstance(cause, http.client.IncompleteRead):
            return RequestFailed(CUT_SHORT)
    return RequestFailed("not a valid HTTP exchange")
