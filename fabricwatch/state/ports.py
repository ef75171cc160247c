"""NIC and switch ports: raw counters turned into increases that resets, wraps and saturation cannot fake."""

import math
import sys
from functools import lru_cache
from statistics import median
from typing import NamedTuple

from msgspec import Struct

from fabricwatch.config import Config
from fabricwatch.events import Buffer, Counter, Histogram, Link
from fabricwatch.state.spells import SAME_SPELL, Spell, extended
from fabricwatch.structs import often_set

MAX_PORTS = 100_000
MAX_METERS = 128
EXPIRY = 3600
LINK_ERRORS = {
    "symbol_errors": "symbol errors",
    "crc_errors": "CRC errors",
    "fec_uncorrected": "uncorrectable FEC blocks",
}
USUAL_RATES = 10  # samples from which a usual rate is learned
MARKING_WINDOW = 60  # seconds in which enough packets must come for a rate of marks
# Counters of lost packets, by the sign that they give: damaged here, sent again, or arriving after a gap.
LOSSES = dict.fromkeys(LINK_ERRORS, "errors") | {
    "retransmits": "resent", "sequence_errors": "resent", "ack_timeouts": "resent", "out_of_sequence": "gaps",
}  # fmt: skip
FEW_LOSSES = 5  # every link loses a packet now and then; a sign takes more than this, and one a second
PEAK_LIFE = 300  # seconds for which a queue's peak outranks its momentary values
READER_LIFE = 60  # seconds for which one live reader keeps a port to itself
HEAVY_MARKING = 0.01  # ten times the alert's default: enough to point at a port
OCCUPANCY_BINS = 16  # doublings from 4 KiB
# Below these rates a port carries keep-alives, not a job.
_BUSY = {"rx_packets": 100, "tx_packets": 100, "rx_bytes": 100_000, "tx_bytes": 100_000}
_WATCHED = frozenset({"transmit_wait", "link_downs", "pause_seconds", "pfc_watchdog_events"})


@often_set
class Meter(Struct, omit_defaults=True, gc=False):
    """A collector holds 150,000 of these, so none owns a container while it is quiet."""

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
    storm_since: float = 0.0
    storm_seconds: float = 0.0
    rates: tuple[float, ...] = ()  # transmit wait only: the latest, and what is usual
    usual: float | None = None
    spell: Spell | None = None  # of frequent losses

    @property
    def rate(self) -> float | None:
        return self.increase / self.interval if self.interval and self.interval > 0 else None

    def watch_storm(self, share: float) -> None:
        if (self.rate or 0) > share:
            self.storm_since = self.storm_since if self.storm_seconds else self.seen - (self.interval or 0)
            self.storm_seconds += self.interval or 0
        else:
            self.storm_seconds = 0.0

    def watch_rate(self) -> None:
        if (rate := self.rate) is None:
            return
        self.rates = (*self.rates[1 - USUAL_RATES :], rate)
        if self.usual is None:
            # An idle port's past says nothing about a busy one.
            self.usual = (
                median(self.rates) if len(self.rates) == USUAL_RATES and min(self.rates) > 0 else None
            )
        elif 0 < rate < 3 * self.usual:
            self.usual += 0.01 * (rate - self.usual)

    @property
    def saturated(self) -> bool:
        return self.last.sticks_at is not None and self.last.value == self.last.sticks_at

    def add(self, sample: Counter, seen: float) -> None:
        last = self.last
        increase = self._increase(sample)
        self.interval = sample.time - last.time if sample.time and last.time else None
        # Some switches stamp a value with the time it last changed.
        if (
            sample.observed
            and last.observed
            and sample.switch
            and not 0 < (self.interval or 0) < 2 * (seen - self.seen)
        ):
            self.interval = seen - self.seen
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


class _Anchor(Struct, array_like=True, gc=False):
    marked: int | float
    packets: int | float
    breaks: int
    time: float


@often_set
class Marking(Struct, omit_defaults=True, gc=False):
    """The ECN marking rate, over the shortest run of intervals that holds enough packets."""

    anchor: _Anchor | None = None
    samples: tuple[int, int] = (0, 0)
    ratio: float | None = None
    unreported: float = 0.0  # the highest ratio since the rules last looked
    marked: int | float = 0
    packets: int | float = 0
    heavy: float = 0.0  # the latest heavy ratio
    heavy_at: float = 0.0
    spell: Spell | None = None  # of heavy marking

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
                if self.ratio >= HEAVY_MARKING:
                    self.heavy, self.heavy_at = self.ratio, now.time
                    self.spell = extended(self.spell, now.time, self.ratio)
                elif self.spell:
                    self.spell.quiet += 1
                self.marked, self.packets = self.marked + marked, self.packets + carried
            elif now.time - anchor.time < MARKING_WINDOW:
                self.ratio = self.ratio if marked else None
                return
            else:
                self.ratio = None
        self.anchor = now


