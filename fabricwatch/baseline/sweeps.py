"""Rows of nccl-tests, gathered into sweeps and then into series."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from fabricwatch import events as e
from fabricwatch.archive.file import LONGEST, MAX_SIZE, SHORTEST, Point, Series, Shape
from fabricwatch.baseline.transport import Process, Transport, Transports
from fabricwatch.errors import FabricwatchError
from fabricwatch.parsing.job.nccl_tests import OPERATIONS
from fabricwatch.parsing.job.nccl_tests_json import DAMAGED
from fabricwatch.sizes import bus_factor

MAX_ROWS = 2_000_000
ONE_RANK = "it had one rank, so nothing was sent: start it with MPI (srun --mpi=pmix), from nccl-tests built with MPI=1"
_NAMES = {name.replace("_", ""): op for name, op in OPERATIONS.items()}
_NAME = re.compile("|".join(sorted(_NAMES, key=len, reverse=True)))


def same_factor(one: float | None, other: float | None) -> bool:
    """Whether two sweeps can be of one collective, by the rounded bandwidths that they print."""
    return one is None or other is None or abs(one - other) <= 0.04 * max(one, other)


def better_time(row: e.Benchmark) -> float | None:
    """Returns the time of a row's better half: noise only ever adds time, and often to one half alone."""
    return min(
        (t for t in (row.duration, row.in_place_duration) if t and SHORTEST <= t <= LONGEST), default=None
    )


@dataclass
class Sweep:
    """One run of one of the test programs."""

    source: str
    line: int
    ranks: dict[str, str | None] = field(default_factory=dict)  # the host of each
    rows: list[e.Benchmark] = field(default_factory=list)
    finished: bool = False
    op: str | None = None  # as announced, before any row
    out_of_bounds: bool = False  # by its closing line
    launched_on: tuple[str, ...] = ()  # where ``fabricwatch accept`` sent it
    failure: str | None = None  # of that launch
    processes: set[Process] = field(default_factory=set)
    transport: Transport = field(default_factory=Transport)

    @property
    def nranks(self) -> int:
        """0 is unknown."""
        return max((self.rows[0].nranks or 0) if self.rows else 0, len(self.ranks))

    @property
    def is_corrupt(self) -> bool:
        return self.out_of_bounds or self.wrong > 0

    @property
    def hosts(self) -> tuple[str, ...]:
        return tuple(sorted({host for host in self.ranks.values() if host}))

    @property
    def wrong(self) -> int:
        return sum(row.wrong or 0 for row in self.rows)

    def identify(self) -> tuple[str | None, float | None]:
        """The collective and its bus factor. Before 2.16.7 the output does not name it."""
        if not self.rows:
            return self.op, None
        op, nranks = self.rows[0].op, self.rows[0].nranks or 0
        best = max(self.rows, key=lambda row: row.bus_bandwidth or 0)
        printed = None
        # Two decimals of GB/s say too little about slower rows.
        if best.bus_bandwidth and best.bus_bandwidth >= 5e8 and best.duration and best.bytes:
            printed = min(round(best.bus_bandwidth * best.duration / best.bytes, 3), 1000)
        if op is None and printed and nranks > 2 and same_factor(printed, bus_factor("AllReduce", nranks)):
            op = "AllReduce"  # the only factor above 1
        elif op is None and (
            named := _NAME.search(re.sub("[_-]", "", self.source.rpartition("/")[2].lower()))
        ):
            op = _NAMES[named[0]] if same_factor(printed, bus_factor(_NAMES[named[0]], nranks)) else None
        return op, bus_factor(op, nranks) or printed


