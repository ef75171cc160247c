"""Sorts processes and sources into jobs, and keeps restart attempts apart.

Processes belong together if they share a communicator or an output stream. A stream outlives a job, so
a new process that takes a place already taken starts the next attempt. Sources that name no process
(a trainer's log, a dump) begin as jobs of their own, and ``adoption`` finds them their real one.
"""

from dataclasses import dataclass
from hashlib import blake2b
from typing import Literal

from fabricwatch.events import Collective, Communicator, Event, JobEnd, Timing
from fabricwatch.state.job import Group, Job, Member, Noted, Process, Source
from fabricwatch.state.latency import Lane

MAX_JOBS = 20_000
MAX_COMMS = 1024  # of one process; closed ones make room


@dataclass(slots=True)
class Slot:
    job: Job
    process: Process
    group: Group
    rank: int
    member: Member


def process_key(host: str | None, pid: int | None) -> str:
    return f"{host}:{pid}"


class Jobs:
    """Indexes over the stored jobs."""

    def __init__(self, jobs: dict[int, Job]) -> None:
        self.all = jobs
        self.slots: dict[tuple[str, str | None, int | None, str], Slot] = {}
        self.lanes: dict[tuple[object, ...], tuple[Job, Process, Lane]] = {}
        self.unadopted = True
        self._devices: dict[tuple[int, str], tuple[int, set[str]]] = {}
        self._by_source: dict[str, Job] = {}
        self._by_process: dict[str, Job] = {}
        self._by_group: dict[str, Job] = {}
        self._places: dict[int, dict[tuple[int, int], Process]] = {}
        self._next = max(jobs, default=0) + 1
        for job in jobs.values():
            self._index(job, job)

    def _forget(self) -> None:
        self.slots.clear()
        self.lanes.clear()
        self._devices.clear()

    def devices(self, job: Job, host: str) -> set[str]:
        """The RDMA devices that the job chose on a host. Asked for with every sample of traffic."""
        revision, names = self._devices.get((job.key, host), (-1, set()))
        if revision != job.revision:
            names = {name for merged in job.devices(host) for name in merged.split("+")}
            self._devices[job.key, host] = job.revision, names
        return names

    def _index(self, parts: Job, job: Job) -> None:
        for index, keys in (
            (self._by_source, parts.sources),
            (self._by_process, parts.processes),
            (self._by_group, parts.groups),
        ):
            for key in keys:
                if parts is job or index.get(key) is parts:
                    index[key] = job
        places = self._places.setdefault(job.key, {})
        for process in parts.processes.values():
            if process.first:
                places.setdefault((process.first.comm_rank, process.first.nranks), process)

    def start(self, source: str) -> Job:
        if len(self.all) >= MAX_JOBS:
            self.remove(next(iter(self.all.values())))
        job = self.all[self._next] = self._by_source[source] = Job(self._next, {source: Source()})
        self._next += 1
        self.unadopted = True
        return job

    def remove(self, job: Job) -> None:
        del self.all[job.key]
        self._places.pop(job.key, None)
        for index, keys in (
            (self._by_source, job.sources),
            (self._by_process, job.processes),
            (self._by_group, job.groups),
        ):
            for key in keys:
                if index.get(key) is job:
                    del index[key]
        self._forget()

    def merge(self, one: Job, other: Job) -> Job:
        if one is other:
            return one
        kept, gone = sorted((one, other), key=lambda job: (-len(job.processes), job.key))
        kept.absorb(gone)
        self._index(gone, kept)
        self.remove(gone)
        return kept

    def of_source(self, source: str) -> Job:
        return self._by_source.get(source) or self.start(source)

    def find(self, source: str) -> Job | None:
        return self._by_source.get(source)

    def assign(self, source: str, job: Job) -> None:
        self._by_source[source] = job
        job.sources.setdefault(source, Source())

    def of_group(self, key: str) -> Job | None:
        return self._by_group.get(key)

    def of_event(self, event: Event, pid: int | None) -> tuple[Job, Process | None]:
        """For evidence: it names a process only if one is known already."""
        job = self.of_source(event.source)
        return job, job.processes.get(process_key(event.host, pid))

    def process(self, event: Event, pid: int | None) -> tuple[Job, Process]:
        key, source = process_key(event.host, pid), event.source
        own = self._by_source.get(source)
        job = own if own and key in own.processes else self._by_process.get(key)
        # torchrun names its ranks' hosts and pids only after it has reported the failure.
        afterword = own is not None and own.outcome == "failed" and getattr(event, "name", "") == "rank"
        if job is None or event.host is None:
            job = own if own and (not own.end or afterword or event.host is None) else self.start(source)
            if key not in job.processes:
                self._add(job, key, Process(event.host, pid, source))
        elif own and own is not job and not own.processes and (not own.end or afterword):
            job = self.merge(job, own)
        self._by_source.setdefault(source, job)
        job.sources.setdefault(source, Source()).processes.add(key)
        return job, job.processes[key]

    def _add(self, job: Job, key: str, process: Process) -> None:
        job.processes[key] = process
        job.sources.setdefault(process.source, Source()).processes.add(key)
        self._by_process[key] = job
        self.unadopted = True
        if process.host:
            job.hosts.add(process.host)

    def restart(self, old: Job, process: Process, event: Event) -> tuple[Job, Process]:
        """The same host and pid again, as in a container. Returns the new process."""
        job = self._next_attempt(old, event)
        fresh = Process(process.host, process.pid, event.source)
        self._add(job, process_key(process.host, process.pid), fresh)
        self._forget()
        return job, fresh

    def _next_attempt(self, old: Job, event: Event) -> Job:
        time = event.observed or event.time or 0.0
        if not old.end and (time or event.source in old.sources):
            ending = JobEnd(
                event.time, event.host, event.source, event.line, "exited", "a new attempt starts"
            )
            old.end = Noted(ending, 1 << 62, time)
            old.revision += 1
        current = self._by_source.get(event.source)
        return current if current and current is not old and not current.end else self.start(event.source)

    def _move(self, process: Process, old: Job, new: Job) -> Job:
        key = process_key(process.host, process.pid)
        del old.processes[key]
        for source in old.sources.values():
            source.processes.discard(key)
        old.hosts = {p.host for p in old.processes.values() if p.host}
        self._add(new, key, process)
        return new

    def communicator(self, event: Communicator) -> Slot | None:
        job, process = self.process(event, event.pid)
        slot = self._slot(job, process, event.comm)
        if event.state not in ("starting", "ready"):
            return slot
        if slot and event.state == "ready" and slot.member.state == "starting":
            return slot
        key, identity = self._group_key(job, process, event)
        if not process.comms and process.first is None:
            process.first = event
            job = self._settle(job, process, key, event)
            self._places.setdefault(job.key, {}).setdefault((event.comm_rank, event.nranks), process)
        slot = self._join(job, process, event.comm, key, identity, event.comm_rank, event.nranks)
        slot.member.opened = event
        self.slots.pop((event.source, event.host, event.pid, event.comm), None)
        return slot

    def _settle(self, job: Job, process: Process, key: str, event: Communicator) -> Job:
        """A process's first communicator shows whether it belongs to the attempt that it was put in."""
        current = self._by_source.get(event.source, job)
        if current is not job and current.key > job.key and key not in job.groups:
            return self._move(process, job, current)
        rival = self._places.get(job.key, {}).get((event.comm_rank, event.nranks))
        if not rival or not rival.first:
            return job
        if key in job.groups and event.comm_rank not in job.groups[key].members:
            return job
        same_gpu = rival.host == process.host and rival.first.gpu == event.gpu
        if same_gpu or job.timeouts or job.progress.last_step:
            return self._move(process, job, self._next_attempt(job, event))
        return job

    def _group_key(
        self, job: Job, process: Process, event: Communicator
    ) -> tuple[str, Literal["printed", "guessed", "none"]]:
        if event.comm_id:
            return event.comm_id, "printed"
        parent = process.comms.get(event.parent or "")
        if parent and job.groups[parent[0]].identity == "printed":
            # The same inputs as NCCL's own hash, which these versions don't print.
            return "split-" + blake2b(
                f"{parent[0]}/{event.split}".encode(), digest_size=8
            ).hexdigest(), "printed"
        if all(job.groups[key].nranks < event.nranks for key, _ in process.comms.values()):
            return f"size-{event.nranks}", "guessed"
        return f"{process_key(process.host, process.pid)}/{event.comm}", "none"

    def _join(
        self, job: Job, process: Process, address: str, key: str,
        identity: Literal["printed", "guessed", "none"], rank: int, nranks: int,
    ) -> Slot:  # fmt: skip
        name = process_key(process.host, process.pid)
        self._make_room(job, process)
        base, ordinal = key, 1
        # An id can repeat within a job. Every rank then meets the repeats in the same order.
        while key in job.groups and (job.groups[key].nranks != nranks or rank in job.groups[key].members):
            member = job.groups[key].members.get(rank)
            if member and member.process == name and (member.opened is None or address == base):
                process.comms[address] = key, rank
                return Slot(job, process, job.groups[key], rank, member)
            ordinal += 1
            key = f"{base}-{ordinal}"
        owner = self._by_group.get(key) if key not in job.groups else job
        theirs = owner.groups[key] if owner else None
        free = theirs is not None and theirs.nranks == nranks and rank not in theirs.members
        if owner and free and (owner is job or name not in owner.processes):
            job = self.merge(job, owner)
        elif key not in job.groups:
            job.add_group(Group(key, nranks, identity))
            self._by_group[key] = job
        group = job.groups[key]
        taken = any(known == key for known, _ in process.comms.values())
        process.several_ranks |= taken
        member = group.members[rank] = Member(name)
        process.comms[address] = key, rank
        if nranks > process.world and not process.rank_is_stated:
            process.rank, process.world = rank, nranks
        job.revision += 1
        return Slot(job, process, group, rank, member)

    def _make_room(self, job: Job, process: Process) -> None:
        if len(process.comms) < MAX_COMMS:
            return
        for address, (key, rank) in list(process.comms.items())[1 : MAX_COMMS // 2]:
            if key != job.world and (group := job.groups.get(key)):
                del process.comms[address]
                group.members.pop(rank, None)
                if not group.members:
                    del job.groups[key]
                    self._by_group.pop(key, None)
        self._forget()

    def _slot(self, job: Job, process: Process, address: str) -> Slot | None:
        key, rank = process.comms.get(address, ("", 0))
        group = job.groups.get(key)
        return (
            Slot(job, process, group, rank, group.members[rank]) if group and rank in group.members else None
        )

    def caller(self, event: Collective | Timing) -> Slot:
        """Also where the reader missed the Init line."""
        address = event.comm_id if isinstance(event, Timing) else event.comm
        job, process = self.process(event, event.pid)
        if (slot := self._slot(job, process, address)) is None:
            if isinstance(event, Timing):
                slot = self._join(job, process, address, address, "printed", event.comm_rank, event.nranks)
                slot.group.nnodes = event.nnodes
                slot.job.nnodes = max(slot.job.nnodes, event.nnodes)
            else:
                self._make_room(job, process)
                key = f"{process_key(event.host, event.pid)}/{address}"
                group = job.groups[key] = Group(key, event.nranks or 0, "none")
                member = group.members[0] = Member(process_key(event.host, event.pid))
                process.comms[address] = key, 0
                slot = Slot(job, process, group, 0, member)
        self.slots[event.source, event.host, event.pid, address] = slot
        return slot
