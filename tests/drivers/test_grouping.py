"""Which saved files are one job, and which are judged apart."""

import gzip

import pytest

from fabricwatch import events as e
from fabricwatch import watch
from fabricwatch.config import Config
from fabricwatch.drivers.assembly import build_engine
from fabricwatch.parsing.tables import Tables
from support.scenes import T0, Job, only, steps, time_passes, timeout, verdict
from tests.diagnosis.test_judge import traceback

DONE = "Training completed!"


def sources(tmp_path, report):
    return sorted([name.removeprefix(f"{tmp_path}/") for name in job.sources] for job in report.jobs)


@pytest.mark.parametrize(
    "names",
    [
        ("slurm-101.out", "slurm-102.out", "slurm-103.out"),
        ("fit_88001_1.out", "fit_88001_2.out", "fit_88001_3.out"),
        ("fit.o88001", "fit.o88002", "fit.o88003"),
        ("small.log", "large.log", "final.log"),
        ("run-20260101_1200/output.log", "run-20260102_0900/output.log", "run-20260103_1000/output.log"),
    ],
)
def test_the_logs_of_several_runs_are_a_job_each(tmp_path, names):
    logs = [traceback(None, "KeyError: 'a'"), traceback(None, "IndexError: b"), [*steps(20), DONE]]
    report = verdict(tmp_path, dict(zip(names, logs, strict=True)))
    assert sources(tmp_path, report) == sorted([name] for name in names)
    assert len(report.incidents) == 2


@pytest.mark.parametrize(
    "names",
    [("a-88001.out", "a-88001.err"), ("out/88001.out", "err/88001.err"), ("a/stdout.log", "a/stderr.log"), ("a.o88001", "a.e88001")],
)  # fmt: skip
def test_a_jobs_two_streams_stay_together_among_other_jobs(tmp_path, names):
    files = dict(zip(names, (steps(20), traceback(0, "KeyError: 'a'")), strict=True))
    report = verdict(tmp_path, files, {"slurm-7.out": traceback(0, "IndexError: b")})
    assert sources(tmp_path, report) == sorted([sorted(names), ["slurm-7.out"]])


@pytest.mark.parametrize(
    "names", [("node0.log", "node1.log"), ("master.log", "worker.log"), ("0/err", "1/err")]
)
def test_the_logs_of_one_jobs_nodes_stay_together(tmp_path, names):
    logs = traceback(0, "KeyError: 'a'"), traceback(1, "RuntimeError: Connection closed by peer [10.0.0.1]:1")
    failed = [[*log, f"failed (exitcode: 1) local_rank: 0 (pid: {pid})"] for pid, log in enumerate(logs, 1)]
    assert only(verdict(tmp_path, dict(zip(names, failed, strict=True)))).culprit.ranks == [0]


def test_another_jobs_log_that_goes_on_is_no_stall_of_one_that_ends(tmp_path):
    short, long = Job().run(20).files, Job(seed=2, pid=200).run(200).files
    report = verdict(
        tmp_path, short, {f"{name}-b": lines for name, lines in long.items()}, train=["starting"]
    )
    assert (len(report.jobs), report.incidents, report.alerts) == (2, [], [])


def test_telemetry_beside_several_jobs_is_about_them_all(tmp_path):
    jobs = {
        f"{seed}/{name}": lines
        for seed in (1, 2)
        for name, lines in Job(seed=seed, pid=100 * seed).run(20).hang(seed, 21).files.items()
    }
    report = verdict(tmp_path, jobs, clock=time_passes(100))
    assert sorted(incident.culprit.ranks for incident in report.incidents) == [[1], [2]]


def test_jobs_with_the_same_hosts_and_pids_in_other_files_stay_apart(tmp_path):
    jobs = {
        f"{name}-{seed}": lines
        for seed in (1, 2)
        for name, lines in Job(seed=seed).run(20).hang(seed, 21).files.items()
    }
    report = verdict(tmp_path, jobs, clock=time_passes(100))
    assert sorted((i.job_id, i.culprit.ranks) for i in report.incidents) == [("0x1000", [1]), ("0x2000", [2])]


