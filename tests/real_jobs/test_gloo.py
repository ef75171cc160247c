"""Four real PyTorch processes on Gloo, judged by their output and Flight Recorder dumps."""

import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from tests.real_jobs.tools import HERE, fabricwatch, real_python


def run_job(folder, scratch, fault, rank, dump_format, meanwhile=None, timeout=8):
    """Leaves job.log and the dumps in the folder, and returns torchrun's exit status."""
    folder.mkdir()
    # Rendezvous goes through files, since PyTorch's TCP store listens on every interface.
    command = [
        real_python(),
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=4",
        "--local-addr=127.0.0.1",
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={scratch / 'rendezvous'}",
        f"--log-dir={scratch / 'torchrun'}",
        HERE / "gloo_job.py",
    ]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "JOB_STORE": str(scratch / "store"),
        "JOB_FOLDER": str(folder),
        "JOB_FAULT": fault,
        "JOB_FAULTY_RANK": str(rank),
        "JOB_DUMP_FORMAT": dump_format,
        "JOB_TIMEOUT_SECONDS": str(timeout),
    }
    with (folder / "job.log").open("wb") as log:
        job = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        if meanwhile:
            meanwhile(job)
        return job.wait(180)
    finally:
        job.terminate()  # on SIGKILL torchrun would leave its workers behind
        job.wait()


@pytest.mark.parametrize("dump_format", ["pickle", "json"])
def test_a_healthy_job_has_no_incident(tmp_path, dump_format):
    folder = tmp_path / "job"
    assert run_job(folder, tmp_path, "none", 0, dump_format) == 0
    assert len(list(folder.glob("trace_rank_*"))) == 4

    result = fabricwatch("diagnose", "--json", folder)

    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads(result.stdout)["incidents"] == []


@pytest.mark.parametrize(
    ("fault", "rank", "dump_format", "cause"),
    [
        ("skip", 2, "pickle", "rank_missing"),
        ("skip", 0, "json", "rank_missing"),
        ("other", 1, "json", "collective_mismatch"),
        ("other", 3, "pickle", "collective_mismatch"),
        ("raise", 3, "pickle", "rank_crashed"),
        ("kill", 1, "json", "rank_crashed"),
    ],
)
def test_the_faulty_rank_is_named(tmp_path, fault, rank, dump_format, cause):
    folder = tmp_path / "job"
    assert run_job(folder, tmp_path, fault, rank, dump_format) != 0
    assert len(list(folder.glob("trace_rank_*"))) == (3 if fault == "kill" else 4)

    result = fabricwatch("diagnose", "--json", folder)

    assert result.returncode == 1, result.stdout + result.stderr
    incident = json.loads(result.stdout)["incidents"][0]
    assert (incident["cause"], incident["culprit"]["ranks"]) == (cause, [rank])


def workers(launcher):
    """The pid of each rank."""
    found = {}
    for pid in Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split():
        variables = Path(f"/proc/{pid}/environ").read_text().split("\0")
        found |= {int(each[5:]): int(pid) for each in variables if each.startswith("RANK=")}
    return found


def test_stacks_show_who_waits_and_who_does_not(tmp_path):
    folder, forms, pids = tmp_path / "job", {"text": [], "native": ["--native"], "json": ["--json"]}, {}

    def take_stacks(job):
        while not list(folder.glob("trace_rank_*")):  # the first is written at the stall
            assert job.poll() is None
            time.sleep(0.1)
        pids.update(workers(job.pid))
        for form, flags in forms.items():
            for rank, pid in pids.items():
                command = [Path(real_python()).with_name("py-spy"), "dump", "--pid", str(pid), *flags]
                (tmp_path / f"{form}_rank_{rank}.txt").write_bytes(subprocess.check_output(command))
        job.terminate()

    run_job(folder, tmp_path, "skip", 2, "pickle", take_stacks, timeout=120)

    for form in forms:
        lines = fabricwatch("parse", *tmp_path.glob(f"{form}_rank_*")).stdout.splitlines()
        stacks = {event["rank"]: event for event in map(json.loads, lines) if event.get("origin") == "stack"}
        assert {rank: event["pid"] for rank, event in stacks.items()} == pids
        assert re.fullmatch(r"\S*gloo_job.py:\d+ in load_batch", stacks[2]["text"])
        assert "unfinished" not in stacks.pop(2)
        ((text, unfinished),) = {(event["text"], event["unfinished"]) for event in stacks.values()}
        assert re.fullmatch(r"\S*gloo_job.py:\d+ in train, waiting in all_reduce", text)
        assert unfinished == 1
