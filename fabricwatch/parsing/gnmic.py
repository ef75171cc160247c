"""Switch telemetry as gnmic prints it: its ``event`` format and its default ``json`` one.

Both are brought to the event format's shape, which is values by keyless path, and the paths' keys as
tags named ``<element>_<key>``.
"""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from fabricwatch.events import Event, Neighbour, short_host
from fabricwatch.parsing.counter_names import CounterNames, Field, raw_value
from fabricwatch.parsing.promtext import host_of

MAX_DEPTH = 32
_LLDP = "lldp/interfaces/interface/neighbors/neighbor/state/"

# A key's value can hold slashes and colons (Ethernet1/1), so paths cannot simply be split.
_ELEMENT = re.compile(r"([^/\[\]]++)((?:\[(?:[^\]\\]|\\.)*+\]?)*+)")
_KEY = re.compile(r"\[([^=\[\]]++)=((?:[^\]\\]|\\.)*+)\]?")

_Leaf = tuple[str, object, Mapping[str, object]]


def parse_gnmic(document: object, names: CounterNames, source: str, line: int) -> list[Event] | None:
    """The samples in one decoded JSON value. None if it is not gnmic's; ValueError if it is malformed."""
    messages = document if isinstance(document, list) else [document]
    if not any(map(_is_message, messages)):
        return None
    events: list[Event] = []
    for message in messages:
        if not isinstance(message, dict):
            raise ValueError("a gnmic message should be an object")
        leaves = _event_leaves(message) if "tags" in message else _notification_leaves(message)
        for path, value, tags in leaves:
            if path in (_LLDP + "system-name", _LLDP + "port-id") and isinstance(value, str) and value:
                switch = host_of(_tag(tags, "source" if "source" in tags else "target"))
                remote = (None, value) if path.endswith("port-id") else (short_host(value), None)
                time, port = _seconds(message.get("timestamp")), _tag(tags, "interface_name")
                events.append(Neighbour(time, None, source, line, switch, port, *remote))
            if (meaning := names.gnmi.get(path)) is None or (raw := raw_value(value)) is None:
                continue
            fields: dict[Field, str] = {field: _tag(tags, tag) for field, tag in meaning.labels.items()}
            fields["switch"] = host_of(_tag(tags, "source" if "source" in tags else "target"))
            time = _seconds(message.get("timestamp"))
            events.append(meaning.event(raw, fields, time=time, host=None, source=source, line=line))
    return events


def _is_message(message: object) -> bool:
    if not isinstance(message, dict):
        return False
    if "tags" in message:
        return isinstance(message["tags"], dict) and ("values" in message or "deletes" in message)
    if "updates" in message or "deletes" in message:
        return "timestamp" in message and not message.keys().isdisjoint(("source", "target", "prefix"))
    return "sync-response" in message


def _event_leaves(event: dict[str, Any]) -> Iterator[_Leaf]:
    tags = _object(event["tags"], "tags")
    for path, value in _object(event.get("values", {}), "values").items():
        yield from _flatten(_split(path)[0], value, tags)


def _notification_leaves(notification: dict[str, Any]) -> Iterator[_Leaf]:
    prefix, updates = notification.get("prefix", ""), notification.get("updates", [])
    if not isinstance(prefix, str) or not isinstance(updates, list):
        raise ValueError("a gnmic notification needs a text prefix and a list of updates")
    sender = {name: value for name, value in notification.items() if name in ("source", "target")}
    for update in updates:
        if not isinstance(below := _object(update, "update").get("Path", ""), str):
            raise ValueError("gnmic's Path should be text")
        path, keys = _split(f"{prefix}/{below}")
        for value in _object(update.get("values", {}), "values").values():
            yield from _flatten(path, value, {**keys, **sender})


def _flatten(path: str, value: object, tags: Mapping[str, object], depth: int = 0) -> Iterator[_Leaf]:
    """The leaves of a value, which is a whole subtree in the JSON encodings."""
    if depth > MAX_DEPTH:
        raise ValueError("a gnmic value is nested too deeply")
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _flatten(f"{path}/{_split(name)[0]}".lstrip("/"), child, tags, depth + 1)
    elif isinstance(value, list):
        element = path.rpartition("/")[2]
        for entry in value:
            if isinstance(entry, dict):
                # An entry of a YANG list holds its own keys as leaves.
                keys = {f"{element}_{name.rpartition(':')[2]}": key for name, key in entry.items()}
                yield from _flatten(path, entry, {**tags, **keys}, depth + 1)
    else:
        yield path, value, tags


def _split(path: str) -> tuple[str, Mapping[str, str]]:
    """The path without origin, module prefixes or keys, and the keys as tags."""
    if len(path) > 2048:
        raise ValueError("a gnmic path is too long")
    return _split_cached(path)


@lru_cache(maxsize=4096)
def _split_cached(path: str) -> tuple[str, Mapping[str, str]]:
    elements = []
    tags = {}
    for qualified, keys in _ELEMENT.findall(path):
        if element := qualified.rpartition(":")[2]:
            elements.append(element)
        for key, value in _KEY.findall(keys):
            tags[f"{element}_{key}"] = re.sub(r"\\(.)", r"\1", value)
    return "/".join(elements), tags


def _object(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"gnmic's {what} should be an object")
    return value


def _tag(tags: Mapping[str, object], name: str) -> str:
    value = tags.get(name)
    if type(value) not in (str, int) or value == "":
        raise ValueError(f"a gnmic sample lacks its {'source' if name == 'target' else name}")
    return str(value)


def _seconds(nanoseconds: object) -> float | None:
    if not (stamp := raw_value(nanoseconds)):
        return None
    return stamp / 1_000_000_000
