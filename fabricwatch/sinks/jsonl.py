"""Events as JSON Lines."""

import queue
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec

from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.events import Event

MAX_QUEUED = 64  # batches

encode = msgspec.json.Encoder().encode_lines


def write_events(stream: BinaryIO, events: Sequence[Event]) -> None:
    if events:
        stream.write(encode(events))
        stream.flush()


class EventFile:
    """Appends in a thread of its own, so that a full or hung disk costs events and nothing else."""

    def __init__(self, path: Path, problem: Callable[[str], None]) -> None:
        self._path, self._problem = path, problem
        self.trouble: str | None = None
        try:
            path.open("ab").close()
        except OSError as error:
            raise FabricwatchError(f"cannot write {path}: {reason(error)}") from None
        self._queue: queue.Queue[bytes] = queue.Queue(MAX_QUEUED)
        self._thread = threading.Thread(target=self._work, name="events", daemon=True)
        self._thread.start()

    def write(self, events: Sequence[Event]) -> None:
        try:
            if events:
                self._queue.put_nowait(encode(events))
        except queue.Full:
            self._problem("events_dropped")

    def _work(self) -> None:
        while data := self._queue.get():
            try:
                # Opened for each batch, so that the file can be rotated.
                with self._path.open("ab") as file:
                    file.write(b"\n" * bool(self.trouble) + data)
                self.trouble = None
            except OSError as error:
                self.trouble = f"cannot write {self._path}: {reason(error)}"
                self._problem("events_dropped")

    def close(self, timeout: float) -> None:
        try:
            self._queue.put(b"", timeout=timeout)
        except queue.Full:
            return
        self._thread.join(timeout)
