"""The tables that turn a driver's, exporter's or switch's name for a counter into a canonical one.

The rows are a stored format (docs/reference/parser-tables.md). Templates are expanded once, on loading, so that
recognising a name is one dictionary look-up.
"""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, cast, get_args

from msgspec import Meta, Struct
from msgspec.structs import replace

from fabricwatch.events import Buffer, Counter
from fabricwatch.parsing.job.nccl import Origin
from fabricwatch.resources import load_rows

Direction = Literal["rx", "tx"]
Priority = Literal["0", "1", "2", "3", "4", "5", "6", "7", "link", "all"]
Field = Literal["device", "switch", "port", "queue", "direction", "priority"]
Bits = Annotated[int, Meta(ge=1, le=64)]

PAUSE_NAMES = frozenset({"pause_frames", "pause_seconds"})
BUFFER_NAMES = frozenset(get_args(Buffer.__annotations__["name"]))
GPU_NAMES = frozenset({
    "gpu_utilisation", "gpu_throttle_reasons", "gpu_temperature", "gpu_xid",
    "gpu_memory_used", "gpu_memory_free", "gpu_memory_reserved", "gpu_memory_total",
})  # fmt: skip
# Firmware reports a counter that it cannot read as all ones.
UNREADABLE = 2**64 - 1

_DIRECTIONS = get_args(Direction)
_PRIORITIES = get_args(Priority)
_NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_SYSFS_FILE = re.compile(r"\w+/[\w{}-][\w{}.-]*", re.ASCII)
_PATH_KEY = re.compile(r"\[([\w-]+)=\{(port|queue|priority)\}\]")


class _Row(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(pattern=r"^[a-z][a-z0-9_]*\Z")]  # The canonical name.
    scale: Annotated[float, Meta(ge=1e-12, le=1e12)] = 1
    direction: Direction | None = None
    priority: Priority | None = None
    wraps_bits: Bits | None = None  # The width of a counter that wraps.
    sticks_bits: Bits | None = None  # The width of one that stops at its maximum.

    def check(self, template: str, supplied: Sequence[str] = ()) -> None:
        """``supplied`` lists the fields that each sample brings with it."""
        if re.search(r"[{}]", re.sub(r"\{(direction|priority)\}", "", template)):
            raise ValueError(f"{template!r}: only {{direction}} and {{priority}} can be filled in")
        for field in ("direction", "priority"):
            known = getattr(self, field) or f"{{{field}}}" in template or field in supplied
            if self.name in PAUSE_NAMES and not known:
                raise ValueError(f"{self.name} needs a {field}")
        if (self.wraps_bits or self.sticks_bits) and self.scale % 1:
            raise ValueError("wraps_bits and sticks_bits need a whole scale")


class CounterRow(_Row, kw_only=True, frozen=True):
    """A NIC counter. It also covers rdma_exporter's ``rdma_FILE_total`` and node_exporter's ``node_ethtool_NAME``."""

    sysfs: tuple[str, ...] = ()  # Files below the RDMA port's folder, such as ``hw_counters/np_cnp_sent``.
    ethtool: tuple[str, ...] = ()  # Names as ``ethtool -S`` prints them.
    perfquery: tuple[str, ...] = ()  # Names as perfquery prints them.
    ufm: tuple[str, ...] = ()  # Names as UFM prints them, which depend on its counter set.
    infiniband_exporter: tuple[str, ...] = ()  # The X of ``infiniband_{switch,hca}_port_X_total``.

    def __post_init__(self) -> None:
        fabric = (*self.perfquery, *self.ufm, *self.infiniband_exporter)
        if not self.sysfs and not self.ethtool and not fabric:
            raise ValueError("needs sysfs or ethtool, or perfquery, ufm or infiniband_exporter")
        if self.name in GPU_NAMES:
            raise ValueError(f"{self.name} is for exporters")
        if self.name in BUFFER_NAMES:
            raise ValueError(f"{self.name} is for switches")
        for file in self.sysfs:
            if not _SYSFS_FILE.fullmatch(file):
                raise ValueError(f"{file!r} should be FOLDER/FILE, such as hw_counters/np_cnp_sent")
        for template in (*self.sysfs, *self.ethtool, *fabric):
            self.check(template)