@often_set
class Port(Struct, omit_defaults=True):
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
    full: Buffer | None = None  # the latest sample above the limit
    full_at: float = 0.0
    occupancy: list[int] = []  # samples by doubling of size
    hot_since: float = 0.0
    hot_at: float = 0.0
    waited_at: float = 0.0
    up: bool | None = None
    down: Link | None = None  # only after it was seen up
    down_at: float = 0.0
    downs: int = 0
    drops: list[float] = []  # when the link went down
    stormed: Link | None = None
    parent: str | None = None  # as in its ``Link``
    lends_functions: bool = False
    filled: Spell | None = None  # of a full queue
    top_speed: float = 0.0
    slower: Link | None = None  # the latest sample, while the link runs below its top speed
    slower_since: float = 0.0

    @property
    def link(self) -> str:
        """The same for a port and its queues."""
        return self.labels.get("switch_port") or f"{self.labels.get('host')} {self.labels.get('device')}"

    @property
    def traffic(self) -> list[Meter]:
        return [self.meters[name] for name in _BUSY if name in self.meters]

    @property
    def watchdog_fired(self) -> Link | Counter | None:
        meter = self.meters.get("pfc_watchdog_events")
        return self.stormed or (meter.last if meter and meter.increase else None)

    def occupied(self, size: float, samples: int) -> None:
        self.occupancy = self.occupancy or [0] * OCCUPANCY_BINS
        self.occupancy[min(max((int(size) - 1).bit_length() - 12, 0), OCCUPANCY_BINS - 1)] += samples

    @property
    def name(self) -> str:
        return port_name(self.labels)


def port_name(labels: dict[str, str]) -> str:
    name = labels.get("switch_port") or f"{labels.get('host', '')} {labels.get('device', '')}".strip()
    return f"{name} queue {labels['queue']}" if "queue" in labels else name


class Carried(NamedTuple):
    start: float
    end: float
    moving: bool


@lru_cache(maxsize=1024)  # so that ports share their keys
def meter_key(name: str, direction: str | None = None, priority: str | None = None) -> str:
    return f"{name}/{direction}/{priority}" if direction or priority else name


def buffer_limit(sample: Buffer, config: Config) -> float:
    capacity = sample.capacity or config.buffer.capacity_bytes
    return config.buffer.share * capacity if capacity else config.buffer.bytes


