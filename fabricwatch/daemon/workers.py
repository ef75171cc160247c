"""Every source is polled in a thread of its own, so that one that hangs delays nothing else."""

import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from fabricwatch.errors import FabricwatchError
from fabricwatch.events import Event, JobEnd
from fabricwatch.sources.ras import RasClient
from fabricwatch.sources.tail import Chunk, Position, Tailer

READ_INTERVAL = 0.25
STUCK_AFTER = 30


class Lines(NamedTuple):
    chunks: list[Chunk]
    positions: list[Position]
    read_at: float


Batch = Lines | list[Event]
Inbox = queue.Queue[Batch]


class Worker(threading.Thread):
    def __init__(self, kind: str, target: str, interval: float, inbox: Inbox, stop: threading.Event) -> None:
        super().__init__(name=f"{kind} {target}".strip(), daemon=True)
        self.kind, self.target = kind, target
        self.error: str | None = None
        self.polled: float | None = None  # monotonic
        self._born = time.monotonic()
        self._interval, self._inbox, self._halt = interval, inbox, stop

    def poll(self) -> Batch | None:
        raise NotImplementedError

    def pause(self, took: float) -> float:
        return max(self._interval - took, 0.01)

    @property
    def trouble(self) -> str | None:
        waited = time.monotonic() - (self.polled or self._born)
        return (
            f"{self.name}: no answer for {waited:.0f} s"
            if waited > STUCK_AFTER + self._interval
            else self.error
        )

    def run(self) -> None:
        while not self._halt.is_set():
            began = time.monotonic()
            try:
                batch, self.error = self.poll(), None
            except FabricwatchError as error:
                batch, self.error = None, str(error)
            took = time.monotonic() - began
            if batch:
                self._inbox.put(batch)
            self.polled = time.monotonic()
            self._halt.wait(self.pause(took))


class Poller(Worker):
    def __init__(
        self, kind: str, target: str, read: Callable[[float], list[Event]], interval: float,
        inbox: Inbox, stop: threading.Event,
    ) -> None:  # fmt: skip
        super().__init__(kind, target, interval, inbox, stop)
        self._read = read

    def poll(self) -> list[Event]:
        events = self._read(now := time.time())
        for event in events:
            event.observed = now
        return events


class RasWorker(Worker):
    def __init__(self, address: str, inbox: Inbox, stop: threading.Event) -> None:
        super().__init__("ras", address, 1, inbox, stop)
        self._client = RasClient(address)
        self.answering = False

    def poll(self) -> list[Event]:
        statuses = self._client.poll(now := time.time())
        events: list[Event] = list(statuses or ())
        if statuses is None and self.answering:
            events = [JobEnd(now, None, self._client.target, 0, "exited", "RAS no longer listens")]
        self.answering = statuses is not None
        for event in events:
            event.observed = now
        return events

    def pause(self, took: float) -> float:
        # A query touches every process of the job, so a large one is asked less often.
        return min(max(1, 4 * took), 10)


class LogWorker(Worker):
    def __init__(self, tailer: Tailer, inbox: Inbox, stop: threading.Event) -> None:
        super().__init__("logs", "", READ_INTERVAL, inbox, stop)
        self.tailer = tailer

    def poll(self) -> Lines | None:
        chunks = self.tailer.poll(time.monotonic())
        return Lines(chunks, self.tailer.positions(), time.time()) if chunks else None

    def pause(self, took: float) -> float:
        return 0 if self.tailer.behind else max(READ_INTERVAL, took)
