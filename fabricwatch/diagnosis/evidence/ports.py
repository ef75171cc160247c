"""What the counters say about ports: signs of trouble, and where in the fabric each one is."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, cast

from fabricwatch.diagnosis.evidence.quotes import Quotable
from fabricwatch.state.ports import LINK_ERRORS, LOSSES, Port, Ports, port_name
from fabricwatch.state.topology import Nic, Topology
from fabricwatch.verdict import Suspects

Kind = Literal[
    "storm_tx", "storm_rx", "watchdog", "down", "marks", "queue", "wait", "errors", "resent", "gaps", "slower"
]
STORMS: tuple[Kind, ...] = ("storm_tx", "storm_rx", "watchdog")
CONGESTION: tuple[Kind, ...] = ("marks", "queue", "wait")
DEGRADED: tuple[Kind, ...] = ("slower", "errors", "resent", "gaps")
HINDRANCES = (*CONGESTION, *DEGRADED)  # all that can slow a link which still works
USUAL_INTERVAL = 15
_FAILURES = (*LINK_ERRORS, "link_downs", "retries_exceeded", "ack_timeouts")


class Sign(NamedTuple):
    """One sign of trouble on one port. Sidecars export these, and the fleet reads them back."""

    kind: Kind
    labels: dict[str, str]  # the port's
    since: float
    until: float  # when it was last seen to hold
    level: float  # a share of time, packets or speed; bytes; losses a second; for "down", 1 while it still is
    shown_by: Quotable
    interval: float = USUAL_INTERVAL  # between samples, by which ``since`` can be late

    @property
    def port(self) -> str:
        return port_name(self.labels)


class Place(NamedTuple):
    """Both ends of a link, as far as they are known."""

    nic: Nic | None
    switch_port: str | None


class Watched(NamedTuple):
    """The NIC ports of some hosts whose counters were followed."""

    ports: int = 0
    hosts: frozenset[str] = frozenset()
    counters: frozenset[str] = frozenset()
    had_errors: bool = False


class Fabric(ABC):
    def __init__(self, topology: Topology) -> None:
        self.topology = topology

    @abstractmethod
    def signs(self, *kinds: Kind) -> Iterable[Sign]: ...

    def watched(self, hosts: set[str], since: float, errors_since: float) -> Watched:
        return Watched()

    def place(self, sign: Sign) -> Place:
        if switch_port := sign.labels.get("switch_port"):
            return Place(self.topology.nic_at(switch_port), switch_port)
        if not (host := sign.labels.get("host")):
            return Place(None, None)
        device = self.topology.device(host, sign.labels.get("device")) or sign.labels.get("device")
        return Place(Nic(host, device), self.topology.switch_port_of(host, device))

    def switch_port_of(self, host: str, device: str) -> str | None:
        """Finds the switch port of any NIC, also one that has shown no sign of trouble."""
        return self.topology.switch_port_of(host, device)

    def is_switch(self, name: str) -> bool:
        return any(neighbour.switch == name for neighbour in self.topology.neighbours.values())


def at_places(places: list[Place]) -> Suspects:
    nics = [place.nic for place in places if place.nic]
    return Suspects(
        [], sorted({nic.host for nic in nics}), sorted({nic.device for nic in nics if nic.device}),
        sorted({place.switch_port for place in places if place.switch_port}),
    )  # fmt: skip


def signs_of(port: Port) -> Iterator[Sign]:
    """Yields every sign that a port's counters have shown, the latest of each kind last."""
    labels, meters = port.labels, port.meters
    for meter in meters.values():
        if meter.storm_seconds:
            kind: Kind = "storm_tx" if meter.last.direction == "tx" else "storm_rx"
            since = meter.storm_since
            yield Sign(
                kind, labels, since, since + meter.storm_seconds, min(1.0, meter.rate or 0), meter.last
            )
    if fired := port.watchdog_fired:
        yield Sign("watchdog", labels, port.seen, port.seen, 1, fired)
    downs = meters.get("link_downs")
    if proof := port.down or (downs.rose if downs else None):
        yield from (Sign("down", labels, time, time, 0, proof) for time in port.drops)
    if port.down:
        yield Sign("down", labels, port.down_at, port.seen, 1, port.down)
    yield from _hindrances(port)


def _hindrances(port: Port) -> Iterator[Sign]:
    labels, meters = port.labels, port.meters
    interval = max((meter.interval or 0 for meter in meters.values()), default=0) or USUAL_INTERVAL
    if (marking := port.marking) and marking.heavy:
        since, level = (
            (marking.spell.since, marking.spell.level) if marking.spell else (port.hot_since, marking.heavy)
        )
        yield Sign(
            "marks", labels, since, marking.heavy_at, level, meters["ecn_marked_packets"].last, interval
        )
    if port.full:
        since = port.filled.since if port.filled else port.hot_since
        yield Sign("queue", labels, since, port.full_at, port.full.value, port.full, interval)
    if port.waited_at:
        yield Sign(
            "wait", labels, port.hot_since, port.waited_at, 1, meters["transmit_wait"].last, 2 * interval
        )
    lossy = [(meter.spell, meter.rose) for meter in meters.values() if meter.spell and meter.rose]
    for spell, sample in sorted(lossy, key=lambda pair: pair[0].until):
        # One interval's burst is a flap or a reset. A bad link goes on losing.
        if spell.samples > 1:
            yield Sign(
                cast(Kind, LOSSES[sample.name]),
                labels,
                spell.since,
                spell.until,
                spell.level,
                sample,
                interval,
            )
    if port.slower and port.slower.speed:
        share = port.slower.speed / port.top_speed
        yield Sign("slower", labels, port.slower_since, port.seen, share, port.slower, interval)


class CountedFabric(Fabric):
    """The ports whose counters this engine follows."""

    def __init__(self, ports: Ports, topology: Topology) -> None:
        super().__init__(topology)
        self._ports = ports

    def signs(self, *kinds: Kind) -> Iterable[Sign]:
        ports = self._ports
        # A collector has tens of thousands of ports, and nearly all are quiet.
        keys = ports.storming if kinds == STORMS else ports.hot if {*kinds} <= {*HINDRANCES} else ports.ports
        return [sign for key in sorted(keys) for sign in signs_of(ports.ports[key]) if sign.kind in kinds]

    def watched(self, hosts: set[str], since: float, errors_since: float) -> Watched:
        ports = [port for port in self._ports.ports.values() if port.labels.get("host") in hosts]
        ports = [port for port in ports if any(meter.samples > 1 for meter in port.meters.values())]
        meters = [meter for port in ports for meter in port.meters.values()]
        return Watched(
            len(ports),
            frozenset(port.labels["host"] for port in ports if port.seen >= since),
            frozenset(meter.last.name for meter in meters),
            any(m.rose and m.rose_at >= errors_since and m.last.name in _FAILURES for m in meters),
        )
