"""The event stream: the one type that sources, the engine and sinks share.

Each event is a JSON object on the wire, told apart by ``kind``. Fields at their default are left out.
The names are a public format (docs/reference/events.md): add to them, never rename.
"""

import ipaddress
from functools import lru_cache
from typing import Literal

from msgspec import Struct, field

from fabricwatch.structs import often_set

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
    time: float | None  # The line's own stamp.
    host: str | None  # Cut at its first dot. An address stays whole, and a switch's events have none.
    source: str  # The file, ``<stdin>`` or a live source.
    line: int  # Counted from 1. It is 0 where the source has no lines.


@often_set
class Collective(Event, tag="collective"):
    """A COLL line: the call was queued, not finished."""

    pid: int | None
    op: str
    count: int  # The elements as passed to the call. For AllGather and ReduceScatter, one rank's share.
    datatype: str
    bytes: int | None  # The size of those elements.
    root: int  # The root, or for Send and Recv the peer.
    comm: str  # an address, which means something within one process only
    nranks: int | None
    comm_id: str | None = None
    rank: int | None = None


class Communicator(Event, tag="communicator"):
    """A change in one rank's communicator."""

    pid: int | None
    state: Literal["starting", "layout", "ready", "destroyed", "aborted"]  # What happened to it.
    comm: str
    comm_rank: int
    nranks: int
    comm_id: str | None = None
    nnodes: int | None = None
    gpu: int | None = None  # The GPU's index.
    bus_id: str | None = None
    parent: str | None = None  # For a split, the parent's address.
    split: str | None = None  # A split's ``COUNT/COLOUR``. With the parent, it is the split's identity.


class Setup(Event, tag="setup"):
    """One fact from NCCL's start-up, such as its version or the network it chose."""

    pid: int | None
    # ``version``, ``network``, ``provider`` (libfabric's), ``bootstrap`` and ``out_of_band`` (each
    # ``INTERFACE:ADDRESS``), ``rdma_devices`` (such as ``mlx5_0/RoCE mlx5_1/RoCE``), ``gpudirect_disabled`` (a
    # device), ``ring_gpudirect`` (0 or 1), ``ras`` (where it listens), ``ras_communicators`` (a row of a RAS
    # report with no error), ``rank`` (from torchrun or nccl-tests), or an ``NCCL_*`` or ``RCCL_*`` setting.
    name: str
    value: str  # At most 2,048 characters.


class Channel(Event, tag="channel"):
    """A connection between two ranks."""

    pid: int | None
    transport: str  # ``P2P``, ``SHM`` or ``NET/NAME``.
    sender: int  # The rank that sends.
    receiver: int  # The rank that receives.
    direction: str | None = None  # For a network leg, ``send`` or ``receive``.
    device_index: int | None = None  # Its network device.
    gpudirect: bool | None = None  # Whether it uses GPUDirect RDMA.


class NcclWarning(Event, tag="warning"):
    """One NCCL WARN line. Healthy jobs print many."""

    pid: int | None
    text: str
    location: str | None = None  # Its place in NCCL's source.


class Fault(Event, tag="fault"):
    """A line that matches a signature in ``parsers/``.

    An exception that no signature knows has the name ``exception``. A line that a logger calls an error becomes
    a ``logged_error`` if a launcher reports an exit code within 300 lines, with no step or other fault between.
    Source lines in a traceback, and messages that are quoted in a prompt or other dumped text, give no fault.
    """

    name: str  # The signature's name.
    text: str
    pid: int | None = None
    rank: int | None = None
    # The pattern's other groups. Tracebacks and aborts add the exception's ``type``, 300 characters of its
    # ``message``, the innermost ``frame`` outside installed packages, ``traceback`` if it ended one, and
    # ``uncaught`` if the process died of it. ``replaces`` is the line of an earlier fault that this one
    # supersedes, or its own line if it is repeated with a rank or frame that later lines showed.
    details: dict[str, str] | None = None


