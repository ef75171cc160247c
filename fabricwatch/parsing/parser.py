"""One source's bytes as events. The format is recognised line by line, so sources can be mixed.

The general path offers a line to every parser. Nearly every line of a large log is like an earlier one,
and takes a short path that the general one has prepared:

- a COLL record (``job/calls.py``),
- another record of a known process (``job/repeats.py``),
- a line that differs from an earlier one only in its digits (the same, and ``job/routines.py``). If it may
  belong to a traceback or be a fault, only the tracebacks and the tables see it. Where such lines follow each
  other, what they share is worked out once.

Inspector's records, and runs of whole records in a container runtime's file, are read directly. A short
path gives the events that the general one would, and is closed while another parser waits for more lines.
"""

import math
from collections.abc import Iterable

from fabricwatch.events import Collective, Event, Loss
from fabricwatch.parsing.documents import Documents
from fabricwatch.parsing.job.calls import Calls
from fabricwatch.parsing.job.inspector import parse_record, parse_records
from fabricwatch.parsing.job.messages import MAX_MESSAGE, Messages
from fabricwatch.parsing.job.repeats import Repeats
from fabricwatch.parsing.job.routines import SEEN, Routine, routines_of
from fabricwatch.parsing.lines.framing import Framer
from fabricwatch.parsing.lines.json_text import TOO_DEEP
from fabricwatch.parsing.lines.stamps import Calendar, Stamps
from fabricwatch.parsing.lines.wrappers import (
    Unwrapped,
    Wrappers,
    WrapperStamps,
    docker_records,
    is_wrapped,
    whole_records,
    without_kubectl,
)
from fabricwatch.parsing.tables import Tables
from fabricwatch.parsing.tool_output import FabricFormats
from fabricwatch.parsing.word_index import ZEROS

WORTH_FOLLOWING = 4  # lines of one shape, after which more are likely enough to prepare for


