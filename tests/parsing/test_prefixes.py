"""Stamps, launchers' labels and container runtimes' wrappers."""

import json
from zoneinfo import ZoneInfo

import pytest

from fabricwatch import events as e
from support.logs import OOM, WATCHDOG, T, coll, info, only, read, record

UTC_STAMP = "2026-03-02T14:07:11.250000000Z"
LABELS = [
    " 7: ", "007: ", "P1  7: ", "[default3]:", "[1,7]<stdout>:", "[prterun-a-1@1,7][gpu-a01:99]<stderr>: ",
    "[1,mpirank:7,algo-1]<stdout>:", "\x1b[36m(Worker[rank=0] pid=4120, ip=10.0.0.11)\x1b[0m ", "(pid=4120) ",
    "[pod/train-0/main] ", "gpu-a01: ", "10.0.0.11: ", "trainer-1  | ", " 7: [default3]:",
    f"[pod/train-0/main] {UTC_STAMP} [default3]:", f"{UTC_STAMP} stdout F  7: [default3]:",
]  # fmt: skip


def docker(text, stream="stdout"):
    return json.dumps({"log": text, "stream": stream, "time": UTC_STAMP}, separators=(",", ":"))


@pytest.mark.parametrize(
    ("stamp", "time"),
    [
        ("", None),
        ("[2026-03-02 14:07:11] ", T),
        ("[2026-03-02 14:07:11.250] ", T + 0.25),
        ("[2026-03-02T15:07:11.250000+0100] ", T + 0.25),
        ("2026-03-02T09:07:11-05:00 ", T),
        ("2026/03/02 14:07:11,5 ", T + 0.5),
        ("[1772460431.250000] ", T + 0.25),
        ("[1772460431]", T),
        ("1772460431.25 ", T + 0.25),
        ("2026-03-02 14:07:11", T),
        ("2026-03-02T14:07:11.25Z", T + 0.25),
        ("2026-03-02T15:07:11+0100", T),
        ("1772460431.250000", T + 0.25),
        ("[14:07:11] ", None),
        ("[2026-13-45 14:07:11] ", None),
    ],
)
def test_nccl_stamps(stamp, time):
    assert [(event.time, event.host) for event in read(*[stamp + coll()] * 3)] == [(time, "gpu-a01")] * 3


@pytest.mark.parametrize(
    ("line", "time"),
    [
        (f"[rank3]:[E302 14:07:11.908271257 ProcessGroupNCCL.cpp:616] {WATCHDOG}", T),
        (f"[E1231 14:07:11.908271257 ProcessGroupNCCL.cpp:616] {WATCHDOG}", T - 61 * 86400),
        ("(APIServer pid=7) INFO 03-02 14:07:11 [api_server.py:9] Starting vLLM API server 0", T),
        ("Since 03-02 14:07:11: Starting vLLM API server 0", None),
        (f"[E ProcessGroupNCCL.cpp:475] {WATCHDOG}", None),
        ("Mar  2 14:07:11 gpu-a01 kernel: NVRM: Xid (PCI:0000:5d:00): 79, pid=1", T),
        ("[Mon Mar  2 14:07:11 2026] NVRM: Xid (PCI:0000:5d:00): 79, pid=1", T),
        ("[12345.678901] NVRM: Xid (PCI:0000:5d:00): 79, pid=1", None),
        ("slurmstepd: error: *** JOB 1234567 ON gpu-a01 CANCELLED AT 2026-03-02T14:07:11 ***", T),
        ("Saving checkpoint to /runs/2025-01-01_10:00:00/last", None),
    ],
)
def test_other_stamps(line, time):
    assert only(line).time == time


def test_the_zone_applies_only_to_stamps_that_name_none():
    lines = ["[2026-03-02 15:07:11] ", "[2026-03-02T14:07:11Z] ", "[1772460431] "]
    assert [event.time for event in read(*(s + coll() for s in lines), zone=ZoneInfo("Europe/Paris"))] == [
        T
    ] * 3


def test_a_runtime_stamp_beats_one_without_a_zone_only():
    own = ["[2026-03-02 19:00:00] ", "[1772460430.5] "]
    assert [event.time for event in read(*(f"{UTC_STAMP} stdout F {s}{coll()}" for s in own))] == [
        T + 0.25,
        T - 0.5,
    ]


@pytest.mark.parametrize("label", LABELS)
def test_every_kind_of_line_is_read_under_a_label(label):
    lines = [coll(), "[rank11]: ValueError: bad", "KeyError: 3", "step 5 | lr 0.1", record()]
    call, labelled, bare, step, timing = read(*(label + line for line in lines))
    assert (call.host, call.pid, labelled.rank, step.step, timing.seq) == ("gpu-a01", 4120, 11, 5, 7)
    assert (bare.text, bare.host) == ("KeyError: 3", "gpu-a01")


def test_pytorchs_rank_beats_the_local_one_before_it():
    assert only(f"[rank0]:[rank8]: {OOM}").rank == 8


def test_pdsh_names_a_host_before_nccl_has():
    fault = only(f"gpu-a01.example.org: [rank8]: {OOM}")
    assert (fault.host, fault.rank) == ("gpu-a01", 8)


@pytest.mark.parametrize(
    ("earlier", "rank"),
    [
        ([], None),
        (["7: [rank7]: hello"], 7),
        (["2: [rank2]: hello"], 7),
        (["3: RANK=3 LOCAL_RANK=3"], 7),
        (["0: [rank0]: hello"], None),
        (["7: RANK=7 LOCAL_RANK=0"], None),
        (["7: node rank 7, local rank 7"], None),
        (["7: [rank56]: hello"], None),
        (["0: [rank1]: hello", "7: [rank7]: hello"], None),
        (["2: [rank2]: hello", "7: " + info("hello", pid=1), "7: " + info("hello", pid=2)], None),
    ],
)
def test_a_task_is_a_rank_only_where_the_log_shows_it(earlier, rank):
    assert read(*earlier, f"7: {OOM}")[-1].rank == rank


def test_mpirun_tags_are_tasks_too():
    assert read("[1,2]<stdout>:[rank2]: hello", f"[1,5]<stderr>:{OOM}")[-1].rank == 5


def test_partial_records_are_joined_by_stream():
    line = coll()
    cri = [f"stdout P {line[:50]}", f"stderr F {OOM}", f"stdout P {line[50:90]}", f"stdout F {line[90:]}"]
    wrapped = [docker(line[:50]), docker(OOM + "\n", "stderr"), docker(line[50:] + "\r\n")]
    for lines in ([f"{UTC_STAMP} {part}" for part in cri], wrapped):
        assert [(type(event), event.time) for event in read(*lines)] == [
            (e.Fault, T + 0.25),
            (e.Collective, T + 0.25),
        ]


def test_a_record_that_never_ends_is_still_read():
    assert only(f"{UTC_STAMP} stderr P {OOM}").name == "gpu_out_of_memory"


def test_a_bars_updates_keep_the_time_of_their_record():
    bars = "".join(f"\r {n}%|# | {n}/100 [00:02<01:00,  2.00s/it]" for n in (1, 2, 3))
    for line in (f"{UTC_STAMP} stderr F {bars}", f"{UTC_STAMP} stderr P {bars}", docker(bars)):
        assert [(event.step, event.time) for event in read(line)] == [(n, T + 0.25) for n in (1, 2, 3)]


def test_rays_folding_is_reported_once():
    events = read(*[f"(W pid=1) {coll()}\x1b[32m [repeated 15x across cluster]\x1b[0m"] * 2)
    assert [event.reason for event in events if isinstance(event, e.Loss)] == ["folded"]
