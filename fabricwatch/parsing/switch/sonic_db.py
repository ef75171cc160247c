"""SONiC's databases, which are hashes of strings: read from Redis, from a dump or over gNMI."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, NamedTuple, cast, get_args

from msgspec import Meta, Struct

from fabricwatch.events import Buffer, Counter, Event, Link, Neighbour, short_host
from fabricwatch.parsing.counter_names import PAUSE_NAMES, raw_value
from fabricwatch.resources import load_rows

NAME_MAPS = tuple(f"COUNTERS_{kind}_NAME_MAP" for kind in ("PORT", "QUEUE", "PG", "BUFFER_POOL"))
# Peaks since a clear, in order of preference. Those under COUNTERS are since the switch's last poll.
WATERMARKS = ("USER_WATERMARKS", "PERIODIC_WATERMARKS", "PERSISTENT_WATERMARKS")
FACT_TABLES = ("PORT_TABLE", "LLDP_ENTRY_TABLE")
FIELD_STARTS = ("SAI_", "EST_PORT_", "PFC_WD_")
WATCHDOG = "PFC_WD_STATUS"
STORMED = {"stormed": True, "operational": False}
MAX_NAME = 255

_BUFFERS = frozenset(get_args(Buffer.__annotations__["name"]))
_OBJECT = re.compile(r"([^:]+)(?::(\d{1,4}))?(:periodic)?", re.ASCII)


class At(NamedTuple):
    """Where and when a switch said something."""

    time: float | None
    source: str
    line: int
    switch: str

    def link(
        self, port: str, queue: str | None = None, *, up: bool | None = None, stormed: bool | None = None
    ) -> Link:
        time, source, line, switch = self
        return Link(time, None, source, line, switch=switch, port=port, queue=queue, up=up, stormed=stormed)

    def neighbour(self, port: str, host: object = None, remote_port: object = None) -> list[Event]:
        host, remote_port = (
            text.strip()[:MAX_NAME] or None if isinstance(text, str) else None for text in (host, remote_port)
        )
        if not host and not remote_port:
            return []
        time, source, line, switch = self
        return [Neighbour(time, None, source, line, switch, port, host and short_host(host), remote_port)]

    def sample(
        self, name: str, value: int | float, port: str, queue: str | None = None,
        direction: str | None = None, priority: str | None = None, capacity: int | None = None,
    ) -> Counter | Buffer:  # fmt: skip
        time, source, line, switch = self
        if name in _BUFFERS:
            return Buffer(time, None, source, line, cast(Any, name), value, switch, port, queue, capacity)
        way = cast(Any, direction)
        return Counter(time, None, source, line, name, value, None, switch, port, queue, way, priority)


def switch_of(source: str) -> str:
    """The switch's name for a file that holds none: the file's stem."""
    name = PurePath(source.removesuffix(".gz")).name
    return short_host(re.sub(r"\.[A-Za-z]\w*$", "", name)) or "switch"


class SonicRow(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """A field of SONiC's counters database."""

    field: Annotated[str, Meta(pattern=r"^(\w|\{direction\}|\{priority\})+\Z")]  # Its name there.
    name: Annotated[str, Meta(pattern=r"^[a-z][a-z0-9_]*\Z")]  # The canonical name.
    scale: Annotated[float, Meta(ge=1e-12, le=1e12)] = 1
    direction: Literal["rx", "tx"] | None = None
    priority: Literal["0", "1", "2", "3", "4", "5", "6", "7", "link", "all"] | None = None

    def __post_init__(self) -> None:
        for part in ("direction", "priority"):
            if self.name in PAUSE_NAMES and not getattr(self, part) and f"{{{part}}}" not in self.field:
                raise ValueError(f"{self.name} needs a {part}")


class SonicFields:
    def __init__(self, rows: Sequence[SonicRow], problem: Callable[[str], None]) -> None:
        self._problem = problem
        self._rows: dict[str, tuple[tuple[str, str | None, str | None], float]] = {}
        for row in rows:
            directions = ("rx", "tx") if "{direction}" in row.field else (row.direction,)
            priorities = tuple("01234567") if "{priority}" in row.field else (row.priority,)
            for direction, priority in product(directions, priorities):
                field = row.field.format(direction=(direction or "").upper(), priority=priority)
                self._rows.setdefault(field, ((row.name, direction, priority), row.scale))
        self._rank = {field: rank for rank, field in enumerate(self._rows)}
        self.of_ports = [field for field in self._rows if not re.search("QUEUE|_GROUP_|_POOL_", field)]
        self.of_others = [WATCHDOG, *(field for field in self._rows if "_PORT_STAT_" not in field)]

    def counters(
        self, key: str, fields: Mapping[str, object], at: At, table: str = "COUNTERS", size: object = None
    ) -> list[Event]:
        """One object's hash. ``key`` is a port or a pool, or ``PORT:N`` for a queue or priority group."""
        if len(key) > MAX_NAME or not (parts := _OBJECT.fullmatch(key)):
            raise ValueError("a SONiC object should be named PORT or PORT:NUMBER")
        port, queue, periodic = parts.groups()
        since_clear = bool(periodic) or table != "COUNTERS"
        capacity = int(self._count(size) or 0) or None
        found: dict[object, Event] = {}
        for field in sorted(self._rank.keys() & fields.keys(), key=self._rank.__getitem__):
            quantity, scale = self._rows[field]
            name, direction, priority = quantity
            if quantity in found or (raw := self._count(fields[field])) is None:
                continue
            if since_clear:
                if "_peak_" not in name:
                    continue
                name = name.replace("_peak_", "_watermark_")
            value = raw if scale == 1 else raw * scale
            found[quantity] = at.sample(name, value, port, queue, direction, priority, capacity)
        if (stormed := STORMED.get(str(fields.get(WATCHDOG)))) is not None:
            found[WATCHDOG] = at.link(port, queue, stormed=stormed)
        return list(found.values())

    def _count(self, value: object) -> int | float | None:
        """One impossible value must not cost the whole switch."""
        try:
            return None if value == "" else raw_value(value)
        except ValueError:
            self._problem("bad_message")
            return None

    def dump(self, hashes: Mapping[str, Mapping[str, object]], at: At) -> Iterator[Event]:
        """Any of the counters, application and configuration databases, merged by key."""
        for name_map in NAME_MAPS:
            for name, oid in hashes.get(name_map, {}).items():
                size = hashes.get(f"BUFFER_POOL|{name}", {}).get("size")
                cleared = [table for table in WATERMARKS if f"{table}:{oid}" in hashes]
                for table in ("COUNTERS", *cleared[:1]):
                    yield from self.counters(name, hashes.get(f"{table}:{oid}", {}), at, table, size)
        for key, fields in hashes.items():
            table, _, port = key.partition(":")
            if table in FACT_TABLES:
                yield from facts(port, fields, at)


def facts(port: str, fields: Mapping[str, object], at: At) -> list[Event]:
    """A row of PORT_TABLE or LLDP_ENTRY_TABLE."""
    if (status := fields.get("oper_status")) in ("up", "down"):
        return [at.link(port, up=status == "up")]
    return at.neighbour(port, fields.get("lldp_rem_sys_name"), fields.get("lldp_rem_port_id"))


@cache
def _rows(user_folders: tuple[Path, ...]) -> list[SonicRow]:
    return load_rows("sonic", SonicRow, user_folders)


def sonic_fields(user_folders: tuple[Path, ...], problem: Callable[[str], None] | None = None) -> SonicFields:
    return SonicFields(_rows(user_folders), problem or (lambda _: None))
