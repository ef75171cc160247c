"""Sorts processes and sources into jobs, and keeps restart attempts and namesakes apart.

Processes belong together if they share a communicator or an output stream. A stream outlives a job, so a new
process that takes a place already taken starts the next attempt.

A process writes its start-up lines to one stream. So the same host and pid starting up in another stream is
either a namesake, as in two containers, or a copy of the log, which the same Init line then shows.

Sources that name no process (a trainer's log, a dump) begin as jobs of their own, and ``adoption`` finds them
their real one.
"""

import re
from dataclasses import dataclass
from hashlib import blake2b
from typing import Literal

from fabricwatch.events import Collective, Communicator, Event, JobEnd, Timing
from fabricwatch.state import naming
from fabricwatch.state.call_order import MAX_MEMBER
from fabricwatch.state.groups import Group, Member
from fabricwatch.state.job import RESTARTED, Job, Recorded, Source
from fabricwatch.state.latency import Destination
from fabricwatch.state.processes import Process

SHORT_ID = len("0x") + 14  # Inspector prints no more of a communicator's id
MAX_JOBS = 20_000
MAX_COMMS = 1024  # of one process; closed ones make room
KEPT_CLOSED = 32  # communicators that a job keeps once it has gone on to make others

_FULL_ID = re.compile("0x[0-9a-f]{15,16}")


