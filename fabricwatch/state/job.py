"""What is known about one job. Its size depends on ranks, never on the length of the log."""

import zlib
from typing import Literal

from msgspec import Struct, field

from fabricwatch.events import (
    Channel,
    Collective,
    Communicator,
    Fault,
    GroupStatus,
    JobEnd,
    Liveness,
    Loss,
    NcclWarning,
    Setup,
    Timeout,
)
from fabricwatch.state.drift import Drift
from fabricwatch.state.latency import Latency
from fabricwatch.state.progress import Progress
from fabricwatch.verdict import Incident

WINDOW = 1024  # calls kept for comparison: NCCL's launch queue lets no rank run further ahead


class Member(Struct, gc=False):
    """One rank of a communicator."""

    process: str
    opened: Communicator | None = None  # its Init line; without it, counts of calls don't compare
    state: Literal["starting", "ready", "closed"] = "ready"
    calls: int = 0  # Send and Recv are counted apart, by peer
    sent: dict[int, int] = {}
    received: dict[int, int] = {}
    last: Collective | None = None


class Dispute(Struct):
    """The first position at which ranks called different things."""

    position: int
    first: Collective
    others: dict[int, Collective] = {}


class Group(Struct):
    """A communicator."""

    key: str
    nranks: int
    identity: Literal["printed", "guessed", "none"]
    nnodes: int = 0
    members: dict[int, Member] = {}
    window: list[Collective] = []  # the first call seen at each position from ``base``
    base: int = 0
    dispute: Dispute | None = None

    def disagree(self, position: int, rank: int, call: Collective) -> None:
        if self.dispute is None or position < self.dispute.position:
            self.dispute = Dispute(position, self.window[position - self.base])
        if position == self.dispute.position:
            self.dispute.others[rank] = call

    def forget_before(self, position: int) -> None:
        if position > self.base:
            del self.window[: position - self.base]
            self.base = position


class Process(Struct):
    host: str | None
    pid: int | None
    source: str
    rank: int | None = None
    world: int = 0  # the size of the communicator that gave the rank
    rank_is_stated: bool = False
    several_ranks: bool = False
    first: Communicator | None = None
    facts: dict[str, Setup] = {}
    channels: dict[str, Channel] = {}  # one for each kind of network leg
    comms: dict[str, tuple[str, int]] = {}  # group and rank in it, by address
    liveness: Liveness | None = None


class Noted(Struct):
    """A piece of evidence, with how far the job had come."""

    event: Fault | Timeout | GroupStatus | JobEnd | Liveness | NcclWarning
    order: int
    time: float  # 0 if unknown
    steps: int = 0  # step lines in its source so far
    calls: int = 0  # by its process so far
    read_at: float = 0.0  # the engine's time then, for evidence that has none
    repeats: int = 0  # RAS: later reports with the same count

    def following(self, earlier: "Noted") -> "Noted":
        """Counts a repeat if this is a later report of the same status, and keeps the time it began."""
        one, other = self.event, earlier.event
        if isinstance(one, GroupStatus) and isinstance(other, GroupStatus) and one.origin == "ras":
            copy = one.time is not None and one.time == other.time
            if one.enqueued is not None and one.enqueued == other.enqueued:
                self.time, self.repeats = earlier.time, earlier.repeats + self.repeats + (not copy)
        return self


class Source(Struct):
    steps: int = 0
    processes: set[str] = set()
    loss: Loss | None = None


class Slowdown(Struct):
    incident: Incident
    updated: float
    heavy_since: float | None = None
    critical: bool = False


