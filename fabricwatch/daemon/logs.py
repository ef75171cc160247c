"""One file system's logs as events, each with the time at which it counts."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fabricwatch.alerting.pages import AFTERMATH
from fabricwatch.config import Config
from fabricwatch.daemon.mounts import Mount, by_mount
from fabricwatch.daemon.workers import STUCK_AFTER, Shared, Worker
from fabricwatch.events import Event, Loss, Timing
from fabricwatch.parsing.content import EventReader
from fabricwatch.parsing.lines.stamps import Calendar
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.logs.tail import Chunk, Claims, Lost, Position, Tailer

SLOW_AFTER = 5  # seconds in one poll
MAX_NAMED = 10  # files in the blind spots, for each kind of trouble
KEPT_READERS = 64  # of files that no running job writes; the others are read on as after a restart
LONGEST_BAR = 1024
# A bar's line does not end until it is next drawn, which may be minutes later.
_DRAWN_BAR = re.compile(rb"\r[^\r\n]*\[[\d:]+[<,][^\r\n]*\] *\Z")
_LOSSES = {
    "truncated": "the file was truncated or removed while its writer may have gone on",
    "skipped": "a part of the log could not be read",
}


class Lines(NamedTuple):
    chunks: list[Chunk]
    positions: list[Position]


@dataclass(slots=True)
class _Stream:
    reader: EventReader
    first_mtime: float
    mtime: float = 0.0
    is_at_line_end: bool = False


class LogWorker(Worker[Lines]):
    """``events`` and the attributes that it sets belong to the main loop."""

    def __init__(
        self,
        mount: Mount,
        tailer: Tailer,
        reader: Callable[[str, float], EventReader],
        interval: float,
        shared: Shared,
    ):
        super().__init__("logs", "", shared)
        self.name = f"logs {', '.join(mount.globs)}"
        self.positions = mount.positions  # of what the engine has been given
        self.sources = {position.path for position in mount.positions}
        self.old: dict[str, float] = {}  # when each file that held old lines was last written
        self.lagging: frozenset[str] = frozenset()
        self.backlog: frozenset[str] = frozenset()
        self.has_unopened = True
        self._globs, self._tailer, self._reader, self._interval = mount.globs, tailer, reader, interval
        self._streams: dict[int, _Stream] = {}
        self._latest: dict[str, EventReader] = {}
        self._unusable: dict[str, str] = {}  # why a dump is of no use, until it is written again
        self._most_streams = 2 * KEPT_READERS
        self._level_at = time.monotonic()
        self._patience = SLOW_AFTER

    def run(self) -> None:
        from fabricwatch.sources.logs.waker import Waker

        self._waker = Waker(self._globs, self._tailer.rescan)
        super().run()

    def close(self) -> None:
        self._waker.close()
        self._tailer.close()

    def poll(self) -> Lines | None:
        chunks = self._tailer.poll(time.monotonic())
        return Lines(chunks, self._tailer.positions()) if chunks else None

    def caught_up(self, began: float) -> None:
        self.lagging, self.backlog = self._tailer.lagging, self._tailer.backlog
        self.has_unopened = self._tailer.has_unopened
        if not self._tailer.behind:
            self._level_at = time.monotonic()
        super().caught_up(began)

    @property
    def is_behind(self) -> bool:
        return self._tailer.behind

    def attend_to(self, sources: frozenset[str]) -> None:
        """Takes in which sources running jobs write."""
        self._tailer.wanted = sources

    def pause(self, took: float) -> float:
        return 0 if self._tailer.behind and not self.error else max(self._interval, min(took, 1))

    def events(self, found: Lines, now: float) -> list[Event]:
        """A new line counts from when it is read, whatever its stamp says. An old one can only go by its stamp."""
        self.positions = found.positions
        events: list[Event] = []
        timings: list[Event] = []
        for chunk in found.chunks:
            try:
                parsed = self._parse(chunk, now)
            except Exception:  # one file's bug must not cost the others their lines
                self._shared.problems.bug()
                self._streams.pop(chunk.stream, None)
                parsed = [skipped(chunk.source, chunk.first_line, now)]
            (timings if parsed and isinstance(parsed[0], Timing) else events).extend(parsed)
            if chunk.lost:
                events.append(skipped(chunk.source, chunk.first_line, now, chunk.lost))
        self.sources = {position.path for position in found.positions} | self._latest.keys()
        self._unusable = {source: why for source, why in self._unusable.items() if source in self.sources}
        # Inspector's files are one to a rank, and its ranks must be seen side by side.
        return events + sorted(timings, key=lambda event: event.time or 0)

    def _open(self, chunk: Chunk, now: float) -> _Stream:
        if len(self._streams) >= self._most_streams:
            self._close_oldest()
        reader = self._reader(chunk.source, now)
        if chunk.offset:
            reader.resume(chunk.first_line)
        if rotated := self._latest.get(chunk.source):
            reader.take_over(rotated)
        self._unusable.pop(chunk.source, None)
        self._streams[chunk.stream], self._latest[chunk.source] = _Stream(reader, chunk.mtime), reader
        return self._streams[chunk.stream]

    def _close_oldest(self) -> None:
        """Lets go of the readers of the files that were written longest ago, since each takes some 30 KB."""
        idle = [
            (stream.mtime, number)
            for number, stream in self._streams.items()
            if stream.is_at_line_end and stream.reader.source not in self._tailer.wanted
        ]
        for _, number in sorted(idle)[:-KEPT_READERS]:
            self._close(number)
        self._most_streams = len(self._streams) + KEPT_READERS

    def _close(self, number: int) -> None:
        reader = self._streams.pop(number).reader
        if self._latest.get(reader.source) is reader:
            del self._latest[reader.source]

    def _parse(self, chunk: Chunk, now: float) -> list[Event]:
        stream = self._streams.get(chunk.stream) or self._open(chunk, now)
        reader, stream.mtime, stream.is_at_line_end = stream.reader, chunk.mtime, chunk.data.endswith(b"\n")
        if chunk.last:
            self._close(chunk.stream)
        reader.calendar.reference = now
        data = chunk.data + b"\r" if _DRAWN_BAR.search(chunk.data[-LONGEST_BAR:]) else chunk.data
        events = reader.feed(data, final=chunk.last)
        if events and isinstance(loss := events[-1], Loss) and loss.reason == "unreadable":
            # The engine would remember it, but a dump that is cut short may yet be completed.
            self._unusable[reader.source] = loss.text
            events.pop()
        # A file that was moved into place is old. One that grows is not, whatever its server's clock says.
        if chunk.backlog or stream.first_mtime == chunk.mtime < now - AFTERMATH:
            self.old[reader.source] = written = min(chunk.mtime, now)
            for event in events:
                event.observed = event.time and min(event.time, written)
        else:
            for event in events:
                event.observed = now
        return events

    def blind_spots(self) -> Iterator[str]:
        yield from super().blind_spots()
        if self.polled:
            unreadable = list((self._unusable | self._tailer.unreadable).items())
            yield from (f"cannot read {path}: {why}" for path, why in unreadable[:MAX_NAMED])
            yield from self._unfollowed()
            if self._tailer.behind and time.monotonic() - self._level_at > STUCK_AFTER:
                yield f"{self.name}: reading is behind, so stalls there are seen late"

    def _unfollowed(self) -> Iterator[str]:
        tailer = self._tailer
        # Checkpoints and compressed rotations are usual beside logs, and are worth a word only without any.
        usual = ("binary", "compressed") if tailer.files else ()
        skipped = [(path, form) for path, form in tailer.skipped.items() if form.kind not in usual]
        yield from (f"{path} is not followed: it is {form.name}" for path, form in skipped[:MAX_NAMED])
        if not (tailer.files or tailer.unreadable or skipped):
            yield f"no file matches {', '.join(self._globs)} yet"

    def health(self) -> Iterator[tuple[str, str, bool]]:
        for kind, target, up in super().health():
            yield kind, target, up and not self._tailer.unreadable


def skipped(source: str, line: int, now: float, how: Lost = "skipped") -> Loss:
    """Makes the event that says that lines of a log may be missing."""
    return Loss(None, None, source, line, how, _LOSSES[how], observed=now)


def log_workers(
    config: Config, tables: Tables, positions: Sequence[Position], exclude: Sequence[Path], shared: Shared
) -> Iterator[LogWorker]:
    def reader(source: str, now: float) -> EventReader:
        return EventReader(tables, Calendar(config.zone, now), source, shared.problems)

    mounts = by_mount(config.run.logs, positions)
    claims = Claims(len(mounts))
    for mount in mounts:
        tailer = Tailer(
            mount.globs, mount.positions, exclude=exclude, problem=shared.problems.problem, claims=claims
        )
        yield LogWorker(mount, tailer, reader, config.run.evaluation_interval / 2, shared)
