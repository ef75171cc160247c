"""Every shipped signature, against the lines in ``samples/``.

A file there has the name of its table. ``== name`` is followed by lines that the row of that name must be
the first to match, and ``== nothing`` by near misses that no row may match.
"""

import re
from collections import Counter
from pathlib import Path

import pytest

from fabricwatch import events as e
from fabricwatch.parsing.tables import fill
from support.logs import T, info, read, tables

ROWS = tables().signatures.rows
OWN_FAULTS = ("setup", "crash", "exception", "gpu")


def samples():
    for path in sorted(Path(__file__).with_name("samples").glob("*.txt")):
        for section in re.split(r"(?m)^== ", path.read_text())[1:]:
            name, *lines = section.strip().splitlines()
            yield from ((name, line) for line in lines)


SAMPLES = list(samples())


def faults(*lines):
    return [event for event in read(*lines) if isinstance(event, e.Fault)]


@pytest.mark.parametrize(("name", "line"), [sample for sample in SAMPLES if sample[0] != "nothing"])
def test_a_line_gets_its_own_row_and_fills_its_words(name, line):
    row, groups = tables().signatures.match(line)
    assert row.name == name
    found = faults(line, *["exits with return code = 1"] * (name == "logged_error"))
    assert [fault.name for fault in found] == ([] if row.role == "harmless" else [name])
    for fault in found:
        assert not re.search(r"\{\w+\}", fill(f"{row.meaning} {row.next_step}", fault.details or {}))
    assert row.role != "gpu" or "pci" in groups


@pytest.mark.parametrize("line", [line for name, line in SAMPLES if name == "nothing"])
def test_a_near_miss_is_no_fault(line):
    assert tables().signatures.match(line) is None
    assert faults(line, info(line)) == []


def test_every_row_has_a_name_of_its_own_and_a_sample():
    assert Counter(row.name for row in ROWS) == Counter({name for name, _ in SAMPLES} - {"nothing"})


def test_a_row_that_can_be_a_verdict_says_what_to_do():
    assert [
        r.name for r in ROWS if r.role in OWN_FAULTS and not (r.meaning and r.next_step and r.action)
    ] == []


def test_a_meaning_suits_one_rank_and_several():
    predicates = [row.meaning for row in ROWS if row.role in ("crash", "exception", "gpu")]
    assert [words for words in predicates if words.startswith(("was ", "is ", "has "))] == []


def test_only_proved_hardware_is_drained():
    drained = [row for row in ROWS if row.action == "drain"]
    assert drained
    assert all(row.hardware and row.fatal and row.owner == "operator" for row in drained)


@pytest.mark.parametrize(("row", "xid"), [(row.name, xid) for row in ROWS for xid in row.xids])
def test_a_bare_xid_means_what_the_kernels_line_does(row, xid):
    (fault,) = faults(f"NVRM: Xid (PCI:0000:5d:00): {xid}, pid=1")
    assert (fault.name, fault.details) == (row, {"pci": "0000:5d:00", "xid": str(xid)})


@pytest.mark.parametrize(
    ("line", "host", "pid", "rank"),
    [
        ("[rank0]: failed (exitcode: -9) local_rank: 3 (pid: 4123) of binary: python", None, 4123, None),
        ("srun: error: gpu-a01: tasks 2-3: Out Of Memory", "gpu-a01", None, None),
        ("srun: error: gpu-a[01-02]: tasks 0-15: Killed", None, None, None),
        ("mpirun noticed that process rank 3 with PID 1 on node a exited on signal 11 (x).", None, None, 3),
        (
            "RuntimeError: Rank 2, node gpu-a04, device 2, iteration 7: Unexpected result nan",
            "gpu-a04",
            None,
            2,
        ),
        ("Worker proc VllmWorker-1 died unexpectedly, shutting down executor.", None, None, 1),
        ("RuntimeError: DataLoader worker (pid 2081) is killed by signal: Killed.", None, None, None),
    ],
)
def test_a_report_is_about_the_process_that_it_names(line, host, pid, rank):
    (fault,) = faults(line)
    assert (fault.host, fault.pid, fault.rank) == (host, pid, rank)


def test_the_kernel_names_its_host():
    (fault,) = faults(
        "2026-03-02T14:07:11Z gpu-a01.example.org kernel: NVRM: Xid (PCI:0000:5d:00): 79, pid=1"
    )
    assert (fault.host, fault.time) == ("gpu-a01", T)


@pytest.mark.parametrize(
    ("location", "name"),
    [("transport/nvls.cc:244", "nvls_failure"), ("enqueue.cc:1402", "nccl_cuda_failure")],
)
def test_a_warning_is_known_by_its_place_in_nccls_source(location, name):
    (fault,) = faults(f"gpu-a01:4120:4127 [2] {location} NCCL WARN Cuda failure 1 'invalid argument'")
    assert (fault.name, fault.text) == (name, "Cuda failure 1 'invalid argument'")
