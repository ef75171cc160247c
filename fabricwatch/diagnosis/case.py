"""A job's evidence, sifted: what still stands, in what order it came, and whom it is about."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from msgspec import structs

from fabricwatch import events as e
from fabricwatch.parsing.tables import Role, Signature
from fabricwatch.state.job import Job, Noted, Process
from fabricwatch.state.jobs import process_key
from fabricwatch.state.recorder import State
from fabricwatch.verdict import Evidence, Suspects

OUTLIVING_STEPS = 2
CUT_SHORT_CALLS = 4
OUTLIVING_CALLS = 2048  # more than a rank can queue while its GPU is stuck


class Who(NamedTuple):
    rank: int | None
    host: str | None
    pid: int | None = None

    @property
    def key(self) -> int | str:
        return process_key(self.host, self.pid) if self.rank is None else self.rank

    def __str__(self) -> str:
        name = (
            f"rank {self.rank}" if self.rank is not None else f"process {self.pid}" if self.pid else "a rank"
        )
        return f"{name} on {self.host}" if self.host else name


class Clue(NamedTuple):
    noted: Noted
    fault: e.Fault
    signature: Signature

    def detail(self, name: str) -> str | None:
        return (self.fault.details or {}).get(name)


def suspects(whom: Iterable[Who]) -> Suspects:
    whom = list(whom)
    ranks = sorted({who.rank for who in whom if who.rank is not None})
    return Suspects(ranks, sorted({who.host for who in whom if who.host}))


def quote(event: e.Event, note: str = "") -> Evidence:
    """Events that keep no text of their own are put into words."""
    match event:
        case e.Collective() if event.count < 0:  # from a fleet summary
            text = f"{event.op} of {event.datatype} in communicator {event.comm}"
        case e.Collective():
            text = f"{event.op}: count {event.count} datatype {event.datatype} comm {event.comm}"
        case e.Timing():
            text = f"{event.op} {event.seq} of {event.comm_id}, rank {event.comm_rank}: {event.duration * 1e6:.0f} us"
        case e.Communicator():
            text = f"comm {event.comm} rank {event.comm_rank} nranks {event.nranks}: {event.state}"
        case e.Setup():
            text = f"{event.host or 'NCCL'} {event.name}: {event.value}"
        case e.Channel():
            text = f"{event.sender} -> {event.receiver} via {event.transport}/{event.device_index}"
        case e.Step():
            text = f"step {event.step}" if event.step is not None else "a step"
        case e.Counter():
            text = " ".join(
                filter(None, (event.host or event.switch, event.device or event.port, event.name))
            )
            text += f" {event.value}"
        case e.Buffer():
            text = f"{event.switch}:{event.port} {event.name} {event.value}"
        case e.Link():
            text = f"{event.host or event.switch} {event.device or event.port}: "
            text += "stormed" if event.stormed else "up" if event.up else "down"
        case e.Gpu():
            text = f"{event.host} GPU {event.index}: utilisation {event.utilisation}, throttled {event.throttled}"
        case e.Liveness():
            text = f"process {event.pid} on {event.host} is {'alive' if event.alive else 'gone'}"
        case _:
            text = getattr(event, "text", "")
    return Evidence(event.source, event.line, text, note)


def quote_clues(clues: Iterable[Clue], limit: int = 3, note: str = "") -> list[Evidence]:
    """PyTorch repeats NCCL's last warning, and a copy proves nothing more."""
    firsts: dict[tuple[str, str | None], e.Fault] = {}
    for clue in clues:
        copy = clue.fault.pid is None and any(text == clue.fault.text for text, _ in firsts)
        if not copy and len(firsts) < limit:
            firsts.setdefault((clue.fault.text, clue.fault.host), clue.fault)
    return [quote(f, ": ".join(filter(None, (f.host, note)))) for f in firsts.values()]


def gpu_of(process: Process, state: State) -> e.Gpu | None:
    """A process's GPU, if a recent sample says anything about it."""
    gpus, first = state.topology.gpus.get(process.host or "", {}), process.first
    if not first:
        return None
    by_bus = (gpu for gpu in gpus.values() if gpu.bus_id and gpu.bus_id == first.bus_id)
    gpu = next(by_bus, None) or gpus.get(str(first.gpu))
    return gpu if gpu and state.now - (gpu.observed or gpu.time or state.now) < 300 else None


def precedes(one: Noted, other: Noted) -> bool | None:
    """None if nothing orders the two. Hosts' clocks, and stamps in whole seconds, differ by a little."""
    if one.time and other.time and abs(one.time - other.time) > 2:
        return one.time < other.time
    return one.order < other.order if one.event.source == other.event.source else None


