"""Prometheus text, a line at a time: a scrape, or a recording of many with timestamps."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache

from fabricwatch.events import Buffer, Counter, Event, Link, Neighbour, Statistic, short_host
from fabricwatch.parsing.counter_names import GPU_NAMES, CounterNames, Field, raw_value
from fabricwatch.parsing.job.nccl import Origin
from fabricwatch.parsing.node.gpu import GpuSamples
from fabricwatch.parsing.node.infiniband import Nodes, guid, names_a_port
from fabricwatch.parsing.node.rdma_tool import is_up, link_speed
from fabricwatch.parsing.switch.relayed import Relayed

MAX_SERIES = 200_000
HOST_LABELS = ("hostname", "Hostname", "host", "nodename", "node", "instance")
_LOOPBACK = frozenset({"localhost", "127.0.0.1", "::1", "0.0.0.0"})
_LLDP = "lldp_interfaces_interface_neighbors_neighbor_state_"
_GNMIC_TEXT = (f"{_LLDP}system_name", f"{_LLDP}port_id", "interfaces_interface_state_oper_status")

_Reader = Callable[[str, float, dict[str, str], Origin], list[Event]]

# Possessive quantifiers keep the cost linear on lines that only look like samples.
_NAME = r"[A-Za-z_:][A-Za-z0-9_:]*+"
_QUOTED = r'(?:[^"\\]++|\\.)*+'
_FLOAT = r"[+-]?+(?:\d++\.?+\d*+|\.\d++)(?:[eE][+-]?+\d++)?+"
_START = re.compile(rf"({_NAME})(?:[{{ \t]|$)")
_SAMPLE = re.compile(
    rf'(?:\s*+\{{((?:\s*+\w++\s*+=\s*+"{_QUOTED}"\s*+(?:,|(?=\}})))*+)\s*+\}}\s*+|\s++)'
    rf"({_FLOAT}|NaN|[+-]?Inf)(?:\s++({_FLOAT}))?+(?:\s++# \{{.*+)?+\s*+",
    re.ASCII,
)
_LABEL = re.compile(rf'(\w++)\s*+=\s*+"({_QUOTED})"', re.ASCII)
_HEADER = re.compile(rf"# (?:HELP {_NAME}(?:\s|$)|TYPE {_NAME} [a-z]++\s*$)")


@lru_cache(maxsize=4096)
def host_of(address: str) -> str:
    """The short host name in ``HOST``, ``HOST:PORT`` or ``[V6]:PORT``."""
    if address.startswith("["):
        return address[1:].partition("]")[0]
    return short_host(address.partition(":")[0] if address.count(":") == 1 else address)


def _seconds(stamp: str) -> float:
    number = float(stamp)
    if not 0 <= number < 1e14:
        raise ValueError("the timestamp is out of range")
    # Prometheus counts whole milliseconds and OpenMetrics seconds. As the former, ten digits are in 1970.
    return number if 1e9 <= number < 1e10 or (number < 1e9 and "." in stamp) else number / 1000


def _unescaped(text: str) -> str:
    if "\\" not in text:
        return text
    return re.sub(r"\\(.)", lambda match: "\n" if match[1] == "n" else match[1], text)


@lru_cache(maxsize=8)
def _relayed(names: CounterNames) -> Relayed:
    return Relayed(names.gnmi)


def _label(labels: Mapping[str, str], name: str) -> str:
    if not (text := labels.get(name)):
        raise ValueError(f"the label {name} is missing")
    return text


class PromText:
    """Reads one source, which is ``certain`` if it can be nothing but Prometheus text: a live scrape.

    ``host`` owns the samples whose labels name no other.
    """

    def __init__(
        self, names: CounterNames, source: str, host: str | None = None, *, certain: bool = False
    ) -> None:
        self._metrics, self._fabric, self._relayed = names.metrics, names.fabric, _relayed(names)
        self._source = source
        self._host = host
        self._certain = self._live = certain
        self._first_metric: dict[tuple[str | None, ...], str] = {}
        self._nodes, self._gpus = Nodes(), GpuSamples()
        self._facts: dict[str, _Reader] = {
            "rdma_port_info": self._rdma_port,
            "node_infiniband_state_id": self._port_state,
            "node_infiniband_rate_bytes_per_second": self._port_rate,
            "nvswitch_interface_oper_state": self._spectrum_state,
            "infiniband_switch_info": self._node,
            "infiniband_hca_info": self._node,
            "infiniband_switch_uplink_info": self._uplink,
        }

    def parse(self, line: str, number: int) -> list[Event] | None:
        """None if the line is not Prometheus text. Raises ValueError if a known metric is malformed."""
        if line.startswith("#"):
            self._certain |= (header := bool(_HEADER.match(line)))
            return [] if header or (self._certain and line.rstrip() == "# EOF") else None
        if not (start := _START.match(line)):
            return None
        metric = start[1]
        sample = _SAMPLE.fullmatch(line, len(metric))
        read = self._counter if metric in self._metrics else self._facts.get(metric)
        if read is None and sample and sample[1]:
            read = self._guess(metric, sample[1])
        if read is None:
            # "step 100" is a valid sample too, so a bare one counts only among unmistakable ones.
            self._certain |= bool(sample and sample[1])
            return [] if sample and self._certain else None
        if not sample:
            raise ValueError(f"{metric}: not a valid sample")
        self._certain = True
        try:
            if (raw := raw_value(sample[2])) is None:
                return []
            labels = dict(_LABEL.findall(text := sample[1] or ""))
            if "\\" in text:
                labels = {name: _unescaped(value) for name, value in labels.items()}
            time = _seconds(sample[3]) if sample[3] else None
            events = read(metric, raw, labels, Origin(time, self._owner(labels), self._source, number))
        except ValueError as error:
            raise ValueError(f"{metric}: {error}") from None
        return [
            e for e in events if not (isinstance(e, Counter | Buffer) and self._is_second_name(e, metric))
        ]

    def _guess(self, metric: str, labels: str) -> _Reader | None:
        """The names that mean something only together with their labels."""
        if metric in self._fabric:
            return self._fabric_port
        if "source=" in labels:
            if metric.endswith(_GNMIC_TEXT):
                return self._gnmic_text
            if self._relayed.may_know(metric):
                return self._counter
        return self._statistic if metric.startswith("node_infiniband_") and not self._live else None

    def _counter(self, metric: str, raw: float, labels: dict[str, str], at: Origin) -> list[Event]:
        if (meaning := self._metrics.get(metric) or self._relayed.meaning(metric, labels)) is None:
            return []
        if meaning.name in GPU_NAMES:
            return self._gpus.events(meaning, raw, labels, at)
        fields: dict[Field, str] = {}
        for field, label in meaning.labels.items():
            if field != "port" or "switch" in meaning.labels or labels.get(label):
                fields[field] = _label(labels, label)
        if "switch" in fields:
            fields["switch"] = host_of(fields["switch"])
        return [meaning.at(raw, fields, at)]

    def _statistic(self, metric: str, raw: float, labels: dict[str, str], at: Origin) -> list[Event]:
        return [Statistic(*at, metric, raw, labels.get("device"), labels.get("port"))]

    def _fabric_port(self, metric: str, raw: float, labels: dict[str, str], at: Origin) -> list[Event]:
        if not names_a_port(labels):
            return []
        return [self._nodes.sample(self._fabric[metric], raw, *self._nodes.port_of(labels), at)]

    def _node(self, metric: str, raw: float, labels: dict[str, str], at: Origin) -> list[Event]:
        self._nodes.describe(guid(_label(labels, "guid")), labels.get("switch") or labels.get("hca", ""))
        return []

    def _uplink(self, metric: str, raw: float, labels: dict[str, str], at: Origin) -> list[Event]:
        switch, port = self._nodes.port_of(labels)
        if not labels.get("uplink_guid"):
            return []
        self._nodes.describe(remote := guid(labels["uplink_guid"]), labels.get("uplink", ""))
        return [self._nodes.neighbour(switch, port, remote, labels.get("uplink_port", ""), at)]

    def _rdma_port(self, metric: str, raw: float, labels: dict[str, str], at: Origin) -> list[Event]:
        link = Link(*at, _label(labels, "device"), port=labels.get("port"), up=is_up(labels.get("state", "")))
        link.netdev, link.link_layer = labels.get("netdev") or None, labels.get("link_layer") or None
        link.speed = link_speed(labels.get("link_speed", ""))
        return [link] if raw else []

    def _port_rate(self, metric: str, raw: float, labels: dict[str, str], at: Origin) -> list[Event]:
        return [Link(*at, _label(labels, "device"), port=labels.get("port"), speed=raw)] if raw > 0 else []

    def _port_state(self, metric: str, raw: float, labels: dict[str, str], at: Origin) -> list[Event]:
        return [Link(*at, _label(labels, "device"), port=labels.get("port"), up=is_up(str(raw)))]

    def _spectrum_state(self, metric: str, raw: float, labels: dict[str, str], at: Origin) -> list[Event]:
        switch, port = host_of(_label(labels, "net_host_name")), _label(labels, "interface")
        return [
            Link(*at._replace(host=None), switch=switch, port=port, up=raw == 1 if raw in (1, 2) else None)
        ]

    def _gnmic_text(self, metric: str, raw: float, labels: dict[str, str], at: Origin) -> list[Event]:
        """With ``strings-as-labels``, a text value is a label named after its leaf."""
        switch, port, at = (
            host_of(labels.get("source", "")),
            labels.get("interface_name"),
            at._replace(host=None),
        )
        if not switch or not port:
            return []
        if metric.endswith("oper_status"):
            up = {"UP": True, "DOWN": False, "LOWER_LAYER_DOWN": False}.get(labels.get("oper_status", ""))
            return [] if up is None else [Link(*at, switch=switch, port=port, up=up)]
        host, remote = short_host(labels.get("system_name", "")) or None, labels.get("port_id") or None
        return [Neighbour(*at, switch, port, host, remote)] if host or remote else []

    def _owner(self, labels: dict[str, str]) -> str | None:
        for label in HOST_LABELS:
            if (text := labels.get(label)) and (host := host_of(text)):
                return self._host or host if host in _LOOPBACK else host
        return self._host

    def _is_second_name(self, c: Counter | Buffer, metric: str) -> bool:
        """Two metrics for one quantity have different totals, which would read as resets and bursts."""
        if len(self._first_metric) >= MAX_SERIES:
            self._first_metric.clear()
        key: tuple[str | None, ...] = (c.name, c.host, c.switch, c.port, c.queue)
        if isinstance(c, Counter):
            key += c.device, c.direction, c.priority
        return self._first_metric.setdefault(key, metric) != metric
