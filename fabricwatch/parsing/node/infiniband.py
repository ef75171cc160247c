"""InfiniBand fabric tools name nodes by GUID. Their descriptions say which switch or host that is.

A description such as ``n7 mlx5_3`` or ``n7 HCA-1`` is that host's adapter, and one that no other node has is a
switch. With only a GUID or a maker's default, the port is ``GUID:PORT``. With only a LID it is ``lid-N:PORT``,
unless the output of ``ibnetdiscover -p`` precedes it in the file.
"""

import re
from collections.abc import Mapping

from fabricwatch.events import Event, Neighbour, short_host
from fabricwatch.parsing.counter_names import CounterNames, Meaning, raw_value
from fabricwatch.parsing.job.nccl import Origin

MAX_NODES = 100_000

_GUID = re.compile(r"(?:0x)?([0-9a-fA-F]{1,16})")
_MANAGED = re.compile(r"MF\d+;([^:\s]+):[^/\s]+(?:/(\S+))?/U\d+")
_ADAPTER = re.compile(r"([\w.-]+) (HCA-\d+|[a-z][a-z0-9_]*\d)", re.ASCII)
_IDENTITY = ("port_guid", "node_guid", "Node_GUID", "guid")
_NUMBER = ("port_num", "Port_Number", "port")
_DESCRIPTION = ("node_description", "node_desc", "switch", "hca", "device_name")


def guid(text: str) -> str:
    if not (match := _GUID.fullmatch(text)):
        raise ValueError("not a GUID")
    return f"0x{int(match[1], 16):016x}"


def _first(fields: Mapping[str, object], names: tuple[str, ...]) -> str:
    return next((str(fields[name]) for name in names if fields.get(name) not in (None, "")), "")


def names_a_port(fields: Mapping[str, object]) -> bool:
    return bool(_first(fields, _IDENTITY) and _first(fields, _NUMBER)) or "port_id" in fields


class Nodes:
    """The names learnt so far from one source."""

    def __init__(self) -> None:
        self._adapters: dict[str, tuple[str, str]] = {}
        self._switches: dict[str, str] = {}
        self._taken: dict[str, str] = {}

    def describe(self, node: str, description: str) -> None:
        if node in self._adapters or node in self._switches:
            return
        if len(self._adapters) + len(self._switches) >= MAX_NODES:
            return
        if adapter := _ADAPTER.fullmatch(description):
            self._adapters[node] = short_host(adapter[1]), adapter[2]
            return
        name = description
        if managed := _MANAGED.fullmatch(description):
            name = "/".join(filter(None, (short_host(managed[1]), managed[2])))
        # Unmanaged switches all carry their maker's description, which tells none apart.
        if re.fullmatch(r"[\w./-]{1,128}", name) and self._taken.setdefault(name, node) == node:
            self._switches[node] = name

    def port_of(self, fields: Mapping[str, object]) -> tuple[str, str]:
        """The node and port in a sample's labels or columns, whose description is noted too."""
        node, port = _first(fields, _IDENTITY), _first(fields, _NUMBER)
        if not (node and port):
            node, _, port = str(fields.get("port_id", "")).partition("_")
        node = guid(node)
        if description := _first(fields, _DESCRIPTION):
            self.describe(node, description)
        return node, port or "1"

    def sample(self, meaning: Meaning, raw: int | float, node: str, port: str, at: Origin) -> Event:
        """A node not known to be a host's adapter counts as a switch."""
        if adapter := self._adapters.get(node):
            return meaning.at(raw, {"device": adapter[1], "port": port}, at._replace(host=adapter[0]))
        return meaning.at(raw, {"switch": self._switches.get(node, node), "port": port}, at)

    def neighbour(self, switch: str, port: str, remote: str, remote_port: str, at: Origin) -> Neighbour:
        if adapter := self._adapters.get(remote):
            # "HCA-1" is no device's name on the host, but the host knows its port's GUID.
            host, remote_port = adapter[0], remote if adapter[1].startswith("HCA-") else adapter[1]
        else:
            host = self._switches.get(remote, remote)
        name = self._switches.get(switch, switch)
        return Neighbour(at.time, None, at.source, at.line, name, port, host, remote_port)

    def record(self, fields: Mapping[str, object], names: CounterNames, at: Origin) -> list[Event]:
        """One port's row of UFM's CSV or JSON."""
        node, port = self.port_of(fields)
        if stamp := raw_value(fields.get("timestamp") or None):
            while stamp >= 1e11:  # UFM counts microseconds
                stamp /= 1000
            at = at._replace(time=float(stamp))
        events: dict[str, Event] = {}
        for name, meaning in names.fabric.items():
            given = fields.get(name)
            if meaning.name not in events and given != "" and (raw := raw_value(given)) is not None:
                events[meaning.name] = self.sample(meaning, raw, node, port, at)
        return list(events.values())
