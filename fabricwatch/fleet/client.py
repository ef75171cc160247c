"""Prometheus's query API. An answer is whole, or it is an error: half a fleet can look healthy."""

import json
import math
import re
import ssl
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

import msgspec

from fabricwatch.config import FleetConfig, Tls
from fabricwatch.errors import FabricwatchError, plain
from fabricwatch.serving.access import load_certificate, read_token
from fabricwatch.serving.client import Endpoint, Reply, RequestFailed, TooSlow

MAX_BYTES = 1 << 30  # the details of a job of 100,000 ranks are about a quarter of it
MAX_DIGITS = 9
LAG = 1  # a scrape is stored a moment after its timestamp

_EVERY_STATUS = range(1000)  # the body of a refusal says why
_HINTS = {401: ": check fleet.token", 403: ": check fleet.token", 404: ": check the URL"}


class Row(NamedTuple):
    name: str  # without the prefix
    labels: dict[str, str]
    value: float

    def get(self, label: str) -> str | None:
        return self.labels.get(label)

    def number(self, label: str) -> int | None:
        text = self.labels.get(label, "")
        return int(text) if text.isascii() and text.isdigit() and len(text) <= MAX_DIGITS else None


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
    """Returns a matcher for exactly these values, whatever they hold."""
    escaped = (re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", value) for value in sorted(set(values)))
    return f"{label}=~{json.dumps('|'.join(escaped), ensure_ascii=False)}"


def selector(families: Iterable[str], *matchers: str) -> str:
    return "{" + ",".join([any_of("__name__", (f"fabricwatch_{name}" for name in families)), *matchers]) + "}"


def _own_labels(labels: dict[str, str]) -> tuple[str, dict[str, str]]:
    """Returns a series' name, and its labels as the sidecar gave them.

    Without honor_labels, a target's label pushes ours of the same name aside.
    """
    for name in ("host", "pod", "namespace", "device", "port", "gpu", "name", "version"):
        if (key := f"exported_{name}") in labels:
            labels[name] = labels[key]
    return labels.get("__name__", "").removeprefix("fabricwatch_"), labels


def _trust(tls: Tls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not tls.ca_file:
        context.load_default_certs()
    load_certificate(context, tls, "fleet.tls")
    return context


class Prometheus:
    """Asks one server directly, never through a proxy. One thread may use it at a time."""

    def __init__(self, url: str, config: FleetConfig) -> None:
        secure = urlsplit(url).scheme == "https"
        if not secure and config.tls != Tls():
            raise FabricwatchError("fleet.tls: needs an https:// URL")
        tls = _trust(config.tls) if secure else None
        self._endpoint = Endpoint(url, tls=tls, server_name=config.tls.server_name or None)
        self.name, self._config = self._endpoint.name, config
        self._headers()  # a token that cannot be read is refused at once

    def _headers(self) -> dict[str, str]:
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        if self._config.token:  # read each time, since a service account's is rotated
            headers["Authorization"] = f"Bearer {read_token(self._config.token, 'fleet.token')}"
        return headers

    def now(self) -> float:
        """Returns the latest moment that the server can answer for, by its own clock."""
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
        reply = self._exchange(endpoint, urlencode(form | {"nocache": "1"}, errors="replace").encode())
        try:
            answer = msgspec.json.decode(reply.body, type=_Answer)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            if reply.status == HTTPStatus.OK:
                raise self._error("not the query API's JSON") from None
            raise self._error(reply.status_in_words() + _HINTS.get(reply.status, "")) from None
        if reply.status != HTTPStatus.OK or answer.status != "success" or answer.data is None:
            raise self._error(f"HTTP {reply.status}: {answer.error[:200] or 'no result'}")
        if answer.is_partial or answer.warnings:
            raise self._error(f"it answered in part ({(answer.warnings or ['a store is missing'])[0][:200]})")
        return answer.data.result

    def _exchange(self, route: str, form: bytes) -> Reply:
        try:
            return self._endpoint.request(
                "POST",
                f"{self._endpoint.url.path.rstrip('/')}/api/v1/{route}",
                headers=self._headers(),
                body=form,
                deadline=self._config.timeout,
                max_bytes=MAX_BYTES,
                read_body_of=_EVERY_STATUS,
            )
        except TooSlow as error:
            raise self._error(f"{error} (fleet.timeout)") from None
        except RequestFailed as error:
            raise self._error(str(error)) from None

    def _error(self, problem: str) -> FabricwatchError:
        if self._config.token:
            with suppress(FabricwatchError):
                problem = problem.replace(read_token(self._config.token, ""), "***")
        return FabricwatchError(f"cannot query Prometheus at {self.name}: {plain(' '.join(problem.split()))}")
