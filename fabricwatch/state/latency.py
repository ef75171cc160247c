"""A job's timing records, summed into rounds of about one step.

Each collective goes to its ``Series``. Sends and Recvs have no transfer time that ranks share, so only a rank's
total is kept, against that of its replicas. What any of it means is worked out in ``diagnosis``, and only when
some rank is late.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import median

from msgspec import Struct

from fabricwatch.config import LatencyConfig
from fabricwatch.events import Timing
from fabricwatch.state.series import MAX_JOINING, SPARE, Join, Lookup, Series, history_length, size_class
from fabricwatch.structs import often_set

# In the others the root can finish without waiting, so times don't compare.
SYMMETRIC = frozenset({"AllReduce", "AllGather", "ReduceScatter", "AlltoAll"})
OF_GRADIENTS = SYMMETRIC - {"AlltoAll"}
TRAITS = ("p2p", "all_to_all", "sampled")
SHORTEST_ROUND = 0.5
LONGEST_GUESSED_ROUND = 60
SETTLING_ROUNDS, REVIEW_ROUNDS = 8, 16  # who is whose replica is worked out in each at first, then this often
MAX_SERIES = 65_536
LONGEST_GAP = 1000  # calls that one record can stand for
QUIET_SECONDS, QUIET_ROUNDS = 60, 10  # after which a call no longer waits for a rank
CLOCKS_APART = 1.0
PIPELINE_PEERS = 2
LEAST_EXCHANGE = 0.001  # of wall time
SPAN = 4  # samples over which the period of a collective is measured
DECAY = 0.85


@often_set
class Spent(Struct, array_like=True, gc=False):
    """A rank's time in one class of Sends or Recvs."""

    seconds: float = 0.0
    records: int = 0
    mean: float = 0.0  # of the latest round that had any
    calls: float = 0.0  # decayed like Latency.elapsed


@often_set
class Totals(Struct, array_like=True, gc=False):
    seconds: float = 0.0
    calls: int = 0
    bytes: int = 0  # of collectives
    seq: int = 0


@often_set
class RankTimes(Struct, gc=False):
    spent: dict[str, Spent] = {}
    totals: dict[str, dict[str, Totals]] = {}  # by communicator, then operation
    replicas: str | None = None  # the communicator whose other ranks do the same work
    busy_share: float = 0.0  # of wall time in Sends and Recvs, in the latest round
    excess: list[float] = []  # by how much that fell short of its replicas', by round
    peers: dict[str, set[int]] = {}  # the first few that it sends to, by communicator

    @property
    def moved(self) -> dict[str, int]:
        """The bytes of its reductions and gathers, by communicator."""
        moved = {
            comm: sum([totals.bytes for op, totals in ops.items() if op in OF_GRADIENTS])
            for comm, ops in self.totals.items()
        }
        return {comm: size for comm, size in moved.items() if size}

    @property
    def communication(self) -> float:
        return sum(op.seconds for ops in self.totals.values() for op in ops.values())


@dataclass(slots=True)
class Destination:
    """Where one rank's records of one kind go. Worked out once, since there are many."""

    totals: Totals
    series: Series | None = None
    counter: str = ""  # the communicator and operation, whose sizes share their sequence numbers
    spent: Spent | None = None

    def add_alone(self, duration: float) -> bool:
        """Adds a record that has no series. Returns false if it is a collective, for which there was no room."""
        self.totals.seconds += duration
        self.totals.calls += 1
        if spent := self.spent:
            spent.seconds += duration
            spent.records += 1
        return spent is not None


