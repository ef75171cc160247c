"""Events as JSON Lines."""

import os
import queue
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec

from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.events import Event

MAX_QUEUED = 8 << 20  # bytes

encode = msgspec.json.Encoder().encode_lines


def write_events(stream: BinaryIO, events: Sequence[Event]) -> None:
    if events:
        stream.write(encode(events))
        stream.flush()


class EventFile:
    """Appends in a thread of its own, so that a full or hung disk costs events and nothing else.

    ``problem`` is told how many events were lost.
    """

    def __init__(self, path: Path, problem: Callable[[str, int], None]) -> None:
        self._path, self._problem = path, problem
        self._failure: str | None = None
        self._queued = self._done = 0  # bytes; each has one writer
        try:
            path.open("ab").close()
        except OSError as error:
            raise FabricwatchError(f"cannot write {path}: {reason(error)}") from None
        self._queue: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="events", daemon=True)
        self._thread.start()

    @property
    def trouble(self) -> str | None:
        full = self._queued - self._done >= MAX_QUEUED
        return f"cannot write {self._path}: it does not keep up" if full else self._failure

    def write(self, events: Sequence[Event]) -> None:
        if self._queued - self._done >= MAX_QUEUED:
            self._problem("events_dropped", len(events))
        elif data := encode(events):
            self._queued += len(data)
            self._queue.put(data)

    def _work(self) -> None:
        while data := self._queue.get():
            try:
                self._append(data)
                self._failure = None
            except OSError as error:
                self._failure = f"cannot write {self._path}: {reason(error)}"
                self._problem("events_dropped", data.count(b"\n"))
            self._done += len(data)

    def _append(self, data: bytes) -> None:
        # Opened for each batch, so that the file can be rotated.
        with self._path.open("ab") as file:
            file.write(b"\n" + data if self._ends_mid_line() else data)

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
        self._queue.put(b"")
        self._thread.join(timeout)
