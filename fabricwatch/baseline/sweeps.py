"""Rows of nccl-tests, gathered into sweeps and then into series."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from fabricwatch import events as e
from fabricwatch.archive.file import LONGEST, MAX_SIZE, SHORTEST, Point, Series, Shape
from fabricwatch.errors import FabricwatchError
from fabricwatch.parsing.job.nccl_tests import OPERATIONS
from fabricwatch.parsing.job.nccl_tests_json import DAMAGED
from fabricwatch.sizes import bus_factor

MAX_ROWS = 2_000_000
_NAMES = {name.replace("_", ""): op for name, op in OPERATIONS.items()}
_NAME = re.compile("|".join(sorted(_NAMES, key=len, reverse=True)))


def same_factor(one: float | None, other: float | None) -> bool:
    """Whether two sweeps can be of one collective, by the rounded bandwidths that they print."""
    return one is None or other is None or abs(one - other) <= 0.04 * max(one, other)


def _time(row: e.Benchmark) -> float | None:
    """The better half: noise only ever adds time, and often to one half alone."""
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

    @property
    def hosts(self) -> tuple[str, ...]:
        return tuple(sorted({host for host in self.ranks.values() if host}))

    @property
    def wrong(self) -> int:
        return sum(row.wrong or 0 for row in self.rows)

    def identify(self) -> tuple[str | None, float | None]:
        """The collective and its bus factor. Before 2.16.7 the output does not name it."""
        if not self.rows:
            return None, None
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
    def __init__(self) -> None:
        self._all: list[Sweep] = []
        self._open: dict[str, Sweep] = {}
        self._rows = 0

    def add(self, event: e.Event) -> None:
        sweep = self._open.get(event.source)
        if isinstance(event, e.Benchmark):
            if sweep is None or (sweep.rows and sweep.rows[-1].op != event.op):
                sweep = self._begin(event)
            sweep.rows.append(event)
            self._rows += 1
            if self._rows > MAX_ROWS:
                raise FabricwatchError(f"more than the limit of {MAX_ROWS:,} rows of nccl-tests")
        elif isinstance(event, e.Setup) and event.name == "rank":
            if sweep is None or sweep.rows or event.value in sweep.ranks:
                sweep = self._begin(event)
            sweep.ranks[event.value] = event.host
        elif isinstance(event, e.JobEnd) and sweep and "Avg bus bandwidth" in event.text:
            self._open.pop(event.source).finished = True
        elif isinstance(event, e.Loss) and event.text == DAMAGED:
            self._all.append(Sweep(event.source, event.line))

    def _begin(self, event: e.Event) -> Sweep:
        sweep = self._open[event.source] = Sweep(event.source, event.line)
        self._all.append(sweep)
        return sweep

    def close(self) -> list[Sweep]:
        # PyTorch's table of failures names ranks too, but not all of them in order.
        real = [s for s in self._all if s.rows or not s.ranks or list(s.ranks)[:2] == ["0", "1"]]
        return sorted(real, key=lambda sweep: (sweep.source, sweep.line))


def series_of(sweeps: Iterable[Sweep]) -> list[Series]:
    """Repeats of one shape become samples of one distribution."""
    samples: dict[Shape, dict[int, list[float]]] = {}
    factors: dict[Shape, float | None] = {}
    for sweep in sweeps:
        (op, factor), nnodes = sweep.identify(), len(sweep.hosts)
        for row in sweep.rows:
            if (seconds := _time(row)) and 0 < row.bytes <= MAX_SIZE:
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