class Case:
    def __init__(self, job: Job, state: State, signatures: dict[str, Signature]) -> None:
        self.job, self.state = job, state
        self._signatures = signatures
        self._grace = job.few_steps
        self._last_progress = job.progress.last
        self.timeouts = [
            n for n in job.timeouts.values() if not self.outlived(n) and not self._after_cancel(n)
        ]
        self.clues = [c for c in self._clues(job.faults.values()) if self._stands(c)]

    def _clues(self, notes: Iterable[Noted]) -> list[Clue]:
        return [
            Clue(noted, noted.event, self._signatures[noted.event.name])
            for noted in sorted(notes, key=lambda noted: noted.order)
            if isinstance(noted.event, e.Fault) and noted.event.name in self._signatures
        ]

    def _stands(self, clue: Clue) -> bool:
        if self._after_cancel(clue.noted, unordered=clue.signature.role not in ("setup", "crash")):
            return False
        # A dying process flushes step lines that it printed long before its error.
        flushed = self.job.outcome == "failed" and clue.signature.fatal and clue.signature.role == "crash"
        return not self.outlived(clue.noted, by_steps=not flushed)

    def _after_cancel(self, noted: Noted, unordered: bool = False) -> bool:
        if not self.job.end or self.job.outcome != "cancelled":
            return False
        order = precedes(self.job.end, noted)
        return unordered if order is None else order

    def outlived(self, noted: Noted, by_steps: bool = True) -> bool:
        if noted.time and self._last_progress > noted.time + self._grace:
            return True
        source = self.job.sources.get(noted.event.source)
        if by_steps and source and source.steps >= noted.steps + OUTLIVING_STEPS:
            return True
        process = self.job.processes.get(process_key(noted.event.host, getattr(noted.event, "pid", None)))
        return process is not None and self.job.calls_by(process) > noted.calls + OUTLIVING_CALLS

    def with_role(self, *roles: Role) -> list[Clue]:
        return [clue for clue in self.clues if clue.signature.role in roles]

    def all_named(self, name: str) -> list[Clue]:
        """Also those that the job outlived."""
        return [clue for clue in self._clues(self.job.faults.values()) if clue.fault.name == name]

    def statuses(self, origin: str) -> list[tuple[Noted, e.GroupStatus]]:
        found = [
            (noted, noted.event)
            for noted in self.job.statuses.values()
            if isinstance(noted.event, e.GroupStatus) and noted.event.origin == origin
        ]
        if latest := max((status.observed or 0 for _, status in found if origin == "ras"), default=0):
            return [(noted, status) for noted, status in found if status.observed == latest]
        # A dump's time is that of its last entry, which is early in a rank that stopped first.
        newest = max((noted.time for noted, _ in found), default=0)
        return [] if newest and self._last_progress > newest + self._grace else found

    @cached_property
    def began(self) -> float | None:
        """When the job stopped moving, as near as is known."""
        waits = [
            noted.time - (noted.event.waited or 0)
            for noted in self.timeouts
            if noted.time and isinstance(noted.event, e.Timeout)
        ]
        errors = [clue.noted.time for clue in self.clues if clue.noted.time]
        stalled = self._last_progress if self.job.stalled_at and not waits else 0
        return min(filter(None, (*waits, *errors, stalled)), default=None)

    def kernel(self, role: Role) -> list[Clue]:
        """The kernel's lines, unless their time rules them out."""
        earliest = max(self.job.first_seen - 600 if not self.began else 0, (self.began or 0) - 1800)
        return [
            clue
            for clue in self._clues(self.state.host_faults.values())
            if clue.signature.role == role
            if not clue.noted.time or (clue.noted.time >= earliest and not self.outlived(clue.noted, False))
            if not (clue.noted.time and self.job.end and 0 < self.job.end.time < clue.noted.time - 60)
        ]

    def kernel_host(self, clue: Clue) -> str | None:
        """dmesg names no host, but the file often does."""
        if clue.fault.host:
            return clue.fault.host
        named = [host for host in self.job.hosts if host in clue.fault.source]
        return max(named, key=len) if named else None

    @cached_property
    def by_rank(self) -> dict[int, Process]:
        ranked = ((self.job.rank_of(process), process) for process in self.job.processes.values())
        return {rank: process for rank, process in ranked if rank is not None}

    @cached_property
    def host_by_address(self) -> dict[str, str]:
        hosts: dict[str, set[str]] = {}
        for process in self.job.processes.values():
            for name in ("bootstrap", "out_of_band"):
                if process.host and (fact := process.facts.get(name)):
                    hosts.setdefault(fact.value.partition(":")[2], set()).add(process.host)
        # Bridges have the same address on every host.
        return {address: min(names) for address, names in hosts.items() if len(names) == 1}

    @cached_property
    def ras_processes(self) -> dict[tuple[str | None, int | None], Who]:
        statuses = [status for _, status in self.statuses("ras") if status.pid is not None]
        largest = max((self.job.size, *(status.nranks or 0 for status in statuses)))
        found: dict[tuple[str | None, int | None], Who] = {}
        for status in statuses:
            host = self.host_named(status.host) if status.host else None
            group = self.job.groups.get(status.group)
            member = (
                group.members.get(status.group_rank or 0) if group and status.group_rank is not None else None
            )
            process = self.job.processes.get(member.process if member else process_key(host, status.pid))
            if process and self.job.rank_of(process) is not None:
                found[status.host, status.pid] = self.of_process(process)
            elif status.group_rank is not None and status.nranks == largest:
                found[status.host, status.pid] = Who(status.group_rank, host, status.pid)
        return found

    def of_ras(self, status: e.GroupStatus) -> Who:
        """RAS knows a process by its address and pid, and its rank only within a communicator."""
        host = self.host_named(status.host) if status.host else None
        return self.ras_processes.get((status.host, status.pid)) or Who(None, host, status.pid)

    def host_named(self, peer: str) -> str:
        return self.host_by_address.get(peer) or e.short_host(peer)

    def of_process(self, process: Process) -> Who:
        return Who(self.job.rank_of(process), process.host, process.pid)

    def of_rank(self, rank: int, host: str | None = None) -> Who:
        process = self.by_rank.get(rank)
        return Who(rank, process.host, process.pid) if process else Who(rank, host)

    def who(self, event: e.Event) -> Who:
        rank, pid, processes = getattr(event, "rank", None), getattr(event, "pid", None), self.job.processes
        if event.host and event.host not in self.job.hosts and event.host in self.host_by_address:
            event = structs.replace(event, host=self.host_by_address[event.host])
        if rank is not None:
            return self.of_rank(rank, event.host)
        if process := processes.get(process_key(event.host, pid)) if pid else None:
            return self.of_process(process)
        source = self.job.sources.get(event.source)
        local = [processes[key] for key in source.processes if key in processes] if source else []
        if pid:
            for pool in (local, list(processes.values())):
                same = [p for p in pool if p.pid == pid and event.host in (None, p.host)]
                if len(same) == 1:
                    return self.of_process(same[0])
        local = [process for process in local if process.pid]
        # A file of its own for each rank, or each host.
        if not pid and len(local) == 1 and len(self.by_rank) > 1 and event.host in (None, local[0].host):
            return self.of_process(local[0])
        hosts = {process.host for process in local}
        host = event.host or (next(iter(hosts)) if len(hosts) == 1 and len(self.job.hosts) > 1 else None)
        # Before PyTorch had rank labels, the rank in the default group was all that it printed.
        stated = getattr(event, "group_rank", None)
        if isinstance(event, e.Fault):
            stated = (event.details or {}).get("group_rank", "")[:9] or None
            if process := self._local(host, (event.details or {}).get("local_rank", "")[:9]):
                return self.of_process(process)
        return self.of_rank(int(str(stated)), host) if str(stated).isdecimal() else Who(None, host, pid)

    def _local(self, host: str | None, local_rank: str) -> Process | None:
        """Launchers give a host consecutive ranks. Without a host, only a job on one node says which."""
        host_is_unknown = not host and self.job.spans_nodes
        if not local_rank.isdecimal() or len(self.by_rank) != self.job.size or host_is_unknown:
            return None
        ranks = sorted(rank for rank, process in self.by_rank.items() if host in (None, process.host))
        return self.by_rank[ranks[int(local_rank)]] if int(local_rank) < len(ranks) else None

    @cached_property
    def cut_short(self) -> Process | None:
        """One whose log ends early: its peers went on calling long after the first call that it seems to miss."""
        for group in self.job.groups.values():
            members = [member for member in group.members.values() if member.opened and member.last]
            if not members:
                continue
            least, most = min(members, key=lambda m: m.calls), max(members, key=lambda m: m.calls)
            if most.last and most.calls >= least.calls + CUT_SHORT_CALLS and group.window:
                missed = group.window[min(max(least.calls - group.base, 0), len(group.window) - 1)]
                if missed.time and (most.last.time or 0) > missed.time + self._grace:
                    return self.job.processes[least.process]
        return None

    def prints_calls(self, process: Process) -> bool:
        """Whether COLL lines are on. A process that hung before its first has only its peers' word for it."""
        return process.source in self._sources_with_calls or self.job.calls_by(process) > 0

    @cached_property
    def _sources_with_calls(self) -> set[str]:
        lasts = [member.last for group in self.job.groups.values() for member in group.members.values()]
        sources = {last.source for last in lasts if last}
        early = all(m.calls <= 32 for group in self.job.groups.values() for m in group.members.values())
        return set(self.job.sources) if sources and early else sources

    def ranks_seen(self) -> int:
        named = {getattr(n.event, "rank", None) for n in (*self.timeouts, *self.job.statuses.values())}
        named |= {clue.fault.rank for clue in self.clues} | self.by_rank.keys()
        members = max((len(group.members) for group in self.job.groups.values()), default=0)
        polled = {status.group_rank for _, status in self.statuses("ras")}
        return max(
            len(named - {None}),
            len(polled - {None}),
            members,
            sum(bool(p.pid) for p in self.job.processes.values()),
        )

    def ranks_expected(self) -> int | None:
        stated = (getattr(noted.event, "nranks", None) or 0 for noted in self.job.statuses.values())
        sizes = (group.nranks for group in self.job.groups.values())
        expected = max((*stated, *sizes), default=0)
        return expected if expected and expected >= self.ranks_seen() else None
