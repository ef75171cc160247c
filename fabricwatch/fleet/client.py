"""Prometheus's query API. An answer is whole, or it is an error: half a fleet can look healthy."""

import base64
import http.client
import json
import math
import re
import socket
import ssl
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote, unquote, urlencode, urlsplit

import msgspec

from fabricwatch.config import FleetConfig, Tls
from fabricwatch.errors import FabricwatchError, plain, reason
from fabricwatch.serving.access import load_certificate, read_token

MAX_BYTES = 1 << 30  # the details of a job of 100,000 ranks are about a quarter of it
LAG = 1  # a scrape is stored a moment after its timestamp


class Row(NamedTuple):
    name: str  # without the prefix
    labels: dict[str, str]
    value: float

    def get(self, label: str) -> str | None:
        return self.labels.get(label)

    def number(self, label: str) -> int | None:
        text = self.labels.get(label, "")
        return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None


class Line(NamedTuple):
    name: str
    labels: dict[str, str]
    points: list[tuple[float, str]]


class _Series(msgspec.Struct, gc=False):
    metric: dict[str, str]
    value: tuple[float, str] = (0, "NaN")
    values: list[tuple[float, str]] = []


class _Data(msgspec.Struct):
    result: list[_Series]


class _Answer(msgspec.Struct, rename="camel"):
    status: str
    data: _Data | None = None
    error: str = ""
    warnings: list[str] | None = None
    is_partial: bool = False


