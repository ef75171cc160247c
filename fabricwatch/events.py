"""The event stream: the one type that sources, the engine and sinks share.

Each event is a JSON object on the wire, told apart by ``kind``. Fields at their default are left out.
The names are a public format (docs/events.md): add to them, never rename.
"""

import ipaddress
from functools import lru_cache
from typing import Literal

from msgspec import Struct, field

Outcome = Literal["completed", "cancelled", "failed", "exited"]
ProcessState = Literal["stopped", "writing"]
Severity = Literal["info", "warning", "critical"]
KERNEL = "kernel"  # the source of what a sidecar reads from its own node's kernel
ProcessCondition = Literal["running", "stopped", "alive", "gone"]  # "alive" is running or stopped


@lru_cache(maxsize=4096)
def short_host(name: str) -> str:
    """A host name cut at its first dot, as NCCL prints it. Addresses stay whole."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.partition(".")[0]
    return name


class _Observed(Struct, kw_only=True, tag_field="kind", omit_defaults=True, gc=False):
    # When a live reader saw the line. Timers use it, so a wrong zone or clock in a log is harmless.
    observed: float | None = None


class Event(_Observed):
    time: float | None
    host: str | None
    source: str
    line: int  # from 1; 0 where the source has no lines


class Collective(Event, tag="collective"):
    """A COLL line: the call was queued, not finished."""

    pid: int | None
    op: str
    count: int
    datatype: str
    bytes: int | None
    root: int  # the peer, for Send and Recv
    comm: str  # an address, which means something within one process only
    nranks: int | None
    comm_id: str | None = None
    rank: int | None = None


class Communicator(Event, tag="communicator"):
    pid: int | None
    state: Literal["starting", "layout", "ready", "destroyed", "aborted"]
    comm: str
    comm_rank: int
    nranks: int
    comm_id: str | None = None
    nnodes: int | None = None
    gpu: int | None = None
    bus_id: str | None = None
    parent: str | None = None
    split: str | None = None  # split count and colour: with the parent, a split's identity


class Setup(Event, tag="setup"):
    """One fact from NCCL's start-up, such as its version or the network it chose."""

    pid: int | None
    name: str
    value: str


class Channel(Event, tag="channel"):
    pid: int | None
    transport: str  # NET/IB, P2P, SHM...
    sender: int
    receiver: int
    direction: str | None = None
    device_index: int | None = None
    gpudirect: bool | None = None


class NcclWarning(Event, tag="warning"):
    pid: int | None
    text: str
    location: str | None = None


class Fault(Event, tag="fault"):
    """A line that matches a signature in ``parsers/``."""

    name: str
    text: str
    pid: int | None = None
    rank: int | None = None
    details: dict[str, str] | None = None


class Timeout(Event, tag="timeout"):
    """PyTorch's watchdog gave up on a collective. The rank that prints it was waiting."""

    rank: int | None
    group_rank: int | None
    seq: int | None
    op: str | None
    text: str
    numel_in: int | None = None
    numel_out: int | None = None
    waited: float | None = None
    group: str | None = None  # PyTorch's name for it, where the line gives one


class Call(Struct, frozen=True, array_like=True):
    """One collective in a Flight Recorder dump or a probe's file."""

    seq: int
    op: str
    size: str  # shapes and types, or "" where ranks may rightly differ
    done: bool


class GroupStatus(Event, tag="group_status"):
    """How far one rank had come in one group, by a PyTorch message, a dump, a RAS report or its stack."""

    rank: int | None
    group: str  # PyTorch's name for it; for RAS the communicator's id
    group_rank: int | None
    enqueued: int | None  # None where the source has no count for this rank
    completed: int | None
    text: str
    origin: str = "pytorch"  # names the adapter that turns it into a position
    nranks: int | None = None
    pid: int | None = None
    calls: list[Call] | None = None
    unfinished: int = 0  # entries of a dump, Send and Recv included; 1 for a stack that is waiting
    counts: dict[str, int] | None = None  # RAS: by operation
    condition: Literal["unresponsive", "dead", "error"] | None = None
    signalled: bool = False  # printed at a dump signal, which gives the default group's counts whichever hung


class CallCounts(Struct, array_like=True, gc=False):
    queued: int = 0
    started: int = 0  # on the GPU
    finished: int = 0


class Connection(Struct, array_like=True, gc=False):
    """One direction of one network connection. Its chunks go in order, so counts say where each one is."""

    peer: int  # its rank in the communicator
    sends: bool
    channel: int
    for_transfers: bool  # Send and Recv have connections of their own
    posted: int  # chunks that have a buffer
    ready: int  # that a sender's GPU has filled
    passed: int  # that have left or arrived
    done: int = 0
    bytes: int = 0
    gpu_seconds: float = 0.0  # spent waiting for its own GPU
    credit_seconds: float = 0.0  # for the receiver to ask for a chunk
    wire_seconds: float = 0.0  # for the network; a receiver's includes the wait for its sender


