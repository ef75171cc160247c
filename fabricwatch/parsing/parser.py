"""One source's bytes as events. The format is recognised line by line, so sources can be mixed.

Nearly every line of a large log is a COLL record whose prefix and tail have been seen before. The
first of each kind takes the general path, which fills the caches; the rest cost a few string splits.
Every part of such a line is looked up or checked, so both paths give the same events.
"""

import re

from fabricwatch.events import Collective, Event
from fabricwatch.parsing.documents import TOO_DEEP, Documents
from fabricwatch.parsing.fabric import FabricFormats
from fabricwatch.parsing.framing import Framer
from fabricwatch.parsing.messages import Messages, Process
from fabricwatch.parsing.nccl import BUFFERS, CallFields
from fabricwatch.parsing.promtext import PromText
from fabricwatch.parsing.stamps import Calendar, Stamp, Stamps
from fabricwatch.parsing.tables import Tables
from fabricwatch.parsing.wrappers import Unwrapped, Wrappers

MAX_CACHED = 8192

_WHO = re.compile(r"(?:\S*[\]>]:)?([\w-]+)[\w.-]*:\d+:\d+ \[-?\d+\]", re.ASCII)
# By all that follows "sendbuff". Jobs reuse their buffers, and one cache for all sources keeps memory flat.
_calls: dict[str, CallFields] = {}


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
        self._processes: dict[str, Process] = {}
        self._operations: dict[str, str] = {}
        self._tails: dict[str, CallFields] = {}
        self._times: dict[str, float | None] = {}  # by the whole text before the host
        self._seconds: dict[str, tuple[float, int, str]] = {}  # by the text before a stamp's fraction

    def feed(self, data: bytes, final: bool = False) -> list[Event]:
        events: list[Event] = []
        text = self._framer.feed(data, final)
        lines = (text.replace("\r\n", "\n") if "\r" in text else text).split("\n")
        self._lines(lines, events)
        self.line += len(lines) - 1
        self._mid_line = bool(lines[-1]) if text else self._mid_line
        self._tally.lines += len(lines) - 1 + (final and self._mid_line)
        if final:
            for unwrapped in self._wrappers.close():
                self._guarded(unwrapped.text, unwrapped, self.line - 1, events)
            events += self._messages.close() + self._fabric.close()
        return events

    def take_over(self, rotated: "Parser") -> None:
        """A container runtime can begin a record in one file and end it in the next."""
        self._wrappers.partial, rotated._wrappers.partial = rotated._wrappers.partial, {}

    def _lines(self, lines: list[str], events: list[Event]) -> None:
        source, append = self.source, events.append
        processes, operations, calls = self._processes, self._operations, _calls
        seconds, times = self._seconds, self._times
        undisturbed = self._undisturbed() and not self._mid_line
        known = 0
        for number, line in enumerate(lines, self.line):
            if undisturbed:
                head, _, message = line.partition(" NCCL INFO ")
                call, _, rest = message.partition(" sendbuff ")
                if rest and (fields := calls.get(rest) or self._new_buffers(rest)):
                    cut = head.rfind(" ", 0, -5) + 1
                    process, op = processes.get(head[cut:]), operations.get(call.rstrip("0123456789abcdef"))
                    if process is not None and op is not None:
                        second, _, fraction = (before := head[:cut]).rpartition(".")
                        time: float | None = -1.0
                        if (stamp := seconds.get(second)) is None:
                            time = times.get(before, -1.0)
                        elif (
                            fraction[stamp[1] :] == stamp[2] and (digits := fraction[: stamp[1]]).isdecimal()
                        ):
                            time = stamp[0] + float("." + digits)
                        if time != -1.0:
                            append(Collective(time, process[0], source, number, process[1], op, *fields))
                            known += 1
                            continue
            if line:
                for piece in line.split("\r") if "\r" in line else (line,):
                    if piece:
                        self._guarded(piece, None, number, events)
                undisturbed = self._undisturbed()
        self._tally.recognised += known

    def _new_buffers(self, rest: str) -> CallFields | None:
        buffers, _, tail = rest.partition(" count ")
        if (fields := self._tails.get(tail)) is None or not BUFFERS.fullmatch(buffers):
            return None
        if len(_calls) >= MAX_CACHED:
            _calls.clear()
        _calls[rest] = fields
        return fields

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
            self._tally.problem("bad_line")
            why = TOO_DEEP if isinstance(error, RecursionError) else str(error)[:200]
            self._tally.first_bad = self._tally.first_bad or f"{self.source}:{number}: {why}"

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
        found = self._documents.parse(line, number)
        if found is None and not self._documents.open:
            if " NCCL " not in line and not self._messages.held:
                found = self._samples.parse(line, number)
            if found is None:
                found = self._messages.parse(line, number, outer)
            if found is None:
                found = self._fabric.line(line, number)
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
        if not name or name[1] != process[0] or (stamp and stamp.end > cut):
            return
        for cache in self._processes, self._operations, self._tails:
            if len(cache) >= MAX_CACHED:
                cache.clear()
        # Only the current second is of use, and there may be thousands of sources.
        if len(self._seconds) + len(self._times) > 8 + 4 * len(self._processes):
            self._seconds.clear()
            self._times.clear()
        self._processes[who] = process
        self._operations[f"{event.op}: opCount "] = event.op
        fields = event.count, event.datatype, event.bytes, event.root, event.comm, event.nranks
        self._tails[rest.partition(" count ")[2]] = fields
        second, _, fraction = before.rpartition(".")
        if stamp and stamp.fraction[0] == len(second) + 1 and second:
            digits = stamp.fraction[1] - stamp.fraction[0]
            whole = round(stamp.time - float("." + fraction[:digits]))
            self._seconds[second] = float(whole), digits, fraction[digits:]
        else:
            self._times[before] = event.time
