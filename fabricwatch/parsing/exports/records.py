"""Finds the text, the time and the writer in one record of a log store's export.

Every store and shipper has names of its own for the same few things. So a record is flattened, each name is
reduced to its letters, and one table says what it means. JSON and CSV then need no code of their own.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

import msgspec

from fabricwatch.text import decode

# The better name for a meaning comes first.
_NAMES = {
    "text": "textpayload message log line body msg",
    "time": "realtimetimestamp tsns timestamp date time",
    "pod": "pod podname kubernetespodname k8spodname",
    "namespace": "namespace namespacename kubernetesnamespace kubernetesnamespacename k8snamespacename",
    "host": "hostname hosthostname computegoogleapiscomresourcename nodename node host",
    "node": "kubernetesnodename k8snodename kuberneteshost",
    "container": "container containername kubernetescontainername k8scontainername",
    "file": "filename logfilepath agentgoogleapiscomlogfilepath",
    "writer": "syslogidentifier systemdunit unit logstreamname logstream taskname instanceid instance app job",
    "rank": "rank",
}
_MEANINGS = {
    name: (meaning, order) for meaning, names in _NAMES.items() for order, name in enumerate(names.split())
}
_ENVELOPES = re.compile(
    r"^(?:(?:_source|fields|labels|stream|resource|jsonPayload|@message)[. ])+", re.IGNORECASE
)
_MAX_NESTING = 4
_MAX_LABEL = 253
_EPOCH = re.compile(r"\d{10}(?:\d{3}){0,3}")
_KIBANA_TIME = "%b %d, %Y @ %H:%M:%S.%f"
_YEARS = range(1990, 2201)
_SCALARS = (str, int, float, Decimal)
_BYTE = range(256)

# What only an export's record has as a key. Inside a string the closing quote would be escaped.
HALLMARKS = {
    "a journald export": r'"(?:__REALTIME_TIMESTAMP|__CURSOR)"\s*:',
    "a Loki export": r'"resultType"\s*:\s*"streams"|"stream"\s*:\s*\{[^{}]*+\}\s*,\s*"values"',
    "a CloudWatch export": r'"(?:ingestionTime|logStreamName|logEvents|@message)"\s*[:,]',
    "a Google Cloud export": r'"(?:textPayload|insertId)"\s*:',
    "an Elasticsearch export": r'"_source"\s*:\s*\{|"_index"\s*:',
}
# Other programs use these too, so they count only in a record that also has a text and a time.
WEAK_HALLMARK = r'"line"\s*:\s*"|"@timestamp"\s*:|"kubernetes"\s*:\s*\{'
_ANY_HALLMARK = re.compile("|".join([*HALLMARKS.values(), WEAK_HALLMARK]))


class Record(NamedTuple):
    text: str
    time: datetime | None  # without a zone if the export has none
    stream: str  # tells writers apart, as a relative path; empty if the record names none
    host: str | None  # where the writer ran, if that is known
    node: str | None = None  # the machine, if the host is a pod


def line_record(line: str) -> Record | None:
    """Reads a line of a JSON Lines export. None for any other line."""
    if not line.startswith("{") or not _ANY_HALLMARK.search(line):
        return None
    record = record_of(_object(line))
    return record if record and record.time else None


def record_of(fields: Mapping[str, object]) -> Record | None:
    """None if the fields hold no text."""
    found = _meanings(fields)
    if "text" not in found:
        return None
    if (text := found["text"][0]).startswith("{") and '"log"' in text:
        # A shipper stored the container runtime's record whole, often with the pod's name in it.
        inner = _meanings(_object(text))
        found |= inner | {"time": found.get("time", []) + inner.get("time", [])}
    time = next(filter(None, map(_time, found.get("time", ()))), None)
    first = {meaning: values[0] for meaning, values in found.items() if values}
    return Record(first["text"], time, *_origin(first))


def stamp_of(time: datetime, zone: tzinfo | None) -> str:
    """Writes a time as ``kubectl logs --timestamps`` does. ``zone`` is for one that has none."""
    in_utc = (time if time.tzinfo else time.replace(tzinfo=zone)).astimezone(UTC)
    return in_utc.isoformat(timespec="microseconds").replace("+00:00", "Z")


def as_printed(record: Record) -> str:
    """Gives the text, and for the kernel's the prefix by which syslog would have named its host."""
    is_kernel = record.host and record.stream == f"{record.host}_kernel"
    return f"{record.host} kernel: {record.text}" if is_kernel else record.text


