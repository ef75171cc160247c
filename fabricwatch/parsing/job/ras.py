"""NCCL's RAS reports, as JSON or text, and the deaths that its monitor mode announces.

Counts are of collectives launched, not finished, and leave out Send and Recv. Ranks are sampled at
different moments, so unequal counts mean something only once they have stopped moving.
"""

import re
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from fabricwatch.events import GroupStatus, Setup

Condition = Literal["unresponsive", "dead", "error"]

_FINE = (0, 7)  # ncclSuccess and ncclInProgress
_Number = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Word = Annotated[str, Meta(max_length=256, pattern=r"\A\S*\Z")]


class _State(Struct):
    init_state: int = 0
    async_error: int = 0
    unresponsive: bool = False
    considered_dead: bool = False


class _Rank(Struct):
    rank: _Number
    host: _Word | None = None
    pid: int | None = None
    status: _State = msgspec.field(default_factory=_State)
    collective_counts: dict[_Word, _Number] | None = None


class _Communicator(Struct):
    hash: Annotated[str, Meta(pattern=r"\A(0[xX])?[0-9a-fA-F]{1,16}\Z")]
    ranks: list[_Rank]
    secondary_hash: _Word = ""
    size: _Number | None = None
    missing_ranks: list[_Rank] = []


class _Report(Struct):
    communicators: list[_Communicator]


class _Peer(Struct):
    host: _Word | None = None
    pid: int | None = None
    addr: _Word = ""


class _Notice(Struct):
    event: str
    peer: _Peer | None = None


def _event(source: str, line: int, time: float | None, group: str, text: str) -> GroupStatus:
    return GroupStatus(
        time=time,
        host=None,
        source=source,
        line=line,
        origin="ras",
        rank=None,
        group=group,
        group_rank=None,
        enqueued=None,
        completed=None,
        text=text,
    )


def parse_ras_json(document: object, source: str, line: int, time: float | None) -> list[GroupStatus] | None:
    """The events of a decoded report or monitor notice; None if it is neither. ValueError if malformed."""
    if not isinstance(document, dict):
        return None
    try:
        if "communicators_count" in document or ("communicators" in document and "nccl_version" in document):
            return _report(msgspec.convert(document, _Report), source, line, time)
        if document.get("group") in ("LIFECYCLE", "TRACE") and "event" in document:
            return _notice(msgspec.convert(document, _Notice), source, line, time)
    except msgspec.ValidationError as error:
        raise ValueError(f"malformed RAS report: {error}") from None
    return None


def _report(report: _Report, source: str, line: int, time: float | None) -> list[GroupStatus]:
    events = []
    seen = set()
    for communicator in report.communicators:
        group = hex(int(communicator.hash, 16))
        if group in seen:
            group += f":{communicator.secondary_hash}"
        seen.add(group)
        # A missing rank that answers has merely left the communicator.
        lost = [r for r in communicator.missing_ranks if r.status.unresponsive or r.status.considered_dead]
        for rank in communicator.ranks + lost:
            condition, news = _describe(rank)
            text = f"rank {rank.rank} of communicator {group} (process {rank.pid} on {rank.host}) {news}"
            event = _event(source, line, time, group, text)
            event.host, event.pid, event.condition = rank.host or None, rank.pid, condition
            event.group_rank, event.nranks = rank.rank, communicator.size
            if rank.collective_counts is not None:
                event.counts, event.enqueued = rank.collective_counts, sum(rank.collective_counts.values())
            events.append(event)
    return events


def _describe(rank: _Rank) -> tuple[Condition | None, str]:
    state = rank.status
    if state.considered_dead:
        return "dead", "is considered dead"
    if state.unresponsive:
        return "unresponsive", "does not answer"
    if state.init_state not in _FINE:
        return "error", f"reports initialization error {state.init_state}"
    if state.async_error not in _FINE:
        return "error", f"reports asynchronous error {state.async_error}"
    launched = ", ".join(f"{count} {op}" for op, count in (rank.collective_counts or {}).items() if count)
    return None, f"has launched {launched or 'nothing'}"


