"""gNMI's values as events, whether they come from a switch, from gnmic or from Telegraf.

Most leaves stand alone. A few need others: a LANZ record its switch's segment size, a watchdog's count
of storms its count of recoveries, and a SONiC port its alias.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fabricwatch.events import Event
from fabricwatch.parsing.counter_names import UNREADABLE, raw_value
from fabricwatch.parsing.switch.gnmi_paths import LANZ_RECORDS, MAX_PATH, Leaf, locate, split, tag
from fabricwatch.parsing.switch.sonic_db import FACT_TABLES, FIELD_STARTS, WATERMARKS, At, facts, sonic_fields
from fabricwatch.parsing.tables import Tables

MAX_DEPTH = 32
MAX_REMEMBERED = 100_000

SONIC_PATH = re.compile(
    rf"/*(?:[\w-]+:/*)?(?:\w+_DB/)?(COUNTERS|{'|'.join(WATERMARKS + FACT_TABLES)})(?:/|$)"
)
_SONIC_VIEWS = frozenset({"Queues", "Pfcwd", "PriorityGroups"})
_UP = {"UP": True, "DOWN": False, "LOWER_LAYER_DOWN": False, "NOT_PRESENT": False}


class GnmiValues:
    """Reads one source. Give it a message's values, then call ``finish``."""

    def __init__(
        self, tables: Tables, *, live: bool = False, problem: Callable[[str], None] | None = None
    ) -> None:
        self.names, self._sonic, self._live = (
            tables.counters,
            sonic_fields(tables.user_folders, problem),
            live,
        )
        self._first_path: dict[tuple[object, ...], str] = {}
        self._storms: dict[tuple[str, str, str], dict[str, int | float]] = {}
        self._segments: dict[str, tuple[int, int | None]] = {}  # by switch: size and capacity in bytes
        self._waiting: dict[tuple[str, str, str], int | float] = {}  # LANZ records that came before those
        self._aliases: dict[tuple[str, str], str] = {}
        self._counted: set[tuple[str, str]] = set()
        # The parts of the current message that are read together.
        self._records: dict[str, dict[str, object]] = {}
        self._hashes: dict[tuple[str, str], dict[str, object]] = {}

    def read(self, path: str, value: object, tags: Mapping[str, object], at: At) -> Iterator[Event]:
        """A leaf, or a whole subtree in the JSON encodings. The keys are in ``path`` or in ``tags``."""
        if table := SONIC_PATH.match(path):
            self._gather(table[1], path[table.end() :], value)
            return
        path, keys = split(path)
        for inner, scalar, inner_tags in _flatten(path, value, {**keys, **tags}):
            if (leaf := locate(inner, inner_tags, self.names)) is not None:
                yield from self.leaf(leaf, scalar, at)

    def leaf(self, leaf: Leaf, value: object, at: At) -> list[Event]:
        path, fact, meaning, fields = leaf
        events = self._fact(leaf, value, at) if fact else []
        if meaning is None:
            return events
        # Nearly every value is a plain count, and a collector reads 17,000 a second.
        raw = value if type(value) is int and 0 <= value < UNREADABLE else raw_value(value)
        if raw is None:
            return events
        time, source, line, switch = at
        # Two leaves for one quantity have different totals, which would read as resets and bursts.
        quantity = (
            switch,
            fields["port"],
            meaning.name,
            meaning.direction,
            meaning.priority,
            "queue" in fields,
        )
        if self._first_path.setdefault(quantity, path) != path:
            return events
        whose = {**fields, "switch": switch}
        events.append(meaning.event(raw, whose, time=time, host=None, source=source, line=line))
        return events

    def finish(self, at: At) -> list[Event]:
        for memory in (
            self._first_path,
            self._storms,
            self._segments,
            self._waiting,
            self._aliases,
            self._counted,
        ):
            if len(memory) > MAX_REMEMBERED:
                memory.clear()
        if not self._records and not self._hashes:
            return []
        records, hashes, self._records, self._hashes = self._records, self._hashes, {}, {}
        return [*self._lanz(records, at), *self._sonic_rows(hashes, at)]

    def abandon(self) -> None:
        """Forgets a message that turned out to be malformed."""
        self._records, self._hashes = {}, {}

    def _fact(self, leaf: Leaf, value: object, at: At) -> list[Event]:
        if leaf.fact == "lanz":
            record, _, field = leaf.path.rpartition("/")
            self._records.setdefault(record, {})[field] = value
            return []
        port = leaf.fields["port"]
        if leaf.fact == "up":
            up = _UP.get(str(value).rpartition(":")[2].upper())
            return [] if up is None else [at.link(port, up=up)]
        if leaf.fact in ("remote_host", "remote_port"):
            return (
                at.neighbour(port, value) if leaf.fact == "remote_host" else at.neighbour(port, None, value)
            )
        if (count := raw_value(value)) is None:
            return []
        # A new count of storms beside an old count of recoveries would invent one, so each is used once.
        key = at.switch, port, leaf.fields["queue"]
        counts = self._storms.setdefault(key, {})
        counts[str(leaf.fact)] = count
        if len(counts) < 2:
            return []
        del self._storms[key]
        return [at.link(port, key[2], stormed=counts["stuck"] > counts["recovered"])]

    def _lanz(self, records: dict[str, dict[str, object]], at: At) -> Iterator[Event]:
        congestion, config = (records.get(name, {}) for name in LANZ_RECORDS)
        if size := int(raw_value(config.get("segmentSize")) or 0):
            self._segments[at.switch] = size, size * int(raw_value(config.get("maxQueueSize")) or 0) or None
        # The switch starts with a blank record.
        if congestion.get("intfName") and (length := raw_value(congestion.get("queueSize"))) is not None:
            self._waiting[at.switch, tag(congestion, "intfName"), tag(congestion, "trafficClass")] = length
        if records and at.switch in self._segments:
            size, capacity = self._segments[at.switch]
            for key in [key for key in self._waiting if key[0] == at.switch]:
                yield at.sample(
                    "queue_peak_bytes", self._waiting.pop(key) * size, *key[1:], capacity=capacity
                )

    def _gather(self, table: str, path: str, value: object, depth: int = 0) -> None:
        """SONiC sends hashes by object, or one bare hash, and gnmic may flatten either into the path."""
        if depth > 3 or len(path) > MAX_PATH:
            raise ValueError("a SONiC value is nested too deeply")
        if not isinstance(value, dict):
            path, _, field = path.rpartition("/")
            value = {field: value}
        fields = {name: child for name, child in value.items() if not isinstance(child, dict)}
        if fields and (key := _sonic_object(path)):
            self._hashes.setdefault((table, key), {}).update(fields)
        if len(fields) < len(value):
            for name, child in value.items():
                if isinstance(child, dict):
                    self._gather(table, f"{path}/{name}", child, depth + 1)

    def _sonic_rows(self, hashes: dict[tuple[str, str], dict[str, object]], at: At) -> Iterator[Event]:
        for (table, key), fields in hashes.items():
            if table not in FACT_TABLES:
                self._counted.add((at.switch, key.partition(":")[0]))
                yield from self._sonic.counters(key, fields, at, table)
                continue
            # Counters may be named by a port's alias, and a neighbour is of use only under the same name.
            if isinstance(alias := fields.get("alias"), str):
                self._aliases[at.switch, key] = alias
            alias = self._aliases.get((at.switch, key), key)
            port = alias if (at.switch, alias) in self._counted else key
            if not self._live or (at.switch, port) in self._counted:
                yield from facts(port, fields, at)


def _sonic_object(path: str) -> str:
    """The last object named in a path. An alias such as Ethernet68/1 spans two of its elements."""
    name = ""
    for part in path.split("/"):
        if part[:1].isdigit():
            name += f"/{part}"
        elif part and "*" not in part and part not in _SONIC_VIEWS and not part.startswith(FIELD_STARTS):
            name = part
    return name


def _flatten(
    path: str, value: object, tags: Mapping[str, Any], depth: int = 0
) -> Iterator[tuple[str, object, Mapping[str, Any]]]:
    if depth > MAX_DEPTH:
        raise ValueError("a gNMI value is nested too deeply")
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _flatten(f"{path}/{split(name)[0]}".lstrip("/"), child, tags, depth + 1)
    elif isinstance(value, list):
        element = path.rpartition("/")[2]
        for entry in value:
            if isinstance(entry, dict):
                # An entry of a YANG list holds its own keys as leaves.
                keys = {f"{element}_{name.rpartition(':')[2]}": key for name, key in entry.items()}
                yield from _flatten(path, entry, {**tags, **keys}, depth + 1)
    else:
        yield path, value, tags
