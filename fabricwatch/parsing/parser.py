"""One source's bytes as events. The format is recognised line by line, so sources can be mixed.

Nearly every line of a large log is a COLL record whose prefix and tail have been seen before. The
first of each kind takes the general path, which fills the caches; the rest are cut up by one pattern
for the whole block, and cost a few look-ups each.
Every part of such a line is looked up or checked, so both paths give the same events.
"""

import re
import sys

from fabricwatch.events import Collective, Event
from fabricwatch.parsing.documents import Documents
from fabricwatch.parsing.job.inspector import parse_record
from fabricwatch.parsing.job.messages import Messages, Process
from fabricwatch.parsing.job.nccl import BUFFERS, CallFields
from fabricwatch.parsing.lines.framing import Framer
from fabricwatch.parsing.lines.json_text import TOO_DEEP
from fabricwatch.parsing.lines.stamps import Calendar, Stamp, Stamps
from fabricwatch.parsing.lines.wrappers import Unwrapped, Wrappers, without_kubectl
from fabricwatch.parsing.node.promtext import PromText
from fabricwatch.parsing.tables import Tables
from fabricwatch.parsing.tool_output import FabricFormats

MAX_CACHED = 65_536

_WHO = re.compile(r"(?:\S*[\]>]:)?([\w-]+)[\w.-]*:\d+:\d+ \[-?\d+\]", re.ASCII)
_RECORD = re.compile(
    rf" NCCL INFO ([A-Za-z]++)(: opCount [0-9a-f]*+ sendbuff {BUFFERS.pattern} count )(.*+)\n"
)


class Tally:
    """What was read, and what was lost."""

    def __init__(self) -> None:
        self.lines = 0
        self.recognised = 0
        self.problems: dict[str, int] = {}
        self.first_bad: str | None = None

    def problem(self, reason: str) -> None:
        self.problems[reason] = self.problems.get(reason, 0) + 1


