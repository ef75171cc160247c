"""Judges one bundle of files, and keeps of each job only what the review needs."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from msgspec import Struct

from fabricwatch.causes import Action, Owner
from fabricwatch.config import Config
from fabricwatch.diagnosis import coverage
from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.harm import harm_of_stop, slowed_seconds
from fabricwatch.drivers.assembly import build_engine
from fabricwatch.drivers.replay import Replay
from fabricwatch.engine import Engine
from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.parsing.lines.stamps import Calendar, Stamps
from fabricwatch.parsing.parser import Tally
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.logs.files import HEAD
from fabricwatch.sources.logs.unpack import Input
from fabricwatch.state.job import Job
from fabricwatch.text import decode
from fabricwatch.verdict import Evidence, Harm, Incident

LONGEST_JOB = 120 * 86400
# A log's first stamp is of something else if it is further than this from its first dated step, or from its end.
LONGEST_START, LONGEST_UNDATED = 6 * 3600, 14 * 86400
SAMPLED_FILES = 4  # of a job, in which its first stamp is looked for

# Whether something counts against hosts: against those that it names, by the statistic, or not at all.
Blame = Literal["proved", "unexplained", "none"]

# These name the place where a queue filled, which is not at fault.
_OF_THE_FABRIC = frozenset({"network_congestion", "checkpoint_contention"})
_OF_NO_KNOWN_ORIGIN = frozenset({"unknown", "rank_missing", "transport_error"})


class Finding(Struct):
    """An incident, or an ending that cost work."""

    cause: str
    reason: str
    owner: Owner
    action: Action
    summary: str
    next_step: str
    blame: Blame = "none"
    hosts: list[str] = []  # those that the evidence names
    message: str | None = None  # the job's own words, after the exception's type
    is_generic: bool = False  # its reason covers errors that have nothing else in common
    evidence: Evidence | None = None
    seconds: float = 0.0


class Attempt(Struct):
    """One run of a job, from its logs, the scheduler's record or both."""

    job_id: str
    workload: str | None
    state: str
    end_reason: str | None
    hosts: list[str]
    gpus: int | None
    started_at: float | None
    ended_at: float | None  # or when it was last heard of
    sources: list[str] = []
    lists_hosts: bool = True  # they would be known whichever way it had ended
    hit_time_limit: bool = False
    failure: Finding | None = None
    others: list[Finding] = []  # slowdowns, set-up faults, and further failures

    # ---- Its time, in seconds
    span: float = 0.0
    is_timed: bool = False  # the span is the scheduler's, and so all that it had
    startup: float | None = None  # None if no step has a time
    worked: float = 0.0
    outliers: float = 0.0  # what single steps took far beyond the usual, which is not in ``worked``
    saves: float = 0.0
    evaluation: float = 0.0
    hang: float = 0.0
    unsaved: float = 0.0  # the work that is lost if it was cut short
    is_finished: bool = False  # its training reached its end, so nothing is to be redone
    mentions_saves: bool = False
    has_saved: bool = False
    first_step: int | None = None
    moved_at: float | None = None  # its last progress
    patience: float = 0.0  # the longest silence that is normal for it

    # ---- From the scheduler
    user: str | None = None
    job_name: str | None = None
    partition: str | None = None
    queued: float | None = None

    loop: int | None = None  # the same for attempts that failed in the same way, one after the other


class Judged(NamedTuple):
    attempts: list[Attempt]
    skipped: list[str]


def unread(names: Sequence[str], why: str) -> Judged:
    more = f" and {len(names) - 1:,} more of its job's files" if names[1:] else ""
    return Judged([], [f"{names[0]}{more}: {why}"])


def _without_times(attempt: Attempt) -> Attempt:
    """Keeps only what happened. One wrong date would otherwise outweigh the whole cluster."""
    return Attempt(
        attempt.job_id, attempt.workload, attempt.state, attempt.end_reason, attempt.hosts, attempt.gpus, None, None,
        attempt.sources, attempt.lists_hosts, attempt.hit_time_limit, attempt.failure,
    )  # fmt: skip


