"""NCCL Inspector's JSON records. Its version string never changed with the schema, so keys decide.

Inspector cuts a communicator's id to 14 hex digits, and gives a uint8 buffer a size just under 2^64. Under CUDA
graphs it repeats one sequence number, so ranks are joined by counting the repeats, which needs each file from
before the first replay. From 2.30 it records only the first call of a group, with the time of them all, so that
record's bandwidth is too low. Before 2.30 a group cannot be told from calls that were not sampled, so its time
counts once for each of its calls.
"""

import io
from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated, Literal

import msgspec

from fabricwatch.events import P2pTiming, Timing, short_host
from fabricwatch.parsing.job.nccl import normal_id

MAX_BYTES = 1 << 53

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**63 - 1)]
_Bytes = Annotated[int, msgspec.Meta(ge=0)]
_Size = Annotated[int, msgspec.Meta(ge=1, le=10_000_000)]
_Microseconds = Annotated[float, msgspec.Meta(ge=0, le=1e16)]


class _Header(msgspec.Struct, gc=False):
    id: Annotated[str, msgspec.Meta(max_length=18)]
    rank: _Count
    n_ranks: _Size
    nnodes: Annotated[int, msgspec.Meta(ge=0, le=10_000_000)] = 0
    comm_name: str | None = None  # from NCCL 2.30, which records every call but for small and grouped ones


class _Metadata(msgspec.Struct, gc=False):
    hostname: Annotated[str, msgspec.Meta(max_length=255)]
    pid: _Count
    dump_timestamp_us: _Microseconds | None = None


class _Collective(msgspec.Struct, gc=False):
    coll: str
    coll_sn: _Count
    coll_msg_size_bytes: _Bytes
    coll_exec_time_us: _Microseconds
    coll_timing_source: str = "unknown"


class _PointToPoint(msgspec.Struct, gc=False):
    p2p: str
    p2p_sn: _Count
    p2p_peer: _Count
    p2p_msg_size_bytes: _Bytes
    p2p_exec_time_us: _Microseconds
    p2p_timing_source: str = "unknown"


class _Record(msgspec.Struct, gc=False):
    header: _Header
    metadata: _Metadata
    coll_perf: _Collective | None = None
    p2p_perf: _PointToPoint | None = None


class _UsualCollective(_Collective):
    """With names that need not be built, hashed and freed again for each record."""

    coll: Literal["AllReduce", "AllGather", "ReduceScatter", "Broadcast", "Reduce", "AlltoAll"]
    coll_timing_source: Literal["kernel_gpu", "kernel_cpu", "collective_cpu", "unknown"] = "unknown"


class _UsualRecord(_Record):
    coll_perf: _UsualCollective | None = None


_decoder, _usual_decoder = msgspec.json.Decoder(_Record), msgspec.json.Decoder(_UsualRecord)
_normal_id = lru_cache(maxsize=16384)(normal_id)


def parse_record(text: str, source: str, line: int) -> Timing:
    """Raises ValueError if the record is torn or lacks a field."""
    try:
        record = _decoder.decode(text)
    except msgspec.DecodeError as error:
        raise ValueError(f"Inspector record: {error}") from None
    return _timings([record], source, line)[0]


def parse_records(text: str, source: str, first: int) -> list[Timing] | None:
    """Reads lines that are all whole records of the usual kinds, at once. Returns None if any is something else."""
    if not text.endswith("\n"):
        return None
    # This finds the lines' ends several times as quickly as str's own methods.
    records = map(_usual_decoder.decode, io.BytesIO(text.encode()))
    try:
        return _timings(records, source, first)
    except (ValueError, RecursionError):
        return None


def _unwrapped(size: int) -> int:
    """Reads the size of a ``uint8`` buffer. Inspector takes its elements for -1 bytes each, so the product wraps."""
    if not 0 < 2**64 - size < MAX_BYTES:
        raise ValueError("Inspector record: the size is out of range")
    return 2**64 - size


def _timings(records: Iterable[_Record], source: str, first: int) -> list[Timing]:
    timings: list[Timing] = []
    name, host, pid = "", "", 0
    comms: dict[str, str] = {}
    for line, record in enumerate(records, first):
        head, meta = record.header, record.metadata
        if head.rank >= head.n_ranks:
            raise ValueError("Inspector record: rank is not below n_ranks")
        if meta.hostname != name or meta.pid != pid:  # records share these objects
            name, host, pid = meta.hostname, short_host(meta.hostname), meta.pid
        comm = comms.get(head.id) or comms.setdefault(head.id, _normal_id(head.id))
        time = meta.dump_timestamp_us / 1e6 if meta.dump_timestamp_us else None
        if c := record.coll_perf:
            size = c.coll_msg_size_bytes
            timing = Timing(
                time, host, source, line, pid, comm, head.rank, head.n_ranks, head.nnodes,
                c.coll, c.coll_sn, size if size < MAX_BYTES else _unwrapped(size), c.coll_exec_time_us / 1e6,
                c.coll_timing_source, None, None, head.comm_name is not None,
            )  # fmt: skip
        elif p := record.p2p_perf:
            size = p.p2p_msg_size_bytes
            timing = P2pTiming(
                time, host, source, line, pid, comm, head.rank, head.n_ranks, head.nnodes,
                p.p2p, p.p2p_sn, size if size < MAX_BYTES else _unwrapped(size), p.p2p_exec_time_us / 1e6,
                p.p2p_timing_source, None, p.p2p_peer, True,
            )  # fmt: skip
        else:
            raise ValueError("Inspector record: no coll_perf or p2p_perf")
        timings.append(timing)
    return timings
