"""Adds up timing records as they stream by, in memory that depends on ranks and not on time.

Jobs merge as evidence comes in, so sums are kept for the engine's processes and communicators, which
outlive a merge, and are only gathered into jobs when they are read.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from fabricwatch.breakdown.busy import PASS, Busy
from fabricwatch.events import BY_RANK, TRACE_START_CLOCK, Benchmark, Event, Timing
from fabricwatch.quantiles import Sketch
from fabricwatch.sizes import whole_bytes
from fabricwatch.state.groups import Group
from fabricwatch.state.job import Job
from fabricwatch.state.jobs import process_key
from fabricwatch.state.latency import SYMMETRIC
from fabricwatch.state.processes import Process
from fabricwatch.state.ranked import name_of
from fabricwatch.state.series import size_class
from fabricwatch.state.state import State

MAX_STREAMS = 200_000  # a rank's records of one operation in one communicator
MAX_OPEN_CALLS = 4096  # of one series, waiting for their other ranks
MAX_HELD = 200_000  # records in all open calls
MAX_UNRECORDED = 1000  # calls that one record can stand for
MAX_SWEEPS = 20_000


@dataclass(slots=True)
class Size:
    times: Sketch = field(default_factory=Sketch)
    bytes: int = 0  # of whole buffers
    seconds: float = 0.0

    def add(self, size: int, seconds: float) -> None:
        self.times.add(seconds)
        self.seconds += seconds
        self.bytes += size


@dataclass(slots=True, eq=False)
class Series:
    """One operation in one communicator."""

    first: Timing
    times: Sketch = field(default_factory=Sketch)
    seconds: float = 0.0
    longest: float = 0.0
    bytes: int = 0  # of whole buffers
    transfers: dict[int, Size] = field(default_factory=dict)
    open: dict[int, list[tuple["Stream", Timing]]] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Rank:
    process: Process
    busy: Busy = field(default_factory=Busy)
    streams: list["Stream"] = field(default_factory=list)
    records_all: bool = False  # so a gap in the sequence is calls that were too small to record, or grouped
    last: Timing | None = None
    host: str | None = None  # a trace may name none, and the job's logs give it
    # Its Sends and Recvs. Those that ran as one kernel count once.
    handovers: int = 0
    handover_seconds: float = 0.0
    quickest_handover: float = math.inf

    def hand_over(self, seconds: float) -> None:
        self.handovers += 1
        self.handover_seconds += seconds
        self.quickest_handover = min(seconds, self.quickest_handover)


@dataclass(slots=True, eq=False)
class Stream:
    rank: Rank
    series: Series
    last: Timing | None = None
    records: int = 0
    calls: int = 0
    bytes: int = 0
    seconds: float = 0.0
    compared: float = 0.0  # seconds in calls that other ranks recorded too
    waiting: float = 0.0
    repeats: int = 0  # of the latest sequence number


Call = list[tuple[Stream, Timing]]  # one collective as its ranks saw it, the fastest first


class Ledger:
    """Takes events after the engine that owns ``state`` has had them."""

    def __init__(
        self, state: State, on_call: Callable[[Call], None] | None = None, max_held: int = MAX_HELD,
        on_handover: Callable[[Stream, Timing], None] | None = None,
    ) -> None:  # fmt: skip
        """``on_call`` is given each collective that several ranks recorded, and ``on_handover`` each Send or Recv."""
        self.state, self._on_call, self._on_handover, self._max_held = state, on_call, on_handover, max_held
        self.dropped = self._held = 0
        self._streams: dict[tuple[str, str | None, int, str, int, str, str], Stream] = {}
        # By identity. Each entry holds its object, so that the id is not used again.
        self._ranks: dict[int, list[Rank]] = {}
        self._groups: dict[int, tuple[Group, dict[tuple[str, str], Series]]] = {}
        self._lanes: dict[tuple[int, int], list[int]] = {}
        self.sweeps: dict[tuple[str, str | None, int | None], dict[int, Size]] = {}

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Timing):
                self._timing(event)
            elif type(event) is Benchmark and event.duration and event.bytes > 0:
                key = event.source, event.op, event.nranks
                if key in self.sweeps or len(self.sweeps) < MAX_SWEEPS:
                    _size(self.sweeps.setdefault(key, {}), event.bytes).add(event.bytes, event.duration)

    def _timing(self, event: Timing) -> None:
        key = event.source, event.host, event.pid, event.comm_id, event.comm_rank, event.op, event.clock
        stream = self._streams.get(key)
        # A sequence that starts again is the next attempt, under the same names.
        if stream is None or (stream.last and event.seq < stream.last.seq and event.peer is None):
            if len(self._streams) >= MAX_STREAMS or (stream := self._open(event, stream)) is None:
                self.dropped += 1
                return
            self._streams[key] = stream
        rank, series, seconds = stream.rank, stream.series, event.duration
        calls, last = _calls(stream, event), stream.last
        stream.records += 1
        stream.calls += calls
        stream.bytes += calls * event.bytes
        stream.seconds += calls * seconds
        if event.time and not (event.peer is not None and _same_kernel(rank.last, event)):
            rank.busy.add(event.time, calls * seconds)
            if event.peer is not None:
                rank.hand_over(seconds)
                if self._on_handover:
                    self._on_handover(stream, event)
        stream.last = rank.last = event
        series.times.add(seconds)
        series.seconds += seconds
        series.bytes += whole_bytes(event.op, event.nranks, event.bytes)
        if seconds > series.longest:
            series.longest = seconds
        if event.op in SYMMETRIC and event.clock != TRACE_START_CLOCK:
            # Under CUDA graphs the number never changes. Calls are then counted, below zero so as to meet no real one.
            stream.repeats = stream.repeats + 1 if last and event.seq == last.seq else 0
            number = -stream.repeats or event.seq
            call = series.open.setdefault(number, [])
            call.append((stream, event))
            self._held += 1
            if len(call) >= event.nranks:
                self._settle(series, number)
            elif len(series.open) > MAX_OPEN_CALLS:
                self._settle(series, next(iter(series.open)))
            elif self._held > self._max_held:
                self._settle_oldest(0.5)

    def _place(self, event: Timing) -> tuple[Process, Group] | None:
        for job in reversed(self.state.jobs.values()):
            if event.clock in BY_RANK:
                process = job.ranked.processes.get(name_of(event)) if event.source in job.sources else None
                group = job.ranked.groups.get(event.comm_id)
            else:
                process = job.processes.get(process_key(event.host, event.pid))
                group = job.groups.get(process.comms.get(event.comm_id, ("", 0))[0]) if process else None
            if process and group:
                return process, group
        return None

    def _open(self, event: Timing, before: Stream | None) -> Stream | None:
        if not (place := self._place(event)):
            return None
        process, group = place
        if before and before.rank.process is process:
            return before
        # One process can drive several GPUs.
        lanes = self._lanes.setdefault((id(process), id(group)), [])
        if event.comm_rank not in lanes:
            lanes.append(event.comm_rank)
        ranks = self._ranks.setdefault(id(process), [])
        if len(ranks) < len(lanes):
            ranks.append(Rank(process))
        _, known = self._groups.setdefault(id(group), (group, {}))
        series = known.get((event.op, event.clock)) or known.setdefault(
            (event.op, event.clock), Series(event)
        )
        stream = Stream(ranks[lanes.index(event.comm_rank)], series)
        stream.rank.streams.append(stream)
        return stream

    def _settle(self, series: Series, seq: int) -> None:
        call = series.open.pop(seq)
        self._held -= len(call)
        if len(call) < 2:
            return
        call.sort(key=lambda seen: seen[1].duration)
        fastest = call[0][1]
        for stream, event in call:
            stream.compared += event.duration
            stream.waiting += event.duration - fastest.duration
        size = whole_bytes(fastest.op, fastest.nranks, fastest.bytes)
        _size(series.transfers, size).add(size, fastest.duration)
        if self._on_call:
            self._on_call(call)

    def _settle_oldest(self, share: float) -> None:
        """Those calls are judged on the ranks that they have."""
        for _, known in self._groups.values():
            for series in known.values():
                for seq in list(series.open)[: math.ceil(share * len(series.open))]:
                    self._settle(series, seq)

    def close(self) -> None:
        """No more records will come."""
        self._settle_oldest(1)
        for ranks in self._ranks.values():
            for rank in ranks:
                rank.busy.close()

    def ranks(self, job: Job) -> Iterator[tuple[int | None, Rank]]:
        """With the global rank, where it is known."""
        for name, process in (*job.processes.items(), *job.ranked.processes.items()):
            ranks = self._ranks.get(id(process), ())
            for rank in ranks:
                rank.host = job.timed(name).host
                yield job.rank_of(process) if len(ranks) == 1 else None, rank

    def series(self, job: Job) -> Iterator[Series]:
        for group in (*job.groups.values(), *job.ranked.groups.values()):
            if id(group) in self._groups:
                yield from self._groups[id(group)][1].values()


def _size(sizes: dict[int, Size], size: int) -> Size:
    key = size_class(size)
    return sizes.get(key) or sizes.setdefault(key, Size())


def _calls(stream: Stream, event: Timing) -> int:
    """How many calls a record stands for. Before NCCL 2.30 only the last of each interval is written."""
    rank, last = stream.rank, stream.last
    if event.peer is not None or event.unsampled:
        rank.records_all = True
    if last is None or rank.records_all:
        return 1
    if event.seq == last.seq + 1 and event.time and last.time:
        rank.records_all = event.time - last.time < min(PASS, event.duration / 2)
    return min(max(event.seq - last.seq, 1), MAX_UNRECORDED)


def _same_kernel(last: Timing | None, event: Timing) -> bool:
    """Sends and receives that were grouped share their start and stop."""
    return (
        last is not None
        and (last.comm_id, last.duration) == (event.comm_id, event.duration)
        and (last.op, last.peer) != (event.op, event.peer)
        and abs((event.time or 0) - (last.time or 0)) <= PASS
    )
