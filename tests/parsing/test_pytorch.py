import pytest

from fabricwatch import events as e
from support.logs import WATCHDOG, coll, info, only, read

LOG = "[E302 14:07:11.408271257 ProcessGroupNCCL.cpp:616] "
COUNTS = "last enqueued NCCL work: 41, last completed NCCL work: 40."


@pytest.mark.parametrize(
    ("prefix", "rank"),
    [
        ("[E ProcessGroupNCCL.cpp:475] ", None),
        ("[rank11]:[E ProcessGroupNCCL.cpp:563] ", 11),
        (f"[rank11]:{LOG}", 11),
        (f" 24%|## | 0/9 [00:00<?, ?it/s][rank11]:{LOG}", 11),
        (info("Connected all ri") + f"[rank11]:{LOG}", 11),
    ],
)
def test_a_timeout_under_each_prefix(prefix, rank):
    t = only(f"{prefix}[Rank 3] {WATCHDOG}")
    assert (t.rank, t.group_rank, t.seq, t.op, t.numel_in, t.waited) == (rank, 3, 41, "ALLREDUCE", 8, 600.041)


def test_the_oldest_timeout_has_no_sizes():
    event = only(WATCHDOG.replace(" NumelIn=8, NumelOut=8,", "").replace("ALLREDUCE", "_ALLGATHER_BASE"))
    assert (event.op, event.numel_in, event.waited) == ("_ALLGATHER_BASE", None, 600.041)


def test_the_exception_and_its_what_are_no_new_timeouts():
    again = f"[PG 0 Rank 3] Process group watchdog thread terminated with exception: [Rank 3] {WATCHDOG}"
    lines = [f"[rank3]:{LOG}[Rank 3] {WATCHDOG}", f"[rank3]:{LOG}{again}", f"  what():  {again}"]
    assert only(*lines).line == 1


def test_a_wrapped_message_is_joined_and_a_cut_one_kept():
    line = f"[rank3]:{LOG}[Rank 3] {WATCHDOG}"
    assert only(line[:170], line[170:]).waited == 600.041
    assert [type(event) for event in read(coll(), line[:170], coll())] == [
        e.Collective,
        e.Timeout,
        e.Collective,
    ]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (f"[PG 1 Rank 3] Timeout at NCCL work: 41, {COUNTS}", ("local-1", 3, 41, 40)),
        (f"[PG 0 Rank 11] Exception (either an error or timeout) detected by watchdog at work: 41, {COUNTS}", ("0", 11, 41, 40)),
        ("[PG ID 2 PG GUID 7(tp) Rank 3]  failure detected by watchdog at work sequence id: 41 PG status: last enqueued work: 41, last completed work: -1", ("7", 3, 41, 0)),
        (f"[PG ID 2 PG GUID 7 Rank 3] Received a dump signal due to a collective timeout from  rank 7. L{COUNTS[1:]}", ("0", 11, 41, 40)),
        (f"[PG 1 Rank 3] Timeout at NCCL work: 41, {COUNTS.replace('40', '18446744073709551615')}", ("local-1", 3, 41, 0)),
    ],
)  # fmt: skip
def test_group_status(message, expected):
    status = only(f"[rank11]:{LOG}{message}")
    assert (status.rank, status.group, status.group_rank, status.enqueued, status.completed) == (
        11,
        *expected,
    )


def test_torchruns_table_ties_a_traceback_to_its_rank():
    table = [
        "[0]:", "  time      : 2026-03-02_14:07:11", "  host      : gpu-a01.example.org",
        "  rank      : 11 (local_rank: 3)", "  exitcode  : 1 (pid: 4120)", "  ValueError: bad", "=====", "KeyError: 1",
    ]  # fmt: skip
    setup, inside, after = read(*table)
    assert (setup.host, setup.pid, setup.value) == ("gpu-a01", 4120, "11")
    assert [(fault.host, fault.rank) for fault in (inside, after)] == [("gpu-a01", 11), (None, None)]


TC = "[TC][rank=1][name={}] "
TIMED_OUT = "Operation timed out after 600412 ms"
ABORTING = "Aborting process on rank 1 due to timeout - timeout watchdog detected operation timeout"


@pytest.mark.parametrize(("label", "group", "rank"), [("[rank9]:", "7", 9), ("", "7", None), ("", "0", 1)])
def test_the_rewritten_backends_timeout_counts_once(label, group, rank):
    t = only(*(label + LOG + TC.format(group) + message for message in (TIMED_OUT, ABORTING)))
    assert (type(t), t.rank, t.group, t.group_rank, t.waited) == (e.Timeout, rank, group, 1, 600.412)


def test_its_abort_alone_is_a_timeout_unless_an_error_caused_it():
    assert only(LOG + TC.format(0) + ABORTING).waited is None
    assert e.Timeout not in map(type, read(LOG + TC.format(0) + ABORTING.replace("n timeout", "n error")))


@pytest.mark.parametrize("started", ["-1 ()", "41 (ALLREDUCE)", "-1"])
def test_a_status_that_names_the_last_started_work(started):
    counts = f"last enqueued work: 41, last started work: {started}, last completed work: 40"
    status = only(f"{LOG}[PG ID 1 PG GUID 4(tp) Rank 3]  failure detected by watchdog: PG status: {counts}")
    assert (status.group, status.enqueued, status.completed) == ("4", 41, 40)
