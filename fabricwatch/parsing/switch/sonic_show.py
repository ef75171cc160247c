"""The tables that SONiC's ``show`` commands print. Their columns vary, so the header decides."""

import re
from typing import NamedTuple

from fabricwatch.events import Event
from fabricwatch.parsing.counter_names import raw_value
from fabricwatch.parsing.switch.sonic_db import STORMED, At

_TITLES = {
    "Egress shared pool occupancy per ": "queue_watermark_bytes",
    "Ingress shared pool occupancy per PG": "pg_watermark_bytes",
    "Ingress headroom per PG": "headroom_watermark_bytes",
    "Shared pool maximum occupancy": "pool_watermark_bytes",
}
_QUEUE_COLUMNS = {
    "EcnMarked/pkts": "ecn_marked_packets",
    "Counter/pkts": "tx_packets",
    "Counter/bytes": "tx_bytes",
    "Drop/pkts": "queue_drops",
}
_NUMBERED = re.compile(r"(UC|MC|ALL|PG|PFC)(\d{1,3})", re.ASCII)
_RULE = re.compile(r"\s*--[- ]*")
_ROW = re.compile(r"\s*[A-Za-z][\w./:-]{0,63}\s+(?:[\d,/]++|N/A|[A-Z]{2,3}\d++|stormed|operational)(?:\s|$)")


class _Column(NamedTuple):
    name: str
    queue: str | None = None
    direction: str | None = None
    priority: str | None = None


class ShowTables:
    def __init__(self) -> None:
        self._title: str | None = None
        self._layout: str | None = None  # what names a row: "port", "queue" or "watchdog"
        self._columns: list[_Column | None] = []

    def parse(self, text: str, at: At) -> list[Event] | None:
        if text.isspace():
            return None
        if self._layout:
            if _RULE.fullmatch(text):
                return []
            if _ROW.match(text):
                return self._row(text.split(), at)
            self._layout = None
        text = text.strip()
        title, self._title = self._title, None
        if text.startswith(("Port ", "Pool ", "QUEUE ")):
            return [] if self._header(text.split(), title) else None
        self._title = next((name for start, name in _TITLES.items() if text.startswith(start)), None)
        return [] if self._title else None

    def _header(self, words: list[str], title: str | None) -> bool:
        numbered = [match for word in words if (match := _NUMBERED.fullmatch(word))]
        if words[1] in ("Rx", "Tx") and len(numbered) == len(words) - 2 > 0:
            self._layout = "port"
            self._columns = [
                _Column("pause_frames", None, words[1].lower(), match[2]) if int(match[2]) < 8 else None
                for match in numbered
            ]
        elif title and len(numbered) == len(words) - 1:
            self._layout, self._columns = "port", [_Column(title, match[2]) for match in numbered]
        elif title and words == ["Pool", "Bytes"]:
            self._layout, self._columns = "port", [_Column(title)]
        elif words[:2] == ["Port", "TxQ"]:
            self._layout = "queue"
            self._columns = [_Column(name) if (name := _QUEUE_COLUMNS.get(w)) else None for w in words[2:]]
        elif words[:4] == ["QUEUE", "STATUS", "STORM", "DETECTED/RESTORED"]:
            self._layout = "watchdog"
        return self._layout is not None

    def _row(self, words: list[str], at: At) -> list[Event]:
        port, *cells = words
        queue = None
        if self._layout == "watchdog":
            return _watchdog(port, cells, at)
        if self._layout == "queue":
            if not (numbered := _NUMBERED.fullmatch(cells.pop(0))):
                return []  # a virtual output queue, whose numbers are not the egress queues'
            queue = numbered[2]
        if len(cells) != len(self._columns):
            raise ValueError("a row of a SONiC table does not fit its header")
        return [
            at.sample(column.name, raw, port, queue or column.queue, column.direction, column.priority)
            for column, cell in zip(self._columns, cells, strict=True)
            if column and (raw := raw_value(cell.replace(",", ""))) is not None
        ]


def _watchdog(name: str, cells: list[str], at: At) -> list[Event]:
    port, _, queue = name.partition(":")
    if len(cells) < 2 or not queue.isdecimal() or "/" not in cells[1]:
        raise ValueError("a row of a SONiC table does not fit its header")
    events: list[Event] = []
    if cells[1][0].isdecimal() and (detected := raw_value(cells[1].partition("/")[0])) is not None:
        events.append(at.sample("pfc_watchdog_events", detected, port, queue))
    if cells[0] in STORMED:
        events.append(at.link(port, queue, stormed=STORMED[cells[0]]))
    return events
