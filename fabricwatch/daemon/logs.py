"""One file system's logs as events, each with the time at which it counts."""

import codecs
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fabricwatch.config import Config
from fabricwatch.daemon.mounts import Mount, by_mount
from fabricwatch.daemon.workers import STUCK_AFTER, Shared, Worker
from fabricwatch.engine import AFTERMATH
from fabricwatch.events import Event
from fabricwatch.parsing.lines.stamps import Calendar
from fabricwatch.parsing.parser import Parser
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.logs.tail import Chunk, Claims, Position, Tailer

READ_INTERVAL = 0.25
SLOW_AFTER = 5  # seconds in one poll


class Lines(NamedTuple):
    chunks: list[Chunk]
    positions: list[Position]


class _Stream(NamedTuple):
    parser: Parser
    first_mtime: float


class LogWorker(Worker[Lines]):
    """``events`` and the attributes that it sets belong to the main loop."""

    def __init__(self, mount: Mount, tailer: Tailer, parser: Callable[[str, float], Parser], shared: Shared):
        super().__init__("logs", "", shared)
        self.name = f"logs {', '.join(mount.globs)}"
        self.positions = mount.positions  # of what the engine has been given
        self.sources = {position.path for position in mount.positions}
        self.old: dict[str, float] = {}  # when each file that held old lines was last written
        self.lagging: frozenset[str] = frozenset()
        self.in_backlog = True
        self._globs, self._tailer, self._parser = mount.globs, tailer, parser
        self._streams: dict[int, _Stream] = {}
        self._latest: dict[str, Parser] = {}
        self._read_backlog = False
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
        self._read_backlog = any(chunk.backlog for chunk in chunks)
        return Lines(chunks, self._tailer.positions()) if chunks else None

    def caught_up(self, began: float) -> None:
        self.lagging = self._tailer.lagging
        self.in_backlog = self._read_backlog and self._tailer.behind
        if not self._tailer.behind:
            self._level_at = time.monotonic()
        super().caught_up(began)

    def pause(self, took: float) -> float:
        return 0 if self._tailer.behind and not self.error else max(READ_INTERVAL, min(took, 1))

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
                continue
            (timings if chunk.data.startswith(b'{"header"') else events).extend(parsed)
        self.sources = {position.path for position in found.positions} | self._latest.keys()
        # Inspector's files are one to a rank, and its ranks must be seen side by side.
        return events + sorted(timings, key=lambda event: event.time or 0)

    def _parse(self, chunk: Chunk, now: float) -> list[Event]:
        data = chunk.data
        if chunk.stream not in self._streams:
            parser = self._parser(chunk.source, now)
            if rotated := self._latest.get(chunk.source):
                parser.take_over(rotated)
            self._streams[chunk.stream], self._latest[chunk.source] = _Stream(parser, chunk.mtime), parser
            # The tailer drops NULs, which leaves UTF-16 as ASCII.
            data = data.removeprefix(codecs.BOM_UTF16_LE).removeprefix(codecs.BOM_UTF16_BE)
        parser, first_mtime = self._streams[chunk.stream]
        if chunk.last:
            del self._streams[chunk.stream]
            if self._latest.get(parser.source) is parser:
                del self._latest[parser.source]
        parser.line, parser.calendar.reference = chunk.first_line, now
        events = parser.feed(data, final=chunk.last)
        # A file that was moved into place is old. One that grows is not, whatever its server's clock says.
        if chunk.backlog or first_mtime == chunk.mtime < now - AFTERMATH:
            self.old[parser.source] = written = min(chunk.mtime, now)
            for event in events:
                event.observed = event.time and min(event.time, written)
        else:
            for event in events:
                event.observed = now
        return events

    def blind_spots(self) -> Iterator[str]:
        yield from super().blind_spots()
        if self.polled:
            yield from (
                f"cannot read {path}: {why}" for path, why in list(self._tailer.unreadable.items())[:10]
            )
            if not self._tailer.files and not self._tailer.unreadable:
                yield f"no file matches {', '.join(self._globs)} yet"
            if self._tailer.behind and time.monotonic() - self._level_at > STUCK_AFTER:
                yield f"{self.name}: reading is behind, so stalls there are seen late"

    def health(self) -> Iterator[tuple[str, str, bool]]:
        for kind, target, up in super().health():
            yield kind, target, up and not self._tailer.unreadable


def log_workers(
    config: Config, tables: Tables, positions: Sequence[Position], exclude: Sequence[Path], shared: Shared
) -> Iterator[LogWorker]:
    def parser(source: str, now: float) -> Parser:
        return Parser(tables, Calendar(config.zone, now), source, shared.problems)

    mounts = by_mount(config.run.logs, positions)
    claims = Claims(len(mounts))
    for mount in mounts:
        tailer = Tailer(
            mount.globs, mount.positions, exclude=exclude, problem=shared.problems.problem, claims=claims
        )
        yield LogWorker(mount, tailer, parser, shared)
