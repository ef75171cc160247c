"""How long a job's collectives and steps take, in the one form that the slowdown detectors read.

A sample covers one round, which is about a step. Inspector's records are summed into rounds as they are read,
and the fleet cuts the sidecars' running totals into rounds.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from fabricwatch.diagnosis.evidence.quotes import Quotable
from fabricwatch.state.latency import Latency, Series, Tail

CURRENT_ROUNDS = 5  # a collective that has been missing for longer is no longer part of the step


class Latest(NamedTuple):
    duration: float
    shown_by: Quotable


@dataclass(slots=True)
class Samples:
    """The recent times of one operation in one communicator, oldest first."""

    comm: str
    op: str
    bytes: int
    nranks: int
    nnodes: int
    members: Mapping[int, str]  # the process of each rank in view
    count: int  # samples so far
    times: Sequence[float]
    transfer: Sequence[float]  # the fastest rank's time
    typical: Sequence[float]
    waiting: Sequence[float]
    lateness: Mapping[int, Sequence[float]]  # by how much each rank's time falls short of its peers'
    rate: float  # calls a second
    baseline: float | None
    latest: Callable[[], Mapping[int, Latest]]
    tail: Tail | None = None

    @property
    def complete(self) -> bool:
        return len(self.members) >= self.nranks


class Load(Protocol):
    """How one rank spends its time. Shares are of wall time."""

    replicas: str | None  # the communicator whose other ranks do the same work
    busy_share: float  # in communication
    excess: list[float]  # its own work above its replicas', by round

    @property
    def receiving(self) -> float:
        """The part of its communication that it spends in Recv."""


class Team(NamedTuple):
    """The processes that share a communicator with timings."""

    comm: str
    nranks: int
    processes: Collection[str]


@dataclass
class Timings:
    step: float = 0.0  # the length of a round; 0 before the first has closed
    series: list[Samples] = field(default_factory=list)  # those that are still part of the step
    teams: list[Team] = field(default_factory=list)
    loads: Mapping[str, Load] = field(default_factory=dict)
    pipelined: bool = False  # Send and Recv are timed too


class Steps(NamedTuple):
    """What the trainer's own lines say about its speed."""

    recent: Sequence[tuple[float, float]] = ()  # time and duration
    seconds: float | None = None
    baseline: float | None = None
    learned_at: float = 0.0
    shown_by: Quotable | None = None


def samples_of(series: Series, elapsed: float) -> Samples:
    first = series.first
    return Samples(
        first.comm_id, first.op, first.bytes, first.nranks, first.nnodes, series.members, series.samples,
        series.times, series.transfer, series.typical, series.waiting, series.lateness,
        series.calls / elapsed if elapsed else 0.0, series.baseline,
        lambda: {rank: Latest(event.duration, event) for rank, event in series.latest.items()}, series.tail,
    )  # fmt: skip


def timings_of(latency: Latency) -> Timings:
    """Adapts the sums of Inspector's records."""

    def is_current(series: Series) -> bool:
        longest = CURRENT_ROUNDS * max(latency.round_length, series.pace.normal or 0)
        return bool(series.times and latency.elapsed) and latency.round_started - series.times[-1] <= longest

    every = latency.series.values()
    return Timings(
        latency.round_length if latency.rounds else 0.0,
        [samples_of(series, latency.elapsed) for series in every if is_current(series)],
        [Team(series.first.comm_id, series.first.nranks, series.members.values()) for series in every],
        latency.ranks,
        latency.pipelined,
    )
