"""How a job ran and how it ended.

An end marker is evidence, and never a gate. A script prints "completed" after a failed step, a launcher
reports a failure when ranks abort on their way out, and Slurm "cancels" the rest of a job that has failed.
So every marker is kept, and their order decides which one speaks for the job.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct, field

from fabricwatch import events as e
from fabricwatch.config import StallConfig
from fabricwatch.diagnosis.evidence.moments import Moment, earlier_by_time, precedes
from fabricwatch.state.job import FEW_STEPS, LEAST_FEW_SECONDS
from fabricwatch.state.progress import Save, Traffic
from fabricwatch.state.silence import Excuse
from fabricwatch.state.timesheet import Timesheet

LONGEST_SAVE = 600  # seconds of progress after which a save that announced no end is taken to be over
PAGING_STEPS = 5  # for which a job with long steps must be silent before that pages
SHUTDOWN = 120  # seconds within which ranks that have completed are gone, cleanly or not
OUTCOMES = {"completed": "normal completion", "cancelled": "a cancellation", "failed": "a failure"}


class End(NamedTuple):
    event: e.JobEnd
    at: Moment


class Course(Struct, dict=True):
    now: float  # how far the job has been watched
    first_seen: float
    moved: float  # its latest progress; 0 if none has a time
    gap: float  # the normal time between signs of progress; 0 if not known
    few_steps: float  # for how long ranks can go on after one of them has stopped
    started: bool  # start-up is over
    has_steps: bool
    reached_last_step: bool
    stalled_at: float | None
    silent_for: float
    is_alive: bool  # its processes were seen, or its RAS server answers
    traffic: Traffic
    ends: Sequence[End] = ()  # in the order in which they were read
    pause: e.Checkpoint | e.Evaluation | None = None  # begun and not ended
    paused_at: float = 0.0
    saves: Sequence[Save] = ()
    timesheet: Timesheet = field(default_factory=Timesheet)
    excuse: Excuse | None = None  # what explains its silence, or may
    served_at: float = 0.0  # when a server last showed work; 0 for any other job

    def moved_after(self, time: float) -> bool:
        """Says whether the job was still making progress well after that time."""
        return bool(time) and self.moved > time + self.few_steps

    def _first(self, outcome: e.Outcome) -> End | None:
        return next((end for end in self.ends if end.event.outcome == outcome), None)

    @cached_property
    def completion(self) -> End | None:
        return self._first("completed")

    @cached_property
    def cancellation(self) -> End | None:
        """The line that says that the job was stopped from outside, unless it had failed by then."""
        cancelled, failed = self._first("cancelled"), self._first("failed")
        if not cancelled or not failed or precedes(cancelled.at, failed.at):
            return cancelled
        unordered = not precedes(failed.at, cancelled.at)
        return cancelled if unordered and self.hit_time_limit else None

    @cached_property
    def failure_report(self) -> End | None:
        """A launcher's word that the job failed, unless it is about the shutdown after another end."""
        failed, completed = self._first("failed"), self.completion
        if not failed or self.cancellation:
            return None
        if completed and not precedes(failed.at, completed.at) and not self.is_past_shutdown(failed.at):
            return None if precedes(completed.at, failed.at) or self.reached_last_step else failed
        return failed

    def is_past_shutdown(self, moment: Moment) -> bool:
        """Says whether something came so long after "completed" that it belongs to a later stage of the job."""
        return bool(self.completion and earlier_by_time(self.completion.at._replace(slack=SHUTDOWN), moment))

    @cached_property
    def end(self) -> End | None:
        """The marker that speaks for the job."""
        return self.failure_report or self.completion or self.cancellation or next(iter(self.ends), None)

    @property
    def outcome(self) -> e.Outcome | None:
        return self.end.event.outcome if self.end else None

    @property
    def ended_at(self) -> float | None:
        return min((end.at.time for end in self.ends if end.at.time), default=None)

    @property
    def hit_time_limit(self) -> bool:
        return any(end.event.time_limit for end in self.ends)

    @property
    def end_reason(self) -> str | None:
        """Says in words what ended the job. A scheduler knows more than the launcher that it signals."""
        if not self.end:
            return None
        alike = [end.event for end in self.ends if end.event.outcome == self.outcome and end.event.reason]
        alike.sort(key=lambda event: (not event.time_limit, not event.workload))
        return alike[0].reason if alike else OUTCOMES.get(self.end.event.outcome, self.end.event.text)

    @property
    def open_save(self) -> e.Checkpoint | None:
        went_on = self.paused_at and self.moved > self.paused_at + LONGEST_SAVE
        return self.pause if isinstance(self.pause, e.Checkpoint) and not went_on else None

    def has_been_silent_long(self, config: StallConfig) -> bool:
        """Says whether the silence is long enough to page. Traffic through it may be an unannounced save."""
        if self.excuse == "graphs":
            return False
        traffic = self.traffic
        in_latest_sample = traffic.watched_until - traffic.until < config.floor
        # Counters that are no longer read show no traffic.
        within_silence = traffic.until > self.moved + min(self.silent_for, config.critical_after) / 2
        carrying = traffic.until and in_latest_sample and within_silence
        # One step can take several times as long as the others, and a minute is only three long ones.
        steps = PAGING_STEPS * self.few_steps / FEW_STEPS if self.few_steps > LEAST_FEW_SECONDS else 0
        return self.silent_for >= max(steps, config.allowance if carrying else config.critical_after)
