"""gNMI paths as text, and what the leaf at the end of one stands for."""

import re
import sys
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from fabricwatch.parsing.counter_names import CounterNames, Field, Meaning

MAX_PATH = 2048
MAX_KEY = 255

# A key's value can hold slashes and colons (Ethernet1/1), so paths cannot simply be split.
_ELEMENT = re.compile(r"([^/\[\]]++)((?:\[(?:[^\]\\]|\\.)*+\]?)*+)")
_KEY = re.compile(r"\[([^=\[\]]++)=((?:[^\]\\]|\\.)*+)\]?")
# Multicast queues keep their names: their numbers can repeat the unicast ones.
_QUEUE = re.compile(r"(?:.*:|uc|tc|unicast-|queue-?)(\d+)", re.ASCII | re.IGNORECASE)

_LLDP = "lldp/interfaces/interface/neighbors/neighbor/state/"
_WATCHDOG = "interfaces/interface/ethernet/pfc/watchdog/tx-queues/tx-queue/state/"
_PORT: Mapping[Field, str] = {"port": "interface_name"}
_WATCHED: Mapping[Field, str] = {**_PORT, "queue": "tx-queue_index"}
# Leaves that are more than a number with a name, and the tags that say whose they are.
FACTS: Mapping[str, tuple[str, Mapping[Field, str]]] = {
    _LLDP + "system-name": ("remote_host", _PORT),
    _LLDP + "port-id": ("remote_port", _PORT),
    "interfaces/interface/state/oper-status": ("up", _PORT),
    _WATCHDOG + "stuck-count": ("stuck", _WATCHED),
    _WATCHDOG + "recovery-count": ("recovered", _WATCHED),
}
LANZ_RECORDS = ("LANZ/congestion/congestionRecord", "LANZ/config/configRecord")

Element = tuple[str, Mapping[str, str]]


class Leaf(NamedTuple):
    """One known leaf of one port or queue, on any switch."""

    path: str
    fact: str | None
    meaning: Meaning | None
    fields: Mapping[Field, str]


def labels_of(path: str, names: CounterNames) -> Mapping[Field, str] | None:
    if meaning := names.gnmi.get(path):
        return meaning.labels
    return FACTS[path][1] if path in FACTS else None


def locate(path: str, tags: Mapping[str, object], names: CounterNames) -> Leaf | None:
    """``path`` has no keys; they are in ``tags``, named ``<element>_<key>``."""
    if (labels := labels_of(path, names)) is None:
        return Leaf(path, "lanz", None, {}) if path.rpartition("/")[0] in LANZ_RECORDS else None
    if str(tags.get("tx-queue_queue-type")).lower().endswith(("multicast", "mc")):
        return None
    fields = {}
    for field, label in labels.items():
        if label not in tags and path.startswith("junos/"):
            # Junos puts keys on elements without a name.
            key = label.rpartition("_")[2]
            label = key if key in tags else f"_{key}"
        fields[field] = sys.intern(tag(tags, label))
    if "queue" in fields and (numbered := _QUEUE.fullmatch(fields["queue"])):
        fields["queue"] = numbered[1]
    return Leaf(sys.intern(path), FACTS[path][0] if path in FACTS else None, names.gnmi.get(path), fields)


def tag(tags: Mapping[str, object], name: str) -> str:
    value = tags.get(name)
    if type(value) not in (str, int) or value == "":
        raise ValueError(f"a gNMI sample lacks its {name}")
    if len(text := str(value)) > MAX_KEY:
        raise ValueError(f"a gNMI sample's {name} is too long")
    return text


def split(path: str) -> tuple[str, Mapping[str, str]]:
    """The path without origin, module prefixes or keys, and the keys as tags."""
    if len(path) > MAX_PATH:
        raise ValueError("a gNMI path is too long")
    return _split(path)


@lru_cache(maxsize=4096)
def _split(path: str) -> tuple[str, Mapping[str, str]]:
    names = []
    tags: dict[str, str] = {}
    for qualified, keys in elements(path):
        if name := qualified.rpartition(":")[2]:
            names.append(name)
        tags |= {f"{name}_{key}": value for key, value in keys.items()}
    return "/".join(names), tags


def elements(path: str) -> list[Element]:
    return [
        (name, {key: re.sub(r"\\(.)", r"\1", value) for key, value in _KEY.findall(keys)})
        for name, keys in _ELEMENT.findall(path.replace("/[", "["))
    ]


def joined(path: Iterable[Element]) -> str:
    """The reverse of ``elements``."""
    return "/".join(
        name + "".join(f"[{key}={_escaped(value)}]" for key, value in keys.items()) for name, keys in path
    )


def _escaped(value: str) -> str:
    return value.replace("\\", "\\\\").replace("]", "\\]")
