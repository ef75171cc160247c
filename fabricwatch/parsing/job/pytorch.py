"""PyTorch's watchdog messages, and the table of failures that torchrun prints."""

import re

from fabricwatch.events import Event, GroupStatus, Setup, Timeout, short_host
from fabricwatch.parsing.job.nccl import Origin

WATCHDOG = "Watchdog caught collective operation timeout"
# Where a C++ log message starts, also in the middle of another writer's line.
START = re.compile(r"(?:\[rank\d{1,7}\]: ?)?\[[IWEF](?:\d{3,4} [\d:.]+)? \w+\.cpp:\d+\] ", re.ASCII)

_TIMEOUT = re.compile(
    rf"(?:\[Rank (?P<rank>\d{{1,7}})\] )?{WATCHDOG}(?:: WorkNCCL\((?:SeqNum=(?P<seq>\d{{1,19}}), )?OpType=(?P<op>\w+),"
    r"(?: NumelIn=(?P<in>\d{1,20}), NumelOut=(?P<out>\d{1,20}),)?(?:.{0,200}? ran for (?P<ms>\d{1,12}) milli)?)?",
    re.ASCII,
)
# The nccl2 backend, and the torchcomms library that it came from, name no operation.
_NCCL2_TIMEOUT = re.compile(
    r"\[TC\](?:\[rank=(?P<rank>\d{1,7})\])?(?:\[name=(?P<group>[^\]]{0,128})\])? "
    r"(?:Operation timed out after (?P<ms>\d{1,12}) ms|.{0,200}watchdog detected operation timeout)",
    re.ASCII,
)
MAX_REMEMBERED = 20_000
_GROUP = re.compile(r"\[(?:PG (?:ID )?(\d+) (?:PG GUID (\w+)(?:\([^)]*\))? )?)?Rank (\d{1,7})\]", re.ASCII)
_STATUS = re.compile(
    r"[Ll]ast enqueued (?:NCCL )?work: (-?\d{1,20}), (?:last started (?:NCCL )?work: [^,]{1,100}, )?"
    r"last completed (?:NCCL )?work: (-?\d{1,20})",
    re.ASCII,
)
_STATUS_STARTS = ("failure detected by watchdog", "Timeout at NCCL work", "Received a dump signal")
WORDS = (WATCHDOG, "ast enqueued", "[TC]", *_STATUS_STARTS)  # each message that is read here holds one
_FAILURE_FIELD = re.compile(r" {1,3}(time|host|rank|exitcode) +: (\S+)(?: \(pid: (\d{1,9})\))?", re.ASCII)


def is_cut_short(text: str) -> bool:
    """A terminal may have wrapped this message, so that its numbers are on the next line."""
    if WATCHDOG in text:
        return " milliseconds" not in text
    return any(start in text for start in _STATUS_STARTS) and not _STATUS.search(text)


class PyTorchMessages:
    def __init__(self) -> None:
        self._timeouts: set[tuple[str | None, ...]] = set()
        self._failure: dict[str, str] = {}
        self.failed: tuple[str, int, int] | None = None  # host, pid and rank of torchrun's current entry

    def parse(self, text: str, at: Origin, rank: int | None) -> list[Event] | None:
        if WATCHDOG in text:
            return self._timeout(text, at, rank)
        if "[TC]" in text and (timeout := _NCCL2_TIMEOUT.search(text)):
            return self._nccl2_timeout(timeout, at, rank)
        if "ast enqueued" in text and (status := _STATUS.search(text)) and (tag := _GROUP.search(text)):
            enqueued, completed = max(int(status[1]), 0), max(int(status[2]), 0)
            # The counts in a dump signal are the default group's, whichever group hung.
            signalled = "dump signal" in text
            default = signalled or tag[1] in (None, "0")
            group = "0" if default else tag[2] or f"local-{tag[1]}"
            group_rank = rank if default and rank is not None else int(tag[3])
            rank = group_rank if default else rank
            # Some versions print uninitialised memory until a first collective has finished.
            finished = completed if completed <= enqueued else 0
            return [GroupStatus(*at, rank, group, group_rank, enqueued, finished, text, signalled=signalled)]
        return None

    def _timeout(self, text: str, at: Origin, rank: int | None) -> list[Event]:
        match = _TIMEOUT.search(text)
        assert match
        # The exception and its what() repeat the message word for word.
        identity = match.groups()
        if identity in self._timeouts and (rank is None or "exception" in text[: match.start()]):
            return []
        self._remember(identity)
        group_rank, seq, numel_in, numel_out, ms = (
            int(match[name]) if match[name] else None for name in ("rank", "seq", "in", "out", "ms")
        )
        waited = None if ms is None else ms / 1000
        return [Timeout(*at, rank, group_rank, seq, match["op"], text, numel_in, numel_out, waited)]

    def _nccl2_timeout(self, match: re.Match[str], at: Origin, rank: int | None) -> list[Event]:
        # The line that announces the abort follows the timeout's own.
        identity = str(rank), match["rank"], match["group"]
        if identity in self._timeouts and not match["ms"]:
            return []
        self._remember(identity)
        group_rank = int(match["rank"]) if match["rank"] else None
        if rank is None and match["group"] == "0":
            rank = group_rank
        waited = int(match["ms"]) / 1000 if match["ms"] else None
        return [
            Timeout(
                *at, rank, group_rank, None, None, match.string, waited=waited, group=match["group"] or None
            )
        ]

    def _remember(self, identity: tuple[str | None, ...]) -> None:
        if len(self._timeouts) > MAX_REMEMBERED:
            self._timeouts.clear()
        self._timeouts.add(identity)

    def failure_table(self, text: str, at: Origin) -> list[Event] | None:
        """Ties a rank to its host and pid. The indented traceback that follows is that rank's."""
        if text and not text.startswith(" "):
            self.failed = None
        if not (match := _FAILURE_FIELD.match(text)):
            return None
        self._failure[match[1]] = match[2]
        rank, host = self._failure.get("rank", ""), self._failure.get("host")
        if not (match[3] and host and rank.isascii() and rank.isdigit() and len(rank) < 8):
            return None
        self._failure = {}
        self.failed = short_host(host), int(match[3]), int(rank)
        return [Setup(*at._replace(host=self.failed[0]), self.failed[1], "rank", rank)]
