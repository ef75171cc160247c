"""Events as JSON Lines."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec

from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.events import Collective, Event, Loss

MAX_QUEUED = 8 << 20  # bytes
RETRY_AFTER = 0.5
GAP = "events were lost before they could be recorded"

encode = msgspec.json.Encoder().encode_lines


def write_events(stream: BinaryIO, events: Sequence[Event]) -> None:
    if events:
        stream.write(encode(events))
        stream.flush()


class EventFile:
    """Appends in a thread of its own, so that a full or hung disk holds nothing up.

    Events wait until they can be written. ``problem`` is told how many there was no room for.
    """

    def __init__(self, path: Path, problem: Callable[[str, int], None]) -> None:
        self._path, self._problem = path, problem
        self._failure: str | None = None
        self._queued = self._done = 0  # bytes; each has one writer
        self._batch = b""  # what is left of the one being written
        self._torn: set[str] = set()  # the sources whose calls were lost, until the file says so
        self.lost = 0
        try:
            path.open("ab").close()
        except OSError as error:
            raise FabricwatchError(f"cannot write {path}: {reason(error)}") from None
        self._queue: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, name="events", daemon=True)
        self._thread.start()

    @property
    def trouble(self) -> str | None:
        if self._queued - self._done >= MAX_QUEUED and not self._failure:
            return f"cannot write {self._path}: it does not keep up"
        return self._failure or (f"events were lost, so {self._path} has a gap" if self.lost else None)

    def write(self, events: Sequence[Event]) -> None:
        if self._queued - self._done >= MAX_QUEUED:
            self._lose(len(events))
            self._torn.update(event.source for event in events if isinstance(event, Collective))
        elif events:
            # Without these, a replay would take the missing calls for a rank that fell behind.
            gaps = [Loss(None, None, source, 0, "torn", GAP) for source in sorted(self._torn)]
            data, self._torn = encode([*gaps, *events]), set()
            self._queued += len(data)
            self._queue.put(data)

    def _lose(self, count: int) -> None:
        self.lost += count
        self._problem("events_dropped", count)

    def _work(self) -> None:
        while batch := self._queue.get():
            self._batch = batch
            while not self._append() and not self._closing.is_set():
                self._closing.wait(RETRY_AFTER)
            if self._batch:
                self._lose(self._batch.count(b"\n"))
            self._done += len(batch)

    def _append(self) -> bool:
        """Writes the batch. Returns false if some of it is left, which then begins with a whole line."""
        data, written = b"\n" * self._ends_mid_line() + self._batch, 0
        try:
            # Opened for each batch, so that the file can be rotated.
            with self._path.open("ab", buffering=0) as file:
                while written < len(data):
                    written += file.write(data[written:])
            self._batch, self._failure = b"", None
        except OSError as error:
            self._failure = f"cannot write {self._path}: {reason(error)}"
            whole = data.rfind(b"\n", 0, written) + 1
            self._batch = data[whole:].lstrip(b"\n")
            with contextlib.suppress(OSError):
                if written > whole:
                    os.truncate(self._path, self._path.stat().st_size - (written - whole))
        return not self._batch

    def _ends_mid_line(self) -> bool:
        """As a kill or a full disk leaves it."""
        if (self._done and not self._failure) or not self._path.is_file():
            return False
        try:
            with self._path.open("rb") as file:
                file.seek(-1, os.SEEK_END)
                return file.read(1) != b"\n"
        except OSError:  # empty, or only writable
            return False

    def close(self, timeout: float) -> None:
        """Makes one last attempt at what still waits."""
        self._closing.set()
        self._queue.put(b"")
        self._thread.join(timeout)
