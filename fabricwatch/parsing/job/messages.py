"""One line of a job's output, which may hold pieces from several writers, as events."""

import math
import re
from collections.abc import Callable

from msgspec.structs import replace

from fabricwatch.events import Collective, Event, Fault, Loss, NcclWarning, Setup, short_host
from fabricwatch.parsing.job import nccl, pytorch
from fabricwatch.parsing.job.calls import PlainRecord
from fabricwatch.parsing.job.faults import Faults, Writer, amended
from fabricwatch.parsing.job.nccl import Origin
from fabricwatch.parsing.job.nccl_tests import PLAIN_ROW, ROW, NcclTests
from fabricwatch.parsing.job.ras import RasText
from fabricwatch.parsing.job.routines import routines_of
from fabricwatch.parsing.job.stacks import StackText
from fabricwatch.parsing.job.tracebacks import Place, Tracebacks
from fabricwatch.parsing.lines.hosts import HostNames, Sighting
from fabricwatch.parsing.lines.labels import Labels, Tasks, split_labels
from fabricwatch.parsing.lines.stamps import Stamp, Stamps, overhang
from fabricwatch.parsing.tables import Tables

MAX_MESSAGE = 2048  # what patterns see of a message, and what is kept of it as evidence
RECORDS_WITHIN = 1 << 16  # how far into a line NCCL's records are looked for
MAX_WRITERS = 100_000

_IDS = re.compile(r"(?<!\d)(\d{1,9}):\d{1,9} \[-?\d{1,10}\] ", re.ASCII)
_NAME_REVERSED = re.compile(r"[\w.-]{0,255}", re.ASCII)
_FULL_NAME = re.compile(r"[A-Za-z][\w-]*(?:\.[A-Za-z][\w-]*)+", re.ASCII)
_ALIAS = re.compile(r"([A-Za-z0-9][\w.-]{0,252}): (?:\[[^\]]{1,64}\] )?", re.ASCII)
_TORN_PREFIX = re.compile(r"(?:^|[\s\]:])([\w.-]+):(?:\d+:)?$", re.ASCII)

Process = tuple[str | None, int | None]


def best_stamp(own: Stamp | None, outer: Stamp | None) -> Stamp | None:
    """Returns the writer's own stamp, unless it lacks the zone that a container runtime's has."""
    return own if own and (own.zoned or not outer) else outer


def _has_text(lead: str, stamp: Stamp | None) -> bool:
    return bool((lead[: stamp.start] + lead[stamp.end :] if stamp else lead).strip(" []"))


