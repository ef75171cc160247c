"""The fleet's verdict at one moment. It remembers nothing: all that it knows is in Prometheus."""

from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

from msgspec import structs

from fabricwatch.config import Config
from fabricwatch.diagnosis.case import Case
from fabricwatch.diagnosis.fabric import track_storm
from fabricwatch.diagnosis.failure import PROOFS, failure
from fabricwatch.diagnosis.network import SLOW_STEP
from fabricwatch.diagnosis.slowdown import OUTRANKED_BY
from fabricwatch.drivers.assembly import build_engine
from fabricwatch.engine import AFTERMATH, Engine, page_labels
from fabricwatch.fleet import fabric, timing
from fabricwatch.fleet.client import Prometheus, Row, any_of, selector
from fabricwatch.fleet.joining import join_nameless
from fabricwatch.fleet.overview import JobView, Overview, Part, Sidecar, hosts_of, read_overview
from fabricwatch.fleet.rebuild import EVIDENCE, MEMBERS, RANKS, rebuild, source_of
from fabricwatch.parsing.tables import Tables
from fabricwatch.promql.advice import NEXT_STEPS
from fabricwatch.state.alerts import Alerts, Condition
from fabricwatch.state.job import Job, Slowdown
from fabricwatch.state.recorder import State
from fabricwatch.verdict import SEVERITIES, Cause, Evidence, Incident, Report, Suspects, listed

PATIENCE = 10  # seconds that a job gets to outlive an error
MAX_RECALLED = 8
NO_SIDECARS = "no sidecar's metrics are in Prometheus at that time, so nothing is known about any job"
# What is fetched of a job's ranks, by what is wrong with it.
_FAMILIES = {
    "stopped": (*RANKS, *MEMBERS, *EVIDENCE), "slow": (*RANKS, *MEMBERS), "versions": (*RANKS, *MEMBERS),
    "setup": RANKS,
}  # fmt: skip


class Verdict(NamedTuple):
    time: float
    report: Report
    conditions: list[Condition]
    sidecars: int
    out_of_view: int
    names: dict[str, str]  # the verdict's id of a job, by each id that its sidecars give it


