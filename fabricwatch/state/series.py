"""The times of one collective operation, split into transfer and waiting.

A collective's time includes waiting for the last rank, so the minimum over ranks is the transfer and a rank's
shortfall against its peers is its lateness. Neither needs clocks to agree.

Records are joined into calls by their sequence numbers. A call is settled when every rank has reported it, or
when those that have not never will, as with an Inspector that samples. The calls settled in one round make a
sample. So ranks are compared on the same calls wherever that is possible, whenever each wrote its records.
"""

import math
from bisect import bisect_right
from collections.abc import Callable
from operator import itemgetter
from statistics import median
from typing import Any

from msgspec import Struct, field

from fabricwatch.config import LatencyConfig
from fabricwatch.events import Timing
from fabricwatch.quantiles import Sketch
from fabricwatch.state.pace import Pace
from fabricwatch.structs import often_set

WARM_UP_ROUNDS = 3
MAX_JOINING = 4096
HISTORY = 6  # times the steps that make a fault persistent: enough for three bursts of lateness
SPARE = 16  # samples beyond that, so that the lists are seldom cut
CLEARLY_FASTER = 0.8
TAIL = 0.001
TAIL_SAMPLES = 4000  # for four above the p99.9

# From operation, ranks, nodes and bytes to the median transfer time and its p99.9.
Lookup = Callable[[str, int, int, int], tuple[float, float | None] | None]


@often_set
class Tail(Struct, gc=False):
    """The p99.9 is above a limit exactly when more than one in a thousand transfers are."""

    baseline: float | None = None
    learning: Sketch = field(default_factory=Sketch)
    count: float = 0
    above: float = 0

    def add(self, ordered: list[float], rise: float) -> None:
        if self.baseline is None:
            self.learning.extend(ordered)
            if self.learning.count >= 2 * TAIL_SAMPLES:
                self.baseline, self.learning = self.learning.quantile(1 - TAIL), Sketch()
            return
        self.count += len(ordered)
        self.above += len(ordered) - bisect_right(ordered, (1 + rise) * self.baseline)
        if self.count >= 4 * TAIL_SAMPLES:
            self.count, self.above = self.count / 2, self.above / 2

    @property
    def sure_share(self) -> float | None:
        """The share above the limit, less what chance explains."""
        if self.count < TAIL_SAMPLES:
            return None
        return max(0.0, self.above - 3 * math.sqrt(TAIL * self.count)) / self.count


@often_set
class Join(Struct, array_like=True, gc=False):
    """One call, as far as its ranks have reported it."""

    fastest: Timing
    longest: float
    ranks: int
    durations: dict[int, float] = {}
    opened: float = 0.0


def size_class(size: int) -> int:
    """Rounds a size down to one of four classes to a doubling, since shapes can vary from step to step."""
    shift = max(0, size.bit_length() - 3)
    return size >> shift << shift


def history_length(config: LatencyConfig) -> int:
    return max(HISTORY * config.persist_steps, config.baseline_steps)


