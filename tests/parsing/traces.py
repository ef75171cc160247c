"""Profiler traces as Kineto writes them, for a job whose ranks meet once in each step."""

import json

from support.scenes import T0

BASE = T0 - 5000


def span(cat, name, start, seconds, tid=77, **args):
    pid = 0 if cat == "kernel" else 4120
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": (T0 - BASE + start) * 1e6, "dur": seconds * 1e6, "args": args}  # fmt: skip


def kernel(start, seconds, op="allreduce", ranks=(0, 1, 2, 3), group="0", **more):
    args = {
        "Collective name": op, "In msg nelems": 1 << 20, "dtype": "BFloat16", "Group size": len(ranks),
        "Process Group Name": group, "Process Group Ranks": str(list(ranks)),
    }  # fmt: skip
    return span("kernel", "ncclDevKernel_SendRecv(args)", start, seconds, 20, **args | more)


def trace(events, rank=0, size=4, indent=None, **more):
    ranks = {"backend": "nccl", "rank": rank, "world_size": size}
    document = {"schemaVersion": 1, "deviceProperties": [{"id": 0}, {"id": 1}], "distributedInfo": ranks}
    return json.dumps(
        document | {"traceEvents": events, "baseTimeNanoseconds": BASE * 10**9} | more, indent=indent
    )


def calls(steps, late, transfer=lambda step: 0.05, size=4):
    """Yields each step's start and end, and when each rank reached its AllReduce."""
    now = 1.0
    for step in range(steps):
        arrivals = [
            now + 0.8 + (step * 7 + rank * 3) % size / 1000 + late(rank, step) for rank in range(size)
        ]
        yield now, (now := max(arrivals) + transfer(step)), arrivals


def job_traces(steps, late=lambda rank, step: 0, **options):
    """Returns each rank's file."""
    events = {rank: [] for rank in range(4)}
    for step, (start, end, arrivals) in enumerate(calls(steps, late, **options)):
        for rank, arrival in enumerate(arrivals):
            events[rank] += [kernel(arrival, end - arrival), span("user_annotation", f"ProfilerStep#{step}", start, end - start)]  # fmt: skip
    return {f"traces/worker{rank}.pt.trace.json": [trace(own[::-1], rank)] for rank, own in events.items()}
