"""Who is who in a job: its processes, with their ranks, hosts, addresses and NICs.

A line names its writer in whatever way its program does: by rank, by host and pid, by local rank, or only by
the file that it is in. The roster turns each of these into the same ``Who``, whose host is a node: the name
that a pod prints goes no further than this.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct, field

from fabricwatch import events as e
from fabricwatch.diagnosis.evidence.quotes import Quotable
from fabricwatch.verdict import MAX_PROCESSES, Accused, Lead, Suspects

Key = int | str
MAX_DIGITS = 9  # of a rank that a message gives


class Who(NamedTuple):
    rank: int | None = None
    host: str | None = None
    pid: int | None = None

    @property
    def key(self) -> Key:
        """The same for every mention of one process."""
        return f"{self.host}:{self.pid}" if self.rank is None else self.rank

    @property
    def is_one_process(self) -> bool:
        return self.rank is not None or self.pid is not None

    def __str__(self) -> str:
        unranked = f"process {self.pid}" if self.pid else "a rank"
        name = unranked if self.rank is None else f"rank {self.rank}"
        return f"{name} on {self.host}" if self.host else name


def suspects(whom: Iterable[Who]) -> Suspects:
    """Lists ranks and their hosts. Some of the hosts would read as all of them, so it gives all or none."""
    whom = list(whom)
    ranks = sorted({who.rank for who in whom if who.rank is not None})
    placed = {who.rank for who in whom if who.host}
    return Suspects(ranks, sorted({who.host for who in whom if who.host}) if placed >= set(ranks) else [])


def accused(whom: Iterable[Who], culprit: Suspects) -> list[Accused]:
    """Returns the first few of these processes that are the culprit's, and whose pids are known."""
    ranks, hosts = set(culprit.ranks), culprit.hosts
    named = (who for who in dict.fromkeys(whom) if (who.rank in ranks if ranks else who.host in hosts))
    return [Accused(who.rank, who.host, who.pid) for who in named if who.pid][:MAX_PROCESSES]


def lead(whom: Iterable[Who], why: str) -> Lead:
    named = suspects(whom)
    return Lead(named.ranks, named.hosts, why=why)


def number(text: str | None) -> int | None:
    """Reads a rank or a count that a message gave."""
    return int(text) if text and text.isdecimal() and len(text) <= MAX_DIGITS else None


class Participant(Struct):
    """One of a job's processes."""

    who: Who
    source: str
    facts: Mapping[str, e.Setup] = {}  # from NCCL's start-up
    gpu: int | None = None
    bus_id: str | None = None
    has_communicator: bool = False
    gpudirect: tuple[bool, Quotable] | None = None  # whether an RDMA channel of its own uses it
    liveness: e.Liveness | None = None
    pod: str | None = None  # the name that it prints, where that is not its node's


