"""What is known about one job. Its size depends on ranks, never on the length of the log."""

import zlib

from msgspec import Struct, field

from fabricwatch.events import (
    Fault,
    GroupStatus,
    JobEnd,
    Liveness,
    Loss,
    NcclWarning,
    Placement,
    Timeout,
)
from fabricwatch.parsing.job.faults import reworded
from fabricwatch.state.drift import Drift
from fabricwatch.state.groups import Group
from fabricwatch.state.latency import Latency
from fabricwatch.state.processes import Process, devices_of
from fabricwatch.state.progress import Progress
from fabricwatch.state.silence import Excuse
from fabricwatch.state.step_times import StepTimes
from fabricwatch.state.timesheet import Timesheet
from fabricwatch.structs import often_set
from fabricwatch.verdict import Incident

MAX_ENDS = 8
OLD_POLL = 30  # seconds
FEW_STEPS, LEAST_FEW_SECONDS = 3, 10
# The texts of the ends that no line states. They are stored, so they must not change.
CLOSED = "every rank closed its communicator"
GONE = "the job's processes are gone"
RESTARTED = "a new attempt starts"


def few_steps(step: float) -> float:
    """Returns the seconds for which ranks with steps of this length can go on after one of them has stopped."""
    return max(LEAST_FEW_SECONDS, FEW_STEPS * step)


@often_set
class Recorded(Struct):
    """A line that may matter to the verdict, with how far the job had come when it was read."""

    event: Fault | Timeout | GroupStatus | JobEnd | Liveness | NcclWarning
    order: int
    time: float  # 0 if unknown
    steps: int = 0  # step lines in its source so far
    calls: int = 0  # by its process so far
    read_at: float = 0.0  # the engine's time then, for evidence that has none
    repeats: int = 0  # later reports or lines that said the same
    last_line: int = 0  # of those repeats

    def repeat(self, later: Fault) -> None:
        """Counts a fault that says the same. If it only completes this one's message, it gives its words."""
        first, details = self.event, later.details or {}
        if isinstance(first, Fault) and details.get("replaces") == str(first.line) and "message" in details:
            self.event = reworded(first, details["message"])
        else:
            self.repeats, self.last_line = self.repeats + 1, later.line

    def following(self, earlier: "Recorded") -> "Recorded":
        """Counts a repeat if this is a later report of the same status, and keeps the time it began."""
        one, other = self.event, earlier.event
        if isinstance(one, GroupStatus) and isinstance(other, GroupStatus):
            is_copy = one.time is not None and one.time == other.time
            if (one.text == other.text) if one.enqueued is None else (one.enqueued == other.enqueued):
                self.time, self.repeats = earlier.time, earlier.repeats + self.repeats + (not is_copy)
        return self


@often_set
class Source(Struct):
    steps: int = 0
    processes: set[str] = set()
    loss: Loss | None = None
    lines: int = 0  # known once a saved file has been read to its end


class Slowdown(Struct):
    incident: Incident
    updated: float
    heavy_since: float | None = None
    critical: bool = False
    usual_step: float | None = None  # before it began


class LastArrivals(Struct, array_like=True):
    """How often a rank came last, of the calls that were timed on all their ranks."""

    calls: int = 0
    by_chance: float = 0.0  # the times to expect
    times: int = 0
    seconds: float = 0.0  # after the rank before it


class Ranked(Struct, omit_defaults=True):
    """What is known from timings that name a global rank and no process. ``state.ranked`` says why it is apart."""

    processes: dict[str, Process] = {}
    groups: dict[str, Group] = {}
    time: float = 0.0  # of the latest
    step: float | None = None
    open_calls: dict[str, dict[str, float]] = {}  # each rank's duration
    arrivals: dict[str, LastArrivals] = {}

    def absorb(self, other: "Ranked") -> None:
        self.processes, self.groups = other.processes | self.processes, other.groups | self.groups
        self.open_calls, self.arrivals = other.open_calls | self.open_calls, other.arrivals | self.arrivals
        self.time, self.step = max(self.time, other.time), self.step or other.step


