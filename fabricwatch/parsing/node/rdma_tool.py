"""Saved output of iproute2's ``rdma statistic`` and ``rdma link``, as JSON or text."""

import re
from collections.abc import Mapping

from fabricwatch.events import Event, Link
from fabricwatch.parsing.counter_names import CounterNames, raw_value
from fabricwatch.parsing.job.nccl import Origin

# A port that is only initialised or armed carries no data.
_UP = {"DOWN": False, "INIT": False, "ARMED": False, "ACTIVE": True, "ACTIVE_DEFER": True}
_NUMBERED = dict(zip("12345", _UP.values(), strict=True))
_RATE = re.compile(r"(\d{1,6}(?:\.\d{1,3})?) ?Gb/s", re.ASCII)
_TEXT = re.compile(r"link ([\w.-]{1,64})/(\d{1,3}) (.+)", re.ASCII)


def is_up(state: str) -> bool | None:
    """From a port's state: ``ACTIVE``, ``4`` or ``4: ACTIVE``."""
    return _UP.get(state.upper(), _NUMBERED.get(state.partition(":")[0]))


def link_speed(text: str) -> float | None:
    """Reads a port's rate, such as ``400 Gb/sec (4X NDR)``, as bytes a second."""
    return float(found[1]) * 1e9 / 8 if (found := _RATE.match(text)) else None


def parse_document(document: object, names: CounterNames, at: Origin) -> list[Event] | None:
    if not isinstance(document, list):
        return None
    ports = [_port(entry, names, at) for entry in document if isinstance(entry, dict)]
    return [event for events in ports for event in events] if any(ports) else None


def parse_line(text: str, names: CounterNames, at: Origin) -> list[Event] | None:
    if not (match := _TEXT.fullmatch(text)):
        return None
    words = match[3].split()
    entry = {**dict(zip(words[::2], words[1::2], strict=False)), "ifname": match[1], "port": int(match[2])}
    return _port(entry, names, at) or None


def _port(entry: Mapping[str, object], names: CounterNames, at: Origin) -> list[Event]:
    device, port = entry.get("ifname"), entry.get("port")
    # With cntn these are some queue pairs' counts, which the port's totals already hold.
    if not isinstance(device, str) or not isinstance(port, int) or "cntn" in entry:
        return []
    if "physical_state" in entry:
        netdev = name if isinstance(name := entry.get("netdev"), str) else None
        layer = "InfiniBand" if "subnet_prefix" in entry else None
        up = is_up(str(entry.get("state")))
        return [Link(*at, device=device, port=str(port), up=up, netdev=netdev, link_layer=layer)]
    files = {f"hw_counters/{name}": value for name, value in entry.items()}
    return [
        meaning.at(raw, {"device": device, "port": str(port)}, at)
        for file, meaning in names.preferred(names.sysfs, files).items()
        if (raw := raw_value(files[file])) is not None
    ]