class ProbedCommunicator(Struct, omit_defaults=True):
    comm_id: str
    comm_rank: int
    nranks: int
    nnodes: int
    closed: bool = False
    collectives: CallCounts = field(default_factory=CallCounts)
    sends: dict[int, CallCounts] = {}  # by peer
    receives: dict[int, CallCounts] = {}
    calls: list[Call] = []  # around the one that is running, once the process is at rest
    connections: list[Connection] = []


class Probe(Event, tag="probe"):
    """All that the probe shows of one process at one moment. ``line`` counts the calls that it has timed."""

    pid: int
    file_id: int
    moved_at: float  # when a call was last queued or finished, or a chunk last left or arrived
    communicators: list[ProbedCommunicator]
    condition: ProcessCondition | None = None
    skipped: dict[str, int] = {}  # what was past the probe's limits, or lost

    @property
    def is_whole(self) -> bool:
        """Whether every call was counted."""
        return self.skipped.keys().isdisjoint(("communicators", "calls"))

    @property
    def is_in_a_call(self) -> bool:
        return any(
            counts.started > counts.finished
            for comm in self.communicators
            for counts in (comm.collectives, *comm.sends.values(), *comm.receives.values())
        )


class Loss(Event, tag="loss"):
    """Input that could not be used, so counts from this source prove less."""

    reason: Literal["torn", "folded", "unreadable", "truncated", "skipped"]
    text: str


class AllocatorRetries(Event, tag="allocator_retries"):
    count: int
    cumulative: bool = False


class Step(Event, tag="step"):
    trainer: str
    step: int | None = None
    total: int | None = None
    duration: float | None = None
    # How much work the step did, as far as the line says.
    batch: float | None = None  # samples or tokens
    sequence_length: float | None = None
    tokens: float | None = None  # so far
    throughput: float | None = None  # samples or tokens a second


class Pause(Event):
    """An announced break in training."""

    state: Literal["begin", "end"]
    text: str
    step: int | None = None
    rank: int | None = None


class Checkpoint(Pause, tag="checkpoint"):
    pass


class Evaluation(Pause, tag="evaluation"):
    pass


class Bar(Event, tag="bar"):
    """A progress bar that does not count training steps, as an evaluation or a rollout draws."""

    title: str
    position: str  # as it is printed, such as "12/100"


class Serving(Event, tag="serving"):
    """An inference server's word that it is ready, or at work."""

    server: str
    engine: str = ""  # where it has several
    requests: int | None = None  # running and waiting; None unless it would also say when there are none
    tokens_per_second: float | None = None


class JobEnd(Event, tag="job_end"):
    """A line that says how a job, or a part of it, ended. It is evidence, and may be wrong."""

    outcome: Outcome
    text: str
    reason: str | None = None  # in words, such as "Slurm's time limit"
    time_limit: bool = False
    workload: str | None = None  # the scheduler's name for the job, where the line gives it


class Liveness(Event, tag="process"):
    """A job's process was found alive on this host, has changed its state, or is gone."""

    pid: int
    alive: bool
    state: ProcessState | None = None


class Placement(Event, tag="placement"):
    """Where the processes that print ``host`` as their name run, and whose they are. It replaces the last one."""

    node: str | None = None  # the machine, where ``host`` is a pod's name
    pod: str | None = None
    namespace: str | None = None
    workload: str | None = None  # the scheduler's name for the job
    user: str | None = None


# The clocks of the timings that know a global rank and no process. A trace's first kernel has one of its own,
# since it mostly measures when each rank's profiler started.
TRACE_CLOCK, TRACE_START_CLOCK, DUMP_CLOCK, LOGGER_CLOCK = (
    "trace",
    "trace_start",
    "flight_recorder",
    "deepspeed",
)
BY_RANK = frozenset({TRACE_CLOCK, TRACE_START_CLOCK, DUMP_CLOCK, LOGGER_CLOCK})
PROFILER = "profiler"  # the trainer of a trace's steps


class Timing(Event, tag="timing"):
    """A finished collective. The duration includes waiting for late ranks."""

    pid: int
    comm_id: str
    comm_rank: int
    nranks: int
    nnodes: int
    op: str
    seq: int
    bytes: int
    duration: float
    clock: str
    rank: int | None = None
    peer: int | None = None
    unsampled: bool = False  # so a gap in ``seq`` is no call that took time of its own


class P2pTiming(Timing, tag="p2p_timing"):
    pass


class CallTiming(Timing, tag="call_timing"):
    """A call that a trainer timed on one rank. Its group is not known."""


class SlowCollective(Event, tag="slow_collective"):
    """One collective whose transfer time was above the limit set by its baseline."""

    comm_id: str
    op: str
    seq: int
    bytes: int
    duration: float
    baseline: float


