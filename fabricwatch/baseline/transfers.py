"""A job's Inspector records as transfer times: the minimum over the ranks of each collective.

Any one rank's time includes waiting for the others. The last to arrive waits for nobody.
"""

from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

from fabricwatch.archive.file import LONGEST, MAX_SIZE, SHORTEST, Point, Series, Shape
from fabricwatch.events import Timing
from fabricwatch.sizes import bus_factor, size_class, whole_bytes

MAX_JOINING = 200_000
MAX_STREAMS = 65_536
WARM_UP = 3, 1000  # a tenth of a size's calls, within these bounds


@dataclass(slots=True)
class _Stream:
    """One operation on one communicator."""

    latest: dict[int, int] = field(default_factory=dict)  # sequence number by rank
    times: dict[tuple[Shape, int], "array[float]"] = field(default_factory=dict)
    sizes: dict[tuple[Shape, int], int] = field(default_factory=dict)  # totals


@dataclass(slots=True)
class _Join:
    fastest: Timing
    ranks: int = 0


class Transfers:
    def __init__(self) -> None:
        self._streams: dict[tuple[str, str], _Stream] = {}
        self._joining: OrderedDict[tuple[str, str, int], _Join] = OrderedDict()
        self.records = 0
        self.partial = 0  # collectives taken from some of their ranks
        self.unjoined = 0

    def add(self, event: Timing) -> None:
        if (stream := self._streams.get((event.comm_id, event.op))) is None:
            if len(self._streams) >= MAX_STREAMS:
                self.unjoined += 1
                return
            stream = self._streams[event.comm_id, event.op] = _Stream()
        if event.seq <= stream.latest.get(event.comm_rank, -1):
            return  # a second copy of the file
        stream.latest[event.comm_rank] = event.seq
        self.records += 1
        key = event.comm_id, event.op, event.seq
        if (join := self._joining.get(key)) is None:
            if len(self._joining) >= MAX_JOINING:
                self._settle(self._joining.popitem(last=False)[1])
            join = self._joining[key] = _Join(event)
        join.ranks += 1
        if event.duration < join.fastest.duration:
            join.fastest = event
        if join.ranks >= event.nranks:
            self._settle(self._joining.pop(key))

    def _settle(self, join: _Join) -> None:
        best = join.fastest
        stream = self._streams[best.comm_id, best.op]
        # Without the record of a rank that does report, the late one may be the one missing.
        if join.ranks < min(max(len(stream.latest), 2), best.nranks):
            self.unjoined += 1
            return
        size = whole_bytes(best.op, best.nranks, best.bytes)
        if SHORTEST <= best.duration <= LONGEST and 0 < size <= MAX_SIZE:
            self.partial += join.ranks < best.nranks
            key = Shape("job", best.op, best.nranks, best.nnodes, best.clock), size_class(size)
            stream.times.setdefault(key, array("d")).append(best.duration)
            stream.sizes[key] = stream.sizes.get(key, 0) + size

    def close(self) -> list[Series]:
        while self._joining:
            self._settle(self._joining.popitem(last=False)[1])
        samples: dict[Shape, dict[int, tuple[int, array[float]]]] = {}
        for stream in self._streams.values():
            for key, times in stream.times.items():
                if warm := times[min(max(len(times) // 10, WARM_UP[0]), WARM_UP[1]) :]:
                    empty = stream.sizes[key] // len(times), array("d")
                    samples.setdefault(key[0], {}).setdefault(key[1], empty)[1].extend(warm)
        return [
            Series(*shape, bus_factor(shape.op, shape.nranks), [Point.of(*sizes[at]) for at in sorted(sizes)])
            for shape, sizes in sorted(samples.items())
        ]
