"""A job's error messages and timeouts, and which of them still stand.

Healthy jobs print errors too. One stands unless the job made progress after it, it followed a cancellation,
or it is the noise of shutting down after the job completed.
"""

import re
from collections.abc import Iterable
from textwrap import shorten

from msgspec import Struct
from msgspec.structs import replace

from fabricwatch import events as e
from fabricwatch.diagnosis.evidence.course import Course
from fabricwatch.diagnosis.evidence.moments import Moment, first_of, precedes
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.diagnosis.evidence.roster import Who
from fabricwatch.parsing.job.faults import reworded
from fabricwatch.parsing.tables import Signature, fill
from fabricwatch.verdict import Evidence

OUTLIVING_STEPS = 2
# A dying process flushes its output, so this many earlier steps can be printed after its error.
BUFFERED_STEPS = 300
# From a process's last words to its launcher's report. torchrun first gives the other ranks 30 seconds to end.
EXIT_DELAY = 40
MAX_EXITS = 256
LATE_LINES = 1000  # by which a dead process's output can follow the report of its death
MAX_MESSAGE = 240
_LOGGER_PREFIX = re.compile(r"^(?:\[[^\]]{0,120}\]:? *){1,6}")
_SAVES = re.compile(r"save|checkpoint")
OWN_ROLES = ("setup", "crash", "exception")


class Error(Struct):
    """A line that matched a signature."""

    event: e.Fault
    signature: Signature
    who: Who
    at: Moment
    steps_since: int = 0  # step lines that followed it in its stream
    ran_on: bool = False  # its process made many more calls
    read_at: float = 0.0  # for a line with no time of its own
    uncaught: bool = False
    copies: int = 0  # further lines that say the same, as other ranks with no label print
    is_last: bool = False  # its file ends with it, and the job has no other that goes on
    dated_by_exit: bool = False  # its time comes from the launcher's report of its process

    def detail(self, name: str) -> str | None:
        return (self.event.details or {}).get(name)

    @property
    def is_fatal(self) -> bool:
        return self.signature.fatal or self.uncaught

    @property
    def is_own(self) -> bool:
        """Whether it is of the rank's own making, and no reaction to a peer or to being shut down."""
        row = self.signature
        return row.role in OWN_ROLES and not (row.secondhand or row.exit_status)

    @property
    def delay(self) -> float:
        """How long after the fault its time can be."""
        return self.signature.delay or (EXIT_DELAY if self.dated_by_exit else 0)

    @property
    def meaning(self) -> str:
        return fill(self.signature.meaning, self.event.details or {}) or self.signature.name

    @property
    def next_step(self) -> str:
        return fill(self.signature.next_step, self.event.details or {})

    @property
    def message(self) -> str | None:
        """The job's own words for it: an exception's message, or else the line without a logger's prefix."""
        # The meaning of an exit status or an Xid says it all, and a sidecar's summary has no lines.
        is_told = self.signature.exit_status or self.signature.role == "gpu" or not self.event.line
        if self.detail("message") or self.detail("type") or is_told:
            return self.detail("message")
        return shorten(_LOGGER_PREFIX.sub("", self.event.text), MAX_MESSAGE, placeholder="...") or None

    @property
    def particulars(self) -> str:
        """What follows its meaning in a summary: the exception's type, its place in the user's code, its words."""
        place = " at ".join(filter(None, (self.detail("type"), self.detail("frame"))))
        return (f" ({place})" if place else "") + (f": {self.message}" if self.message else "")


class Wait(Struct):
    """A rank's report that it gave up on a collective."""

    event: e.Timeout
    who: Who
    at: Moment
    steps_since: int = 0
    read_at: float = 0.0

    @property
    def began(self) -> float:
        return self.at.time - (self.event.waited or 0) if self.at.time else 0.0


def quote_errors(errors: Iterable[Error], limit: int = 3, note: str = "") -> list[Evidence]:
    """Quotes the first few that differ. PyTorch repeats NCCL's last warning, and a copy proves nothing more."""
    firsts: dict[tuple[str, str | None], e.Fault] = {}
    for fault in (error.event for error in errors):
        if len(firsts) == limit:
            break
        if fault.pid is not None or all(text != fault.text for text, _ in firsts):
            firsts.setdefault((fault.text, fault.host), fault)
    return [quote(fault, ": ".join(filter(None, (fault.host, note)))) for fault in firsts.values()]


def last_links(errors: list[Error]) -> list[Error]:
    """Keeps one error of each chain of exceptions: the last, unless an earlier one says more."""
    by_line = {(error.event.source, str(error.event.line)): error for error in reversed(errors)}
    dropped = set()
    for error in errors:
        earlier = by_line.get((error.event.source, error.detail("replaces") or ""))
        if not earlier or earlier is error or "hint" in (earlier.signature.role, error.signature.role):
            continue
        kept, gone = (earlier, error) if _says_more(earlier, error) else (error, earlier)
        kept.uncaught |= gone.uncaught or (gone.signature.fatal and gone.signature.role == "consequence")
        if kept is earlier and (kept.detail("message") or "").endswith(":") and error.detail("message"):
            # Its words only announce the error that it wraps.
            kept.event = reworded(kept.event, error.event.text)
        by_line[error.event.source, str(error.event.line)] = kept
        dropped.add(id(gone))
    return [error for error in errors if id(error) not in dropped]