class Sweeps:
    """Give ``feed`` to ``Analysis.read``, then call ``close``."""

    def __init__(self) -> None:
        self.sources: set[str] = set()  # in which something was recognised, calls and timings aside
        self._all: list[Sweep] = []
        self._latest: dict[str, Sweep] = {}  # of each source
        self._transports = Transports()
        self._rows = 0

    def feed(self, events: Iterable[e.Event]) -> None:
        for event in events:
            if type(event) is not e.Collective and type(event) is not e.Timing:
                self._add(event)

    def _add(self, event: e.Event) -> None:
        if type(event) is not e.Alert:
            self.sources.add(event.source)
        latest = self._latest.get(event.source)
        sweep = None if latest and latest.finished else latest
        match event:
            case e.Benchmark():
                self._add_row(event, sweep)
            case e.Setup(name="rank"):
                if sweep is None or sweep.rows or event.value in sweep.ranks:
                    sweep = self._begin(event)
                sweep.ranks[event.value] = event.host
                sweep.processes.add((event.host, event.pid))
            case e.Setup() | e.Channel():
                self._transports.add(event)
            case e.SweepNote():
                self._add_note(event, latest)
            case e.Fault(name="wrong_values") if latest:
                latest.out_of_bounds = True
            case e.JobEnd() if sweep and "Avg bus bandwidth" in event.text:
                sweep.finished = True
            case e.Loss() if event.text == DAMAGED:
                self._all.append(Sweep(event.source, event.line))

    def _add_row(self, row: e.Benchmark, sweep: Sweep | None) -> None:
        if sweep is None or (sweep.rows and sweep.rows[-1].op != row.op):
            sweep = self._begin(row)
        sweep.rows.append(row)
        self._rows += 1
        if self._rows > MAX_ROWS:
            raise FabricwatchError(f"more than the limit of {MAX_ROWS:,} rows of nccl-tests")

    def _add_note(self, note: e.SweepNote, latest: Sweep | None) -> None:
        if note.hosts:
            self._begin(note).launched_on = tuple(sorted(note.hosts))
        elif note.op:
            only_launched = latest and not (latest.op or latest.ranks or latest.rows or latest.failure)
            (latest if latest and only_launched else self._begin(note)).op = note.op
        elif latest:
            latest.failure = note.failure

    def _begin(self, event: e.Event) -> Sweep:
        """Starts a sweep. One launch can run several."""
        before = self._latest.get(event.source)
        sweep = Sweep(event.source, event.line, launched_on=before.launched_on if before else ())
        self._latest[event.source] = sweep
        self._all.append(sweep)
        return sweep

    def close(self) -> list[Sweep]:
        # PyTorch's table of failures names ranks too, but not all of them in order.
        real = [
            s for s in self._all if s.rows or s.op or s.launched_on or list(s.ranks)[:2] in ([], ["0", "1"])
        ]
        for sweep in real:
            sweep.transport = self._transports.of(sweep.source, sweep.processes)
        return sorted(real, key=lambda sweep: (sweep.source, sweep.line))


def series_of(sweeps: Iterable[Sweep]) -> list[Series]:
    """Repeats of one shape become samples of one distribution."""
    samples: dict[Shape, dict[int, list[float]]] = {}
    factors: dict[Shape, float | None] = {}
    for sweep in sweeps:
        (op, factor), nnodes = sweep.identify(), len(sweep.hosts)
        for row in sweep.rows:
            if (seconds := better_time(row)) and 0 < row.bytes <= MAX_SIZE:
                shape = Shape("sweep", op, max(row.nranks or 0, 0), nnodes, row.datatype)
                if not same_factor(factors.setdefault(shape, factor), factor):
                    raise FabricwatchError(
                        f"{sweep.source}:{sweep.line}: sweeps of different collectives do not name them: "
                        "keep each in a file named after it, such as all_gather.log"
                    )
                samples.setdefault(shape, {}).setdefault(row.bytes, []).append(seconds)
    return [
        Series(*shape, factors[shape], [Point.of(size, times) for size, times in sorted(sizes.items())])
        for shape, sizes in samples.items()
    ]


def series_by_hosts(sweeps: Iterable[Sweep]) -> dict[tuple[str, ...], list[Series]]:
    """Each set of nodes apart, so that one slow set is not lost in the median of the others."""
    groups: dict[tuple[str, ...], list[Sweep]] = {}
    for sweep in sweeps:
        groups.setdefault(sweep.hosts, []).append(sweep)
    return {hosts: series_of(group) for hosts, group in sorted(groups.items())}
