"""Where each job's time went, from its log, its record or both."""

from itertools import accumulate

import pytest
from msgspec import structs

from fabricwatch.simulate.week import WeekOptions, record_week
from support.logs import OOM
from support.scenes import stamp, step, steps, timeout
from tests.review.trees import raised, reviewed, row, save, started

HOSTS = ["n1", "n2"]
# It starts for 100 s, trains for 500, saves for 40, and trains for 200 more, until second 840.
TRAINING = [
    *started(HOSTS),
    *steps(50, 10, start=100),
    *save(50, 600, 640),
    *steps(20, 10, start=640, first=51),
]
DONE = [f"{stamp(840)} Training completed!"]


def parts(job):
    return {name: round(seconds) for name, seconds in structs.asdict(job.seconds).items() if round(seconds)}


def causes(found):
    return [(row.cause, row.reason, row.jobs, row.owner) for row in found.causes]


def test_a_job_that_completes_loses_only_its_start_and_its_saves(tmp_path):
    found = reviewed(tmp_path, {"job.log": TRAINING + DONE})
    assert parts(found.jobs[0]) == {"productive": 700, "startup": 100, "saves": 40}
    assert (found.goodput, found.gpu_hours) == pytest.approx((700 / 840, 2 * 840 / 3600), abs=1e-4)
    assert found.causes == []


def test_a_hang_loses_its_wait_and_its_unsaved_work(tmp_path):
    found = reviewed(tmp_path, {"job.log": [*TRAINING, f"{stamp(1440)} {timeout(0)}"]})
    assert parts(found.jobs[0]) == {
        "productive": 500,
        "startup": 100,
        "saves": 40,
        "hang": 600,
        "redone": 200,
    }
    assert found.causes[0].gpu_hours == found.owners["job"] == pytest.approx(2 * 800 / 3600, abs=1e-3)


def test_without_checkpoint_lines_a_failed_jobs_work_is_never_productive(tmp_path):
    (job,) = reviewed(tmp_path, {"job.log": [*started(HOSTS), *steps(50, 100), *raised(OOM, 5000)]}).jobs
    assert (parts(job), job.assumed) == ({"redone": 1800, "unexplained": 3200}, True)


@pytest.mark.parametrize(
    "durations", [[10] * 200 + [15] * 200, [10] * 100 + ([10] * 9 + [60]) * 30], ids=["a rise", "spikes"]
)
def test_a_slowdown_is_taken_from_the_productive_time_once(tmp_path, durations):
    lines = [
        step(n, at, took)
        for n, (at, took) in enumerate(zip(accumulate(durations), durations, strict=True), 1)
    ]
    found = reviewed(tmp_path, {"job.log": started(HOSTS) + lines})
    assert [row.cause for row in found.causes] == ["unexplained_slowdown"]
    assert found.jobs[0].seconds.productive == pytest.approx(4000, rel=0.02)
    assert found.jobs[0].seconds.slowdown == pytest.approx(sum(durations) - 4000, rel=0.2)


def test_a_log_with_no_step_lines_is_unexplained(tmp_path):
    found = reviewed(tmp_path, {"job.log": started(HOSTS) + DONE})
    assert (parts(found.jobs[0]), found.goodput) == ({"unexplained": 840}, 0)


def test_one_wrong_date_does_not_outweigh_the_other_jobs(tmp_path):
    wrong = [*started(HOSTS, -10 * 365 * 86400, 2), *DONE]
    found = reviewed(tmp_path, {"slurm-1.out": TRAINING + DONE, "slurm-2.out": wrong})
    assert (len(found.jobs), len(found.skipped), found.goodput) == (2, 1, pytest.approx(700 / 840, abs=1e-4))


def test_the_start_counts_from_the_first_stamp_on_any_line(tmp_path):
    (job,) = reviewed(tmp_path, {"job.log": [f"{stamp(-50)} loading modules", *TRAINING, *DONE]}).jobs
    assert parts(job)["startup"] == 150


@pytest.mark.parametrize(
    "name", ["slurm-41007.out", "fit-41007.err", "runs/41007/train.log", "unnumbered.log"]
)
def test_the_record_adds_the_user_the_gpus_and_the_ends_of_the_allocation(tmp_path, name):
    (job,) = reviewed(tmp_path, {name: TRAINING + DONE}, [row(41007, "COMPLETED", -60, 900, gpus=16)]).jobs
    assert (job.workload, job.user, job.gpus, job.queued_seconds) == ("slurm-41007", "vision", 16, 30)
    assert parts(job) == {"productive": 700, "startup": 160, "saves": 40, "unexplained": 60}


@pytest.mark.parametrize(
    ("state", "end", "cause", "hang"),
    [
        ("TIMEOUT", 845, ("cancelled", "time_limit", 1, "job"), 0),
        ("PREEMPTED", 845, ("cancelled", "preempted", 1, "operator"), 0),
        ("CANCELLED by 1042", 845, ("cancelled", "cancelled", 1, "job"), 0),
        ("TIMEOUT", 8040, ("unknown", "stall", 1, "job"), 7200),
        ("NODE_FAIL", 1140, ("rank_crashed", "node_failure", 1, "operator"), 300),
        ("OUT_OF_MEMORY", 850, ("rank_crashed", "host_out_of_memory", 1, "job"), 10),
        ("FAILED", 850, ("unknown", "failed", 1, "job"), 10),
    ],
)
def test_the_record_says_how_a_log_that_just_stops_ended(tmp_path, state, end, cause, hang):
    found = reviewed(tmp_path, {"slurm-7.out": TRAINING}, [row(7, state, 0, end)])
    assert causes(found) == [cause]
    assert (found.jobs[0].seconds.redone, found.jobs[0].seconds.hang) == (200, hang)


