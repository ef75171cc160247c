"""PyTorch's profiler traces."""

import json
import tracemalloc
from datetime import UTC

import pytest

from fabricwatch import events as e
from fabricwatch.parsing.content import EventReader
from fabricwatch.parsing.job import trace_stream
from fabricwatch.parsing.lines.stamps import Calendar
from fabricwatch.parsing.parser import Tally
from support.logs import tables
from support.scenes import T0
from tests.parsing.traces import kernel, span, trace


def read(text, name="trace.json", block=1 << 16):
    data = text if isinstance(text, bytes) else text.encode()
    reader = EventReader(tables(), Calendar(UTC, T0), name, Tally())
    events = [event for at in range(0, len(data), block) for event in reader.feed(data[at : at + block])]
    return events + reader.feed(b"", final=True)


def test_each_kernel_is_one_timing_and_the_first_is_kept_apart():
    events = [
        kernel(2, 0.25, "_reduce_scatter_base", (1, 3), "7"),
        kernel(1, 0.5),
        span("user_annotation", "nccl:all_reduce", 0.9, 0.001),
        span("gpu_user_annotation", "nccl:all_reduce", 1, 0.5),
        span("kernel", "gemm", 0.5, 0.1),
        kernel(3, 0.125, "send", (1, 3), "7", **{"Dst Rank": 0}),
    ]
    found = read(trace(events, rank=3, host_name="gpu-7.example.org"))
    assert [
        (t.time - T0, t.op, t.bytes, t.duration, t.comm_rank, t.nranks, t.peer, t.clock) for t in found
    ] == [
        (1.5, "AllReduce", 2 << 20, 0.5, 3, 4, None, "trace_start"),
        (2.25, "ReduceScatter", 1 << 20, 0.25, 1, 2, None, "trace"),
        (3.125, "Send", 2 << 20, 0.125, 1, 2, 0, "trace"),
    ]
    assert {(type(t), t.rank, t.host, t.pid) for t in found} == {(e.Timing, 3, "gpu-7", 4120)}


def old_call(number, op, stream=20):
    inputs = {"Input Dims": [[8, 128]], "Input type": ["long int"]}
    return [
        span(
            "kernel",
            "ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t",
            number + 0.5,
            0.1,
            stream,
            correlation=number,
        ),
        span("cuda_runtime", "cudaLaunchKernel", number + 0.01, 0.001, correlation=number),
        span("user_annotation", f"nccl:{op}", number, 0.02, **inputs),
    ]


def test_an_old_kernel_is_named_by_the_annotation_around_its_launch():
    found = read(trace([*old_call(2, "all_reduce"), *old_call(1, "all_to_all")], rank=2))
    assert [(t.op, t.bytes, t.comm_rank, t.nranks) for t in found] == [("AlltoAll", 8192, 2, 4), ("AllReduce", 8192, 2, 4)]  # fmt: skip


def test_an_old_trace_with_several_groups_compares_no_ranks():
    events = [*old_call(1, "all_reduce"), *old_call(2, "all_reduce", stream=24)]
    one, other = ({(t.comm_id, t.nranks) for t in read(trace(events, rank))} for rank in (0, 1))
    assert not one & other
    assert {nranks for _, nranks in one} == {0}


def test_ranks_share_a_communicator_only_if_they_recorded_the_same_calls():
    def comm(rank, *ops):
        return read(trace([kernel(at, 0.1, op) for at, op in enumerate(ops)], rank))[0].comm_id

    assert comm(0, "allreduce", "broadcast") == comm(1, "allreduce", "send", "broadcast")
    assert comm(0, "allreduce", "broadcast") != comm(1, "allreduce", "broadcast", "allreduce")
    assert comm(0, "allreduce", "broadcast") != comm(1, "broadcast", "allreduce")


@pytest.mark.parametrize(("name", "host"), [("gpu-7_4120.17.pt.trace.json", "gpu-7"), ("worker_12.17.pt.trace.json", None)])  # fmt: skip
def test_the_files_name_gives_a_host_only_beside_the_right_pid(name, host):
    assert read(trace(old_call(1, "all_reduce")), name)[0].host == host


# Places within an event that look like its end.
TRICKY = [
    event
    for number in range(1, 60)
    for event in (
        *old_call(number, "all_reduce"),
        span("cpu_op", 'é}, {"x', 0, 0, stack=[{"a": 1}, {"b": [{}, {}]}]),
    )
]
FORMS = {
    "one line": trace(TRICKY),
    "many lines": trace(TRICKY, indent=2),
    "Windows": b"\xef\xbb\xbf" + trace(TRICKY, indent=2).replace("\n", "\r\n").encode(),
    "UTF-16": trace(TRICKY).encode("utf-16"),
    "events first": json.dumps(dict(sorted(json.loads(trace(TRICKY)).items(), reverse=True))),
}


@pytest.mark.parametrize("block", [997, 1 << 20])
@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_it_reads_the_same_however_it_was_saved_and_is_cut(monkeypatch, text, block):
    whole = read(trace(TRICKY))
    monkeypatch.setattr(trace_stream, "PIECE", 500)
    assert len(whole) == 59
    assert read(text, block=block) == whole


def test_memory_does_not_grow_with_the_events_that_are_of_no_use():
    data = trace([kernel(1, 0.5), *[span("cpu_op", "aten::add", 1, 1, shapes="1" * 2000)] * 8000]).encode()
    tracemalloc.start()
    assert len(read(data)) == 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(data) / 4


BAD = {
    "cut short": trace(TRICKY)[:-300],
    "no valid JSON": trace(TRICKY).replace('"X"', "X", 1),
    "no NCCL kernel": trace([span("cpu_op", "aten::add", 1, 1)]),
    "not a profiler trace": trace([kernel(1, 1), 7]),
    "nested": trace([kernel(1, 1)], extra="@").replace('"@"', "[" * 100_000 + "]" * 100_000),
}


@pytest.mark.parametrize("why", BAD)
def test_a_trace_that_cannot_be_used_is_skipped_with_the_cause(why):
    (loss,) = read(BAD[why])
    assert (loss.reason, why in loss.text) == ("unreadable", True)


def test_odd_values_in_one_event_cost_no_other():
    odd = [kernel(1, 1) | {"ts": "soon"}, kernel(2, 1) | {"args": []}, kernel(3, 1, dtype=5), {"name": 3}]
    launch = span("cuda_runtime", "cudaLaunchKernel", 1, 1, tid="main")
    assert [t.op for t in read(trace([*odd, launch, kernel(4, 1)]))] == ["SendRecv", "SendRecv", "AllReduce"]
