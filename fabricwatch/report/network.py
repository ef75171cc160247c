"""Pauses, ECN marks and queue depths over the whole input, by port."""

import heapq
import itertools
import math
from dataclasses import dataclass, field

from fabricwatch.config import EcnConfig
from fabricwatch.events import Buffer, Counter, Histogram
from fabricwatch.report.bins import Bins
from fabricwatch.state.ports import MAX_METERS, MAX_PORTS, Meter, meter_key

MAX_EPISODES = 200
SMALLEST_BIN = 16  # 64 KiB, as a power of two
_KEPT = frozenset({"pause_frames", "pause_seconds", "ecn_marked_packets", "rx_packets", "tx_packets"})


@dataclass(slots=True)
class Episode:
    """Intervals in a row in which one port saw marks, on one side of the limit."""

    port: "Port"
    start: float | None
    first: Counter
    end: float | None = None
    marks: float = 0
    paired: float = 0  # the marks of those intervals whose packets are known
    packets: float = 0
    heavy: bool = False

    @property
    def ratio(self) -> float | None:
        return min(1, self.paired / self.packets) if self.packets else None


@dataclass(slots=True, eq=False)
class Port:
    name: str
    meters: dict[str, Meter] = field(default_factory=dict)
    episode: Episode | None = None
    since: float | None = None  # when the latest interval of marks began
    heavy: bool = False  # ever above the limit
    samples: tuple[int, int] = (1, 1)  # of marks and of packets, when they were last paired
    paired: float = 0
    packets: float = 0

    def total(self, name: str, direction: str | None = None) -> float | None:
        """None without two samples. A sum over priorities is not added to its parts."""
        alike = [m for m in self.meters.values() if (m.last.name, m.last.direction) == (name, direction)]
        alike = [meter for meter in alike if meter.samples - meter.breaks > 1]
        whole = sum(meter.total for meter in alike if meter.last.priority == "all")
        return max(whole, sum(meter.total for meter in alike) - whole) if alike else None


@dataclass(slots=True)
class Queue:
    name: str
    measure: str  # a Buffer's name, or "histogram" for the switch's own
    bounds: list[float]  # upper edges, in bytes; the last count is above them all
    counts: list[int]
    peak: float | None = None
    capacity: int | None = None

    @property
    def depth(self) -> float:
        """Where it peaked, or else the floor of its highest bin in use."""
        used = (floor for floor, count in zip([0, *self.bounds], self.counts, strict=False) if count)
        return max(used, default=0) if self.peak is None else self.peak


def _name(event: Counter | Buffer | Histogram) -> str:
    if isinstance(event, Counter) and not event.switch:
        port = f"port {event.port}" if event.port not in (None, "1") else ""
        return " ".join(filter(None, (event.host or event.source, event.device, port)))
    return f"{event.switch}:{event.port}" + (f" queue {event.queue}" if event.queue else "")


