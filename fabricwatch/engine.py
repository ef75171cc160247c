"""The one engine: batches of events and the time go in; alerts and the diagnosis come out.

It touches no file, socket or clock, so a replay gives the alerts that the live run gave.
"""

import math
from collections.abc import Iterable, Iterator

from fabricwatch.alerting.latency import Findings, findings_of, latency_conditions
from fabricwatch.alerting.ports import fabric_conditions
from fabricwatch.config import Config
from fabricwatch.diagnosis import coverage, slowdown
from fabricwatch.diagnosis.case import Case
from fabricwatch.diagnosis.fabric import clean_bill, track_storm
from fabricwatch.diagnosis.failure import failure, timed_out
from fabricwatch.diagnosis.laggards import laggards
from fabricwatch.diagnosis.setup import quiet_faults
from fabricwatch.events import Event
from fabricwatch.parsing.tables import Tables
from fabricwatch.state.adoption import adopt
from fabricwatch.state.alerts import Condition
from fabricwatch.state.job import Job
from fabricwatch.state.latency import Lookup
from fabricwatch.state.progress import Silence
from fabricwatch.state.recorder import Recorder, State
from fabricwatch.verdict import SEVERITIES, Incident, Report

SETTLE = 3  # seconds that a verdict must stand before it pages, since ranks report one by one
AFTERMATH = 300  # for which an ended job's alerts go on, and beyond which an old log is history
RETENTION = 3600  # for which a live view keeps ended jobs and resolved alerts
ABANDONED = 86400
MAX_ENDED = 256  # jobs that a live view keeps after they ended without a failure


