"""gNMI's protocol buffers: the request that we send, and responses as events."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from google.protobuf.message import DecodeError
from pygnmi.spec.v080 import gnmi_pb2  # type: ignore[import-untyped]

from fabricwatch.events import Event
from fabricwatch.parsing.counter_names import CounterNames
from fabricwatch.parsing.switch.gnmi_paths import MAX_PATH, Leaf, elements, joined, locate, split
from fabricwatch.parsing.switch.gnmi_values import SONIC_PATH, GnmiValues
from fabricwatch.parsing.switch.sonic_db import At

MAX_MESSAGE = 16 << 20
MAX_PATHS = 200_000

_PLAIN = frozenset({"uint_val", "int_val", "string_val", "ascii_val", "bool_val", "double_val", "float_val"})


class Ask(NamedTuple):
    paths: tuple[str, ...]
    target: str
    origin: str
    on_change: bool


def request(ask: Ask, encoding: str, interval: float) -> bytes:
    message = gnmi_pb2.SubscribeRequest(subscribe={"mode": "STREAM", "encoding": encoding})
    if ask.target:
        message.subscribe.prefix.target = ask.target
    for path in ask.paths:
        message.subscribe.subscription.add(
            path={"origin": ask.origin, "elem": [{"name": n, "key": keys} for n, keys in elements(path)]},
            mode="ON_CHANGE" if ask.on_change else "SAMPLE",
            sample_interval=0 if ask.on_change else round(interval * 1e9),
        )
    return bytes(message.SerializeToString())


def _text(prefix: bytes, path: bytes) -> str:
    if len(prefix) + len(path) > MAX_PATH:
        raise ValueError("a gNMI path is too long")
    return joined((element.name, element.key) for element in gnmi_pb2.Path.FromString(prefix + path).elem)


class _KnownPaths:
    """What each path stands for, by its bytes: walking its elements costs ten times what its value does.

    Switches of one model have the same paths, so all channels share this.
    """

    def __init__(self, names: CounterNames) -> None:
        self.below: dict[bytes, dict[bytes, Leaf | bool]] = {}  # by prefix; True is SONiC's, False unknown
        self._names, self._count = names, 0

    def learn(self, prefix: bytes, path: bytes) -> Leaf | bool:
        text = _text(prefix, path)
        leaf = bool(SONIC_PATH.match(text)) or locate(*split(text), self._names) or False
        if self._count >= MAX_PATHS:
            self.below, self._count = {}, 0
        self.below.setdefault(prefix, {})[path] = leaf
        self._count += 1
        return leaf


_known_paths = lru_cache(maxsize=1)(_KnownPaths)


def _value(typed: Any) -> object:
    kind = typed.WhichOneof("value")
    if kind in _PLAIN:
        return getattr(typed, kind)
    return msgspec.json.decode(getattr(typed, kind)) if kind in ("json_val", "json_ietf_val") else None


class Decoder:
    def __init__(self, values: GnmiValues, problem: Callable[[str], None]) -> None:
        self._values, self._problem = values, problem
        self._paths = _known_paths(values.names)

    def decode(self, message: bytes, at: At) -> list[Event] | None:
        """None if the message holds no values."""
        events: list[Event] = []
        try:
            if len(message) > MAX_MESSAGE:
                raise ValueError("a gNMI message is too large")
            notification = gnmi_pb2.SubscribeResponse.FromString(message).update
            if not (updates := notification.update):
                return None
            prefix, bad = notification.prefix.SerializeToString(), 0
            known = self._paths.below.get(prefix, {})
            for update in updates:
                try:
                    path, typed = update.path.SerializeToString(), update.val
                    value = typed.uint_val or _value(typed)
                    if (leaf := known.get(path)) is None:
                        leaf = self._paths.learn(prefix, path)
                    if leaf is True or isinstance(value, (dict, list)):
                        events += self._values.read(_text(prefix, path), value, {}, at)
                    elif leaf:
                        events += self._values.leaf(leaf, value, at)
                except (ValueError, msgspec.DecodeError, RecursionError):
                    bad += 1  # one leaf that is always wrong must not hide its neighbours for ever
            events += self._values.finish(at)
        except (DecodeError, ValueError):
            self._values.abandon()
            self._problem("bad_message")
            return None
        if bad:
            self._problem("bad_message")
        return events if bad < len(updates) else None
