"""/metrics, /healthz and /api/v1/status."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec
from prometheus_client import PROCESS_COLLECTOR

from fabricwatch.engine import Engine
from fabricwatch.metrics.exposition import CONTENT_TYPE, Exposition
from fabricwatch.metrics.jobs import add_breakdown, add_engine
from fabricwatch.serving.access import servable
from fabricwatch.serving.server import Response, Route, text
from fabricwatch.version import __version__

if TYPE_CHECKING:
    from fabricwatch.daemon.service import Service

LOCK_WAIT = 5  # half of Prometheus's default timeout


class Endpoints:
    def __init__(self, service: "Service") -> None:
        self._service = service
        self.routes: dict[str, Route] = {
            "/metrics": self._metrics, "/healthz": self._health, "/api/v1/status": self._status,
        }  # fmt: skip

    @contextlib.contextmanager
    def _engine_if_free(self) -> Iterator[Engine | None]:
        free = self._service.lock.acquire(timeout=LOCK_WAIT)
        try:
            yield self._service.engine if free else None
        finally:
            if free:
                self._service.lock.release()

    def _health(self, _: str) -> Response:
        if self._service.stuck:
            return text(503, "the main loop is stuck")
        dead = self._service.sources.dead()
        return text(503, f"stopped: {', '.join(dead)}") if dead else text(200, "ok")

    def _status(self, _: str) -> Response:
        with self._engine_if_free() as engine:
            if not engine:
                return text(503, "the main loop is busy")
            nothing = (
                [] if engine.state.seen else ["nothing recognised yet, so nothing is known about any job"]
            )
            report = engine.report([*nothing, *self._service.blind_spots()])
            body = msgspec.json.encode(servable(report, engine.config.run))
        return Response(200, "application/json", body)

    def _metrics(self, _: str) -> Response:
        service, out = self._service, Exposition()
        with self._engine_if_free() as engine:
            whole = engine is not None and add_engine(out, engine)
            self._add_own(out)
            if not (engine and add_breakdown(out, engine, service.windows) and whole):
                service.problems.problem("series_dropped")
        return Response(200, CONTENT_TYPE, out.text())

    def _add_own(self, out: Exposition) -> None:
        service = self._service
        out.add("build_info", 1, {"version": __version__, "host": service.host})
        out.add("last_evaluation_timestamp_seconds", service.evaluated_at)
        out.add("lines", service.problems.lines)
        problems = service.problems.counts()
        problems["sample_dropped"] += service.engine.state.dropped + service.windows.dropped
        for reason, count in problems.items():
            out.add("problems", count, {"reason": reason})
        for (source, target), up in service.sources.health().items():
            out.add("source_up", up, {"source": source, "target": target})
        out.include(PROCESS_COLLECTOR.collect())
