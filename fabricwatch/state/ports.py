"""NIC and switch ports: raw counters turned into increases that resets, wraps and saturation cannot fake."""

from typing import NamedTuple

from msgspec import Struct

from fabricwatch.config import Config
from fabricwatch.events import Buffer, Counter

MAX_PORTS = 100_000
MAX_METERS = 128
EXPIRY = 3600
# Below these rates a port carries keep-alives, not a job.
_BUSY = {"rx_packets": 100, "tx_packets": 100, "rx_bytes": 100_000, "tx_bytes": 100_000}


class Meter(Struct):
    last: Counter
    seen: float
    total: int | float = 0  # since the first sample
    increase: int | float = 0  # over the last interval
    interval: float | None = None
    samples: int = 1
    breaks: int = 0  # intervals with no known increase
    before_drop: int | float | None = None
    rose: Counter | None = None  # the latest sample that was an increase
    rose_at: float = 0.0
    unreported: int | float = 0  # since the rules last looked

    @property
    def saturated(self) -> bool:
        return self.last.sticks_at is not None and self.last.value == self.last.sticks_at

    def add(self, sample: Counter, seen: float) -> None:
        last = self.last
        increase = self._increase(sample)
        self.interval = sample.time - last.time if sample.time and last.time else None
        self.last, self.seen, self.increase = sample, seen, increase or 0
        self.samples += 1
        self.breaks += increase is None
        if increase:
            self.total += increase
            self.unreported += increase
            self.rose, self.rose_at = sample, seen

    def _increase(self, sample: Counter) -> int | float | None:
        old, new = self.last.value, sample.value
        before, self.before_drop = self.before_drop, None
        if sample.sticks_at is not None and new == sample.sticks_at:
            return None
        if new >= old:
            # A failed read can show as 0 for one sample. The way back is no burst.
            if before is not None and new >= before:
                return new - before
            if before is not None and new == old == 0:
                self.before_drop = before
            return new - old
        if sample.wraps_at and old > 0.75 * sample.wraps_at and new < 0.25 * sample.wraps_at:
            return new + sample.wraps_at - old
        self.before_drop = old
        return None


class _Anchor(Struct, array_like=True):
    marked: int | float
    packets: int | float
    breaks: int
    time: float


class Marking(Struct):
    """The ECN marking rate, over the shortest run of intervals that holds enough packets."""

    anchor: _Anchor | None = None
    samples: tuple[int, int] = (0, 0)
    ratio: float | None = None
    unreported: float = 0.0  # the highest ratio since the rules last looked
    marked: int | float = 0
    packets: int | float = 0

    def update(self, marks: Meter, packets: Meter, min_packets: int) -> None:
        if marks.samples == self.samples[0] or packets.samples == self.samples[1]:
            return
        if abs(marks.seen - packets.seen) > max(0.4, 0.4 * (packets.interval or 0)):
            return  # one of the pair was missed, so they cover different spans
        self.samples = marks.samples, packets.samples
        anchor, now = (
            self.anchor,
            _Anchor(marks.total, packets.total, marks.breaks + packets.breaks, marks.seen),
        )
        if anchor and anchor.breaks == now.breaks:
            marked, carried = now.marked - anchor.marked, now.packets - anchor.packets
            if carried >= min_packets:
                self.ratio = min(1.0, marked / carried)
                self.unreported = max(self.unreported, self.ratio)
                self.marked, self.packets = self.marked + marked, self.packets + carried
            elif now.time - anchor.time < 60:
                self.ratio = self.ratio if marked else None
                return
            else:
                self.ratio = None
        self.anchor = now


class Port(Struct):
    """A NIC's port, a switch's port, or one of its queues."""

    labels: dict[str, str]
    seen: float = 0.0
    meters: dict[str, Meter] = {}
    marking: Marking | None = None
    usual_rate: float = 0.0
    buffer: Buffer | None = None
    full_since: float | None = None
    full_samples: int = 0
    buffer_seen: float = 0.0

    @property
    def name(self) -> str:
        labels = self.labels
        queue = f" queue {labels['queue']}" if "queue" in labels else ""
        return (
            labels.get("switch_port") or f"{labels.get('host', '')} {labels.get('device', '')}".strip()
        ) + queue


class Carried(NamedTuple):
    start: float
    end: float
    moving: bool


