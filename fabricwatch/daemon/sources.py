"""All of the daemon's sources, and what they cannot see."""

import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fabricwatch.config import Config
from fabricwatch.daemon.channels import counter_workers
from fabricwatch.daemon.logs import SLOW_AFTER, log_workers
from fabricwatch.daemon.probes import ProbeWorker, forget_conditions
from fabricwatch.daemon.snapshot import Snapshot
from fabricwatch.daemon.workers import RasWorker, Shared, Worker
from fabricwatch.parsing.tables import Tables
from fabricwatch.sight import Sight
from fabricwatch.sources.logs.tail import Position
from fabricwatch.state.job import Job


class Sources:
    def __init__(
        self, config: Config, host: str, tables: Tables, saved: Snapshot, own: Sequence[Path], shared: Shared
    ) -> None:
        self.logs = list(log_workers(config, tables, saved.positions, own, shared))
        run = config.run
        self._ras = ras = RasWorker(run.ras, 2 * run.evaluation_interval, shared) if run.ras else None
        if ras:
            # The job may have ended while the daemon was down.
            ras.answering = any(
                ras.source in job.sources and not job.end for job in saved.state.jobs.values()
            )
        self._workers: list[Worker[Any]] = [*self.logs, *counter_workers(run, host, tables, shared)]
        stored = forget_conditions(saved.state.jobs.values())
        self._probe = ProbeWorker(run.probe, stored, shared) if run.probe else None
        self._workers += filter(None, (ras, self._probe))

    def start(self) -> None:
        for worker in self._workers:
            worker.start()

    def join(self, timeout: float) -> None:
        """A worker that is stuck is left behind."""
        deadline = time.monotonic() + timeout
        for worker in self._workers:
            worker.join(max(0, deadline - time.monotonic()))

    def positions(self) -> list[Position]:
        return [position for worker in self.logs for position in worker.positions]

    def update(self, sight: Sight, jobs: Sequence[Job], now: float) -> None:
        """Tells the engine how far the logs of these jobs have been read, and the readers that they matter."""
        working = [worker for worker in self.logs if worker.busy_for < SLOW_AFTER and not worker.trouble]
        # A file of which nothing has been read may be any job's.
        if any(worker.has_unopened for worker in working):
            sight.blind_until = now
        backlog = {source for worker in working for source in worker.backlog}
        sight.backlog_until = {
            job.key: sight.backlog_until.get(job.key, 0) if backlog.isdisjoint(job.sources) else now
            for job in jobs
        }
        sight.read_until = self._read_until(jobs, now)
        sight.is_behind = any(worker.is_behind for worker in self.logs)
        sources = frozenset(source for job in jobs for source in job.sources)
        for worker in self.logs:
            worker.attend_to(sources)

    def _read_until(self, jobs: Iterable[Job], now: float) -> dict[int, float]:
        """For each running job, the time up to which its signs of progress have been read."""
        offset, until = now - time.monotonic(), {}
        for job in jobs:
            if job.end and not job.may_go_on:
                continue
            times = [
                worker.read_until if worker.lagging.isdisjoint(job.sources) else float("-inf")
                for worker in self.logs
                if not worker.sources.isdisjoint(job.sources)
            ]
            # A frozen job leaves RAS mute, which must not hide a stall that its logs show.
            if self._ras and job.progress.signals.keys() == {"ras"}:
                times.append(self._ras.read_until)
            if self._probe and "probe" in job.progress.signals:
                times.append(self._probe.read_until)
            if times:
                until[job.key] = min(times) + offset
        return until

    def dead(self) -> list[str]:
        return [worker.name for worker in self._workers if worker.dead]

    def blind_spots(self) -> Iterator[str]:
        if not self.logs:
            yield "no job logs are followed: give --logs"
        for worker in self._workers:
            yield from worker.blind_spots()

    def health(self) -> dict[tuple[str, str], bool]:
        """By source and target. Workers that share both are up only if all of them are."""
        result: dict[tuple[str, str], bool] = {}
        for worker in self._workers:
            for source, target, up in worker.health():
                result[source, target] = up and result.get((source, target), True)
        return result
