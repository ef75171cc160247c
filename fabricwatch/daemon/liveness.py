"""Whether the processes that a log names are still on this host, and whether they are stopped or writing."""

import os
import re
from collections.abc import Iterable, Iterator
from operator import sub
from pathlib import Path
from typing import NamedTuple

from fabricwatch.config import StallConfig
from fabricwatch.daemon.pod_pids import PodPids
from fabricwatch.events import Liveness, ProcessState
from fabricwatch.state.job import Job
from fabricwatch.state.naming import pod_uid
from fabricwatch.state.processes import Process

LONGEST_START_UP = 6 * 3600
LOOK_FOR = 30  # seconds of a job's silence in which a pid that was never found is looked for
CLOCK_SLACK = 5
FAST = 1 << 20  # bytes a second: above any logging, and below any storage that checkpoints go to
SHORTEST_SAMPLE = 0.4

_KERNEL_THREAD = 0x00200000
_WRITTEN = re.compile(rb"^(?:wchar|write_bytes): (\d+)$", re.MULTILINE)
_CGROUP = re.compile(r"^0::/(.*)$", re.MULTILINE)


class _Stat(NamedTuple):
    started_at: float
    pid: int
    letter: bytes  # of its state, as ps shows it


class _Writes(NamedTuple):
    at: float
    counts: list[int]
    is_fast: bool


def _stat(pid: int, now: float, proc: Path) -> _Stat | None:
    """Reads a process's state. Returns None unless a live user process has that pid."""
    try:
        fields = (proc / str(pid) / "stat").read_bytes().rpartition(b")")[2].split()
        uptime = float((proc / "uptime").read_bytes().split()[0])
        if fields[0] in (b"Z", b"X") or int(fields[6]) & _KERNEL_THREAD:
            return None
        return _Stat(now - uptime + int(fields[19]) / os.sysconf("SC_CLK_TCK"), pid, fields[0])
    except (OSError, ValueError, IndexError):
        return None


def started_at(pid: int, now: float, proc: Path) -> float | None:
    """Returns when a live user process with that pid started, if there is one."""
    return stat.started_at if (stat := _stat(pid, now, proc)) else None


class Processes:
    """Watches the jobs' processes through /proc.

    A log's pid may be a container's, or long reused. It counts only if its process fits the job's times.
    """

    def __init__(self, config: StallConfig, pods: PodPids, sysfs: Path) -> None:
        self._config, self._pods, self._cgroups = config, pods, sysfs / "fs/cgroup"
        self._writes: dict[int, _Writes] = {}  # by pid, while its job is silent
        self._earlier: dict[int, _Writes] = {}
        self._is_denied = False

    def blind_spots(self) -> Iterator[str]:
        if os.getpid() == 1:
            yield (
                "no process outside this container is in view, so a job that vanishes looks like one that hangs: "
                "share the host's pids (hostPID) or the pod's (shareProcessNamespace)"
            )
        if self._is_denied:
            yield (
                "the ranks' /proc/PID/io cannot be read, so a save that is not announced looks like a hang: "
                "run as the job's user, or with CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH"
            )

    def changes(self, jobs: Iterable[Job], hosts: set[str], now: float) -> Iterator[Liveness]:
        """Yields an event for each process that has been found, has gone, or has changed its state."""
        self._earlier, self._writes = self._writes, {}
        for job in jobs:
            if job.end and not job.may_go_on:
                continue
            looking = not job.end and now - max(job.last_active, job.discovered or now) < LOOK_FOR
            for process in job.processes.values():
                is_watched = process.liveness.alive if process.liveness else looking
                if is_watched and (change := self._change(job, process, hosts, now)):
                    yield change

    def _change(self, job: Job, process: Process, hosts: set[str], now: float) -> Liveness | None:
        known, pod = process.liveness, pod_uid(process.source)
        if not process.pid or not (pod or process.host in hosts):
            return None
        pids = self._pods.find(pod, process.pid) if pod else [process.pid]
        if not known and len(pids) != 1:
            return None
        stat = min(filter(None, (_stat(pid, now, self._pods.proc) for pid in pids)), default=None)
        earliest = 0 if known else job.first_seen - LONGEST_START_UP
        latest = (known.observed or now) if known else job.last_active
        is_alive = stat is not None and earliest < stat.started_at < latest + CLOCK_SLACK
        state = self._state(job, stat, now) if stat and is_alive else None
        if (is_alive, state) == ((True, known.state) if known else (False, None)):
            return None
        return Liveness(now, process.host, process.source, 0, process.pid, is_alive, state, observed=now)

    def _state(self, job: Job, stat: _Stat, now: float) -> ProcessState | None:
        if stat.letter in (b"T", b"t"):
            return "stopped"
        # The rest takes more reading, and matters only in a silence that may become a stall.
        moved = max(job.progress.last, job.progress.traffic.since, job.progress.activity.moved_at)
        if not moved or now - moved < max(self._config.floor / 4, job.progress.step_seconds or 0):
            return None
        if self._is_frozen(stat.pid):
            return "stopped"
        return "writing" if self._is_writing(stat, now) else None

    def _is_frozen(self, pid: int) -> bool:
        """Says whether a process's cgroup is frozen, as Slurm and container runtimes suspend. It looks asleep then."""
        try:
            group = _CGROUP.search((self._pods.proc / str(pid) / "cgroup").read_text(errors="replace"))
            return (
                group is not None and b"frozen 1" in (self._cgroups / group[1] / "cgroup.events").read_bytes()
            )
        except OSError:
            return False

    def _is_writing(self, stat: _Stat, now: float) -> bool:
        before = self._earlier.get(stat.pid)
        if before and 0 <= now - before.at < SHORTEST_SAMPLE:
            self._writes[stat.pid] = before
            return before.is_fast
        try:
            counts = list(map(int, _WRITTEN.findall((self._pods.proc / str(stat.pid) / "io").read_bytes())))
        except OSError as error:
            self._is_denied |= isinstance(error, PermissionError)
            return False
        # One count misses writes through a memory map, and the other those to a file system in memory.
        written = max(map(sub, counts, before.counts if before else ()), default=0)
        is_fast = before is not None and written >= FAST * abs(now - before.at)
        is_flushing = before is not None and before.is_fast and stat.letter == b"D"
        self._writes[stat.pid] = _Writes(now, counts, is_fast or is_flushing)
        return is_fast or is_flushing


def shift(jobs: Iterable[Job], delta: float) -> None:
    """Follows a jump of the clock. Start times move with it, and would otherwise make every pid look reused."""
    for job in jobs:
        for process in job.processes.values():
            process.wrote_at += delta * bool(process.wrote_at)
            if process.liveness and process.liveness.observed:
                process.liveness.observed += delta
