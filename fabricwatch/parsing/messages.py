"""One line of a job's output, which may hold pieces from several writers, as events."""

import re
from collections.abc import Callable

from fabricwatch.events import Collective, Event, Fault, Loss, NcclWarning, Setup, short_host
from fabricwatch.parsing import nccl, pytorch
from fabricwatch.parsing.hosts import HostNames
from fabricwatch.parsing.labels import Labels, split_labels
from fabricwatch.parsing.nccl import Origin
from fabricwatch.parsing.nccl_tests import ROW, NcclTests
from fabricwatch.parsing.ras import RasText
from fabricwatch.parsing.stamps import Stamp, Stamps
from fabricwatch.parsing.tables import Tables
from fabricwatch.parsing.trainers import progress_events

MAX_MESSAGE = 2048  # what patterns see of a message, and what is kept of it as evidence
MAX_WRITERS = 100_000

_LEVEL = re.compile(r"NCCL (INFO|WARN|ATTN)\b ?")
_IDS = re.compile(r"(?<!\d)(\d{1,9}):\d{1,9} \[-?\d{1,10}\] ", re.ASCII)
_NAME_REVERSED = re.compile(r"[\w.-]{0,255}", re.ASCII)
_FULL_NAME = re.compile(r"[A-Za-z][\w-]*(?:\.[A-Za-z][\w-]*)+", re.ASCII)

Process = tuple[str | None, int | None]