class Job(Struct):
    key: int
    sources: dict[str, Source] = {}
    processes: dict[str, Process] = {}
    groups: dict[str, Group] = {}
    hosts: set[str] = set()
    world: str | None = None  # the largest group
    nnodes: int = 0
    progress: Progress = field(default_factory=Progress)
    latency: Latency = field(default_factory=Latency)
    drift: Drift = field(default_factory=Drift)
    drift_trainer: str | None = None
    retries: int | None = None
    faults: dict[str, Noted] = {}
    timeouts: dict[str, Noted] = {}
    statuses: dict[str, Noted] = {}
    warning: Noted | None = None  # the first with no signature since the job last moved
    end: Noted | None = None
    first_seen: float = 0.0
    last_seen: float = 0.0  # of anything but progress
    discovered: float = 0.0  # by a live watch
    out_of_sight: bool = False  # time went on without it in view
    stalled_at: float | None = None  # when the open stall passed its limit
    failure: Incident | None = None
    failure_since: float = 0.0  # when its cause or culprit last changed
    slowdowns: dict[str, Slowdown] = {}
    revision: int = 0  # goes up with any evidence that could change the verdict

    @property
    def size(self) -> int:
        return self.groups[self.world].nranks if self.world else 0

    @property
    def id(self) -> str:
        """The same on every node, where NCCL prints a communicator's id."""
        if self.world and self.groups[self.world].identity == "printed":
            return self.world
        return f"log-{zlib.crc32(min(self.sources, default='').encode(errors='replace')):08x}"

    @property
    def outcome(self) -> str | None:
        return self.end.event.outcome if self.end and isinstance(self.end.event, JobEnd) else None

    @property
    def last_words(self) -> str:
        return self.end.event.text if self.end and isinstance(self.end.event, JobEnd) else ""

    @property
    def is_alive(self) -> bool:
        return any(process.liveness and process.liveness.alive for process in self.processes.values())

    @property
    def last_active(self) -> float:
        return max(self.last_seen, self.progress.last)

    @property
    def few_steps(self) -> float:
        """For how long ranks can go on after one of them has stopped."""
        gaps = (pace.normal or 0 for pace in self.progress.signals.values())
        return max(10, 3 * (self.progress.step_seconds or max([self.latency.round_length, *gaps])))

    @property
    def spans_nodes(self) -> bool:
        return self.nnodes > 1 or len(self.hosts) > 1

    def rank_of(self, process: Process) -> int | None:
        """The global rank, unless the job's largest communicator is plainly not all of it."""
        if process.several_ranks:
            return None
        if process.rank_is_stated:
            return process.rank
        if process.world < self.size or not self.world:
            return None
        world = self.groups[self.world]
        complete = len(world.members) == world.nranks
        outside = complete and len(self.processes) >= 2 * world.nranks
        member = world.members.get(process.rank or 0)
        return (
            None if outside or not member or self.processes[member.process] is not process else process.rank
        )

    def calls_by(self, process: Process) -> int:
        return sum(self.groups[key].members[rank].calls for key, rank in process.comms.values())

    def devices(self, host: str | None, pid: int | None = None, exact: bool = False) -> list[str]:
        """The RDMA devices that a process, or else its host, sends through. ``exact`` allows no fallback."""
        processes = [p for p in self.processes.values() if p.host == host]
        listed = next((p.facts["rdma_devices"].value for p in processes if "rdma_devices" in p.facts), "")
        names = [entry.partition("/")[0] for entry in listed.split()]
        own = [p for p in processes if pid in (None, p.pid)]
        for pool in (own,) if exact else (own, processes):
            indexes = {channel.device_index or 0 for p in pool for channel in p.channels.values()}
            if indexes and max(indexes) < len(names):
                return sorted({names[index] for index in indexes})
        return [] if exact and len(names) > 1 else names

    def add_group(self, group: Group) -> None:
        self.groups[group.key] = group
        best = self.groups[self.world] if self.world else None
        if not best or (group.nranks, group.identity == "printed") > (
            best.nranks,
            best.identity == "printed",
        ):
            self.world = group.key

    def absorb(self, other: "Job") -> None:
        for name, source in other.sources.items():
            mine = self.sources.setdefault(name, source)
            mine.processes |= source.processes
        self.processes.update(other.processes)
        for group in other.groups.values():
            if group.key in self.groups:
                self.groups[group.key].members.update(group.members)
            else:
                self.add_group(group)
        self.hosts |= other.hosts
        self.nnodes = max(self.nnodes, other.nnodes)
        if other.progress.last_step and not self.progress.last_step:
            self.drift, self.drift_trainer = other.drift, other.drift_trainer
        self.progress.absorb(other.progress)
        self.latency.absorb(other.latency)
        self.faults.update(other.faults)
        self.warning = self.warning or other.warning
        self.timeouts.update(other.timeouts)
        for key, noted in other.statuses.items():
            both = sorted(filter(None, (self.statuses.get(key), noted)), key=lambda n: (n.time, n.order))
            self.statuses[key] = both[-1].following(both[0]) if both[1:] else noted
        ends = [end for end in (self.end, other.end) if end]
        self.end = min(ends, key=lambda end: end.order, default=None)
        self.first_seen = min(filter(None, (self.first_seen, other.first_seen)), default=0.0)
        self.last_seen = max(self.last_seen, other.last_seen)
        self.revision += 1