class Fleet:
    def __init__(self, url: str, config: Config) -> None:
        self.server, self.config = Prometheus(url, config.fleet), config
        self._tables = Tables(config.parser_dirs)
        self._wiring = build_engine(config, self._tables).state.topology

    def judge(self, time: float | None = None, job_id: str | None = None) -> Verdict:
        """Raises FabricwatchError unless every answer is whole."""
        server, config = self.server, self.config
        overview = read_overview(server, config, time := time or server.now())
        join_nameless(server, overview)
        if job_id is not None:
            overview.jobs = [view for view in overview.jobs if job_id == view.id or job_id in view.ids]
        state = State(now=time)
        for fact in self._wiring.neighbours.values():
            state.topology.add(fact)
        fabric.add_signs(state, overview)
        for view in overview.jobs:
            if view.times("stall") and not view.end:
                self._recall(view, overview)
        views = [view for view in overview.jobs if not ((end := view.end) and end[0] < time - AFTERMATH)]
        scrape = timing.scrape_interval(server, time) if views else 0
        timed = any("timing" in view.signals for view in views)
        slow = timing.suspected(server, config, time, scrape) if timed else set()
        needs = {key: self._needs(view, slow, state) for key, view in enumerate(views)}
        for need, families in _FAMILIES.items():
            self._fetch(families, [views[key] for key in needs if needs[key] == need], time)
        for key, view in enumerate(views):
            if needs[key]:
                state.jobs[key] = rebuild(key, view, config, needs[key] == "stopped" and self._is_still(view))
        fabric.add_wiring(state, server, self._hosts_with_link_faults(state))
        track_storm(state, config)
        for key, job in state.jobs.items():
            if needs[key] == "stopped":
                self._judge_failure(job, views[key], state)
            elif needs[key] == "slow":
                self._judge_speed(job, views[key], state, scrape)
        return self._conclude(overview, views, state)

    def _recall(self, view: JobView, overview: Overview) -> None:
        """A stall outlasts the series of a node whose share ended, or whose sidecar went down."""
        if view.is_nameless or view.ranks_seen >= view.most("job_world_size"):
            return
        wanted, time = any_of("job_id", [view.id]), overview.time
        ends = self.server.instant(
            f"last_over_time(fabricwatch_job_end_timestamp_seconds{{{wanted}}}[1d])", time
        )
        recalled = []
        for row in ends:
            instance = row.get("instance") or ""
            sidecar = overview.sidecars.get(instance) or Sidecar(instance, instance, time)
            if instance not in view.parts and sidecar.time(row.value) > view.moved - AFTERMATH:
                recalled.append(part := Part(sidecar, view.id, watched=time, phase="running"))
                part.take(row._replace(name="job_end_timestamp_seconds"))
        view.parts |= {part.sidecar.instance: part for part in recalled}
        for part in recalled[:MAX_RECALLED] if not view.end else ():
            query = selector(_FAMILIES["stopped"], wanted, any_of("instance", [part.sidecar.instance]))
            part.details = self.server.instant(query, min(time, (part.end or (0,))[0] + AFTERMATH / 2))

    def _needs(self, view: JobView, slow: set[str], state: State) -> str | None:
        end, verdicts = view.end, [row for part in view.parts.values() for row in part.verdicts]
        if end and end[1] == "completed":
            return None
        if view.stalled_at(self.config.stall) or any(_is_own_proof(row, p) for p, row in _failures(view)):
            return "stopped"
        if end:
            return "stopped" if end[1] == "failed" or any(_failures(view)) else None
        baseline = view.most("job_step_baseline_seconds")
        slow_steps = baseline and view.most("job_step_seconds") > SLOW_STEP * baseline
        if view.ids & slow or (slow_steps and state.ports.ports and "timing" not in view.signals):
            return "slow"
        if any(map(_is_own_slowdown, verdicts)):
            return "slow"
        if len(view.labelled("version")) > 1:
            return "versions"
        return "setup" if view.labelled("gpudirect") or "Socket" in view.labelled("network") else None

    def _fetch(self, families: tuple[str, ...], views: list[JobView], time: float) -> None:
        parts = {(part.job_id, instance): part for view in views for instance, part in view.parts.items()}
        if parts:
            for row in self.server.instant(
                selector(families, any_of("job_id", (key[0] for key in parts))), time
            ):
                if part := parts.get((row.get("job_id") or "", row.get("instance") or "")):
                    part.details.append(row)

    def _is_still(self, view: JobView) -> bool:
        """Until every node has been seen at rest, counts differ by when each was scraped."""
        return view.watched >= view.moved + self.config.stall.floor

    def _hosts_with_link_faults(self, state: State) -> set[str]:
        roles = ("link_down", "unreachable", "host_link_down")
        names = {row.name for row in self._tables.signatures.rows if row.role in roles}
        notes = [
            *state.host_faults.values(),
            *(n for job in state.jobs.values() for n in job.faults.values()),
        ]
        return {n.event.host for n in notes if n.event.host and getattr(n.event, "name", "") in names}

    def _judge_failure(self, job: Job, view: JobView, state: State) -> None:
        case, until = Case(job, state, self._tables.signature), job.end.time if job.end else view.watched
        silent_for = until - (view.moved or job.first_seen or until)
        patience = min(PATIENCE, view.limit(self.config.stall))
        found = failure(case, self.config.stall, silent_for, view.watched - patience)
        if not (found and found.culprit) and job.outcome != "cancelled":
            found = self._own_verdict(view, found) or found
        if found and not found.culprit and not self._is_still(view):
            found.severity = "warning"  # the counts may yet name one, and that would page again
        if found and (case.ranks_seen() < view.most("job_world_size") or not job.processes):
            self._spare_the_unseen(found, case, view, state.now)
        job.failure = found

    def _own_verdict(self, view: JobView, found: Incident | None) -> Incident | None:
        """A sidecar's own, where it rests on what no summary holds: RAS, dumps, or more than fits."""
        verdicts = [
            _incident(part, row)
            for part, row in _failures(view)
            if (row.get("view") == "job" and (found or _is_own_proof(row, part)))
            or (part.blind & {"summary", "evidence"} and row.get("cause") in PROOFS)
        ]
        useful = [
            v for v in verdicts if v and (not found or v.culprit or found.cause == "unknown" != v.cause)
        ]
        return max(useful, key=lambda v: (bool(v.culprit), SEVERITIES.index(v.severity)), default=None)

    def _spare_the_unseen(self, incident: Incident, case: Case, view: JobView, time: float) -> None:
        query = f"last_over_time(fabricwatch_job_world_size{{{any_of('job_id', [view.id])}}}[1h])"
        known = {row.get("instance") or "" for row in self.server.instant(query, time)}
        if view.is_nameless or not (lost := sorted(known - view.parts.keys())):
            return
        view.lost = hosts_of(self.server, lost[:4], time) + lost[4:]
        culprit = incident.culprit
        if set(culprit.ranks) - case.by_rank.keys() or set(culprit.hosts) - case.job.hosts:
            incident.summary = (
                f"the job has stopped ({incident.cause}), and the signs lead to a node out of view"
            )
            incident.next_step = (
                "Bring that node's sidecar back, or run fabricwatch diagnose on the job's logs."
            )
            incident.culprit, incident.confidence = Suspects(), "unproven"

    def _judge_speed(self, job: Job, view: JobView, state: State, scrape: float) -> None:
        timing.Timings(self.server, self.config, view, job, state.now, scrape).judge(state)
        for part in view.parts.values():
            for row in part.verdicts:
                if _is_own_slowdown(row) and (own := _incident(part, row)):
                    job.slowdowns.setdefault(own.cause, Slowdown(own, state.now))
        for cause in [cause for cause, better in OUTRANKED_BY.items() if better & job.slowdowns.keys()]:
            job.slowdowns.pop(cause, None)

    def _conclude(self, overview: Overview, views: list[JobView], state: State) -> Verdict:
        by_id = {job.id: views[key] for key, job in state.jobs.items()}
        incidents: dict[str, Incident] = {}
        for incident in Engine(self.config, self._tables, state).report().incidents:
            if own := by_id.get(incident.job_id):
                incident.job_id = own.id
                if workloads := own.labelled("workload"):
                    incident.summary += f" (in {listed(workloads, 1)})"
            incidents.setdefault(str(page_labels(incident, incident.job_id)) + incident.job_id, incident)
        report = Report(
            incidents=list(incidents.values()), jobs=[v.summary(self.config.stall) for v in views]
        )
        report.blind_spots = [NO_SIDECARS] * (not overview.sidecars) + overview.blind_spots
        for view in views:
            report.blind_spots += [
                f"job {view.id}: " * (len(views) > 1) + spot for spot in view.blind_spots()
            ]
        report.events = {"sidecars": len(overview.sidecars)} if overview.sidecars else {}
        conditions = list(self._conditions(report, views, state))
        alerts = Alerts()
        alerts.update(conditions, state.now)
        report.alerts = alerts.listed()
        names = {job_id: view.id for view in views for job_id in (view.id, *view.ids)}
        return Verdict(state.now, report, conditions, len(overview.sidecars), overview.out_of_view, names)

    def _conditions(self, report: Report, views: list[JobView], state: State) -> Iterator[Condition]:
        for key, job in state.jobs.items():
            if job.stalled_at and not job.end:
                view = views[key]
                silence = view.watched - (view.moved or job.first_seen)
                severity = job.failure.severity if job.failure else "warning"
                summary = f"no progress on any node for {silence:,.0f} s"
                yield Condition(
                    "SilentStall", {"job_id": view.id}, summary, silence, severity, job.stalled_at
                )
        for incident in report.incidents:
            if incident.severity == "critical":
                labels = page_labels(incident, incident.job_id)
                yield Condition(
                    "TrainingIncident", labels, f"{incident.summary}. {incident.next_step}", 1, "critical"
                )


