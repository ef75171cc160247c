"""Four processes on the real NCCL library, watched by the real sidecar through their logs, RAS and the probe."""

import json
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest

from support.daemon_process import Daemon
from tests.real_jobs.nccl_job import FAULTY_HOST, FAULTY_RANK, RANKS, Job, prepare
from tests.real_jobs.tools import fabricwatch, real_python

PACKAGES = {"older": "older-nccl", "newest": "lib/python*/site-packages"}
# A rank may take ten minutes to join, by default.
SHORT_START_UP = "[stall]\nallowance = 10"


@pytest.fixture(scope="module", params=PACKAGES)
def nccl(request, tmp_path_factory):
    (path,) = Path(real_python()).parents[1].glob(f"{PACKAGES[request.param]}/nvidia/nccl/lib/libnccl.so.2")
    return prepare(path, tmp_path_factory.mktemp(request.param))


@pytest.fixture
def probe(tmp_path, monkeypatch, tmp_path_factory):
    """The variables that ``probe env`` gives a shell."""
    (tmp_path / "probe").mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp()))
    monkeypatch.setenv("FABRICWATCH_PROBE_DIR", str(tmp_path / "probe"))
    script = f"{fabricwatch('probe', 'env').stdout} /usr/bin/env"
    return dict(
        line.split("=", 1)
        for line in subprocess.check_output(["/bin/sh", "-c", script], env={}, text=True).splitlines()
    )


def on_logs_and_ras(folder, job, *flags, config=""):
    return Daemon(folder, "--logs", f"{job.logs}/*.log", "--ras", job.ras, *flags, config=config)


def failures(daemon):
    """The sidecar also says that a job on several hosts should not use plain sockets."""
    return [found for found in daemon.status()["incidents"] if found["cause"] != "misconfiguration"]


def accused(daemon):
    """Waits for a verdict with a culprit, and returns its cause, reason and ranks."""
    (found,) = daemon.wait_until(lambda: [i for i in failures(daemon) if i["culprit"]["ranks"]], "a culprit")
    # RAS can name a lost process by its address alone, which both pretend hosts have.
    assert set(found["culprit"]["hosts"]) - {"127.0.0.1"} == {FAULTY_HOST}
    return found["cause"], found["reason"], found["culprit"]["ranks"]


def events_in(folder):
    return [json.loads(line) for line in fabricwatch("parse", folder).stdout.splitlines()]


def test_a_healthy_job_is_quiet_and_the_probe_counts_what_its_coll_lines_do(nccl, probe, tmp_path):
    job = Job(nccl, tmp_path, **probe)
    with on_logs_and_ras(tmp_path, job, "--probe", tmp_path / "probe") as daemon, job:
        job.wait_for_last_step()
        job.leave()
        daemon.wait_until(
            lambda: [j["state"] for j in daemon.status()["jobs"]] == ["exited"], "the job's end"
        )
        daemon.let_pass(7)
        assert not failures(daemon)
        assert not daemon.alerts("SilentStall")
        assert {"collectives", "timing", "probe"} <= set(daemon.status()["jobs"][0]["signals"])
    logged = Counter((e["pid"], e["op"]) for e in events_in(job.logs) if e["kind"] == "collective")
    probed = events_in(tmp_path / "probe")
    assert len(logged) == 3 * RANKS
    assert Counter((e["pid"], e["op"]) for e in probed if e["kind"].endswith("timing")) == logged
    for sample in (event for event in probed if event["kind"] == "probe"):
        world, pair = sample["communicators"]
        (transfers,) = world.get("sends", world.get("receives")).values()
        calls = logged[sample["pid"], "AllReduce"]
        assert world["collectives"] == pair["collectives"] == transfers == [calls] * 3
        assert "skipped" not in sample


@pytest.mark.parametrize(
    ("fault", "causes"),
    [
        ("stops", {"rank_missing"}),
        ("other", {"collective_mismatch"}),
        # To RAS a killed process looks like a stopped one, for a minute.
        ("SIGKILL", {"rank_missing", "rank_crashed"}),
        ("SIGSTOP", {"rank_missing"}),
    ],
)
def test_logs_and_ras_name_the_faulty_rank(nccl, tmp_path, fault, causes):
    job = Job(nccl, tmp_path, fault)
    with on_logs_and_ras(tmp_path, job) as daemon, job:
        job.wait_for_fault()
        cause, _, ranks = accused(daemon)
        assert (cause in causes, ranks) == (True, [FAULTY_RANK]), cause
        assert daemon.metric("source_up", source="ras") == 1 or fault == "SIGSTOP"


def test_a_rank_that_never_joins_is_a_lead_since_it_has_no_output(nccl, tmp_path):
    job = Job(nccl, tmp_path, "never_joins")
    with on_logs_and_ras(tmp_path, job, config=SHORT_START_UP) as daemon, job:
        (found,) = daemon.wait_until(lambda: failures(daemon), "a verdict")
    assert (found["cause"], found["reason"], found["culprit"]["ranks"]) == (
        "rank_missing",
        "never_joined",
        [],
    )
    assert [lead["ranks"] for lead in found["leads"]] == [[FAULTY_RANK]]


@pytest.mark.parametrize(
    ("fault", "cause", "reason", "alone"),
    [
        ("gpu_stuck", "rank_missing", "gpu_stuck", False),
        ("stops", "rank_missing", "rank_behind", True),
        ("other", "collective_mismatch", "different_calls", True),
        ("SIGKILL", "rank_crashed", "process_gone", True),
    ],
)
def test_the_probe_names_the_faulty_rank_within_ten_seconds(
    nccl, probe, tmp_path, fault, cause, reason, alone
):
    job, flags = Job(nccl, tmp_path, fault, **probe), ("--probe", tmp_path / "probe")
    with Daemon(tmp_path, *flags) if alone else on_logs_and_ras(tmp_path, job, *flags) as daemon, job:
        began = job.wait_for_fault()
        assert accused(daemon) == (cause, reason, [FAULTY_RANK])
        assert time.time() - began < 10


def test_a_job_runs_on_when_the_probe_has_no_folder(nccl, probe, tmp_path):
    with Job(nccl, tmp_path, **probe | {"FABRICWATCH_PROBE_DIR": str(tmp_path / "missing")}) as job:
        job.wait_for_last_step()
        job.leave()
    assert [log.read_text().count("fabricwatch probe is off") for log in job.logs.iterdir()] == [1] * RANKS
    verdict = json.loads(fabricwatch("diagnose", "--json", job.logs).stdout)
    assert {found["cause"] for found in verdict["incidents"]} <= {"misconfiguration"}
