"""Made-up sweeps at a given bus bandwidth, and a short way to judge them."""

from fabricwatch.accept.judge import judge_files
from fabricwatch.accept.specification import specification
from fabricwatch.checking import checked
from fabricwatch.config import Config

SIZES = (1 << 28, 1 << 30, 1 << 32)
LINE_RATE = {"nics": 8, "line_rate": 400}


def sweep(speed=370, hosts=("a", "b"), gpus=2, op="all_gather", sizes=SIZES, wrong="0", info=(), end="0 OK"):
    """``speed`` is in GB/s. Every process prints the messages of ``info``. Without ``end`` it stops short."""
    processes = [(host, 100 + gpu) for host in hosts for gpu in range(gpus)]
    lines = [f"# Collective test starting: {op}_perf"]
    lines += [
        f"#  Rank {rank:2} Group  0 Pid {pid} on {host} device  0 [0000:1b:00] GPU"
        for rank, (host, pid) in enumerate(processes)
    ]
    lines += [f"{host}:{pid}:{pid} [0] NCCL INFO {message}" for host, pid in processes for message in info]
    lines.append("#  size  count  type  redop  root  time  algbw  busbw  #wrong  time  algbw  busbw  #wrong")
    for size in sizes:
        half = f"{size / speed / 1e3:.2f} {speed:.2f} {speed:.2f} {wrong}"
        lines.append(f" {size:12} {size // 4:12} float sum -1 {half} {half}")
    lines += [f"# Out of bounds values : {end}", f"# Avg bus bandwidth    : {speed}"] if end else []
    return "\n".join(lines) + "\n"


def judged(folder, files, **settings):
    """Judges a folder, after writing one text or several named ones to it."""
    for name, text in (files if isinstance(files, dict) else {"sweep.log": files}).items():
        (folder / name).write_text(text)
    config = checked(Config, {"acceptance": settings})
    return judge_files([folder], config, specification(config.acceptance, config.baseline.tolerance))


def states(acceptance):
    return {check.name: check.state for check in acceptance.checks}


def failed(acceptance):
    return [check.name for check in acceptance.checks if check.state == "fail"]