def meter_key(name: str, direction: str | None = None, priority: str | None = None) -> str:
    return f"{name}/{direction}/{priority}" if direction or priority else name


def buffer_limit(sample: Buffer, config: Config) -> float:
    capacity = sample.capacity or config.buffer.capacity_bytes
    return config.buffer.share * capacity if capacity else config.buffer.bytes


class Ports(Struct):
    ports: dict[str, Port] = {}
    troubled: set[str] = set()  # the only ones that the rules need to look at
    dropped: int = 0
    link_failures: int = 0

    def _port(self, event: Counter | Buffer, time: float) -> tuple[str, Port | None]:
        device = event.device if isinstance(event, Counter) else None
        # Two unlabelled scrapes may be of different hosts.
        owner = event.switch or event.host or event.source
        key = f"{owner}|{device}|{event.port}|{event.queue}"
        if (port := self.ports.get(key)) is None:
            if len(self.ports) >= MAX_PORTS:
                self.dropped += 1
                return key, None
            if event.switch:
                labels = {"switch_port": f"{event.switch}:{event.port}", "queue": event.queue}
            else:
                labels = {"host": event.host, "device": device, "port": event.port}
            port = self.ports[key] = Port({name: value for name, value in labels.items() if value})
        port.seen = time
        return key, port

    def count(self, sample: Counter, time: float, config: Config) -> Carried | None:
        """Returns the interval, if the sample says whether a NIC in use carried traffic in it."""
        key, port = self._port(sample, time)
        if port is None:
            return None
        name = meter_key(sample.name, sample.direction, sample.priority)
        if (meter := port.meters.get(name)) is None:
            if len(port.meters) >= MAX_METERS:
                self.dropped += 1
                return None
            meter = port.meters[name] = Meter(sample, time)
        elif _is_stale(sample, meter, time):
            return None
        else:
            meter.add(sample, time)
            if meter.increase and sample.name not in _BUSY:
                self.troubled.add(key)
                self.link_failures += sample.name == "link_downs"
        carried = "tx_packets" if sample.switch else "rx_packets"
        if sample.name in ("ecn_marked_packets", carried):
            marks, packets = port.meters.get("ecn_marked_packets"), port.meters.get(carried)
            if marks and packets:
                port.marking = port.marking or Marking()
                port.marking.update(marks, packets, config.ecn.min_packets)
                if port.marking.unreported:
                    self.troubled.add(key)
        return None if sample.switch else _carried(port, meter)

    def fill(self, sample: Buffer, time: float, config: Config) -> None:
        # A watermark since some manual clear says nothing about now.
        if sample.name not in ("queue_peak_bytes", "queue_bytes"):
            return
        key, port = self._port(sample, time)
        if port is None:
            return
        peaks = port.buffer is not None and port.buffer.name == "queue_peak_bytes"
        if peaks and sample.name == "queue_bytes" and time - port.buffer_seen < 300:
            return
        port.buffer, port.buffer_seen = sample, time
        if sample.value <= buffer_limit(sample, config):
            port.full_since, port.full_samples = None, 0
            return
        port.full_since = time if port.full_since is None else port.full_since
        port.full_samples += 1
        self.troubled.add(key)

    def expire(self, now: float) -> None:
        self.ports = {key: port for key, port in self.ports.items() if not 0 < port.seen < now - EXPIRY}
        self.troubled &= self.ports.keys()


def _is_stale(sample: Counter, meter: Meter, time: float) -> bool:
    last = meter.last
    if sample.observed is not None:
        # Two live readers of one port would take turns, and the slower would look like a reset.
        return sample.source != last.source and time - meter.seen < 60
    return bool(sample.time and last.time and sample.time < last.time)


def _carried(port: Port, meter: Meter) -> Carried | None:
    name = meter.last.name
    if name not in _BUSY or name != next(n for n in _BUSY if n in port.meters):
        return None
    if not meter.interval or meter.interval < 0 or meter.before_drop is not None:
        return None
    rate = meter.increase / meter.interval
    moving = rate > max(_BUSY[name], 0.02 * port.usual_rate)
    if moving:
        port.usual_rate += (rate - port.usual_rate) * (0.1 if port.usual_rate else 1)
    return Carried(meter.seen - meter.interval, meter.seen, moving) if port.usual_rate else None
