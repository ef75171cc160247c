"""A link's health: down, flapping, errors, retransmissions, drops, storms and InfiniBand's transmit wait."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from statistics import median

from fabricwatch.config import Config
from fabricwatch.state.alerts import Condition
from fabricwatch.state.job import Job
from fabricwatch.state.ports import LINK_ERRORS, Meter, Port, Ports

RETRANSMISSIONS = ("retransmits", "ack_timeouts", "retries_exceeded")
IN_USE = 1_000_000  # packets or bytes in a port's life: more than management traffic explains
SEEN_IN_USE = 1000  # or this many since the watch began
LEAST_STORM = 2  # seconds
HIGH_RATES = 2  # in a row
LEAST_WAIT = 1e6  # ticks a second, which is under 1% of the time at any link speed
LEAST_PEERS = 3


class Surroundings:
    """What a port is judged against. Worked out only if some port is in trouble."""

    def __init__(self, ports: Ports, jobs: Iterable[Job]) -> None:
        self._ports, self._jobs = ports, jobs

    @cached_property
    def _carried(self) -> dict[str, bool]:
        """By link, for those that have traffic counters."""
        carried: dict[str, bool] = {}
        for port in self._ports.ports.values():
            for meter in port.traffic:
                busy = meter.last.value > IN_USE or meter.total > SEEN_IN_USE or port.usual_rate > 0
                carried[port.link] = carried.get(port.link, False) or busy
        return carried

    @cached_property
    def _functions(self) -> dict[str, list[Port]]:
        """The SR-IOV virtual functions of each link."""
        functions: dict[str, list[Port]] = {}
        for port in self._ports.ports.values():
            if port.parent:
                functions.setdefault(f"{port.labels.get('host')} {port.parent}", []).append(port)
        return functions

    def in_use(self, port: Port) -> bool:
        """Says whether a port, or a virtual function on it, has carried traffic or was chosen by a job."""
        return (
            port.lends_functions
            or self._is_used(port)
            or any(map(self._is_used, self._functions.get(port.link, ())))
        )

    def _is_used(self, port: Port) -> bool:
        host, device = port.labels.get("host"), port.labels.get("device")
        chosen = (
            job.devices(name, exact=True) for job in self._jobs if not job.end for name in job.hosts_on(host)
        )
        return self._carried.get(port.link, True) or any(device in devices for devices in chosen)

    @cached_property
    def _waits(self) -> list[tuple[bool, float]]:
        return [
            ("switch_port" in port.labels, rate)
            for port in self._ports.ports.values()
            if (meter := port.meters.get("transmit_wait")) and (rate := meter.rate) is not None
            if not port.traffic or any(m.increase for m in port.traffic)
        ]

    @cached_property
    def usual_waits(self) -> dict[bool, float | None]:
        """Of busy NICs (False) and busy switch ports (True). The lower median, so that a pair stands out."""
        rates = {kind: sorted(r for k, r in self._waits if k == kind) for kind in (False, True)}
        return {kind: median(r[:-1]) if len(r) > LEAST_PEERS else None for kind, r in rates.items()}

    @cached_property
    def lossless(self) -> set[tuple[str, str | None]]:
        """A priority that has ever been paused. Its queue is taken to have the same number."""
        meters = ((port, meter.last) for port in self._ports.ports.values() for meter in port.meters.values())
        return {
            (port.link, last.priority) for port, last in meters if last.name == "pause_frames" and last.value
        }


def link_conditions(port: Port, around: Surroundings, now: float, config: Config) -> Iterator[Condition]:
    def condition(name: str, summary: str, value: float, since: float | None, **more: str) -> Condition:
        hold = 0 if name == "LinkDown" else config.link.keep_firing_for
        return Condition(name, port.labels | more, f"{port.name} {summary}", value, "warning", since, hold)

    if port.down and around.in_use(port):
        yield condition("LinkDown", "is down", 1, port.down_at)
    drops = [time for time in port.drops if now - time <= config.link.flap_window]
    if len(drops) >= config.link.flaps and around.in_use(port):
        summary = f"went down {len(drops)} times in {config.link.flap_window / 60:.3g} minutes"
        yield condition("LinkFlapping", summary, len(drops), None)
    for meter in port.meters.values():
        name, rise = meter.last.name, max(meter.unreported, meter.increase)
        if name == "transmit_wait" and (rate := waiting_rate(port, meter, around, config)):
            yield condition(
                "TransmitWaitHigh", f"waits {rate:,.0f} ticks a second for credit to send", rate, None
            )
        elif not rise:
            continue
        elif name in LINK_ERRORS and around.in_use(port):
            yield condition(
                "LinkErrors", f"counted {rise:,.0f} {LINK_ERRORS[name]}", rise, meter.rose_at, counter=name
            )
        elif name in RETRANSMISSIONS and _is_frequent(port, meter, config) and around.in_use(port):
            summary = f"had to send again: {name} rose by {rise:,.0f}"
            yield condition("RdmaRetransmissions", summary, rise, meter.rose_at, counter=name)
        elif name in ("queue_drops", "priority_discards"):
            lane = meter.last.priority or meter.last.queue
            if (port.link, lane) in around.lossless:
                more = {"priority": meter.last.priority} if meter.last.priority else {}
                summary = f"dropped {rise:,.0f} packets of a lossless class"
                yield condition("LosslessDrops", summary, rise, meter.rose_at, **more)


def _is_frequent(port: Port, meter: Meter, config: Config) -> bool:
    packets = max((m.increase for m in port.traffic if m.last.name.endswith("packets")), default=0)
    rise = max(meter.unreported, meter.increase)
    return meter.last.name != "retransmits" or rise > config.link.retransmit_ratio * max(packets, 1e5)


def waiting_rate(port: Port, meter: Meter, around: Surroundings, config: Config) -> float | None:
    """Returns a port's transmit wait if it is high.

    The tick's length is the vendor's own, so the rate means something only against peers or its own past."""
    if (rate := min(meter.rates[-HIGH_RATES:], default=0)) < LEAST_WAIT or len(meter.rates) < HIGH_RATES:
        return None
    usual = around.usual_waits["switch_port" in port.labels]
    usual = meter.usual if usual is None else usual
    return rate if usual is not None and rate > config.link.wait_multiple * usual else None


def storm_conditions(port: Port, config: Config) -> Iterator[Condition]:
    for meter in port.meters.values():
        sample = meter.last
        if sample.name == "pause_seconds" and meter.storm_seconds >= LEAST_STORM:
            share = min(1.0, meter.rate or 0)
            verb = "pauses its neighbour" if sample.direction == "tx" else "is paused"
            labels = {"direction": sample.direction, "priority": sample.priority}
            yield Condition(
                "PfcStorm", port.labels | {k: v for k, v in labels.items() if v},
                f"{port.name} {verb} {share:.0%} of the time", share, keep_firing_for=config.pause.keep_firing_for,
            )  # fmt: skip
    if port.watchdog_fired:
        summary = f"the PFC watchdog of {port.name} has fired"
        yield Condition("PfcStorm", port.labels, summary, 1, keep_firing_for=config.pause.keep_firing_for)
