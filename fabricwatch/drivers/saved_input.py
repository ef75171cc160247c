"""One saved file of a replay, as runs of events that can be merged with other files' by time."""

import math
from collections import deque
from collections.abc import Callable

from fabricwatch import events as e
from fabricwatch.drivers.timeline import Run, Slicer
from fabricwatch.parsing.content import EventReader
from fabricwatch.parsing.forms import DUMP
from fabricwatch.parsing.lines.stamps import Calendar
from fabricwatch.parsing.parser import Tally
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.logs.files import FileReader, Unreadable
from fabricwatch.sources.logs.inflate import Damaged

MAX_LOOKAHEAD = 20_000


class SavedInput:
    def __init__(
        self, reader: FileReader, name: str, tables: Tables, calendar: Calendar, tally: Tally, block: int
    ) -> None:
        self.reader, self.name, self.slicer = reader, name, Slicer()
        self.runs: deque[Run] = deque()
        self.has_begun = False
        self.is_inspector: bool | None = None
        self._events, self._block = EventReader(tables, calendar, name, tally), block
        self._size = reader.size()
        self._postponed = False
        self.on_block: Callable[[], None] = lambda: None

    @property
    def lines(self) -> int:
        return self._events.lines

    def _more(self) -> None:
        try:
            data = self.reader.read(self._block)
            events = self._events.feed(data, final=not data or self._is_exhausted())
        except Damaged as error:
            events = self._events.abandon(str(error))
        except Unreadable as error:
            events = self._events.abandon(error.why)
        self.on_block()
        if not events:
            return
        self._place(events)
        if self.is_inspector is None:
            self.is_inspector = isinstance(events[0], e.Timing)
        if self._events.form is DUMP:
            # Its time is that of its last entry, but it was written when everything else was over.
            self.runs.append(Run(math.inf, events))
        else:
            self.runs += self.slicer.runs(events)

    def _is_exhausted(self) -> bool:
        """Finds the end of a file together with its last block, so that its parser need not wait its turn."""
        if self._size is None or self.reader.offset < self._size:
            return False
        return not self.reader.peek(1) and not self.reader.damage

    def _place(self, events: list[e.Event]) -> None:
        """Adds what the reader knows and the lines do not say."""
        if last_line := self.reader.last_line:
            for event in events:
                event.line = event.line and last_line + 1 - event.line
        if host := self.reader.host:
            for event in events:
                if isinstance(event, (e.Fault, e.Timeout)):
                    event.host = event.host or host

    def upcoming(self, is_outcome: Callable[[e.Event], bool]) -> float | None:
        """Returns the second of the next run, or None at the end."""
        while not self.runs and not self._events.done:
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
            not self.slicer.first
            and not self._events.done
            and sum(len(r.events) for r in self.runs) < MAX_LOOKAHEAD
        ):
            self._more()
        self._postponed = not self.slicer.first
        self.runs = deque(Run(run.second or self.slicer.first // 1, run.events) for run in self.runs)
        return math.inf if self._postponed else self.runs[0].second
