"""The daemon's worker for the probe's files."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from fabricwatch.daemon.workers import Poller, Shared
from fabricwatch.events import Event, Probe, Timing
from fabricwatch.sources.node.probe import ProbeFolder, mark_unread
from fabricwatch.state.job import Job

INTERVAL = 1


def forget_conditions(jobs: Iterable[Job]) -> list[Probe]:
    """Returns the stored samples, which prove nothing until their files have been read again."""
    samples = [process.probe for job in jobs for process in job.processes.values() if process.probe]
    for sample in samples:
        if sample.condition != "gone":
            mark_unread(sample)
    return samples


def dated(events: list[Event], now: float) -> list[Event]:
    """Dates each timing by its own stamp, which is of this host's clock, so that a batch keeps its calls' rhythm."""
    for event in events:
        event.observed = min(event.time or now, now) if isinstance(event, Timing) else now
    return events


class ProbeWorker(Poller):
    def __init__(self, folder: Path, stored: Iterable[Probe], shared: Shared) -> None:
        self._folder = ProbeFolder(folder, {sample.source: sample.line for sample in stored})
        super().__init__("probe", str(folder), self._look, INTERVAL, shared, close=self._folder.close)

    def _look(self, now: float) -> list[Event]:
        lost, events = self._folder.lost, self._folder.poll(now)
        if self._folder.lost > lost:
            self._shared.problems.problem("probe_record_lost", self._folder.lost - lost)
        return events

    def events(self, found: list[Event], now: float) -> list[Event]:
        return dated(found, now)

    def blind_spots(self) -> Iterator[str]:
        yield from super().blind_spots()
        yield from self._folder.blind_spots()
