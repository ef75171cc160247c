"""Follows tracebacks, C++ aborts and faulthandler's reports from line to line.

Ranks interleave their reports, and each line may carry a logger's prefix as well as a launcher's label.
Whatever stands before ``File "`` on a frame's line is that prefix, here called the lead. Lines with the
same label and the same lead, clock times aside, belong to one report. Ranks that print no label at all
share one report, which counts how many tracebacks are still open in it.

Nothing is held back. Each line is placed at once, and a later line can supersede an earlier one's fault.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from ahocorasick_rs import AhoCorasick

from fabricwatch.events import Fault
from fabricwatch.parsing.job.error_text import EXCEPTION, is_entry, is_library, is_quoted
from fabricwatch.parsing.lines.labels import Labels
from fabricwatch.parsing.lines.stamps import TIME_OF_DAY

# Every line that can open a report holds one of these.
WORDS = (
    "Traceback (most", 'File "', "terminate called after", "what():", "Fatal Python error", "ray::",
    "Error", "Exception", "Logging error", "Process ", "exception was never retrieved", "NCCL error",
    "terminated with exception",
)  # fmt: skip
PATIENCE = 64  # lines of the source after which all reports are over, if none of them has gone on
MAX_SPEAKERS = 16_384
MAX_LEADS = 64  # under one label
MAX_MESSAGE_LINES = 24
MAX_LEAD = 256

find_openings = AhoCorasick(WORDS).find_matches_as_indexes
CLOCK = re.compile(r"(?:[\d/-]{4,10}[T _])?\d\d:\d\d:\d\d(?:[.,]\d{1,9})?|\b[12]\d{9}\.\d{1,9}", re.ASCII)
_HEADER = re.compile(r"(?:╭─+ )?Traceback \(most recent call last\)(?::(?!\\n)| ─)")
_RAY_TASK = re.compile(r"\bray::[\w.<>]+\(\) \(pid=\d+, ip=")
_FRAME = re.compile(r'File "(?P<path>[^"]{1,512})", line (?P<line>\d{1,9})(?:,? in (?P<function>[\w<>.]+)|$)')
_BOXED_FRAME = re.compile(r"│ (?P<path>\S{1,512}):(?P<line>\d{1,9}) in (?P<function>[\w<>.]+)")
# Ranks that abort together cut into this line.
_TERMINATE = re.compile(r"(?:terminate called after throwing an instance of ')+(?:[\w:]*::)?(\w+)")
_WHAT = re.compile(r"what\(\): +| thread terminated with exception: ")
_FATAL = re.compile(r"Fatal Python error: ")
_SURVIVES = re.compile(
    r"Exception ignored (?:in|on|while)|Exception in (?:thread|callback|ASGI)|--- Logging error ---"
    r"|Error in atexit|exception was never retrieved"
)
_DIES = re.compile(
    r"(?<!\S)Process [\w:.-]+:$|Error executing job|-- Process \d+ terminated with the following"
)
_OPENINGS = _HEADER, _RAY_TASK, _TERMINATE, _WHAT, _FATAL, _SURVIVES, _DIES  # the first that is found counts
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_ANY_CLASS = re.compile(
    r"(?P<module>(?:[\w<>]+\.)*)(?P<type>[A-Za-z_]\w*)(?:: (?P<message>.*)|:?$)", re.ASCII
)
# How a record of some other writer starts: with a bracket, a level or a program's name.
_NEW_RECORD = re.compile(r"[\[{(]|[IWEF]\d{4} |[A-Z]{4,8}[: ] ?(?![a-z])|[a-z][\w@.-]*: ")
_HOOK = re.compile(r"\[rank\d+\]: $")

Stage = Literal[
    "announced", "opened", "frames", "message", "over", "terminating", "threads", "crashed thread"
]


@dataclass(slots=True)
class Report:
    """One process's account of an error, as far as it has been read."""

    stage: Stage
    heading: str = ""  # what stood before its first line, and may say whose it is
    lead: str | None = None  # without clock times; None until a frame has shown it
    clocks: int = 0  # how many clock times the lead holds
    indent: int = 0  # of its frames
    dies: bool | None = None  # None leaves it to the outermost frame
    from_entry: bool = False
    unended: int = 0  # tracebacks that were opened and have no exception yet
    frame: str = ""
    statement: str = ""  # the source line of the innermost frame
    type: str = ""
    fault: Fault | None = None  # the latest that it gave
    supersedes: bool = False  # the next exception takes the place of that fault
    lacks_message: bool = False  # the next line of the message says what the error is
    message_lines: int = 0

    @property
    def uncaught(self) -> bool:
        return self.from_entry if self.dies is None else self.dies