@dataclass(slots=True)
class Membership:
    """One process's place in one communicator."""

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
        self.active = dict(jobs)  # all but those that are long over, and of which nothing new was heard
        self.memberships: dict[tuple[str, str | None, int | None, str], Membership] = {}
        self.destinations: dict[tuple[object, ...], tuple[Job, Process, Destination]] = {}
        self.unadopted = True
        self.families: dict[str, int] = {}  # by source; see ``are_strangers``
        self._devices: dict[tuple[int, str], tuple[int, set[str]]] = {}
        self._by_source: dict[str, Job] = {}
        self._by_process: dict[str, Job] = {}
        self._by_group: dict[str, Job] = {}
        self._full_ids: dict[str, str] = {}  # by the part that Inspector prints
        self._places: dict[int, dict[tuple[int, int], Process]] = {}
        self._sweep_at: dict[
            int, int
        ] = {}  # by job: at how many communicators the closed ones are next let go
        self._next = max(jobs, default=0) + 1
        for job in jobs.values():
            self._index(job, job)
            job.workload = job.workload or next(filter(None, map(naming.slurm_workload, job.sources)), None)

    def _forget(self) -> None:
        self.memberships.clear()
        self.destinations.clear()
        self._devices.clear()

    def are_strangers(self, one: Job, other: Job) -> bool:
        """Says whether both have output of their own in a folder of many jobs, with names that do not match."""
        mine, theirs = (
            {self.families[source]: source for source in job.sources if source in self.families}
            for job in (one, other)
        )
        if not (mine and theirs and mine.keys().isdisjoint(theirs)):
            return False
        return not naming.are_parts(min(mine.values()), min(theirs.values()))

    def devices(self, job: Job, host: str) -> set[str]:
        """Returns the RDMA devices that the job chose on a host. Cached, since every sample of traffic asks."""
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
        self._full_ids |= {key[:SHORT_ID]: key for key in parts.groups if _FULL_ID.fullmatch(key)}
        places = self._places.setdefault(job.key, {})
        for process in parts.processes.values():
            if process.first:
                places.setdefault((process.first.comm_rank, process.first.nranks), process)

    def start(self, source: str) -> Job:
        if len(self.all) >= MAX_JOBS:
            self.remove(next(iter(self.all.values())))
        job = self.all[self._next] = self._by_source[source] = Job(self._next, {source: Source()})
        self.active[job.key], job.workload = job, naming.slurm_workload(source)
        self._next += 1
        self.unadopted = True
        return job

    def remove(self, job: Job) -> None:
        del self.all[job.key]
        self.active.pop(job.key, None)
        self._places.pop(job.key, None)
        self._sweep_at.pop(job.key, None)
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
        self.active[kept.key] = kept
        self._index(gone, kept)
        self.remove(gone)
        return kept

    def of_source(self, source: str) -> Job:
        return self._by_source.get(source) or self.start(source)

    def find(self, source: str) -> Job | None:
        return self._by_source.get(source)

    def has_successor(self, job: Job) -> bool:
        """Says whether the job has ended, and another has started since."""
        end = job.end and (job.end.time or job.end.read_at)
        return bool(end) and any(
            other.first_seen > (end or 0) and other.processes for other in self.active.values()
        )

    def assign(self, source: str, job: Job) -> None:
        self._by_source[source] = job
        job.sources.setdefault(source, Source())

    def of_group(self, key: str) -> Job | None:
        return self._by_group.get(key) or self._by_group.get(key[:SHORT_ID])

    def of_event(self, event: Event, pid: int | None) -> tuple[Job, Process | None]:
        """Returns the job of an error's line, and its process if that is known already."""
        job = self.of_source(event.source)
        return job, job.processes.get(process_key(event.host, pid))

    def process(self, event: Event, pid: int | None, is_afterword: bool = False) -> tuple[Job, Process]:
        """Finds or adds the process that wrote a line. An afterword is a line that can follow its job's end."""
        key, source = process_key(event.host, pid), event.source
        own = self._by_source.get(source)
        # Nearly every line is from a process that has written to its source before.
        if own and (view := own.sources.get(source)) and key in view.processes and key in own.processes:
            return own, own.processes[key]
        job = own if own and key in own.processes else self._by_process.get(key)
        is_open = own is not None and (not own.end or is_afterword)
        if job is None or event.host is None or (job is not own and _are_other_workloads(job, own, source)):
            job = own if own and (is_open or event.host is None) else self.start(source)
            if key not in job.processes:
                self._add(job, key, Process(event.host, pid, source))
        elif own and own is not job and not own.processes and is_open:
            job = self.merge(job, own)
        self._by_source.setdefault(source, job)
        job.sources.setdefault(source, Source()).processes.add(key)
        return job, job.processes[key]

    def starting(self, event: Event, pid: int | None) -> tuple[Job, Process]:
        """Finds or adds the process that wrote one of NCCL's start-up lines."""
        key, source = process_key(event.host, pid), event.source
        own, other = self._by_source.get(source), self._by_process.get(key)
        log = other.processes[key].log if other and not (own and key in own.processes) else None
        if other and log and event.host and other is not own and naming.stem(log) != naming.stem(source):
            if naming.is_restart(log, source):
                self._end_attempt(other, event)
            self._add(
                own if own and not own.end else self.start(source), key, Process(event.host, pid, source)
            )
        job, process = self.process(event, pid)
        process.log = process.log or source
        return job, process

    def _add(self, job: Job, key: str, process: Process) -> None:
        job.processes[key] = process
        job.sources.setdefault(process.source, Source()).processes.add(key)
        self._by_process[key] = job
        self.unadopted = True
        if process.host:
            job.hosts.add(process.host)

    def restart(self, old: Job, process: Process, event: Event) -> tuple[Job, Process]:
        """Starts the next attempt with the same host and pid again, as in a container."""
        job = self._next_attempt(old, event)
        fresh = Process(process.host, process.pid, event.source, log=event.source)
        self._add(job, process_key(process.host, process.pid), fresh)
        self._forget()
        return job, fresh

    def _end_attempt(self, old: Job, event: Event) -> None:
        if not old.end:
            ending = JobEnd(
                event.time, event.host, event.source, event.line, "exited", RESTARTED, reason="a restart"
            )
            last = max((line.order for line in (*old.faults.values(), *old.timeouts.values())), default=0)
            old.end = Recorded(ending, last + 1, event.observed or event.time or 0.0)
            old.revision += 1

    def _next_attempt(self, old: Job, event: Event) -> Job:
        if event.observed or event.time or event.source in old.sources:
            self._end_attempt(old, event)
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

    def communicator(self, event: Communicator) -> Membership | None:
        """Records an Init, Destroy or Abort line. Returns None if it says nothing new."""
        opens = event.state in ("starting", "ready")
        if opens:
            self._notice_copy(event)
        job, process = self.starting(event, event.pid) if opens else self.process(event, event.pid)
        found = self._membership(job, process, event.comm)
        if not opens or (found and event.state == "ready" and found.member.state == "starting"):
            return found
        if found and process.copies and _is_same_line(found.member.opened, event, exactly=False):
            return None
        if len(job.groups) >= self._sweep_at.get(job.key, 2 * KEPT_CLOSED):
            self.forget_closed(job)
        key, identity = self._group_key(job, process, event)
        if not process.comms and process.first is None:
            process.first = event
            job = self._settle(job, process, key, event)
            self._places.setdefault(job.key, {}).setdefault((event.comm_rank, event.nranks), process)
        found = self._join(job, process, event.comm, key, identity, event.comm_rank, event.nranks)
        found.member.opened = event
        self.memberships.pop((event.source, event.host, event.pid, event.comm), None)
        return found

    def _notice_copy(self, event: Communicator) -> None:
        """Joins a source to a job if it repeats one of that job's Init lines, so that its calls count once."""
        job = self._by_group.get(event.comm_id or f"size-{event.nranks}")
        group = job.groups.get(event.comm_id or f"size-{event.nranks}") if job else None
        member = group.members.get(event.comm_rank) if group else None
        if not (job and member and member.opened and member.opened.source != event.source):
            return
        own, process = self._by_source.get(event.source), job.processes[member.process]
        if not _is_same_line(member.opened, event, exactly=True) or _are_other_workloads(
            job, own, event.source
        ):
            return
        if own and own is not job and not own.end:
            for key in own.processes.keys() & job.processes.keys():
                del own.processes[key]
                self._by_process[key] = job
            job = self.merge(job, own)
        self.assign(event.source, job)
        if member.opened.source not in process.copies:
            process.copies[member.opened.source] = job.lines_by(process)
        process.copies.setdefault(event.source, 0)

    def _settle(self, job: Job, process: Process, key: str, event: Communicator) -> Job:
        """Moves a process to the next attempt if its first communicator shows that it belongs there."""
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
    ) -> Membership:  # fmt: skip
        name = process_key(process.host, process.pid)
        self._make_room(job, process)
        base, ordinal = key, 1
        # An id can repeat within a job. Every rank then meets the repeats in the same order.
        while key in job.groups and (job.groups[key].nranks != nranks or rank in job.groups[key].members):
            member = job.groups[key].members.get(rank)
            if (
                member
                and member.process == name
                and (member.opened is None or address in (base, base[:SHORT_ID]))
            ):
                process.comms[address] = key, rank
                return Membership(job, process, job.groups[key], rank, member)
            ordinal += 1
            key = f"{base}-{ordinal}"
        owner = self._by_group.get(key) if key not in job.groups else job
        theirs = owner.groups[key] if owner else None
        free = theirs is not None and theirs.nranks == nranks and rank not in theirs.members
        is_related = owner is job or (
            owner and name not in owner.processes and not _are_other_workloads(owner, job)
        )
        if owner and free and is_related and not (identity == "guessed" and self.are_strangers(owner, job)):
            job = self.merge(job, owner)
        elif key not in job.groups:
            job.add_group(Group(key, nranks, identity))
            self._by_group[key] = job
            if _FULL_ID.fullmatch(key):
                self._keep_full_id(key)
        group = job.groups[key]
        # Is the process in this group already? Where the group has few members, they rule that out sooner.
        if len(process.comms) <= len(group.members) or any(m.process == name for m in group.members.values()):
            process.several_ranks |= any(known == key for known, _ in process.comms.values())
        member = group.members[rank] = Member(name)
        process.comms[address] = key, rank
        if nranks > process.world and not process.rank_is_stated:
            process.rank, process.world = rank, nranks
        job.revision += 1
        return Membership(job, process, group, rank, member)

    def forget_closed(self, job: Job, is_all_read: bool = False) -> None:
        """Lets go of the communicators that every member has closed, but for the job's largest and its latest.

        An id that repeats is told from its namesakes by their order. So while some rank's lines may lie unread,
        those are kept.
        """
        closed = [
            key
            for key, group in job.groups.items()
            if key != job.world and all(member.state == "closed" for member in group.members.values())
        ]
        if not is_all_read:
            repeated = {
                key.rpartition("-")[0] for key, group in job.groups.items() if group.identity == "printed"
            }
            repeated &= job.groups.keys()
            closed = [key for key in closed if repeated.isdisjoint((key, key.rpartition("-")[0]))]
        if gone := set(closed[:-KEPT_CLOSED]):
            job.forget_groups(gone)
            for key in gone:
                if self._by_group.get(key) is job:
                    del self._by_group[key]
            self._forget()
        self._sweep_at[job.key] = 2 * max(len(job.groups), KEPT_CLOSED)

    def _keep_full_id(self, key: str) -> None:
        if len(self._full_ids) > 2 * len(self._by_group):
            self._full_ids = {short: full for short, full in self._full_ids.items() if full in self._by_group}
        self._full_ids[key[:SHORT_ID]] = key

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

    def _membership(self, job: Job, process: Process, address: str) -> Membership | None:
        key, rank = process.comms.get(address, ("", 0))
        group = job.groups.get(key)
        return (
            Membership(job, process, group, rank, group.members[rank])
            if group and rank in group.members
            else None
        )

    def caller(self, event: Collective | Timing) -> Membership:
        """Returns the place of the rank that made a call, also where the reader missed its Init line."""
        address = event.comm_id if isinstance(event, Timing) else event.comm
        # Among namesakes, the communicator says whose Inspector file this is.
        full_id = self._full_ids.get(address, address)
        owner = self._by_group.get(full_id) if event.source not in self._by_source else None
        if owner and process_key(event.host, event.pid) in owner.processes:
            self.assign(event.source, owner)
        job, process = self.process(event, event.pid)
        if (found := self._membership(job, process, address)) is None:
            if isinstance(event, Timing):
                found = self._join(job, process, address, full_id, "printed", event.comm_rank, event.nranks)
                found.group.nnodes = event.nnodes
                found.job.nnodes = max(found.job.nnodes, event.nnodes)
            else:
                self._make_room(job, process)
                key = f"{process_key(event.host, event.pid)}/{address}"
                group = job.groups[key] = Group(key, event.nranks or 0, "none")
                member = group.members[0] = Member(process_key(event.host, event.pid))
                process.comms[address] = key, 0
                found = Membership(job, process, group, 0, member)
        if not found.member.number:
            found.member.number = process.members_numbered = process.members_numbered % MAX_MEMBER + 1
        self.memberships[event.source, event.host, event.pid, address] = found
        return found


def _is_same_line(opened: Communicator | None, event: Communicator, exactly: bool) -> bool:
    """Says whether two Init lines are of one member, and ``exactly`` whether they have one stamp too."""
    if not opened or (exactly and opened.time and event.time and opened.time != event.time):
        return False
    return all(
        getattr(opened, name) == getattr(event, name) for name in ("host", "pid", "comm", "comm_id", "split")
    )


def _are_other_workloads(job: Job, other: Job | None, source: str = "") -> bool:
    workload = other.workload if other else naming.slurm_workload(source)
    return bool(job.workload and workload and job.workload != workload)