@often_set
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
    faults: dict[str, Recorded] = {}
    timeouts: dict[str, Recorded] = {}
    statuses: dict[str, Recorded] = {}
    warning: Recorded | None = None  # the first with no signature since the job last moved
    end: Recorded | None = None  # what first said that it is over
    first_seen: float = 0.0
    last_seen: float = 0.0  # of anything but progress
    discovered: float = 0.0  # by a live watch
    out_of_sight: bool = False  # time went on without it in view
    stalled_at: float | None = None  # when the open stall passed its limit
    failure: Incident | None = None
    failure_since: float = 0.0  # when its cause or culprit last changed
    slowdowns: dict[str, Slowdown] = {}
    revision: int = 0  # goes up with any evidence that could change the verdict
    later_ends: list[Recorded] = []  # those that said something else
    other_failures: list[Incident] = []  # that are independent of the main one
    workload: str | None = None  # its scheduler's id for it
    placements: dict[str, Placement] = {}  # by the host name that its processes print
    step_times: StepTimes = field(default_factory=StepTimes)
    ranked: Ranked = field(default_factory=Ranked)
    timesheet: Timesheet = field(default_factory=Timesheet)
    excuse: Excuse | None = None  # what explains its present silence
    is_suspended: bool = False  # all of its processes that are in view are stopped
    moves_after_end: int = 0
    rests_at: int = -1  # the revision at which a live view found that only news of it could raise an alert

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
    def every_end(self) -> list[Recorded]:
        return [self.end, *self.later_ends] if self.end else []

    @property
    def outcomes(self) -> set[str]:
        """What its end markers claim. ``Course`` decides which of them holds."""
        return {end.event.outcome for end in self.every_end if isinstance(end.event, JobEnd)}

    @property
    def has_only_closed(self) -> bool:
        """Whether its ranks closed their communicators and no more, after which a next stage can open new ones."""
        return self.outcomes == {"exited"} and getattr(self.end and self.end.event, "text", "") == CLOSED

    @property
    def is_at_rest(self) -> bool:
        return self.rests_at == self.revision

    @property
    def may_go_on(self) -> bool:
        """Whether its end may be only that of one stage of a script."""
        return self.outcomes == {"completed"} or self.has_only_closed

    def note_states(self, time: float) -> None:
        """Works out whether the job is suspended, after one of its processes has changed its state."""
        was_suspended = self.is_suspended
        self.is_suspended = {p.state for p in self.processes.values() if p.is_alive} == {"stopped"}
        if was_suspended and not self.is_suspended:
            self.progress.resume(time)

    def reopen(self) -> None:
        """Takes back the job's end, since a later stage has followed it."""
        self.end, self.later_ends, self.moves_after_end = None, [], 0
        self.progress.finishing = False
        self.revision += 1

    @property
    def failures(self) -> list[Incident]:
        return [self.failure, *self.other_failures] if self.failure else []

    def add_end(self, end: Recorded) -> None:
        """Keeps the first marker of each kind. One that states an outcome replaces one that does not."""
        ends = sorted((*self.every_end, end), key=lambda each: each.order)
        kinds = {
            (each.event.outcome, each.event.reason): each
            for each in reversed(ends)
            if isinstance(each.event, JobEnd)
        }
        stated = [each for (outcome, _), each in kinds.items() if outcome != "exited"] or ends[:1]
        self.end, *self.later_ends = sorted(stated, key=lambda each: each.order)[:MAX_ENDS]

    @property
    def is_polled(self) -> bool:
        """Whether a live RAS server has answered for it."""
        return any(
            isinstance(line.event, GroupStatus)
            and line.event.pid
            and line.event.observed
            and line.event.enqueued is not None
            for line in self.statuses.values()
        )

    @property
    def is_alive(self) -> bool:
        return any(process.is_alive for process in self.processes.values())

    @property
    def last_active(self) -> float:
        return max(self.last_seen, self.progress.last, self.progress.served_at)

    @property
    def normal_gap(self) -> float:
        """The longest time that normally passes between two signs of progress. 0 if it is not known."""
        return max(
            [self.progress.step_seconds or 0, *(pace.normal or 0 for pace in self.progress.signals.values())]
        )

    @property
    def timed_groups(self) -> dict[str, str]:
        """The key of each communicator with timings, by the id in its records. Inspector shortens that."""
        keys = {comm: comm for comm in self.latency.shapes}
        for process in self.processes.values() if keys else ():
            keys |= {address: key for address, (key, _) in process.comms.items() if address in keys}
        return keys

    @property
    def few_steps(self) -> float:
        return few_steps(self.progress.step_seconds or max(self.latency.round_length, self.normal_gap))

    @property
    def spans_nodes(self) -> bool:
        return self.nnodes > 1 or len(self.hosts) > 1

    def rank_of(self, process: Process) -> int | None:
        """Returns the global rank, unless the job's largest communicator is plainly not all of it."""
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

    def timed(self, name: str) -> Process:
        """Finds the process behind a name in the timings. For a bare rank, NCCL's lines may say which it is."""
        if not (bare := self.ranked.processes.get(name)):
            return self.processes[name.partition("/")[0]]
        member = self.groups[self.world].members.get(bare.rank or 0) if self.world else None
        known = self.processes.get(member.process) if member else None
        return known if known and self.rank_of(known) == bare.rank else bare

    def calls_by(self, process: Process) -> int:
        return sum(self.groups[key].members[rank].calls for key, rank in {*process.comms.values()})

    def lines_by(self, process: Process) -> int:
        """Counts a process's COLL lines, Send and Recv included."""
        members = (self.groups[key].members[rank] for key, rank in {*process.comms.values()})
        return sum(m.calls + sum(m.sent.values()) + sum(m.received.values()) for m in members)

    @property
    def nodes(self) -> dict[str, str]:
        """The node of each pod, by the name that the pod prints."""
        return {host: placed.node for host, placed in self.placements.items() if placed.node}

    def hosts_on(self, node: str | None) -> list[str]:
        """Returns the names that the job's processes on a node print: its own, and those of its pods."""
        pods = [host for host, placed in self.placements.items() if node and placed.node == node != host]
        return [node, *pods] if node and node in self.hosts else pods

    def devices(self, host: str | None, pid: int | None = None, exact: bool = False) -> list[str]:
        return devices_of(
            [process for process in self.processes.values() if process.host == host], pid, exact
        )

    def add_group(self, group: Group) -> None:
        self.groups[group.key] = group
        best = self.groups[self.world] if self.world else None
        if not best or (group.nranks, group.identity == "printed") > (
            best.nranks,
            best.identity == "printed",
        ):
            self.world = group.key

    def forget_groups(self, keys: set[str]) -> None:
        for key in keys:
            del self.groups[key]
        for process in self.processes.values():
            process.comms = {
                address: place for address, place in process.comms.items() if place[0] not in keys
            }
        self.latency.forget(keys)

    def forget_old_polls(self) -> None:
        """Lets go of what a live RAS server said about communicators that its latest answer no longer lists."""
        polls = {key: line.event.observed for key, line in self.statuses.items() if key.startswith("ras|")}
        latest = max(filter(None, polls.values()), default=0)
        for key in (key for key, observed in polls.items() if observed and observed < latest - OLD_POLL):
            del self.statuses[key]

    def shift(self, delta: float) -> None:
        """Follows a jump of the clock. A time of 0 is unknown, and stays so."""
        self.progress.shift(delta)
        self.timesheet.shift(delta)
        self.last_seen += delta
        self.discovered += delta
        self.failure_since += delta
        for line in (
            *self.faults.values(),
            *self.timeouts.values(),
            *self.statuses.values(),
            *self.every_end,
        ):
            line.time += delta if line.time else 0

    def absorb(self, other: "Job") -> None:
        """Takes in what is known of another job, which has turned out to be the same one."""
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
        self.timesheet = self.timesheet.fuller(other.timesheet)
        self.latency.absorb(other.latency)
        self.step_times.absorb(other.step_times)
        self.ranked.absorb(other.ranked)
        self.faults.update(other.faults)
        self.warning = self.warning or other.warning
        self.timeouts.update(other.timeouts)
        for key, noted in other.statuses.items():
            both = sorted(filter(None, (self.statuses.get(key), noted)), key=lambda n: (n.time, n.order))
            self.statuses[key] = both[-1].following(both[0]) if both[1:] else noted
        for end in other.every_end:
            self.add_end(end)
        self.workload = self.workload or other.workload
        self.placements |= other.placements
        self.first_seen = min(filter(None, (self.first_seen, other.first_seen)), default=0.0)
        self.last_seen = max(self.last_seen, other.last_seen)
        self.revision += 1
