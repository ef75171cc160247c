"""Applies step lines to the state.

A quick trainer prints little else, and each line goes into four records. So the lines that follow each other in
one source are handed over together, and what they have in common is looked up once.
"""

from collections.abc import Callable, Iterator

from fabricwatch import events as e
from fabricwatch.config import Config
from fabricwatch.parsing.tables import Tables
from fabricwatch.state import ranked
from fabricwatch.state.job import Job
from fabricwatch.state.jobs import Jobs
from fabricwatch.state.state import State
from fabricwatch.state.step_blocks import StepLines

AFTER_END = 10  # seconds in which buffered lines may still follow a job's end


class StepRecorder:
    def __init__(
        self,
        state: State,
        jobs: Jobs,
        config: Config,
        tables: Tables,
        heard_from: Callable[[Job, float], None],
    ) -> None:
        self._state, self._jobs, self._heard_from = state, jobs, heard_from
        self._stall, self._latency = config.stall, config.latency
        self._smoothed = {row.trainer for row in tables.progress.rows if row.smoothed}

    def record(self, first: e.Step, events: Iterator[e.Event]) -> e.Event | None:
        """Records ``first``, and the steps like it that follow. Returns the first other event, if there is one."""
        now, event = self._state.now, first
        source, trainer, total = first.source, first.trainer, first.total
        lines: StepLines = []
        while True:
            # A line that comes out of order still shows that the job is moving now.
            if not (time := event.observed) and (time := event.time) and time < now:
                time = now
            lines.append((event, time or 0.0))
            other = next(events, None)
            if (
                type(other) is not e.Step
                or other.source != source
                or other.trainer != trainer
                or other.total != total
            ):
                break
            event = other
        self._state.seen["step"] = self._state.seen.get("step", 0) + len(lines)
        if trainer == e.PROFILER:
            ranked.record_step(self._jobs, event)
        elif not (job := self._jobs.of_source(source)).end or job.has_only_closed:
            self._add(job, lines)
        else:
            self._add_after_end(job, lines)
        return other

    def _add_after_end(self, job: Job, lines: StepLines) -> None:
        """Records steps that follow a job's end. Buffered ones are dropped; others reopen it or start a new job."""
        last, ended = job.progress.trainers.get(lines[0][0].trainer), job.end and job.end.time
        for at, (event, time) in enumerate(lines):
            starts_over = last is not None and (event.step or 0) < (last.step or 0)
            if starts_over or (ended and time > ended + AFTER_END):
                if job.may_go_on and (job.is_alive or job.moves_after_end):
                    job.reopen()
                else:
                    job = self._jobs.start(event.source)
                self._add(job, lines[at:])
                return

    def _add(self, job: Job, lines: StepLines) -> None:
        first, time = lines[0]
        trainer = first.trainer
        is_smoothed = trainer in self._smoothed
        job.sources[first.source].steps += len(lines)
        if not time and not job.first_seen:
            time = next((time for _, time in lines if time), 0.0)
        self._heard_from(job, time)
        job.timesheet.add_steps(lines)
        durations = job.progress.add_steps(lines, self._stall)
        job.step_times.add(lines, self._state.now, is_smoothed, self._latency)
        # Two trainers' lines would count each step twice.
        if durations and not is_smoothed and (job.drift_trainer or trainer) == trainer:
            job.drift_trainer = trainer
            job.drift.add_steps(durations)
