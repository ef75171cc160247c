"""How late each rank is through work of its own, over time.

A rank is late if it reaches its replicas' collectives after them. But a slow rank's pipeline neighbours do so
too, since they waited for it. So whatever a rank waits elsewhere, beyond what its replicas wait there, is taken off.

Tensor-parallel partners meet many times a step, and so reach their replicas together. Each gets its lateness
among its partners, plus what all of them have among their replicas.

Before NCCL 2.30, Sends and Recvs are not timed, so a pipeline's waiting cannot be taken off. Only lateness among
partners is then shown.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import median_low
from typing import NamedTuple

from fabricwatch.breakdown.ledger import Call, Rank, Stream
from fabricwatch.events import Timing
from fabricwatch.report.bins import Bins, Cell, Row, fold
from fabricwatch.state.latency import SYMMETRIC

# In a narrower column, it matters where each rank's step happens to be cut, and which calls were sampled.
STEPS_IN_A_COLUMN, STEPS_IF_SAMPLED = 2, 8
LEAST_TRAFFIC = 0.005  # of a rank's busiest group, for another to be that of its replicas

Shares = dict[int, float]  # of the time, by column


class HeatMap(NamedTuple):
    rows: dict[Rank, Row]  # shares of the time
    width: float  # of a column, in seconds
    only_partners: bool  # a pipeline's waiting is not timed, so replicas were not compared


class _Group(NamedTuple):
    """One rank's view of a communicator. The likeliest to hold its replicas sorts last."""

    spans_nodes: bool
    nranks: int
    bytes: int
    comm: str


def _groups(rank: Rank) -> list[_Group]:
    moved: dict[tuple[bool, int, str], int] = {}
    for stream in rank.streams:
        if (first := stream.series.first).op in SYMMETRIC and first.nranks > 1:
            key = first.nnodes > 1, first.nranks, first.comm_id
            moved[key] = moved.get(key, 0) + stream.bytes
    least = LEAST_TRAFFIC * max(moved.values(), default=0)
    return sorted(
        _Group(spans, nranks, size, comm) for (spans, nranks, comm), size in moved.items() if size >= least
    )


class Lateness:
    def __init__(self) -> None:
        self._late: Bins[Stream] = Bins(1 / 256)
        self._waited: Bins[Stream] = Bins(1 / 256)

    def add_call(self, call: Call, time: float) -> None:
        # The last to arrive waits least. Against the median, one early rank makes nobody late.
        usual, fastest = call[len(call) // 2][1].duration, call[0][1].duration
        is_pair = len(call) == 2
        for stream, event in call:
            # Of two ranks, each is the other's median peer.
            peer = fastest if is_pair and event is call[1][1] else usual
            self._late.add(stream, time, peer - event.duration)
            self._waited.add(stream, time, event.duration - fastest)

    def add_handover(self, stream: Stream, event: Timing) -> None:
        """Records a Send or a Recv, which cannot be joined with its other end."""
        self._waited.add(stream, event.time or 0.0, event.duration)

    def heat_map(self, ranks: Sequence[Rank], world: int, step: float) -> HeatMap:
        """Returns a row for each rank that can be compared with another."""
        streams = [stream for rank in ranks for stream in rank.streams]
        is_sampled = any(stream.calls > stream.records for stream in streams)
        finest = max(self._late.width, self._waited.width)
        width = finest * (
            math.ceil((STEPS_IF_SAMPLED if is_sampled else STEPS_IN_A_COLUMN) * step / finest) or 1
        )
        groups = {rank: own for rank in ranks if (own := _groups(rank))}
        partners = {
            rank: max(others, key=lambda group: group.bytes)
            for rank, own in groups.items()
            if (others := [group for group in own[:-1] if group.nranks < world and not group.spans_nodes])
        }
        stages = (own[-1].nranks * (partners[r].nranks if r in partners else 1) for r, own in groups.items())
        only_partners = max(stages, default=world) < world and all(
            s.series.first.peer is None for s in streams
        )
        late = self._among_replicas(
            {} if only_partners else {r: own[-1] for r, own in groups.items()}, width, step
        )
        late |= self._among_partners(partners, late, width, step)
        rows = {
            rank: {at: Cell(share, 1, 0) for at, share in own.items()} for rank, own in late.items() if own
        }
        return HeatMap(rows, width, only_partners)

    def _among_replicas(self, groups: dict[Rank, _Group], width: float, step: float) -> dict[Rank, Shares]:
        late = {}
        for comm, replicas in _sharing(groups).items():
            waits = self._waits_elsewhere(replicas, comm, width, step)
            for rank in replicas:
                own = self._late_in(rank, comm, width, step)
                late[rank] = {at: share - waits[rank].get(at, 0) for at, share in own.items()}
        return late

    def _among_partners(
        self, groups: dict[Rank, _Group], among_replicas: dict[Rank, Shares], width: float, step: float
    ) -> dict[Rank, Shares]:
        late = {}
        for comm, partners in _sharing(groups).items():
            theirs = [among_replicas.get(rank, {}) for rank in partners]
            # What they all have is the value nearest to nothing.
            shared = {
                at: min((each.get(at, 0) for each in theirs), key=abs) for at in set[int]().union(*theirs)
            }
            for rank in partners:
                if own := self._late_in(rank, comm, width, step):
                    late[rank] = {at: own.get(at, 0) + shared.get(at, 0) for at in own | shared}
        return late

    def _late_in(self, rank: Rank, comm: str, width: float, step: float) -> Shares:
        return _shares(self._late, (s for s in rank.streams if s.series.first.comm_id == comm), width, step)

    def _waits_elsewhere(
        self, replicas: list[Rank], comm: str, width: float, step: float
    ) -> dict[Rank, Shares]:
        """Returns how much longer than its replicas each rank waits outside their own communicator."""
        waits: dict[Rank, Shares] = {}
        columns: dict[int, list[float]] = {}
        for rank in replicas:
            others = (stream for stream in rank.streams if stream.series.first.comm_id != comm)
            waits[rank] = _shares(self._waited, others, width, step)
            for at, share in waits[rank].items():
                columns.setdefault(at, []).append(share)
        usual = {at: median_low(shares) for at, shares in columns.items()}
        return {
            rank: {at: max(0.0, share - usual[at]) for at, share in own.items()}
            for rank, own in waits.items()
        }


def _sharing(groups: dict[Rank, _Group]) -> dict[str, list[Rank]]:
    found: dict[str, list[Rank]] = {}
    for rank, group in groups.items():
        found.setdefault(group.comm, []).append(rank)
    return found


def _shares(bins: Bins[Stream], streams: Iterable[Stream], width: float, step: float) -> Shares:
    """Turns seconds for each call into shares of the time, by each stream's rate of calls."""
    shares: Shares = {}
    for stream in streams:
        if not (elapsed := stream.rank.busy.elapsed(step)):
            continue
        for at, cell in fold({}, bins.rows.get(stream, {}), round(width / bins.width)).items():
            # Where a record stands for many calls, one stumble would count many times.
            is_trimmed = stream.calls > stream.records and cell.weight > 1
            mean = (cell.total - cell.peak) / (cell.weight - 1) if is_trimmed else cell.mean
            shares[at] = shares.get(at, 0.0) + mean * stream.calls / elapsed
    return shares