class ExporterRow(_Row, kw_only=True, frozen=True):
    """A metric of a Prometheus exporter."""

    metric: Annotated[str, Meta(pattern=r"^[A-Za-z_:][A-Za-z0-9_:{}]*\Z")]  # Its whole name.
    # The label that holds ``device``, ``switch``, ``port``, ``queue``, ``direction`` or ``priority``. Without
    # ``switch`` it is a NIC's, and ``device`` and ``port`` default to the labels of those names. For the rows
    # named ``gpu_*``, ``device`` holds the GPU's index.
    labels: dict[Field, str] | None = None

    def __post_init__(self) -> None:
        labels = self.labels or {}
        self.check(self.metric, list(labels))
        if "switch" in labels and "port" not in labels:
            raise ValueError("a switch's metric needs labels.port")
        if self.name in BUFFER_NAMES and "switch" not in labels:
            raise ValueError(f"{self.name} needs labels.switch")


class GnmiRow(_Row, kw_only=True, frozen=True):
    """What a gNMI leaf means. It also covers the Prometheus output of gnmic and Telegraf."""

    path: str  # The whole path. Its keys hold ``{port}``, and may hold ``{queue}`` or ``{priority}``.

    def __post_init__(self) -> None:
        supplied = [field for _, field in _PATH_KEY.findall(self.path)]
        if "port" not in supplied or re.search(r"[\[\]{}]", _PATH_KEY.sub("", self.path)):
            raise ValueError("path needs [KEY={port}]; its other keys can be {queue} and {priority}")
        self.check("", supplied)


class Meaning(Struct, frozen=True):
    """What one raw name stands for."""

    name: str
    multiplier: int
    divisor: int
    direction: str | None
    priority: str | None
    wraps_at: int | None
    sticks_at: int | None
    labels: Mapping[Field, str]  # the label or tag that holds each field of the event

    def at(self, raw: int | float, fields: Mapping[Field, str], at: Origin) -> Counter | Buffer:
        return self.event(raw, fields, time=at.time, host=at.host, source=at.source, line=at.line)

    def event(
        self,
        raw: int | float,
        fields: Mapping[Field, str],
        *,
        time: float | None,
        host: str | None,
        source: str,
        line: int = 0,
    ) -> Counter | Buffer:
        """The sample in base units. ``fields`` says whose it is."""
        value = raw * self.multiplier
        if self.divisor != 1:
            value /= self.divisor
        if self.name in BUFFER_NAMES:
            return Buffer(
                time=time,
                host=None,
                source=source,
                line=line,
                name=cast(Any, self.name),
                value=value,
                switch=fields["switch"],
                port=fields["port"],
                queue=fields.get("queue"),
            )
        direction = self.direction or fields.get("direction")
        priority = self.priority or fields.get("priority")
        if direction is not None and direction not in _DIRECTIONS:
            raise ValueError(f"{self.name}: the direction should be rx or tx")
        if priority is not None and priority not in _PRIORITIES:
            raise ValueError(f"{self.name}: the priority should be 0 to 7")
        return Counter(
            time=time,
            host=None if "switch" in fields else host,
            source=source,
            line=line,
            name=self.name,
            value=value,
            device=fields.get("device"),
            switch=fields.get("switch"),
            port=fields.get("port"),
            queue=fields.get("queue"),
            direction=cast(Direction | None, direction),
            priority=priority,
            # A value beyond the limit shows that this device's counter is wider than the table says.
            wraps_at=self.wraps_at if self.wraps_at and value < self.wraps_at else None,
            sticks_at=self.sticks_at if self.sticks_at and value <= self.sticks_at else None,
        )


def raw_value(given: object) -> int | float | None:
    """A counter's value from text or JSON, whole if it can be. None if its source could not read it."""
    if isinstance(given, str):
        if given.isascii() and given.isdigit() and len(given) < 40:
            given = int(given)
        elif len(given) < 400 and _NUMBER.fullmatch(given):
            given = float(given)
        elif given in ("NaN", "N/A"):
            return None
    if given is None or given != given:
        return None
    if isinstance(given, bool) or not isinstance(given, int | float) or not 0 <= given <= 2**64:
        raise ValueError("the value is not a count")
    if given >= UNREADABLE:
        return None
    return int(given) if given % 1 == 0 else given