class Fabric:
    def __init__(self, config: EcnConfig) -> None:
        self._config = config
        self.ports: dict[tuple[str | None, ...], Port] = {}
        self._queues: dict[tuple[str, str], Queue] = {}
        self.pauses: Bins[tuple[Port, str | None, str | None]] = Bins(1)  # frames over seconds
        self.marks: Bins[Port] = Bins(1)  # marks over packets
        self.start, self.episodes_seen = math.inf, 0
        self._episodes: list[tuple[bool, float, int, Episode]] = []  # the largest
        self._order = itertools.count()

    def count(self, sample: Counter) -> None:
        if sample.name not in _KEPT:
            return
        key = sample.switch or sample.host or sample.source, sample.device, sample.port, sample.queue
        if (port := self.ports.get(key)) is None:
            if len(self.ports) >= MAX_PORTS:
                return
            port = self.ports[key] = Port(_name(sample))
        name, time = meter_key(sample.name, sample.direction, sample.priority), sample.time or 0
        if (meter := port.meters.get(name)) is None:
            self.start = min(self.start, time or math.inf)
            if len(port.meters) < MAX_METERS:
                port.meters[name] = Meter(sample, time)
            return
        if 0 < time < meter.seen:
            return
        since, breaks = meter.last.time, meter.breaks
        meter.add(sample, time)
        if sample.name == "pause_frames":
            if time and meter.interval and meter.breaks == breaks:
                row = port, sample.direction, sample.priority
                # Most ports are quiet throughout, and get no row.
                if meter.increase or row in self.pauses.rows:
                    self.pauses.add(row, time, meter.increase, meter.interval)
        elif sample.name != "pause_seconds":
            if sample.name == "ecn_marked_packets":
                self._log(port, meter, since)
            self._pair(port, "tx_packets" if sample.switch else "rx_packets")

    def _log(self, port: Port, marks: Meter, since: float | None) -> None:
        port.since = since
        if marks.increase:
            port.episode = port.episode or Episode(port, since, marks.last)
            port.episode.marks += marks.increase
            port.episode.end = marks.last.time
        elif port.episode:
            self._file(port.episode)
            port.episode = None

    def _file(self, episode: Episode) -> None:
        self.episodes_seen += 1
        push = heapq.heappush if len(self._episodes) < MAX_EPISODES else heapq.heappushpop
        push(self._episodes, (episode.heavy, episode.marks, next(self._order), episode))

    def _pair(self, port: Port, carried: str) -> None:
        marks, packets = port.meters.get("ecn_marked_packets"), port.meters.get(carried)
        if not marks or not packets or marks.samples == port.samples[0] or packets.samples == port.samples[1]:
            return
        if abs(marks.seen - packets.seen) > max(0.4, 0.4 * (packets.interval or 0)):
            return  # they cover different spans
        port.samples = marks.samples, packets.samples
        if not packets.increase or marks.before_drop is not None or marks.saturated:
            return
        port.paired += marks.increase
        port.packets += packets.increase
        enough = packets.increase >= self._config.min_packets
        if episode := port.episode:
            heavy = marks.increase > self._config.ratio * packets.increase if enough else episode.heavy
            if heavy != episode.heavy and episode.first is not marks.last:
                episode.marks, episode.end = episode.marks - marks.increase, port.since
                self._file(episode)
                episode = port.episode = Episode(
                    port, port.since, marks.last, marks.last.time, marks.increase
                )
            episode.heavy = heavy
            episode.paired += marks.increase
            episode.packets += packets.increase
            port.heavy |= heavy
        if marks.seen and port.paired and enough:
            self.marks.add(port, marks.seen, marks.increase, packets.increase)

    def episodes(self) -> list[Episode]:
        """Those above the limit first, then the largest. Ends those that are open."""
        for port in self.ports.values():
            if port.episode:
                self._file(port.episode)
                port.episode = None
        return [episode for *_, episode in sorted(self._episodes, reverse=True)]

    def fill(self, sample: Buffer) -> None:
        # A watermark since some manual clear says nothing about any one moment.
        if "watermark" in sample.name or not 0 <= sample.value < 2**62:
            return
        if queue := self._queue(sample, sample.name):
            at = max(0, (max(int(sample.value), 1) - 1).bit_length() - SMALLEST_BIN)
            while len(queue.bounds) <= at:
                queue.bounds.append(2.0 ** (SMALLEST_BIN + len(queue.bounds)))
                queue.counts.append(0)
            queue.counts[at] += 1
            queue.peak, queue.capacity = max(queue.peak or 0, sample.value), sample.capacity

    def histogram(self, sample: Histogram) -> None:
        if len(sample.counts) == len(sample.bounds) + 1 and (queue := self._queue(sample, "histogram")):
            if queue.bounds != sample.bounds:  # the switch was set up anew
                queue.bounds, queue.counts = sample.bounds, [0] * len(sample.counts)
            queue.counts = [a + b for a, b in zip(queue.counts, sample.counts, strict=True)]

    def _queue(self, sample: Buffer | Histogram, measure: str) -> Queue | None:
        key = _name(sample), measure
        if key not in self._queues and len(self._queues) < MAX_PORTS:
            self._queues[key] = Queue(*key, [], [0])
        return self._queues.get(key)

    def queues(self) -> list[Queue]:
        """The deepest first, each by its best measure."""
        best: dict[tuple[str, str], Queue] = {}
        for queue in sorted(
            self._queues.values(), key=lambda q: (q.measure != "histogram", "peak" not in q.measure)
        ):
            kind = "queue" if queue.measure == "histogram" else queue.measure.partition("_")[0]
            kept = best.setdefault((queue.name, kind), queue)
            if kept.peak is None:
                kept.peak, kept.capacity = queue.peak, queue.capacity
        return sorted(best.values(), key=lambda queue: (-queue.depth, queue.name))
