"""The values of one SNMP walk as events.

A walk goes column by column, and the ports' names come after many of their counters, so nothing can be
said until it is complete.
"""

import re
from collections.abc import Iterator
from typing import Annotated, NamedTuple

from msgspec import Meta

from fabricwatch.events import Counter, Event, Link, Neighbour, short_host
from fabricwatch.parsing.counter_names import UNREADABLE
from fabricwatch.parsing.switch.rows import MAX_NAME, Origin, SwitchRow
from fabricwatch.parsing.tables import Tables
from fabricwatch.resources import load_rows

MAX_VALUES = 200_000

# Rows with these names describe the switch. The others count something.
LLDP = frozenset({"lldp_port", "lldp_port_description", "remote_port_type", "remote_port", "remote_host"})
_TEXTS = LLDP - {"remote_port_type"} | {"system_name", "system_description", "port_name"}
_FACTS = _TEXTS | LLDP | {"ecn_counter_enabled"}
_PARTS = {
    "{port}": r"(?P<port>\d{1,10})",
    "{queue}": r"(?P<queue>\d{1,5})",
    "{queue+1}": r"(?P<queue>[1-9]\d{0,4})",
    "{priority}": r"(?P<priority>[0-7])",
    "*": r"\w{1,64}",
}
_MAC = re.compile(r"(?:[0-9a-f]{2}:){5}[0-9a-f]{2}", re.IGNORECASE)
_MAC_SUBTYPE = 3
_TRUE = 1


class SnmpRow(SwitchRow, kw_only=True, frozen=True):
    """A column of a MIB. A 64-bit column is preferred to a 32-bit one."""

    oid: Annotated[str, Meta(pattern=r"^[01](\.[0-9]{1,9}){2,63}\Z")]  # The column.
    symbol: str | None = None  # Its name in saved walks.
    # Parts joined by dots: ``{port}``, ``{queue}``, ``{queue+1}``, ``{priority}``, ``*``, or fixed values such
    # as ``0|unicast``.
    index: str = "{port}"
    system: str = ""  # The row applies only to a switch whose sysDescr holds this text.
    up: tuple[int, ...] = ()  # For ``link``, the values that mean up.
    down: tuple[int, ...] = ()  # Those that mean down.

    def __post_init__(self) -> None:
        parts = self.index.split(".")
        if not all(part in _PARTS or re.fullmatch(r"\w+(\|\w+)*", part) for part in parts):
            raise ValueError(f"index can hold {', '.join(_PARTS)} and values such as 0|unicast")
        if "{port}" not in parts and not self.name.startswith("system_"):
            raise ValueError("index needs {port}")
        if any(self.index.count("{" + field) > 1 for field in ("port", "queue", "priority")):
            raise ValueError("index names a field twice")
        self.check("{priority}" in parts)

    @property
    def meaning(self) -> tuple[object, ...]:
        """Equal for rows that are alternatives, such as a counter's 64-bit and 32-bit columns."""
        return self.name, self.direction, self.priority, "{queue" in self.index


class Value(NamedTuple):
    data: int | bytes
    wraps: bool = False  # a Counter32
    line: int = 0


class Mibs:
    def __init__(self, tables: Tables) -> None:
        self.rows = load_rows("snmp", SnmpRow, tables.user_folders)
        self.columns: dict[str, list[SnmpRow]] = {}  # in order of preference
        for row in self.rows:
            self.columns.setdefault(row.oid, []).append(row)
        self.symbols = {row.symbol: row.oid for row in reversed(self.rows) if row.symbol}
        self.indexes = {
            row.index: re.compile(
                r"\.".join(_PARTS.get(p, f"(?:{p})") for p in row.index.split(".")), re.ASCII
            )
            for row in self.rows
        }
        self._lengths = sorted({oid.count(".") + 1 for oid in self.columns}, reverse=True)

    def split(self, oid: str) -> tuple[str, str] | None:
        """A known column, and the index within it."""
        parts = oid.split(".")
        for length in self._lengths:
            if length < len(parts) and (column := ".".join(parts[:length])) in self.columns:
                return column, ".".join(parts[length:])
        return None

    def fits(self, column: str, data: int | bytes) -> bool:
        """Agents do put an empty string where a count belongs."""
        if self.columns[column][0].name in _TEXTS:
            return isinstance(data, bytes)
        return isinstance(data, int) and 0 <= data < UNREADABLE


def _text(data: int | bytes) -> str:
    if isinstance(data, int):
        return str(data)
    return data[:MAX_NAME].decode(errors="replace").strip("\0 \r\n")


def _port_id(data: int | bytes, subtype: int | bytes | None) -> str:
    if isinstance(data, bytes) and len(data) == 6:
        readable = data.isascii() and data.rstrip(b"\0").decode().isprintable() and any(data)
        if subtype == _MAC_SUBTYPE or not readable:
            return data.hex(":")
    text = _text(data)
    return text.lower() if _MAC.fullmatch(text) else text


