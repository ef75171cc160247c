"""OpenTelemetry metrics from a switch, as protobuf or as JSON.

JSON is decoded into look-alikes of the protobuf classes, so that one reader serves files and the receiver.

The switch's name is the resource's ``net.host.name`` or ``host.name``, or else the sender's address or the
file's stem. Cumulative histograms are turned into intervals, and counters that are sent as deltas are refused.
In a file, a malformed point makes its whole document a bad line.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from fabricwatch.events import Event, Histogram, Link, Neighbour, short_host
from fabricwatch.parsing.counter_names import raw_value
from fabricwatch.parsing.switch.rows import BUFFERS, MAX_NAME, Origin, SwitchRow
from fabricwatch.parsing.tables import Tables
from fabricwatch.resources import load_rows

MAX_POINTS = 100_000
MAX_BINS = 256
MAX_CUMULATIVE = 100_000

_DELTA, _CUMULATIVE = 1, 2
_TEMPORALITY = {"AGGREGATION_TEMPORALITY_DELTA": _DELTA, "AGGREGATION_TEMPORALITY_CUMULATIVE": _CUMULATIVE}
_NO_RECORDED_VALUE = 1
_RECENT_NS = 120 * 10**9


class OtlpRow(SwitchRow, kw_only=True, frozen=True):
    """An OpenTelemetry metric."""

    metric: str  # Its whole name.
    # The attribute that holds ``port``, ``queue``, ``priority``, ``remote_host`` or ``remote_port``.
    attributes: dict[str, str]
    up: tuple[int, ...] = ()  # For ``link``, the values that mean up.
    down: tuple[int, ...] = ()  # Those that mean down.

    def __post_init__(self) -> None:
        fields = ("port", "queue", "priority", "remote_host", "remote_port")
        if "port" not in self.attributes or self.attributes.keys() - fields:
            raise ValueError(f"attributes needs port, and can have {', '.join(fields[1:])}")
        self.check("priority" in self.attributes)


class _Json(Struct, rename="camel"):
    def HasField(self, name: str) -> bool:
        return getattr(self, name) is not None


class _Value(_Json):
    string_value: str = ""
    int_value: int | None = None


class _Attribute(_Json):
    key: str = ""
    value: _Value = msgspec.field(default_factory=_Value)


class _Point(_Json):
    attributes: list[_Attribute] = []
    time_unix_nano: int = 0
    start_time_unix_nano: int = 0
    flags: int = 0
    as_double: Any = None
    as_int: Any = None
    bucket_counts: list[int] = []
    explicit_bounds: list[float] = []


class _Data(_Json):
    data_points: list[_Point] = []
    aggregation_temporality: int | str = 0


class _Metric(_Json):
    name: str = ""
    gauge: _Data | None = None
    sum: _Data | None = None
    histogram: _Data | None = None


class _Scope(_Json):
    metrics: list[_Metric] = []


class _Resource(_Json):
    attributes: list[_Attribute] = []


class _ResourceMetrics(_Json):
    resource: _Resource = msgspec.field(default_factory=_Resource)
    scope_metrics: list[_Scope] = []


class _Request(_Json):
    resource_metrics: list[_ResourceMetrics]


class Export(NamedTuple):
    events: list[Event]
    switches: set[str]  # those that sent a known metric
    rejected: int  # points
    cause: str  # of the first rejection


def _attributes(pairs: Any) -> dict[str, str]:
    return {
        pair.key: (value := pair.value).string_value
        or (str(value.int_value) if value.HasField("int_value") else "")
        for pair in pairs
    }


def _fields(row: OtlpRow, point: Any) -> dict[str, str]:
    """The event's fields, from the attributes that the row names. Only a neighbour's may be absent."""
    given = _attributes(point.attributes)
    fields = {}
    for field, key in row.attributes.items():
        if len(value := given.get(key, "")) > MAX_NAME:
            raise ValueError(f"{key} is longer than {MAX_NAME} characters")
        if value:
            fields[field] = value
        elif not field.startswith("remote_"):
            raise ValueError(f"a point lacks its {key}")
    return fields


class OtlpReader:
    def __init__(self, tables: Tables, source: str) -> None:
        self._rows = {row.metric: row for row in reversed(load_rows("otlp", OtlpRow, tables.user_folders))}
        self._source = source
        self._totals: dict[tuple[str | None, ...], tuple[int, int, list[float], list[int]]] = {}

    def document(self, document: object, switch: str, line: int) -> list[Event]:
        """Raises ValueError if the JSON is malformed."""
        try:
            export = self.read(msgspec.convert(document, _Request, strict=False), switch, line)
        except msgspec.ValidationError as error:
            raise ValueError(f"OTLP: {error}") from None
        if export.rejected:
            raise ValueError(export.cause)
        return export.events

    def read(self, request: Any, unnamed: str, line: int = 0) -> Export:
        """``unnamed`` stands for a switch that gives no name. Raises ValueError past a limit."""
        events: list[Event] = []
        switches: set[str] = set()
        points, rejected, cause = 0, 0, ""
        for group in request.resource_metrics:
            resource = _attributes(group.resource.attributes)
            switch = resource.get("net.host.name") or resource.get("host.name") or unnamed
            if len(switch) > MAX_NAME:
                raise ValueError(f"OTLP: the switch's name is longer than {MAX_NAME} characters")
            switch = short_host(switch)
            for metric in (metric for scope in group.scope_metrics for metric in scope.metrics):
                row = self._rows.get(metric.name)
                if not row or not (kind := next(filter(metric.HasField, ("gauge", "sum", "histogram")), "")):
                    continue
                data = getattr(metric, kind)
                if (points := points + len(data.data_points)) > MAX_POINTS:
                    raise ValueError(f"OTLP: more than {MAX_POINTS:,} points in one message")
                temporality = getattr(data, "aggregation_temporality", "")
                temporality = _TEMPORALITY.get(temporality, temporality)
                switches.add(switch)
                for point in data.data_points:
                    try:
                        events += self._point(row, kind, temporality, point, switch, line)
                    except ValueError as error:
                        rejected, cause = rejected + 1, cause or f"OTLP: {row.metric}: {error}"
        return Export(events, switches, rejected, cause)

    def _point(
        self, row: OtlpRow, kind: str, temporality: object, point: Any, switch: str, line: int
    ) -> list[Event]:
        if point.flags & _NO_RECORDED_VALUE:
            return []
        fields = _fields(row, point)
        if not 0 <= (stamp := point.time_unix_nano) < 2**63:
            raise ValueError("the time is out of range")
        time, port, queue = stamp / 1_000_000_000 or None, fields["port"], fields.get("queue")
        origin = Origin(switch, self._source, line, time)
        if kind == "histogram":
            return self._histogram(row, point, temporality == _CUMULATIVE, origin, port, queue)
        if row.name == "neighbour":
            host = short_host(fields.get("remote_host", "")) or None
            return [Neighbour(time, None, self._source, line, switch, port, host, fields.get("remote_port"))]
        if temporality == _DELTA:
            raise ValueError("a counter should be cumulative, not a delta")
        if point.HasField("as_double"):
            raw = raw_value(point.as_double)
        else:
            raw = raw_value(point.as_int) if point.HasField("as_int") else None
        if raw is None:
            return []
        if row.name != "link":
            return [row.sample(raw, origin, port, queue, fields.get("priority"))]
        if raw in row.up or raw in row.down:
            return [Link(time, None, self._source, line, switch=switch, port=port, up=raw in row.up)]
        return []

    def _histogram(
        self, row: OtlpRow, point: Any, cumulative: bool, origin: Origin, port: str, queue: str | None
    ) -> list[Event]:
        if row.name not in BUFFERS:
            raise ValueError("should not be a histogram")
        if not point.bucket_counts:
            return []
        if not len(point.explicit_bounds) + 1 == len(point.bucket_counts) <= MAX_BINS:
            raise ValueError(f"needs one more count than bounds, and at most {MAX_BINS}")
        bounds, counts = list(point.explicit_bounds), list(point.bucket_counts)
        if not all(low < high for low, high in pairwise([-1e-9, *bounds, 2**64])):
            raise ValueError("the bounds should rise from 0")
        if min(counts) < 0 or max(counts) >= 2**64:
            raise ValueError("a bin's value is not a count")
        if cumulative:
            counts = self._since_last((origin.switch, row.metric, port, queue), point, bounds, counts)
        if not any(counts):
            return []
        highest = max(index for index, count in enumerate(counts) if count)
        peak = row.sample(int(bounds[highest - 1]) if highest else 0, origin, port, queue, None)
        # A Histogram cannot say which side it is of, and priority group 3 is not queue 3.
        if not row.name.startswith("queue_"):
            return [peak]
        switch, source, line, time = origin
        bounds = bounds if row.scale == 1 else [bound * row.scale for bound in bounds]
        return [Histogram(time, None, source, line, switch, port, queue, bounds, counts), peak]

    def _since_last(
        self, series: tuple[str | None, ...], point: Any, bounds: list[float], counts: list[int]
    ) -> list[int]:
        """Empty for the first of an old series: a burst in it may be days old."""
        last = self._totals.get(series)
        start, time = point.start_time_unix_nano, point.time_unix_nano
        if last and last[0] == start and 0 < time <= last[1]:
            return []  # sent again, or overtaken
        if last is None and len(self._totals) >= MAX_CUMULATIVE:
            self._totals.clear()
        self._totals[series] = start, time, bounds, counts
        if start and time - start <= _RECENT_NS and (last is None or start >= last[1]):
            return counts
        if last is None or last[2] != bounds:
            return []
        increases = [new - old for new, old in zip(counts, last[3], strict=True)]
        return increases if min(increases) >= 0 else []
