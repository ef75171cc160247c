"""Whether the processes that a log names are still running on this host."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from fabricwatch.daemon.pod_pids import PodPids, pod_of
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


def blind_spots() -> Iterator[str]:
    if os.getpid() == 1:
        yield (
            "no process outside this container is in view, so a job that vanishes looks like one that hangs: "
            "share the host's pids (hostPID) or the pod's (shareProcessNamespace)"
        )


def changes(jobs: Iterable[Job], hosts: set[str], now: float, pods: PodPids) -> Iterator[Liveness]:
    """A log's pid may be a container's, or long reused. It counts only if its process fits the job's times."""
    for job in jobs:
        if job.end or not (hosts & job.hosts or any(map(pod_of, job.sources))):
            continue
        looking = now - max(job.last_active, job.discovered or now) < LOOK_FOR
        for process in job.processes.values():
            known = process.liveness
            if not process.pid or not (known.alive if known else looking):
                continue
            if pod := pod_of(process.source):
                pids = pods.find(pod, process.pid)
            elif process.host in hosts:
                pids = [process.pid]
            else:
                continue
            if not known and len(pids) != 1:
                continue
            started = min(filter(None, (started_at(pid, now, pods.proc) for pid in pids)), default=None)
            if known:
                changed = started is None or started > (known.observed or now) + 5
            else:
                changed = (
                    started is not None and job.first_seen - LONGEST_START_UP < started < job.last_active + 5
                )
            if changed:
                yield Liveness(now, process.host, process.source, 0, process.pid, not known, observed=now)


def shift(jobs: Iterable[Job], delta: float) -> None:
    """Start times move with the clock, and would otherwise make every pid look reused."""
    for job in jobs:
        for process in job.processes.values():
            if process.liveness and process.liveness.observed:
                process.liveness.observed += delta
