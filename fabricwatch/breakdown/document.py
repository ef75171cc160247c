"""The breakdown document. Its JSON is a public format (docs/report.md): add to it, never rename.

Times are seconds, bandwidths bytes per second, and shares run from 0 to 1. None is unknown.
"""

from typing import Literal

from msgspec import Struct

from fabricwatch.verdict import Laggard


class Communication(Struct):
    """Of the busiest rank."""

    rank: int | None
    host: str | None
    seconds: float  # overlapping operations count once
    elapsed_seconds: float  # from its first operation to its last, less pauses
    step_share: float | None
    waiting_share: float | None  # of the time in calls that other ranks recorded too; the rest is transfer
    estimated: bool  # some calls were not recorded, and are taken to be like the next that was


class Bubble(Struct):
    """The share of their time that ranks wait for a pipeline's other stages, or for experts."""

    median: float
    least: float
    most: float


class Operation(Struct):
    op: str
    # Of the busiest rank.
    share: float | None
    seconds: float
    calls: int
    bytes: int
    waiting_share: float | None
    # Over the records of all ranks.
    samples: int
    mean: float
    max: float
    p50: float | None
    p90: float | None
    p99: float | None
    p999: float | None
    bus_bandwidth: float | None


class Fit(Struct):
    """Transfer time as ``overhead + bytes / bandwidth``."""

    op: str | None
    ranks: int | None
    nodes: int | None
    sizes: int
    overhead: float
    bandwidth: float
    bus_bandwidth: float | None
    overhead_share: float  # of the transfer time of the calls seen


class Outstanding(Struct):
    """What was queued and not finished in one communicator, on the rank that has most."""

    communicator: str
    origin: Literal["dump", "pytorch", "ras", "log"]
    operations: int
    bytes: int | None


class JobBreakdown(Struct):
    job_id: str
    ranks_timed: int = 0
    start: float | None = None  # the window that every figure belongs to
    end: float | None = None
    step_seconds: float | None = None
    communication: Communication | None = None
    operations: list[Operation] = []
    fits: list[Fit] = []
    outstanding: list[Outstanding] = []
    bubble: Bubble | None = None
    leads: list[Laggard] = []  # ranks that a trace or a dump often shows last


class Cost(Struct):
    """fabricwatch's own."""

    cpu_seconds: float
    peak_memory_bytes: int
    events: int


class Breakdown(Struct, kw_only=True):
    schema: int = 1
    jobs: list[JobBreakdown]
    cost: Cost