class Roster(Struct, dict=True):
    processes: Mapping[str, Participant]
    hosts: set[str]
    size: int  # of the largest communicator; 0 if none was seen
    spans_nodes: bool
    # The RDMA devices that a process is known to use or, without a pid, those of its host.
    devices: Callable[[str | None, int | None], list[str]]
    writers: Mapping[str, Iterable[str]] = {}  # each source's processes
    nodes: Mapping[str, str] = {}  # by the names that pods print
    timed: Mapping[str, Participant] = field(
        default_factory=dict
    )  # ranks that traces and dumps give timings of

    @cached_property
    def by_rank(self) -> dict[int, Who]:
        return {p.who.rank: p.who for p in self.processes.values() if p.who.rank is not None}

    @cached_property
    def _by_pid(self) -> dict[int | None, list[Participant]]:
        found: dict[int | None, list[Participant]] = {}
        for process in self.processes.values():
            found.setdefault(process.who.pid, []).append(process)
        return found

    @cached_property
    def _by_source(self) -> dict[str, set[Who]]:
        return {
            source: {
                self.processes[key].who
                for key in keys
                if key in self.processes and self.processes[key].who.pid
            }
            for source, keys in self.writers.items()
        }

    @cached_property
    def _hosts_by_source(self) -> dict[str, set[str | None]]:
        return {source: {who.host for who in whom} for source, whom in self._by_source.items()}

    @cached_property
    def _host_by_address(self) -> dict[str, str]:
        hosts: dict[str, set[str]] = {}
        for name in ("bootstrap", "out_of_band"):
            for process in self.processes.values():
                if process.who.host and (fact := process.facts.get(name)):
                    hosts.setdefault(fact.value.partition(":")[2], set()).add(process.who.host)
        # Bridges have the same address on every host.
        return {address: min(names) for address, names in hosts.items() if len(names) == 1}

    def facts(self, name: str) -> dict[str, e.Setup]:
        """Returns one of NCCL's start-up facts for each host that printed it."""
        having = (process for process in self.processes.values() if name in process.facts)
        return {process.who.host: process.facts[name] for process in having if process.who.host}

    def host_named(self, peer: str) -> str:
        """Returns the host behind an address or a full name."""
        host = e.short_host(peer)
        return self._host_by_address.get(peer) or self.nodes.get(host, host)

    def of_rank(self, rank: int, host: str | None = None) -> Who:
        return self.by_rank.get(rank) or Who(rank, host)

    def of_timed(self, name: str) -> Participant:
        """Finds the process behind a name in the timings, where one that drives several GPUs has one for each."""
        return self.timed.get(name) or self.processes[name.partition("/")[0]]

    def of_pid(self, pid: int, host: str | None, source: str = "") -> Who | None:
        """Finds a process by its pid. Hosts can have the same pids, so the answer must be the only one."""
        same = [p.who for p in self._by_pid.get(pid, ()) if host is None or host in (p.who.host, p.pod)]
        if len(same) > 1:
            same = [who for who in same if who in self._by_source.get(source, ())]
        return same[0] if len(same) == 1 else None

    def writer_of(self, event: e.Fault | e.Timeout | e.GroupStatus | e.Pause) -> Who:
        """Works out whom a line is about, from the surest sign that it has."""
        host, pid = event.host, getattr(event, "pid", None)
        pod = host if host in self.nodes else None
        if host and host not in self.hosts:
            host = self.nodes.get(host) or self._host_by_address.get(host, host)
        if event.rank is not None:
            return self.of_rank(event.rank, host)
        if (
            who := self.of_pid(pid, pod or host, event.source)
            if pid
            else self._sole_writer(event.source, host)
        ):
            return who
        hosts = self._hosts_by_source.get(event.source, set())
        if not host and len(hosts) == 1 < len(self.hosts):
            host = next(iter(hosts))
        return self._by_own_numbers(event, pod or host) or Who(None, host, pid)

    def _sole_writer(self, source: str, host: str | None) -> Who | None:
        """Returns the only process that writes to a source.

        Where each rank has a file of its own, every line in it is that rank's.
        """
        writers = self._by_source.get(source, set())
        if len(writers) != 1 or len(self.by_rank) <= 1:
            return None
        return next((who for who in writers if host in (None, who.host)), None)

    def _by_own_numbers(self, event: e.Event, host: str | None) -> Who | None:
        """Finds a rank by the numbers in its message.

        Before PyTorch had rank labels, the rank in the default group was all that it printed.
        """
        details = getattr(event, "details", None) or {}
        if who := self._of_local_rank(host, number(details.get("local_rank"))):
            return who
        stated = getattr(event, "group_rank", number(details.get("group_rank")))
        return None if stated is None else self.of_rank(stated, self.nodes.get(host or "", host))

    def _of_local_rank(self, host: str | None, local_rank: int | None) -> Who | None:
        """Finds a rank by its number within its host.

        Launchers give a host consecutive ranks. Without a host, only a job on one node says which.
        """
        if local_rank is None or len(self.by_rank) != self.size or (self.spans_nodes and not host):
            return None
        there = (p.who for p in self.processes.values() if host is None or host in (p.who.host, p.pod))
        ranks = sorted({who.rank for who in there if who.rank is not None})
        return self.by_rank[ranks[local_rank]] if local_rank < len(ranks) else None