def any_of(label: str, values: Iterable[str]) -> str:
    """A matcher for exactly these values, whatever they hold."""
    escaped = (re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", value) for value in sorted(set(values)))
    return f"{label}=~{json.dumps('|'.join(escaped), ensure_ascii=False)}"


def selector(families: Iterable[str], *matchers: str) -> str:
    return "{" + ",".join([any_of("__name__", (f"fabricwatch_{name}" for name in families)), *matchers]) + "}"


def _own_labels(labels: dict[str, str]) -> tuple[str, dict[str, str]]:
    """Without honor_labels, a target's label pushes ours of the same name aside."""
    for name in ("host", "pod", "namespace", "device", "port", "gpu", "name", "version"):
        if (key := f"exported_{name}") in labels:
            labels[name] = labels[key]
    return labels.get("__name__", "").removeprefix("fabricwatch_"), labels


class _Secure(http.client.HTTPConnection):
    context: ssl.SSLContext
    server_name: str

    def connect(self) -> None:
        super().connect()
        self.sock = self.context.wrap_socket(self.sock, server_hostname=self.server_name)


class Prometheus:
    def __init__(self, url: str, config: FleetConfig) -> None:
        self._url, self._config = urlsplit(url), config
        self._host, secure = self._url.hostname or "", self._url.scheme == "https"
        self._port = self._url.port or (443 if secure else 80)
        self.name = f"[{self._host}]:{self._port}" if ":" in self._host else f"{self._host}:{self._port}"
        self._context = None
        if secure:
            self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if not config.tls.ca_file:
                self._context.load_default_certs()
            load_certificate(self._context, config.tls, "fleet.tls")
        elif config.tls != Tls():
            raise FabricwatchError("fleet.tls: needs an https:// URL")
        self._headers()

    def _headers(self) -> dict[str, str]:
        headers = {"Content-Type": "application/x-www-form-urlencoded", "User-Agent": "fabricwatch"}
        if self._config.token:  # read each time, since a service account's is rotated
            headers["Authorization"] = f"Bearer {read_token(self._config.token, 'fleet.token')}"
        elif self._url.username is not None:
            pair = f"{unquote(self._url.username)}:{unquote(self._url.password or '')}"
            headers["Authorization"] = "Basic " + base64.b64encode(pair.encode()).decode()
        return headers

    def now(self) -> float:
        """The latest moment that the server can answer for, by its own clock."""
        rows = self.instant("vector(time())", None)
        if not rows:
            raise self._error("it does not tell its time")
        return rows[0].value - LAG

    def instant(self, query: str, time: float | None) -> list[Row]:
        found = self._ask("query", {"query": query} | ({} if time is None else {"time": f"{time:.3f}"}))
        try:
            rows = [Row(*_own_labels(series.metric), float(series.value[1])) for series in found]
        except ValueError:
            raise self._error("a sample is not a number") from None
        return [row for row in rows if math.isfinite(row.value)]

    def over(self, query: str, start: float, end: float, step: float) -> list[Line]:
        span = {"start": f"{start:.3f}", "end": f"{end:.3f}", "step": f"{step:.3f}"}
        return [
            Line(*_own_labels(s.metric), s.values) for s in self._ask("query_range", {"query": query} | span)
        ]

    def _ask(self, endpoint: str, form: dict[str, str]) -> list[_Series]:
        # VictoriaMetrics would otherwise move a range onto the grid of its cache. Others ignore it.
        status, body = self._exchange(endpoint, urlencode(form | {"nocache": "1"}, errors="replace").encode())
        try:
            answer = msgspec.json.decode(body, type=_Answer)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            hint = {401: ": check fleet.token", 403: ": check fleet.token", 404: ": check the URL"}.get(
                status, ""
            )
            hint = ": redirects are not followed" if 300 <= status < 400 else hint
            raise self._error(
                f"HTTP {status}{hint}" if status != 200 else "not the query API's JSON"
            ) from None
        if status != 200 or answer.status != "success" or answer.data is None:
            raise self._error(f"HTTP {status}: {answer.error[:200] or 'no result'}")
        if answer.is_partial or answer.warnings:
            raise self._error(f"it answered in part ({(answer.warnings or ['a store is missing'])[0][:200]})")
        return answer.data.result

    def _exchange(self, endpoint: str, form: bytes) -> tuple[int, bytes]:
        """Socket timeouts bound neither a name look-up nor a dripping server; a join does."""
        timeout, headers = self._config.timeout, self._headers()
        path = f"{self._url.path.rstrip('/')}/api/v1/{endpoint}" + (
            f"?{self._url.query}" * bool(self._url.query)
        )
        outcome: list[tuple[int, bytes] | str] = []
        sockets: list[socket.socket] = []

        def fetch() -> None:
            try:
                connection = (_Secure if self._context else http.client.HTTPConnection)(
                    self._host, self._port, timeout
                )
                if isinstance(connection, _Secure) and self._context:
                    connection.context = self._context
                    connection.server_name = self._config.tls.server_name or self._host
                try:
                    connection.connect()
                    sockets.append(connection.sock)
                    connection.request("POST", quote(path, safe="%/:?=&[]@!$'()*+,;"), form, headers)
                    with connection.getresponse() as response:
                        outcome.append(_read(response))
                finally:
                    connection.close()
            except TimeoutError:
                pass
            except OSError as error:
                outcome.append(reason(error))
            except (http.client.HTTPException, ValueError):
                outcome.append("not a valid HTTP exchange")  # their messages can quote a secret

        thread = threading.Thread(target=fetch, name="query", daemon=True)
        thread.start()
        thread.join(timeout)
        if not outcome:
            for open_socket in sockets:
                with suppress(OSError):
                    socket.socket.shutdown(open_socket, socket.SHUT_RDWR)
            raise self._error(f"no complete answer within {timeout:g} s (fleet.timeout)")
        if isinstance(outcome[0], str):
            raise self._error(outcome[0])
        return outcome[0]

    def _error(self, problem: str) -> FabricwatchError:
        if self._config.token:
            with suppress(FabricwatchError):
                problem = problem.replace(read_token(self._config.token, ""), "***")
        return FabricwatchError(f"cannot query Prometheus at {self.name}: {plain(' '.join(problem.split()))}")


def _read(response: http.client.HTTPResponse) -> tuple[int, bytes] | str:
    chunks, size = [], 0
    while size <= MAX_BYTES and (chunk := response.read(1 << 20)):
        chunks.append(chunk)
        size += len(chunk)
    body = b"".join(chunks)
    if len(body) > MAX_BYTES:
        return f"the answer is larger than the limit of {MAX_BYTES:,} bytes"
    return "the answer was cut short" if response.length else (response.status, body)
