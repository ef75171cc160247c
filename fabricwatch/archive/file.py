"""The stored baseline. Its JSON is a public format (docs/reference/documents.md): add to it, never rename."""

import math
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from fabricwatch.errors import FabricwatchError
from fabricwatch.parsing.lines.json_text import TOO_DEEP, lone_document
from fabricwatch.quantiles import Sketch
from fabricwatch.sinks.atomic import write_atomically
from fabricwatch.sources.logs.files import read_whole

FORMAT = "fabricwatch-baseline"
VERSION = 1
MAX_BYTES = 64 << 20
MAX_SIZE = 2**62
SHORTEST, LONGEST = 1e-9, 1e6  # seconds

Origin = Literal["sweep", "job"]
_Count = Annotated[int, Meta(ge=0, le=10_000_000)]


class Shape(NamedTuple):
    """What two measurements must share to be compared."""

    origin: Origin
    op: str | None
    nranks: int
    nnodes: int
    variant: str

    def __str__(self) -> str:
        ranks = f"{self.nranks} rank{'s' * (self.nranks > 1)}" if self.nranks else "unknown ranks"
        nodes = f" on {self.nnodes} node{'s' * (self.nnodes > 1)}" if self.nnodes else ""
        return f"{self.op or 'unnamed collective'}, {ranks}{nodes} ({self.variant} {self.origin})"


class Point(Struct):
    """The times of one size."""

    # As nccl-tests counts them: for AllGather and ReduceScatter, all ranks' shares together.
    bytes: Annotated[int, Meta(gt=0, le=MAX_SIZE)]
    median: Annotated[float, Meta(ge=SHORTEST, le=LONGEST)]  # The median time.
    # A robust standard deviation of log time. It is null below three samples.
    spread: Annotated[float, Meta(ge=0, le=100)] | None
    times: Sketch  # All of the times.

    def __post_init__(self) -> None:
        if not self.times.count:
            raise ValueError("a size has no samples")

    @classmethod
    def of(cls, size: int, samples: Sequence[float]) -> "Point":
        middle, times = median(samples), Sketch()
        for seconds in sorted(samples):
            times.add(seconds)
        # The median deviation, scaled to match a standard one: one wild run does not widen it.
        spread = 1.4826 * median(abs(math.log(seconds / middle)) for seconds in samples)
        return cls(size, float(f"{middle:.6g}"), round(spread, 4) if len(samples) >= 3 else None, times)


class Series(Struct):
    origin: Origin  # What was measured.
    op: str | None  # The collective. Older nccl-tests do not print it.
    nranks: _Count  # The ranks, or 0 if unknown.
    nnodes: _Count
    variant: str  # a sweep's data type; a job's clock
    # The factor from bytes over time to bus bandwidth.
    bus_factor: Annotated[float, Meta(ge=0, le=1000)] | None
    points: Annotated[list[Point], Meta(min_length=1)]  # One for each size.

    def __post_init__(self) -> None:
        if any(a.bytes >= b.bytes for a, b in pairwise(self.points)):
            raise ValueError("the sizes are not in rising order")

    @property
    def shape(self) -> Shape:
        return Shape(self.origin, self.op, self.nranks, self.nnodes, self.variant)


class _Header(Struct):
    format: str = ""
    version: int = 0


class Archive(Struct, kw_only=True):
    format: str = FORMAT  # Always ``fabricwatch-baseline``.
    version: int = VERSION  # The format's version.
    recorded_at: float  # When it was made.
    # One for each collective, rank count, node count and variant.
    series: Annotated[list[Series], Meta(min_length=1)]


def load_archive(path: Path) -> Archive:
    data = lone_document(read_whole(path, MAX_BYTES))
    foreign = FabricwatchError(f"{path} is not a baseline: make one with 'fabricwatch baseline record'")
    if FORMAT.encode() not in data:
        raise foreign
    try:
        header = msgspec.json.decode(data, type=_Header)
        if header.format != FORMAT:
            raise foreign
        if header.version > VERSION:
            raise FabricwatchError(
                f"{path} is a baseline of version {header.version}, from a newer fabricwatch; "
                f"this one reads version {VERSION}"
            )
        if header.version < 1:
            raise ValueError("it has no version")
        return msgspec.json.decode(data, type=Archive)
    except (ValueError, RecursionError) as error:
        why = TOO_DEEP if isinstance(error, RecursionError) else str(error)[:200]
        raise FabricwatchError(f"the baseline {path} is damaged: {why}") from None


def save_archive(archive: Archive, path: Path) -> None:
    data = msgspec.json.encode(archive) + b"\n"
    if len(data) > MAX_BYTES:
        raise FabricwatchError(f"the baseline would pass the limit of {MAX_BYTES >> 20} MiB: record less")
    write_atomically(path, data)
