"""One source's bytes as events. The format is recognised line by line, so sources can be mixed.

Nearly every line of a large log is a COLL record whose prefix and tail have been seen before. The
first of each kind takes the general path, which fills the caches; the rest cost a few string splits.
"""

from fabricwatch.events import Collective, Event
from fabricwatch.parsing.documents import Documents
from fabricwatch.parsing.fabric import FabricFormats
from fabricwatch.parsing.framing import Framer
from fabricwatch.parsing.messages import Messages, Process
from fabricwatch.parsing.nccl import CallFields
from fabricwatch.parsing.promtext import PromText
from fabricwatch.parsing.stamps import Calendar, Stamp, Stamps
from fabricwatch.parsing.tables import Tables
from fabricwatch.parsing.wrappers import Wrappers

MAX_CACHED = 8192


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
        self._fabric = FabricFormats(tables, source)
        self._documents = Documents(tables.counters, self._fabric, self._stamps, source, tally.problem)
        self._samples = PromText(tables.counters, source)
        self._messages = Messages(tables, self._stamps, source, tally.problem)
        self._processes: dict[str, Process] = {}
        self._operations: dict[str, str] = {}
        self._tails: dict[str, CallFields] = {}
        self._times: dict[str, float | None] = {}  # by the whole text before the host
        self._seconds: dict[str, tuple[float, int, str]] = {}  # by the text before a stamp's fraction

    def feed(self, data: bytes, final: bool = False) -> list[Event]:
        events: list[Event] = []
        text = self._framer.feed(data, final)
        lines = text.split("\n")
        self._lines(lines, events)
        self.line += len(lines) - 1
        self._tally.lines += len(lines) - 1 + bool(final and lines[-1])
        if final:
            for stamp, rest in list(self._wrappers.partial.values()):
                self._inner(rest, stamp, self.line - 1, events)
            self._wrappers.partial.clear()
            events += self._messages.close() + self._fabric.close()
        return events

    def take_over(self, rotated: "Parser") -> None:
        """A container runtime can begin a record in one file and end it in the next."""
        self._wrappers.partial, rotated._wrappers.partial = rotated._wrappers.partial, {}

    def _lines(self, lines: list[str], events: list[Event]) -> None:
        source, append = self.source, events.append
        processes, operations, tails = self._processes, self._operations, self._tails
        seconds, times = self._seconds, self._times
        undisturbed = self._undisturbed()
        known = 0
        for number, line in enumerate(lines, self.line):
            if undisturbed:
                head, _, message = line.partition(" NCCL INFO ")
                call, _, tail = message.partition(" count ")
                if (fields := tails.get(tail)) is not None:
                    before, _, who = head[:-4].rstrip().rpartition(" ")
                    process, op = processes.get(who), operations.get(call[:12])
                    if process is not None and op is not None and "NCCL" not in call and "\r" not in line:
                        second, _, fraction = before.rpartition(".")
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
                self._pieces(line, number, events)
                undisturbed = self._undisturbed()
        self._tally.recognised += known

    def _undisturbed(self) -> bool:
        """Whether no earlier line is waiting for its continuation."""
        return not (self._documents.open or self._messages.held or self._wrappers.partial)

    def _pieces(self, line: str, number: int, events: list[Event]) -> None:
        for piece in line.split("\r") if "\r" in line else (line,):
            try:
                if unwrapped := self._wrappers.unwrap(piece):
                    self._inner(unwrapped.text, unwrapped.stamp, number, events)
                elif piece and self._one(piece, None, number, events) and self._messages.plain_call:
                    self._remember(piece, events[-1])
            except ValueError as error:
                self._tally.problem("bad_line")
                self._tally.first_bad = self._tally.first_bad or f"{self.source}:{number}: {error}"

    def _inner(self, text: str, stamp: str, number: int, events: list[Event]) -> None:
        outer = self._stamps.find(stamp)
        for piece in self._framer.clean(text).replace("\r", "\n").split("\n"):
            if piece:
                self._one(piece, outer, number, events)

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

    def _remember(self, line: str, event: Event) -> None:
        assert self._messages.plain_call
        process, stamp = self._messages.plain_call
        head, _, message = line.partition(" NCCL INFO ")
        call, _, tail = message.partition(" count ")
        before, _, who = head[:-4].rstrip().rpartition(" ")
        if not isinstance(event, Collective) or process[0] is None or ":" not in who or len(line) > 1024:
            return
        if stamp and event.time is not None and self._stamps.find(before.lstrip()[-64:]) is None:
            return  # the stamp touches the host's name
        caches = self._processes, self._operations, self._tails, self._times, self._seconds
        for cache in caches:
            if len(cache) >= MAX_CACHED:
                cache.clear()
        self._processes[who] = process
        if len(event.op) < 12 or event.op == "ReduceScatter":
            self._operations[call[:12]] = event.op
        self._tails[tail] = event.count, event.datatype, event.bytes, event.root, event.comm, event.nranks
        second, _, fraction = before.rpartition(".")
        if stamp and stamp.fraction[0] == len(second) + 1 and second:
            digits = stamp.fraction[1] - stamp.fraction[0]
            whole = round(stamp.time - float("." + fraction[:digits]))
            self._seconds[second] = float(whole), digits, fraction[digits:]
        else:
            self._times[before] = event.time
