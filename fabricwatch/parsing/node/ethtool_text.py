"""Saved output of ``ethtool -S``, which does not say whose statistics it holds."""

import re
from dataclasses import dataclass, field

from fabricwatch.events import Event, Statistic
from fabricwatch.parsing.counter_names import CounterNames, raw_value
from fabricwatch.parsing.job.nccl import Origin

MAX_STATISTICS = 1 << 16
MAX_OPEN = 4096  # hosts whose output is interleaved
MAX_HELD = 1 << 20  # statistics, over all of them
MAX_NETDEVS = 64

_COMMAND = re.compile(r"ethtool (?:-S|--statistics) +([\w.@-]{1,15})(?!\S)", re.ASCII)
_STATISTIC = re.compile(r"\s++(\S.{0,63}): (\d{1,20})", re.ASCII)
_TRAFFIC = re.compile("packets|pkts|frames|bytes|octets|pause")


@dataclass
class _Block:
    at: Origin
    netdev: str | None
    values: dict[str, tuple[int | float, int]] = field(default_factory=dict)  # with their lines
    ended: bool = False


class EthtoolText:
    """A block is held until it ends, since its names and values together decide what it means."""

    def __init__(self, names: CounterNames) -> None:
        self._names = names
        self._netdev: str | None = None
        self._held = 0
        self.open: dict[str | None, _Block] = {}
        self._earlier: dict[str | None, dict[str, dict[str, int | float]]] = {}

    def command(self, text: str) -> None:
        match = _COMMAND.search(text)
        self._netdev = match[1] if match else None

    def line(self, text: str, at: Origin) -> list[Event] | None:
        if text == "NIC statistics:":
            full = len(self.open) >= MAX_OPEN or self._held >= MAX_HELD
            # One command's name holds for each host that ran it, and for one output of each.
            again = at.host in self.open
            events = self.close() if full else self._finish(at.host)
            self.open[at.host] = _Block(at, None if again else self._netdev)
            return events
        if not (block := self.open.get(at.host)) or block.ended:
            return None
        if not (match := _STATISTIC.fullmatch(text)):
            block.ended = not text[:1].isspace()
            return None
        if len(block.values) >= MAX_STATISTICS:
            raise ValueError(f"ethtool: more than the limit of {MAX_STATISTICS:,} statistics")
        if (raw := raw_value(match[2])) is not None and match[1] not in block.values:
            block.values[match[1]] = raw, at.line
            self._held += 1
        return []

    def close(self) -> list[Event]:
        self._netdev = None if self.open else self._netdev
        return [event for host in list(self.open) for event in self._finish(host)]

    def _finish(self, host: str | None) -> list[Event]:
        if not (block := self.open.pop(host, None)):
            return []
        self._held -= len(block.values)
        device = self._device(block)
        chosen = self._names.preferred(self._names.ethtool, block.values)
        events: list[Event] = []
        for name, (raw, line) in block.values.items():
            at = block.at._replace(line=line)
            meaning = chosen.get(name)
            events.append(
                meaning.at(raw, {"device": device}, at) if meaning else Statistic(*at, name, raw, device)
            )
        return events

    def _device(self, block: _Block) -> str:
        """A loop over interfaces looks like a loop over time, except that time never lowers a counter."""
        if len(self._earlier) >= MAX_OPEN:
            self._earlier.clear()
        now = {name: raw for name, (raw, _) in block.values.items() if _TRAFFIC.search(name)}
        earlier = self._earlier.setdefault(block.at.host, {})
        growth = [
            (sum(now[name] - raw for name, raw in then.items()), device)
            for device, then in earlier.items()
            if then.keys() == now.keys() and all(now[name] >= raw for name, raw in then.items())
        ]
        device = block.netdev or (min(growth)[1] if growth else f"unnamed-{len(earlier) + 1}")
        if device not in earlier and len(earlier) >= MAX_NETDEVS:
            return block.netdev or f"unnamed-line-{block.at.line}"
        earlier[device] = now
        return device