def _notice(notice: _Notice, source: str, line: int, time: float | None) -> list[GroupStatus]:
    if notice.event != "PEER_DEAD":
        return []
    peer = notice.peer or _Peer()
    host = peer.host or peer.addr.partition("<")[0] or None
    who = "a process" if peer.pid is None else f"process {peer.pid}"
    event = _event(source, line, time, "", f"PEER_DEAD: {who} on {host or 'an unknown node'}")
    event.host, event.pid, event.condition = host, peer.pid, "dead"
    return [event]


_N = r"[0-9]{1,18}"
_PROCESS = rf"[Pp]rocess (?P<pid>{_N}) on node (?P<host>\S+)"
_LAUNCHED = rf"(?:launched up to operation (?P<count>{_N})|(?P<none>not launched any operations))"

# The lines that can only be from RAS. They are read anywhere, so that an excerpt of a report works too.
_OPENING = re.compile(
    r"(?P<start>NCCL version \S+ compiled with CUDA|Communicators\.\.\.)"
    rf"|#(?P<label>(?P<row>{_N})-{_N}) \((?P<hash>[0-9a-f]{{1,16}})\) (?P<kind>INCOMPLETE|ERROR|MISMATCH)"
    rf"| +(?P<dead>{_N} job process(?: is|es are) considered dead)"
    rf"| +(?P<silent>Missing communicator data from {_N} job process)"
    r"|(?:\[[-0-9 :]{19}\] )?(?P<notice>PEER_[A-Z_]+): "
)
# Each of those lines holds one of these, or starts with "#".
WORDS = (" compiled with CUDA", "Communicators...", " job process", "PEER_")
_FIRST = frozenset("NC# [P")

_PEER = re.compile(rf"{_PROCESS}|(?P<address>[0-9a-fA-F.:]{{2,45}})<[0-9]+>")
_LISTED_PROCESS = re.compile(rf"{_PROCESS} managing GPU")
_DIFFERENCE = re.compile(r"Communicator ranks have different (?:(?P<op>\w+) operation counts|status)$")
_SEVERAL = re.compile(rf"{_N} ranks have {_LAUNCHED}$")
_SEVERAL_OTHER = re.compile(rf"{_N} ranks (?:reported (?P<error>.+)|have status \w+)$")
_RANK = re.compile(
    rf"Rank (?P<rank>{_N})(?: has {_LAUNCHED}| reported (?P<error>.{{1,200}}?)| has status \w+)? -- "
    rf"(?:GPU .{{1,80}}? managed by {_PROCESS}|\[process information not found\])"
)
_TABLE_ROW = re.compile(
    rf"(?P<row>{_N}) +{_N} +{_N} +[-0-9]+ +(?P<ranks>{_N}) +{_N} +(?P<status>[A-Z]+) +(?P<errors>[A-Z,]+)$"
)
_HEADINGS = frozenset({"Job summary", "Errors", "Warnings", "INCOMPLETE", "DEAD", "TIMEOUT"})
_FILLER = re.compile(
    r"=+$|[0-9 ]+$|CUDA runtime version |(?:Nodes +)?Processes\b|\(total\) |per (?:node|process)\b"
    r"|Group +Comms |# +in group |The outlier node|Node \S+ running process|No communicator data"
    r"|Missing communicator data |(?:Initialization|Asynchronous) errors? on |\[could not find information"
    r"|Encountered \d+ communication timeout"
)

_MAX_GAP = 200  # other programs' lines between two of one report
_MAX_REMEMBERED = 65536


