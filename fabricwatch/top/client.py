"""Reads a daemon's status document and metrics."""

import ssl
import time
from typing import NamedTuple

import msgspec

from fabricwatch.errors import FabricwatchError
from fabricwatch.serving.client import Endpoint
from fabricwatch.top.figures import Figures, read_figures
from fabricwatch.verdict import Report

DEADLINE = 15.0  # for each answer: a busy daemon takes five seconds over one
MAX_BYTES = 64 << 20

_HINTS = {401: ": give its run.token with --config", 503: ": the daemon is busy"}


class Reading(NamedTuple):
    report: Report
    figures: Figures
    at: float  # monotonic


class Client:
    """Connects directly, and follows no redirect, so the token goes nowhere else."""

    def __init__(self, url: str, token: str | None = None, tls: ssl.SSLContext | None = None) -> None:
        whole = url if "://" in url else f"http://{url}"
        try:
            self._endpoint = Endpoint(whole.partition("?")[0], tls=tls)
            if self._endpoint.url.username is not None:
                raise ValueError
        except ValueError:
            raise FabricwatchError("the URL should look like http://HOST:PORT, with no password") from None
        parts = self._endpoint.url
        self._base = parts.path.rstrip("/").removesuffix("/metrics").removesuffix("/api/v1/status")
        self.url = f"{parts.scheme}://{parts.netloc}{self._base}"
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def read(self, deadline: float = DEADLINE) -> Reading:
        """Asks for the metrics and the status. Raises FabricwatchError with the cause."""
        metrics, at = self._get("/metrics", deadline), time.monotonic()
        try:
            figures = read_figures(metrics.decode(errors="replace"))
        except ValueError:
            raise FabricwatchError("its metrics are not those of a fabricwatch daemon") from None
        status = self._get("/api/v1/status", deadline)
        try:
            return Reading(msgspec.json.decode(status, type=Report), figures, at)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise FabricwatchError(
                f"its status is not one that this version reads (the daemon is {figures.version})"
            ) from None

    def _get(self, path: str, deadline: float) -> bytes:
        reply = self._endpoint.request(
            "GET", self._base + path, headers=self._headers, deadline=deadline, max_bytes=MAX_BYTES
        )
        if reply.status != 200:
            raise FabricwatchError(reply.status_in_words() + _HINTS.get(reply.status, ""))
        return reply.body
