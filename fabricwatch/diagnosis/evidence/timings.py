"""How long a job's collectives and steps take, in the one form that the slowdown detectors read.

A sample covers one round, which is about a step. Inspector's records are summed into rounds as they are read,
and the fleet cuts the sidecars' running totals into rounds.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from fabricwatch.diagnosis.evidence.quotes import Quotable
from fabricwatch.state.latency import Latency
from fabricwatch.state.series import Series, Tail, size_class

RECURRING_SAMPLES = 8
CURRENT_ROUNDS = 5  # a collective that has been missing for longer is no longer part of the step


def host_in(process: str) -> str:
    """Returns the host in the name that timings give a process."""
    return process.rpartition(":")[0]


class Latest(NamedTuple):
    duration: float
    shown_by: Quotable


class Samples(Struct):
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
    lateness: Mapping[int, Sequence[float | None]]  # by how much each rank's time falls short of the typical
    rate: float  # calls a second
    baseline: float | None
    latest: Callable[[], Mapping[int, Latest]]
    tail: Tail | None = None
    numbers: Sequence[int] = ()  # of each sample's last call
    clock: str = ""
    has_gaps: bool = False  # ranks may have recorded different calls

    @property
    def shape(self) -> tuple[str, int, int, int, str]:
        """The same for communicators whose transfers should take the same time."""
        return self.op, self.nranks, self.nnodes, size_class(self.bytes), self.clock

    @property
    def hosts(self) -> set[str]:
        return {host_in(process) for process in self.members.values()}

    @property
    def complete(self) -> bool:
        return len(self.members) >= self.nranks > 0

    @property
    def in_view(self) -> str:
        return f"{len(self.members)} of {self.nranks or 'an unknown number'}"


class Load(Protocol):
    """One rank's communication that no series holds, as a share of wall time."""

    replicas: str | None  # the communicator whose other ranks do the same work
    busy_share: float
    excess: list[float]  # by how much it falls short of its replicas', by round


class Team(NamedTuple):
    """The processes that share a communicator with timings."""

    comm: str
    nranks: int
    processes: Collection[str]
    recurs: bool = True  # it is part of the step, and not only of start-up or a save


class Timings(Struct):
    step: float = 0.0  # the length of a round; 0 before the first has closed
    series: list[Samples] = []  # those that are still part of the step
    teams: list[Team] = []
    loads: Mapping[str, Load] = {}
    pipelined: bool = False  # Send and Recv are timed too
    ends: Sequence[float] = ()  # of the rounds in the loads
    all_to_all: bool = False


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
        series.numbers, first.clock, series.has_gaps,
    )  # fmt: skip


def timings_of(latency: Latency) -> Timings:
    """Adapts the sums of Inspector's records."""

    def is_current(series: Series) -> bool:
        if not series.times or not latency.elapsed:
            return False
        # Rounds are counted, so that a pause ages nothing.
        age = (latency.rounds - series.round) / CURRENT_ROUNDS
        return age <= 1 or age * latency.round_length <= (series.pace.normal or 0)

    every = latency.series.values()
    return Timings(
        latency.round_length if latency.rounds else 0.0,
        [samples_of(series, latency.elapsed) for series in every if is_current(series)],
        [
            Team(s.first.comm_id, s.first.nranks, s.members.values(), s.samples >= RECURRING_SAMPLES)
            for s in every
        ],
        latency.ranks,
        latency.pipelined,
        latency.ends,
        latency.has_all_to_all,
    )