class Place(NamedTuple):
    """What a line is to a report."""

    part: Literal["opening", "code", "exception", "abort", "fatal", "logged", "message", "crash site"]
    text: str  # without the lead; of an opening, what stands before it
    report: Report


class _Frame(NamedTuple):
    before: str  # the text before it
    where: str
    is_entry: bool
    is_library: bool


def _as_frame(match: re.Match[str]) -> _Frame:
    path, function = match["path"], match["function"]
    where = f"{path}:{match['line']}" + (f" in {function}" if function else "")
    return _Frame(match.string[: match.start()], where, is_entry(path, function), is_library(path))


@lru_cache(maxsize=256)  # all ranks print much the same frames
def _frame_in(text: str) -> _Frame | None:
    return _as_frame(match) if (match := _FRAME.search(text)) else None


@lru_cache(maxsize=256)
def _lead(text: str) -> tuple[str, int]:
    return CLOCK.subn("", text[:MAX_LEAD].rstrip())


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


class Tracebacks:
    def __init__(self) -> None:
        self._speakers: dict[tuple[str, int | None], list[Report]] = {}
        self.until = 0  # up to this line, one without any of WORDS may still belong to a report

    def place(self, labels: Labels, text: str, number: int) -> Place | None:
        """Returns what the line is to a report, or None if it belongs to none."""
        opens = (words := find_openings(text)) and not is_quoted(text, words[0][1])
        if number > self.until and not opens:
            return None
        if number > self.until or len(self._speakers) > MAX_SPEAKERS:
            self._speakers.clear()
        speaker = labels.writer, labels.rank
        reports = self._speakers.get(speaker, [])
        place = None
        if opens:
            place = _frame(reports, text, labels.spaced) or _opening(reports, text, labels.spaced)
        if reports and not place:
            place = _continuation(reports, text)
        if opens and not place:
            place = _logged(reports, text)
        if place:
            self.until = number + PATIENCE
            self._speakers[speaker] = reports[-MAX_LEADS:]
            if place.part in ("abort", "logged") and labels.rank is not None and not labels.spaced:
                self._share(labels.writer, place.report)
        return place

    def _share(self, writer: str, report: Report) -> None:
        """Lets unlabelled lines continue a message: PyTorch's C++ puts the rank on its first line only."""
        reports = self._speakers.setdefault((writer, None), [])
        if not any(other.stage in ("opened", "frames", "terminating") for other in reports):
            reports[:] = [report]


def _find(reports: list[Report], text: str) -> tuple[Report, str] | None:
    """Finds the report with the longest lead that the line starts with, and the rest of the line."""
    found: tuple[Report, str] | None = None
    for report in reports:
        lead = report.lead or ""
        timeless = CLOCK.sub("", text, count=report.clocks) if report.clocks else text
        if timeless.startswith(lead) and (not found or len(lead) >= len(found[0].lead or "")):
            found = report, timeless[len(lead) :]
    return found


def _begin(reports: list[Report], stage: Stage, before: str) -> Report:
    """Starts a report whose lead is known, in the place of any earlier one with that lead."""
    lead, clocks = _lead(before)
    reports[:] = [report for report in reports if report.lead != lead]
    reports.append(Report(stage, before[-MAX_LEAD:], lead, clocks))
    return reports[-1]


@lru_cache(maxsize=256)
def _opening_in(text: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.search(text) for pattern in _OPENINGS)), None)


