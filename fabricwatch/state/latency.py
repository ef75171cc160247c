"""Inspector's timings, split into transfer and waiting.

A collective's time includes waiting for the last rank, so the minimum over ranks is the transfer and a
rank's shortfall against its peers is its lateness. Neither needs clocks to agree. Records may be sampled,
so lateness compares each rank's mean over a round (about one step) and needs no common sequence numbers.

The structs hold no cycles, and with ``gc=False`` setting a field takes half the time.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from msgspec import Struct, field

from fabricwatch.config import LatencyConfig
from fabricwatch.events import SlowCollective, Timing
from fabricwatch.quantiles import Sketch
from fabricwatch.state.progress import Pace

# In the others the root can finish without waiting, so times don't compare.
SYMMETRIC = frozenset({"AllReduce", "AllGather", "ReduceScatter", "AlltoAll"})
WARM_UP_ROUNDS = 3
SHORTEST_ROUND = 0.5
LONGEST_GUESSED_ROUND = 60
SETTLING_ROUNDS, REVIEW_ROUNDS = (
    32,
    16,
)  # who is whose replica is worked out in each at first, then this often
MAX_SERIES = 65_536
MAX_JOINING = 4096
DECAY = 0.85
MEMORY = int(1 / (1 - DECAY))  # rounds before a decayed mean is better than a plain one
TAIL = 0.001
TAIL_SAMPLES = 4000  # for four above the p99.9

# From operation, ranks, nodes and bytes to the median transfer time and its p99.9.
Lookup = Callable[[str, int, int, int], tuple[float, float | None] | None]


class Tail(Struct, gc=False):
    """The p99.9 is above a limit exactly when more than one in a thousand transfers are."""

    baseline: float | None = None
    learning: Sketch = field(default_factory=Sketch)
    count: float = 0
    above: float = 0

    def add(self, seconds: float, rise: float) -> None:
        if self.baseline is None:
            self.learning.add(seconds)
            if self.learning.count >= 2 * TAIL_SAMPLES:
                self.baseline, self.learning = self.learning.quantile(1 - TAIL), Sketch()
            return
        self.count += 1
        self.above += seconds > (1 + rise) * self.baseline
        if self.count >= 4 * TAIL_SAMPLES:
            self.count, self.above = self.count / 2, self.above / 2

    @property
    def sure_share(self) -> float | None:
        """The share above the limit, less what chance explains."""
        if self.count < TAIL_SAMPLES:
            return None
        return max(0.0, self.above - 3 * math.sqrt(TAIL * self.count)) / self.count


class Join(Struct, array_like=True, gc=False):
    fastest: Timing
    longest: float
    ranks: int


class Series(Struct, gc=False):
    """One communicator, operation, size and clock."""

    first: Timing
    members: dict[int, str] = {}  # the process of each rank seen
    latest: dict[int, Timing] = {}
    joining: dict[int, Join] = {}
    pace: Pace = field(default_factory=Pace)
    # The open sample. It closes with the first round in which every member has reported.
    sums: dict[int, list[float]] = {}  # seconds, records, calls
    transfers: list[float] = []
    fastest: float | None = None
    skew: float = 0.0
    opened: float = 0.0
    # The latest samples.
    samples: int = 0
    times: list[float] = []
    transfer: list[float] = []
    typical: list[float] = []
    waiting: list[float] = []
    lateness: dict[int, list[float]] = {}
    calls: float = 0.0  # decayed like Latency.elapsed
    baseline: float | None = None
    archived: bool = False
    tail: Tail = field(default_factory=Tail)

    def refer_to(self, lookup: Lookup) -> None:
        if found := lookup(self.first.op, self.first.nranks, self.first.nnodes, self.first.bytes):
            self.baseline, self.archived = found[0], True
            self.tail.baseline = found[1] or self.tail.baseline

    @property
    def complete(self) -> bool:
        return len(self.members) >= self.first.nranks


class Spent(Struct, array_like=True, gc=False):
    """A rank's time in one class of operations."""

    seconds: float = 0.0
    records: int = 0
    mean: float = 0.0  # of the latest round that had any
    calls: float = 0.0  # decayed like Latency.elapsed


