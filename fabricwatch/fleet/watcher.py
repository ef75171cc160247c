"""``fabricwatch run --prometheus``: the fleet's verdict, again and again.

It stores nothing, and two watchers give the same series and alerts, so it can run twice.
"""

import threading
import time
from collections.abc import Callable, Mapping

import msgspec
from prometheus_client import PROCESS_COLLECTOR

from fabricwatch.alerting.pages import (
    PAGE,
    RETENTION,
    Trouble,
    has_settled,
    open_pages,
    page_labels,
    to_send,
    trouble_of,
    under_open_pages,
)
from fabricwatch.config import Config, RunConfig
from fabricwatch.daemon.problems import Problems, log, log_alerts
from fabricwatch.errors import FabricwatchError
from fabricwatch.fleet.verdict import Fleet, Verdict
from fabricwatch.metrics.exposition import CONTENT_TYPE, Exposition
from fabricwatch.metrics.incidents import add_pids, incident_labels
from fabricwatch.serving.access import Access
from fabricwatch.serving.server import Response, Server, text
from fabricwatch.sinks.alertmanager import AlertmanagerSender
from fabricwatch.state.alerts import Alerts
from fabricwatch.state.scheduling import UNKNOWN
from fabricwatch.verdict import Incident, Report
from fabricwatch.version import __version__

MAX_CULPRITS = 16  # hosts of one incident
_OF_A_SIDECAR = ("logs", "scrape", "exporters", "ras", "switches", "otlp", "nvml", "events")