def _opening(reports: list[Report], text: str, hooked: bool) -> Place | None:
    """Reads a line that starts a report, or says what kind of traceback will follow."""
    if not (match := _opening_in(text)):
        return None
    if match.re in (_HEADER, _RAY_TASK):
        return _header(reports, text, match, hooked)
    if match.re is _TERMINATE:
        report = _begin(reports, "terminating", text[: match.start()])
        report.type = match[1]
        return Place("opening", text, report)
    if match.re is _WHAT:
        thrown = next((report.type for report in reversed(reports) if report.stage == "terminating"), "")
        found = _find(reports, text)
        if not thrown and found and found[0].dies:
            thrown = found[0].type  # ranks without labels abort together
        cut = match.start() if match[0].startswith("what") else 0
        report = _begin(reports, "message", text[:cut])
        report.type, report.dies = thrown, True
        return Place("abort", text[cut:], report)
    if match.re is _FATAL:
        report = _begin(reports, "threads", "")
        report.heading, report.dies = text[: match.start()][-MAX_LEAD:], True
        return Place("fatal", text[match.start() :], report)
    report = _begin(reports, "announced", text[: match.start()])
    report.heading, report.dies = text[:MAX_LEAD], match.re is _DIES
    return Place("opening", text, report)


def _logged(reports: list[Report], text: str) -> Place | None:
    """Reads an error that has no traceback, and whose message may go on over the next lines."""
    if not (EXCEPTION.match(text) or "NCCL error" in text):
        return None
    if any(not report.lead and report.stage in ("opened", "frames") for report in reports):
        return None
    return Place("logged", text, _begin(reports, "message", ""))


def _header(reports: list[Report], text: str, match: re.Match[str], hooked: bool) -> Place:
    before, by_ray = text[: match.start()], match.re is _RAY_TASK
    earlier, rest = _find(reports, before) or (None, before)
    rest = rest.strip()
    # An exception from another process quotes that process's traceback.
    quoted = by_ray or rest == "Original" or bool(EXCEPTION.match(rest))
    if earlier and (quoted or (not rest and (earlier.stage != "over" or earlier.supersedes))):
        report = earlier
        _reopen(report, quoted)
    else:
        report = Report("opened")
        # A report with no lead would claim every line, so a finished one makes room.
        reports[:] = [old for old in reports if old.lead or old.stage in ("opened", "frames")]
        reports.append(report)
    report.unended += text.count("Traceback (most") or 1
    if by_ray or not (report.heading and quoted):
        report.heading = (text[match.start() :] if by_ray else report.heading + before)[-MAX_LEAD:]
    # PyTorch's hook and torchrun's table show only what a process died of.
    if hooked or _HOOK.search(before) or rest == "traceback :" or (by_ray and report is not earlier):
        report.dies = True
    return Place("opening", rest, report)


def _reopen(report: Report, quoted: bool) -> None:
    """Readies a report for another traceback, which may be the next link of its chain."""
    if quoted:
        # Its outer traceback has shown whether anyone caught it.
        report.dies, report.supersedes = report.uncaught, True
        report.unended -= report.stage == "frames" and report.unended > 0
    elif report.stage == "message" and report.lacks_message:
        report.dies, report.supersedes = report.uncaught, True
    elif report.supersedes:
        report.from_entry = False
    elif report.stage not in ("announced", "opened", "frames") and not report.unended:
        report.dies, report.from_entry, report.frame, report.heading, report.fault = None, False, "", "", None
    report.stage = "opened"


def _frame(reports: list[Report], text: str, hooked: bool) -> Place | None:
    if not (frame := _frame_in(text)):
        return None
    before = frame.before
    report = _owner(reports, before)
    if report and report.stage in ("threads", "crashed thread"):
        # faulthandler lists the innermost frame first.
        if report.stage == "threads" or frame.is_library:
            return Place("code", "", report)
        report.stage, report.frame = "threads", frame.where
        return Place("crash site", "", report)
    if not report or (report.stage in ("message", "over") and not report.unended):
        report = _begin(reports, "opened", before)
    if report.lead in (None, _lead(before)[0]):
        report.lead, report.clocks = _lead(before)
        report.indent = len(before) - len(before.rstrip())
    if hooked and before == "  ":
        report.dies, report.unended = True, report.unended or 1
    _enter(report, frame)
    return Place("code", "", report)


