"""The real daemon at its ordinary work."""

import json
import os
import subprocess
import sys

import pytest

from fabricwatch.alerting.pages import SETTLE
from support.daemon_process import Daemon
from support.fake_job import NO_PID, FakeJob
from support.fake_ras import FakeRas, communicator, json_report
from support.fake_sysfs import FakeSysfs
from support.services import DEADLINE, free_port
from tests.daemon import faults

MARKED, RECEIVED = "hw_counters/np_ecn_marked_roce_packets", "counters/port_rcv_packets"


def read_all(daemon, calls):
    counted = lambda: daemon.metric("events_total", kind="collective") or 0  # noqa: E731
    daemon.wait_until(lambda: counted() >= calls, f"{calls} collectives")
    daemon.let_pass(0.2)
    return counted()


def test_it_needs_no_arguments_no_root_and_no_home_and_stops_cleanly(tmp_path, monkeypatch):
    monkeypatch.setenv("FABRICWATCH_RUN__LISTEN", "127.0.0.1:0")
    monkeypatch.setenv("XDG_STATE_HOME", "/dev/null/state")
    with Daemon(tmp_path, defaults=False, planted=[faults.as_nobody]) as daemon:
        daemon.let_pass(0.1)
        assert daemon.get("/healthz") == (200, "ok\n")
        assert daemon.get("/other")[0] == 404
        assert "give --logs" in daemon.blind_spots()
        assert "nothing is kept across restarts" in daemon.blind_spots()
        assert daemon.metric("problems_total", reason="events_dropped") == 0
        assert daemon.stop() == 0
        assert "Traceback" not in daemon.log()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (lambda daemon: ["--listen", daemon.url.removeprefix("http://")], "cannot listen on"),
        (lambda daemon: ["--state-dir", daemon.state], "in use by another fabricwatch"),
        (lambda daemon: ["--sysfs-root", daemon.folder / "absent"], "is not a folder"),
    ],
)
def test_a_start_that_cannot_work_is_one_line_and_exit_2(run, tmp_path, flags, message):
    second = Daemon(tmp_path / "second", *flags(run())).launch()
    assert second.process.wait(DEADLINE) == 2
    assert message in second.log()
    assert second.log().count("\n") == 1


def test_files_that_appear_rotate_and_are_rewritten_are_read_once(run, logs):
    daemon = run("--events", logs / "events.log")
    daemon.wait_until(lambda: "no file matches" in daemon.blind_spots(), "a blind spot")
    assert daemon.metric("blind", signal="everything") == 1
    job = FakeJob(logs).begin()
    job.step(5)
    assert read_all(daemon, 10) == 10
    job.step(5)
    job.paths[0].rename(logs / "rotated.1")
    job.step(5)
    assert read_all(daemon, 30) == 30
    again = FakeJob(logs, number=2)
    again.paths = job.paths
    again.begin().step(50)
    assert read_all(daemon, 130) == 130
    assert daemon.metric("problems_total", reason="truncated") == 2
    assert [j["state"] == "running" for j in daemon.status()["jobs"]] == [False, True]
    assert daemon.alerts() == []
    assert daemon.stop() == 0
    kinds = [json.loads(line)["kind"] for line in (logs / "events.log").read_text().splitlines()]
    assert kinds.count("collective") == 130


def test_a_cri_record_is_joined_across_a_rotation_and_between_streams(run, logs):
    daemon, job, path = run(), FakeJob(logs), logs / "0.log"
    record = "2026-01-02T03:04:05.000000001Z {} {} {}\n".format
    first, second = job.call_line(0).rstrip(), job.call_line(0).rstrip()
    path.write_text(
        record("stdout", "F", first) + record("stdout", "P", second[:120]) + record("stderr", "F", "x")
    )
    read_all(daemon, 1)
    path.rename(logs / "0.log.20260102")
    path.write_text(record("stderr", "F", "y") + record("stdout", "F", second[120:]))
    assert read_all(daemon, 2) == 2
    assert daemon.metric("problems_total") == 0