class Watcher:
    def __init__(self, config: Config, url: str) -> None:
        run = config.run
        if given := [name for name in _OF_A_SIDECAR if getattr(run, name) != getattr(RunConfig(), name)]:
            raise FabricwatchError(
                f"--prometheus makes this a watcher, which takes no {given[0]}: run a sidecar apart"
            )
        self._config, self._fleet, self._problems = config, Fleet(url, config), Problems()
        routes = {"/metrics": self._metrics, "/healthz": self._health, "/api/v1/status": self._status}
        self._server = Server(run.listen, routes, self._problems.bug, Access(run))
        self._sender = AlertmanagerSender(
            run.alertmanager, problem=self._problems.problem, extra_labels={"view": "fleet"}
        )
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._worker = threading.Thread(target=self._watch, name="fleet", daemon=True)
        self._alerts, self._since = Alerts(), dict[tuple[str | None, ...], float]()
        self._paging: set[Trouble] = set()
        self._verdict: Verdict | None = None
        self._trouble: str | None = "no verdict yet"
        self._judged, self._took = time.monotonic(), 0.0

    def run(self, stopping: Callable[[], bool]) -> None:
        self._worker.start()
        self._server.start()
        log.info("serving /metrics, /healthz and /api/v1/status on %s", self._server.url)
        while not stopping():
            time.sleep(0.1)
        self._stop.set()
        self._sender.close(2)

    def _watch(self) -> None:
        while not self._stop.is_set():
            began = time.monotonic()
            self._once(began)
            took = time.monotonic() - began
            # A Prometheus that is slow to answer is not asked again at once.
            self._stop.wait(max(self._config.fleet.interval - took, took / 4))

    def _once(self, began: float) -> None:
        try:
            verdict = self._fleet.judge()
            with self._lock:
                self._took = time.monotonic() - began
                self._accept(verdict)
        except FabricwatchError as error:
            self._trouble = str(error)
            self._problems.problem("poll_failed")
        except Exception as error:
            self._trouble = f"internal error ({type(error).__name__})"
            self._problems.bug()
        self._problems.tell(self._troubles())

    def _accept(self, verdict: Verdict) -> None:
        if not verdict.sidecars:  # missing data resolves no alert
            self._trouble = verdict.report.blind_spots[0]
            return
        self._verdict, self._trouble, self._judged, now = verdict, None, time.monotonic(), verdict.time
        findings = [_finding(page_labels(incident, incident.job_id)) for incident in verdict.report.incidents]
        self._since = {finding: min(now, self._since.get(finding, now)) for finding in findings}
        paged = open_pages(self._alerts)
        settled = [
            condition._replace(keep_firing_for=2 * self._config.fleet.interval)
            for condition in verdict.conditions
            if condition.name != PAGE
            or trouble_of(condition.labels) in paged
            or self._has_stood(condition.labels, now)
        ]
        self._paging = {trouble_of(condition.labels) for condition in settled if condition.name == PAGE}
        log_alerts(self._alerts.update(under_open_pages(settled, self._alerts), now))
        self._alerts.resolved = [a for a in self._alerts.resolved if (a.resolved_at or 0) > now - RETENTION]
        self._sender.publish(to_send(self._alerts, now))

    def _has_stood(self, labels: Mapping[str, str], now: float) -> bool:
        """Says whether a cause and culprit have stood for a moment, if only as a warning. Nodes report one by one."""
        return has_settled(self._since[_finding(labels)], now)

    @property
    def _blind(self) -> str | None:
        overdue = (
            time.monotonic() - self._judged > self._config.fleet.stale_after + self._config.fleet.interval
        )
        return self._trouble or ("the latest verdict is overdue: Prometheus is slow" if overdue else None)

    def _troubles(self) -> list[str]:
        failing = [f"Alertmanager {peer}: {why}" for peer, why in self._sender.failing().items()]
        return [*filter(None, [self._blind]), *failing]

    def _health(self, _: str) -> Response:
        """Answers /healthz. A restart would not cure Prometheus, so its troubles show in fleet_up instead."""
        return text(200, "ok") if self._worker.is_alive() else text(503, "stopped: fleet")

    def _status(self, _: str) -> Response:
        with self._lock:
            report = self._verdict.report if self._verdict else Report()
            old = ["what follows is the last verdict before that"] * bool(self._blind and self._verdict)
            spots = [*self._troubles(), *old, *report.blind_spots]
            report = msgspec.structs.replace(report, alerts=self._alerts.listed(), blind_spots=spots)
            return Response(200, "application/json", msgspec.json.encode(report))

    def _metrics(self, _: str) -> Response:
        out = Exposition()
        with self._lock:
            out.add("fleet_up", not self._blind)
            judged = time.time() - (time.monotonic() - self._judged)
            out.add("fleet_verdict_timestamp_seconds", judged, {"version": __version__})
            if verdict := self._verdict:
                out.add("fleet_verdict_seconds", self._took)
                out.add("fleet_sidecars", verdict.sidecars, {"state": "seen"})
                out.add("fleet_sidecars", verdict.out_of_view, {"state": "blind"})
                for incident in verdict.report.incidents if not self._blind else ():
                    self._add_incident(out, incident, verdict)
        for reason, count in self._problems.counts().items():
            out.add("problems", count, {"reason": reason})
        out.include(PROCESS_COLLECTOR.collect())
        return Response(200, CONTENT_TYPE, out.text())

    def _add_incident(self, out: Exposition, incident: Incident, verdict: Verdict) -> None:
        job_id, scheduling = incident.job_id, verdict.scheduling.get(incident.job_id, UNKNOWN)
        page = page_labels(incident, job_id)
        # The rule pages on what is critical, so one that has not settled yet, or was called off, is not.
        is_withheld = incident.severity == "critical" and trouble_of(page) not in self._paging
        labels = incident_labels(
            incident, job_id, scheduling, "warning" if is_withheld else incident.severity
        )
        out.add("fleet_incident", 1, labels)
        if self._has_stood(page, verdict.time) and any(incident is hang for hang in verdict.about_to_page):
            out.add("fleet_incident_pages_after_seconds", self._config.stall.critical_after, labels)
        add_pids(out, incident, job_id, scheduling)
        for host in incident.culprit.hosts[:MAX_CULPRITS]:
            out.add("fleet_culprit", 1, {"job_id": job_id, "cause": incident.cause, "host": host})


def _finding(labels: Mapping[str, str]) -> tuple[str | None, ...]:
    return tuple(map(labels.get, ("job_id", "cause", "culprit")))