class Benchmark(Event, tag="benchmark"):
    """A row of an nccl-tests table. The results of a row that was cut short are missing."""

    bytes: int
    count: int
    datatype: str
    op: str | None = None
    nranks: int | None = None
    duration: float | None = None
    bus_bandwidth: float | None = None  # bytes per second
    in_place_duration: float | None = None
    in_place_bus_bandwidth: float | None = None
    wrong: int | None = None


class SweepNote(Event, tag="sweep"):
    """What is known of an nccl-tests run besides its rows: that it began, or that its launch failed."""

    op: str | None = None  # from the program's first lines
    hosts: list[str] | None = None  # that ``fabricwatch accept`` launched it on
    failure: str | None = None  # how that launch ended, if not well


class Counter(Event, tag="counter"):
    """A running total of a NIC (``host`` and ``device``) or of a switch (``switch``; no host)."""

    name: str
    value: int | float
    device: str | None = None  # the RDMA device; the netdev where only that is known
    switch: str | None = None
    port: str | None = None
    queue: str | None = None
    direction: Literal["rx", "tx"] | None = None  # pause counters only
    priority: str | None = None  # "0" to "7"; "link" for 802.3x pause; "all" for a sum of priorities
    wraps_at: int | None = None  # the modulus, where the counter is known to wrap
    sticks_at: int | None = None  # the value at which it stops counting


class Statistic(Event, tag="statistic"):
    """A saved value that has no canonical name, under its source's own. No rule uses it."""

    name: str
    value: int | float
    device: str | None = None
    port: str | None = None


class Buffer(Event, tag="buffer"):
    """A switch queue's occupancy in bytes."""

    # The peak of the last interval, an instant's value, or the peak since a manual clear.
    # A priority group (pg) and its headroom are on the ingress side; a pool is shared, and ``port`` names it.
    name: Literal[
        "queue_peak_bytes", "queue_bytes", "queue_watermark_bytes",
        "pg_peak_bytes", "pg_bytes", "pg_watermark_bytes",
        "headroom_peak_bytes", "headroom_watermark_bytes",
        "pool_peak_bytes", "pool_bytes", "pool_watermark_bytes",
    ]  # fmt: skip
    value: int | float
    switch: str
    port: str
    queue: str | None = None
    capacity: int | None = None


class Histogram(Event, tag="histogram"):
    """A queue's occupancy over one interval, as the switch sampled it. The last bin is open-ended."""

    switch: str
    port: str
    queue: str | None
    bounds: list[float]  # bytes
    counts: list[int]


class Link(Event, tag="link"):
    """Facts about a NIC's port (``host`` and ``device``) or a switch's. Those not given are not known."""

    device: str | None = None
    switch: str | None = None
    port: str | None = None
    queue: str | None = None
    up: bool | None = None
    netdev: str | None = None
    address: str | None = None  # MAC, or the port's GUID on InfiniBand
    link_layer: str | None = None  # InfiniBand, Ethernet, Unknown
    stormed: bool | None = None  # the switch's PFC watchdog has this queue stopped
    speed: float | None = None  # bytes a second
    parent: str | None = None  # of an SR-IOV virtual function: the device of its physical port
    lends_functions: bool | None = (
        None  # it has virtual functions that are out of view, as in other namespaces
    )


class Neighbour(Event, tag="neighbour"):
    """What is plugged into a switch's port. The two parts may come in separate events."""

    switch: str
    port: str
    remote_host: str | None = None
    remote_port: str | None = None  # a netdev, an RDMA device or a MAC address


class Gpu(Event, tag="gpu"):
    """Facts about one GPU. Those not given are not known."""

    index: int
    bus_id: str | None = None  # as NCCL prints it
    utilisation: float | None = None  # 0 to 1
    throttled: list[str] | None = None  # thermal, power_brake, hardware, power_cap; empty if it is not
    memory_used: int | None = None
    memory_total: int | None = None
    temperature: float | None = None
    xid: int | None = None  # the latest; 0 for none


class Alert(Event, tag="alert"):
    """Sent when an alert fires, when its severity rises and when it resolves."""

    name: str
    severity: Severity
    labels: dict[str, str]
    summary: str
    value: float
    fired_at: float | None  # None when the input has no times at all
    resolved_at: float | None
    state: Literal["firing", "resolved"]
    annotations: dict[str, str] = {}  # what is known now, which unlike the labels may change while it fires


AnyEvent = (
    Collective
    | Communicator
    | Setup
    | Channel
    | NcclWarning
    | Fault
    | Timeout
    | GroupStatus
    | Probe
    | Loss
    | AllocatorRetries
    | Step
    | Checkpoint
    | Evaluation
    | Bar
    | Serving
    | JobEnd
    | Liveness
    | Placement
    | Timing
    | P2pTiming
    | CallTiming
    | SlowCollective
    | Benchmark
    | SweepNote
    | Counter
    | Statistic
    | Buffer
    | Histogram
    | Link
    | Neighbour
    | Gpu
    | Alert
)
