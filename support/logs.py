"""Log lines for tests, and ways to read them."""

import os
import subprocess
import sys
from datetime import UTC
from functools import cache
from itertools import pairwise
from pathlib import Path

from fabricwatch.config import Config
from fabricwatch.drivers.analysis import Analysis
from fabricwatch.parsing.lines.stamps import Calendar
from fabricwatch.parsing.parser import Parser, Tally
from fabricwatch.parsing.tables import Tables
from support.services import DEADLINE

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "fabricwatch"]
T = 1772460431.0  # 2026-03-02 14:07:11 UTC
WATCHDOG = "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=41, OpType=ALLREDUCE, NumelIn=8, NumelOut=8, Timeout(ms)=600000) ran for 600041 milliseconds before timing out."
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."

tables = cache(Tables)


def info(message, host="gpu-a01", pid=4120):
    return f"{host}:{pid}:{pid + 7} [3] NCCL INFO {message}"


def coll(host="gpu-a01", pid=4120, op="AllReduce", count=1024, number=0x1A, buffer=0x7F10):
    fields = f"count {count} datatype 9 op 0 root 0 comm 0x55d0 [nranks=4] stream 0x55e0"
    return info(f"{op}: opCount {number:x} sendbuff {buffer:#x} recvbuff 0x7f20 {fields}", host, pid)


def record(rank=0, seq=7, time=T, microseconds=1600):
    return (
        f'{{"header":{{"id":"0x00c4","rank":{rank},"n_ranks":4,"nnodes":2}},"metadata":{{"dump_timestamp_us":{round(time * 1e6)},'
        f'"hostname":"gpu-a0{rank}.example.org","pid":4120}},"coll_perf":{{"coll":"AllReduce","coll_sn":{seq},"coll_msg_size_bytes":4096,'
        f'"coll_exec_time_us":{microseconds},"coll_timing_source":"kernel_gpu","coll_algobw_gbs":"nan"}}}}'
    )


def job(steps=15, late=2):
    """Four ranks on two hosts. The late one misses the last call, and the others time out."""
    ranks = [(rank, f"gpu-a0{rank // 2}", 4120 + rank) for rank in range(4)]
    init = "ncclCommInitRank comm 0x55d0 rank {0} nranks 4 cudaDev {0} nvmlDev {0} busId 5d000 commId 0xc4 - Init COMPLETE"
    lines = [f"[{T:.6f}] " + info(init.format(rank), host, pid) for rank, host, pid in ranks]
    for step in range(1, steps + 1):
        callers = [who for who in ranks if step < steps or who[0] != late]
        lines += [f"[{T + step + r / 1000:.6f}] " + coll(h, p, number=step) for r, h, p in callers]
        lines += [f"step {step} | loss 2.5 | café"] * (step < steps)
    if late is not None:
        stamp = f"[E302 14:17:{11 + steps}.408271257 ProcessGroupNCCL.cpp:616]"
        lines += [f"[rank{rank}]:{stamp} [Rank {rank}] {WATCHDOG}" for rank in range(4) if rank != late]
    return "".join(f"{line}\n" for line in lines)


def pieces(data, cuts):
    edges = [0, *sorted({cut % (len(data) + 1) for cut in cuts}), len(data)]
    return [data[start:end] for start, end in pairwise(edges) if start < end]


def parser(tally=None, zone=UTC, known=None):
    return Parser(known or tables(), Calendar(zone, T), "job.log", tally or Tally())


def read(*lines, **options):
    return parser(**options).feed("".join(f"{line}\n" for line in lines).encode(), final=True)


def only(*lines, **options):
    (event,) = read(*lines, **options)
    return event


def analyse(*paths):
    """The events and the report."""
    analysis, events = Analysis(Config(timezone="UTC")), []
    analysis.read(paths, events.extend)
    return events, analysis.report()


def verdict(report):
    return [(i.cause, i.severity, i.culprit.ranks, i.culprit.hosts) for i in report.incidents]


def environment(**more):
    return os.environ | {"TZ": "UTC", "PYTHONPATH": str(ROOT)} | more


def command(*arguments, data=b"", **options):
    options = {"env": environment(), "timeout": DEADLINE} | options
    return subprocess.run([*COMMAND, *map(str, arguments)], input=data, capture_output=True, **options)