class Walk:
    def __init__(self, mibs: Mibs) -> None:
        self._mibs = mibs
        self.columns: dict[str, dict[str, Value]] = {}
        self._size = 0

    def add(self, column: str, index: str, value: Value) -> None:
        if self._size >= MAX_VALUES:
            raise ValueError(f"more than {MAX_VALUES:,} values in one SNMP walk")
        self._size += 1
        self.columns.setdefault(column, {})[index] = value

    def text(self, name: str) -> str:
        return next((_text(value.data) for value in self._fact(name).values()), "")

    def ports(self) -> dict[str, str]:
        return {port: _text(value.data) for (port, _), value in self._fact("port_name").items()}

    def events(self, origin: Origin, ports: dict[str, str]) -> list[Event]:
        return [*self._neighbours(origin, ports), *self._samples(origin, ports)]

    def _cells(self, row: SnmpRow) -> Iterator[tuple[str, str | None, str | None, Value]]:
        pattern, shifted = self._mibs.indexes[row.index], "{queue+1}" in row.index
        for index, value in self.columns.get(row.oid, {}).items():
            if match := pattern.fullmatch(index):
                fields = match.groupdict()
                queue = str(int(fields["queue"]) - shifted) if "queue" in fields else None
                yield fields.get("port", ""), queue, fields.get("priority"), value

    def _fact(self, name: str) -> dict[tuple[str, str | None], Value]:
        found: dict[tuple[str, str | None], Value] = {}
        for row in self._mibs.rows:
            if row.name == name:
                for port, queue, _, value in self._cells(row):
                    if _text(value.data):
                        found.setdefault((port, queue), value)
        return found

    def _samples(self, origin: Origin, ports: dict[str, str]) -> list[Event]:
        switch, source, _, time = origin
        system, enabled = self.text("system_description"), self._fact("ecn_counter_enabled")
        events: dict[tuple[str | None, ...], Event] = {}
        by_priority = set()
        for row in self._mibs.rows:
            if row.name in _FACTS or (system and row.system not in system):
                continue
            for index, queue, priority, (raw, wraps, line) in self._cells(row):
                port, priority = ports.get(index) or f"ifIndex.{index}", row.priority or priority
                key = row.name, port, row.direction, queue, priority
                if key in events or not isinstance(raw, int):
                    continue
                if row.name == "link":
                    if raw in row.up or raw in row.down:
                        events[key] = Link(
                            time, None, source, line, switch=switch, port=port, up=raw in row.up
                        )
                    continue
                # A counter that is switched off reads 0.
                if row.name == "ecn_marked_packets" and enabled.get((index, queue), (_TRUE,))[0] != _TRUE:
                    continue
                events[key] = row.sample(
                    raw, Origin(switch, source, line, time), port, queue, priority, wraps
                )
                if priority and priority.isdigit():
                    by_priority.add(key[:3])
        # A sum over the priorities would report each pause twice.
        return [
            event
            for key, event in events.items()
            if not (isinstance(event, Counter) and event.priority == "all" and key[:3] in by_priority)
        ]

    def _neighbours(self, origin: Origin, ports: dict[str, str]) -> Iterator[Neighbour]:
        remotes: dict[str, dict[str, dict[str, Value]]] = {}  # by local port, then by whole index
        for row in self._mibs.rows:
            if row.name in LLDP and row.name.startswith("remote_"):
                for index, value in self.columns.get(row.oid, {}).items():
                    if match := self._mibs.indexes[row.index].fullmatch(index):
                        remotes.setdefault(match["port"], {}).setdefault(index, {}).setdefault(
                            row.name, value
                        )
        ids, descriptions = self._fact("lldp_port"), self._fact("lldp_port_description")
        names = set(ports.values())
        for number, entries in remotes.items():
            own = _port_id(ids[number, None].data, None) if (number, None) in ids else ""
            described = _text(descriptions[number, None].data) if (number, None) in descriptions else ""
            # LLDP numbers the ports in its own way, which is ifIndex on many switches but not on all.
            if own not in names and described in names:
                own = described
            elif own not in names and (not own or own.isdigit() or _MAC.fullmatch(own)):
                own = ports.get(number) or f"ifIndex.{number}"
            for entry in entries.values():
                data = {name: value.data for name, value in entry.items()}
                host = short_host(_text(data.get("remote_host", b"")))
                port = _port_id(data.get("remote_port", b""), data.get("remote_port_type"))
                if host or port:
                    line = max(value.line for value in entry.values())
                    yield Neighbour(
                        origin.time, None, origin.source, line, origin.switch, own, host or None, port or None
                    )