class Messages:
    def __init__(self, tables: Tables, stamps: Stamps, source: str, problem: Callable[[str], None]) -> None:
        self._tables, self._stamps, self._source, self._problem = tables, stamps, source, problem
        self._hosts = HostNames()
        self._pytorch = pytorch.PyTorchMessages()
        self._benchmarks = NcclTests(self._hosts)
        self._ras = RasText(source)
        self._writers: dict[str, Process] = {}  # as far as a launcher label stands for one host or process
        self._last_host: str | None = None
        self._folded = False
        self.held: tuple[Labels, Origin] | None = None
        # Set by a line that was a whole COLL record and nothing else: its process and its stamp.
        self.plain_call: tuple[Process, Stamp | None] | None = None

    def parse(self, line: str, number: int, outer: Stamp | None) -> list[Event] | None:
        """None if nothing in the line is recognised."""
        self.plain_call = None
        levels = list(_LEVEL.finditer(line, 0, 1 << 16)) if "NCCL " in line else []
        if not levels:
            events = self._other(line[: MAX_MESSAGE + 1024], number, outer)
        else:
            events = self.close_message() + self._records(line, levels, number, outer)
        if "x across cluster]" in line and not self._folded:
            self._folded = True
            return [Loss(None, None, self._source, number, "folded", line[:MAX_MESSAGE]), *(events or [])]
        return events

    def close(self) -> list[Event]:
        return self.close_message() + self._benchmarks.close()

    def close_message(self) -> list[Event]:
        held, self.held = self.held, None
        return (self._pytorch.parse(held[0].body, held[1], held[0].rank) or []) if held else []

    def _stamp(self, labels: Labels, outer: Stamp | None) -> Stamp | None:
        """The writer's own stamp, unless it lacks the zone that a container runtime's has."""
        own, outer = self._stamps.find(labels.body), labels.stamp or outer
        return own if own and (own.zoned or not outer) else outer

    def _records(
        self, line: str, levels: list[re.Match[str]], number: int, outer: Stamp | None
    ) -> list[Event]:
        """Cuts the line before each ``host:pid:tid [dev]``."""
        events: list[Event] = []
        start = 0
        earlier: tuple[str, Origin, int | None, str] | None = None
        for level in levels:
            lead = line[start : level.start()]
            lead, (host, pid), location = self._prefix(lead, earlier is not None)
            labels = split_labels(lead, self._hosts.known, self._stamps)
            stamp = self._stamp(labels, outer)
            if earlier:
                events += self._message(lead, *earlier)
            elif labels.body[stamp.end if stamp and stamp is not labels.stamp else 0 :].strip(" []"):
                events += self._other(lead[: MAX_MESSAGE + 1024], number, outer) or []
            elif len(levels) == 1 and not labels.stamp:
                offset = len(lead) - len(labels.body)
                fraction = (stamp.fraction[0] + offset, stamp.fraction[1] + offset) if stamp else (-1, -1)
                self.plain_call = (host, pid), stamp._replace(fraction=fraction) if stamp else None
            if host and not earlier:
                self._note_writer(labels.writer, host, pid)
            at = Origin(stamp.time if stamp else None, host, self._source, number)
            earlier, start = (level[1], at, pid, location), level.end()
        assert earlier
        return events + self._message(line[start : start + 2 * MAX_MESSAGE], *earlier)

    def _prefix(self, text: str, follows_record: bool) -> tuple[str, Process, str]:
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
        printed = name
        if "." in name:
            name = short_host(name) if _FULL_NAME.fullmatch(name) else name.rpartition(".")[2]
        follows_text = follows_record or bool(split_labels(lead, (name,), self._stamps).body.strip())
        follows_record = follows_record or bool(ROW.search(lead[-200:]))
        host = self._hosts.resolve(
            name, int(ids[1]), follows_text and not lead.endswith("] "), follows_record
        )
        if host and printed.endswith(host):
            lead += printed[: -len(host)]
        # Without a name before it, the pid may have lost digits too.
        return lead, (host, int(ids[1]) if host else None), text[ids.end() :].strip()

    def _note_writer(self, writer: str, host: str, pid: int | None) -> None:
        self._last_host = host
        if writer and len(self._writers) < MAX_WRITERS:
            known = self._writers.setdefault(writer, (host, pid))
            if known != (host, pid):
                self._writers[writer] = (host if known[0] == host else None, None)

    def _message(self, text: str, level: str, at: Origin, pid: int | None, location: str) -> list[Event]:
        events: list[Event] = []
        if ".cpp:" in text and (intruder := pytorch.START.search(text)):
            events = self._other(text[intruder.start() :], at.line, None) or []
            text, self.plain_call = text[: intruder.start()], None
        text = text[:MAX_MESSAGE].rstrip()
        if level == "INFO" and (call := nccl.call(text)):
            if not call[2]:
                self.plain_call = None
            return [Collective(at.time, at.host, at.source, at.line, pid, call[0], *call[1]), *events]
        self.plain_call = None
        if level == "WARN":
            return [NcclWarning(*at, pid, text, location or None), *self._fault(text, at, pid, None), *events]
        if ": opCount " in text or " sendbuff " in text:
            self._problem("torn_line")
            return [Loss(*at, "torn", text), *events]
        if " -> " in text and not text.startswith(("Channel", "Ring")):
            return events  # tuning, topology and backtraces: frequent, and never a fault's own line
        return (nccl.set_up(text, at, pid) or self._fault(text, at, pid, None)) + events

    def _fault(self, text: str, at: Origin, pid: int | None, rank: int | None) -> list[Event]:
        found = self._tables.signatures.match(text)
        if not found or found[0].role == "harmless":
            return []
        signature, details = found
        if host := details.pop("host", None):
            at = at._replace(host=short_host(host))
        numbers = {key: details.pop(key) for key in ("pid", "rank") if key in details}
        named = {k: int(v) for k, v in numbers.items() if v.isascii() and v.isdigit() and len(v) < 10}
        if "pid" in named:
            pid, rank = named["pid"], None
        return [Fault(*at, signature.name, text, pid, named.get("rank", rank), details or None)]

    def _other(self, line: str, number: int, outer: Stamp | None) -> list[Event] | None:
        """A line, or a piece of one, that is not NCCL's own."""
        labels = split_labels(line, self._hosts.known, self._stamps)
        if self.held:
            first, at = self.held
            joined = first.body + labels.body
            if not pytorch.START.search(line) and not pytorch.is_cut_short(joined):
                self.held = None
                return self._pytorch.parse(joined, at, first.rank)
        earlier = self.close_message()
        if ".cpp:" in labels.body and (start := pytorch.START.search(labels.body)) and start.start():
            # Glued to a progress bar or to a torn prefix.
            inner = split_labels(labels.body[start.start() :], (), self._stamps)
            labels = labels._replace(body=inner.body, rank=labels.rank if inner.rank is None else inner.rank)
        events = self._recognise(labels, number, outer)
        return earlier + (events or []) if earlier else events

    def _recognise(self, labels: Labels, number: int, outer: Stamp | None) -> list[Event] | None:
        text = labels.body[:MAX_MESSAGE].rstrip()
        host, pid = self._writers.get(labels.writer, (None, None))
        stamp = self._stamp(labels, outer)
        at = Origin(stamp.time if stamp else None, labels.host or host, self._source, number)
        pid, rank = labels.pid or pid, labels.rank
        if (events := self._pytorch.failure_table(text, at)) is not None:
            return events
        if self._pytorch.failed:
            host, pid, rank = self._pytorch.failed
            at = at._replace(host=host)
        if pytorch.is_cut_short(text):
            self.held = labels, at
            return []
        if (events := self._pytorch.parse(text, at, rank)) is not None:
            return events
        if (events := self._benchmarks.parse(text, at)) is not None:
            return events
        if (statuses := self._ras.parse(text, number)) is not None:
            return list(statuses)
        if version := nccl.VERSION.match(text):
            return [Setup(*at._replace(host=at.host or self._last_host), pid, "version", version[1])]
        if text.startswith("==> "):
            self._last_host = None
        text = text.strip()
        if ": opCount " in text or " sendbuff " in text:
            self._problem("torn_line")
            return [Loss(*at, "torn", text)]
        events = self._fault(text, at, pid, rank)
        if found := self._tables.progress.match(text):
            return events + progress_events(*found, text, at, rank)
        return events or None
