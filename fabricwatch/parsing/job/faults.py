"""Makes a ``Fault`` of a line, from the signature that it matches and its place in a traceback.

docs/reference/events.md describes the details that a fault carries.
"""

import re
from typing import NamedTuple

from msgspec.structs import replace

from fabricwatch.events import Event, Fault, JobEnd, short_host
from fabricwatch.parsing.job.error_text import EXCEPTION, is_quoted, mentioned, printed
from fabricwatch.parsing.job.nccl import Origin
from fabricwatch.parsing.job.tracebacks import Place, Report
from fabricwatch.parsing.tables import Signature, Tables

MAX_DETAIL = 300
UNKNOWN = "exception"  # the row for an exception that no other row knows
LOGGED = "logged_error"  # the row for any other line that a logger calls an error
LAST_WORDS = 300  # lines before a launcher's report of an exit in which its reason is looked for

# An exit code of the program's own choosing, which is below those that stand for a signal.
_OWN_EXIT = re.compile(
    r"(?:exit ?code:?|return code =) (?:[1-9]\d?|1[01]\d|12[0-7])\b|non-zero status", re.ASCII
)
_LEVEL = re.compile(r"\b(?:ERROR|CRITICAL|FATAL)\b")
_INTERRUPTS = ("KeyboardInterrupt", "SystemExit", "GeneratorExit")
# An abort follows an error that was already printed, and a process that is exiting has done its work.
_AFTERMATH = re.compile(r"Aborted|finalizing|interpreter shutdown")
_INHERITED = ("type", "frame", "traceback", "uncaught", "local_rank", "group_rank")

Known = tuple[Signature, dict[str, str]]


class Writer(NamedTuple):
    """Where a line stands, and whose it is by its labels."""

    at: Origin
    pid: int | None
    rank: int | None


def amended(fault: Fault, rank: int | None, **details: str) -> Fault:
    """Returns a fault again with what later lines have shown, to take the place of its first form."""
    return replace(
        fault, rank=rank, details={**(fault.details or {}), **details, "replaces": str(fault.line)}
    )


def reworded(fault: Fault, message: str) -> Fault:
    """Returns a fault with another message, and all else as it was."""
    return replace(fault, details={**(fault.details or {}), "message": message})


def _fault(known: Known, text: str, writer: Writer, details: dict[str, str], heading: str = "") -> Fault:
    at, pid, rank = writer
    said = printed(heading, text)
    details = {
        name: value[:MAX_DETAIL] for name, value in (said.details | known[1] | details).items() if value
    }
    if said.pid and said.pid != pid:  # Ray passes on another process's error
        at, pid, rank = at._replace(host=said.host), said.pid, None
    host = short_host(named) if (named := details.pop("host", None)) else at.host or said.host
    numbers = {key: details.pop(key) for key in ("pid", "rank") if key in details}
    whole = {k: int(v) for k, v in numbers.items() if v.isascii() and v.isdigit() and len(v) < 10}
    rank = said.rank if rank is None else rank
    if "pid" in whole:
        pid, rank = whole["pid"], None
    name = known[0].name
    return Fault(at.time, host, at.source, at.line, name, text, pid, whole.get("rank", rank), details or None)


