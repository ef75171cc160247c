"""One saved file of a replay, as runs of events that can be merged with other files' by time."""

import math
from collections import deque
from collections.abc import Callable

from fabricwatch import events as e
from fabricwatch.drivers.timeline import Run, Slicer
from fabricwatch.errors import FabricwatchError
from fabricwatch.parsing.job.flight_recorder import MAX_DUMP_BYTES, looks_like_dump, parse_dump
from fabricwatch.parsing.lines.stamps import Calendar
from fabricwatch.parsing.parser import Parser, Tally
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.logs.files import HEAD, Damaged, FileReader, archive_kind

MAX_LOOKAHEAD = 20_000


class SavedInput:
    def __init__(
        self, reader: FileReader, name: str, tables: Tables, calendar: Calendar, tally: Tally, block: int
    ) -> None:
        self.reader, self.name, self.slicer = reader, name, Slicer()
        self.runs: deque[Run] = deque()
        self.has_begun = False
        self.is_inspector: bool | None = None
        self._parser, self._tally, self._block = Parser(tables, calendar, name, tally), tally, block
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