class Totals(Struct, array_like=True, gc=False):
    seconds: float = 0.0
    calls: int = 0
    bytes: int = 0  # of collectives
    seq: int = 0


class RankTimes(Struct, gc=False):
    spent: dict[str, Spent] = {}
    totals: dict[str, dict[str, Totals]] = {}  # by communicator, then operation
    replicas: str | None = None  # the communicator whose other ranks do the same work
    busy_share: float = 0.0
    excess: list[float] = []  # own time above the replicas', as a share of wall time, by round

    @property
    def moved(self) -> dict[str, int]:
        """Bytes by communicator."""
        moved = {comm: sum([op.bytes for op in ops.values()]) for comm, ops in self.totals.items()}
        return {comm: size for comm, size in moved.items() if size}

    @property
    def communication(self) -> float:
        return sum(op.seconds for ops in self.totals.values() for op in ops.values())

    @property
    def receiving(self) -> float:
        """The part of its communication that it spends in Recv."""
        return sum(ops["Recv"].seconds for ops in self.totals.values() if "Recv" in ops) / (
            self.communication or 1
        )


@dataclass(slots=True)
class Destination:
    """Where one rank's records of one kind go. Worked out once, since there are many."""

    process: str
    spent: Spent
    totals: Totals
    series: Series | None


def peers_median(values: dict[int, float]) -> dict[int, float]:
    """Returns, for each key, the median of the other keys' values."""
    order = sorted(values, key=values.__getitem__)
    low, high = (len(order) - 2) // 2, (len(order) - 1) // 2
    return {
        key: (values[order[low + (low >= at)]] + values[order[high + (high >= at)]]) / 2
        for at, key in enumerate(order if len(order) > 1 else ())
    }


