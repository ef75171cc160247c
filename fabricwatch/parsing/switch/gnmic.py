"""Recordings of gNMI: gnmic's ``event``, ``json`` and ``protojson`` formats, and Telegraf's output."""

import base64
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from fabricwatch.events import Event
from fabricwatch.parsing.counter_names import raw_value
from fabricwatch.parsing.node.promtext import host_of
from fabricwatch.parsing.switch.gnmi_paths import joined, tag
from fabricwatch.parsing.switch.gnmi_values import GnmiValues
from fabricwatch.parsing.switch.sonic_db import At, switch_of
from fabricwatch.parsing.switch.telegraf import Telegraf
from fabricwatch.parsing.tables import Tables

_Value = tuple[str, object, Mapping[str, object]]


class GnmiTools:
    def __init__(self, tables: Tables, source: str) -> None:
        self._values, self._source, self._unnamed = GnmiValues(tables), source, switch_of(source)
        self._telegraf = Telegraf(self._values, source)

    def line(self, text: str, number: int) -> list[Event] | None:
        return self._telegraf.line(text, number)

    def document(self, document: object, number: int) -> list[Event] | None:
        messages = document if isinstance(document, list) else [document]
        if not any(map(_is_message, messages)):
            return self._telegraf.document(document, number)
        self._values.abandon()
        return [event for message in messages for event in self._message(_object(message, "message"), number)]

    def close(self) -> list[Event]:
        return []

    def _message(self, message: dict[str, Any], number: int) -> list[Event]:
        values: list[_Value]
        if "tags" in message:
            tags = _object(message["tags"], "tags")
            switch = self._sender(tags)
            values = [(path, v, tags) for path, v in _object(message.get("values", {}), "values").items()]
        elif "update" in message:
            message = _object(message["update"], "update")
            switch = self._sender(_object(message.get("prefix", {}), "prefix"))
            values = list(_protojson_values(message))
        else:
            switch, values = self._sender(message), list(_notification_values(message))
        stamp = raw_value(message.get("timestamp"))
        at = At(stamp / 1_000_000_000 if stamp else None, self._source, number, switch)
        return [event for value in values for event in self._values.read(*value, at)] + self._values.finish(
            at
        )

    def _sender(self, tags: Mapping[str, object]) -> str:
        if "source" in tags:
            return host_of(tag(tags, "source"))
        # SONiC's target is a database.
        named = tags.get("target") and not str(tags["target"]).endswith("_DB")
        return host_of(tag(tags, "target")) if named else self._unnamed


def _is_message(message: object) -> bool:
    if not isinstance(message, dict):
        return False
    if "tags" in message:
        return isinstance(message["tags"], dict) and ("values" in message or "deletes" in message)
    if "updates" in message or "deletes" in message:
        return "timestamp" in message and not message.keys().isdisjoint(("source", "target", "prefix"))
    if isinstance(update := message.get("update"), dict):
        return "timestamp" in update and ("update" in update or "delete" in update)
    return not message.keys().isdisjoint(("sync-response", "syncResponse", "sync_response"))


def _notification_values(notification: dict[str, Any]) -> Iterator[_Value]:
    prefix, updates = notification.get("prefix", ""), notification.get("updates", [])
    if not isinstance(prefix, str) or not isinstance(updates, list):
        raise ValueError("a gnmic notification needs a text prefix and a list of updates")
    for update in updates:
        if not isinstance(below := _object(update, "update").get("Path", ""), str):
            raise ValueError("gnmic's Path should be text")
        for value in _object(update.get("values", {}), "values").values():
            yield f"{prefix}/{below}", value, {}


class _Element(msgspec.Struct):
    name: str = ""
    key: dict[str, str] = {}


class _Path(msgspec.Struct):
    elem: list[_Element] = []


class _Update(msgspec.Struct):
    path: _Path = msgspec.field(default_factory=_Path)
    val: dict[str, Any] = {}


class _Notification(msgspec.Struct):
    prefix: _Path = msgspec.field(default_factory=_Path)
    update: list[_Update] = []


def _protojson_values(message: dict[str, Any]) -> Iterator[_Value]:
    try:
        notification = msgspec.convert(message, _Notification)
        for update in notification.update:
            path = joined((e.name, e.key) for e in notification.prefix.elem + update.path.elem)
            for kind, value in update.val.items():
                is_json = kind.startswith("json")
                yield path, msgspec.json.decode(base64.b64decode(str(value))) if is_json else value, {}
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"not a gNMI notification: {error}") from None


def _object(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"gnmic's {what} should be an object")
    return value
