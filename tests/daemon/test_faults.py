"""The real daemon when its surroundings fail. The tailer's and the sender's own faults are tested with them."""

import json
import os
import signal
import time
from functools import partial

import pytest

from fabricwatch import engine
from fabricwatch.alerting.pages import SETTLE
from fabricwatch.daemon import service
from fabricwatch.metrics import ports
from fabricwatch.sources.logs.tail import Tailer
from fabricwatch.sources.node.sysfs import NicReader
from support.fake_job import FakeJob
from support.fake_sysfs import FakeSysfs
from support.planted import limits
from support.services import DEADLINE
from tests.daemon import faults


def threads(daemon):
    return min(len(os.listdir(f"/proc/{daemon.process.pid}/task")) for _ in range(20) if not time.sleep(0.01))


def test_a_hung_mount_fakes_no_stall_and_holds_up_nothing_else(run, train, tmp_path):
    shared, flag = tmp_path / "nfs", tmp_path / "hung"
    daemon = run("--logs", shared / "*.log", planted=[partial(faults.hung_mount, shared, flag)])
    remote, local = train(daemon, shared, number=1), train(daemon, number=2)
    before = threads(daemon)
    flag.touch()
    local.hang(missing=1)
    daemon.wait_until(lambda: daemon.firing("TrainingIncident"), "the other job's page")
    daemon.wait_until(lambda: f"{shared}/*.log: no answer" in daemon.blind_spots(), "the blind spot")
    assert {alert["labels"]["job_id"] for alert in daemon.alerts()} == {local.id}
    assert daemon.metric("source_up", source="logs") == 0
    assert threads(daemon) <= before
    assert daemon.stop() == 0

    daemon.start()
    local.resume()
    daemon.wait_until(lambda: not daemon.firing(), "the other job's recovery")
    flag.unlink()
    daemon.wait_until(lambda: daemon.metric("source_up", source="logs") == 1, "the mount's return")
    remote.finish(), local.finish()
    calls = sum(remote.calls + local.calls)
    daemon.wait_until(lambda: daemon.metric("job_ranks") is None, "both jobs to end")
    assert daemon.metric("events_total", kind="collective") == calls
    assert {alert["labels"]["job_id"] for alert in daemon.alerts()} == {local.id}


def test_files_that_cannot_be_read_for_a_while_fake_no_stall_and_lose_no_line(run, train, tmp_path):
    flag = tmp_path / "stale"
    daemon = run(planted=[partial(faults.stale_handles, flag), faults.no_inotify])
    job = train(daemon)
    flag.touch()
    daemon.wait_until(lambda: daemon.metric("source_up", source="logs") == 0, "the errors")
    daemon.let_pass(2.5)
    assert "Stale file handle" in daemon.blind_spots()
    assert daemon.metric("problems_total", reason="unreadable") > 0
    flag.unlink()
    job.finish()
    daemon.wait_until(lambda: daemon.metric("job_ranks") is None, "the job's end")
    assert daemon.metric("events_total", kind="collective") == sum(job.calls)
    assert daemon.alerts() == []


def test_a_counter_that_stops_reading_is_counted_and_absent_while_its_port_goes_on(run, tmp_path):
    sysfs = FakeSysfs(tmp_path / "sys")
    sysfs.add("mlx5_0")
    daemon = run("--sysfs-root", sysfs.root, planted=[limits(ports, LEAST_FRESH=0)])
    names = "rdma_transmitted_bytes_total", "ecn_marked_packets_total"
    daemon.wait_until(lambda: all(daemon.metric(name) == 0 for name in names), "the counters")
    daemon.let_pass(0.3)
    for file in "counters/port_xmit_data", "hw_counters/np_ecn_marked_roce_packets":
        sysfs.set("mlx5_0", file, "junk")
    for name in names:
        daemon.wait_until(lambda name=name: daemon.metric(name) is None, f"{name} to go")
    daemon.wait_until(lambda: daemon.metric("rdma_received_bytes_total") == 0, "the others")
    daemon.wait_until(
        lambda: daemon.metric("problems_total", reason="counter_unreadable") == 6, "three tries each"
    )


def test_a_hung_state_folder_holds_up_neither_alerts_nor_the_exit(run, train, tmp_path):
    flag = tmp_path / "hung"
    daemon = run(planted=[partial(faults.hung_mount, tmp_path / "daemon/state", flag)])
    flag.touch()
    train(daemon).time_out(missing=1)
    daemon.wait_until(lambda: daemon.firing("TrainingIncident"), "a page")
    daemon.wait_until(lambda: daemon.metric("problems_total", reason="state_not_saved"), "a skipped save")
    assert daemon.stop() == 0


