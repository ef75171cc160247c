"""Whether the processes that a log names are still running on this host."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from fabricwatch.events import Liveness
from fabricwatch.state.job import Job

_KERNEL_THREAD = 0x00200000
LONGEST_START_UP = 6 * 3600
LOOK_FOR = 30  # seconds of a job's silence in which a pid that was never found is looked for


def started_at(pid: int, now: float, proc: Path = Path("/proc")) -> float | None:
    """None unless a live user process has that pid."""
    try:
        fields = (proc / str(pid) / "stat").read_bytes().rpartition(b")")[2].split()
        uptime = float((proc / "uptime").read_bytes().split()[0])
        if fields[0] in (b"Z", b"X") or int(fields[6]) & _KERNEL_THREAD:
            return None
        return now - uptime + int(fields[19]) / os.sysconf("SC_CLK_TCK")
    except (OSError, ValueError, IndexError):
        return None


def changes(jobs: Iterable[Job], host: str, now: float) -> Iterator[Liveness]:
    """A log's pid may be a container's, or long reused. It counts only if its process fits the job's times."""
    for job in jobs:
        if job.end or host not in job.hosts:
            continue
        looking = now - max(job.last_active, job.discovered or now) < LOOK_FOR
        for process in job.processes.values():
            known = process.liveness
            if process.host != host or not process.pid or not (known.alive if known else looking):
                continue
            started = started_at(process.pid, now)
            if known:
                changed = started is None or started > (known.observed or now) + 5
            else:
                changed = (
                    started is not None and job.first_seen - LONGEST_START_UP < started < job.last_active + 5
                )
            if changed:
                yield Liveness(now, host, process.source, 0, process.pid, not known, observed=now)


def shift(jobs: Iterable[Job], delta: float) -> None:
    """Start times move with the clock, and would otherwise make every pid look reused."""
    for job in jobs:
        for process in job.processes.values():
            if process.liveness and process.liveness.observed:
                process.liveness.observed += delta
