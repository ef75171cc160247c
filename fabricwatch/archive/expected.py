"""How long a job's collective should take, by an archive.

It is looked up among archived jobs first, within 6% of its size, and then between a sweep's neighbouring sizes,
never outside them. Only a job with 4,000 calls of a size gives a p99.9, since a sweep's rows are averages.
"""

from bisect import bisect_left
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from fabricwatch.archive.file import Archive, Series, load_archive
from fabricwatch.sizes import size_class, whole_bytes

_size = attrgetter("bytes")


class Reference(NamedTuple):
    median: float  # seconds of transfer time
    p999: float | None  # only from a job with enough samples: a sweep's rows are averages


def _from_job(series: Series, size: int) -> Reference | None:
    at = bisect_left(series.points, size_class(size), key=_size)
    if at == len(series.points) or size_class((point := series.points[at]).bytes) != size_class(size):
        return None
    return Reference(point.median, point.times.quantile(0.999))


def _from_sweep(series: Series, size: int) -> Reference | None:
    if not series.points[0].bytes <= size <= series.points[-1].bytes:
        return None
    at = bisect_left(series.points, size, key=_size)
    if (high := series.points[at]).bytes == size:
        return Reference(high.median, None)
    # A straight line, since time is a fixed cost plus size over bandwidth.
    low = series.points[at - 1]
    along = (size - low.bytes) / (high.bytes - low.bytes)
    return Reference(low.median + along * (high.median - low.median), None)


class Expected:
    def __init__(self, archive: Archive) -> None:
        self._series: dict[tuple[str | None, int], list[Series]] = {}
        for series in archive.series:
            self._series.setdefault((series.op, series.nranks), []).append(series)

    def lookup(self, op: str, nranks: int, nnodes: int, bytes: int) -> Reference | None:
        """Takes Inspector's terms: ``bytes`` is one rank's share for AllGather and ReduceScatter.

        ``nnodes`` 0 is unknown. A job's timings win over a sweep's, and among equals the slowest does,
        so that doubt raises no alert. Not cached: keep the answer rather than ask for every record.
        """
        size = whole_bytes(op, nranks, bytes)
        known = self._series.get((op, nranks), [])
        fitting = [series for series in known if not nnodes or series.nnodes in (0, nnodes)]
        for origin, read in (("job", _from_job), ("sweep", _from_sweep)):
            found = [ref for series in fitting if series.origin == origin and (ref := read(series, size))]
            if found:
                return max(found, key=attrgetter("median"))
        return None


def load_expected(path: Path) -> Expected:
    """Raises FabricwatchError for a file that is missing, damaged or too new."""
    return Expected(load_archive(path))