@often_set
class Latency(Struct):
    series: dict[str, Series] = {}
    ranks: dict[str, RankTimes] = {}
    shapes: dict[str, tuple[int, int]] = {}  # ranks and nodes by communicator
    newest: dict[str, int] = {}  # the highest sequence number of each communicator and operation
    round_started: float = 0.0
    round_length: float = SHORTEST_ROUND
    rounds: int = 0
    ends: list[float] = []  # of the rounds in the ranks' excess
    elapsed: float = 0.0  # decayed by round, so calls / elapsed is a recent rate
    skew_share: float | None = None  # of the latest round
    pipelined: bool = False  # Sends and Recvs are timed
    slow: int = 0

    @property
    def has_all_to_all(self) -> bool:
        """Whether ranks exchange with all of a group in every step, as experts do. One gather to a root is no such thing."""
        exchanging = sum(
            rank.busy_share > LEAST_EXCHANGE
            and any(len(peers) > PIPELINE_PEERS for peers in rank.peers.values())
            for rank in (self.ranks.values() if self.pipelined else ())
        )
        return 2 * exchanging > len(self.ranks) or any(
            series.first.op == "AlltoAll" and series.samples >= SETTLING_ROUNDS
            for series in self.series.values()
        )

    @property
    def traits(self) -> list[str]:
        """What the fleet must know of these timings, and cannot tell from their totals."""
        has_gaps = any(series.has_gaps for series in self.series.values())
        return list(compress(TRAITS, (self.pipelined, self.has_all_to_all, has_gaps)))

    def destination(self, event: Timing, process: str, lookup: Lookup | None) -> Destination:
        rank = self.ranks.setdefault(process, RankTimes())
        totals = rank.totals.setdefault(event.comm_id, {}).setdefault(event.op, Totals())
        if event.peer is not None:
            return Destination(totals, spent=self._spent(rank, event, event.peer))
        counter = f"{event.comm_id}/{event.op}"
        key = f"{counter}/{size_class(event.bytes)}/{event.clock}"
        if (series := self.series.get(key)) is None:
            if len(self.series) >= MAX_SERIES:
                return Destination(totals)
            series = self.series[key] = Series(event)
            self.shapes[event.comm_id] = event.nranks, event.nnodes
            if lookup:
                series.refer_to(lookup)
        series.members[event.comm_rank] = process
        if event.op in SYMMETRIC and event.nranks > 1:
            series.lateness.setdefault(event.comm_rank, [])
        series.count_members()
        return Destination(totals, series, counter)

    def _spent(self, rank: RankTimes, event: Timing, peer: int) -> Spent:
        self.pipelined = True
        if len(peers := rank.peers.setdefault(event.comm_id, set())) <= PIPELINE_PEERS:
            peers.add(peer)
        side = 1 if peer > event.comm_rank else -1
        kind = f"{event.op}/{event.nranks}/{event.nnodes > 1}/{side}/{event.bytes.bit_length()}"
        return rank.spent.setdefault(kind, Spent())

    def open(self, series: Series, counter: str, number: int, event: Timing, time: float) -> Join:
        """Starts a call. It stands for all since the last that any rank reported."""
        if (advance := abs(number) - self.newest.get(counter, abs(number) - 1)) > 0 or advance < -MAX_JOINING:
            self.newest[counter] = abs(number)
            series.calls += advance if 0 < advance < LONGEST_GAP and not event.unsampled else 1
        if time - series.pace.last >= SHORTEST_ROUND:
            # Once the rhythm is known, some of the gaps keep it up to date.
            series.pace.beat(time, learn=series.pace.beats < REVIEW_ROUNDS or not series.pace.beats % 5)
        series.round = self.rounds
        if len(series.joining) >= MAX_JOINING:
            del series.joining[next(iter(series.joining))]
        join = series.joining[number] = Join(event, event.duration, 0, {}, time)
        return join

    def close_round(self, time: float, step_seconds: float | None, config: LatencyConfig) -> bool:
        """Says whether a series or a member has gone, so that the destinations must be worked out again."""
        # A pause is no part of a step.
        elapsed = min(time - self.round_started, 3 * self.round_length) if self.round_started else 0
        self.round_started = time
        self.elapsed = self.elapsed * DECAY + elapsed * DECAY
        has_changed, skews = self._settle(time), dict[str, float]()
        for series in self.series.values():
            if series.transfers and len(series.lateness) > 1:
                skews[series.first.comm_id] = skews.get(series.first.comm_id, 0) + series.skew
            if series.whole or series.sums:
                series.close_sample(config)
            series.skew = 0.0
            series.calls *= DECAY
        self.skew_share = max(skews.values()) / elapsed if skews and elapsed else None
        is_review = self.rounds < SETTLING_ROUNDS or not self.rounds % REVIEW_ROUNDS
        if is_review:
            has_changed |= self._expire(time)
        if is_review or (
            self.rounds < 8 * SETTLING_ROUNDS and any(s.samples == 1 for s in self.series.values())
        ):
            self._find_replicas()
        if self.pipelined:
            self._compare_handovers(time, config)
        if step_seconds or self.rounds < 4 * SETTLING_ROUNDS or not self.rounds % SETTLING_ROUNDS:
            self.round_length = 0.9 * (step_seconds or self._guess_step())
        self.rounds += 1
        return has_changed

    def _settle(self, time: float) -> bool:
        """Settles the calls that will get no more records. Says whether a rank has gone quiet."""
        recently, given_up = time - CLOCKS_APART, time - max(QUIET_SECONDS, QUIET_ROUNDS * self.round_length)
        waiting = [
            series
            for series in self.series.values()
            if series.joining
            and next(iter(series.joining.values())).opened
            < (recently if series.has_gaps or not series.samples else given_up)
        ]
        if not waiting:
            return False
        # A rank writes a communicator's records in order, so a later one shows that no earlier one will come.
        heard: dict[str, dict[int, float]] = {series.first.comm_id: {} for series in waiting}
        for series in self.series.values():
            if (ranks := heard.get(series.first.comm_id)) is not None:
                for rank, event in series.latest.items():
                    ranks[rank] = max(event.time or time, ranks.get(rank, 0.0))
        has_lost = False
        for series in waiting:
            ranks, oldest = heard[series.first.comm_id], next(iter(series.joining.values()))
            if oldest.opened < given_up and len(series.joining) > 1:
                for rank in [rank for rank in series.members if ranks.get(rank, 0.0) < oldest.opened]:
                    series.dismiss(rank)
                    has_lost = True
            last = min([ranks.get(rank, 0.0) for rank in series.members], default=time)
            series.settle(max(given_up, last - CLOCKS_APART))
        return has_lost

    def _expire(self, time: float) -> bool:
        # The record that closes this round may be the one that opened the series.
        oldest = time - max(3600, 100 * self.round_length)
        gone = [key for key, series in self.series.items() if 0 < series.pace.last < oldest]
        for key in gone:
            del self.series[key]
        if gone:
            counters = {f"{series.first.comm_id}/{series.first.op}" for series in self.series.values()}
            self.newest = {counter: number for counter, number in self.newest.items() if counter in counters}
        return bool(gone)

    def _guess_step(self) -> float:
        """Guesses a step's length: the longest period of an operation, or failing that its longest idle time."""
        gaps, periods = [SHORTEST_ROUND], [0.0]
        for series in self.series.values():
            gaps.append(series.pace.normal or 0)
            if paces := call_periods(series.times[-3 * SPAN :], series.numbers[-3 * SPAN :]):
                periods.append(sorted([seconds for _, seconds in paces])[len(paces) // 3])  # below any pause
        gap, period = (max(x for x in values if x <= LONGEST_GUESSED_ROUND) for values in (gaps, periods))
        # Sampling and pauses lengthen gaps. A period is far too short if every operation comes many times a step.
        return max(period, SHORTEST_ROUND) if 5 * period >= gap else gap

    def _members(self) -> dict[str, set[str]]:
        members: dict[str, set[str]] = {}
        for series in self.series.values():
            members.setdefault(series.first.comm_id, set()).update(series.members.values())
        return members

    def _find_replicas(self) -> None:
        """Finds each rank's replicas: its largest group that reduces much between nodes, or else anywhere."""
        members = self._members()
        for rank in self.ranks.values():
            moved = {comm: size for comm, size in rank.moved.items() if len(members.get(comm, ())) > 1}
            least = 0.005 * sum(moved.values())
            moved = {c: size for c, size in moved.items() if self.shapes[c][1] > 1 and size >= least} or moved
            least = 0.02 * max(moved.values(), default=0)
            busy = [(self.shapes[comm][0], size, comm) for comm, size in moved.items() if size >= least]
            rank.replicas = max(busy)[2] if busy else None

    def _compare_handovers(self, time: float, config: LatencyConfig) -> None:
        """Compares each rank's time in Sends and Recvs with its replicas'."""
        groups: dict[str | None, list[RankTimes]] = {}
        for rank in self.ranks.values():
            for spent in rank.spent.values():
                spent.mean = spent.seconds / spent.records if spent.records else spent.mean
                spent.seconds, spent.records, spent.calls = 0.0, 0, (spent.calls + spent.records) * DECAY
            groups.setdefault(rank.replicas, []).append(rank)
        for comm, group in groups.items():
            shares = [0.0] * len(group)
            for kind in {kind for rank in group for kind in rank.spent} if comm and self.elapsed else ():
                spents = [rank.spent.get(kind) or Spent() for rank in group]
                # One rate for all, so that where a round happens to end favours nobody.
                rate = median([spent.calls for spent in spents]) / self.elapsed
                shares = [share + spent.mean * rate for share, spent in zip(shares, spents, strict=True)]
            usual = median(shares)
            for rank, share in zip(group, shares, strict=True):
                rank.busy_share = share
                rank.excess.append(usual - share)
        self.ends.append(time)
        if not self.rounds % SPARE:
            for values in self.ends, *(rank.excess for rank in self.ranks.values()):
                del values[: -history_length(config)]

    def forget(self, comms: set[str]) -> None:
        """Lets go of all that is known about communicators that no longer exist."""
        self.series = {key: each for key, each in self.series.items() if each.first.comm_id not in comms}
        self.newest = {key: each for key, each in self.newest.items() if key.rpartition("/")[0] not in comms}
        for comm in comms:
            self.shapes.pop(comm, None)
            for rank in self.ranks.values():
                rank.totals.pop(comm, None)
                rank.peers.pop(comm, None)

    def absorb(self, other: "Latency") -> None:
        self.series = other.series | self.series
        self.ranks = other.ranks | self.ranks
        self.shapes = other.shapes | self.shapes
        self.newest = other.newest | self.newest
        self.pipelined |= other.pipelined


def call_periods(
    times: Sequence[float], numbers: Sequence[int], pauses: Sequence[float] = ()
) -> list[tuple[float, float]]:
    """Returns the time between calls over each span of a few samples in which no pause ends, with the span's end.

    Records are stamped when they are written, so one sample's span says little.
    """
    points = list(zip(reversed(times), reversed(numbers), strict=False))[::-1]
    return [
        (end, (end - start) / (last - first))
        for (start, first), (end, last) in zip(points, points[SPAN:], strict=False)
        if last > first and end > start and not (pauses and any(start < pause <= end for pause in pauses))
    ]


def count_out_of_turn(totals: Totals, series: Series, event: Timing) -> int:
    """Counts a record whose sequence number does not follow the last. Returns the number of its call."""
    gap, totals.seq = event.seq - totals.seq, event.seq
    # In a sample, a gap in the sequence is calls that were not recorded, and probably took as long.
    has_gap = gap > 1 and totals.calls > 0 and not event.unsampled
    series.has_gaps |= has_gap
    calls, stands_still = min(gap, LONGEST_GAP) if has_gap else 1, totals.calls and not gap
    totals.seconds += calls * event.duration
    totals.calls += calls
    totals.bytes += calls * event.bytes
    # Under CUDA graphs the number never changes. Calls are then counted, below zero so as to meet no real one.
    return -totals.calls if stands_still else event.seq
