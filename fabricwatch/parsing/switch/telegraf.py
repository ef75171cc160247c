"""What Telegraf's gNMI input writes, in line protocol or JSON.

Telegraf cuts a path in two at a point that the operator chooses, may leave out the first half, and
turns hyphens into underscores. So a field is matched against the ends of the known paths.
"""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from fabricwatch.events import Event
from fabricwatch.parsing.counter_names import raw_value
from fabricwatch.parsing.node.promtext import host_of
from fabricwatch.parsing.switch.gnmi_paths import FACTS, labels_of, split, tag
from fabricwatch.parsing.switch.gnmi_values import SONIC_PATH, GnmiValues
from fabricwatch.parsing.switch.sonic_db import At

_WORD = r"(?:[^\s,=\\]++|\\.)++"
_VALUE = r'"(?:[^"\\]++|\\.)*+"|[^\s,"]++'
_HEAD = re.compile(rf"{_WORD}((?:,{_WORD}={_WORD})++) ")
_BODY = re.compile(rf"((?:{_WORD}=(?:{_VALUE}),?+)++)(?: (\d{{1,20}}))?+\s*+")
_TAG = re.compile(rf",({_WORD})=({_WORD})")
_FIELD = re.compile(rf"({_WORD})=({_VALUE})")


class Telegraf:
    def __init__(self, values: GnmiValues, source: str) -> None:
        self._values, self._source = values, source

    @cached_property
    def _by_last_element(self) -> dict[str, list[str]]:
        paths: dict[str, list[str]] = {}
        for path in {**self._values.names.gnmi, **FACTS}:
            paths.setdefault(_plain(path.rpartition("/")[2]), []).append(path)
        return paths

    def line(self, text: str, number: int) -> list[Event] | None:
        if ",source=" not in text or not (head := _HEAD.match(text)):
            return None
        tags = {_unescaped(key): _unescaped(value) for key, value in _TAG.findall(head[1])}
        if not (body := _BODY.fullmatch(text, head.end())):
            if "path" in tags:
                raise ValueError("not valid line protocol")
            return None
        fields = {_unescaped(key): _value(value) for key, value in _FIELD.findall(body[1])}
        return self._metric(tags, fields, body[2], number)

    def document(self, document: object, number: int) -> list[Event] | None:
        metrics = document.get("metrics", [document]) if isinstance(document, dict) else None
        if not isinstance(metrics, list):
            return None
        found = [
            self._metric(metric["tags"], metric["fields"], metric.get("timestamp"), number)
            for metric in metrics
            if isinstance(metric, dict) and all(isinstance(metric.get(p), dict) for p in ("tags", "fields"))
        ]
        return None if all(f is None for f in found) else [event for f in found for event in f or ()]

    def _metric(
        self, tags: Mapping[str, Any], fields: Mapping[str, object], stamp: object, number: int
    ) -> list[Event] | None:
        if "source" not in tags:
            return None
        at = At(_seconds(stamp), self._source, number, host_of(tag(tags, "source")))
        start, events = str(tags.get("path", "")), list[Event]()
        self._values.abandon()
        for field, value in fields.items():
            if SONIC_PATH.match(start) or "LANZ" in start:
                events += self._values.read(f"{start}/{field}", value, {}, at)
            elif match := self._match(_plain(split(start)[0]), _plain(split(field)[0]), tags):
                events += self._values.read(match[0], value, match[1], at)
        events += self._values.finish(at)
        return events if events or start else None

    def _match(self, start: str, end: str, tags: Mapping[str, Any]) -> tuple[str, dict[str, object]] | None:
        for path in self._by_last_element.get(end.rpartition("/")[2], ()):
            whole = f"/{_plain(path)}/"
            if not whole.endswith(f"/{end}/") or (start and not whole.startswith(f"/{start}/")):
                continue
            labels = (labels_of(path, self._values.names) or {}).values()
            keys = {label: _key(tags, label) for label in labels}
            # A subinterface repeats its port's leaves, and only its index tells them apart.
            is_subinterface = "index" in tags and not any(label.endswith("_index") for label in labels)
            if None not in keys.values() and not is_subinterface:
                return path, {**keys, "tx-queue_queue-type": _key(tags, "tx-queue_queue-type")}
        return None


def _key(tags: Mapping[str, object], label: str) -> object:
    """A key has its bare name, unless that is taken or the operator asked for long ones."""
    element, _, key = label.rpartition("_")
    ends = f"/{_plain(element)}/{_plain(key)}", f"/{_plain(label)}"
    longer = (value for name, value in tags.items() if f"/{_plain(name)}".endswith(ends))
    return next(longer, tags.get(_plain(key), tags.get(key)))


def _plain(path: str) -> str:
    return path.replace("-", "_")


def _unescaped(text: str) -> str:
    return re.sub(r'\\([ ,="\\])', r"\1", text) if "\\" in text else text


def _value(text: str) -> str:
    if text.startswith('"'):
        return _unescaped(text[1:-1])
    return text[:-1] if text.endswith(("u", "i")) else text


def _seconds(stamp: object) -> float | None:
    """The unit is a setting of Telegraf's, so the size has to tell."""
    if not (number := raw_value(stamp)):
        return None
    return next(number / unit for unit in (1, 10**3, 10**6, 10**9) if number < 10**11 * unit)