def test_a_script_that_exits_zero_after_a_crash_has_failed(tmp_path):
    found = reviewed(tmp_path, {"slurm-7.out": TRAINING + raised(OOM, 841)}, [row(7, "COMPLETED", 0, 850)])
    assert (found.jobs[0].state, found.jobs[0].reason) == ("failed", "gpu_out_of_memory")


def test_a_script_that_fails_after_its_training_loses_no_work(tmp_path):
    found = reviewed(tmp_path, {"slurm-7.out": TRAINING + DONE}, [row(7, "FAILED", 0, 900)])
    assert parts(found.jobs[0]) == {"productive": 700, "startup": 100, "saves": 40, "unexplained": 60}
    assert [host.failures for host in found.hosts] == [0, 0]


def test_a_log_in_another_zone_than_its_record_is_no_hang(tmp_path):
    found = reviewed(tmp_path, {"slurm-7.out": TRAINING}, [row(7, "TIMEOUT", 7200, 8045)])
    assert parts(found.jobs[0]) == {
        "productive": 500,
        "startup": 100,
        "saves": 40,
        "redone": 200,
        "unexplained": 5,
    }
    assert any("--timezone" in spot for spot in found.blind_spots)


def test_a_gpu_job_with_no_log_is_unexplained_and_other_jobs_are_left_out(tmp_path):
    found = reviewed(tmp_path, {}, [row(7, "COMPLETED", 0, 3600), row(8, "FAILED", 0, 3600, gpus=0)])
    assert (len(found.jobs), found.goodput, found.split.unexplained) == (1, 0, 2)


def crash(error, start, identity):
    return started(HOSTS, start, identity) + steps(3, 10, start=start) + raised(error, start + 31)


def test_restarts_within_one_allocation_share_its_time_and_are_a_crash_loop(tmp_path):
    lines = [line for n in range(3) for line in crash("KeyError: 'ids'", 100 * n, n + 1)]
    found = reviewed(tmp_path, {"slurm-7.out": lines}, [row(7, "FAILED", 0, 240)])
    assert found.gpu_hours == pytest.approx(2 * 240 / 3600, abs=1e-3)
    assert [(loop.name, loop.attempts) for loop in found.crash_loops] == [("slurm-7", 3)]
    assert [(row.jobs, row.crash_loop) for row in found.causes] == [(3, True)]


@pytest.mark.parametrize(("apart", "loops"), [(100, 1), (20_000, 0)])
def test_a_job_that_is_submitted_again_at_once_is_a_crash_loop(tmp_path, apart, loops):
    logs = {f"slurm-{n + 1}.out": crash("KeyError: 'ids'", apart * n, n + 1) for n in range(3)}
    assert len(reviewed(tmp_path, logs).crash_loops) == loops


def test_attempts_that_each_save_new_work_are_no_crash_loop(tmp_path):
    def attempt(n):
        start = 200 * n
        work = [*steps(3, 10, start=start, first=3 * n + 1), *save(3 * n + 3, start + 30, start + 40)]
        return started(HOSTS, start, n + 1) + work + raised(OOM, start + 41)

    found = reviewed(tmp_path, {"slurm-7.out": attempt(0) + attempt(1) + attempt(2)})
    assert (len(found.jobs), found.crash_loops) == (3, [])


def test_one_error_is_one_row_whatever_its_numbers_and_paths(tmp_path):
    errors = [f"ValueError: row {n} of /data/part-{name} is empty" for n, name in enumerate("abc")]
    errors += ["AssertionError", "StopIteration", "ValueError: no such split"]
    logs = {f"slurm-{n + 1}.out": crash(error, 9000 * n, n + 1) for n, error in enumerate(errors)}
    assert [row.jobs for row in reviewed(tmp_path, logs).causes] == [3, 1, 1, 1]


def test_a_simulated_week_adds_up_to_its_truth(tmp_path):
    recording = record_week(WeekOptions(seed=3, jobs=60, hosts=4, gpus=1))
    recording.write(tmp_path / "week")
    found, label = reviewed(tmp_path / "week"), recording.label
    truth, split = label["gpu_hours"], found.split
    assert len(found.jobs) == sum(label["fates"].values())
    assert (split.startup, split.saves) == pytest.approx((truth["startup"], truth["saves"]), rel=0.02)
    assert split.hang == pytest.approx(truth["hang"], rel=0.1)
    assert split.productive == pytest.approx(truth["productive"], rel=0.01)
    assert split.redone + split.unexplained == pytest.approx(truth["redone"], rel=0.05)
    assert [loop.name for loop in found.crash_loops] == label["crash_loops"]