def test_bad_bytes_and_a_huge_line_are_counted_and_break_no_endpoint(run, logs):
    daemon, job = run(), FakeJob(logs, hosts=["node-a"])
    daemon.let_pass(0.1)
    with open(os.fsencode(logs) + b"/\xff.log", "wb") as file:
        file.write(
            b'rdma_roce_pfc_pause_frames_total{device="m\xff",port="1",direction="rx",priority="3"} 1\n'
        )
        file.write(b"x" * 2_000_000 + b'\n{"header":{"id":\n' + job.call_line(0).encode())
    read_all(daemon, 1)
    assert daemon.metric("pause_frames_total", device="m\ufffd") == 0
    assert daemon.metric("problems_total", reason="long_line") == 1
    assert daemon.metric("problems_total", reason="bad_line") == 1


def test_a_counter_alert_resolves_and_fires_again_and_a_vanished_nic_is_missed(run, tmp_path):
    sysfs = FakeSysfs(tmp_path / "sys")
    sysfs.add("mlx5_0")
    sysfs.set("mlx5_0", "counters/link_downed", 255)
    daemon = run("--sysfs-root", sysfs.root)
    totals = {MARKED: 0, RECEIVED: 0}

    def carry(marked):
        # Too few packets for a verdict, so that a poll between the two writes does not see them unmarked.
        for file, count in ((MARKED, marked), (RECEIVED, 4000)):
            totals[file] += count
            sysfs.set("mlx5_0", file, totals[file])
        return daemon.firing("EcnMarkingHigh")

    daemon.wait_until(lambda: carry(0) or daemon.metric("ecn_observed_packets_total"), "traffic")
    assert daemon.metric("saturated", counter="link_downs") == 1
    assert daemon.alerts() == []
    daemon.wait_until(lambda: carry(200), "the alert")
    daemon.wait_until(lambda: not carry(0), "its end")
    (alert,) = daemon.wait_until(lambda: carry(200), "a second alert")
    assert alert["labels"] == {"host": "node-a", "device": "mlx5_0", "port": "1"}
    assert [alert["state"] for alert in daemon.alerts()] == ["resolved", "firing"]
    (sysfs.root / "class/infiniband/mlx5_0").rename(tmp_path / "unplugged")
    daemon.wait_until(lambda: daemon.metric("source_up", source="sysfs") == 0, "the NIC to be missed")
    assert "no NIC counters" in daemon.blind_spots()


def test_a_finished_job_and_one_whose_processes_are_gone_raise_nothing(run, train, processes, logs):
    daemon = run()
    train(daemon, number=1).finish()
    train(daemon, processes=processes, number=2).stop()
    for child in processes:
        child.kill()
    daemon.let_pass(2.5)
    assert daemon.alerts() == []
    assert "running" not in [job["state"] for job in daemon.status()["jobs"]]
    assert daemon.metric("job_ranks") is None


def test_a_hang_of_live_processes_pages_once_even_across_restarts(run, train, processes, receiver):
    daemon = run("--alertmanager", receiver.url)
    job = train(daemon, processes=processes)
    job.stop()  # no rank is behind, so only the processes show that the job is still there
    (page,) = daemon.wait_until(lambda: daemon.firing("TrainingIncident"), "a page")
    assert daemon.stop() == 0
    for _ in range(2):
        daemon.start().let_pass(SETTLE + 0.3)
        assert [alert["fired_at"] for alert in daemon.alerts("TrainingIncident")] == [page["fired_at"]]
        assert "TrainingIncident" not in daemon.log()
        daemon.kill()
    sent = receiver.alerts("TrainingIncident")
    assert len({(str(alert["labels"]), alert["startsAt"]) for alert in sent}) == 1
    assert [alert["endsAt"] for alert in sent] == sorted(alert["endsAt"] for alert in sent)
    daemon.start()
    job.resume()
    daemon.wait_until(lambda: not daemon.firing(), "the alerts to resolve")


