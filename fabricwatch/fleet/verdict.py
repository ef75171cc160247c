"""The fleet's verdict at one moment. It remembers nothing: all that it knows is in Prometheus."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fabricwatch.alerting.pages import AFTERMATH, page_conditions, stall_conditions, was_called_off
from fabricwatch.causes import CAUSES
from fabricwatch.config import Config
from fabricwatch.diagnosis import slowdowns
from fabricwatch.diagnosis.evidence.findings import Findings, findings_of
from fabricwatch.diagnosis.failure import PATIENCE, failures
from fabricwatch.diagnosis.incidents import job_incidents, with_storms
from fabricwatch.diagnosis.slow.network import SLOW_STEP
from fabricwatch.diagnosis.storms import find_storm
from fabricwatch.drivers.assembly import build_engine
from fabricwatch.fleet import own_verdicts, timing
from fabricwatch.fleet.case import EVIDENCE, MEMBERS, RANKS, FleetCase
from fabricwatch.fleet.client import Prometheus, any_of, selector
from fabricwatch.fleet.joining import join_nameless
from fabricwatch.fleet.overview import MAX_NAMED, JobView, Overview, Part, Sidecar, hosts_of, read_overview
from fabricwatch.fleet.ports import ReportedFabric
from fabricwatch.fleet.probes import WIRES
from fabricwatch.fleet.slow_steps import in_view_of_the_fleet
from fabricwatch.parsing.tables import Tables
from fabricwatch.state.alerts import Alerts, Condition
from fabricwatch.state.scheduling import UNKNOWN, Scheduling
from fabricwatch.verdict import Incident, Report, Suspects, listed

MAX_RECALLED = 8
LEAD = 30  # seconds by which the watcher's view, as Prometheus has it, may lag behind the sidecars'
NO_SIDECARS = "no sidecar's metrics are in Prometheus at that time, so nothing is known about any job"
# What is fetched of a job's ranks, by what is wrong with it.
_FAMILIES = {
    "stopped": (*RANKS, *MEMBERS, *EVIDENCE), "slow": (*RANKS, *MEMBERS, *WIRES), "versions": (*RANKS, *MEMBERS),
    "setup": RANKS,
}  # fmt: skip


class Verdict(NamedTuple):
    time: float
    report: Report
    conditions: list[Condition]
    sidecars: int
    out_of_view: int
    names: dict[str, str]  # the verdict's id of a job, by each id that its sidecars give it
    scheduling: dict[str, Scheduling]  # by the verdict's id, for the jobs with an incident
    about_to_page: Sequence[Incident] = ()  # the hangs that lack only the rest of ``stall.critical_after``


class Fleet:
    def __init__(self, url: str, config: Config) -> None:
        self.server, self.config = Prometheus(url, config.fleet), config
        self._tables = Tables(config.parser_dirs)
        self._wiring = build_engine(config, self._tables).state.topology

    def judge(self, time: float | None = None, job_id: str | None = None) -> Verdict:
        """Returns the verdict at that time. Raises FabricwatchError unless every answer is whole."""
        server, config = self.server, self.config
        overview = read_overview(server, config, time := time or server.now())
        join_nameless(server, overview)
        if job_id is not None:
            overview.jobs = [view for view in overview.jobs if job_id == view.id or job_id in view.ids]
        for view in overview.jobs:
            if view.times("stall") and not view.end:
                self._recall(view, overview)
        overview.jobs = [
            view for view in overview.jobs if not ((end := view.end) and end[0] < time - AFTERMATH)
        ]
        fabric, views = ReportedFabric(overview, self._wiring), overview.jobs
        scrape = timing.scrape_interval(server, time) if views else 0
        slow = (
            timing.suspected(server, config, time, scrape)
            if any("timing" in v.signals for v in views)
            else set()
        )
        needs = [(view, need) for view in views if (need := self._need(view, slow, bool(fabric.reported)))]
        for need, families in _FAMILIES.items():
            self._fetch(families, [view for view, own in needs if own == need], time)
        fabric.add_wiring(server, self._hosts_with_link_faults(overview))
        storm = find_storm(fabric, time, config.pause)
        incidents: list[Incident] = []
        conditions: list[Condition] = []
        about_to_page: list[Incident] = []
        called_off: set[str] = set()
        for view, need in needs:
            case = FleetCase(view, overview, fabric, storm, self._tables.signature, config)
            if need == "stopped" and (view.is_serving or view.may_run_graphs) and case.ranks_differ:
                view.ranks_differ = True
                case = FleetCase(view, overview, fabric, storm, self._tables.signature, config)
            failed = self._failures(case) if need == "stopped" else []
            about_to_page += [main for main in failed[:1] if self._is_about_to_page(case, main)]
            case, slowed = self._slowdowns(case, scrape) if need == "slow" else (case, [])
            if failed and was_called_off(case.course, config.stall, failed[0].started_at or 0, time):
                called_off.add(view.id)
            conditions += stall_conditions(view.id, case.course, failed, view.limit(config.stall))
            incidents += _placed(job_incidents(case, failed, slowed, with_past=False), view)
        verdict = self._conclude(
            overview, with_storms(incidents, filter(None, [storm])), conditions, called_off
        )
        return verdict._replace(about_to_page=about_to_page)

    def _is_about_to_page(self, case: FleetCase, main: Incident) -> bool:
        """Says whether more silence is all that a hang needs. The rule then times it on fresher series."""
        limit = self.config.stall.critical_after
        if (
            main.severity == "critical"
            or case.course.ends
            or not limit - LEAD <= case.course.silent_for < limit
        ):
            return False
        return any(later.severity == "critical" for later in self._failures(case.after_silence(limit)))

    def _recall(self, view: JobView, overview: Overview) -> None:
        """Brings back the nodes whose share of a stalled job has ended. A stall outlasts their series."""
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
            for row in self.server.instant(query, min(time, (part.end or (0,))[0] + AFTERMATH / 2)):
                part.add_detail(row)

    def _need(self, view: JobView, slow: set[str], has_port_signs: bool) -> str | None:
        """Says what is wrong with a job at first sight, which decides what is fetched of it."""
        if own_verdicts.shows_a_failure(view):
            return "stopped"
        if end := view.end:
            has_stalled = end[1] != "completed" and (
                view.stalled_at(self.config.stall) or own_verdicts.has_any(view)
            )
            return "stopped" if end[1] == "failed" or has_stalled else None
        if view.stalled_at(self.config.stall) or (view.is_serving and view.times("stall")):
            return "stopped"
        baseline = view.most("job_step_baseline_seconds")
        has_slow_steps = baseline and view.most("job_step_seconds") > SLOW_STEP * baseline
        if (
            view.ids & slow
            or own_verdicts.slowdowns(view)
            or (has_slow_steps and has_port_signs and "timing" not in view.signals)
        ):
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
                    part.add_detail(row)

    def _hosts_with_link_faults(self, overview: Overview) -> set[str]:
        roles = ("link_down", "unreachable", "host_link_down")
        names = {row.name for row in self._tables.signatures.rows if row.role in roles}
        parts = (part for view in overview.jobs for part in view.parts.values())
        rows = [
            *overview.signs,
            *((p.sidecar, row) for p in parts for row in p.rows("fault_timestamp_seconds")),
        ]
        return {row.get("host") or sidecar.host for sidecar, row in rows if row.get("signature") in names}

    def _failures(self, case: FleetCase) -> list[Incident]:
        view = case.view
        found = failures(case, view.watched - min(PATIENCE, view.limit(self.config.stall)))
        main = next(iter(found), None)
        if not (main and main.culprit) and case.course.outcome != "cancelled":
            main = own_verdicts.better_than(main, view) or main
        if not main:
            return []
        if not main.culprit and not case.is_still:
            main.severity = "warning"  # the counts may yet name one, and that would page again
        if case.ranks_seen < view.most("job_world_size") or not case.roster.processes:
            self._spare_the_unseen(main, case)
        return [main, *found[1:]]

    def _spare_the_unseen(self, incident: Incident, case: FleetCase) -> None:
        """Takes the culprit out of an incident if it is out of view.

        A node whose sidecar is down looks just like one that has failed, so it is not accused.
        """
        view, time = case.view, case.course.now
        query = f"last_over_time(fabricwatch_job_world_size{{{any_of('job_id', [view.id])}}}[1h])"
        known = {row.get("instance") or "" for row in self.server.instant(query, time)}
        if view.is_nameless or not (lost := sorted(known - view.parts.keys())):
            return
        view.lost = hosts_of(self.server, lost[:MAX_NAMED], time) + lost[MAX_NAMED:]
        culprit = incident.culprit
        if set(culprit.ranks) - case.roster.by_rank.keys() or set(culprit.hosts) - case.roster.hosts:
            incident.summary = (
                f"the job has stopped ({incident.cause}), and the signs lead to a node out of view"
            )
            incident.next_step = (
                "Bring that node's sidecar back, or run fabricwatch diagnose on the job's logs."
            )
            incident.culprit, incident.confidence, incident.action = Suspects(), "unproven", "investigate"

    def _slowdowns(self, case: FleetCase, scrape: float) -> tuple[FleetCase, list[Incident]]:
        """Returns the case with its timings, and what slows the job now."""
        tracked, findings = slowdowns.Slowdowns(), Findings()
        moments = list(timing.Speeds(self.server, self.config, case, scrape).moments())
        for then in moments:
            findings = findings_of(then.timings, self.config.latency, findings)
            slowdowns.track(tracked, then, findings)
        seen = [in_view_of_the_fleet(own, case) for own in own_verdicts.slowdowns(case.view)]
        current = {own.cause: own for own in reversed(seen)}
        current |= {
            slow.incident.cause: slow.incident for slow in tracked.values() if slow.updated == case.course.now
        }
        return moments[-1], [
            found for cause, found in current.items() if not CAUSES[cause].outranked_by & current.keys()
        ]

    def _conclude(
        self, overview: Overview, incidents: list[Incident], conditions: list[Condition], called_off: set[str]
    ) -> Verdict:
        views = overview.jobs
        report = Report(incidents=incidents, jobs=[view.summary(self.config.stall) for view in views])
        report.blind_spots = [NO_SIDECARS] * (not overview.sidecars) + overview.blind_spots
        for view in views:
            prefix = f"job {view.id}: " if len(views) > 1 else ""
            report.blind_spots += [prefix + spot for spot in view.blind_spots()]
        report.events = {"sidecars": len(overview.sidecars)} if overview.sidecars else {}
        troubled = {incident.job_id for incident in incidents}
        scheduling = {view.id: view.scheduling for view in views if view.id in troubled}
        for incident in incidents:
            conditions += page_conditions(
                [incident], incident.job_id, scheduling.get(incident.job_id, UNKNOWN)
            )
        conditions = [each for each in conditions if each.labels.get("job_id") not in called_off]
        alerts = Alerts()
        alerts.update(conditions, overview.time)
        report.alerts = alerts.listed()
        names = {job_id: view.id for view in views for job_id in (view.id, *view.ids)}
        return Verdict(
            overview.time, report, conditions, len(overview.sidecars), overview.out_of_view, names, scheduling
        )


def _placed(incidents: list[Incident], view: JobView) -> Iterator[Incident]:
    """Adds the scheduler's name for the job to each summary, since a page has nothing else to go by."""
    for incident in incidents:
        if workloads := view.labelled("workload"):
            incident.summary += f" (in {listed(workloads, 1)})"
        yield incident
