"""Follows each job from tick to tick: whether it is stalled, what stopped or slows it, and what should alert.

Nearly always a job is moving with nothing against it, and then costs almost nothing. Any other is judged again
only when something that could change its verdict has.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fabricwatch.alerting.latency import latency_conditions
from fabricwatch.alerting.pages import (
    AFTERMATH,
    has_settled,
    page_conditions,
    stall_conditions,
    was_called_off,
)
from fabricwatch.config import Config
from fabricwatch.diagnosis import quiet, slowdowns
from fabricwatch.diagnosis.evidence.findings import Findings, findings_of
from fabricwatch.diagnosis.evidence.moments import CLOCK_SKEW
from fabricwatch.diagnosis.evidence.stored import StoredCase, course_of
from fabricwatch.diagnosis.failure import PATIENCE, failures
from fabricwatch.diagnosis.incidents import name_processes
from fabricwatch.diagnosis.slow_steps import step_slowdowns
from fabricwatch.parsing.tables import Signature
from fabricwatch.sight import Sight
from fabricwatch.state.alerts import Condition
from fabricwatch.state.job import Job
from fabricwatch.state.scheduling import scheduling_of
from fabricwatch.state.silence import Silence
from fabricwatch.state.state import State
from fabricwatch.verdict import Incident

FOUND_WITHIN = 15  # seconds in which the processes of an old job are found, if they live
CALM_ROUNDS = 3  # between looks at timings that showed nothing; a finding takes about ten
REVIEW_EVERY = 5  # seconds of progress after which a running job's errors are weighed again


class _Grounds(NamedTuple):
    """All that a job's verdict depends on. While this stays the same, the verdict stands."""

    revision: int
    is_stalled: bool
    is_silent_for_long: bool
    excuse: str | None
    is_settled: bool
    progress: float  # which can outlive an error
    second: float  # only while an error may yet be outlived
    fabric_changes: int


_Mark = tuple[int, float, int]


def _mark(job: Job) -> _Mark:
    """Returns a value that changes whenever anything is heard of the job."""
    return job.revision, job.last_active, job.progress.undated


@dataclass
class _Memo:
    """What is kept about a job between ticks, and not stored."""

    grounds: _Grounds | None = None
    timed_out: bool = False
    clear_at: int = -1  # the revision at which it had outlived all its errors
    last_case: StoredCase | None = None  # of the final tick, for the report
    ranks: tuple[_Mark, quiet.Ranks] | None = None
    rounds: int = 0
    step_blocks: int = 0
    findings: Findings = Findings()  # noqa: RUF009 (immutable)