class Tally:
    """What was read, and what was lost."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.lines = 0
        self.recognised = 0
        self.problems: dict[str, int] = {}
        self.first_bad: str | None = None

    def problem(self, reason: str) -> None:
        self.problems[reason] = self.problems.get(reason, 0) + 1

    def add(self, other: "Tally") -> None:
        self.lines += other.lines
        self.recognised += other.recognised
        self.first_bad = self.first_bad or other.first_bad
        for reason, count in other.problems.items():
            self.problems[reason] = self.problems.get(reason, 0) + count


class Parser:
    def __init__(
        self, tables: Tables, calendar: Calendar, source: str, tally: Tally, in_batches: bool = False
    ) -> None:
        """``in_batches`` allows one event for many COLL records, which only the engine can read."""
        self.line, self.calendar = 1, calendar
        self.source, self._tally = source, tally
        self._framer = Framer(tally.problem)
        self._stamps = Stamps(calendar)
        self._wrappers = Wrappers()
        self._fabric = FabricFormats(tables, source, self._stamps)
        self._documents = Documents(self._fabric, self._stamps, source, tally.problem)
        self._messages = Messages(tables, self._stamps, source, tally.problem)
        self._routines = routines_of(tables)
        self._repeats = Repeats(self._messages, self._routines, self._stamps, source)
        self._calls = Calls(source, calendar.seconds, None, in_batches)
        self._outer = WrapperStamps(self._stamps)
        self._wrapped_calls = Calls(source, {}, self._outer, in_batches)
        self._mid_line = False
        # The first lines at which the short paths are open: for records, for routine lines, and for those without
        # asking whether they go on with a traceback.
        self._ready_at: float = 0
        self._routine_at: float = 0
        self._calm_at: float = 0

    def feed(self, data: bytes, final: bool = False) -> list[Event]:
        events: list[Event] = []
        text = self._framer.feed(data, final)
        first, self.line = (
            self.line,
            self._block(text.replace("\r\n", "\n") if "\r" in text else text, events),
        )
        self._mid_line = not text.endswith("\n") if text else self._mid_line
        self._tally.lines += self.line - first + (final and self._mid_line)
        if final:
            for unwrapped in self._wrappers.close():
                self._unwrapped(unwrapped, self.line - 1, events)
            if self._documents.open:
                self._close_document(events)
            events += self._messages.close() + self._fabric.close()
        return events

    def take_over(self, rotated: "Parser") -> None:
        """A container runtime can begin a record in one file and end it in the next."""
        self._wrappers.partial, rotated._wrappers.partial = rotated._wrappers.partial, {}

    def _block(self, text: str, events: list[Event]) -> int:
        """Reads whole lines, and returns the number of the line at their end."""
        number = self.line
        may_be_records = text.startswith('{"header"') and number >= self._ready_at and "\r" not in text
        if may_be_records and (timings := parse_records(text, self.source, number)):
            events += timings
            self._tally.recognised += len(timings)
            return number + len(timings)
        if self._mid_line or not is_wrapped(text):
            return self._text(self._calls, text, number, events)
        if not self._wrappers.partial and (whole := docker_records(text)):
            return self._run(*whole, number, events)
        *lines, last = text.split("\n")
        stamps, inner = whole_records(lines)
        start = 0
        for end in [*(at for at, each in enumerate(inner) if not each), len(lines)]:
            # A whole record may be the end of one that came in parts.
            while start < end and self._wrappers.partial:
                self._lines(lines[start], number + start, events)
                start += 1
            if start < end:
                self._run(stamps[start:end], "".join(inner[start:end]), number + start, events)
            self._lines(lines[end] if end < len(lines) else last, number + end, events)
            start = end + 1
        return number + len(lines)

    def _run(self, stamps: list[str], text: str, number: int, events: list[Event]) -> int:
        """Reads the text of records that were one line each."""
        self._outer.first, self._outer.texts = number, stamps
        text = self._framer.clean(text)
        number = self._text(
            self._wrapped_calls, text.replace("\r\n", "\n") if "\r" in text else text, number, events
        )
        self._outer.texts = ()
        return number

    def _text(self, calls: Calls, text: str, number: int, events: list[Event]) -> int:
        number, cached = calls.read(text, number, number >= self._ready_at, self._lines, events)
        self._tally.recognised += cached
        return number

    def _lines(self, text: str, first: int, events: list[Event]) -> tuple[int, bool]:
        """Reads lines. Returns the number of the last, and whether a record after it can take a short path."""
        lines = text.split("\n")
        numbered: Iterable[tuple[int, str]] = enumerate(lines, first)
        if "\r" in text:
            numbered = [(number, piece) for number, line in numbered for piece in line.split("\r")]
        self._each(numbered, events)
        return first + len(lines) - 1, first + len(lines) >= self._ready_at

    def _each(self, lines: Iterable[tuple[int, str]], events: list[Event]) -> None:
        """Reads each line by a short path, or else by the general one."""
        messages, tally, routine_of = self._messages, self._tally, self._routines.by_shape.get
        repeats, outer = self._repeats, self._outer.stamp if self._outer.texts else None
        # Quick trainers print one shape line after line. After a few, a follower reads the rest.
        latest, since, shape, follow = None, 0, b"", None
        for number, line in lines:
            if follow:
                if line.encode().translate(ZEROS) == shape and (event := follow(line, number)):
                    events.append(event)
                    tally.recognised += 1
                    continue
                latest = follow = None
            if " NCCL INFO " in line:
                if number < self._ready_at or not repeats.record(line, number, outer, events):
                    self._general(line, None, number, events)
                else:
                    tally.recognised += 1
            elif (routine := routine_of(shape := line.encode().translate(ZEROS), SEEN)) is SEEN:
                self._new_shape(line, shape, number, events)
            elif (number < self._calm_at or routine.may_be_a_fault) and self._with_care(
                routine, line, number, events
            ):
                continue
            elif routine.is_idle:
                tally.recognised += routine.is_known
                messages.unread_stamp = line if routine.lends_year else messages.unread_stamp
            elif (is_known := repeats.line(routine, line, number, outer, events)) is None:
                self._general(line, None, number, events)
            else:
                tally.recognised += is_known
                if routine is not latest:
                    latest, since = routine, number
                elif number - since == WORTH_FOLLOWING and number >= self._calm_at and not outer:
                    follow = repeats.follower(routine, line)

    def _with_care(self, routine: Routine, line: str, number: int, events: list[Event]) -> bool:
        """Reads a line of a known shape that may be a fault, or part of one. Returns False if it is routine."""
        messages = self._messages
        if number < self._routine_at or routine.is_row or not (labels := self._repeats.labels(routine, line)):
            self._general(line, None, number, events)
            return True
        if place := messages.tracebacks.place(labels, labels.body.rstrip(), number):
            self._calm_at = messages.tracebacks.until + 1
        elif not routine.may_be_a_fault:
            return False
        if place and place.part == "code":
            messages.unread_stamp = line if routine.lends_year else messages.unread_stamp
            self._tally.recognised += 1
            return True
        try:
            if (found := messages.plain_line(labels, place, number, self._outer.stamp(number))) is not None:
                self._tally.recognised += 1
                events += found
        except ValueError as error:
            self._bad(number, error)
        return True

    def _new_shape(self, line: str, shape: bytes, number: int, events: list[Event]) -> None:
        """Reads a line whose shape has no routine yet."""
        if not line or (number >= self._ready_at and self._is_inspectors(line, number, events)):
            return
        if " NCCL WARN " in line:
            outer = self._outer.stamp if self._outer.texts else None
            if number >= self._ready_at and self._repeats.warning(line, number, outer, events):
                self._tally.recognised += 1
            else:
                self._general(line, None, number, events)
        elif number < self._routine_at or line.startswith('{"header"'):
            self._general(line, None, number, events)
        elif number >= self._calm_at and (labels := self._repeats.skip(line)):
            self._routines.learn(shape, line, labels)
        else:
            self._general(line, shape, number, events)

    def _is_inspectors(self, line: str, number: int, events: list[Event]) -> bool:
        """Reads the line if it is a whole record of Inspector's."""
        if not line.startswith('{"header"'):
            return False
        try:
            events.append(parse_record(line, self.source, number))
        except (ValueError, RecursionError):
            return False  # the general path says why
        self._tally.recognised += 1
        return True

    def _general(self, line: str, shape: bytes | None, number: int, events: list[Event]) -> None:
        """Offers a line to every parser, and prepares the short paths for lines like it."""
        messages, inner = self._messages, None
        messages.catch_up()
        try:
            if not self._outer.texts and (inner := self._wrappers.unwrap(line, number)):
                self._unwrapped(inner, number, events)
            else:
                self._one(line, number, events)
        except (ValueError, RecursionError) as error:
            self._bad(number, error)
            shape = None
            if ": opCount " in line:
                events.append(Loss(None, None, self.source, number, "torn", line[:MAX_MESSAGE]))
        # What follows a carriage return in a wrapped line is part of the same record.
        self._ready_at = math.inf if self._documents.open or messages.held else number + 1 if inner else 0
        listening = (
            math.inf if self._fabric.is_prometheus else max(messages.listens_until, self._fabric.until)
        )
        self._routine_at = max(self._ready_at, listening + 1)
        self._calm_at = max(self._routine_at, messages.tracebacks.until + 1)
        if shape and not inner and number >= self._routine_at and self._is_bare(line):
            labels = messages.routine or messages.reported
            if labels and (messages.routine or self._routines.is_plain(line, labels)):
                self._routines.learn(shape, line, labels)

    def _is_bare(self, line: str) -> bool:
        """Whether the line would be read as it is, also if it came without a wrapper around it."""
        return not (self._outer.texts and (line.startswith("{") or is_wrapped(line)))

    def _bad(self, number: int, error: Exception) -> None:
        self._tally.problem("bad_line")
        why = TOO_DEEP if isinstance(error, RecursionError) else str(error)[:200]
        self._tally.first_bad = self._tally.first_bad or f"{self.source}:{number}: {why}"

    def _close_document(self, events: list[Event]) -> None:
        try:
            events += self._documents.close() or []
        except (ValueError, RecursionError) as error:
            self._bad(self._documents.first_line, error)

    def _unwrapped(self, inner: Unwrapped, number: int, events: list[Event]) -> None:
        pieces = self._framer.clean(inner.text).replace("\r", "\n").split("\n")
        self._outer.first, self._outer.texts = number, [inner.stamp]
        self._each([(number, piece) for piece in pieces], events)
        self._outer.texts = ()

    def _one(self, line: str, number: int, events: list[Event]) -> None:
        messages, documents = self._messages, self._documents
        messages.plain_record = messages.routine = messages.reported = None
        bare = without_kubectl(line)
        outer = self._outer.stamp(number)
        if documents.open and documents.is_torn_by(bare):
            self._close_document(events)
        found = documents.parse(bare, number)
        if found is None and not documents.open:
            if " NCCL " not in line and not messages.held:
                found = self._fabric.sample(bare, number)
            if found is None:
                found = messages.parse(line, number, outer)
            if found is None:
                # A switch's syslog line has a stamp of its own, which looks the same.
                found = self._fabric.line(bare if bare and " PFC " not in bare else line, number)
        if found is not None:
            self._tally.recognised += 1
            events += found
        if (record := messages.plain_record) and self._is_bare(line):
            if found and isinstance(found[-1], Collective):
                (self._wrapped_calls if self._outer.texts else self._calls).remember(line, found[-1], record)
            self._repeats.remember_record(line, record)