class Timeout(Event, tag="timeout"):
    """PyTorch's watchdog gave up on a collective. The rank that prints it was waiting."""

    rank: int | None
    group_rank: int | None
    seq: int | None  # PyTorch's number for the collective.
    op: str | None
    text: str
    numel_in: int | None = None  # The elements of its input.
    numel_out: int | None = None  # The elements of its output.
    waited: float | None = None  # How long before ``time`` it began.
    group: str | None = None  # PyTorch's name for the group, where the line gives one.


class Call(Struct, frozen=True, array_like=True):
    """One collective in a Flight Recorder dump or a probe's file."""

    seq: int
    op: str
    size: str  # shapes and types, or "" where ranks may rightly differ
    done: bool  # Whether it has finished.


class GroupStatus(Event, tag="group_status"):
    """How far one rank had come in one group, by a PyTorch message, a dump, a RAS report or its stack."""

    rank: int | None
    group: str  # PyTorch's name for the group, or for RAS the communicator's id. It is empty for a stack.
    group_rank: int | None
    enqueued: int | None  # The collectives queued, where the source has a count for this rank.
    completed: int | None  # The collectives finished.
    text: str  # The evidence. For a stack, where its main thread stands.
    # ``pytorch``, ``dump``, ``ras`` or ``stack``. It names the adapter that makes a position of it.
    origin: str = "pytorch"
    nranks: int | None = None
    pid: int | None = None
    calls: list[Call] | None = None  # A dump's entries.
    # A dump's unfinished entries, with Send and Recv. It is 1 for a stack that is waiting.
    unfinished: int = 0
    counts: dict[str, int] | None = None  # RAS's counts by operation.
    condition: Literal["unresponsive", "dead", "error"] | None = None  # What RAS says of the rank.
    # It was printed at a dump signal, which gives the default group's counts whichever group hung.
    signalled: bool = False


class CallCounts(Struct, array_like=True, gc=False):
    queued: int = 0  # Calls that the process has made.
    started: int = 0  # Those that began on the GPU.
    finished: int = 0  # Those that ended.


class Connection(Struct, array_like=True, gc=False):
    """One direction of one network connection. Its chunks go in order, so counts say where each one is."""

    peer: int  # The other end's rank in the communicator.
    sends: bool  # Whether this end sends.
    channel: int  # NCCL's channel.
    for_transfers: bool  # It serves Send and Recv, which have connections of their own.
    posted: int  # chunks that have a buffer
    ready: int  # Those that a sender's GPU has filled.
    passed: int  # Those that have left or arrived.
    done: int = 0  # Those that are over.
    bytes: int = 0  # Their size.
    gpu_seconds: float = 0.0  # The wait for its own GPU.
    credit_seconds: float = 0.0  # The wait for the receiver to ask for a chunk.
    wire_seconds: float = 0.0  # The wait for the network. A receiver's includes the wait for its sender.


class ProbedCommunicator(Struct, omit_defaults=True):
    comm_id: str
    comm_rank: int
    nranks: int
    nnodes: int
    closed: bool = False  # Whether it was destroyed or aborted.
    collectives: CallCounts = field(default_factory=CallCounts)  # Its collectives.
    sends: dict[int, CallCounts] = {}  # Its sends, by peer.
    receives: dict[int, CallCounts] = {}  # Its receives, by peer.
    calls: list[Call] = []  # The calls around the one that is running, once the process is at rest.
    connections: list[Connection] = []  # Its network connections.


class Probe(Event, tag="probe"):
    """All that the probe shows of one process at one moment. ``line`` counts the calls that it has timed."""

    pid: int
    file_id: int  # Tells this process's file from that of a namesake.
    moved_at: float  # when a call was last queued or finished, or a chunk last left or arrived
    communicators: list[ProbedCommunicator]  # Each of its communicators.
    # The process's state. It is ``alive`` where its pid is out of view.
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

    # A line was torn or folded by Ray, or a file was unreadable, cut or skipped.
    reason: Literal["torn", "folded", "unreadable", "truncated", "skipped"]
    text: str


class AllocatorRetries(Event, tag="allocator_retries"):
    """GPU allocations that had to be tried again."""

    count: int  # How many.
    cumulative: bool = False  # Whether that is all so far, and not only the new ones.