@lru_cache(maxsize=4096)
def meaning_of(key: str) -> tuple[str, int] | None:
    """Gives what a field or a column holds, and how far down the table its name is."""
    return _MEANINGS.get(re.sub(r"[^a-z0-9]", "", _ENVELOPES.sub("", key[:_MAX_LABEL].strip()).lower()))


def _object(text: str) -> Mapping[str, object]:
    try:
        return msgspec.json.decode(text, type=dict[str, object])
    except (msgspec.DecodeError, RecursionError):
        return {}


def _meanings(fields: Mapping[str, object]) -> dict[str, list[str]]:
    """Gives the values for each meaning, the best first."""
    known = [(entry, value) for key, value in _flat(fields, "", 0) if (entry := meaning_of(key))]
    found: dict[str, list[str]] = {}
    # A table has every column in every row, so an empty cell yields to a full one.
    for (meaning, _), value in sorted(known, key=lambda pair: (not pair[1], pair[0][1])):
        if value or meaning == "text":
            found.setdefault(meaning, []).append(value)
    return found


def _flat(fields: Mapping[str, object], prefix: str, depth: int) -> Iterator[tuple[str, str]]:
    for key, value in fields.items():
        if isinstance(value, list) and value:
            # journald writes a message with control characters as bytes, and Elasticsearch any field as a list.
            is_bytes = key == "MESSAGE" and all(type(item) is int and item in _BYTE for item in value)
            value = decode(bytes(value)) if is_bytes else value[0]
        if isinstance(value, _SCALARS):
            yield prefix + key, str(value)
        elif isinstance(value, dict) and depth < _MAX_NESTING:
            yield from _flat(value, f"{prefix}{key}.", depth + 1)


def _time(text: str) -> datetime | None:
    whole, _, fraction = text.partition(".")
    with suppress(ValueError, OverflowError):
        if _EPOCH.fullmatch(whole):  # in seconds, or in thousandths, millionths or billionths of one
            time = datetime.fromtimestamp(float(f"{whole[:10]}.{(whole[10:] + fraction)[:6]}"), UTC)
        elif "@" in text:
            time = datetime.strptime(text, _KIBANA_TIME)
        else:
            time = datetime.fromisoformat(text)
        return time if time.year in _YEARS else None
    return None


def _origin(found: Mapping[str, str]) -> tuple[str, str | None, str | None]:
    """Gives a record's stream, host and node."""
    node = None
    if "pod" in found:
        place, writer, node = found["pod"], found.get("container"), found.get("node") or found.get("host")
    else:
        place, writer = (
            found.get("host", ""),
            found.get("container") or found.get("file") or found.get("writer"),
        )
    rank = f"rank{found['rank']}" if "rank" in found else None
    name = "_".join(_label(part) for part in (place, writer, rank) if part)
    folder = f"{_label(found['namespace'])}/" if name and "namespace" in found else ""
    # A shipper names its own host for a file, which any node may have written to a shared disk.
    is_shipped = "file" in found and "pod" not in found
    return folder + name, _label(place) if place and not is_shipped else None, node and _label(node)


@lru_cache(maxsize=4096)
def _plain(label: str) -> str:
    return re.sub(r"[^\w.@:=+-]+", "_", label).strip("_.")


def _label(text: str) -> str:
    return _plain(text[-_MAX_LABEL:])