class Judge:
    def __init__(self, config: Config) -> None:
        self.config, self.tables = config, Tables(config.parser_dirs)
        self._engine = build_engine(config, self.tables)
        self._engine.leave_events_alone()
        rows = self.tables.signatures.rows
        self._maybe_hardware = {row.reason or row.name for row in rows if row.maybe_hardware}
        self._generic = {row.reason or row.name for row in rows if row.generic}

    def judge(self, bundle: list[Input]) -> Judged:
        """Never raises for what the files hold, so that a bad one costs only its own job."""
        try:
            engine = self._engine.fresh()
            Replay(self.config, self.tables, engine, Tally(), bundle).run(lambda _: None, lambda: None)
            jobs = sorted(engine.state.jobs.values(), key=lambda job: job.key)
            attempts = [self._attempt(engine, job) for job in jobs]
            self._extend_to_first_stamps(attempts, bundle)
        except Exception as error:
            return unread([file.name for file in bundle], f"{type(error).__name__}: {reason(error)}")
        skipped = [f"{loss.source}: {loss.text}" for loss in engine.state.unusable]
        for at, attempt in enumerate(attempts):
            if max(attempt.span, attempt.worked, attempt.hang) > LONGEST_JOB:
                attempts[at] = _without_times(attempt)
                skipped.append(
                    f"the times of {attempt.sources[0]}: they span over {LONGEST_JOB // 86400} days"
                )
        return Judged(attempts, skipped)

    def _attempt(self, engine: Engine, job: Job) -> Attempt:
        case = engine.case(job)
        course, summary, sheet, tally = case.course, coverage.summary(case), job.timesheet, job.timesheet.main
        incidents = engine.incidents(case)
        findings = [self._finding(incident, case, incident is job.failure) for incident in incidents]
        stop = harm_of_stop(case) or Harm(0, 0, 0)
        has_failed = job.failure and (job.failure.severity == "critical" or summary.state != "stalled")
        started = summary.started_at or 0.0
        # A script's "completed" can come before its failure, and a hang can outlast the job's own lines.
        ended = max(summary.ended_at or 0, job.last_active, course.moved and course.moved + stop.hang_seconds)
        return Attempt(
            summary.job_id, summary.workload, "failed" if has_failed else summary.state,
            summary.end_reason, summary.hosts, summary.ranks_expected or summary.ranks_seen or None,
            summary.started_at, ended or None, summary.sources,
            lists_hosts=bool(job.groups or summary.versions or summary.networks),
            hit_time_limit=course.hit_time_limit,
            failure=findings.pop(0) if job.failure else None, others=findings,
            span=ended - started if started else 0.0,
            startup=tally.first_at - tally.opening - started if tally.first_at else None,
            worked=tally.total, outliers=tally.outliers,
            saves=sheet.seconds_in("save"), evaluation=sheet.seconds_in("evaluation"),
            hang=stop.hang_seconds if job.failure else 0.0, unsaved=stop.redone_seconds,
            is_finished=bool(course.completion and not stop.redone_seconds), mentions_saves=sheet.mentions_saves,
            has_saved=sheet.has_ended_a_save or bool(tally.saved), first_step=tally.first_step,
            moved_at=max(course.moved, course.paused_at) if course.moved else None,
            patience=max(self.config.stall.allowance, self.config.stall.gap_multiple * course.gap),
        )  # fmt: skip

    def _finding(self, incident: Incident, case: Case, is_failure: bool) -> Finding:
        blame = self._blame(incident, len(case.roster.hosts), is_failure)
        quoted = {(evidence.source, evidence.line) for evidence in incident.evidence[:1]}
        kinds = [
            error.detail("type") for error in case.errors if (error.event.source, error.event.line) in quoted
        ]
        message = ": ".join(filter(None, (*kinds[:1], incident.message))) or None
        return Finding(
            incident.cause, incident.reason, incident.owner, incident.action or "investigate", incident.summary,
            incident.next_step, blame, incident.culprit.hosts, message,
            incident.reason in self._generic, next(iter(incident.evidence), None),
            slowed_seconds(incident.harm),
        )  # fmt: skip

    def _blame(self, incident: Incident, hosts: int, is_failure: bool) -> Blame:
        named = incident.culprit.hosts
        # A setting that all of a job's hosts share is the cluster's, and an error that may pass proves no fault.
        stands_out = incident.action != "requeue" and 0 < len(named) < hosts
        is_of_host = incident.owner == "operator" and incident.cause not in _OF_THE_FABRIC
        if incident.action == "drain" or (is_of_host and stands_out and incident.confidence == "proved"):
            return "proved"
        may_be_host = incident.cause in _OF_NO_KNOWN_ORIGIN or incident.reason in self._maybe_hardware
        is_open = incident.owner == "operator" or (may_be_host and incident.action != "fix")
        return "unexplained" if is_failure and is_open else "none"

    def _extend_to_first_stamps(self, attempts: list[Attempt], bundle: list[Input]) -> None:
        """Starts a job at its log's first stamp, which is mostly on a line that means nothing else."""
        unclaimed = {file.name: file for file in bundle}
        for attempt in attempts:
            files = [unclaimed.pop(name) for name in attempt.sources if name in unclaimed]
            if not (started := attempt.started_at):
                continue
            limit = LONGEST_UNDATED if attempt.startup is None else LONGEST_START
            leads = (started - self._first_stamp(file, started) for file in files[:SAMPLED_FILES])
            lead = max([0.0, *(lead for lead in leads if lead < limit)])
            if attempt.startup is not None:
                # Its first steps were made before their line, which may have the first stamp of all.
                lead = max(lead, -attempt.startup)
                attempt.startup += lead
            attempt.started_at, attempt.span = started - lead, attempt.span + lead

    def _first_stamp(self, file: Input, near: float) -> float:
        stamps = Stamps(Calendar(self.config.zone, near))
        with suppress(FabricwatchError):
            head = reader.peek(2 * HEAD) if (reader := file.reader.reopen()) else b""
            return next(
                (stamp.time for line in decode(head).split("\n") if (stamp := stamps.find(line))), 0.0
            )
        return 0.0
