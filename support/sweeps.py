"""Made-up nccl-tests output and Inspector records, and short ways to judge them."""

import json
import random
import subprocess
import sys

from fabricwatch import events as e
from fabricwatch.archive.file import Point, Series
from fabricwatch.baseline.compare import compare, measure
from fabricwatch.baseline.record import record
from fabricwatch.config import Config

SIZES = [2**power for power in range(3, 32)]


def seconds(size):
    return 20e-6 + size / 20e9


def times(seed=0, sizes=SIZES, noise=0.02, slower=None):
    """``slower`` maps a row's index to its multiple."""
    draw = random.Random(seed)
    return {
        size: seconds(size) * draw.lognormvariate(0, noise) * (slower or {}).get(at, 1)
        for at, size in enumerate(sizes)
    }


def series(*runs):
    return Series(
        "sweep",
        "AllReduce",
        4,
        2,
        "float",
        1.5,
        [Point.of(size, [run[size] for run in runs]) for size in runs[0]],
    )


def table(run, hosts=("a", "b"), gpus=2, op="all_reduce", factor=1.5, finished=True, wrong=0):
    lines = [f"# Collective test starting: {op}_perf"] if op else []
    lines += [
        f"#  Rank {rank:2} Group  0 Pid {100 + rank} on {hosts[rank // gpus]} device  0 [0000:1b:00] GPU"
        for rank in range(len(hosts) * gpus)
    ]
    lines.append("#  size  count  type  redop  root  time  algbw  busbw  #wrong  time  algbw  busbw  #wrong")
    for size, time in run.items():
        half = f"{time * 1e6:.2f} {size / time / 1e9:.2f} {factor * size / time / 1e9:.2f}"
        lines.append(f" {size:12} {size // 4:12} float sum -1 {half} {wrong} {half} 0")
    return "\n".join(lines + ["# Avg bus bandwidth    : 1.0"] * finished) + "\n"


def document(run, hosts=("a", "b"), gpus=2, **dump):
    halves = {
        size: {
            "time": time * 1e6,
            "alg_bw": size / time / 1e9,
            "bus_bw": 1.5 * size / time / 1e9,
            "nwrong": 0,
        }
        for size, time in run.items()
    }
    whole = {
        "version": 3, "args": ["/opt/build/all_reduce_perf", "-J", "out.json"], "env": ["API_TOKEN=hunter2"], "nccl_version": 22809,
        "config": {"devices": [{"rank": rank, "pid": 100 + rank, "hostname": f"{hosts[rank // gpus]}.example"} for rank in range(len(hosts) * gpus)]},
        "results": [{"size": size, "count": size // 4, "type": "float", "redop": "sum", "root": "    -1", "out_of_place": half, "in_place": half} for size, half in halves.items()],
        "average_bus_bandwidth": {"bandwidth": 1.0, "okay": "unchecked"}, "errors": [""],
    }  # fmt: skip
    return json.dumps(whole, **dump)


def timings(transfers, op="AllReduce", size=1 << 20, nranks=4, ranks=None, seed=0):
    """In each collective one rank arrives last, and the others wait for it."""
    draw = random.Random(seed)
    for seq, transfer in enumerate(transfers):
        last = draw.randrange(nranks)
        for rank in ranks or range(nranks):
            waited = 0 if rank == last else draw.uniform(1, 5) * transfer
            yield e.Timing(
                1e9 + seq,
                "a",
                f"{rank}.log",
                seq + 1,
                rank,
                "0x1",
                rank,
                nranks,
                2,
                op,
                seq,
                size,
                transfer + waited,
                "kernel_gpu",
            )


def measured(folder, files):
    folder.mkdir()
    for name, text in (files if isinstance(files, dict) else {"sweep.log": files}).items():
        (folder / name).write_text(text)
    return measure([folder], Config())


def compared(folder, before, now):
    archive, _ = record(measured(folder / "before", before), 0.15, 0)
    return compare(archive, measured(folder / "now", now), 0.15)


def command(*args, **options):
    words = [sys.executable, "-m", "fabricwatch", "baseline", *map(str, args)]
    return subprocess.run(words, capture_output=True, text=True, **{"input": ""} | options)