@often_set
class Series(Struct, gc=False):
    """One communicator, operation, size and clock."""

    first: Timing
    members: dict[int, str] = {}  # the process of each rank seen
    awaited: int = 0  # records that complete a call
    has_gaps: bool = False  # some rank has left out a call
    latest: dict[int, Timing] = {}
    joining: dict[int, Join] = {}
    pace: Pace = field(default_factory=Pace)
    # The open sample: the calls that all ranks reported, and the sums of the others.
    whole: list[dict[int, float]] = []
    transfers: list[float] = []
    sums: dict[int, list[float]] = {}  # seconds, records
    fastest: float | None = None
    skew: float = 0.0
    opened: float = 0.0  # when its last call was first reported
    number: int = 0  # that call's
    # The latest samples. All lists end with the same one.
    samples: int = 0
    round: int = 0  # the last in which it had a call
    times: list[float] = []
    numbers: list[int] = []
    transfer: list[float] = []
    typical: list[float] = []  # the upper median of the ranks' times, so that half of them can be late
    waiting: list[float] = []
    lateness: dict[
        int, list[float | None]
    ] = {}  # the typical time less the rank's own; None where it has no record
    calls: float = 0.0  # decayed like Latency.elapsed
    baseline: float | None = None
    archived: bool = False
    tail: Tail = field(default_factory=Tail)

    def refer_to(self, lookup: Lookup) -> None:
        if found := lookup(self.first.op, self.first.nranks, self.first.nnodes, self.first.bytes):
            self.baseline, self.archived = found[0], True
            self.tail.baseline = found[1] or self.tail.baseline

    def count_members(self) -> None:
        # Until a first sample has closed, more members may yet turn up.
        self.awaited = len(self.members) if self.samples else self.first.nranks

    def finish(self, number: int, config: LatencyConfig) -> bool:
        """Settles a call that all ranks have reported. Says whether its transfer was too slow."""
        join = self.joining.pop(number)
        transfer = join.fastest.duration
        self.opened, self.number = join.opened, number
        self.skew += join.longest - transfer
        if len(self.transfers) < MAX_JOINING:
            self.transfers.append(transfer)
            self.whole.append(join.durations)
        return (
            transfer > config.baseline_multiple * (self.baseline or math.inf)
            and self.samples >= WARM_UP_ROUNDS
        )

    def settle(self, before: float) -> None:
        """Settles the calls that were first reported before this time, without the ranks that are missing."""
        for number, join in list(self.joining.items()):
            if join.opened >= before:
                continue
            self._add_up(self.joining.pop(number).durations)
            self.fastest = min(join.fastest.duration, self.fastest or math.inf)
            if join.opened >= self.opened:
                self.opened, self.number = join.opened, number

    def _add_up(self, durations: dict[int, float]) -> None:
        for rank, duration in durations.items():
            if sums := self.sums.get(rank):
                sums[0] += duration
                sums[1] += 1
            else:
                self.sums[rank] = [duration, 1]

    def _means(self) -> dict[int, float]:
        """Returns each rank's mean time in the open sample."""
        whole, members = self.whole, self.members
        if not self.sums and len(whole) == 1:
            return whole[0]
        if not self.sums and len(members) > 1 and min(map(len, whole)) == len(members):
            columns, count = zip(*map(itemgetter(*members), whole), strict=True), len(whole)
            return {rank: sum(column) / count for rank, column in zip(members, columns, strict=True)}
        while whole:
            self._add_up(whole.pop())
        return {rank: sums[0] / sums[1] for rank, sums in self.sums.items()}

    def close_sample(self, config: LatencyConfig) -> None:
        """Closes the open sample, unless too few ranks are in it to compare them."""
        means = self._means()
        if not means or len(means) < min(len(self.members), max(2, len(self.members) // 4)):
            return
        ordered, transfers = sorted(means.values()), self.transfers
        if transfers:
            transfers.sort()
            if self.samples >= WARM_UP_ROUNDS:
                self.tail.add(transfers, config.tail_rise)
            transfer = (transfers[len(transfers) // 2] + transfers[(len(transfers) - 1) // 2]) / 2
        else:
            # The rank that the others waited for may be one of those without a record.
            unseen = [event.duration for rank, event in self.latest.items() if rank not in means]
            transfer = min([self.fastest or ordered[0], *unseen])
        typical = ordered[len(ordered) // 2]
        self.times.append(self.opened)
        self.numbers.append(abs(self.number))
        self.transfer.append(transfer)
        self.typical.append(typical)
        self.waiting.append(max(0.0, sum(ordered) / len(ordered) - transfer))
        for rank, history in self.lateness.items():
            history.append(typical - means[rank] if rank in means else None)
        self.whole, self.transfers, self.sums, self.fastest = [], [], {}, None
        self.samples, self.awaited = self.samples + 1, len(self.members)
        # The baseline is only ever lowered, so that it cannot learn from a fault.
        if transfer < CLEARLY_FASTER * (self.baseline or math.inf):
            self._learn(config)
        if not self.samples % SPARE:
            self._forget_all_but(history_length(config))

    def _forget_all_but(self, count: int) -> None:
        for values in self.times, self.transfer, self.typical, self.waiting:
            del values[:-count]
        for history in self.lateness.values():
            del history[:-count]
        del self.numbers[:-count]

    def _learn(self, config: LatencyConfig) -> None:
        if self.samples >= WARM_UP_ROUNDS + config.baseline_steps and not self.archived:
            recent = median(self.transfer[-config.baseline_steps :])
            if recent < CLEARLY_FASTER * (self.baseline or math.inf):
                self.baseline = recent

    def dismiss(self, rank: int) -> None:
        """Stops waiting for a rank that has gone quiet."""
        calls = [*self.whole, *(join.durations for join in self.joining.values())]
        by_rank: list[dict[int, Any]] = [self.members, self.latest, self.lateness, self.sums, *calls]
        for each in by_rank:
            each.pop(rank, None)
        self.count_members()
