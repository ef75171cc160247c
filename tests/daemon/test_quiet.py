"""The real daemon beside jobs that are silent for a reason, and logs that lose lines or lie unread."""

import os
import signal
import subprocess
import sys
import time

import pytest

from fabricwatch.alerting.pages import SETTLE
from fabricwatch.config import StallConfig
from fabricwatch.daemon.liveness import Processes
from fabricwatch.daemon.pod_pids import PodPids
from fabricwatch.sources.logs import follow, tail
from fabricwatch.state.job import Job
from fabricwatch.state.processes import Process
from support.fake_job import FakeJob
from support.planted import limits
from tests.daemon import faults

SAVER = """
import os, sys, time
while sys.stdin.readline():
    with open(sys.argv[1], "wb", buffering=0) as file:
        while os.path.exists(sys.argv[1]):
            os.pwrite(file.fileno(), bytes(1 << 20), 0)
            time.sleep(0.05)
"""


def quiet(daemon):
    return daemon.status()["jobs"][0]["quiet"] or ""


def test_a_suspended_job_is_no_stall_and_one_stopped_rank_is(run, train, processes):
    daemon = run()
    train(daemon, processes=processes).hang(missing=0)
    for child in processes:
        child.send_signal(signal.SIGSTOP)
    daemon.wait_until(lambda: "suspended" in quiet(daemon), "the suspension")
    daemon.let_pass(2.5)
    assert (daemon.alerts(), daemon.status()["incidents"]) == ([], [])
    processes[0].send_signal(signal.SIGCONT)
    daemon.wait_until(lambda: daemon.firing("TrainingIncident"), "a page")
    (incident,) = daemon.status()["incidents"]
    assert (incident["reason"], incident["culprit"]["ranks"]) == ("process_stopped", [1])
    assert f"kill -CONT {processes[1].pid}" in incident["next_step"]


def test_a_rank_that_writes_fast_is_said_to_be_saving_and_pages_once_it_stops(
    run, train, processes, stack, tmp_path
):
    checkpoint, daemon = tmp_path / "model.bin", run()
    saver = stack.enter_context(
        subprocess.Popen([sys.executable, "-Sc", SAVER, checkpoint], stdin=subprocess.PIPE)
    )
    stack.callback(saver.kill)
    job = train(daemon, processes=[saver, processes[0]])
    os.write(saver.stdin.fileno(), b"save\n")
    daemon.wait_until(checkpoint.exists, "the save")
    job.hang(missing=0)
    daemon.wait_until(lambda: "probably saving" in quiet(daemon), "the explanation")
    daemon.let_pass(SETTLE + 1.2)
    assert quiet(daemon).startswith("rank 0 ")
    assert daemon.metric("job_watched_timestamp_seconds", phase="checkpoint")
    assert daemon.alerts("TrainingIncident") == []
    checkpoint.unlink()
    daemon.wait_until(lambda: daemon.firing("TrainingIncident"), "a page")
    assert daemon.status()["incidents"][0]["culprit"]["ranks"] == [0]


def test_a_bar_counts_from_when_it_is_drawn_though_its_line_has_not_ended(run, train):
    daemon = run()
    job = train(daemon)
    job.stop()
    job.write(0, "\rProcessed prompts:   0%|          | 0/256 [00:00<?, ?it/s]")
    daemon.wait_until(lambda: daemon.metric("job_stall_limit_seconds") == 600, "the bar's allowance")
    assert daemon.metric("job_watched_timestamp_seconds", phase="evaluation")


def test_an_old_bar_with_no_time_does_not_delay_a_hang_that_is_found_at_the_start(run, logs):
    job = FakeJob(logs).begin()
    for _ in range(4):
        job.step()
    job.hang(missing=1)
    (logs / "console.log").write_text("Loading shards:  50%|#####     | 1/2 [00:02<00:02,  2.00s/it]\n")
    os.utime(logs / "console.log", (time.time() - 100,) * 2)
    daemon = run()
    assert daemon.wait_until(lambda: daemon.firing("TrainingIncident"), "a page")