class Messages:
    def __init__(self, tables: Tables, stamps: Stamps, source: str, problem: Callable[[str], None]) -> None:
        self._tables, self._stamps, self._source, self._problem = tables, stamps, source, problem
        self.hosts, self._routines = HostNames(), routines_of(tables)
        self._aliases: set[str] = set()  # what pdsh calls hosts that call themselves something else
        self.tasks = Tasks()
        self._pytorch = pytorch.PyTorchMessages()
        self.benchmarks = NcclTests(self.hosts)
        self._stacks = StackText()
        self._ras = RasText(source)
        self._writers: dict[str, Process] = {}  # as far as a launcher label stands for one host or process
        self.last_host: str | None = None
        self._folded = False
        self.tracebacks, self.faults = Tracebacks(), Faults(tables)
        self._first_death: Fault | None = None  # a task's, while it is not known whether tasks are ranks
        self._first_task = 0
        self.held: tuple[Labels, Origin] | None = None
        # What the latest line was, for the short paths: one whole NCCL record, a routine line, or a line of a
        # traceback.
        self.plain_record: PlainRecord | None = None
        self.routine: Labels | None = None
        self.reported: Labels | None = None
        self.unread_stamp = ""  # the latest skipped line whose stamp has a year to lend

    @property
    def listens_until(self) -> float:
        """The last line that some parser must see, whatever it looks like. Tracebacks have their own."""
        if self._stacks.open or self.benchmarks.has_open_row or self._pytorch.failed:
            return math.inf
        return self._ras.until

    def catch_up(self) -> None:
        """Reads the stamp that a short path has left unread."""
        if self.unread_stamp:
            self._stamps.find(self.labels(self.unread_stamp).body)
            self.unread_stamp = ""

    def record_stamp(self, lead: str, outer: Stamp | None) -> tuple[Stamp | None, Stamp | None, Labels]:
        """Returns a record's time, the stamp in the text before its host, and that text's labels."""
        self.catch_up()
        labels = self.labels(lead)
        own = self._stamps.find(labels.body) if labels.body else None
        placed = own and own.moved(len(lead) - len(labels.body))
        return best_stamp(placed, labels.stamp or outer), own, labels

    def parse(self, line: str, number: int, outer: Stamp | None) -> list[Event] | None:
        """None if nothing in the line is recognised."""
        levels = list(nccl.LEVEL.finditer(line, 0, RECORDS_WITHIN)) if "NCCL " in line else []
        if not levels:
            events = self._other(line[: MAX_MESSAGE + 1024], number, outer)
        else:
            events = self.close_message() + self._records(line, levels, number, outer)
            self.routine = self.reported = None
        if len(line) > RECORDS_WITHIN and ": opCount " in line[RECORDS_WITHIN:]:
            self.plain_record = None
            events = [*(events or []), Loss(None, None, self._source, number, "torn", line[-MAX_MESSAGE:])]
        if "x across cluster]" in line and not self._folded:
            self._folded, self.plain_record, self.routine = True, None, None
            return [Loss(None, None, self._source, number, "folded", line[:MAX_MESSAGE]), *(events or [])]
        return events

    def close(self) -> list[Event]:
        return self.close_message() + self.benchmarks.close() + self._stacks.close()

    def close_message(self) -> list[Event]:
        held, self.held = self.held, None
        return (self._pytorch.parse(held[0].body, held[1], held[0].rank) or []) if held else []

    def labels(self, line: str) -> Labels:
        return split_labels(line, self.hosts.known, self._stamps, self._aliases)

    def is_a_label(self, word: str) -> bool:
        """Says whether a word with a colon after it is pdsh's label for a host of this source."""
        return word in self.hosts.known or word in self._aliases

    def _records(
        self, line: str, levels: list[re.Match[str]], number: int, outer: Stamp | None
    ) -> list[Event]:
        """Cuts the line before each ``host:pid:tid [dev]``."""
        events: list[Event] = []
        start = 0
        earlier: tuple[str, Origin, int | None, str] | None = None
        for level in levels:
            message = line[level.end() : level.end() + 32]
            lead = line[start : level.start()]
            lead, (host, pid), location = self._prefix(lead, message, number, earlier is not None)
            stamp, own, labels = self.record_stamp(lead, outer)
            if earlier:
                events += self.message(lead, *earlier)
            elif _has_text(labels.body, own):
                events += self._other(lead[: MAX_MESSAGE + 1024], number, outer) or []
            elif len(levels) == 1 and host and level[1] == ("WARN" if location else "INFO"):
                written = own and own.moved(len(lead) - len(labels.body)) if stamp is outer else stamp
                self.plain_record = PlainRecord(host, pid, written, bool(outer) and stamp is outer)
            if host and not earlier:
                self._note_writer(labels.writer, host, pid)
                if ": opCount " not in message:
                    self.last_host = host
            at = Origin(stamp.time if stamp else None, host, self._source, number)
            earlier, start = (level[1], at, pid, location), level.end()
        assert earlier
        return events + self.message(line[start : start + 2 * MAX_MESSAGE], *earlier)

    def _prefix(self, text: str, message: str, number: int, follows_record: bool) -> tuple[str, Process, str]:
        """Splits what precedes a level into other text, the process, and a WARN's place in the source."""
        matches = list(_IDS.finditer(text, max(0, len(text) - 1024)))
        if not matches:
            return text, (None, None), ""
        ids = matches[-1]
        lead, name = text[: ids.start()], ""
        if lead.endswith(":"):
            found = _NAME_REVERSED.match(lead[-256:-1][::-1])
            name = found[0][::-1] if found else ""
            lead = lead[: len(lead) - len(name) - 1]
        if name[:1].isdigit() and (cut := overhang(lead, name)):
            lead, name = lead + name[:cut], name[cut:]
        printed = name
        if "." in name:
            name = short_host(name) if _FULL_NAME.fullmatch(name) else name.rpartition(".")[2]
        follows_text = False
        if name not in self.hosts.known:
            torn = _TORN_PREFIX.search(lead[-128:])
            follows_record |= len(matches) > 1 or bool(torn and torn[1] in self.hosts.known)
            follows_record = follows_record or bool(ROW.search(lead[-200:]))
            body = split_labels(lead, (name,), self._stamps, self._aliases).body
            if not follows_record and self._is_alias(body):
                body = ""
            follows_text = follows_record or _has_text(body, self._stamps.find(body))
        host = self.hosts.resolve(Sighting(name, int(ids[1]), number, message, follows_text, follows_record))
        if host and printed.endswith(host):
            lead += printed[: -len(host)]
        # Without a name before it, the pid may have lost digits too.
        return lead, (host, int(ids[1]) if host else None), text[ids.end() :].strip()

    def _is_alias(self, lead: str) -> bool:
        """Whether all that precedes a new host's first line is pdsh's name for it."""
        if not (match := _ALIAS.fullmatch(lead)) or not any(map(str.isdigit, match[1])):
            return False
        if len(self._aliases) < MAX_WRITERS:
            self._aliases.add(match[1])
        return True

    def _note_writer(self, writer: str, host: str, pid: int | None) -> None:
        if writer and len(self._writers) < MAX_WRITERS:
            known = self._writers.setdefault(writer, (host, pid))
            if known != (host, pid):
                self._writers[writer] = (host if known[0] == host else None, None)

    def message(self, text: str, level: str, at: Origin, pid: int | None, location: str) -> list[Event]:
        """Reads what follows the level of one of NCCL's records."""
        events: list[Event] = []
        if ".cpp:" in text and (intruder := pytorch.START.search(text)):
            events = self._other(text[intruder.start() :], at.line, None) or []
            text, self.plain_record = text[: intruder.start()], None
        text = text[:MAX_MESSAGE].rstrip()
        if level == "INFO" and ": opCount " in text and (call := nccl.call(text)):
            if not call[2]:
                self.plain_record = None
            return [Collective(at.time, at.host, at.source, at.line, pid, call[0], *call[1]), *events]
        if level == "WARN":
            return [
                NcclWarning(*at, pid, text, location or None),
                *self.faults.of_nccl(text, at, pid, location),
                *events,
            ]
        if ": opCount " in text or " sendbuff " in text:
            self._problem("torn_line")
            self.plain_record = None
            return [Loss(*at, "torn", text), *events]
        if " -> " in text and not text.startswith(("Channel", "Ring")):
            return events  # tuning, topology and backtraces: frequent, and never a fault's own line
        return (nccl.set_up(text, at, pid) or self.faults.of_nccl(text, at, pid)) + events

    def _other(self, line: str, number: int, outer: Stamp | None) -> list[Event] | None:
        """A line, or a piece of one, that is not NCCL's own."""
        labels = self.labels(line)
        if self.held:
            if line.isspace():
                return None
            first, at = self.held
            # Spaces before the break are the message's own, or a terminal's padding.
            for joined in first.body + labels.body, first.body.rstrip() + labels.body:
                if not pytorch.START.search(line) and not pytorch.is_cut_short(joined):
                    self.held = None
                    return self._pytorch.parse(joined, at, first.rank)
        earlier = self.close_message()
        whole = labels
        if ".cpp:" in labels.body and (start := pytorch.START.search(labels.body)) and start.start():
            # Glued to a progress bar or to a torn prefix.
            inner = split_labels(labels.body[start.start() :], (), self._stamps)
            labels = replace(labels, body=inner.body, rank=labels.rank if inner.rank is None else inner.rank)
        events = self._recognise(labels, number, outer)
        if labels is not whole:
            self.routine = self.reported = None
        return earlier + (events or []) if earlier else events

    def _recognise(self, labels: Labels, number: int, outer: Stamp | None) -> list[Event] | None:
        text = labels.body[:MAX_MESSAGE].rstrip()
        writer = self._writer(labels, self.tasks.rank(labels), number, outer)
        ended, in_dump = self._stacks.parse(text, labels.writer, writer)
        events = [] if in_dump else self._line(labels, text, writer)
        return ended + (events or []) if ended else events

    def _line(self, labels: Labels, text: str, writer: Writer) -> list[Event] | None:
        place = self.tracebacks.place(labels, text, writer.at.line)
        self.reported = labels if place else None
        if (events := self._pytorch.failure_table(text, writer.at)) is not None:
            return events
        if self._pytorch.failed:
            host, pid, rank = self._pytorch.failed
            writer = Writer(writer.at._replace(host=host), pid, rank)
        if place and place.part == "code":
            return []
        if (events := self._known_format(labels, text, writer)) is not None:
            return events
        return self._by_tables(labels, text, place, writer)

    def plain_line(
        self, labels: Labels, place: Place | None, number: int, outer: Stamp | None
    ) -> list[Event] | None:
        """Reads a line that no parser with code of its own can claim, given its place in a traceback."""
        self.catch_up()
        writer = self._writer(labels, self.tasks.known_rank(labels), number, outer)
        return self._by_tables(labels, labels.body, place, writer)

    def _by_tables(
        self, labels: Labels, text: str, place: Place | None, writer: Writer
    ) -> list[Event] | None:
        text = place.text.strip() if place else text.strip()
        events = self._report(place, labels, writer) if place else self.faults.of_line(text, writer)
        if not place and not events:
            self.routine = labels
        if make := self._routines.maker_for(text):
            event = make(text, *writer.at, writer.rank)
            return [*events, *self.faults.before(event), event] if event else events
        return events or None

    def _writer(self, labels: Labels, rank: int | None, number: int, outer: Stamp | None) -> Writer:
        stamp = best_stamp(self._stamps.find(labels.body), labels.stamp or outer)
        host, pid, rank = self.whose(labels, rank)
        return Writer(Origin(stamp.time if stamp else None, host, self._source, number), pid, rank)

    def whose(self, labels: Labels, rank: int | None) -> tuple[str | None, int | None, int | None]:
        """Returns the host, the pid and the rank behind a line's labels."""
        if not (known := self._writers.get(labels.writer)):
            return labels.host, labels.pid or None, rank
        host, pid = known
        # NCCL's name for a host is better than pdsh's address for it.
        host = host if host and labels.host and labels.host[0].isdigit() else labels.host or host
        pid = labels.pid or pid
        # Without a pid, NCCL has shown several processes behind this label.
        return host, pid, rank if pid else labels.rank

    def _known_format(self, labels: Labels, text: str, writer: Writer) -> list[Event] | None:
        """Tries the formats that have a parser of their own."""
        at, pid, rank = writer
        if pytorch.is_cut_short(text):
            self.held = replace(labels, rank=rank), at
            return []
        if (events := self._pytorch.parse(text, at, rank)) is not None:
            self.faults.explained_at = at.line
            return events
        if (events := self.benchmarks.parse(text, at)) is not None:
            self.routine = labels if PLAIN_ROW.fullmatch(text) else None
            return events
        if (statuses := self._ras.parse(text, at.line)) is not None:
            return list(statuses)
        if version := nccl.VERSION.match(text):
            return [Setup(*at._replace(host=at.host or self.last_host), pid, "version", version[1])]
        if text.startswith("==> "):
            self.last_host = None
        if ": opCount " in text or " sendbuff " in text:
            self._problem("torn_line")
            return [Loss(*at, "torn", text.strip())]
        return None

    def _report(self, place: Place, labels: Labels, writer: Writer) -> list[Event]:
        """Returns the faults of a line in a traceback, with its task as its rank if tasks seem to be ranks."""
        if labels.pid and labels.writer not in place.report.heading:
            place.report.heading += labels.writer  # vLLM names its workers by their rank
        events = self.faults.of_report(place, writer)
        report, task = place.report, labels.task
        if task is None or not events or not report.fault or report.fault.rank is not None:
            return events
        is_death = place.part in ("exception", "abort") and report.uncaught
        if not is_death or labels.writer in self._writers:
            return events
        if not self.tasks.died(task):
            self._first_death, self._first_task = report.fault, task
            return events
        report.fault.rank = task
        first, self._first_death = self._first_death, None
        return [amended(first, self._first_task), *events] if first else events
