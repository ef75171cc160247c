"""The tailer's chunks as events, each with the time at which it counts."""

from fabricwatch.config import Config
from fabricwatch.daemon.workers import Lines
from fabricwatch.engine import AFTERMATH
from fabricwatch.events import Event
from fabricwatch.parsing.parser import Parser, Tally
from fabricwatch.parsing.stamps import Calendar
from fabricwatch.parsing.tables import Tables


class Logs:
    def __init__(self, config: Config, tables: Tables, tally: Tally) -> None:
        self._zone, self._tables, self._tally = config.zone, tables, tally
        self._parsers: dict[int, Parser] = {}

    def events(self, lines: Lines) -> tuple[list[Event], dict[str, float]]:
        """Also when each file that held old lines was last written.

        A new line counts from when it is read, whatever its stamp says. An old one can only go by its stamp.
        """
        events: list[Event] = []
        timings: list[Event] = []
        old: dict[str, float] = {}
        now = lines.read_at
        for chunk in lines.chunks:
            if chunk.stream not in self._parsers:
                self._parsers[chunk.stream] = Parser(
                    self._tables, Calendar(self._zone, now), chunk.source, self._tally
                )
            parser = self._parsers.pop(chunk.stream) if chunk.last else self._parsers[chunk.stream]
            parser.line = chunk.first_line
            parser.calendar.reference = now
            found = parser.feed(chunk.data, final=chunk.last)
            if chunk.backlog or chunk.mtime < now - AFTERMATH:
                old[parser.source] = written = min(chunk.mtime, now)
                for event in found:
                    event.observed = event.time and min(event.time, written)
            else:
                for event in found:
                    event.observed = now
            (timings if chunk.data.startswith(b'{"header"') else events).extend(found)
        # Inspector's files are one to a rank, and its ranks must be seen side by side.
        return events + sorted(timings, key=lambda event: event.time or 0), old
