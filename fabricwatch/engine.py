"""The one engine: batches of events and the time go in; alerts and the diagnosis come out.

It touches no file, socket or clock, so a replay gives the alerts that the live run gave. A tick costs only the
jobs that are still active. What it does for each of them is in ``watch``.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

from fabricwatch.alerting.links import Surroundings
from fabricwatch.alerting.pages import (
    AFTERMATH,
    RETENTION,
    SETTLE,
    page_conditions,
    under_open_pages,
)
from fabricwatch.alerting.ports import port_conditions
from fabricwatch.config import Config
from fabricwatch.diagnosis import coverage
from fabricwatch.diagnosis.evidence.errors import OWN_ROLES
from fabricwatch.diagnosis.evidence.ports import CountedFabric
from fabricwatch.diagnosis.evidence.stored import StoredCase
from fabricwatch.diagnosis.failure import PATIENCE
from fabricwatch.diagnosis.incidents import job_incidents, with_storms
from fabricwatch.diagnosis.laggards import laggards
from fabricwatch.diagnosis.last_arrivals import often_last
from fabricwatch.diagnosis.slow_steps import step_slowdowns
from fabricwatch.diagnosis.storms import track_storm
from fabricwatch.events import Event, Fault, Link, Neighbour
from fabricwatch.parsing.tables import Tables
from fabricwatch.sight import Sight
from fabricwatch.state.adoption import adopt
from fabricwatch.state.alerts import Condition
from fabricwatch.state.job import Job
from fabricwatch.state.recorder import Recorder
from fabricwatch.state.series import Lookup
from fabricwatch.state.silence import Silence
from fabricwatch.state.state import State
from fabricwatch.verdict import Incident, Report
from fabricwatch.watch import JobWatch

ABANDONED = 86400  # seconds after which a live view forgets a silent job that is not known to be alive
MAX_ENDED = 256  # jobs that a live view keeps after they ended without a failure, or that are history
KEPT_KERNEL_LINES = 2 * RETENTION  # seconds: longer than the failed job that one explains is kept
KEPT_CALLS = 16  # that all ranks have made
LAGGING = "one of its logs has lines that could not be read yet, so a stall would go unseen"


class Engine:
    def __init__(self, config: Config, tables: Tables, state: State | None = None) -> None:
        self.config, self.state, self.sight = config, state or State(), Sight()
        self._tables, self._signatures = tables, tables.signature
        self._wiring: Sequence[Link | Neighbour] = ()
        self._own_errors = {
            row.name for row in tables.signatures.rows if row.role in OWN_ROLES and not row.exit_status
        }
        self._recorder = Recorder(self.state, config, tables)
        self._watch = JobWatch(config, self.state, self.sight, tables.signature)

    # ---- For drivers

    def expect(self, lookup: Lookup) -> None:
        """Takes baselines from an archive, where it has them, in place of learning them from the job."""
        self._recorder.timings.lookup = lookup
        for job in self.state.jobs.values():
            for series in job.latency.series.values():
                series.refer_to(lookup)

    def fresh(self) -> "Engine":
        """Returns an engine that knows the same wiring and baselines, and has seen nothing."""
        engine = Engine(self.config, self._tables)
        engine.wire(self._wiring)
        engine._recorder.timings.lookup = self._recorder.timings.lookup
        engine._recorder.calls.completes = self._recorder.calls.completes
        return engine

    def leave_events_alone(self) -> None:
        """Says that nobody reads the events after they were fed, so that COLL records need not be completed."""
        self._recorder.calls.completes = False

    @property
    def has_readers(self) -> bool:
        """Whether anything reads the events after they were fed."""
        return self._recorder.calls.completes

    def keep_apart(self, families: dict[str, int]) -> None:
        """Takes in which sources are known to be of different jobs' output: those of different families."""
        self._recorder.jobs.families = families

    def wire(self, wiring: Sequence[Link | Neighbour]) -> None:
        """Takes in which NIC is plugged into which switch port."""
        self._wiring = wiring
        for fact in wiring:
            self.state.topology.add(fact)

    def feed(self, events: Iterable[Event]) -> None:
        """Records a batch of events, and adds the global rank to those that lack it."""
        self._recorder.record(events)

    def tick(self, now: float) -> list[Event]:
        """Runs the rules. Returns flagged collectives, and alerts that changed."""
        state, jobs = self.state, self._recorder.jobs
        now = state.now = max(state.now, now)
        # A replay ticks twice for each step of a job, so whatever has nothing to do is not even called.
        if jobs.unadopted:
            adopt(jobs, math.inf if self._watch.finished else now, self._own_errors)
        conditions = list(self._port_conditions()) if state.ports.troubled else []
        if state.ports.ports or state.storm:
            track_storm(state, CountedFabric(state.ports, state.topology), self.config.pause)
        for job in list(jobs.active.values()):
            if job.is_at_rest and not self._watch.finished:
                continue
            conditions += self._watch.conditions(job)
            if (job.end or self.sight.horizon) and self._watch.is_over(job):
                del jobs.active[job.key]
        if state.storm:
            conditions += page_conditions([state.storm], "")
        news, self._recorder.timings.flagged = self._recorder.timings.flagged, []
        if conditions or state.alerts.firing:
            news += state.alerts.update(under_open_pages(conditions, state.alerts), now)
        return news

    def finish(self, now: float) -> list[Event]:
        """Runs the rules for the last time: no error will be outlived now, and no more evidence will come."""
        jobs = self._recorder.jobs
        self._watch.finished = jobs.unadopted = True
        # A kernel's log by itself is about whatever ran on that host.
        for line in () if jobs.all else self.state.host_faults.values():
            if isinstance(fault := line.event, Fault) and self._signatures[fault.name].fatal:
                jobs.of_source(fault.source).revision += 1
        jobs.active = dict(jobs.all)
        return self.tick(now)

    def timers(self) -> list[float]:
        """Returns the lengths of silence just after which an alert can change, for a replay to stop at."""
        stall = self.config.stall
        limits = (
            stall.floor,
            stall.floor + SETTLE,
            PATIENCE + SETTLE,
            2 * PATIENCE,
            stall.critical_after + SETTLE,
        )
        return sorted({math.ceil(limit) + 1 for limit in (*limits, stall.critical_after + PATIENCE)})

    def job_of(self, source: str) -> Job | None:
        return self._recorder.jobs.find(source)

    def close(self, source: str, lines: int) -> None:
        """Notes that a source has been read to its end, so that its last lines are its last words."""
        if job := self.job_of(source):
            job.sources[source].lines = lines
            job.revision += 1

    def lose_sight(self) -> None:
        """Notes that time is about to pass that says nothing about the jobs seen so far."""
        for job in self._recorder.jobs.active.values():
            job.out_of_sight = not job.stalled_at

    def date(self, source: str, time: float) -> None:
        """Notes that what was read from this source without a time happened no later than this."""
        if not (job := self.job_of(source)):
            return
        if job.progress.undated:
            job.progress.beat("step" if job.progress.last_step else "collective", time)
        job.progress.activity.moved_at = min(job.progress.activity.moved_at, time)
        if not job.last_active:
            job.first_seen = job.last_seen = time
        if job.end and not job.end.time:
            job.end.time = job.last_active

    def shift(self, delta: float) -> None:
        """Follows a jump of the clock, so that timers carry on as if it had not happened."""
        self.state.shift(delta)
        self.sight.shift(delta)

    def tidy(self) -> None:
        """Forgets what is long over. It is for live use, since a postmortem wants all of it."""
        state, now, jobs = self.state, self.state.now, self._recorder.jobs
        for job in list(state.jobs.values()):
            idle = now - max(job.last_active, job.discovered)
            if (job.end and idle > (RETENTION if job.failure else AFTERMATH)) or (
                idle > ABANDONED and not job.is_alive
            ):
                jobs.remove(job)
            elif not job.is_at_rest:
                self._trim(job)
        over = [job for job in state.jobs.values() if (job.end and not job.failure) or self.is_history(job)]
        over = [job for job in over if not self.sight.lags(job)]
        for job in sorted(over, key=lambda job: job.last_active)[:-MAX_ENDED]:
            jobs.remove(job)
        self._watch.forget_removed_jobs()
        state.alerts.resolved = [a for a in state.alerts.resolved if (a.resolved_at or 0) > now - RETENTION]
        state.ports.expire(now)
        state.host_faults = {
            key: line
            for key, line in state.host_faults.items()
            if not 0 < line.time < now - KEPT_KERNEL_LINES
        }

    def _trim(self, job: Job) -> None:
        for group in job.groups.values():
            group.forget_before(min((m.calls for m in group.members.values()), default=0) - KEPT_CALLS)
        if not (job.end or job.stalled_at or job.failure or self.sight.lags(job)):
            self._recorder.jobs.forget_closed(job, is_all_read=True)
        job.forget_old_polls()

    def watched_jobs(self) -> list[Job]:
        """Returns the jobs that may still stall or fail, or whose failure is fresh."""
        return [job for job in self._recorder.jobs.active.values() if not job.is_at_rest]

    # ---- For sinks

    def silence(self, job: Job) -> Silence | None:
        return self._watch.silence(job)

    def case(self, job: Job) -> StoredCase:
        return self._watch.case(job)

    def is_history(self, job: Job) -> bool:
        return self._watch.is_history(job)

    def open_incidents(self, job: Job) -> list[Incident]:
        return self._watch.open_incidents(job)

    def incidents(self, case: StoredCase) -> list[Incident]:
        """Returns one job's part of the diagnosis, with what stopped it first."""
        slow = [slowdown.incident for slowdown in case.job.slowdowns.values()]
        slow += step_slowdowns(case.job.step_times, case, slow, with_past=self._watch.finished)
        return job_incidents(case, case.job.failures, slow, with_past=self._watch.finished)

    def report(self, blind_spots: Iterable[str] = (), among_others: bool = False) -> Report:
        """Returns the diagnosis. ``among_others`` says that it will be joined with other jobs'."""
        state, finished = self.state, self._watch.finished
        report = Report(alerts=state.alerts.listed(), blind_spots=list(blind_spots))
        report.events = dict(sorted(state.seen.items()))
        for job in sorted(
            state.jobs.values(), key=lambda job: (job.first_seen, min(job.sources, default=""))
        ):
            case, findings = self._watch.latest(job)
            summary = coverage.summary(case)
            summary.laggards = laggards(case, findings.late) or often_last(job)
            report.jobs.append(summary)
            report.incidents += self.incidents(case)
            if finished or not job.end or job.failure:
                prefix = f"job {summary.name}: " if among_others or len(state.jobs) > 1 else ""
                spots = [*[LAGGING] * self.sight.lags(job), *coverage.job_blind_spots(case, finished)]
                report.blind_spots += [prefix + spot for spot in spots]
        storms = [*filter(None, [state.storm]), *(state.past_storms if finished else [])]
        report.incidents = with_storms(report.incidents, storms)
        report.blind_spots += coverage.fabric_blind_spots(state, live=bool(self.sight.watching_since))
        return report

    def _port_conditions(self) -> Iterator[Condition]:
        ports, now = self.state.ports, self.state.now
        around = Surroundings(ports, self._recorder.jobs.active.values())
        for key in sorted(ports.troubled):
            conditions = port_conditions(ports.ports[key], around, now, self.config)
            ports.reported(key, now, bool(conditions), any(c.name == "TransmitWaitHigh" for c in conditions))
            yield from conditions
