"""Saved files, merged by event time in a stream."""

import heapq
import math
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path

from fabricwatch import events as e
from fabricwatch.config import Config
from fabricwatch.drivers.progress_bar import progress_bar
from fabricwatch.drivers.timeline import Emit, Run, Slicer, Timeline
from fabricwatch.engine import Engine
from fabricwatch.errors import FabricwatchError
from fabricwatch.parsing.job.flight_recorder import MAX_DUMP_BYTES, looks_like_dump, parse_dump
from fabricwatch.parsing.lines.stamps import Calendar, first_full_stamp
from fabricwatch.parsing.parser import Parser, Tally
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.logs.files import HEAD, Damaged, FileReader, archive_kind, expand
from fabricwatch.sources.node.saved_sysfs import saved_readers

BUFFERED = 16 << 20  # over all files
BLOCK = 1 << 16  # its events still fit the processor's cache; four times as much is a quarter slower
MAX_LOOKAHEAD = 20_000
UNSEEN_GAP = 60
STDIN = "<stdin>"
_TIME = attrgetter("time")


class _Input:
    def __init__(self, reader: FileReader, name: str, parser: Parser, tally: Tally, block: int) -> None:
        self.reader, self.name, self.slicer = reader, name, Slicer()
        self.runs: deque[Run] = deque()
        self.has_begun = False
        self.is_inspector: bool | None = None
        self._parser, self._tally, self._block = parser, tally, block
        self._done = self._postponed = False
        self.on_block: Callable[[], None] = lambda: None

    def open(self, named: bool) -> None:
        head = self.reader.peek(HEAD)
        if kind := archive_kind(head):
            if named:
                raise FabricwatchError(f"{self.name} is {kind} data: unpack it first (gzip is read as it is)")
            self._skip(f"{kind} data")
        elif looks_like_dump(head):
            self._read_dump()

    def _skip(self, why: str) -> None:
        self._done = True
        self._tally.problem("unreadable_file")
        self.runs.append(Run(self.slicer.second, [e.Loss(None, None, self.name, 0, "unreadable", why)]))

    def _read_dump(self) -> None:
        data = bytearray()
        try:
            while len(data) <= MAX_DUMP_BYTES and (block := self.reader.read(1 << 20)):
                data += block
            events = parse_dump(bytes(data), self.name)
        except (Damaged, ValueError) as error:
            self._skip(str(error))
            return
        self._done = True
        self._tally.recognised += 1
        # Its time is that of its last entry, but it was written when everything else was over.
        self.runs.append(Run(math.inf, list(events)))

    def _more(self) -> None:
        damage = None
        try:
            data = self.reader.read(self._block)
        except Damaged as error:
            data, damage = b"", error
        self._done = not data
        self.on_block()
        events = self._parser.feed(data, final=not data)
        if events and self.is_inspector is None:
            self.is_inspector = isinstance(events[0], e.Timing)
        self.runs += self.slicer.runs(events)
        if damage:
            self._skip(f"the rest, since {damage}")

    def upcoming(self, is_outcome: Callable[[e.Event], bool]) -> float | None:
        """The second of the next run."""
        while not self.runs and not self._done:
            self._more()
        if not self.runs:
            return None
        second, events = self.runs[0]
        if self._postponed:
            return math.inf
        if (
            second
            or (cut := next((at for at, event in enumerate(events) if is_outcome(event)), None)) is None
        ):
            return second
        if cut:
            self.runs[0] = Run(0, events[cut:])
            self.runs.appendleft(Run(0, events[:cut]))
            return 0
        # How a job ended must not come before what other files say about its course.
        while (
            not self.slicer.first and not self._done and sum(len(r.events) for r in self.runs) < MAX_LOOKAHEAD
        ):
            self._more()
        self._postponed = not self.slicer.first
        self.runs = deque(Run(run.second or self.slicer.first // 1, run.events) for run in self.runs)
        return math.inf if self._postponed else self.runs[0].second


class Replay:
    def __init__(self, config: Config, tables: Tables, engine: Engine, tally: Tally) -> None:
        self._config, self._tables, self._engine, self._tally = config, tables, engine, tally
        self.inputs: list[_Input] = []

    def open(self, paths: Sequence[Path], stdin: bool = False) -> None:
        readers = saved_readers(expand(paths), self._tables.counters)
        readers += [(FileReader(STDIN, 0), STDIN, True)] if stdin else []
        calendar = Calendar(self._config.zone, self._reference([reader for reader, _, _ in readers]))
        block = min(max(BUFFERED // max(len(readers), 1), HEAD), BLOCK)
        for reader, name, named in readers:
            parser = Parser(self._tables, calendar, name, self._tally)
            self.inputs.append(_Input(reader, name, parser, self._tally, block))
            self.inputs[-1].open(named)

    def _reference(self, readers: list[FileReader]) -> float:
        """Stamps without a year take it from another file's, or else from when they were written."""
        for reader in readers[:: max(1, len(readers) // 64)]:
            if found := first_full_stamp(reader.peek(4 * HEAD).decode(errors="replace"), self._config.zone):
                return found + 180 * 86400
        written = [os.path.getmtime(reader.path) for reader in readers[:64] if os.path.isfile(reader.path)]
        return max(written, default=time.time())

    def _is_outcome(self, event: e.Event) -> bool:
        if isinstance(event, e.Fault):
            return event.name in self._tables.signature and self._tables.signature[event.name].role != "hint"
        return isinstance(event, (e.Timeout, e.JobEnd, e.GroupStatus))

    def run(self, emit: Emit) -> None:
        with progress_bar([source.reader for source in self.inputs]) as advance:
            for source in self.inputs:
                source.on_block = advance
            self._merge(emit)

    def _merge(self, emit: Emit) -> None:
        timeline, clock = Timeline(self._engine, emit), 0.0
        # One stream is in the right order as it is.
        is_outcome = self._is_outcome if len(self.inputs) > 1 else lambda _: False
        upcoming = ((source.upcoming(is_outcome), index) for index, source in enumerate(self.inputs))
        heap = [(second, index) for second, index in upcoming if second is not None]
        heapq.heapify(heap)
        while heap:
            second, index = heap[0]
            source = self.inputs[index]
            events = source.runs.popleft().events
            if second == math.inf:
                timeline.flush()
                second = clock
            elif second and not source.has_begun:
                source.has_begun = True
                # A file that starts much later is another job's, unless it tells how this one ended.
                unseen = clock and second > clock + UNSEEN_GAP and not any(map(self._is_outcome, events[:1]))
                timeline.advance(second, bool(unseen))
            clock = max(clock, second)
            timeline.play(Run(second, events), bool(source.is_inspector) and all(map(_TIME, events)))
            if (following := source.upcoming(is_outcome)) is None:
                heapq.heappop(heap)
            else:
                heapq.heapreplace(heap, (following, index))
        timeline.finish(max((source.slicer.latest for source in self.inputs), default=0))

    def blind_spots(self) -> list[str]:
        """A trainer's log that overlaps nothing else is usually in another zone."""
        views = {name: view for job in self._engine.state.jobs.values() for name, view in job.sources.items()}
        timed = [source for source in self.inputs if source.slicer.first]
        spots = []
        for source in [s for s in timed if (view := views.get(s.name)) and view.steps and not view.processes][
            :8
        ]:
            own = source.slicer
            others = (other.slicer for other in timed if other is not source)
            gap = min(
                (max(other.first - own.latest, own.first - other.latest) for other in others), default=0
            )
            if 600 < gap < 27 * 3600:
                spots.append(
                    f"{source.name} is {gap / 3600:.1f} h away from every other file: check --timezone"
                )
        return spots
