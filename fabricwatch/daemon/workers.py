"""Every source is polled in a thread of its own, so that one that hangs delays nothing else.

A worker waits until the main loop has taken its batch, which bounds the inbox at one batch for each.
"""

import contextlib
import queue
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

from fabricwatch.daemon.pod_pids import PodPids
from fabricwatch.daemon.problems import Problems
from fabricwatch.errors import FabricwatchError
from fabricwatch.events import Event, JobEnd
from fabricwatch.sources.node.ras import RasClient

STUCK_AFTER = 30
LONGEST_BACK_OFF = 120
BROKEN_AFTER = 3  # internal errors in a row

T = TypeVar("T")


class Batch(NamedTuple):
    events: Callable[[float], list[Event]]  # takes the wall time of the read; runs in the main loop
    read_at: float  # monotonic, since the wall clock may jump while the batch waits
    taken: threading.Event


class Shared(NamedTuple):
    inbox: queue.SimpleQueue[Batch]
    stop: threading.Event
    problems: Problems
    pods: PodPids  # for the main loop alone


class Worker(threading.Thread, Generic[T]):
    def __init__(self, kind: str, target: str, shared: Shared, patience: float = 0) -> None:
        super().__init__(name=f"{kind} {target}".strip(), daemon=True)
        self.kind, self.target = kind, target
        self.error: str | None = None
        self.polled = False
        self.failures = 0  # in a row
        self.delay = 0.0  # before the first poll
        self.read_until = float("-inf")  # monotonic: the engine has all that there was to read then
        self._shared, self._patience = shared, patience + STUCK_AFTER
        self._busy_since: float | None = None
        self._bugs = 0

    def poll(self) -> T | None:
        raise NotImplementedError

    def events(self, found: T, now: float) -> list[Event]:
        raise NotImplementedError

    def pause(self, took: float) -> float:
        raise NotImplementedError

    def close(self) -> None:
        pass

    def blind_spots(self) -> Iterator[str]:
        yield from filter(None, [self.trouble])

    def health(self) -> Iterator[tuple[str, str, bool]]:
        """Source, target and whether it is up. Nothing while that is not known yet."""
        if self.polled or self.trouble:
            yield self.kind, self.target, not self.trouble

    @property
    def busy_for(self) -> float:
        since = self._busy_since
        return 0 if since is None else time.monotonic() - since

    @property
    def dead(self) -> bool:
        return not self.is_alive() or self._bugs >= BROKEN_AFTER

    @property
    def trouble(self) -> str | None:
        if not self.is_alive():
            return f"{self.name} has stopped"
        if self.busy_for > self._patience:
            return f"{self.name}: no answer for over {self._patience:.0f} s"
        return self.error

    def run(self) -> None:
        self._shared.stop.wait(self.delay)
        while not self._shared.stop.is_set():
            began = time.monotonic()
            self._once(began)
            self._shared.stop.wait(self.pause(time.monotonic() - began))
        with contextlib.suppress(Exception):
            self.close()

    def _once(self, began: float) -> None:
        self._busy_since, found = began, None
        try:
            found, self.error, self._bugs = self.poll(), None, 0
        except FabricwatchError as error:
            self.error = str(error) if self.target and self.target in str(error) else f"{self.name}: {error}"
            self._bugs = 0
            self._shared.problems.problem("poll_failed")
        except Exception as error:
            self.error, self._bugs = f"{self.name}: internal error ({type(error).__name__})", self._bugs + 1
            self._shared.problems.bug()
        self._busy_since, self.polled = None, True
        self.failures = self.failures + 1 if self.error else 0
        if found:
            batch = Batch(lambda now: self.events(found, now), time.monotonic(), threading.Event())
            self._shared.inbox.put(batch)
            while not batch.taken.wait(0.2):
                if self._shared.stop.is_set():
                    return
        if not self.error:
            self.caught_up(began)

    def caught_up(self, began: float) -> None:
        self.read_until = began


class Poller(Worker[list[Event]]):
    def __init__(
        self, kind: str, target: str, read: Callable[[float], list[Event]], interval: float, shared: Shared,
        *, close: Callable[[], None] | None = None, deadline: float = 0, back_off: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(kind, target, shared, deadline)
        self._read, self._close, self._interval, self._back_off = read, close, interval, back_off

    def poll(self) -> list[Event]:
        return self._read(time.time())

    def events(self, found: list[Event], now: float) -> list[Event]:
        for event in found:
            event.observed = now
        return found

    def pause(self, took: float) -> float:
        if self.failures and self._back_off:
            longest = min(self._interval * 2 ** min(self.failures, 16), LONGEST_BACK_OFF)
            return max(self._interval, random.uniform(longest / 2, longest))
        # A source that is slow to answer is not asked again at once.
        return max(self._interval - took, min(took, self._interval) / 4)

    def close(self) -> None:
        if self._close:
            self._close()


class RasWorker(Poller):
    def __init__(self, address: str, interval: float, shared: Shared) -> None:
        self._client = RasClient(address)
        super().__init__("ras", address, self._ask, interval, shared)
        self.source = self._client.target
        self.answering = False

    def _ask(self, now: float) -> list[Event]:
        statuses = self._client.poll(now)
        ended, self.answering = self.answering and statuses is None, statuses is not None
        if ended:
            return [JobEnd(now, None, self.source, 0, "exited", "RAS no longer listens")]
        return list(statuses or ())

    def pause(self, took: float) -> float:
        # A query touches every process of the job, so a large one is asked less often.
        return min(max(self._interval, 4 * took), 10)

    def blind_spots(self) -> Iterator[str]:
        yield from super().blind_spots()
        if self.polled and not self.answering and not self.error:
            yield f"nothing listens at {self.source}: no job runs, or its NCCL is older than 2.24"
