"""Standard input as a stream that may be live.

Stamps drive the clock, as in a replay, and time spent waiting for input is added to it. So a saved log
that is piped in gives the result of a replay, and a silent pipe still raises its stall.

An archive, an export or a log with its newest line first is not live, and is replayed like a saved file.
"""

import math
import os
import select
import time
from collections.abc import Callable
from datetime import tzinfo

from fabricwatch.config import Config
from fabricwatch.drivers.replay import STDIN
from fabricwatch.drivers.timeline import JUMP, Emit, Slicer, Timeline
from fabricwatch.engine import Engine
from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.events import Event
from fabricwatch.parsing.content import EventReader
from fabricwatch.parsing.lines.stamps import Calendar
from fabricwatch.parsing.parser import Tally
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.logs.files import FileReader
from fabricwatch.sources.logs.unpack import SAMPLE, needs_unpacking

BLOCK = 1 << 18
TICK = 0.25
LIVE_AFTER = 0.5  # seconds of waiting, after the first event


class Stream:
    """The pipe's logic, without the pipe."""

    def __init__(self, config: Config, tables: Tables, engine: Engine, tally: Tally, emit: Emit, wall: float):
        self._engine, self._emit = engine, emit
        self._reader = EventReader(tables, Calendar(config.zone, wall), STDIN, tally, is_pipe=True)
        self._timeline, self._slicer = Timeline(engine, emit), Slicer()
        self._waited: float | None = None
        self._now = self._tidied = 0.0  # 0 until the stream has shown itself to be live

    def wait(self, seconds: float, wall: float) -> None:
        if self._waited is None:
            return
        self._waited += seconds
        if self._now:
            self._now = max(self._now, self._slicer.latest) + seconds
        elif self._waited >= LIVE_AFTER:
            self._now = self._tidied = self._slicer.latest + seconds if self._slicer.latest else wall
            self._engine.date(STDIN, self._now - seconds)
        if self._now >= self._engine.state.now + TICK:
            self._emit(self._engine.tick(self._now))
        if self._now > self._tidied + 3600:
            self._tidied = self._now
            self._engine.tidy()

    def feed(self, data: bytes) -> None:
        """Takes the next bytes, or none at the end."""
        self._play(self._reader.feed(data, final=not data))
        if not data:
            self._engine.close(STDIN, self._reader.lines)
            self._timeline.finish(max(self._now, self._slicer.latest))

    def _play(self, events: list[Event]) -> None:
        if events and self._waited is None:
            self._waited = 0.0
        if now := self._now:
            for event in events:
                if event.time and now <= event.time < now + JUMP:
                    now = event.time
                elif event.observed is None and not (event.time and now - 2 < event.time < now):
                    event.observed = now
        for run in self._slicer.runs(events):
            self._timeline.play(run)


def follow(
    stream: Stream, descriptor: int, zone: tzinfo | None, replay: Callable[[FileReader], None]
) -> None:
    """Reads a pipe to its end. If its head shows that it cannot be read as it comes, ``replay`` gets all of it."""
    head, is_all = _head(descriptor)
    if head and needs_unpacking(head, zone):
        os.set_blocking(descriptor, True)
        replay(FileReader(STDIN, descriptor, head))
        # Past a limit the rest is of no use, but its writer must not die of a closed pipe.
        while _read(descriptor) != b"":
            pass
    else:
        _follow_live(stream, descriptor, head, is_all)


def _follow_live(stream: Stream, descriptor: int, head: bytes, is_all: bool) -> None:
    if head:
        stream.feed(head)
    if is_all:
        stream.feed(b"")
        return
    while True:
        try:
            began = time.monotonic()
            data = _read(descriptor)
            # Being suspended is no silence of the job's.
            stream.wait(min(time.monotonic() - began, 2 * TICK), time.time())
        except KeyboardInterrupt:
            data = b""  # the verdict so far is still wanted
        if data is not None:
            stream.feed(data)
            if not data:
                return


def _head(descriptor: int) -> tuple[bytes, bool]:
    """Gives the first bytes, with those that follow within a tick or so, and whether the input has ended."""
    head, deadline = b"", math.inf
    try:
        while len(head) < SAMPLE and time.monotonic() < deadline:
            if (data := _read(descriptor)) == b"":
                return head, True
            if data:
                head, deadline = head + data, min(deadline, time.monotonic() + TICK)
    except KeyboardInterrupt:
        return head, True
    return head, False


def _read(descriptor: int) -> bytes | None:
    """Returns the next bytes, or None if nothing came within a tick."""
    try:
        return os.read(descriptor, BLOCK) if select.select([descriptor], [], [], TICK)[0] else None
    except BlockingIOError:
        return None
    except OSError as error:
        raise FabricwatchError(f"cannot read standard input: {reason(error)}") from None