class RasText:
    """Picks the lines of text reports out of one stream of lines."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._last: int | None = None  # the number of the latest line, while inside a report
        self._sizes: dict[str, int] = {}  # ranks per communicator, by row of the summary table
        self._labels: dict[str, str] = {}  # the first communicator seen with each hash
        self._dead: set[tuple[str | None, int | None]] = set()
        self._begin_block()

    @property
    def until(self) -> int:
        """The last line that may belong to the report that is being read."""
        return 0 if self._last is None else self._last + _MAX_GAP

    def parse(self, text: str, number: int) -> Sequence[GroupStatus | Setup] | None:
        """The events of one line; None if it is no part of a report."""
        if self._last is not None and not 0 <= number - self._last <= _MAX_GAP:
            self._last = None
            self._begin_report()
        if text[:1] in _FIRST and (opening := _OPENING.match(text)):
            if opening["notice"]:
                return self._notice(text, number) if opening["notice"] == "PEER_DEAD" else []
            self._open(opening)
            self._last = number
            return []
        if self._last is None:
            return None
        events = self._inside(text.strip(), number)
        if events is not None:
            self._last = number
        return events

    def _begin_report(self) -> None:
        self._sizes.clear()
        self._labels.clear()
        self._dead.clear()
        self._begin_block()

    def _begin_block(self, condition: Condition | None = None) -> None:
        self._group = ""
        self._nranks: int | None = None
        self._op: str | None = None
        # What holds for ranks and processes that are listed with no words of their own.
        self._condition = condition
        self._count: int | None = None

    def _open(self, opening: re.Match[str]) -> None:
        if opening["start"]:
            self._begin_report()
        elif opening["hash"]:
            self._begin_block("unresponsive" if opening["kind"] == "INCOMPLETE" else None)
            self._group = hex(int(opening["hash"], 16))
            self._nranks = self._sizes.get(opening["row"])
            # Text has no secondary hash, so a namesake goes by its place in the table.
            label = opening["label"]
            known = self._nranks and len(self._labels) < _MAX_REMEMBERED
            if known and self._labels.setdefault(self._group, label) != label:
                self._group += f":{label}"
        else:
            self._begin_block("dead" if opening["dead"] else "unresponsive")

    def _inside(self, text: str, number: int) -> Sequence[GroupStatus | Setup] | None:
        if match := _RANK.match(text):
            return self._rank(match, number)
        if match := _SEVERAL.match(text):
            self._condition, self._count = None, int(match["count"] or 0)
            return self._events(match, number, self._count, None)
        if match := _LISTED_PROCESS.match(text):
            return self._events(match, number, None, self._condition)
        if match := _SEVERAL_OTHER.match(text):
            self._condition, self._count = _error(match["error"]), None
        elif match := _DIFFERENCE.match(text):
            self._op, self._condition, self._count = match["op"], None, None
        elif match := _TABLE_ROW.match(text):
            if len(self._sizes) < _MAX_REMEMBERED:
                self._sizes[match["row"]] = int(match["ranks"])
            # A healthy report lists no rank, so this row is all that it has to say.
            if match["errors"] == "OK":
                words = f"{match['status']} with {match['ranks']} ranks, and no error"
                return [Setup(None, None, self._source, number, None, "ras_communicators", words)]
        elif text in _HEADINGS:
            self._begin_block()
        elif not _FILLER.match(text):
            return None
        return []

    def _rank(self, match: re.Match[str], number: int) -> list[GroupStatus]:
        if match["count"] or match["none"]:
            return self._events(match, number, int(match["count"] or 0), None)
        if match["error"]:
            return self._events(match, number, None, _error(match["error"]))
        if " has status " in match[0]:
            return []
        return self._events(match, number, self._count, self._condition)

    def _events(
        self, match: re.Match[str], number: int, count: int | None, condition: Condition | None
    ) -> list[GroupStatus]:
        if condition is None and (count is None or not self._group):
            return []
        found = match.groupdict()
        event = _event(self._source, number, None, self._group, match.string)
        event.host, event.pid = found.get("host"), _number(found.get("pid"))
        event.group_rank, event.nranks = _number(found.get("rank")), self._nranks
        if count is not None:
            event.enqueued, event.counts = count, {self._op or "collective": count}
        if condition == "dead" and len(self._dead) < _MAX_REMEMBERED:
            self._dead.add((event.host, event.pid))
        elif condition == "unresponsive" and (event.host, event.pid) in self._dead:
            condition = "dead"
        event.condition = condition
        return [event]

    def _notice(self, text: str, number: int) -> list[GroupStatus]:
        event = _event(self._source, number, None, "", text.strip())
        event.condition = "dead"
        if peer := _PEER.search(text):
            event.host, event.pid = peer["host"] or peer["address"], _number(peer["pid"])
        return [event]


def _error(words: str | None) -> Condition | None:
    return "error" if words and "in progress" not in words.lower() else None


def _number(digits: str | None) -> int | None:
    return None if digits is None else int(digits)
