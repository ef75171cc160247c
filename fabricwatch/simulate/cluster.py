"""Hosts, processes and communicators.

Ranks are ordered tensor, data, pipeline: a tensor group sits in one host, and a stage is a set of
whole hosts. Each GPU has its own NIC, and each rail of NICs its own leaf switch. In a rough job the hosts
alternate between two leaves, and the rails between two uplinks.
"""

from dataclasses import dataclass, field
from random import Random
from typing import Literal

from fabricwatch.simulate.options import Options

Role = Literal["world", "tp", "dp", "pp", "ep", "edp"]
DOMAIN = "cluster.example"
UPLINKS = ("Ethernet1/49", "Ethernet1/50")


@dataclass(frozen=True, slots=True)
class Host:
    index: int
    name: str
    skew: float

    @property
    def address(self) -> str:
        return f"10.20.{self.index // 200}.{self.index % 200 + 11}"


@dataclass(eq=False, slots=True)
class Comm:
    role: Role
    number: int  # in order of creation, which is also PyTorch's name for the group
    ranks: range
    nodes: int
    id: int

    @property
    def color(self) -> int:
        return self.id % 2**31


@dataclass(eq=False, slots=True)
class Rank:
    index: int
    host: Host
    local: int
    pid: int
    heap: int
    leaf: int
    slot: int  # on that leaf
    comms: dict[Role, Comm] = field(default_factory=dict)

    @property
    def device(self) -> str:
        return f"mlx5_{self.local}"

    @property
    def netdev(self) -> str:
        return f"ens{self.local}np0"

    @property
    def gid(self) -> str:
        return f"::ffff:10.{100 + self.local}." + self.host.address.split(".", 2)[2]

    @property
    def bus(self) -> int:
        return 0x19 + 0x0E * self.local

    @property
    def switch(self) -> str:
        return f"leaf{self.leaf + 1}"

    @property
    def port(self) -> str:
        return f"Ethernet{self.slot + 1}/1"

    @property
    def uplink(self) -> str:
        return UPLINKS[self.local % len(UPLINKS)]

    def pointer(self, comm: Comm) -> int:
        return self.heap + 0x1F3A40 * list(self.comms).index(comm.role)


class Cluster:
    def __init__(self, options: Options, rng: Random) -> None:
        first = rng.randint(1, 60)
        skew = options.clock_skew
        self.hosts = [
            Host(i, options.host_names.format(first + i), (rng.random() - 0.5) * skew)
            for i in range(options.hosts)
        ]
        self.ranks: list[Rank] = []
        for host in self.hosts:
            pid = rng.randint(200, 90_000)
            for local in range(options.gpus):
                heap = 0x55 << 40 | rng.getrandbits(32) << 8
                pair, side = divmod(host.index, 2)
                plug = (side, pair * options.gpus + local) if options.rough else (local, host.index)
                self.ranks.append(Rank(len(self.ranks), host, local, pid + local, heap, *plug))

        total, tp = options.ranks, options.tensor
        stage = total // options.pp
        groups: dict[Role, list[range]] = {
            "world": [range(total)],
            "dp": [range(s + t, s + stage, tp) for s in range(0, total, stage) for t in range(tp)],
            "tp": [range(r, r + tp) for r in range(0, total, tp)],
            "pp": [range(r, total, stage) for r in range(stage)],
        }
        if (experts := options.experts) > 1:
            groups["ep"] = [range(r, r + experts) for r in range(0, total, experts)]
            groups["edp"] = [range(r, total, experts) for r in range(experts)]
        self.comms: list[Comm] = []
        for role, ranges in groups.items():
            for ranks in (ranks for ranks in ranges if len(ranks) > 1):
                nodes = len({r // options.gpus for r in ranks})
                comm = Comm(role, len(self.comms), ranks, nodes, rng.getrandbits(64))
                self.comms.append(comm)
                for r in ranks:
                    self.ranks[r].comms[role] = comm
        self.world = self.comms[0]

    def on(self, host: Host) -> list[Rank]:
        gpus = len(self.ranks) // len(self.hosts)
        return self.ranks[host.index * gpus : (host.index + 1) * gpus]

    def rail(self, rank: Rank) -> list[Rank]:
        """The ring of NICs that carries this rank's data-parallel traffic."""
        return [self.ranks[r] for r in rank.comms["dp"].ranks if self.ranks[r].local == rank.local]

    def neighbours(self, rank: Rank) -> tuple[Rank, Rank]:
        """The NICs before and after this one on its ring."""
        ring = self.rail(rank)
        at = ring.index(rank)
        return ring[at - 1], ring[(at + 1) % len(ring)]

    def partners(self, rank: Rank) -> set[int]:
        """The ranks that share a group with this one, the world apart."""
        return {r for comm in rank.comms.values() if comm.role != "world" for r in comm.ranks}
