"""Files a probe's sample with its process and job."""

from fabricwatch.events import Probe, Timing
from fabricwatch.parsing.job.probe_file import RECORDS
from fabricwatch.state.job import Job
from fabricwatch.state.jobs import Jobs
from fabricwatch.state.processes import Process
from fabricwatch.state.wires import Wires


def place(jobs: Jobs, sample: Probe) -> tuple[Job, Process]:
    """Finds or adds the sample's process, and joins it to its communicators as their timings would."""
    job, process = jobs.process(sample, sample.pid)
    if process.probe and process.probe.file_id != sample.file_id:
        # A container has the same name and pids each time that it starts.
        job, process = jobs.restart(job, process, sample)
        jobs.assign(sample.source, job)
    for comm in sample.communicators:
        if comm.nranks > 1 and comm.comm_id not in process.comms:
            stand_in = Timing(
                sample.time, sample.host, sample.source, sample.line, sample.pid, comm.comm_id, comm.comm_rank,
                comm.nranks, comm.nnodes, "", 0, 0, 0.0, "",
            )  # fmt: skip
            found = jobs.caller(stand_in)
            job, process = found.job, found.process
    return job, process


def keep(job: Job, process: Process, sample: Probe) -> tuple[bool, bool]:
    """Stores a sample. Returns whether its process has moved, and whether the job's verdict may change."""
    before, process.probe = process.probe, sample
    process.wires = process.wires or Wires()
    process.wires.add(sample)
    has_called = any(c.collectives.queued or c.sends or c.receives for c in sample.communicators)
    has_moved = has_called and (not before or before.moved_at != sample.moved_at)
    is_routine = before and before.condition == sample.condition and not (job.stalled_at or job.failure)
    return has_moved, not is_routine


def is_past_start_up(job: Job, sample: Probe) -> bool:
    """Says whether a saved file has so many calls that its start-up has left the ring. Step lines know better."""
    return not (sample.observed or job.progress.last_step) and sample.line > RECORDS


def _open_in(sample: Probe | None) -> set[str]:
    comms = sample.communicators if sample and sample.condition != "gone" else ()
    return {comm.comm_id for comm in comms if not comm.closed and comm.nranks > 1}


def opens_a_communicator(sample: Probe, before: Probe | None) -> bool:
    """Says whether a process has opened a communicator since its last sample. Jobs often leave one open at their end."""
    return not (before and "unread" in before.skipped) and bool(_open_in(sample) - _open_in(before))


def have_all_left(job: Job) -> bool:
    """Says whether every process of the job has exited or closed its communicators, with no call left running."""
    return all(
        (sample := process.probe)
        and sample.communicators
        and not sample.is_in_a_call
        and not _open_in(sample)
        for process in job.processes.values()
    )
