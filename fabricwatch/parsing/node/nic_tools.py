"""Saved output of NIC and InfiniBand tools.

The tools print neither their host nor the time, so both are taken from what people save around them:
a shell prompt, the prefix of pdsh or clush, a line from ``date``.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from fabricwatch.events import Counter, Event, short_host
from fabricwatch.parsing import snapshots
from fabricwatch.parsing.job.nccl import Origin
from fabricwatch.parsing.node import rdma_tool
from fabricwatch.parsing.node.ethtool_text import EthtoolText
from fabricwatch.parsing.node.ib_tools import IbTools
from fabricwatch.parsing.tables import Tables

MAX_DATED = 200_000

_HOST = r"[A-Za-z0-9][\w.-]{0,252}"
_PREFIX = re.compile(rf'({_HOST}): (?=NIC statistics:|link \S+/\d|\[\{{"if| {{4}})', re.ASCII)
_PROMPT = re.compile(rf"(?:\(\S{{1,64}}\) )?\[?[\w.-]{{1,64}}@({_HOST})[^$#%]{{0,256}}[$#%] ", re.ASCII)
_REMOTE = re.compile(r"\b(?:ssh|pdsh|clush|srun|kubectl)\b")
_SSH = re.compile(rf"\bssh (?:[\w.-]+@)?({_HOST}) ", re.ASCII)
_COMMAND = re.compile(r"\b(?:ethtool (?:-S|--statistics) |rdma (?:-\w+ )*(?:stat|link)|perfquery\b)")
_ISO = re.compile(r"\d{4}-\d\d-\d\d[T ][\d:.,]{8,18} ?(?:Z|[+-]\d\d:?\d\d)")
_EPOCH = re.compile(r"[12]\d{9}(?:\.\d{1,9})?", re.ASCII)
_DATES = ("%a %b %d %H:%M:%S UTC %Y", "%a %b %d %I:%M:%S %p UTC %Y", "%a %d %b %Y %I:%M:%S %p UTC")


def _time(text: str) -> float | None:
    """Of a line that holds a time with its zone, and nothing else."""
    if _EPOCH.fullmatch(text):
        return float(text)
    if _ISO.fullmatch(text):
        with suppress(ValueError):
            return datetime.fromisoformat(text).timestamp()
    for layout in _DATES if " UTC" in text else ():
        with suppress(ValueError):
            return datetime.strptime(text, layout).replace(tzinfo=UTC).timestamp()
    return None


class NicTools:
    def __init__(self, tables: Tables, source: str) -> None:
        self._names, self._source = tables.counters, source
        self._series = snapshots.series(source)
        self._ethtool = EthtoolText(tables.counters)
        self._infiniband = IbTools(tables.counters)
        self._host: str | None = None
        self._time: float | None = None
        self._dated: dict[tuple[str | None, ...], float] = {}

    def line(self, text: str, number: int) -> list[Event] | None:
        if not (text := text.rstrip()):
            return None
        at = Origin(self._time, self._host, self._source, number)
        body = text
        if prefix := _PREFIX.match(text):
            body, at = text[prefix.end() :], at._replace(host=short_host(prefix[1]))
        events = self._ethtool.line(body, at)
        if events is None and prefix and body.startswith("["):
            with suppress(msgspec.DecodeError, RecursionError):
                events = rdma_tool.parse_document(msgspec.json.decode(body), self._names, at)
        if events is None and body.startswith("link "):
            events = rdma_tool.parse_line(body, self._names, at)
        if events is None:
            events = self._infiniband.line(text, at)
        if events is None and len(text) < 512:
            events = self._surroundings(text)
        return events and self._placed(events)

    def document(self, document: object, number: int) -> list[Event] | None:
        at = Origin(self._time, self._host, self._source, number)
        events = rdma_tool.parse_document(document, self._names, at)
        return self._placed(events) if events else self._infiniband.document(document, at)

    def close(self) -> list[Event]:
        return self._placed(self._ethtool.close())

    def _surroundings(self, text: str) -> list[Event] | None:
        """Such a line is no telemetry itself, so it is claimed only if it ends a block."""
        if len(text) < 48 and (time := _time(text.lstrip("#= ").rstrip("= "))):
            self._time = time
            return self._ethtool.close() or None
        if not ("ethtool" in text or "rdma" in text or "perfquery" in text) or not _COMMAND.search(text):
            return None
        events = self._ethtool.close()
        self._ethtool.command(text)
        named = _SSH.search(text) if _REMOTE.search(text) else _PROMPT.match(text)
        self._host = short_host(named[1]) if named else None
        return events or None

    def _placed(self, events: list[Event]) -> list[Event]:
        if len(self._dated) >= MAX_DATED:
            self._dated.clear()
        for c in events:
            if not isinstance(c, Counter):
                continue
            if not c.host and not c.switch:
                c.source = self._series
            if c.time and c.time == self._time:
                # A time dates one reading of each counter. A second was taken later, by who knows how much.
                key = (c.name, c.host, c.device, c.switch, c.port, c.direction, c.priority)
                if self._dated.get(key) == c.time:
                    c.time = None
                else:
                    self._dated[key] = c.time
        return events
