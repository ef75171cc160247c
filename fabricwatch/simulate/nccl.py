"""NCCL debug files, one per process, in the formats of each release."""

from collections import Counter
from collections.abc import Sequence

from fabricwatch.simulate.cluster import Cluster, Comm, Host, Rank
from fabricwatch.simulate.job import Call
from fabricwatch.simulate.options import Options, Release, release
from fabricwatch.simulate.output import Output, precise, whole

SETUP_SECONDS = 1.0
BRIDGE, BRIDGE_ADDRESS = "docker0", "172.17.0.1"
RETRY_EXCEEDED, LOCAL_PROTECTION = (12, "RETRY_EXC", 129), (4, "LOC_PROT", 81)


class NcclLogs:
    def __init__(self, options: Options, cluster: Cluster, output: Output) -> None:
        self.options, self.cluster, self.output = options, cluster, output
        # How hosts differ from a sound set-up.
        self.versions: dict[Host, str] = {}
        self.without_rdma: set[Host] = set()
        self.on_bridge: set[Host] = set()
        self.gpudirect = True

    @staticmethod
    def path(rank: Rank) -> str:
        return f"nccl/{rank.host.name}.{rank.pid}.log"

    def version(self, rank: Rank) -> str:
        return self.versions.get(rank.host, self.options.nccl)

    def release(self, rank: Rank) -> Release:
        return release(self.version(rank))

    def _stamp(self, clock: float) -> str:
        if self.options.zoneless:
            return f"[{precise(clock, '%Y-%m-%d %H:%M:%S')}] "
        return f"[{precise(clock)}+0000] "

    def info(self, rank: Rank, at: float, message: str, thread: int = 0) -> None:
        stamped = self.options.nccl_stamps and self.release(rank) >= (2, 26)
        stamp = self._stamp(at + rank.host.skew) if stamped else ""
        self.output.add(self.path(rank), at, rank.host, f"{stamp}{_who(rank, thread)} NCCL INFO {message}")

    def warn(self, rank: Rank, at: float, place: str, message: str, result: int | None = None) -> None:
        """``place`` is ``file:line function``. A result code adds the backtrace of a fatal error."""
        version, clock = self.release(rank), at + rank.host.skew
        stamp = self._stamp(clock) if version >= (2, 26) else ""
        if stamp and self.options.zoneless and not self.options.nccl_stamps:
            stamp = whole(clock, "[%Y-%m-%d %H:%M:%S] ")

        def located(place: str) -> str:
            line, function = place.split()
            return f"{line} ({function})" if version >= (2, 30, 7) else line

        text = f"\n{stamp}{_who(rank, 140)} {located(place)} NCCL WARN {message}"
        self.output.add(self.path(rank), at, rank.host, text)
        if result is not None:
            self.info(rank, at, f"{located(place)} -> {result}", 140)

    def start(self, rank: Rank, at: float) -> None:
        """Everything up to the first Init START."""
        version, host = self.release(rank), rank.host
        control = f"{BRIDGE}:{BRIDGE_ADDRESS}<0>" if host in self.on_bridge else f"eth0:{host.address}<0>"
        self.info(rank, at, f"Bootstrap{':' if version >= (2, 24) else ' :'} Using {control}")
        banner = f"NCCL version {self.version(rank)}+cuda12.{9 if version >= (2, 27) else 2}"
        if version < (2, 22):
            self.output.add(self.path(rank), at, host, banner)
        self.info(rank, at, banner)
        if host in self.without_rdma:
            self.info(rank, at, "NET/IB : No device found.")
            self.info(rank, at, f"NET/Socket : Using [0]{control}")
        else:
            devices = " ".join(f"[{r.local}]{r.device}:1/RoCE" for r in self.cluster.on(host))
            self.info(rank, at, f"NET/IB : Using {devices} [RO]; OOB {control}")
        self.info(rank, at, f"Using network {'Socket' if host in self.without_rdma else 'IB'}")
        self._init(rank, at + 0.1, self.cluster.world, "START")

    def form_groups(self, rank: Rank, at: float) -> None:
        for i, comm in enumerate(rank.comms.values()):
            now = at + 0.3 + 0.1 * i
            if comm.role != "world":
                self._init(rank, now, comm, "START")
            if self.release(rank) >= (2, 20):
                n, place = len(comm.ranks), comm.ranks.index(rank.index)
                local = n // comm.nodes
                shape = f"nRanks {n} nNodes {comm.nodes} localRanks {local} localRank {place % local} MNNVL 0"
                self.info(rank, now + 0.02, f"comm {rank.pointer(comm):#x} rank {place} {shape}")
            self._init(rank, now + 0.05, comm, "COMPLETE")

    def _init(self, rank: Rank, at: float, comm: Comm, state: str) -> None:
        version, place = self.release(rank), comm.ranks.index(rank.index)
        body = (
            f"comm {rank.pointer(comm):#x} rank {place} nranks {len(comm.ranks)} "
            f"cudaDev {rank.local} nvmlDev {rank.local} busId {rank.bus:x}000"
        )
        tail = f" commId {comm.id:#x} -"
        if version >= (2, 21) and self.options.splits and comm.role != "world":
            count = (
                ""
                if version < (2, 24)
                else f" {'child' if version >= (2, 29) else 'split'}Count {comm.number}"
            )
            parent = rank.pointer(self.cluster.world)
            body = f"ncclCommSplit {body} parent {parent:#x}{count} color {comm.color} key {place}"
            if version >= (2, 23):
                tail = "-" if state == "START" else " -"
        elif version >= (2, 21):
            body = f"ncclCommInitRank{'Config' if version >= (2, 23) else ''} {body}"
        lead = f"[Rank {place}] " if version >= (2, 29) and state == "START" else ""
        self.info(rank, at, f"{lead}{body}{tail} Init {state}")

    def connect(self, rank: Rank, at: float) -> None:
        comm, at = rank.comms["dp"], at + 0.8
        direct = self.gpudirect and rank.host not in self.without_rdma

        def end(r: Rank) -> str:
            return f"{comm.ranks.index(r.index)}[{r.local}]"

        if comm.nodes > 1:
            before, after = self.cluster.neighbours(rank)
            via = "Socket/0" if rank.host in self.without_rdma else f"IB/{rank.local}{'/GDRDMA' * direct}"
            channel = f"Channel {rank.local // self.options.tensor:02}/0 :"
            self.info(rank, at, f"{channel} {end(before)} -> {end(rank)} [receive] via NET/{via}")
            self.info(rank, at, f"{channel} {end(rank)} -> {end(after)} [send] via NET/{via}")
        else:
            after = self.cluster.ranks[comm.ranks[(comm.ranks.index(rank.index) + 1) % len(comm.ranks)]]
            self.info(rank, at, f"Channel 00/0 : {end(rank)} -> {end(after)} via P2P/CUMEM")
        detail = f", use ring PXN 0 GDR {direct:d}" if self.release(rank) >= (2, 24) else ""
        self.info(rank, at, f"Connected all rings{detail}")

    def collectives(self, rank: Rank, calls: Sequence[Call]) -> None:
        options, skew = self.options, rank.host.skew
        entries, stamped = self.output.logs[self.path(rank)], options.stamped
        lead = f"{_who(rank, 0)} NCCL INFO"
        buffer = 0x7F << 40 | (rank.heap & 0xFFF000) << 16
        buffers = f"sendbuff {buffer:#x} recvbuff {buffer:#x}"
        tails = {
            comm: f"comm {rank.pointer(comm):#x} [nranks={len(comm.ranks)}] "
            f"stream {rank.pointer(comm) + 0x9C40:#x}"
            for comm in rank.comms.values()
        }
        # From 2.27 opCount moves only with proxy work, which a profiler gives to every launch.
        always = options.release < (2, 27) or options.has_inspector
        counts: Counter[Comm] = Counter()
        for call in calls:
            comm = call.comm
            text = (
                f"{self._stamp(call.queued + skew) if stamped else ''}{lead} {call.name}: "
                f"opCount {counts[comm]:x} {buffers} count {call.count // call.parts} datatype {call.datatype} "
                f"op 0 root {call.peer} {tails[comm]}"
            )
            entries += [(call.queued, skew, text)] * call.parts
            counts[comm] += always or comm.nodes > 1
        if stamped and calls:
            self.output.progressed(calls[-1].queued + skew)

    def close(self, rank: Rank, at: float, how: str) -> None:
        self.info(rank, at, f"[Service thread] Connection closed by localRank {rank.local}", 140)
        for comm in reversed(rank.comms.values()):
            self.info(
                rank,
                at,
                f"comm {rank.pointer(comm):#x} rank {comm.ranks.index(rank.index)} nranks {len(comm.ranks)} "
                f"cudaDev {rank.local} busId {rank.bus:x}000 - {how} COMPLETE",
            )

    @property
    def retry_seconds(self) -> float:
        """From a broken path to its completion error: seven tries at the default NCCL_IB_TIMEOUT."""
        return 7 * 4.096e-6 * (1 << (20 if self.options.release >= (2, 23) else 18))

    def completion_error(self, rank: Rank, peer: Rank, at: float, error: tuple[int, str, int]) -> str:
        version, (status, name, vendor) = self.release(rank), error
        gids = f"localGid {rank.gid} remoteGid{'s' if version >= (2, 20) else ' '}{peer.gid}"
        named = f"status=IBV_WC_{name}_ERR({status}) opcode=IBV_WC_SEND(0)"
        if version < (2, 20):
            detail = f"error {status}, opcode 0, len 0, vendor err {vendor} (Send)"
        elif version < (2, 28, 7):
            detail = f"status={status} opcode=0 len=0 vendor err {vendor} (Send)"
        elif version < (2, 29):
            detail = f"{named} reqSize=524288 vendor_err={vendor} req_type=Send"
        else:
            detail = f"{named} vendor_err={vendor} "
        lead, hca = ("NET/IB:", f" hca {rank.device}") if version >= (2, 22) else ("NET/IB :", "")
        address = f"{peer.host.address}<{32768 + peer.pid % 28000}>"
        message = f"{lead} Got completion from peer {address} with {detail} {gids}{hca}"
        self.warn(rank, at, "transport/net_ib.cc:2210 ncclIbTest", message, 6)
        return message

    def async_event(self, rank: Rank, at: float, device: str, event: str, code: int) -> None:
        version = self.release(rank)
        if version < (2, 20):
            message = f"Got async event : {event}"
        elif version < (2, 23):
            message = f"{device}:1 Got async event : {event}"
        elif version < (2, 28, 7):
            message = f"{device}:1 Got async error event: {event}"
        else:
            message = f"{device}:1 Got non-fatal async event: {event}({code})"
        self.warn(rank, at, "transport/net_ib.cc:204 ncclIbAsyncThreadMain", f"NET/IB : {message}")


def _who(rank: Rank, thread: int) -> str:
    return f"{rank.host.name}:{rank.pid}:{rank.pid + thread} [{rank.local}]"