def test_a_process_in_a_frozen_cgroup_is_stopped(tmp_path):
    for name, text in {
        "uptime": "1000 0", "7/stat": "7 (python) S" + " 0" * 30, "7/cgroup": "0::/slurm/job_1\n",
        "fs/cgroup/slurm/job_1/cgroup.events": "populated 1\nfrozen 1\n",
    }.items():  # fmt: skip
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    job = Job(1, processes={"n0:7": Process("n0", 7, "job.log")}, first_seen=5000)
    job.progress.beat("step", 5000)
    (event,) = Processes(StallConfig(), PodPids(tmp_path), tmp_path).changes([job], {"n0"}, 5003)
    assert event.state == "stopped"


def copytruncate(daemon, job, path):
    path.write_text("")


def while_down(daemon, job, path):
    daemon.stop()
    job.step()
    path.unlink()
    job.step()
    daemon.start()


def rotated_twice_while_down(daemon, job, path):
    daemon.stop()
    for number in (2, 1):
        job.step()
        os.utime(path, (3 - number,) * 2)
        path.rename(f"{path}.{number}")
    job.step()
    daemon.start()


def nul_bytes(daemon, job, path):
    job.write(1, "\0" * 200)


def long_line(daemon, job, path):
    job.write(1, "x" * 100_000 + job.call_line(1))
    job.write(0, job.call_line(0))


def rotated(daemon, job, path):
    path.rename(f"{path}.1")


@pytest.mark.parametrize(
    "lose", [copytruncate, while_down, rotated_twice_while_down, nul_bytes, long_line, rotated]
)
def test_a_rank_whose_log_may_have_lost_lines_is_not_blamed_for_a_hang(run, logs, lose):
    daemon = run(planted=[limits(follow, NUL_WAIT=0.2), limits(tail, GRACE=0.2)])
    job = FakeJob(logs, ranks=3).begin()
    for _ in range(4):
        job.step()
    daemon.wait_until(lambda: daemon.metric("events_total", kind="collective") == 12, "the first steps")
    lose(daemon, job, job.paths[1])
    job.step()
    daemon.let_pass(0.5)
    job.hang(missing=1)
    daemon.let_pass(1)  # on a slow machine, the stall may be older than the last call
    (incident,) = daemon.wait_until(lambda: daemon.status()["incidents"], "the stall")
    assert incident["culprit"]["ranks"] == ([1] if lose is rotated else [])
    assert (f"{job.paths[1]} m" in daemon.blind_spots()) == (lose is not rotated)


def test_a_log_that_is_cut_after_the_hang_leaves_its_culprit(run, train):
    daemon = run()
    job = train(daemon, ranks=3)
    job.hang(missing=1)
    daemon.wait_until(lambda: daemon.firing("TrainingIncident"), "a page")
    job.paths[1].write_text("")
    daemon.wait_until(lambda: daemon.metric("events_total", kind="loss"), "the loss")
    daemon.let_pass(0.3)
    assert daemon.status()["incidents"][0]["culprit"]["ranks"] == [1]


def test_a_backlog_blinds_only_its_own_job_and_says_so(run, train, logs):
    behind = FakeJob(logs, number=2).begin()
    for _ in range(4):
        behind.step()
    for path in (behind.paths[0], logs / "samples.log"):
        with path.open("a") as file:
            file.write("a sample of generated text\n" * 400_000)
    daemon = run(planted=[faults.slow_reader])
    job = train(daemon)
    job.hang(missing=1)
    daemon.wait_until(lambda: daemon.firing("TrainingIncident"), "a page")
    assert {alert["labels"]["job_id"] for alert in daemon.alerts()} == {job.id}
    assert (
        daemon.metric("blind", signal="backlog")
        == daemon.metric("job_blind", signal="backlog", job_id=behind.id)
        == 1
    )
    assert daemon.metric("job_blind", signal="backlog", job_id=job.id) is None
    assert f"job {behind.id}: one of its logs" in daemon.blind_spots()
