"""Scrapes one Prometheus endpoint, such as node_exporter or rdma_exporter."""

import base64
import http.client
import io
import ipaddress
import socket
import ssl
import threading
import zlib
from contextlib import suppress
from functools import cache
from urllib.parse import SplitResult, quote, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.events import Event, short_host
from fabricwatch.parsing.counter_names import CounterNames
from fabricwatch.parsing.node.promtext import PromText

DEADLINE_SECONDS = 5
MAX_BYTES = 32 << 20


class _Refused(Exception):
    """The server answered, but not with metrics."""


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified


def _basic_auth(url: SplitResult, header: str) -> dict[str, str]:
    if url.username is None:
        return {}
    secret = f"{unquote(url.username)}:{unquote(url.password or '')}"
    return {header: "Basic " + base64.b64encode(secret.encode()).decode()}


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def _body(response: http.client.HTTPResponse, limit: int) -> bytes:
    if response.status != 200:
        note = ": redirects are not followed" if 300 <= response.status < 400 else ""
        raise _Refused(f"HTTP {response.status}{note}")
    body = bytearray()
    while len(body) <= limit and (chunk := response.read(1 << 16)):
        body += chunk
    # A number that was cut short would read as a counter reset.
    complete = not response.length
    if len(body) <= limit and response.headers.get("Content-Encoding", "").lower() == "gzip":
        unpacker = zlib.decompressobj(wbits=31)
        body = bytearray(unpacker.decompress(body, limit + 1))
        complete = unpacker.eof
    if len(body) > limit:
        raise _Refused(f"the response is larger than the limit of {limit:,} bytes")
    if not complete:
        raise _Refused("the response was cut short")
    return bytes(body)


class _Fetch(threading.Thread):
    """One request. Socket timeouts bound neither a name look-up nor a dripping server; a join does."""

    def __init__(
        self, connection: http.client.HTTPConnection, path: str, headers: dict[str, str], limit: int
    ) -> None:
        super().__init__(name="scrape-request", daemon=True)
        self.body = b""
        self.problem: str | None = "the request failed"
        self._connection = connection
        self._path = path
        self._headers = headers
        self._limit = limit
        self._socket: socket.socket | None = None
        self._abandoned = False

    def run(self) -> None:
        try:
            self._connection.connect()
            self._socket = self._connection.sock
            if not self._abandoned:
                self._connection.request("GET", self._path, headers=self._headers)
                with self._connection.getresponse() as response:
                    self.body, self.problem = _body(response, self._limit), None
        except TimeoutError:
            self.problem = f"no complete answer within {self._connection.timeout:g} s"
        except (OSError, _Refused) as error:
            self.problem = reason(error)
        except http.client.IncompleteRead:
            self.problem = "the response was cut short"
        except zlib.error:
            self.problem = "the response is not valid gzip"
        except (http.client.HTTPException, ValueError):
            # These errors quote the URL or the server's bytes, and either can hold a secret.
            self.problem = "not a valid HTTP exchange"
        finally:
            self._connection.close()

    def abandon(self) -> None:
        self._abandoned = True
        if open_socket := self._socket or self._connection.sock:
            with suppress(OSError):
                # The plain method leaves a TLS socket's state to the thread that is reading it.
                socket.socket.shutdown(open_socket, socket.SHUT_RDWR)


class Scraper:
    """``target`` names the endpoint in messages. ``bad_lines`` is a total over all polls."""

    def __init__(
        self,
        url: str,
        names: CounterNames,
        local_host: str,
        *,
        deadline: float = DEADLINE_SECONDS,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        try:
            self._url = urlsplit(url)
            self._port = self._url.port or (443 if self._url.scheme == "https" else 80)
            if self._url.scheme not in ("http", "https") or not self._url.hostname:
                raise ValueError
        except ValueError:
            raise FabricwatchError("a scrape URL should look like http://HOST:PORT/metrics") from None
        self._name = self._url.hostname
        self.target = f"[{self._name}]:{self._port}" if ":" in self._name else f"{self._name}:{self._port}"
        self.bad_lines = 0
        self._host = local_host if _is_loopback(self._name) else short_host(self._name)
        self._names = names
        self._deadline = deadline
        self._max_bytes = max_bytes
        self._abandoned: _Fetch | None = None

    def poll(self, now: float) -> list[Event]:
        """Blocks for up to the deadline. Raises FabricwatchError if the scrape fails."""
        body = self._download()
        parser = PromText(self._names, self.target, self._host, certain=True)
        events: list[Event] = []
        good = bad = 0
        for number, data in enumerate(io.BytesIO(body), 1):
            if not (line := data.decode("utf-8", "replace").strip()):
                continue
            try:
                found = parser.parse(line, number)
            except ValueError:
                found = None
            if found is not None:
                good += 1
                events += found
            elif not line.startswith("#"):
                bad += 1
        self.bad_lines += bad
        if bad and not good:
            raise self._error("the response is not Prometheus text")
        for event in events:
            if event.time is None:
                event.time = now
        return events

    def _download(self) -> bytes:
        if self._abandoned:
            # Never more than one thread, even if name look-ups hang.
            self._abandoned.join(self._deadline)
            if self._abandoned.is_alive():
                raise self._error("the previous request is still stuck")
            self._abandoned = None
        try:
            fetch = self._request()
        except (ValueError, http.client.InvalidURL):
            raise self._error("the URL, or that of the proxy, is not valid") from None
        fetch.start()
        fetch.join(self._deadline)
        if fetch.is_alive():
            fetch.abandon()
            self._abandoned = fetch
            raise self._error(f"no complete answer within {self._deadline:g} s")
        if fetch.problem:
            raise self._error(fetch.problem)
        return fetch.body

    def _request(self) -> _Fetch:
        url = self._url
        path = (url.path or "/metrics") + (f"?{url.query}" if url.query else "")
        path = quote(path, safe="%/:?=&[]@!$'()*+,;")
        headers = {
            "Accept": "text/plain;version=0.0.4",
            "Accept-Encoding": "gzip",
            "User-Agent": "fabricwatch",
            **_basic_auth(url, "Authorization"),
        }
        proxy = self._proxy()
        name, port = (proxy.hostname or "", proxy.port or 80) if proxy else (self._name, self._port)
        connection: http.client.HTTPConnection
        if url.scheme == "https":
            connection = http.client.HTTPSConnection(name, port, timeout=self._deadline, context=_tls())
            if proxy:
                connection.set_tunnel(self._name, self._port, _basic_auth(proxy, "Proxy-Authorization"))
        else:
            connection = http.client.HTTPConnection(name, port, timeout=self._deadline)
            if proxy:
                path = f"http://{self.target}{path}"
                headers |= _basic_auth(proxy, "Proxy-Authorization")
        return _Fetch(connection, path, headers, self._max_bytes)

    def _proxy(self) -> SplitResult | None:
        address = getproxies().get(self._url.scheme)
        if not address or _is_loopback(self._name) or proxy_bypass(self.target):
            return None
        proxy = urlsplit(address if "://" in address else f"http://{address}")
        if proxy.scheme != "http" or not proxy.hostname:
            raise self._error("only an http:// proxy can be used")
        return proxy

    def _error(self, problem: str) -> FabricwatchError:
        return FabricwatchError(f"cannot scrape {self.target}: {' '.join(problem.split())}")