def _meaning(row: _Row, labels: Mapping[Field, str]) -> Meaning:
    scale = Fraction(str(row.scale))
    return Meaning(
        name=row.name,
        multiplier=scale.numerator,
        divisor=scale.denominator,
        direction=row.direction,
        priority=row.priority,
        wraps_at=2**row.wraps_bits * scale.numerator if row.wraps_bits else None,
        sticks_at=(2**row.sticks_bits - 1) * scale.numerator if row.sticks_bits else None,
        labels=labels,
    )


def _expand(template: str, meaning: Meaning) -> Iterator[tuple[str, Meaning]]:
    for direction in _DIRECTIONS if "{direction}" in template else (meaning.direction,):
        for priority in "01234567" if "{priority}" in template else (meaning.priority,):
            name = template.format(direction=direction, priority=priority)
            yield name, replace(meaning, direction=direction, priority=priority)


def _node_exporter_name(statistic: str) -> str:
    words = re.findall(r"[a-z0-9]+", statistic.lower())
    return "node_ethtool_" + "_".join({"rx": "received", "tx": "transmitted"}.get(w, w) for w in words)


class CounterNames:
    """The loaded tables. Each maps a raw name to its meaning, in order of preference."""

    def __init__(self, user_folders: Sequence[Path] = ()) -> None:
        self.sysfs: dict[str, Meaning] = {}  # by the path below an RDMA port's folder
        self.ethtool: dict[str, Meaning] = {}
        self.metrics: dict[str, Meaning] = {}
        self.perfquery: dict[str, Meaning] = {}
        self.fabric: dict[str, Meaning] = {}  # UFM's and infiniband_exporter's, whose ports go by GUID
        self.gnmi: dict[str, Meaning] = {}  # by the path without keys or a leading slash
        for exporter in load_rows("exporter", ExporterRow, user_folders):
            self._add_exporter(exporter)
        for counter in load_rows("counter", CounterRow, user_folders):
            self._add_counter(counter)
        for gnmi in load_rows("gnmi", GnmiRow, user_folders):
            self._add_gnmi(gnmi)

    @staticmethod
    def preferred(table: Mapping[str, Meaning], present: Container[str]) -> dict[str, Meaning]:
        """Of the names present, the first for each quantity."""
        first: dict[tuple[str | None, ...], str] = {}
        for name, meaning in table.items():
            if name in present:
                first.setdefault((meaning.name, meaning.direction, meaning.priority), name)
        return {name: table[name] for name in first.values()}

    def _add_exporter(self, row: ExporterRow) -> None:
        labels = row.labels or {}
        if "switch" not in labels:
            labels = {"device": "device", "port": "port", **labels}
        for metric, meaning in _expand(row.metric, _meaning(row, labels)):
            self.metrics.setdefault(metric, meaning)

    def _add_counter(self, row: CounterRow) -> None:
        # Two exporters pass the driver's names on by a fixed rule, so one row serves them too.
        for template in row.sysfs:
            for file, meaning in _expand(template, _meaning(row, {"device": "device", "port": "port"})):
                self.sysfs.setdefault(file, meaning)
                self.metrics.setdefault(f"rdma_{file.partition('/')[2].lower()}_total", meaning)
        for template in row.ethtool:
            for statistic, meaning in _expand(template, _meaning(row, {"device": "device"})):
                self.ethtool.setdefault(statistic, meaning)
                self.metrics.setdefault(_node_exporter_name(statistic), meaning)
        exported = [
            f"infiniband_{node}_port_{name}_total"
            for name in row.infiniband_exporter
            for node in ("switch", "hca")
        ]
        for table, templates in ((self.perfquery, row.perfquery), (self.fabric, (*row.ufm, *exported))):
            for template in templates:
                for name, meaning in _expand(template, _meaning(row, {})):
                    table.setdefault(name, meaning)

    def _add_gnmi(self, row: GnmiRow) -> None:
        tags: dict[Field, str] = {}
        elements = []
        for part in row.path.strip("/").split("/"):
            elements.append(element := part.partition("[")[0].rpartition(":")[2])
            tags |= {field: f"{element}_{key}" for key, field in _PATH_KEY.findall(part)}
        self.gnmi.setdefault("/".join(filter(None, elements)), _meaning(row, tags))