def lose_a_group(text):
    snapshot = json.loads(text)
    for job in snapshot["state"]["jobs"].values():
        job["groups"] = {}
    return json.dumps(snapshot)


@pytest.mark.parametrize("damage", [lambda text: text[: len(text) // 2], lose_a_group])
def test_damaged_state_is_set_aside_and_the_logs_are_read_again(run, logs, damage):
    FakeJob(logs).begin().step(10)
    daemon = run()
    daemon.wait_until(lambda: daemon.metric("events_total", kind="collective"), "the logs")
    daemon.stop()
    path = daemon.state / "state.json"
    path.write_text(damaged := damage(path.read_text()))
    daemon.start()
    assert daemon.wait_until(lambda: daemon.metric("events_total", kind="collective"), "the logs") == 20
    assert daemon.metric("problems_total", reason="state_damaged") == 1
    assert (daemon.state / "state.damaged").read_text() == damaged
    daemon.wait_until(lambda: "damaged" in daemon.log(), "word of it")


def test_state_from_a_newer_version_is_refused_and_left_alone(run):
    daemon = run()
    daemon.stop()
    (path := daemon.state / "state.json").write_text(newer := '{"version": 999, "positions": {}}')
    assert daemon.launch().process.wait(DEADLINE) == 2
    assert "newer fabricwatch" in daemon.log()
    assert path.read_text() == newer


def test_old_failures_are_shown_and_page_nobody_but_a_fresh_one_pages(run, logs, tmp_path, receiver):
    yesterday = time.time() - 86400

    def fail(folder, number, when):
        job = FakeJob(folder, number=number, clock=lambda: when).begin()
        for _ in range(20):
            job.step()
        job.time_out(missing=1)
        for path in job.paths:
            os.utime(path, (when, when))
        return job

    fail(logs, 1, yesterday)
    fresh = fail(logs, 2, time.time() - 20)
    daemon = run("--alertmanager", receiver.url)
    for path in fail(tmp_path / "archive", 3, yesterday - 86400).paths:
        path.rename(logs / path.name)
    daemon.wait_until(lambda: len(daemon.status()["incidents"]) == 3, "three incidents")
    daemon.wait_until(lambda: receiver.alerts("TrainingIncident"), "a page")
    daemon.let_pass(SETTLE + 2)
    assert {alert["labels"]["job_id"] for alert in receiver.alerts()} == {fresh.id}
    assert {s.labels["job_id"] for s in daemon.samples() if "job_id" in s.labels} == {fresh.id}


def test_a_file_server_whose_clock_is_behind_hides_no_stall(run, logs):
    class Skewed(FakeJob):
        def write(self, rank, text):
            super().write(rank, text)
            os.utime(self.paths[rank], (self.clock(), self.clock()))

    daemon = run()
    with Skewed(logs, clock=lambda: time.time() - 3600) as job:
        daemon.wait_until(lambda: (daemon.metric("job_stall_limit_seconds") or 600) < 600, "start-up to end")
        assert daemon.alerts() == []
        job.stop()
        daemon.wait_until(lambda: daemon.firing("SilentStall"), "the stall")


def test_a_full_disk_costs_events_but_neither_alerts_nor_the_last_snapshot(run, train):
    daemon = run()
    job = train(daemon)
    daemon.stop()
    good = (daemon.state / "state.json").read_bytes()
    daemon.planted.append(faults.full_disk)
    daemon.flags += ["--events", "/dev/full"]
    daemon.start()
    job.time_out(missing=1)
    daemon.wait_until(lambda: daemon.firing("TrainingIncident"), "a page")
    daemon.wait_until(lambda: "cannot save the state" in daemon.blind_spots(), "a failed save")
    assert "cannot write /dev/full" in daemon.blind_spots()
    assert daemon.metric("problems_total", reason="state_not_saved") > 0
    assert daemon.stop() == 0
    assert "events did not reach /dev/full" in daemon.log()
    assert (daemon.state / "state.json").read_bytes() == good


@pytest.mark.parametrize("delta", [3600, -3600])
def test_a_jump_of_the_clock_neither_fakes_nor_hides_a_hang(run, train, processes, tmp_path, delta):
    flag = tmp_path / "jumped"
    daemon = run(planted=[partial(faults.stepped_clock, delta, flag)])
    job = train(daemon, processes=processes)
    flag.touch()
    daemon.wait_until(lambda: "the clock jumped" in daemon.log(), "the jump")
    heartbeat = "last_evaluation_timestamp_seconds"
    daemon.wait_until(lambda: abs(daemon.metric(heartbeat) - time.time() - delta) < 600, "a scrape after it")
    daemon.let_pass(0.5)
    assert daemon.alerts() == []
    job.stop()
    daemon.wait_until(lambda: daemon.firing("TrainingIncident"), "a page")
    assert daemon.firing("SilentStall")[0]["value"] < 100
    flag.unlink()
    daemon.wait_until(lambda: daemon.log().count("the clock jumped") == 2, "the jump back")
    daemon.let_pass(SETTLE + 0.5)
    assert len(daemon.alerts("TrainingIncident")) == len(daemon.firing("TrainingIncident")) == 1


def test_a_daemon_that_was_frozen_does_not_take_its_own_silence_for_the_jobs(run, train):
    daemon = run()
    train(daemon)
    daemon.process.send_signal(signal.SIGSTOP)
    time.sleep(2)
    daemon.process.send_signal(signal.SIGCONT)
    daemon.let_pass(2.5)
    assert daemon.alerts() == []


def test_resets_wraps_and_huge_counters_fake_no_increase_and_missing_samples_resolve_nothing(run, logs):
    daemon = run()
    daemon.let_pass(0.1)
    series = {"reset": (100, 3, 5), "wrap": (2**32 - 2, 1), "huge": (2**60, 2**60 + 1)}
    about = {"kind": "counter", "time": None, "host": "h", "source": "s", "line": 0, "name": "pause_frames"}
    samples = [
        about | {"device": device, "value": value, "wraps_at": 2**32 if device == "wrap" else None}
        for device, values in series.items()
        for value in values
    ]
    (logs / "nic.log").write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    daemon.wait_until(lambda: daemon.metric("events_total", kind="counter") == 7, "the samples")
    assert [daemon.metric("pause_frames_total", device=device) for device in series] == [2, 3, 1]
    daemon.let_pass(0.6)
    assert len(daemon.firing("PfcPauseFrames")) == 3


def test_short_jobs_leave_no_series_and_no_label_names_a_pid_or_path(run, logs):
    daemon = run(planted=[limits(engine, MAX_ENDED=5)])
    jobs = [FakeJob(logs, number=number, inspector=True).begin() for number in range(40)]
    for job in jobs:
        job.step()
    daemon.wait_until(lambda: daemon.metric("job_ranks") == 80, "all jobs")
    labels = " ".join(value for sample in daemon.samples() for value in sample.labels.values())
    assert str(logs) not in labels
    assert f" {jobs[0].pids[0]}" not in labels
    for job in jobs:
        job.finish()
    daemon.wait_until(lambda: daemon.metric("job_ranks") is None, "their ends")
    daemon.wait_until(lambda: len(daemon.status()["jobs"]) == 5, "the oldest to be forgotten")
    assert len({sample.labels["job_id"] for sample in daemon.samples() if "job_id" in sample.labels}) <= 5


def test_a_thousand_ranks_that_fail_at_once_are_one_page(run, logs, receiver):
    daemon = run("--alertmanager", receiver.url)
    job = FakeJob(logs, hosts=[f"node-{rank // 8}" for rank in range(1000)]).begin()
    job.step(3)
    daemon.wait_until(lambda: daemon.metric("events_total", kind="collective") == 3000, "every rank")
    job.time_out(missing=777)
    daemon.wait_until(lambda: daemon.metric("events_total", kind="timeout") == 999, "every timeout")
    daemon.wait_until(lambda: receiver.alerts("TrainingIncident"), "a page")
    daemon.let_pass(SETTLE + 0.5)
    assert {a["labels"]["culprit"] for a in receiver.alerts("TrainingIncident")} == {"rank 777 on node-97"}
    assert len(daemon.alerts()) == 2


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        (partial(faults.bug, Tailer, "poll", faults.exits), "stopped: logs"),
        (partial(faults.bug, NicReader, "poll", faults.raises), "stopped: sysfs"),
        (partial(faults.bug, engine.Engine, "tick", faults.raises), "stuck"),
        (partial(faults.bug, engine.Engine, "tick", faults.hangs), "stuck"),
    ],
)
def test_a_dead_worker_or_a_wedged_loop_fails_health(run, bug, message):
    impatience = [limits(service, STUCK_AFTER=0.3)] if message == "stuck" else []
    daemon = run(planted=[bug, *impatience], bugs=True)
    daemon.wait_until(lambda: daemon.get("/healthz")[0] == 503, "health to fail")
    assert message in daemon.get("/healthz")[1]
