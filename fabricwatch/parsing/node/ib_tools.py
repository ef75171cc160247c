"""Saved output of ``perfquery`` and ``ibnetdiscover -p``, and UFM Telemetry's CSV and JSON."""

import csv
import re

from msgspec.structs import replace

from fabricwatch.events import Event
from fabricwatch.parsing.counter_names import CounterNames, raw_value
from fabricwatch.parsing.job.nccl import Origin
from fabricwatch.parsing.node.infiniband import MAX_NODES, Nodes, guid, names_a_port

_HEADER = re.compile(
    r"# (Port[\w -]{0,80}) counters: (?:Lid (\d{1,5})|DR path slid \d+; dlid \d+; ([\d,]{1,256}))"
    r"(?: Gid \S+)? port (\d{1,3})\b",
    re.ASCII,
)
_FIELD = re.compile(r"(\w{1,64}):\.+(\S*)", re.ASCII)
_END = r"(SW|CA) +(\d{1,5}) +(\d{1,3}) +(0x[0-9a-f]{16})"
_CABLE = re.compile(rf"{_END} [^'(-]{{0,40}}(?:- {_END} \( '([^']*)' - '([^']*)' \)|'([^']*)')", re.ASCII)


def _cells(text: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([text]))]
    except csv.Error as error:
        raise ValueError(f"UFM CSV: {error}") from None


class IbTools:
    def __init__(self, names: CounterNames) -> None:
        self._names = names
        self._nodes = Nodes()
        self._guids: dict[str, str] = {}  # by LID
        self._block: tuple[str, str, bool] | None = None  # the node, its port, and if counters are narrow
        self._narrow: dict[tuple[str, str, str], bool] = {}
        self._columns: list[str] = []

    def line(self, text: str, at: Origin) -> list[Event] | None:
        if text.startswith("# Port") and "counters:" in text:
            self._block = None
            if not (header := _HEADER.match(text)):
                return None
            kind, lid, route, port = header.groups()
            node = self._guids.get(lid, f"lid-{lid}") if lid else f"route-{route}"
            self._block = node, port, "extended" not in kind
            return []
        if self._block and (field := _FIELD.fullmatch(text)):
            return self._field(field[1], field[2], *self._block, at)
        if text.startswith(("SW ", "CA ")) and (cable := _CABLE.fullmatch(text)):
            return self._cable(cable, at)
        return self._row(text, at) if self._columns or "timestamp" in text else None

    def document(self, document: object, at: Origin) -> list[Event] | None:
        rows = document.get("values", [document]) if isinstance(document, dict) else document
        if not isinstance(rows, list) or not rows or not self._is_ufm(rows[0]):
            return None
        if not all(isinstance(row, dict) for row in rows):
            raise ValueError("UFM's values should be objects")
        return [event for row in rows for event in self._nodes.record(row, self._names, at)]

    def _is_ufm(self, row: object) -> bool:
        return isinstance(row, dict) and names_a_port(row) and not self._names.fabric.keys().isdisjoint(row)

    def _field(self, key: str, value: str, node: str, port: str, narrow: bool, at: Origin) -> list[Event]:
        if (meaning := self._names.perfquery.get(key)) is None or (raw := raw_value(value)) is None:
            return []
        if len(self._narrow) >= 10 * MAX_NODES:
            self._narrow.clear()
        # With and without -x a counter has different totals, which would read as resets and bursts.
        if self._narrow.setdefault((node, port, meaning.name), narrow) != narrow:
            return []
        return [
            self._nodes.sample(meaning if narrow else replace(meaning, sticks_at=None), raw, node, port, at)
        ]

    def _cable(self, cable: re.Match[str], at: Origin) -> list[Event]:
        kind, lid, port, near, far_kind, far_lid, far_port, far, name, far_name, lone_name = cable.groups()
        for node, its_lid, description in ((near, lid, name or lone_name), (far, far_lid, far_name)):
            if node:
                self._nodes.describe(guid(node), description or "")
                self._guids[its_lid] = node
        # A whole listing has each cable from both ends. One that was filtered may have only the adapter's.
        if far and kind == "SW":
            return [self._nodes.neighbour(near, port, far, far_port, at)]
        return [self._nodes.neighbour(far, far_port, near, port, at)] if far_kind == "SW" else []

    def _row(self, text: str, at: Origin) -> list[Event] | None:
        if "," not in text or not (text[0].isdigit() or "timestamp" in text):
            return None
        if not text[0].isdigit():
            if "guid" not in text.lower() or not self._is_ufm(dict.fromkeys(cells := _cells(text), "x")):
                return None
            self._columns = cells
            return []
        if not self._columns or "0x" not in text:
            return None
        if len(cells := _cells(text)) < len(self._columns):
            raise ValueError("a row of UFM's CSV is shorter than its header")
        return self._nodes.record(dict(zip(self._columns, cells, strict=False)), self._names, at)