@often_set
class Step(Event, tag="step"):
    """A training step."""

    trainer: str  # Whose line it was.
    step: int | None = None
    total: int | None = None  # The steps that are planned.
    duration: float | None = None
    batch: float | None = None  # The step's samples or tokens.
    sequence_length: float | None = None  # The length of its samples.
    tokens: float | None = None  # The tokens so far.
    throughput: float | None = None  # samples or tokens a second


class Pause(Event):
    """An announced break in training."""

    state: Literal["begin", "end"]  # Whether it begins or ends.
    text: str
    step: int | None = None
    rank: int | None = None


class Checkpoint(Pause, tag="checkpoint"):
    """A save."""


class Evaluation(Pause, tag="evaluation"):
    """An evaluation."""


class Bar(Event, tag="bar"):
    """A progress bar that does not count training steps, as an evaluation or a rollout draws."""

    title: str  # The words before it.
    position: str  # as it is printed, such as "12/100"


class Serving(Event, tag="serving"):
    """An inference server's word that it is ready, or at work."""

    server: str  # The program.
    engine: str = ""  # Which engine, where it has several.
    # Those running and waiting. Left out unless the server would also say when there are none.
    requests: int | None = None
    tokens_per_second: float | None = None  # Its throughput.
    cache_percent: float | None = None  # How full its KV cache is.


class JobEnd(Event, tag="job_end"):
    """A line that says how a job, or a part of it, ended. It is evidence, and may be wrong."""

    outcome: Outcome  # How it ended.
    text: str
    reason: str | None = None  # in words, such as "Slurm's time limit"
    time_limit: bool = False  # Whether the job's time was up.
    workload: str | None = None  # the scheduler's name for the job, where the line gives it


class Liveness(Event, tag="process"):
    """A job's process was found alive on this host, has changed its state, or is gone."""

    pid: int
    alive: bool  # Whether it is there.
    state: ProcessState | None = None  # It is stopped, or writes over 1 MiB a second while its job is silent.


class Placement(Event, tag="placement"):
    """Where the processes that print ``host`` as their name run, and whose they are. It replaces the last one."""

    node: str | None = None  # the machine, where ``host`` is a pod's name
    pod: str | None = None  # The pod's name.
    namespace: str | None = None  # The pod's namespace.
    workload: str | None = None  # the scheduler's name for the job
    user: str | None = None  # The processes' owner.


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


@often_set
class Timing(Event, tag="timing"):
    """A finished collective. The duration includes waiting for late ranks."""

    pid: int  # The process, or 0 where the source has none.
    comm_id: str
    comm_rank: int
    nranks: int
    nnodes: int
    op: str
    # Counts from 0 for each communicator and operation. In traces and dumps it counts all operations.
    seq: int
    bytes: int
    duration: float  # The late rank has the shortest.
    # ``kernel_gpu``, ``kernel_cpu``, ``collective_cpu``, ``unknown``, ``trace``, ``trace_start`` (a trace's
    # first kernel), ``flight_recorder`` or ``deepspeed``.
    clock: str
    rank: int | None = None
    # The other end of a Send or Recv, or the rank's own ``comm_rank`` if the source names none.
    peer: int | None = None
    # The source records every call that takes time of its own, so a gap in ``seq`` took none.
    unsampled: bool = False


@often_set
class P2pTiming(Timing, tag="p2p_timing"):
    """A finished Send or Recv. Its ``seq`` does not compare between ranks."""


@often_set
class CallTiming(Timing, tag="call_timing"):
    """A call that a trainer timed on one rank. Its group is not known."""


class SlowCollective(Event, tag="slow_collective"):
    """One collective whose transfer time was above the limit set by its baseline."""

    comm_id: str
    op: str
    seq: int
    bytes: int
    duration: float  # Its transfer time.
    baseline: float  # The usual transfer time.


@often_set
class Benchmark(Event, tag="benchmark"):
    """A row of an nccl-tests table. The results of a row that was cut short are missing."""

    bytes: int
    count: int  # The elements.
    datatype: str
    op: str | None = None
    nranks: int | None = None
    duration: float | None = None  # Out of place, or the only result.
    bus_bandwidth: float | None = None  # bytes per second
    in_place_duration: float | None = None  # The time in place.
    in_place_bus_bandwidth: float | None = None  # The bus bandwidth in place.
    wrong: int | None = None  # The wrong elements in both halves.


