"""The breakdown document. Its JSON is a public format (docs/reference/documents.md): add to it, never rename.

Times are seconds, bandwidths bytes per second, and shares run from 0 to 1. None is unknown.
"""

from typing import Literal

from msgspec import Struct

from fabricwatch.verdict import Laggard


class Communication(Struct):
    """Of the busiest rank."""

    rank: int | None
    host: str | None
    seconds: float  # Its time in communication. Overlapping operations count once.
    # From its first operation to its last. A silence of over three steps counts as one step.
    elapsed_seconds: float
    step_share: float | None  # The first as a share of the second.
    # The share of its time in collectives that lies above the fastest rank's. The rest is transfer. With some
    # ranks missing, it is a lower bound.
    waiting_share: float | None
    estimated: bool  # some calls were not recorded, and are taken to be like the next that was


class Bubble(Struct):
    """The share of their time that ranks wait for a pipeline's other stages, or for experts."""

    median: float  # The median over ranks.
    least: float  # The lowest.
    most: float  # The highest.


class Operation(Struct):
    """One kind of call. Percentiles are within 1%, and null with fewer than four samples above them."""

    op: str
    share: float | None  # Its share of the busiest rank's communication time.
    seconds: float  # That rank's time in it.
    calls: int  # That rank's calls.
    bytes: int  # That rank's bytes. For AllGather and ReduceScatter, one rank's share.
    waiting_share: float | None  # The share of that time spent waiting.
    samples: int  # The records of all ranks, which the remaining fields cover.
    mean: float  # The mean time.
    max: float  # The longest.
    p50: float | None  # The median.
    p90: float | None  # The 90th percentile.
    p99: float | None  # The 99th.
    p999: float | None  # The 99.9th, which takes 4,000 samples.
    bus_bandwidth: float | None  # Of the whole buffer, as nccl-tests counts it. It includes waiting.


class Fit(Struct):
    """Transfer time as ``overhead + bytes / bandwidth``.

    It also takes nccl-tests rows. It is left out unless there are four sizes, overhead is a fifth of the time
    at the smallest, bandwidth a fifth at the largest, and both standard errors are under a third.
    """

    op: str | None
    ranks: int | None  # The communicator's size.
    nodes: int | None  # Its nodes.
    sizes: int  # The sizes that were fitted.
    overhead: float  # The fixed cost of a call.
    bandwidth: float  # The rate beyond that.
    bus_bandwidth: float | None
    overhead_share: float  # The overhead's share of the transfer time of the calls seen.


class Outstanding(Struct):
    """What was queued and not finished in one communicator, on the rank that has most."""

    communicator: str  # Its id or name.
    # The first source that shows any. ``log`` and ``ras`` count only once the job has stopped.
    origin: Literal["dump", "pytorch", "ras", "log"]
    operations: int  # How many.
    bytes: int | None


class JobBreakdown(Struct):
    job_id: str
    ranks_timed: int = 0  # The ranks that have timings.
    start: float | None = None  # The start of the window that every figure belongs to.
    end: float | None = None  # Its end.
    step_seconds: float | None = None
    communication: Communication | None = None  # The busiest rank's time.
    operations: list[Operation] = []  # The worst first.
    fits: list[Fit] = []  # One for each operation and shape.
    outstanding: list[Outstanding] = []  # One for each communicator.
    bubble: Bubble | None = None  # Null unless Send, Recv or AlltoAll are timed.
    leads: list[Laggard] = []  # ranks that a trace or a dump often shows last


class Cost(Struct):
    """fabricwatch's own."""

    cpu_seconds: float  # The CPU time of the analysis.
    peak_memory_bytes: int  # Its peak memory.
    events: int  # The events that it read.


class Breakdown(Struct, kw_only=True):
    schema: int = 1
    jobs: list[JobBreakdown]  # One for each job.
    cost: Cost  # What the analysis itself took.