def test_rotated_parts_with_no_times_are_read_oldest_first(tmp_path):
    files = {
        name: [line.partition("] ")[2] for line in lines]
        for name, lines in Job().run(20).hang(3, 21).files.items()
    }
    whole = files["nccl/1.log"]
    files |= {"nccl/1.log": whole[30:], "nccl/1.log.1": whole[15:30]}
    (tmp_path / "nccl").mkdir()
    (tmp_path / "nccl/1.log.2.gz").write_bytes(
        gzip.compress("".join(f"{line}\n" for line in whole[:15]).encode())
    )
    assert only(verdict(tmp_path, files, err=[timeout(0)])).culprit.ranks == [3]


@pytest.mark.parametrize("one_stream", [False, True])
def test_an_ended_job_is_not_judged_again_for_each_that_follows(tmp_path, monkeypatch, one_stream):
    def count(jobs):
        calls = []
        monkeypatch.setattr(watch.JobWatch, "conditions", lambda *given: calls.append(1) or judged(*given))
        logs = {f"slurm-{n}.out": [*steps(12, start=1000 * n), timeout(0), DONE] for n in range(jobs)}
        logs = {"log": [line for lines in logs.values() for line in lines]} if one_stream else logs
        assert len(verdict(tmp_path / str(jobs), logs).incidents) == jobs
        return len(calls)

    judged = watch.JobWatch.conditions
    assert count(40) <= 12 * count(4)


def test_a_dump_that_the_next_job_rewrites_is_that_jobs():
    watched = build_engine(Config(), Tables([]))

    def read(second, *events):
        for event in events:
            event.observed = T0 + second
        watched.feed(events)
        watched.tick(T0 + second)

    for attempt in (0, 1):
        log, start = f"/logs/{attempt}.out", 400 * attempt
        read(
            start,
            e.Communicator(None, "n0", log, 1, 100 + attempt, "ready", "0x1", 0, 2, comm_id=f"0x{attempt}"),
        )
        read(start + 100, e.GroupStatus(None, None, "/logs/trace_0", 0, origin="dump", group="0", group_rank=0, rank=0, text="", completed=6, enqueued=7 + attempt))  # fmt: skip
        read(start + 110, e.JobEnd(None, None, log, 2, "failed", "exit"))
    found = [[line.event.enqueued for line in job.statuses.values()] for job in watched.state.jobs.values()]
    assert found == [[7], [8]]


KERNEL = ["Mar  2 14:07:11 other kernel: mlx5_core 0000:1a:00.0: firmware version: 28.39.1002"]


@pytest.mark.parametrize("names", [("alpha.log", "beta.log"), ("load_worker.log", "serve_worker.log")])
def test_telemetry_in_a_folder_of_many_jobs_does_not_make_one_of_them(tmp_path, names):
    logs = [[timeout(0), timeout(1)], traceback(2, "KeyError: 'a'")]
    others = {"gamma.log": traceback(2, "IndexError: b"), "kern.log": KERNEL}
    report = verdict(tmp_path, dict(zip(names, logs, strict=True)), others)
    assert sources(tmp_path, report) == sorted([name] for name in (*names, "gamma.log"))
    assert len(report.incidents) == 3


def test_two_launchers_streams_on_other_hosts_are_two_jobs(tmp_path):
    def stream(hosts, version):
        return [f"{host}:7:7 [0] NCCL INFO NCCL version {version}" for host in hosts for _ in range(2)]

    report = verdict(
        tmp_path, {"old.log": stream(["a1", "a2"], "2.4.8"), "new.log": stream(["b1", "b2"], "2.5.6")}
    )
    assert sources(tmp_path, report) == [["new.log"], ["old.log"]]
    assert not report.incidents


@pytest.mark.parametrize(("version", "jobs"), [("2.4.8", 1), ("2.5.6", 2)])
def test_a_log_of_another_host_and_version_does_not_join_a_launchers_stream(tmp_path, version, jobs):
    launcher = [f"{host}:7:7 [0] NCCL INFO NCCL version 2.4.8" for host in ("a1", "a2", "a3")]
    report = verdict(
        tmp_path, {"old.log": launcher, "new.log": [f"b1:7:7 [0] NCCL INFO NCCL version {version}"]}
    )
    assert (len(report.jobs), report.incidents) == (jobs, [])