class SweepNote(Event, tag="sweep"):
    """What is known of an nccl-tests run besides its rows: that it began, or that its launch failed."""

    op: str | None = None  # from the program's first lines
    hosts: list[str] | None = None  # The nodes that ``fabricwatch accept`` launched it on.
    failure: str | None = None  # how that launch ended, if not well


class Counter(Event, tag="counter"):
    """A running total of a NIC (``host`` and ``device``) or of a switch (``switch``; no host)."""

    name: str  # The canonical name.
    value: int | float  # The total, in base units.
    device: str | None = None  # the RDMA device; the netdev where only that is known
    switch: str | None = None
    port: str | None = None
    queue: str | None = None
    # For pause counters. It is ``rx`` when the neighbour pauses this port.
    direction: Literal["rx", "tx"] | None = None
    priority: str | None = None  # "0" to "7"; "link" for 802.3x pause; "all" for a sum of priorities
    wraps_at: int | None = None  # the modulus, where the counter is known to wrap
    sticks_at: int | None = None  # the value at which it stops counting


class Statistic(Event, tag="statistic"):
    """A saved value that has no canonical name, under its source's own. No rule uses it."""

    name: str  # The source's name for it.
    value: int | float  # As the source gave it.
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
    value: int | float  # The occupancy.
    switch: str
    port: str
    queue: str | None = None
    capacity: int | None = None  # The queue's size, where it is known.


class Histogram(Event, tag="histogram"):
    """A queue's occupancy over one interval, as the switch sampled it. The last bin is open-ended."""

    switch: str
    port: str
    queue: str | None
    bounds: list[float]  # The bins' bounds, in bytes.
    counts: list[int]  # The samples in each bin.


class Link(Event, tag="link"):
    """Facts about a NIC's port (``host`` and ``device``) or a switch's. Those not given are not known."""

    device: str | None = None
    switch: str | None = None
    port: str | None = None
    queue: str | None = None
    # Its state. Of a NIC's states only ACTIVE is up. EFA always says so, and a device that goes is not known.
    up: bool | None = None
    netdev: str | None = None  # Its network interface.
    address: str | None = None  # MAC, or the port's GUID on InfiniBand
    link_layer: str | None = None  # InfiniBand, Ethernet, Unknown
    stormed: bool | None = None  # the switch's PFC watchdog has this queue stopped
    speed: float | None = None  # bytes a second
    parent: str | None = None  # For an SR-IOV virtual function, the device of its physical port.
    # It has virtual functions that are out of view, as in other namespaces.
    lends_functions: bool | None = None


class Neighbour(Event, tag="neighbour"):
    """What is plugged into a switch's port. The two parts may come in separate events."""

    switch: str
    port: str
    remote_host: str | None = None  # The neighbour's name. One that has left is not reported as gone.
    remote_port: str | None = None  # a netdev, an RDMA device or a MAC address


class Gpu(Event, tag="gpu"):
    """Facts about one GPU. Those not given are not known."""

    index: int  # The GPU's index.
    bus_id: str | None = None  # as NCCL prints it
    utilisation: float | None = None  # From 0 to 1.
    throttled: list[str] | None = None  # thermal, power_brake, hardware, power_cap; empty if it is not
    memory_used: int | None = None  # In bytes.
    memory_total: int | None = None  # In bytes.
    temperature: float | None = None  # In degrees Celsius.
    xid: int | None = None  # the latest; 0 for none


class Alert(Event, tag="alert"):
    """Sent when an alert fires, when its severity rises and when it resolves."""

    name: str  # The alert's name, which is also that of its runbook.
    severity: Severity  # The highest that it has reached.
    labels: dict[str, str]  # With the name, its identity.
    summary: str
    value: float  # What was measured.
    fired_at: float | None  # When the limit was passed. It is null if the input has no times at all.
    resolved_at: float | None  # When that ended.
    state: Literal["firing", "resolved"]  # Whether it still fires.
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