def _says_more(earlier: Error, later: Error) -> bool:
    """Says whether an earlier link of a chain is the better one to report.

    A handler often wraps a known error in a vague one, or fails in turn because the peers have gone.
    """
    row = earlier.signature
    if later.signature.role == "exception" and not later.signature.fatal:
        return row.secondhand or (row.fatal and row.role != "consequence")
    return earlier.is_own and later.signature.secondhand


def before_own_deaths(errors: list[Error]) -> list[Error]:
    """Moves a process's traceback up to the report of its death, which Ray passes on sooner than its output."""
    deaths = {(e.event.source, e.event.pid): e for e in errors if e.signature.exit_status and e.event.pid}

    def moved(error: Error) -> Error:
        death = deaths.get((error.event.source, error.event.pid or 0))
        if not (death and error.is_own and error.detail("traceback")):
            return error
        # A restarted container has the same pids again.
        is_soon = (
            0 < error.event.line - death.event.line <= LATE_LINES and error.steps_since == death.steps_since
        )
        is_same = is_soon and error.event.host in (None, death.event.host)
        return replace(error, at=death.at, who=death.who, uncaught=True) if is_same else error

    return list(map(moved, errors))


def date_by_exits(errors: list[Error], timeouts: list[Wait], course: Course) -> list[Error]:
    """Dates each fatal error that has no time by the launcher's report that its process has exited.

    A process can linger after its error until a watchdog ends it, so an exit after a timeout dates nothing.
    """
    first_timeout = first_of(wait.at for wait in timeouts)
    exits = [
        error
        for error in errors
        if error.at.time and (error.signature.exit_status or error.signature.shows == "first_exit")
        if not timeouts or precedes(error.at, first_timeout)
    ][:MAX_EXITS]

    def dated(error: Error) -> Error:
        if not (end := next((end for end in exits if _is_exit_after(end, error)), None)):
            return error
        # A signal that the process and its launcher both tell of is one event.
        delay = 0 if end.signature is error.signature else EXIT_DELAY
        earliest = min(max(end.at.time - delay, course.moved), end.at.time)
        at, who = Moment(earliest, error.at.places, end.at.time - earliest), error.who
        return replace(error, at=at, who=who if who.is_one_process else end.who, dated_by_exit=True)

    return [dated(error) if error.is_fatal and not error.at.time else error for error in errors]


def _is_exit_after(end: Error, error: Error) -> bool:
    if precedes(end.at, error.at) or not end.who.is_one_process:
        return False
    if error.who.is_one_process:
        return error.who.key == end.who.key
    return end.signature is error.signature and error.who.host in (None, end.who.host) and not error.copies


def is_outlived(error: Error, course: Course) -> bool:
    if error.ran_on or error.steps_since >= OUTLIVING_STEPS or course.moved_after(error.at.time):
        return True
    # A server goes on after a bad request. It may also go on without one of its replicas, which is no recovery.
    is_lasting = error.uncaught or error.signature.hardware or error.signature.exit_status
    return not is_lasting and 0 < error.at.time < course.served_at - course.few_steps


def standing_errors(errors: list[Error], course: Course) -> list[Error]:
    """Returns those that neither later progress nor the job's end explains."""
    unexcused = [error for error in errors if not _is_excused(error, course)]
    standing = [error for error in unexcused if not is_outlived(error, course)]
    if not course.failure_report or any(error.is_own and error.is_fatal for error in standing):
        return standing
    # The job died, and nothing after its last steps says why. So those steps may have come out of a buffer.
    return [
        error for error in unexcused if _may_precede_a_flush(error, course) or not is_outlived(error, course)
    ]


def _may_precede_a_flush(error: Error, course: Course) -> bool:
    in_time = not error.ran_on and not course.moved_after(error.at.time)
    deadly = error.is_fatal and error.signature.role in OWN_ROLES
    return deadly and in_time and error.steps_since <= BUFFERED_STEPS


def _is_excused(error: Error, course: Course) -> bool:
    if (cancelled := course.cancellation) and not precedes(error.at, cancelled.at):
        # In another file, with no times, only what a cancellation cannot cause still counts.
        survives = error.signature.hardware or (error.is_own and error.is_fatal)
        if precedes(cancelled.at, error.at) or not survives:
            return True
    if error.is_fatal and error.signature.role in OWN_ROLES and course.is_past_shutdown(error.at):
        return False
    if (completed := course.completion) and not precedes(error.at, completed.at):
        follows = precedes(completed.at, error.at) or course.reached_last_step
        return _is_shutdown_noise(error) and (follows or not course.failure_report)
    return False


def _is_shutdown_noise(error: Error) -> bool:
    """Says whether ranks print this on their way out.

    Closed connections, aborts and a lost store are noise. What a rank dies of by itself is not, nor is
    whatever it dies of while it saves.
    """
    function = (error.detail("frame") or "").rpartition(" in ")[2]
    is_deadly = error.uncaught and (error.is_own or _SAVES.search(function))
    return error.signature.role not in ("stuck", "absent") and not is_deadly


def standing_waits(waits: Iterable[Wait], course: Course) -> list[Wait]:
    """Returns the timeouts that the job did not outlive, and that no cancellation caused."""
    cancelled = course.cancellation
    return [
        wait
        for wait in waits
        if wait.steps_since < OUTLIVING_STEPS and not course.moved_after(wait.at.time)
        if not (cancelled and precedes(cancelled.at, wait.at))
    ]
