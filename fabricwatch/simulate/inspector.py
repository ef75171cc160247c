"""NCCL Inspector's JSON lines, one file per process, with the habits of the real plugin."""

import math
from collections import Counter
from collections.abc import Sequence

from fabricwatch.simulate.cluster import DOMAIN, Comm, Rank
from fabricwatch.simulate.job import NEVER, P2P, UINT8, Call
from fabricwatch.simulate.options import Options
from fabricwatch.simulate.output import Output

_MIN_BYTES = 8192
_ID_DIGITS = 14


def path(rank: Rank) -> str:
    return f"inspector/{rank.host.name}.{DOMAIN}-pid{rank.pid}.log"


def write(
    output: Output, options: Options, rank: Rank, calls: Sequence[Call], phase: float, graphs_from: float
) -> None:
    """``phase`` is any moment at which this process's dump thread wakes, and ``graphs_from`` the first replayed step."""
    interval, sampled = options.inspector_interval * options.step_seconds, options.sampled
    numbers: Counter[tuple[Comm, str]] = Counter()
    kept: dict[object, tuple[int, int, Call]] = {}
    for position, call in enumerate(calls):
        if call.finished == NEVER:
            break
        p2p = call.name in P2P
        series = (call.comm, "p2p" if p2p else call.name)
        number = numbers[series] + p2p  # of a group, only the first call is recorded
        if p2p or call.step < graphs_from:
            numbers[series] += call.parts
        record = (math.ceil((call.finished - phase) / interval), number, call)
        if sampled and not p2p:
            kept[call.comm, record[0]] = record
        elif not sampled and _size(call) >= _MIN_BYTES:
            kept[position] = record

    name = "" if sampled else '"comm_name":"unknown",'
    headers = {
        comm: f'{{"header":{{"id":"0x{_short(comm.id)}",{name}"rank":{comm.ranks.index(rank.index)},'
        f'"n_ranks":{len(comm.ranks)},"nnodes":{comm.nodes}}},"metadata":{{'
        '"inspector_output_format_version":"v4.0","git_rev":"5d1c0fe",'
        '"rec_mechanism":"nccl_profiler_interface","dump_timestamp_us":'
        for comm in rank.comms.values()
    }
    process = f',"hostname":"{rank.host.name}.{DOMAIN}","pid":{rank.pid}}},'
    skew, file = rank.host.skew, path(rank)
    for wake, number, call in kept.values():
        at = phase + wake * interval
        text = f"{headers[call.comm]}{int((at + skew) * 1e6)}{process}{_performance(call, number)}}}"
        output.logs[file].append((at, skew, text))
    if kept:
        output.progressed(max(output.logs[file])[0] + skew)


def _short(number: int) -> str:
    return f"{number:x}"[:_ID_DIGITS]


def _size(call: Call) -> int:
    """Returns the size of one call. Inspector takes a ``uint8`` for -1 bytes, in an unsigned number."""
    return 2**64 - call.count if call.datatype == UINT8 else call.size // call.parts


def _performance(call: Call, number: int) -> str:
    micros = max(1, round((call.finished - call.started) * 1e6))
    k, peer = ("p2p", f'"p2p_peer":{call.peer},') if call.name in P2P else ("coll", "")
    return (
        f'"{k}_perf":{{"{k}":"{call.name}","{k}_sn":{number},{peer}"{k}_msg_size_bytes":{_size(call)},'
        f'"{k}_exec_time_us":{micros},"{k}_timing_source":"kernel_gpu",'
        f'"{k}_algobw_gbs":{call.total_size / call.parts / micros / 1e3:.6f},'
        f'"{k}_busbw_gbs":{call.wire_size / call.parts / micros / 1e3:.6f}}}'
    )
