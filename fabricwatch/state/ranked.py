"""Applies the timings that know a global rank and no process: a profiler trace's, a dump's and DeepSpeed's.

They are kept beside a job's processes and communicators, and not among them. So their source stays free to join
the job whose logs lie near it, and a hang's verdict does not change. A trace or a dump is no sign of
progress, since it ends while its job goes on.
"""

import os

from fabricwatch.events import LOGGER_CLOCK, TRACE_START_CLOCK, Step, Timing
from fabricwatch.state import naming
from fabricwatch.state.groups import Group
from fabricwatch.state.job import Job, LastArrivals
from fabricwatch.state.jobs import Jobs
from fabricwatch.state.latency import SYMMETRIC
from fabricwatch.state.processes import Process

APART = 600  # seconds between the records of two ranks of one job
MAX_OPEN_CALLS = 20_000
MAX_GROUPS = 65_536


def name_of(event: Timing) -> str:
    return f"rank:{event.rank}"


def record_step(jobs: Jobs, event: Step) -> None:
    """Notes a profiled step's length, by which timings are cut into rounds."""
    jobs.of_source(event.source).ranked.step = event.duration


def place(jobs: Jobs, event: Timing) -> tuple[Job, Process, str]:
    """Returns the job and the rank of a timing, and that rank's name in the timings."""
    job, name = jobs.of_source(event.source), name_of(event)
    if name not in job.ranked.processes:
        job = _with_other_ranks(jobs, job, event)
        process = Process(event.host, event.pid or None, event.source, event.rank, rank_is_stated=True)
        job.ranked.processes.setdefault(name, process)
        job.revision += 1
    groups = job.ranked.groups
    if event.comm_id in groups or len(groups) < MAX_GROUPS:
        groups.setdefault(event.comm_id, Group(event.comm_id, event.nranks, "printed"))
    return job, job.ranked.processes[name], name


def record_timing(jobs: Jobs, job: Job, event: Timing, time: float) -> None:
    """Notes that the job was heard from, and counts who came last to the call."""
    jobs.active[job.key], job.ranked.time = job, event.time or time
    job.first_seen, job.last_seen = job.first_seen or time, max(job.last_seen, time)
    if event.clock == LOGGER_CLOCK:
        # Hundreds of calls can come within the first step, so they do not end start-up.
        job.progress.beat("timing", time)
    elif event.op in SYMMETRIC and event.nranks > 1 and event.clock != TRACE_START_CLOCK:
        _arrive(job, event, name_of(event))


def _with_other_ranks(jobs: Jobs, job: Job, event: Timing) -> Job:
    """Joins a rank's file to those of its job's other ranks at once, since each call must be seen on all of them."""
    folder = os.path.dirname(event.source)
    for other in reversed(jobs.active.values()) if event.clock != LOGGER_CLOCK else ():
        first = next(iter(other.ranked.processes.values()), None)
        if other is job or not first or abs(other.ranked.time - (event.time or 0)) > APART:
            continue
        there = os.path.dirname(first.source)
        # A profiler writes a file for each window of steps.
        if there == folder or (
            name_of(event) not in other.ranked.processes and naming.are_parts(there, folder)
        ):
            return jobs.merge(other, job)
    return job


def _arrive(job: Job, event: Timing, name: str) -> None:
    """Adds a rank's time to its call. Once all are there, the shortest is that of the last to arrive."""
    calls, key = job.ranked.open_calls, f"{event.comm_id}/{event.op}/{event.seq}"
    if (call := calls.get(key)) is None:
        if len(calls) >= MAX_OPEN_CALLS:
            calls.clear()
        call = calls[key] = {}
    call[name] = event.duration
    if len(call) < event.nranks:
        return
    ordered = sorted(calls.pop(key).items(), key=lambda entry: entry[1])
    for rank, _ in ordered:
        tally = job.ranked.arrivals.get(rank) or job.ranked.arrivals.setdefault(rank, LastArrivals())
        tally.calls, tally.by_chance = tally.calls + 1, tally.by_chance + 1 / event.nranks
    last = job.ranked.arrivals[ordered[0][0]]
    last.times, last.seconds = last.times + 1, last.seconds + ordered[1][1] - ordered[0][1]
