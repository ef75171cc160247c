"""Small jobs and fabrics written out as their logs, and the verdict on them."""

import json
from datetime import UTC, datetime

from fabricwatch.checking import checked
from fabricwatch.config import Config
from fabricwatch.drivers.analysis import Analysis

T0 = 1_780_000_000


def stamp(second):
    return datetime.fromtimestamp(T0 + second, UTC).strftime("[%Y-%m-%dT%H:%M:%S.%f+0000]")


def step(number, second, seconds=1.0, total=9999):
    return f"{stamp(second)} iteration {number}/ {total} | elapsed time per iteration (ms): {seconds * 1000:.1f} |"


def steps(count, seconds=1.0, start=0, first=1):
    return [step(first + n, start + (n + 1) * seconds, seconds) for n in range(count)]


def sample(metric, value, second, host="n0", device="mlx5_0", **labels):
    more = "".join(f',{name}="{text}"' for name, text in labels.items())
    return f'rdma_{metric}_total{{instance="{host}:9879",device="{device}",port="1"{more}}} {value} {round((T0 + second) * 1000)}'


def time_passes(until):
    """A source that shows time going on, and nothing else."""
    return [sample("link_downed", 0, second, "elsewhere") for second in range(int(until) + 1)]


def timeout(rank, seq=7, op="ALLREDUCE", numel=8):
    return (
        f"[rank{rank}]:[E ProcessGroupNCCL.cpp:563] [Rank {rank}] Watchdog caught collective operation timeout: "
        f"WorkNCCL(SeqNum={seq}, OpType={op}, NumelIn={numel}, NumelOut={numel}, Timeout(ms)=600000) "
        "ran for 600001 milliseconds before timing out."
    )


def event(kind, second=None, host=None, **fields):
    time = None if second is None else T0 + second
    return json.dumps({"kind": kind, "time": time, "host": host, "source": "telemetry", "line": 1, **fields})