def test_status_agrees_with_diagnose(run, train, logs):
    daemon = run()
    train(daemon, ranks=4).time_out(missing=2)
    daemon.wait_until(lambda: daemon.firing("TrainingIncident"), "a page")
    command = [sys.executable, "-m", "fabricwatch", "diagnose", "--json", logs]
    replayed = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
    live, later = (
        [{key: each[key] for key in ("cause", "severity", "culprit", "victims", "job_id")} for each in report["incidents"]]
        for report in (daemon.status(), replayed)
    )  # fmt: skip
    assert live == later
    assert (live[0]["cause"], live[0]["culprit"]["ranks"]) == ("rank_missing", [2])


def test_a_restart_skips_no_line_and_doubles_no_count(run, logs):
    daemon, job = run(), FakeJob(logs).begin()
    for end in (daemon.stop, daemon.kill):
        job.step(10)
        read_all(daemon, sum(job.calls))
        line = job.call_line(1)
        job.write(1, line[:50])
        end()
        job.write(1, line[50:])
        job.write(0, job.call_line(0))
        job.step(10)
        assert read_all(daemon.start(), sum(job.calls)) == sum(job.calls)
    assert len(daemon.status()["jobs"]) == 1


def advance(ras, daemon):
    counts = iter(range(1000, 10**6, 50))
    ras.report = lambda: [json.dumps(json_report(communicator([next(counts)] * 4))).encode()]
    daemon.wait_until(lambda: (daemon.metric("job_stall_limit_seconds") or 600) < 6, "RAS counts")


def test_ras_names_the_lagging_rank_with_no_logs_at_all(run):
    with FakeRas(json_report()) as ras:
        daemon = run("--ras", ras.address, follow=False)
        advance(ras, daemon)
        ras.report = json_report(communicator([10**6, 10**6, 10**6 - 1, 10**6]))
        daemon.wait_until(lambda: daemon.firing("TrainingIncident"), "a page")
        (incident,) = daemon.status()["incidents"]
        assert (incident["cause"], incident["culprit"]["ranks"]) == ("rank_missing", [2])


def test_ras_that_fails_is_a_blind_spot_and_a_job_that_ended_unseen_is_no_stall(run):
    with FakeRas(json_report()) as ras:
        daemon = run("--ras", ras.address, follow=False)
        advance(ras, daemon)
        ras.report = b"junk"
        daemon.wait_until(lambda: daemon.metric("source_up", source="ras") == 0, "the failure")
        daemon.let_pass(2)
        assert "cut short" in daemon.blind_spots()
        daemon.stop()
    daemon.start().let_pass(2)
    assert daemon.alerts() == []
    assert daemon.status()["jobs"][0]["state"] != "running"


def test_an_exporter_that_is_down_is_logged_once_and_without_its_password(run):
    exporter = f"127.0.0.1:{free_port()}"
    daemon = run("--scrape", f"http://me:secret@{exporter}/metrics")
    daemon.wait_until(lambda: daemon.metric("source_up", source="scrape", target=exporter) == 0, "a failure")
    daemon.let_pass(0.2)
    assert daemon.log().count(exporter) == 1
    assert "secret" not in daemon.log() + daemon.blind_spots()
    assert daemon.get("/healthz")[0] == 200


@pytest.mark.parametrize("hung", [0, 1])
def test_two_live_jobs_with_the_same_host_and_pids_are_both_watched(run, logs, stack, hung):
    daemon = run()
    jobs = [stack.enter_context(FakeJob(logs, number=number, pids=[NO_PID, NO_PID + 1])) for number in (1, 2)]
    daemon.wait_until(
        lambda: [job["step"] or 0 for job in daemon.status()["jobs"]] > [12, 12], "both jobs' steps"
    )
    jobs[hung].stop()
    (stall,) = daemon.wait_until(lambda: daemon.firing("SilentStall"), "a stall")
    assert stall["labels"]["job_id"] == jobs[hung].id
    assert sorted(job["state"] for job in daemon.status()["jobs"]) == ["running", "stalled"]