class Ports(Struct):
    ports: dict[str, Port] = {}
    troubled: set[str] = set()  # the only ones that the rules need to look at
    dropped: int = 0
    storming: set[str] = set()
    hot: set[str] = set()  # congested, lossy or below their speed of late
    changes: int = 0  # goes up with anything that could explain a failure

    def _port(self, event: Counter | Buffer | Histogram | Link, time: float) -> tuple[str, Port | None]:
        device = event.device if isinstance(event, (Counter, Link)) else None
        # Two unlabelled scrapes may be of different hosts.
        owner = event.switch or event.host or event.source
        key = f"{owner}|{device}|{event.port}|{event.queue}"
        if (port := self.ports.get(key)) is None:
            if len(self.ports) >= MAX_PORTS:
                self.dropped += 1
                return key, None
            if event.switch:
                labels = {"switch_port": sys.intern(f"{event.switch}:{event.port}"), "queue": event.queue}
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
                self._rose(key, meter)
            if sample.name in _WATCHED:
                self._watch(key, port, meter, config)
        carried = "tx_packets" if sample.switch else "rx_packets"
        if sample.name in ("ecn_marked_packets", carried):
            marks, packets = port.meters.get("ecn_marked_packets"), port.meters.get(carried)
            if marks and packets:
                port.marking = port.marking or Marking()
                port.marking.update(marks, packets, config.ecn.min_packets)
                if port.marking.unreported > config.ecn.ratio:
                    self.troubled.add(key)
                if port.marking.heavy and port.marking.heavy_at == marks.seen:
                    self.heat(key, time)
        return None if sample.switch else _carried(port, meter)

    def _rose(self, key: str, meter: Meter) -> None:
        self.troubled.add(key)
        if meter.last.name in LOSSES and meter.increase > FEW_LOSSES and (rate := meter.rate or 0) >= 1:
            meter.spell = extended(meter.spell, meter.seen, rate)
            self.heat(key, meter.seen)

    def _watch(self, key: str, port: Port, meter: Meter, config: Config) -> None:
        if meter.last.name == "transmit_wait":
            meter.watch_rate()
        elif meter.last.name == "link_downs":
            # A switch that counts transitions gives a half for going down and a half for coming back.
            if times := math.ceil(meter.total) - math.ceil(meter.total - meter.increase):
                self._went_down(port, meter.seen, min(times, 16))
        else:
            if meter.last.name == "pause_seconds":
                meter.watch_storm(config.pause.storm_share)
            self._note_storm(key, port)

    def _note_storm(self, key: str, port: Port) -> None:
        if port.watchdog_fired or any(meter.storm_seconds for meter in port.meters.values()):
            self.storming.add(key)
            self.troubled.add(key)
        else:
            self.storming.discard(key)

    def _went_down(self, port: Port, time: float, times: int) -> None:
        port.drops = (port.drops + [time] * times)[-16:]
        port.downs += times
        self.changes += 1

    def heat(self, key: str, time: float) -> None:
        port = self.ports[key]
        port.hot_since = port.hot_since if port.hot_at and time - port.hot_at < SAME_SPELL else time
        port.hot_at = time
        self.hot.add(key)

    def link(self, event: Link, time: float) -> None:
        if event.up is None and event.stormed is None and not event.speed:
            return
        key, port = self._port(event, time)
        if port is None:
            return
        if event.link_layer:
            port.parent, port.lends_functions = event.parent, bool(event.lends_functions)
        if event.stormed is not None:
            port.stormed = event if event.stormed else None
            self._note_storm(key, port)
        if event.up is False and port.up:
            port.down, port.down_at = event, time
            # Where there is a counter, it has this one too.
            self._went_down(port, time, "link_downs" not in port.meters)
            self.troubled.add(key)
        elif event.up:
            port.down = None
        port.up = port.up if event.up is None else event.up
        # A link that is down reports any speed.
        if event.speed and port.up is not False:
            self._note_speed(key, port, event, event.speed)

    def _note_speed(self, key: str, port: Port, event: Link, speed: float) -> None:
        if speed >= port.top_speed:
            port.top_speed, port.slower = speed, None
            return
        port.slower_since = port.slower_since if port.slower else port.seen
        port.slower = event
        self.heat(key, port.seen)

    def histogram(self, event: Histogram, time: float) -> None:
        if port := self._port(event, time)[1]:
            # The last bin is open-ended, and counts as twice its lower bound.
            for bound, count in zip(
                [*event.bounds, 2 * max(event.bounds, default=1)], event.counts, strict=False
            ):
                port.occupied(bound, count)

    def fill(self, sample: Buffer, time: float, config: Config) -> None:
        # A watermark since some manual clear says nothing about now.
        if sample.name not in ("queue_peak_bytes", "queue_bytes"):
            return
        key, port = self._port(sample, time)
        if port is None:
            return
        peaks = port.buffer is not None and port.buffer.name == "queue_peak_bytes"
        if peaks and sample.name == "queue_bytes" and time - port.buffer_seen < PEAK_LIFE:
            return
        port.buffer, port.buffer_seen = sample, time
        port.occupied(sample.value, 1)
        if sample.value <= buffer_limit(sample, config):
            port.full_since, port.full_samples = None, 0
            return
        port.full_since = time if port.full_since is None else port.full_since
        port.full_samples += 1
        port.full, port.full_at, port.filled = sample, time, extended(port.filled, time, sample.value)
        self.heat(key, time)
        self.troubled.add(key)

    def reported(self, key: str, now: float, alerts: bool, waits_for_credit: bool) -> None:
        """Notes that the rules have looked at a port, so that one increase alerts once."""
        port = self.ports[key]
        for meter in port.meters.values():
            meter.unreported = 0
        if port.marking:
            port.marking.unreported = 0.0
        if waits_for_credit:
            port.waited_at = now
            self.heat(key, now)
        if not alerts and port.full_since is None:
            self.troubled.discard(key)

    def shift(self, delta: float) -> None:
        for port in self.ports.values():
            port.seen, port.full_since = port.seen + delta, None
            port.drops = [time + delta for time in port.drops]

    def expire(self, now: float) -> None:
        self.ports = {key: port for key, port in self.ports.items() if not 0 < port.seen < now - EXPIRY}
        self.troubled &= self.ports.keys()
        self.storming &= self.ports.keys()
        self.hot = {key for key in self.hot & self.ports.keys() if self.ports[key].hot_at > now - EXPIRY}


def _is_stale(sample: Counter, meter: Meter, time: float) -> bool:
    last = meter.last
    if sample.observed is not None:
        # Two live readers of one port would take turns, and the slower would look like a reset.
        return sample.source != last.source and time - meter.seen < READER_LIFE
    return bool(sample.time and last.time and sample.time < last.time)


def _carried(port: Port, meter: Meter) -> Carried | None:
    name = meter.last.name
    if name not in _BUSY or name != next((n for n in _BUSY if n in port.meters), None):
        return None
    if not meter.interval or meter.interval < 0 or meter.before_drop is not None:
        return None
    rate = meter.increase / meter.interval
    moving = rate > max(_BUSY[name], 0.02 * port.usual_rate)
    if moving:
        port.usual_rate += (rate - port.usual_rate) * (0.1 if port.usual_rate else 1)
    return Carried(meter.seen - meter.interval, meter.seen, moving) if port.usual_rate else None