class Latency(Struct):
    series: dict[str, Series] = {}
    ranks: dict[str, RankTimes] = {}
    shapes: dict[str, tuple[int, int]] = {}  # ranks and nodes by communicator
    round_started: float = 0.0
    round_length: float = SHORTEST_ROUND
    rounds: int = 0
    elapsed: float = 0.0  # decayed by round, so calls / elapsed is a recent rate
    skew_share: float | None = None  # of the latest round
    pipelined: bool = False
    slow: int = 0

    def destination(self, event: Timing, process: str, time: float, lookup: Lookup | None) -> Destination:
        side = 0 if event.peer is None else 1 if event.peer > event.comm_rank else -1
        kind = f"{event.op}/{event.nranks}/{event.nnodes > 1}/{side}/{event.bytes.bit_length()}"
        rank = self.ranks.setdefault(process, RankTimes())
        totals = rank.totals.setdefault(event.comm_id, {}).setdefault(event.op, Totals())
        series = None
        if event.peer is None:
            # Four size classes to a doubling, since shapes can vary from step to step.
            shift = max(0, event.bytes.bit_length() - 3)
            key = f"{event.comm_id}/{event.op}/{event.bytes >> shift << shift}/{event.clock}"
            if (series := self.series.get(key)) is None and len(self.series) < MAX_SERIES:
                series = self.series[key] = Series(event, opened=time)
                self.shapes[event.comm_id] = event.nranks, event.nnodes
                if lookup:
                    series.refer_to(lookup)
        self.pipelined |= event.peer is not None
        return Destination(process, rank.spent.setdefault(kind, Spent()), totals, series)

    def add(  # noqa: C901 (it runs for every record, and a call would cost a tenth more)
        self, event: Timing, destination: Destination, time: float, config: LatencyConfig
    ) -> SlowCollective | None:
        spent, totals, series = destination.spent, destination.totals, destination.series
        duration, calls = event.duration, 1
        if series:
            # A gap in the sequence is calls that were not recorded, and probably took as long.
            if totals.calls and (gap := event.seq - totals.seq) > 1:
                calls = min(gap, 1000)
            totals.seq = event.seq
            totals.bytes += calls * event.bytes
        spent.seconds += duration
        spent.records += 1
        spent.calls += calls
        totals.seconds += calls * duration
        totals.calls += calls
        if not series:
            return None
        rank, seq = event.comm_rank, event.seq
        series.members[rank], series.latest[rank] = destination.process, event
        if time - series.pace.last >= SHORTEST_ROUND:
            series.pace.beat(time)
        if sums := series.sums.get(rank):
            sums[0] += duration
            sums[1] += 1
            sums[2] += calls
        else:
            series.sums[rank] = [duration, 1, calls]
        if series.fastest is None or duration < series.fastest:
            series.fastest = duration
        if (join := series.joining.get(seq)) is None:
            if len(series.joining) >= MAX_JOINING:
                del series.joining[next(iter(series.joining))]
            join = series.joining[seq] = Join(event, duration, 0)
        join.ranks += 1
        if duration < join.fastest.duration:
            join.fastest = event
        elif duration > join.longest:
            join.longest = duration
        # Until a first sample has closed, more members may yet turn up.
        if join.ranks < (len(series.members) if series.samples else event.nranks):
            return None
        del series.joining[seq]
        best = join.fastest
        if len(series.transfers) < MAX_JOINING:
            series.transfers.append(best.duration)
        series.skew += join.longest - best.duration
        if series.samples < WARM_UP_ROUNDS:
            return None
        series.tail.add(best.duration, config.tail_rise)
        if not series.baseline or best.duration <= config.baseline_multiple * series.baseline:
            return None
        self.slow += 1
        return SlowCollective(
            event.time, best.host, best.source, best.line,
            best.comm_id, best.op, best.seq, best.bytes, best.duration, series.baseline,
        )  # fmt: skip

    def close_round(self, time: float, step_seconds: float | None, config: LatencyConfig) -> None:
        # A pause is no part of a step.
        elapsed = min(time - self.round_started, 3 * self.round_length) if self.round_started else 0
        self.round_started = time
        self.elapsed = self.elapsed * DECAY + elapsed * DECAY
        skews: dict[str, float] = {}
        for key, series in list(self.series.items()):
            if series.first.op in SYMMETRIC and series.transfers and len(series.members) > 1:
                skews[series.first.comm_id] = skews.get(series.first.comm_id, 0) + series.skew
            series.skew = 0.0
            self._close_sample(series, time, config)
            series.calls *= DECAY
            # The record that closes this round may be the one that opened the series.
            if series.pace.last and time - series.pace.last > max(3600, 100 * self.round_length):
                del self.series[key]
        self.skew_share = max(skews.values()) / elapsed if skews and elapsed else None
        self._compare_own_time(config)
        self.rounds += 1
        if not step_seconds:
            gaps = [series.pace.normal or 0 for series in self.series.values()]
            step_seconds = max([SHORTEST_ROUND, *(gap for gap in gaps if gap <= LONGEST_GUESSED_ROUND)])
        self.round_length = 0.9 * step_seconds

    def _close_sample(self, series: Series, time: float, config: LatencyConfig) -> None:
        if not series.sums:
            series.opened = time
            return
        if len(series.sums) < len(series.members):
            if time - series.opened < max(120, 20 * self.round_length):
                return
            series.members = {rank: series.members[rank] for rank in series.sums}
        keep = max(3 * config.persist_steps, config.baseline_steps)
        means = {rank: seconds / records for rank, (seconds, records, _) in series.sums.items()}
        transfer = median(series.transfers) if series.transfers else series.fastest or 0.0
        series.samples += 1
        series.calls += median([sums[2] for sums in series.sums.values()])
        for history, value in (
            (series.times, min(time, max([event.time or time for event in series.latest.values()]))),
            (series.transfer, transfer),
            (series.typical, median(means.values())),
            (series.waiting, max(0.0, sum(means.values()) / len(means) - transfer)),
        ):
            history.append(value)
            del history[:-keep]
        if len(means) > 1 and series.first.op in SYMMETRIC:
            for rank, peers in peers_median(means).items():
                history = series.lateness.get(rank) or series.lateness.setdefault(rank, [])
                history.append(peers - means[rank])
                del history[:-keep]
        if series.samples >= WARM_UP_ROUNDS + config.baseline_steps and not series.archived:
            # Only ever lowered, so that it cannot learn from a fault.
            recent = median(series.transfer[-config.baseline_steps :])
            if series.baseline is None or recent < 0.8 * series.baseline:
                series.baseline = recent
        series.sums, series.transfers, series.fastest, series.opened = {}, [], None, time
        horizon = time - max(30, 3 * self.round_length)
        if series.joining:
            series.joining = {seq: j for seq, j in series.joining.items() if (j.fastest.time or 0) > horizon}

    def _compare_own_time(self, config: LatencyConfig) -> None:
        """Compares each rank's own time with its replicas'.

        It is wall time less communication, so less communication than its replicas is more work.
        """
        members: dict[str, set[str]] = {}
        for series in self.series.values():
            members.setdefault(series.first.comm_id, set()).update(series.members.values())
        for rank in self.ranks.values():
            for spent in rank.spent.values():
                spent.mean = spent.seconds / spent.records if spent.records else spent.mean
                spent.seconds, spent.records, spent.calls = 0.0, 0, spent.calls * DECAY
            if (
                self.rounds < SETTLING_ROUNDS
                or not self.rounds % REVIEW_ROUNDS
                or rank.replicas not in members
            ):
                rank.replicas = self._replicas(rank, members)
        for comm in {rank.replicas for rank in self.ranks.values() if rank.replicas and self.elapsed}:
            group = [self.ranks[process] for process in sorted(members[comm])]
            shares = [0.0] * len(group)
            for kind in sorted(set(group[0].spent).intersection(*[rank.spent for rank in group])):
                spents = [rank.spent[kind] for rank in group]
                # One rate for all, so that where a round happens to end favours nobody.
                rate = median([spent.calls for spent in spents]) / self.elapsed
                shares = [share + spent.mean * rate for share, spent in zip(shares, spents, strict=True)]
            for index, peers in peers_median(dict(enumerate(shares))).items():
                if (rank := group[index]).replicas == comm:
                    weight = 1 - DECAY if len(rank.excess) >= MEMORY else 1 / (len(rank.excess) + 1)
                    rank.busy_share += (shares[index] - rank.busy_share) * weight
                    rank.excess.append(peers - shares[index])
                    del rank.excess[: -config.persist_steps]

    def _replicas(self, rank: RankTimes, members: dict[str, set[str]]) -> str | None:
        """Finds a rank's replicas: the communicator that moves most bytes between nodes, or else anywhere."""
        by_comm = rank.moved
        least = 0.005 * sum(by_comm.values())
        world = max((nranks for nranks, _ in self.shapes.values()), default=0)
        candidates = [
            (self.shapes[comm][1] > 1, moved, comm)
            for comm, moved in by_comm.items()
            if len(members.get(comm, ())) > 1
            and moved >= least
            and not (
                self.pipelined and self.shapes[comm][0] == world == len(self.ranks) and moved < 20 * least
            )
        ]
        return max(candidates)[2] if candidates else None

    def forget(self, comms: set[str]) -> None:
        """Lets go of all that is known about communicators that no longer exist."""
        self.series = {key: each for key, each in self.series.items() if each.first.comm_id not in comms}
        for comm in comms:
            self.shapes.pop(comm, None)
            for rank in self.ranks.values():
                rank.totals.pop(comm, None)

    def absorb(self, other: "Latency") -> None:
        self.series = other.series | self.series
        self.ranks = other.ranks | self.ranks
        self.shapes = other.shapes | self.shapes
        self.pipelined |= other.pipelined
