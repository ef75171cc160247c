"""PyTorch's Flight Recorder dumps, as JSON or pickle."""

import json
import pickle
from collections import Counter
from collections.abc import Sequence
from typing import Any

from fabricwatch.simulate.cluster import Comm, Rank
from fabricwatch.simulate.console import elements
from fabricwatch.simulate.job import FLOAT32, NEVER, P2P, UINT8, Call

_RING = 64
_NAMES = {"AllReduce": "all_reduce", "AllGather": "_all_gather_base", "ReduceScatter": "_reduce_scatter_base"}


def path(rank: Rank) -> str:
    return f"flight-recorder/nccl_trace_rank_{rank.index}"


def dump(rank: Rank, calls: Sequence[Call], timeout: float, as_json: bool) -> bytes:
    local = {comm: i for i, comm in enumerate(rank.comms.values())}
    queued: Counter[tuple[Comm, bool]] = Counter()
    done: Counter[Comm] = Counter()
    entries = []
    for record, call in enumerate(calls):
        comm, finished = call.comm, call.finished < NEVER
        queued[comm, call.name in P2P] += 1
        done[comm] += finished
        if record < len(calls) - _RING:
            continue
        size_in, size_out = elements(call)
        dtype = {UINT8: "Byte", FLOAT32: "Float"}.get(call.datatype, "BFloat16")
        unknown = 0 if as_json else None
        entries.append(
            {
                "record_id": record,
                "pg_id": local[comm],
                "process_group": (str(comm.number), _description(comm)),
                "collective_seq_id": queued[comm, False],
                "p2p_seq_id": queued[comm, True],
                "op_id": queued[comm, False] + queued[comm, True],
                "is_p2p": call.name in P2P,
                "profiling_name": f"nccl:{_name(rank, call)}",
                "input_sizes": [[size_in]],
                "input_dtypes": [dtype],
                "output_sizes": [[size_out]],
                "output_dtypes": [dtype],
                "state": "completed" if finished else "scheduled",
                "retired": finished,
                "time_created_ns": _nanos(rank, call.queued),
                "time_discovered_started_ns": unknown,
                "time_discovered_completed_ns": _nanos(rank, call.finished) if finished else unknown,
                "timeout_ms": round(timeout * 1000),
                "thread_id": str(rank.heap),
                "thread_name": "python",
            }
        )
    number = str if as_json else int
    document: dict[str, Any] = {
        "version": "2.10",
        "pg_config": {
            str(c.number): {"name": str(c.number), "desc": _description(c), "ranks": str(list(c.ranks))}
            for c in local
        },
        "pg_status": {
            str(i): {
                "last_enqueued_collective": number(queued[c, False] + queued[c, True] or -1),
                "last_started_collective": number(-1),
                "last_completed_collective": number(done[c] or -1),
            }
            for c, i in local.items()
        },
        "entries": entries,
    }
    return json.dumps(document, separators=(",", ":")).encode() if as_json else pickle.dumps(document, 2)


def _description(comm: Comm) -> str:
    return "default_pg" if comm.role == "world" else "undefined"


def _name(rank: Rank, call: Call) -> str:
    if call.name not in P2P:
        return _NAMES[call.name]
    arrow = "->" if call.name == "Send" else "<-"
    return f"{call.name.lower()} {call.comm.ranks.index(rank.index)}{arrow}{call.peer}"


def _nanos(rank: Rank, at: float) -> int:
    return int((at + rank.host.skew) * 1e6) * 1000