def _failures(view: JobView) -> Iterator[tuple[Part, Row]]:
    return (
        (part, row) for part in view.parts.values() for row in part.verdicts if row.get("state") != "slow"
    )


def _is_own_slowdown(row: Row) -> bool:
    """Lateness that rotates does not show in totals, but does among one node's ranks."""
    return row.get("state") == "slow" and (
        row.get("view") == "job" or row.get("cause") == "workload_imbalance"
    )


def _is_own_proof(row: Row, part: Part) -> bool:
    """More than one node's silence, which another node may know the reason for."""
    return "stall" not in part.events or row.get("cause") in PROOFS


def _incident(part: Part, row: Row) -> Incident | None:
    labels: dict[str, Any] = row.labels
    cause, severity = labels.get("cause"), labels.get("severity")
    if cause not in get_args(Cause) or severity not in SEVERITIES:
        return None  # from a newer sidecar

    def named(kind: str) -> list[str]:
        rows = (r for r in part.culprits if r.get("cause") == cause and r.get("kind") == kind)
        return sorted({r.get("name") or "" for r in rows})

    ranks = sorted(int(rank) for rank in named("rank") if rank.isdecimal() and len(rank) < 10)
    culprit = Suspects(ranks, named("host"), named("device"), named("switch_port"))
    summary = f"the sidecar of {part.sidecar.host} finds {cause}" + f", by {culprit}" * bool(culprit)
    incident = Incident(
        labels["cause"], "unproven", summary, NEXT_STEPS[labels["cause"]],
        [Evidence(source_of(part), 0, "its own verdict", "its /api/v1/status has the evidence")], culprit,
        severity=labels["severity"], started_at=part.sidecar.time(row.value),
    )  # fmt: skip
    confidence = labels["confidence"] if labels.get("confidence") in ("proved", "likely") else "unproven"
    owner = "operator" if labels.get("owner") == "operator" else "job"
    return structs.replace(incident, confidence=confidence, owner=owner)
