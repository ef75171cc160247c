"""QoS counters as Cumulus Linux prints them: ``nv show interface PORT counters qos -o json``.

That output names neither the switch nor the port, so both come from what surrounds it.

The names come from the first of these that has them: a key around the counters, the saved prompt and command,
or a file name like ``SWITCH_swp1.json``. Failing those, the switch is the file's stem and the port ``unknown``.
"""

import re
from collections.abc import Iterator
from typing import Any, Literal

from fabricwatch.events import Event, short_host
from fabricwatch.parsing.counter_names import raw_value
from fabricwatch.parsing.switch.rows import MAX_NAME, Origin, SwitchRow
from fabricwatch.parsing.tables import Tables
from fabricwatch.resources import load_rows

MAX_DEPTH = 5

_WRAPPERS = frozenset({"interface", "counters", "qos"})
_PORT_IN_NAME = re.compile(r"(?:^|[-_.])(swp\d+(?:s\d+)?)(?![^-_.])")
_COMMAND = re.compile(r"\bnv show interface (swp\d{1,4}(?:s\d{1,2})?) (?:counters|qos)\b")
_PROMPT = re.compile(r"[\w.-]{1,64}@([\w-]{1,64})[:.]")


class NvueRow(SwitchRow, kw_only=True, frozen=True):
    """A value in NVUE's JSON."""

    table: str  # The object that holds it.
    keyed_by: Literal["queue", "priority"]  # What that object's keys are.
    field: str  # The value's key.

    def __post_init__(self) -> None:
        self.check(self.keyed_by == "priority")


class NvueReader:
    def __init__(self, tables: Tables, source: str, stem: str) -> None:
        self._rows: dict[str, dict[str, NvueRow]] = {}
        for row in load_rows("nvue", NvueRow, tables.user_folders):
            self._rows.setdefault(row.table, {}).setdefault(row.field, row)
        self._source = source
        named = _PORT_IN_NAME.search(stem)
        self._switch = short_host((stem[: named.start()] if named else "") or stem)
        self._port = named[1] if named else None
        self._asked: str | None = None
        self._unnamed = 0

    def command(self, text: str) -> list[Event] | None:
        """A saved session shows which port the next document is of."""
        if not (asked := _COMMAND.search(text)):
            return None
        self._asked = asked[1]
        if prompt := _PROMPT.match(text):
            self._switch = prompt[1]
        return []

    def document(self, document: object, line: int) -> list[Event] | None:
        """None if the JSON is not NVUE's counters; ValueError if it is malformed."""
        if not (found := list(self._find(document, None, 0))):
            return None
        origin = Origin(self._switch, self._source, line, None)
        asked, self._asked = self._asked or self._port, None
        events: list[Event] = []
        for port, qos in found:
            if not (port := port or asked):
                # Two unnamed documents may be of two ports, and their difference would be no increase.
                self._unnamed += 1
                port = f"unknown-{self._unnamed}" if self._unnamed > 1 else "unknown"
            if len(port) > MAX_NAME:
                raise ValueError(f"NVUE: a port's name is longer than {MAX_NAME} characters")
            for table in self._rows:
                events += self._table(table, qos.get(table, {}), origin, port)
        return events

    def _find(
        self, node: object, port: str | None, depth: int
    ) -> Iterator[tuple[str | None, dict[str, Any]]]:
        if not isinstance(node, dict) or depth > MAX_DEPTH:
            return
        if not node.keys().isdisjoint(self._rows):
            yield port, node
            return
        for key, child in node.items():
            if key in _WRAPPERS or port is None:
                yield from self._find(child, port if key in _WRAPPERS else key, depth + 1)

    def _table(self, table: str, entries: object, origin: Origin, port: str) -> Iterator[Event]:
        if not isinstance(entries, dict):
            raise ValueError(f"NVUE: {table} should be an object")
        for key, entry in entries.items():
            if not (isinstance(entry, dict) and key.isascii() and key.isdigit() and len(key) < 4):
                raise ValueError(f"NVUE: {table} should hold one object for each number")
            for field, row in self._rows[table].items():
                try:
                    raw = None if entry.get(field) in ("n/a", "") else raw_value(entry.get(field))
                except ValueError:
                    raise ValueError(f"NVUE: {field} is not a count") from None
                if raw is not None:
                    queue, priority = (key, None) if row.keyed_by == "queue" else (None, key)
                    yield row.sample(raw, origin, port, queue, priority)