class Job:
    """Hosts n0, n1... with a file for each rank. Groups are world, a node's tpN and a rail's dpN."""

    def __init__(self, hosts=2, gpus=2, seed=1, pid=100, start=0, splits=False):
        self.gpus, self.size, self.seed, self.pid = gpus, hosts * gpus, seed, pid
        self.files = {f"nccl/{rank}.log": [] for rank in range(self.size)}
        self.groups = {"world": list(range(self.size))}
        self.groups |= {f"tp{h}": list(range(h * gpus, (h + 1) * gpus)) for h in range(hosts)}
        self.groups |= {f"dp{g}": list(range(g, self.size, gpus)) for g in range(gpus)}
        self._seqs = {}
        devices = " ".join(f"[{g}]mlx5_{g}:1/RoCE" for g in range(gpus))
        for rank in range(self.size):
            gpu, address = rank % gpus, f"eth0:10.0.0.{rank // gpus + 1}<0>"
            self.say(rank, f"Bootstrap: Using {address}", start)
            self.say(rank, f"NET/IB : Using {devices} [RO]; OOB {address}", start)
            for name, ranks in self.groups.items():
                if rank in ranks:
                    identity = f"commId {self.id(name)}"
                    if splits and name != "world":
                        identity = f"parent {self._address('world')} splitCount {1 + name.startswith('dp')} color {name[2:]} key {rank}"
                    place = f"rank {ranks.index(rank)} nranks {len(ranks)} cudaDev {gpu} nvmlDev {gpu} busId {gpu + 1}b000"
                    self.say(
                        rank,
                        f"ncclCommInitRank comm {self._address(name)} {place} {identity} - Init COMPLETE",
                        start,
                    )
            self.say(rank, f"Channel 00/0 : 0[0] -> 1[0] [send] via NET/IB/{gpu}/GDRDMA", start)

    def id(self, name):
        return hex(self.seed * 0x1000 + list(self.groups).index(name))

    def _address(self, name):
        return f"0x55{['wo', 'tp', 'dp'].index(name[:2])}0"

    def group(self, rank, kind):
        return next(name for name, ranks in self.groups.items() if name.startswith(kind) and rank in ranks)

    def say(self, rank, message, second, level="INFO"):
        pid, place = self.pid + rank, "net_ib.cc:1 " * (level == "WARN")
        prefix = f"{stamp(second)} n{rank // self.gpus}:{pid}:{pid} [{rank % self.gpus}] {place}"
        self.files[f"nccl/{rank}.log"].append(f"{prefix}NCCL {level} {message}")

    def call(self, rank, kind, second, op="AllReduce", count=1024, root=0):
        name = self.group(rank, kind)
        tail = f"count {count} datatype 7 op 0 root {root} comm {self._address(name)} [nranks={len(self.groups[name])}]"
        self.say(rank, f"{op}: opCount 0 sendbuff 0x1 recvbuff 0x1 {tail} stream 0x2", second)

    def run(self, count, seconds=1.0, start=1):
        for number in range(count):
            for at, kind in enumerate(("tp", "dp")):
                for rank in range(self.size):
                    self.call(rank, kind, start + (number + at / 2) * seconds)
        return self

    def hang(self, culprit, second):
        """The culprit skips its node's call, so its node never reaches the rails'."""
        for rank in set(range(self.size)) - {culprit}:
            self.call(rank, "tp", second)
            if rank // self.gpus != culprit // self.gpus:
                self.call(rank, "dp", second + 0.5)
        return self

    def retry_error(self, rank, peer, second):
        gids = f"localGid ::ffff:10.1.0.{rank} remoteGids::ffff:10.1.0.{peer} hca mlx5_{rank % self.gpus}"
        text = f"NET/IB: Got completion from peer 10.0.0.{peer // self.gpus + 1}<1> with status=12 opcode=0 len=0 vendor err 129 (Send) {gids}"
        self.say(rank, text, second, "WARN")

    def timed(self, count, late=lambda rank, number: 0, transfer=lambda name, number: 0.05, repeat=1):
        """Inspector records. A call ends on all its ranks at the last arrival plus the transfer."""
        now = 1.0
        for number in range(count):
            clock = [now + 0.8 + late(rank, number) for rank in range(self.size)]
            for name, ranks in [
                (n, r) for n, r in self.groups.items() if n != "world" and len(r) > 1
            ] * repeat:
                end = max(clock[rank] for rank in ranks) + transfer(name, number)
                seq = self._seqs[name] = self._seqs.get(name, -1) + 1
                for rank in ranks:
                    self._record(rank, name, seq, end - clock[rank], end)
                    clock[rank] = end
            self.files.setdefault("train.log", []).append(step(number + 1, max(clock), max(clock) - now))
            now = max(clock)
        self.end = now
        return self

    def _record(self, rank, name, seq, seconds, end):
        ranks = self.groups[name]
        header = {
            "id": self.id(name),
            "rank": ranks.index(rank),
            "n_ranks": len(ranks),
            "nnodes": len({r // self.gpus for r in ranks}),
        }
        metadata = {
            "dump_timestamp_us": round((T0 + end) * 1e6),
            "hostname": f"n{rank // self.gpus}.example",
            "pid": self.pid + rank,
        }
        perf = {
            "coll": "AllReduce",
            "coll_sn": seq,
            "coll_msg_size_bytes": 1 << 26,
            "coll_exec_time_us": round(seconds * 1e6),
        }
        record = json.dumps(
            {"header": header, "metadata": metadata, "coll_perf": perf}, separators=(",", ":")
        )
        self.files.setdefault(f"inspector/{rank}.log", []).append(record)


def verdict(folder, *parts, settings=None, **named):
    """Each part maps file names to lines. Keywords are files too."""
    for files in (*parts, named):
        for name, lines in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text("".join(f"{line}\n" for line in lines))
    analysis = Analysis(checked(Config, {"timezone": "UTC", **(settings or {})}))
    analysis.read([folder], lambda events: None)
    return analysis.report()


def fired(report, name):
    return [alert for alert in report.alerts if alert.name == name]


def only(report):
    assert len(report.incidents) == 1, report.incidents
    return report.incidents[0]