class Engine:
    def __init__(self, config: Config, tables: Tables, state: State | None = None) -> None:
        self.config, self.state = config, state or State()
        # A live driver sets these. Silence proves nothing before the watch, or while lines lie unread.
        self.watching_since = self.blind_until = 0.0
        self.read_until: dict[int, float] = {}  # by job: how far its own sources have been read
        self._signatures = tables.signature
        self._recorder = Recorder(self.state, config, tables)
        self._finished = False
        self._judged: dict[int, tuple[object, bool]] = {}
        self._findings: dict[int, tuple[int, Findings]] = {}

    def expect(self, lookup: Lookup) -> None:
        """Takes baselines from an archive, where it has them, in place of learning them from the job."""
        self._recorder.lookup = lookup
        for job in self.state.jobs.values():
            for series in job.latency.series.values():
                series.refer_to(lookup)

    def feed(self, events: Iterable[Event]) -> None:
        """Also fills in what the events could not know by themselves, such as a global rank."""
        self._recorder.record(events)

    def tick(self, now: float) -> list[Event]:
        """Runs the rules. Returns flagged collectives, and alerts that changed."""
        state = self.state
        now = state.now = max(state.now, now)
        adopt(self._recorder.jobs, math.inf if self._finished else now)
        conditions = list(fabric_conditions(state.ports, state.jobs.values(), now, self.config))
        track_storm(state, self.config)
        for job in state.jobs.values():
            conditions += self._judge(job, now)
        if state.storm and state.storm.severity == "critical":
            conditions.append(_page(state.storm, ""))
        flagged, self._recorder.flagged = self._recorder.flagged, []
        return [*flagged, *state.alerts.update(conditions, now)]

    def finish(self, now: float) -> list[Event]:
        """The input is over, so no error will be outlived and no more evidence will come."""
        self._finished = self._recorder.jobs.unadopted = True
        return self.tick(now)

    def lose_sight(self) -> None:
        """Time is about to pass that says nothing about the jobs seen so far."""
        for job in self.state.jobs.values():
            job.out_of_sight = not job.stalled_at

    def shift(self, delta: float) -> None:
        """The clock has jumped. Timers carry on as if it had not."""
        self.state.now += delta
        self.watching_since += delta
        self.blind_until += delta
        for firing in self.state.alerts.firing.values():
            firing.true_at += delta
        for port in self.state.ports.ports.values():
            port.seen, port.full_since, port.drops = port.seen + delta, None, [t + delta for t in port.drops]
        self.state.storm_seen += delta
        for job in self.state.jobs.values():
            job.progress.shift(delta)
            job.last_seen += delta
            job.discovered += delta
            job.failure_since += delta
            for noted in (*job.faults.values(), *job.timeouts.values(), *filter(None, [job.end])):
                noted.time += delta
            for noted in job.statuses.values():
                noted.time += delta * bool(noted.time)

    def tidy(self) -> None:
        """Forgets what is long over. For live use: a postmortem wants all of it."""
        state, now = self.state, self.state.now
        for job in list(state.jobs.values()):
            idle = now - max(job.last_active, job.discovered)
            if (idle > (RETENTION if job.failure else AFTERMATH) and job.end) or (
                idle > ABANDONED and not job.is_alive
            ):
                self._recorder.jobs.remove(job)
            for group in job.groups.values():
                group.forget_before(min((m.calls for m in group.members.values()), default=0) - 16)
        for job in [job for job in state.jobs.values() if job.end and not job.failure][:-MAX_ENDED]:
            self._recorder.jobs.remove(job)
        self._judged = {key: value for key, value in self._judged.items() if key in state.jobs}
        self._findings = {key: value for key, value in self._findings.items() if key in state.jobs}
        state.alerts.resolved = [a for a in state.alerts.resolved if (a.resolved_at or 0) > now - RETENTION]
        state.ports.expire(now)

    def silence(self, job: Job) -> Silence | None:
        blind_until = 0 if job.stalled_at else self.blind_until
        return (
            None if job.end else job.progress.silence(self._seen_until(job), self.config.stall, blind_until)
        )

    def _seen_until(self, job: Job) -> float:
        now = self.state.now
        return now if job.stalled_at else min(now, max(0.0, self.read_until.get(job.key, now)))

    def watched_until(self, job: Job) -> float:
        """Any progress before this time has been seen."""
        in_backlog = self.blind_until >= self.state.now and not job.stalled_at
        return job.last_active if in_backlog else self._seen_until(job)

    def case(self, job: Job) -> Case:
        return Case(job, self.state, self._signatures)

    def date(self, source: str, time: float) -> None:
        """What was read from this source without a time happened no later than this."""
        job = self._recorder.jobs.find(source)
        if job and job.progress.undated:
            job.progress.beat("step" if job.progress.last_step else "collective", time)
        if job and not job.last_active:
            job.first_seen = job.last_seen = time
        if job and job.end and not job.end.time:
            job.end.time = job.last_active

    def is_history(self, job: Job) -> bool:
        """Over long before the watch began: it is shown, and pages nobody."""
        return (
            job.last_active < max(self.watching_since, job.discovered) - AFTERMATH
            and not job.is_alive
            and not job.stalled_at
        )

    def _judge(self, job: Job, now: float) -> Iterator[Condition]:
        job.discovered = job.discovered or (now if self.watching_since else 0.0)
        if self.blind_until >= now and now - job.failure_since < SETTLE + 1:
            job.failure_since = now
        silence, history = self.silence(job), self.is_history(job)
        if not job.end:
            job.stalled_at = None if history or job.out_of_sight else self._overdue(job, silence, now)
        since = silence.since if silence else job.progress.last or job.last_seen
        silent_for = (job.end.time if job.end and job.end.time else now) - since if since else 0.0
        hung = self._diagnose(job, now, silence, silent_for, history)
        if history or (job.end and 0 < job.end.time < now - AFTERMATH):
            return
        labels = {"job_id": job.id}
        if hung or (job.stalled_at and not job.end):
            summary = (
                f"no progress for {silent_for:,.0f} s"
                if job.stalled_at
                else "ranks timed out in a collective"
            )
            summary += f" (limit {silence.limit:.3g} s)" if silence and job.stalled_at else ""
            severity = job.failure.severity if job.failure else "warning"
            yield Condition("SilentStall", labels, summary, max(silent_for, 0), severity, job.stalled_at)
        if not job.end and not job.stalled_at:
            yield from self._judge_speed(job)
        for incident in self.open_incidents(job):
            if incident.severity == "critical":
                yield _page(incident, job.id)

    def open_incidents(self, job: Job) -> list[Incident]:
        """Those that alert now."""
        now = self.state.now
        if job.end and 0 < job.end.time < now - AFTERMATH:
            return []
        if job.failure and (self._finished or now - job.failure_since >= SETTLE):
            return [job.failure]
        return [s.incident for s in job.slowdowns.values() if s.incident.resolved_at is None and not job.end]

    def _overdue(self, job: Job, silence: Silence | None, now: float) -> float | None:
        if silence:
            return None if job.progress.finishing and not job.is_alive else silence.overdue_at
        # With no progress signal, only a communicator that never forms shows a hang.
        world = job.groups[job.world].members.values() if job.world else ()
        deadline = max(job.last_seen, self.blind_until) + self.config.stall.allowance
        if (
            job.last_seen
            and self._seen_until(job) >= deadline
            and world
            and all(m.state == "starting" for m in world)
        ):
            return deadline
        return None

    def _diagnose(
        self, job: Job, now: float, silence: Silence | None, silent_for: float, history: bool
    ) -> bool:
        """Updates the job's failure. Returns whether the job itself said that it hung."""
        evidence = job.faults or job.timeouts or job.statuses or self.state.host_faults
        if not (evidence or job.stalled_at or job.end):
            job.failure = None
            return False
        patience = silence.limit if silence and silence.limit < self.config.stall.allowance else 10
        settled = self._finished or history
        long = job.progress.is_long(silent_for, self.config.stall)
        moving = job.progress.last // 5 if not job.stalled_at else 0
        waiting = now // 1 if now - job.last_seen <= patience + 2 or not job.last_seen else 0
        inputs = (
            job.revision,
            bool(job.stalled_at),
            long,
            settled,
            moving,
            waiting,
            self.state.ports.changes,
        )
        if job.key in self._judged and self._judged[job.key][0] == inputs:
            return self._judged[job.key][1]
        case = Case(job, self.state, self._signatures)
        before = job.failure
        found = failure(case, self.config.stall, silent_for, math.inf if settled else now - patience)
        if found and before and before.severity == "critical":
            found.severity = "critical"
        if found and not (before and (before.cause, before.culprit) == (found.cause, found.culprit)):
            job.failure_since = now
        job.failure = found
        self._judged[job.key] = inputs, timed_out(case)
        return self._judged[job.key][1]

    def _judge_speed(self, job: Job) -> Iterator[Condition]:
        config = self.config.latency
        rounds, findings = self._findings.get(job.key, (0, Findings([], [], [])))
        if (latest := job.latency.rounds or job.progress.history.count) != rounds:
            findings = findings_of(job.latency, config, findings)
            self._findings[job.key] = latest, findings
            slowdown.track(job, self.state, findings, config)
        yield from latency_conditions(job, findings)
        if (score := job.drift.score) > 1:
            yield Condition("DeviationRising", {"job_id": job.id}, job.drift.reason(), score, "info")

    def report(self, blind_spots: Iterable[str] = ()) -> Report:
        report = Report(alerts=self.state.alerts.listed(), events=dict(sorted(self.state.seen.items())))
        jobs = sorted(
            self.state.jobs.values(), key=lambda job: (job.first_seen, min(job.sources, default=""))
        )
        for job in jobs:
            case = Case(job, self.state, self._signatures)
            summary = coverage.summary(case)
            found = self._findings.get(job.key)
            summary.laggards = laggards(case, found[1].late if found else [])
            report.jobs.append(summary)
            for incident in self._incidents(job, case):
                incident.job_id = job.id
                incident.ranks_seen, incident.ranks_expected = summary.ranks_seen, summary.ranks_expected
                if incident.cause in _NOT_OF_THE_NETWORK and incident.resolved_at is None:
                    incident.network = clean_bill(job, self.state, incident.started_at)
                report.incidents.append(incident)
            if self._finished or not job.end or job.failure:
                prefix = f"job {job.id}: " if len(jobs) > 1 else ""
                report.blind_spots += [
                    prefix + spot for spot in coverage.job_blind_spots(case, self._finished)
                ]
        storms = [*filter(None, [self.state.storm]), *(self.state.past_storms if self._finished else [])]
        told = [incident for incident in report.incidents if incident.cause == "pfc_storm"]
        report.incidents += [
            s for s in storms if not any(s.culprit == t.culprit or not s.culprit for t in told)
        ]
        of_fabric = coverage.fabric_blind_spots(self.state, live=bool(self.watching_since))
        report.blind_spots = [*blind_spots, *report.blind_spots, *of_fabric]
        report.incidents.sort(
            key=lambda i: (
                -SEVERITIES.index(i.severity),
                i.resolved_at is not None,
                _BACKGROUND.get(i.cause, 0),
            )
        )
        return report

    def _incidents(self, job: Job, case: Case) -> Iterator[Incident]:
        if job.failure:
            yield job.failure
        for incident in (slow.incident for slow in job.slowdowns.values()):
            if job.failure and job.failure.cause == incident.cause == "pfc_storm":
                job.failure.harm = incident.harm
                continue
            if self._finished or (incident.resolved_at is None and not job.end):
                yield incident
        if self._finished or not job.end:
            yield from (q for q in quiet_faults(case) if not job.failure or q.summary != job.failure.summary)


_BACKGROUND = {"misconfiguration": 1, "workload_imbalance": 2}
_NOT_OF_THE_NETWORK = (
    "rank_missing", "rank_crashed", "collective_mismatch", "checkpoint", "unknown", "compute_straggler",
    "workload_imbalance",
)  # fmt: skip


def page_labels(incident: Incident, job_id: str) -> dict[str, str]:
    """A storm is one page, however many jobs it hurts."""
    job_id = "" if incident.cause == "pfc_storm" else job_id
    labels = {
        "job_id": job_id,
        "cause": incident.cause,
        "culprit": str(incident.culprit),
        "owner": incident.owner,
    }
    return {name: value for name, value in labels.items() if value}


def _page(incident: Incident, job_id: str) -> Condition:
    summary = f"{incident.summary}. {incident.next_step}"
    return Condition("TrainingIncident", page_labels(incident, job_id), summary, 1, "critical")
