"""Reads a daemon's status document and metrics."""

import http.client
import queue
import ssl
import threading
import time
from typing import NamedTuple
from urllib.parse import quote, urlsplit

import msgspec

from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.top.figures import Figures, read_figures
from fabricwatch.verdict import Report

DEADLINE = 15.0  # a busy daemon takes five seconds over each of the two answers
MAX_BYTES = 64 << 20


class Reading(NamedTuple):
    report: Report
    figures: Figures
    at: float  # monotonic


class Client:
    """Connects directly, and follows no redirect, so the token goes nowhere else."""

    def __init__(self, url: str, token: str | None = None, tls: ssl.SSLContext | None = None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._host, self._port = parts.hostname or "", parts.port
            if parts.scheme not in ("http", "https") or not self._host or parts.username is not None:
                raise ValueError
        except ValueError:
            raise FabricwatchError("the URL should look like http://HOST:PORT, with no password") from None
        path = parts.path.rstrip("/").removesuffix("/metrics").removesuffix("/api/v1/status")
        self._base = quote(path, safe="/%", errors="replace")
        self.url = f"{parts.scheme}://{parts.netloc}{self._base}"
        self._tls = (tls or ssl.create_default_context()) if parts.scheme == "https" else None
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._asking: threading.Thread | None = None

    def read(self) -> Reading:
        """Raises FabricwatchError with the cause. A socket's timeout bounds no name look-up; a thread does."""
        answers: queue.SimpleQueue[Reading | Exception] = queue.SimpleQueue()

        def ask() -> None:
            try:
                answers.put(self._read())
            except Exception as error:
                answers.put(error)

        if self._asking:
            self._asking.join(DEADLINE)
        if not (self._asking and self._asking.is_alive()):
            self._asking = threading.Thread(target=ask, name="top-request", daemon=True)
            self._asking.start()
        try:
            answer = answers.get(timeout=DEADLINE)
        except queue.Empty:
            raise FabricwatchError(f"no answer within {DEADLINE:g} s") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _read(self) -> Reading:
        metrics, at = self._get("/metrics"), time.monotonic()
        try:
            figures = read_figures(metrics.decode(errors="replace"))
        except ValueError:
            raise FabricwatchError("its metrics are not those of a fabricwatch daemon") from None
        try:
            return Reading(msgspec.json.decode(self._get("/api/v1/status"), type=Report), figures, at)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise FabricwatchError(
                f"its status is not one that this version reads (the daemon is {figures.version})"
            ) from None

    def _get(self, path: str) -> bytes:
        try:
            connection = (
                http.client.HTTPSConnection(self._host, self._port, timeout=DEADLINE, context=self._tls)
                if self._tls
                else http.client.HTTPConnection(self._host, self._port, timeout=DEADLINE)
            )
            try:
                connection.request("GET", self._base + path, headers=self._headers)
                with connection.getresponse() as response:
                    return _body(response)
            finally:
                connection.close()
        except ssl.SSLCertVerificationError as error:
            raise FabricwatchError(f"its certificate is not trusted: {error.verify_message}") from None
        except OSError as error:
            raise FabricwatchError(reason(error)) from None
        except (http.client.HTTPException, ValueError):
            # Their messages can quote the token.
            raise FabricwatchError("not a valid HTTP exchange") from None


def _body(response: http.client.HTTPResponse) -> bytes:
    if response.status != 200:
        notes = {401: ": give its run.token with --config", 503: ": the daemon is busy"}
        raise FabricwatchError(f"HTTP {response.status}{notes.get(response.status, '')}")
    body = response.read(MAX_BYTES + 1)
    if len(body) > MAX_BYTES:
        raise FabricwatchError(f"the answer is larger than the limit of {MAX_BYTES >> 20} MiB")
    if response.length:
        raise FabricwatchError("the answer was cut short")
    return body
