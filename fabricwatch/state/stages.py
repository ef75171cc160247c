"""Tells when a job that seemed to have ended has only finished one stage of its script.

A stage ends as a job does: it says that training is complete, or closes its communicators. A few calls can follow
a true end too, such as a last barrier. So a next stage must show more: a new communicator, or calls that go on.
"""

from fabricwatch.config import StallConfig
from fabricwatch.state.job import Job
from fabricwatch.state.processes import Process

NEAREST_ZONE = 900  # seconds; an end that is stamped this long before the job's start is in another time zone


def _follows_end(job: Job, time: float, began: float) -> bool:
    """Says whether that time is known to be after the job's end, in a job that had begun at ``began``."""
    return bool(job.end and job.may_go_on and max(began - NEAREST_ZONE, 0) < job.end.time < time)


def note_communicator(job: Job, process: Process, time: float, config: StallConfig) -> None:
    """Records that a process of a job that has ended opens a communicator."""
    first = process.first and (process.first.observed or process.first.time)
    if not job.has_only_closed and not _follows_end(job, time, first or time):
        return
    # Some jobs make and close a communicator for each piece of work, and those are no stages.
    if not job.has_only_closed or time > job.progress.last + config.floor:
        job.progress.start_again(time)
    job.reopen()


def note_progress(job: Job, signal: str, time: float, config: StallConfig) -> None:
    """Records a beat of a job that has ended."""
    if not job.end or not time or not _follows_end(job, time, job.progress.signals[signal].first):
        return
    # Inspector stamps a record when it writes it, and each rank writes its last ones at a moment of its own.
    if signal == "timing" and time < job.end.time + max(
        config.critical_after, job.progress.step_seconds or 0
    ):
        return
    job.moves_after_end += 1
    has_gone_on = job.moves_after_end >= config.startup_steps and time > job.end.time + config.floor
    if has_gone_on or (signal == "collective" and job.has_only_closed):
        job.reopen()
