"""How a job ended: an end marker is evidence, and never a gate."""

import pytest

from support.scenes import T0, Job, only, stamp, step, steps, time_passes, timeout, verdict
from tests.diagnosis.test_judge import traceback

DONE = "Training completed!"
EXIT = "failed (exitcode: 1) local_rank: 0 (pid: 100) of binary: python"
LIMIT = "slurmstepd: error: *** JOB 4711 ON n0 CANCELLED AT 2026-05-28T20:26:56 DUE TO TIME LIMIT ***"
LOST_PEER = "RuntimeError: NCCL error: remote process exited or there was a network error"
CRASH = traceback(None, "KeyError: 'loss'")


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (CRASH, "rank_crashed"),
        ([*CRASH, DONE], "rank_crashed"),
        ([*CRASH, LIMIT], "rank_crashed"),
        ([DONE, *CRASH], "rank_crashed"),
        ([EXIT, DONE], "unknown"),
        ([DONE, "Saving checkpoint to /c", *map(timeout, (1, 2, 3))], "checkpoint"),
        ([DONE, "Saving checkpoint to /c", LIMIT], "checkpoint"),
    ],
    ids=[
        "no launcher",
        "echo",
        "time limit",
        "next stage",
        "exit then echo",
        "last save hangs",
        "last save runs out",
    ],
)
def test_no_marker_hides_a_failure(tmp_path, lines, cause):
    assert only(verdict(tmp_path, log=[*steps(15), *lines])).cause == cause


def test_a_crash_in_stderr_is_not_excused_by_completed_in_stdout(tmp_path):
    report = verdict(tmp_path, {"fit-90001.out": [*steps(15), DONE], "fit-90001.err": CRASH})
    assert (only(report).cause, [job.state for job in report.jobs]) == ("rank_crashed", ["failed"])


@pytest.mark.parametrize(
    "lines",
    [[DONE, *traceback(1, LOST_PEER), EXIT], [DONE, "Saving checkpoint to /c"], [LIMIT, *CRASH, EXIT]],
    ids=["noise at exit", "a save that says no more", "after a cancellation"],
)
def test_the_noise_of_shutting_down_is_no_failure(tmp_path, lines):
    assert not verdict(tmp_path, log=[*steps(15), *lines]).incidents


def test_steps_that_a_dying_process_flushes_do_not_outlive_its_error(tmp_path):
    flushed = [f"step {number} | loss 2.0" for number in range(1, 40)]
    assert "KeyError" in only(verdict(tmp_path, log=[*CRASH, *flushed, EXIT])).summary


@pytest.mark.parametrize(
    ("lines", "state", "reason"),
    [
        (["Received 15 death signal, shutting down workers", LIMIT], "cancelled", "Slurm's time limit"),
        (["Received 1 death signal, shutting down workers"], "cancelled", "SIGHUP"),
        ([DONE], "completed", "normal completion"),
        ([], "running", None),
    ],
)
def test_a_job_says_how_it_ended(tmp_path, lines, state, reason):
    (job,) = verdict(tmp_path, {"slurm-4711.out": [*steps(15), *lines]}).jobs
    assert (job.state, job.end_reason, job.workload, job.started_at) == (state, reason, "slurm-4711", T0 + 1)
    assert (job.sources, job.ended_at is None) == ([str(tmp_path / "slurm-4711.out")], not lines)


def test_a_job_is_named_by_the_id_that_slurm_printed(tmp_path):
    assert verdict(tmp_path, log=[*steps(3), LIMIT]).jobs[0].name == "slurm-4711"


def test_one_line_stamped_hours_ahead_is_no_stall(tmp_path):
    lines = [*steps(20), step(21, 8 * 3600), step(21, 8 * 3600), *steps(20, start=21, first=22)]
    report = verdict(tmp_path, log=lines, clock=time_passes(41))
    assert (report.alerts, report.jobs[0].last_progress) == ([], T0 + 41)


def test_a_real_pause_of_an_hour_is_still_seen(tmp_path):
    report = verdict(tmp_path, log=[*steps(20), *steps(5, start=3600, first=21)])
    assert ([alert.name for alert in report.alerts], report.incidents) == (["SilentStall"], [])


def test_an_excerpt_that_ends_with_a_known_error_is_a_warning(tmp_path):
    job = Job(1, 1)
    job.say(0, "Failed to bind NVLink SHARP (NVLS) Multicast memory", 1, "WARN")
    assert (found := only(verdict(tmp_path / "last", job.files))).severity == "warning"
    assert found.cause == "misconfiguration"
    job.files["nccl/0.log"] += [f"{stamp(2)} loading shard {number}" for number in range(50)]
    assert not verdict(tmp_path / "went on", job.files).incidents


def test_a_hang_until_the_time_limit_says_so(tmp_path):
    limit = LIMIT.replace("2026-05-28T20:26:56", "2026-05-28T23:59:00")
    incident = only(verdict(tmp_path, log=[*steps(20), limit]))
    assert "until its time limit" in incident.summary


def test_two_reports_of_one_kill_are_one_rank(tmp_path):
    killed = [
        "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0. Some of the step tasks have been OOM Killed.",
        "srun: error: n1: task 9: Out Of Memory",
    ]
    incident = only(verdict(tmp_path, log=[*steps(20), *killed]))
    assert incident.summary.startswith("a rank on n1 ")
    assert str(incident.harm).startswith("20 s of work")