class JobWatch:
    def __init__(self, config: Config, state: State, sight: Sight, signatures: dict[str, Signature]) -> None:
        self.config, self.state, self.sight, self._signatures = config, state, sight, signatures
        self.finished = False  # no more evidence will come
        self._memos: dict[int, _Memo] = {}

    def conditions(self, job: Job) -> Iterable[Condition]:
        """Brings the job's stall, failures and slowdowns up to date, and returns the alerts that hold for it."""
        now, memo = self.state.now, self._memos.get(job.key) or self._memos.setdefault(job.key, _Memo())
        if self.sight.watching_since and not job.discovered:
            job.discovered = now
        if not self._is_calm(job, memo):
            return self._judged_conditions(job, memo)
        job.excuse, conditions = None, self._speed_conditions(job, memo, None)
        return [*conditions, *self._pages(job)] if job.slowdowns or job.step_times.incidents else conditions

    def latest(self, job: Job) -> tuple[StoredCase, Findings]:
        """Returns the job's case, and what its timings showed when they were last looked at."""
        memo = self._memos.get(job.key) or _Memo()
        return memo.last_case or self.case(job), memo.findings

    def forget_removed_jobs(self) -> None:
        self._memos = {key: memo for key, memo in self._memos.items() if key in self.state.jobs}

    def silence(self, job: Job) -> Silence | None:
        return None if job.end else self._silence(job)

    def case(self, job: Job) -> StoredCase:
        return self._case(job, self.silence(job))

    def is_history(self, job: Job) -> bool:
        """Says whether the job was over long before the watch began. It is then shown, and pages nobody."""
        is_old = job.last_active < max(self.sight.watching_since, job.discovered) - AFTERMATH
        return is_old and not job.is_alive and not job.stalled_at

    def open_incidents(self, job: Job) -> list[Incident]:
        """Returns the incidents that alert now."""
        if self._ended_long_ago(job) or self._was_called_off(job):
            return []
        if job.failure and (self.finished or has_settled(job.failure_since, self.state.now)):
            return job.failures
        slow = [s.incident for s in job.slowdowns.values() if s.incident.resolved_at is None]
        return [] if job.end else slow + job.step_times.incidents

    def _silence(self, job: Job) -> Silence | None:
        blind_until = 0 if job.stalled_at else self.sight.blind_until_for(job)
        now = self.sight.seen_until(job, self.state.now)
        return quiet.measure(job, now, blind_until, self.config.stall, lambda: self._ranks(job))

    def _ranks(self, job: Job) -> quiet.Ranks:
        memo, mark = self._memos.setdefault(job.key, _Memo()), _mark(job)
        if not memo.ranks or memo.ranks[0] != mark:
            memo.ranks = mark, quiet.ranks_of(self._case(job, None))
        return memo.ranks[1]

    def _was_called_off(self, job: Job) -> bool:
        if not job.end or self.finished:
            return False
        return was_called_off(self.case(job).course, self.config.stall, job.failure_since, self.state.now)

    def _can_rest(self, job: Job) -> bool:
        """Says whether only news of a job that a live view holds could raise an alert."""
        now = self.state.now
        if not self.sight.watching_since or self.sight.blind_until_for(job) >= now:
            return False
        if self.is_history(job):
            return bool(job.end) or now > job.discovered + FOUND_WITHIN
        may_hang = job.may_go_on and (job.is_alive or not self._ranks(job).are_level)
        return bool(job.end) and not (job.failure or may_hang)

    def _case(self, job: Job, silence: Silence | None) -> StoredCase:
        since = silence.since if silence else job.progress.last or job.last_seen
        course = course_of(job, self.sight.clock(job, self.state.now), since)
        return StoredCase(job, self.state, course, self._signatures, self.config)

    def _ended_long_ago(self, job: Job) -> bool:
        """Says whether the job's alerts are over. A save can time out long after the line that says "completed"."""
        ended = job.end and (job.end.time or job.end.read_at)
        # The last lines of a job that has already paged do not page again.
        news = min(job.failure_since, job.last_seen) if job.failure else job.last_seen
        return bool(ended) and max(ended or 0, news) < self.state.now - AFTERMATH

    def is_over(self, job: Job) -> bool:
        """Says whether the job can rest until something new is heard of it."""
        if self.finished:
            return False
        if self._ended_long_ago(job):
            return True
        if job.failure or self.sight.clock(job, self.state.now) >= self.state.now - AFTERMATH:
            return False
        # A server's log with no times is about all of its job's run, and has yet to find that job.
        return bool(job.last_active or not job.progress.is_server)

    def _is_calm(self, job: Job, memo: _Memo) -> bool:
        """Says whether the job is moving with nothing against it. Nearly always it is, and needs no judging."""
        if job.end or job.stalled_at or job.failure or job.statuses or self.state.host_faults:
            return False
        is_clear = memo.clear_at == job.revision or not (job.faults or job.timeouts)
        return (
            is_clear
            and job.progress.is_recent(self.state.now, self.config.stall)
            and not (self.sight.watching_since and self.is_history(job))
        )

    def _judged_conditions(self, job: Job, memo: _Memo) -> Iterator[Condition]:
        now = self.state.now
        # While lines lie unread, the verdict may yet change, so it has not begun to settle.
        if self.sight.blind_until_for(job) >= now and not has_settled(job.failure_since + 1, now):
            job.failure_since = now
        is_history = self.is_history(job)
        silence = self._time_silence(job, is_history)
        has_evidence = (
            job.faults or job.timeouts or job.statuses or self.state.host_faults or job.stalled_at or job.end
        )
        case = self._case(job, silence) if has_evidence else None
        if case:
            memo.last_case = case if self.finished else None
            self._diagnose(case, memo, silence, is_settled=self.finished or is_history)
        else:
            job.failure, job.other_failures = None, []
        if (job.end or is_history) and self._can_rest(job):
            job.rests_at = job.revision
        if is_history or self._ended_long_ago(job) or self._was_called_off(job):
            return
        if case:
            yield from stall_conditions(
                job.id, case.course, job.failures, silence and silence.limit, memo.timed_out
            )
        if not job.end and not job.stalled_at:
            yield from self._speed_conditions(job, memo, silence)
        yield from self._pages(job)

    def _pages(self, job: Job) -> Iterator[Condition]:
        if critical := [incident for incident in self.open_incidents(job) if incident.severity == "critical"]:
            yield from page_conditions(critical, job.id, scheduling_of(job))

    def _time_silence(self, job: Job, is_history: bool) -> Silence | None:
        """Brings the job's stall up to date. Returns its silence, unless it has ended."""
        # A next stage can hang before it has made enough calls to show that it is one.
        is_quiet = job.moves_after_end and not job.progress.is_recent(self.state.now, self.config.stall)
        if is_quiet and job.may_go_on and not self._ranks(job).are_level:
            job.reopen()
        # "Completed" may be a script's echo, so the silence is timed after it too.
        if job.end and job.outcomes != {"completed"}:
            return None
        silence = self._silence(job)
        job.excuse = silence.excuse if silence else "suspended" if job.is_suspended else None
        job.stalled_at = None if is_history or job.out_of_sight else self._overdue(job, silence)
        return None if job.end else silence

    def _overdue(self, job: Job, silence: Silence | None) -> float | None:
        """Returns when the job's silence became a stall, if it has."""
        if silence:
            return None if job.progress.is_finishing and not job.is_alive else silence.overdue_at
        # With no sign of progress at all, only a communicator that never forms shows a hang.
        world = (
            job.groups[job.world].members.values()
            if job.world and job.last_seen and not job.is_suspended
            else ()
        )
        deadline = (
            max(job.last_seen, job.progress.paused_at, self.sight.blind_until_for(job))
            + self.config.stall.allowance
        )
        is_late = self.sight.seen_until(job, self.state.now) >= deadline
        return deadline if is_late and world and all(member.state == "starting" for member in world) else None

    def _diagnose(self, case: StoredCase, memo: _Memo, silence: Silence | None, is_settled: bool) -> None:
        """Brings the job's failures up to date."""
        job, now, stall = case.job, self.state.now, self.config.stall
        patience = silence.limit if silence and silence.limit < stall.allowance else PATIENCE
        may_outlive = not job.end and (now - job.last_seen <= patience + CLOCK_SKEW or not job.last_seen)
        grounds = _Grounds(
            job.revision, bool(job.stalled_at), case.course.has_been_silent_long(stall), job.excuse,
            is_settled or bool(job.end),
            0 if job.stalled_at else max(job.progress.last, job.progress.served_at) // REVIEW_EVERY,
            now // 1 if may_outlive else 0,
            0 if self._ended_long_ago(job) else self.state.ports.changes,
        )  # fmt: skip
        if grounds == memo.grounds:
            return
        before, found = job.failure, failures(case, math.inf if is_settled else now - patience, job.failures)
        name_processes(case, found)
        # A verdict that has paged does not settle anew when it sharpens, or its page would resolve meanwhile.
        has_paged = before and before.severity == "critical" and has_settled(job.failure_since, now)
        is_same = before and found and (before.cause, before.culprit) == (found[0].cause, found[0].culprit)
        if found and not (has_paged or is_same):
            job.failure_since = now
        job.failure, job.other_failures = next(iter(found), None), found[1:]
        memo.grounds, memo.timed_out = grounds, bool(case.giving_up)
        memo.clear_at = -1 if case.errors or case.timeouts else job.revision

    def _speed_conditions(self, job: Job, memo: _Memo, silence: Silence | None) -> Iterable[Condition]:
        """Looks for slowdowns once a step. Without timings, only a slow step and the fabric can show one."""
        is_calm = job.latency.rounds and not (job.slowdowns or any(memo.findings) or self.finished)
        rounds = job.latency.rounds or job.progress.history.count
        if abs(rounds - memo.rounds) >= (CALM_ROUNDS if is_calm else 1):
            memo.rounds, config = rounds, self.config.latency
            sees_fabric = self.state.ports.ports or self.state.storm
            is_slow = sees_fabric and job.progress.history.is_slow(config.incident_share)
            if job.latency.rounds or job.slowdowns or is_slow:
                case = self._case(job, silence)
                memo.findings = findings_of(case.timings, config, memo.findings)
                slowdowns.track(job.slowdowns, case, memo.findings)
                name_processes(case, (slowdown.incident for slowdown in job.slowdowns.values()))
        if (times := job.step_times).blocks != memo.step_blocks:
            memo.step_blocks, timed = times.blocks, (slow.incident for slow in job.slowdowns.values())
            times.incidents = step_slowdowns(times, self._case(job, silence), timed, with_past=False)
        is_unremarkable = not (job.latency.rounds or times.incidents or job.drift.is_rising)
        return () if is_unremarkable else latency_conditions(job, memo.findings)