class Parser:
    def __init__(self, tables: Tables, calendar: Calendar, source: str, tally: Tally) -> None:
        self.line, self.calendar = 1, calendar
        self.source, self._tally = source, tally
        self._framer = Framer(tally.problem)
        self._stamps = Stamps(calendar)
        self._wrappers = Wrappers()
        self._fabric = FabricFormats(tables, source, self._stamps)
        self._documents = Documents(self._fabric, self._stamps, source, tally.problem)
        self._samples = PromText(tables.counters, source)
        self._messages = Messages(tables, self._stamps, source, tally.problem)
        self._mid_line = False
        # By the text from the end of a stamp's fraction, or else from the host. With that text's zone.
        self._processes: dict[str, tuple[str | None, int | None, str]] = {}
        self._operations: dict[str, str] = {}
        self._tails: dict[str, CallFields] = {}
        self._times: dict[str, tuple[float | None]] = {}  # by the whole text before the host

    def feed(self, data: bytes, final: bool = False) -> list[Event]:
        events: list[Event] = []
        text = self._framer.feed(data, final)
        first, self.line = self.line, self._text(text.replace("\r\n", "\n") if "\r" in text else text, events)
        self._mid_line = not text.endswith("\n") if text else self._mid_line
        self._tally.lines += self.line - first + (final and self._mid_line)
        if final:
            for unwrapped in self._wrappers.close():
                self._guarded(unwrapped.text, unwrapped, self.line - 1, events)
            if self._documents.open:
                self._close_document(events)
            events += self._messages.close() + self._fabric.close()
        return events

    def take_over(self, rotated: "Parser") -> None:
        """A container runtime can begin a record in one file and end it in the next."""
        self._wrappers.partial, rotated._wrappers.partial = rotated._wrappers.partial, {}

    def _text(self, text: str, events: list[Event]) -> int:
        """Returns the number of the line at its end."""
        source, append, number = self.source, events.append, self.line
        processes, operations, tails = self._processes, self._operations, self._tails
        seconds, times = self.calendar.seconds, self._times
        undisturbed = self._undisturbed() and not self._mid_line
        pieces = _RECORD.split(text) if ": opCount " in text else [text]
        last, cached = pieces.pop(), len(pieces) // 4
        each = iter(pieces)
        # The lead is all that precedes a record: its own prefix, and any other lines before that.
        for lead, name, buffers, tail in zip(each, each, each, each, strict=True):
            while True:
                if undisturbed and (fields := tails.get(tail)) and (op := operations.get(name)):
                    count, kind, size, root, comm, ranks = fields  # quicker than a starred call
                    second, _, rest = lead.rpartition(".")
                    if stamp := seconds.get(second):
                        whole, width, scale, zone = stamp
                        who, digits = processes.get(rest[width:]), rest[:width]
                        if who and who[2] == zone and digits.isdecimal():
                            time = whole + int(digits) / scale
                            host, pid, _ = who
                            append(
                                Collective(
                                    time, host, source, number, pid, op, count, kind, size, root, comm, ranks
                                )
                            )
                            break
                    else:
                        cut = lead.rfind(" ", 0, -5) + 1
                        if (who := processes.get(lead[cut:])) and (when := times.get(lead[:cut])):
                            append(Collective(when[0], who[0], source, number, who[1], op, *fields))
                            break
                earlier, newline, lead = lead.rpartition("\n")
                if not newline:
                    earlier, cached = f"{lead} NCCL INFO {name}{buffers}{tail}", cached - 1
                number = self._lines(earlier, number, events) + bool(newline)
                undisturbed = self._undisturbed()
                if not newline:
                    break
            number += 1
        self._tally.recognised += cached
        return self._lines(last, number, events)

    def _lines(self, text: str, first: int, events: list[Event]) -> int:
        """Returns the number of the last."""
        lines, source, records, undisturbed = text.split("\n"), self.source, 0, False
        for number, line in enumerate(lines, first):
            if line[:9] == '{"header"' and (undisturbed := undisturbed or self._undisturbed()):
                try:
                    events.append(parse_record(line, source, number))
                except (ValueError, RecursionError):
                    pass  # the general path says why
                else:
                    records += 1
                    continue
            undisturbed = False
            for piece in line.split("\r") if "\r" in line else (line,):
                if piece:
                    self._guarded(piece, None, number, events)
        self._tally.recognised += records
        return first + len(lines) - 1

    def _undisturbed(self) -> bool:
        """Whether no earlier line is waiting for its continuation."""
        return not (self._documents.open or self._messages.held or self._wrappers.partial)

    def _guarded(self, line: str, inner: Unwrapped | None, number: int, events: list[Event]) -> None:
        try:
            if not (inner := inner or self._wrappers.unwrap(line, number)):
                if self._one(line, None, number, events) and self._messages.plain_call:
                    self._remember(line, events[-1], *self._messages.plain_call)
            else:
                self._unwrapped(line, inner, number, events)
        except (ValueError, RecursionError) as error:
            self._bad(number, error)

    def _bad(self, number: int, error: Exception) -> None:
        self._tally.problem("bad_line")
        why = TOO_DEEP if isinstance(error, RecursionError) else str(error)[:200]
        self._tally.first_bad = self._tally.first_bad or f"{self.source}:{number}: {why}"

    def _close_document(self, events: list[Event]) -> None:
        try:
            events += self._documents.close() or []
        except (ValueError, RecursionError) as error:
            self._bad(self._documents.first_line, error)

    def _unwrapped(self, line: str, inner: Unwrapped, number: int, events: list[Event]) -> None:
        outer = self._stamps.find(inner.stamp)
        for piece in self._framer.clean(inner.text).replace("\r", "\n").split("\n"):
            if (
                piece
                and self._one(piece, outer, number, events)
                and inner.offset
                and self._messages.plain_call
            ):
                process, stamp = self._messages.plain_call
                placed = stamp if not stamp or stamp is outer else stamp.moved(inner.offset)
                self._remember(line, events[-1], process, placed)

    def _one(self, line: str, outer: Stamp | None, number: int, events: list[Event]) -> bool:
        self._messages.plain_call = None
        bare = without_kubectl(line)
        if self._documents.open and self._documents.is_torn_by(bare):
            self._close_document(events)
        found = self._documents.parse(bare, number)
        if found is None and not self._documents.open:
            if " NCCL " not in line and not self._messages.held:
                found = self._samples.parse(bare, number)
            if found is None:
                found = self._messages.parse(line, number, outer)
            if found is None:
                # A switch's syslog line has a stamp of its own, which looks the same.
                found = self._fabric.line(bare if bare and " PFC " not in bare else line, number)
        if found is not None:
            self._tally.recognised += 1
            events += found
        return bool(found)

    def _remember(self, line: str, event: Event, process: Process, stamp: Stamp | None) -> None:
        head, _, message = line.partition(" NCCL INFO ")
        rest = message.partition(" sendbuff ")[2]
        cut = head.rfind(" ", 0, -5) + 1
        before, who = head[:cut], head[cut:]
        if not isinstance(event, Collective) or not process[0] or len(line) > 1024:
            return
        # Not where the name was mended, or where the stamp touches it.
        name = _WHO.fullmatch(who)
        if not name or name[1] != process[0] or (stamp and (stamp.end > cut or stamp.repeats)):
            return
        seconds = self.calendar.seconds
        for cache in self._processes, self._operations, self._tails:
            if len(cache) >= MAX_CACHED:
                cache.clear()
        # Only the latest seconds are of use, once for each launcher label.
        if len(self._times) > 8 + 4 * len(self._processes):
            self._times.clear()
        if len(seconds) > 512 + 4 * len(self._processes):
            seconds.clear()
        self._operations[event.op] = event.op
        fields = event.count, event.datatype, event.bytes, event.root, event.comm, event.nranks
        self._tails[rest.partition(" count ")[2]] = fields
        second, _, fraction = before.rpartition(".")
        if stamp and stamp.fraction[0] == len(second) + 1 and second:
            width = stamp.fraction[1] - stamp.fraction[0]
            whole, zone = round(stamp.time - float("." + fraction[:width])), sys.intern(fraction[width:])
            seconds[second] = float(whole), width, 10**width, zone
            self._processes[zone + who] = (*process, zone)
        else:
            self._times[before] = (event.time,)
            self._processes[who] = (*process, "")