def _owner(reports: list[Report], before: str) -> Report | None:
    """Finds the report that a frame belongs to, by what stands before it."""
    lead, _ = _lead(before)
    for report in reports:
        if report.lead is None and _lead(report.heading)[0].startswith(lead):
            reports[:] = [other for other in reports if other.lead != lead]
            return report
    same = next((report for report in reports if report.lead == lead), None)
    # Otherwise it may be glued to another rank's line.
    return same or next((r for r in reports if not r.lead and r.stage in ("opened", "frames")), None)


def _enter(report: Report, frame: _Frame) -> None:
    if report.stage != "frames" or report.unended > 1:
        report.from_entry = report.from_entry or frame.is_entry
    if not frame.is_library:
        report.frame = frame.where
    report.stage, report.statement = "frames", ""


def _continuation(reports: list[Report], text: str) -> Place | None:
    """Reads a line that means something only after the ones before it."""
    if not (found := _find(reports, text)):
        return None
    report, rest = found
    line = rest.strip()
    if line.startswith(_CHAINED):
        report.supersedes, report.stage = True, "over"
        return Place("code", "", report)
    if report.stage in ("threads", "crashed thread"):
        if line.startswith(("Current thread", "Thread 0x", "Stack (most")):
            report.stage = "threads" if line.startswith("Thread") or report.frame else "crashed thread"
        return None
    if report.stage in ("opened", "frames"):
        return _within(report, rest, line)
    if report.unended and EXCEPTION.match(line):
        return _ending(report, line)
    return _message(report, line) if report.stage == "message" else None


def _within(report: Report, rest: str, line: str) -> Place | None:
    """Reads a line between a traceback's header and its exception."""
    if line.startswith(("│", "╰", "[Previous line repeated")):  # the first two are rich's box
        if match := _BOXED_FRAME.match(line):
            _enter(report, _as_frame(match))
        return Place("code", "", report)
    if report.stage == "frames" and _indent(rest) > report.indent and "%|" not in line:
        report.statement = report.statement or line
        return Place("code", "", report)
    if EXCEPTION.match(line):
        return _ending(report, line)
    if report.stage == "frames" and report.unended and _is_class(line, report.statement):
        return _ending(report, line)
    if line and report.stage == "frames" and not report.indent and not report.statement:
        report.statement = line  # a paste has lost the indentation
        return Place("code", "", report)
    return None


def _is_class(line: str, statement: str) -> bool:
    """Tells an exception with an unusual name from another writer's ``INFO: ...`` or ``Epoch: 3``."""
    if not (match := _ANY_CLASS.match(line)):
        return False
    name = match["type"]
    if f"{name}(" in statement or statement.endswith(f"raise {name}"):
        return True
    if match["module"]:
        return name not in ("py", "cc", "cpp", "sh")
    is_number = (match["message"] or "")[:1].isdigit() and name[1:].islower()
    return name[0].isupper() and not name.isupper() and name not in ("Warning", "Note") and not is_number


def _ending(report: Report, line: str) -> Place:
    match = EXCEPTION.match(line) or _ANY_CLASS.match(line)
    assert match
    report.stage, report.type, report.message_lines = "message", match["type"], 0
    report.unended = max(report.unended - 1, 0)
    return Place("exception", line, report)


def _message(report: Report, line: str) -> Place | None:
    """Reads a line after an exception's first, until something shows that the message is over."""
    report.message_lines += 1
    if not line and report.lacks_message and report.message_lines < MAX_MESSAGE_LINES:
        return None
    foreign = _NEW_RECORD.match(line) or "%|" in line or TIME_OF_DAY.search(line) or EXCEPTION.match(line)
    if not line or report.message_lines > MAX_MESSAGE_LINES or (foreign and not _is_awaited(report, line)):
        report.stage = "over"
        return None
    return Place("message", line, report)


def _is_awaited(report: Report, line: str) -> bool:
    """Whether a line that looks like a record of its own is the rest of a message all the same."""
    return line.startswith("nccl") or (report.lacks_message and not CLOCK.search(line[:MAX_LEAD]))
