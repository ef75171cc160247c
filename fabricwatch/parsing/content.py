"""Turns any one file's bytes into events: a log line by line, a dump, a trace or a probe's file as a whole.

Replays, pipes and the sidecar all read through this. A live log cannot wait until its head is complete, so
bytes that look like text so far are parsed at once, and kept in case they turn out to begin a dump.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

from fabricwatch.events import Event, Loss
from fabricwatch.parsing.forms import BINARY, DUMP, HEAD, PROBE, TEXT, TRACE, Form, form_of
from fabricwatch.parsing.job import probe_file
from fabricwatch.parsing.job.flight_recorder import MAX_DUMP_BYTES, parse_dump
from fabricwatch.parsing.job.traces import Trace
from fabricwatch.parsing.lines.stamps import Calendar
from fabricwatch.parsing.parser import Parser, Tally
from fabricwatch.parsing.tables import Tables


class EventReader:
    def __init__(
        self, tables: Tables, calendar: Calendar, source: str, tally: Tally, *, is_pipe: bool = False,
        is_saved: bool = False, in_batches: bool = False,
    ) -> None:  # fmt: skip
        """``is_saved`` says that all ranks' files are merged by time, without which a dump's timings are of no use."""
        self.source, self.calendar = source, calendar
        self.form: Form | None = None  # None until enough has been read to tell
        self.done = False  # whether further bytes would be ignored
        self._tally, self._is_pipe = tally, is_pipe
        self._tables, self._is_saved, self._in_batches = tables, is_saved, in_batches
        self.lines = 0  # the number of the line that has been reached
        self._held = bytearray()
        self._parsed = 0  # how much of what is held the parser has had

    @cached_property
    def _parser(self) -> Parser:
        """Exists only while the file is being read, since a tree has thousands of small ones."""
        return Parser(self._tables, self.calendar, self.source, self._tally, self._in_batches)

    @cached_property
    def _trace(self) -> Trace:
        return Trace(self.source)

    def resume(self, line: int) -> None:
        """Says that the bytes to come are the middle of a log, from this line on."""
        self.form, self._parser.line = TEXT, line

    def take_over(self, rotated: "EventReader") -> None:
        """Continues the records that were cut when the file of that reader was rotated away."""
        self._parser.take_over(rotated._parser)

    def feed(self, data: bytes, final: bool = False) -> list[Event]:
        """Gives the events that these bytes complete."""
        if self.done:
            return []
        self.done = final
        if self.form is TEXT:
            return self._parse(data, final)
        self._held += data
        form = self.form or form_of(bytes(self._held[:HEAD]))
        if form is BINARY and self._is_pipe:
            form = TEXT  # a job that has printed junk must still be watched
        if final or len(self._held) >= HEAD:
            self.form = form
        if form is TEXT:
            return self._parse_held(final)
        if self.form is DUMP:
            return self._parse_whole(partial(parse_dump, with_timings=self._is_saved), MAX_DUMP_BYTES, final)
        if self.form is TRACE:
            return self._parse_trace(final)
        if self.form is PROBE:
            return self._parse_whole(probe_file.parse_probe_file, probe_file.SIZE, final)
        return self._skip(form.name) if self.form else []

    def abandon(self, why: str) -> list[Event]:
        """Ends a file whose rest cannot be read. The lines before the damage stand."""
        if self.done:
            return []
        if not self.form and not self._held:
            return self._skip(why)
        if (self.form or form_of(bytes(self._held))) is not TEXT:
            return self._skip(why)
        return self.feed(b"", final=True) + self._skip(f"the rest, since {why}")

    def _parse_held(self, final: bool) -> list[Event]:
        new, self._parsed = bytes(self._held[self._parsed :]), len(self._held)
        if self.form:
            self._held = bytearray()
        return self._parse(new, final)

    def _parse(self, data: bytes, final: bool) -> list[Event]:
        events = self._parser.feed(data, final)
        self.lines = self._parser.line
        if final:
            del self._parser
        return events

    def _parse_whole(
        self, parse: Callable[[bytes, str], Sequence[Event]], most: int, final: bool
    ) -> list[Event]:
        if not final and len(self._held) <= most:
            return []
        data, self._held, self.done = bytes(self._held), bytearray(), True
        try:
            events = parse(data, self.source)
        except ValueError as error:
            return self._skip(str(error))
        self._tally.recognised += 1
        return list(events)

    def _parse_trace(self, final: bool) -> list[Event]:
        data, self._held = bytes(self._held), bytearray()
        try:
            self._trace.feed(data)
            if not final:
                return []
            events = self._trace.close()
            self._tally.recognised += 1
        except ValueError as error:
            events = self._skip(str(error))
        del self._trace
        return events

    def _skip(self, why: str) -> list[Event]:
        self._held, self.done = bytearray(), True
        self._tally.problem("unreadable")
        return [Loss(None, None, self.source, 0, "unreadable", why)]