class Faults:
    def __init__(self, tables: Tables) -> None:
        self._table, self._rows = tables.signatures, tables.signature
        self.logged: Fault | None = None  # the latest logged error that no step has followed
        self.explained_at = -LAST_WORDS  # the latest line that gave another reason for an exit

    def _match(self, text: str) -> Known | None:
        """Matches an error's message, which the rows for a logger's ordinary lines must not claim."""
        known = self._table.match(text)
        return None if known and (known[0].name == LOGGED or known[0].shows == "not_finite") else known

    def _noted(self, fault: Fault) -> list[Event]:
        if self._rows[fault.name].role != "hint":
            self.explained_at = fault.line
        return [fault]

    def before(self, event: Event) -> list[Event]:
        """Takes in a progress line's event. If it is an exit that nothing explains, returns the last logged error."""
        logged, self.logged = self.logged, None
        has_failed = isinstance(event, JobEnd) and event.outcome == "failed" and _OWN_EXIT.search(event.text)
        if not logged or not has_failed:
            return []
        is_alone = self.explained_at < event.line - LAST_WORDS <= logged.line
        return self._noted(logged) if is_alone else []

    def of_nccl(self, text: str, at: Origin, pid: int | None, location: str = "") -> list[Event]:
        """Returns the fault in one of NCCL's own messages."""
        # Some warnings are alike wherever they arise, and only their place in NCCL's source tells them apart.
        known = self._match(f"{text} ({location})" if location else text)
        if not known or known[0].role == "harmless":
            return []
        return self._noted(_fault(known, text, Writer(at, pid, None), {}))

    def of_line(self, text: str, writer: Writer) -> list[Event]:
        """Returns the fault in a line that belongs to no traceback."""
        known, named = self._table.match(text), mentioned(text)
        # A row for an exception expects its name at the start.
        if named and (known[0].name == LOGGED if known else _LEVEL.search(text, 0, named.start())):
            known = self._match(text[named.start() :]) or known
        if not known or known[0].role == "harmless":
            return []
        if not (named and named.start() == 0) and is_quoted(text, known[0].position(text)):
            return []
        details = {"type": named["type"], "message": text[named.end() :].strip()} if named else {}
        fault = _fault(known, text, writer, details)
        if fault.name != LOGGED:
            return self._noted(fault)
        if not _OWN_EXIT.search(text):  # a launcher's report may be logged as an error too
            self.logged = fault
        return []

    def of_report(self, place: Place, writer: Writer) -> list[Event]:
        """Returns the fault in a line of a traceback, an abort or a fatal error."""
        part, text, report = place
        if part == "opening":
            return self.of_line(text, writer)
        if part == "logged":
            events = self.of_line(text, writer)
            report.fault = next((event for event in events if isinstance(event, Fault)), None)
            report.lacks_message = text.endswith(":")
            return events
        if part == "crash site":
            fault = report.fault and amended(report.fault, report.fault.rank, frame=report.frame)
        elif part == "message":
            if not report.fault:
                return self.of_line(text, writer)
            fault = self._further(text, writer, report, report.fault)
        else:
            fault = self._first(place, writer)
            report.fault, report.supersedes = fault, False
        report.fault = fault or report.fault
        return self._noted(fault) if fault else []

    def _first(self, place: Place, writer: Writer) -> Fault | None:
        """Reads the line that names the error."""
        part, text, report = place
        named = EXCEPTION.match(text)
        message = (text[named.end() :] if named else text.partition(":")[2]).strip()
        if part == "abort" and "terminated with exception: " in text:
            message = text.partition("terminated with exception: ")[2]
        report.lacks_message = text.endswith(":")
        known = self._signature(place, message)
        if not known:
            return None
        if not message and report.type == "AssertionError":
            message = report.statement
        details = {"type": report.type, "message": message, "frame": report.frame}
        if part == "exception":
            details["traceback"] = "true"
        if report.uncaught:
            details["uncaught"] = "true"
        if report.supersedes and report.fault:
            details["replaces"] = str(report.fault.line)
        return _fault(known, text, writer, details, report.heading)

    def _signature(self, place: Place, message: str) -> Known | None:
        """Finds an error's row, which is the general one if no other knows it."""
        part, text, report = place
        known = self._match(text) or self._match(f"{report.type}: {message}")
        if known and known[0].role != "harmless":
            return known
        if part == "fatal":
            return None if known or _AFTERMATH.search(text) else (self._rows[UNKNOWN], {})
        # Harmless words in a message excuse nothing that a process died of. A launcher's class does.
        by_class = self._match(f"{report.type}: ")
        is_wrapper = bool(by_class and by_class[0].role == "harmless")
        if report.type in _INTERRUPTS or is_wrapper or (known and not report.uncaught):
            return None
        return self._rows[UNKNOWN], {}

    def _further(self, text: str, writer: Writer, report: Report, earlier: Fault) -> Fault | None:
        """Reads a later line of a message, which counts if it says more than the first did."""
        explains, report.lacks_message = report.lacks_message, text.endswith(":")
        if report.lacks_message or not any(map(str.isalpha, text)):
            report.lacks_message |= explains
            return None
        known, before = self._match(text), earlier.details or {}
        if known and known[0].role == "harmless":
            return None
        if known and known[0].exit_status:
            return _fault(known, text, writer, {})  # a launcher's line, about any process
        is_news = bool(known and known[0].name not in (earlier.name, UNKNOWN))
        is_vague = earlier.name == UNKNOWN
        # After a line that says enough, only NCCL's "Last error:" is worth another fault.
        if not is_news and not (explains and (report.message_lines <= 2 or "NCCL" in earlier.text)):
            return None
        if not explains and not is_vague and known and known[0].role == "consequence":
            return None
        details = {name: before[name] for name in _INHERITED if name in before} | {"message": text}
        if explains or is_vague:
            details["replaces"] = str(earlier.line)
        if not (known and is_news):
            known = self._rows[earlier.name], before
        at = writer.at._replace(host=earlier.host, time=writer.at.time or earlier.time)
        return _fault(known, text, Writer(at, earlier.pid, earlier.rank), details)
