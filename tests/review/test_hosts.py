"""Which hosts are suspects. benchmarks/suspects.py measures the rates over many weeks."""

from random import Random

import pytest

from fabricwatch.review.lemons import Trial, standings
from support.logs import OOM
from support.scenes import stamp, timeout
from tests.review.trees import raised, reviewed, row, started

NAMES = [f"n{number}" for number in range(24)]


def background(count=150, seed=0, rate=0.02, sizes=(2,), **more):
    rng = Random(seed)
    picks = (rng.sample(NAMES, rng.choice(sizes)) for _ in range(count))
    return [Trial(hosts, len(hosts), 1.0, rng.random() < rate, **more) for hosts in picks]


def with_partners(hosts, count, failures, **more):
    return [Trial([*hosts, NAMES[n % 24]], len(hosts) + 1, 1.0, n < failures, **more) for n in range(count)]


def groups(trials):
    return sorted({tuple(standing.group) for standing in standings(trials).values() if standing.group})


def test_a_host_that_fails_half_of_ten_jobs_is_named_alone():
    assert groups(background() + with_partners(["bad"], 10, 5)) == [("bad",)]


def test_two_bad_hosts_are_both_named():
    assert groups(background() + with_partners(["a"], 12, 7) + with_partners(["b"], 10, 5)) == [
        ("a",),
        ("b",),
    ]


def test_hosts_that_always_ran_together_are_one_group():
    assert groups(background() + with_partners(["a", "b"], 10, 6)) == [("a", "b")]


def test_a_host_that_only_shared_a_bad_hosts_jobs_is_cleared():
    shared = (
        [Trial(["bad", "mate"], 2, 1.0, True)] * 6
        + with_partners(["bad"], 8, 4)
        + with_partners(["mate"], 6, 0)
    )
    assert groups(background() + shared) == [("bad",)]


def test_a_host_that_is_in_every_job_is_no_suspect():
    assert groups([t._replace(hosts=[*t.hosts, "head"]) for t in background(rate=0.3)]) == []


@pytest.mark.parametrize(
    "riskier",
    [{"size": 40}, {"hours": 40.0}, {"user": "careless"}, {"partition": "debug"}, {"has_log": False}],
)
def test_a_host_whose_jobs_fail_as_often_elsewhere_is_no_suspect(riskier):
    theirs = [
        trial._replace(**riskier) for trial in background(30, 1, rate=0.6) + with_partners(["busy"], 14, 9)
    ]
    assert groups(background(600) + theirs) == []
    assert groups(background(600) + background(30, 1, rate=0.6) + with_partners(["busy"], 14, 9)) == [
        ("busy",)
    ]


def test_sound_weeks_seldom_name_a_host():
    named = sum(bool(groups(background(seed=seed, rate=0.08, sizes=(1, 2, 6)))) for seed in range(100))
    assert named < 5


def week(tmp_path, ending, same_job=False):
    """Reviews 40 quiet jobs and 8 that run on ``bad`` and end like that, and returns that host's row."""
    logs = {}
    for n in range(48):
        hosts, start = ["bad" if n < 8 else NAMES[n % 7], NAMES[8 + n % 11]], 5000 * n
        end = ending(start + 700) if n < 8 else [f"{stamp(start + 700)} Training completed!"]
        logs.setdefault(f"slurm-{1 if same_job and n < 8 else n + 1}.out", []).extend(
            started(hosts, start, n + 1) + end
        )
    found = reviewed(tmp_path, logs)
    assert not any(host.suspect for host in found.hosts if host.host != "bad")
    return next(host for host in found.hosts if host.host == "bad"), found


def timed_out(second):
    return [f"{stamp(second)} {timeout(1, seq=900)}", "srun: error: n0: task 1: Exited with exit code 1"]


@pytest.mark.parametrize(
    "ending", [timed_out, lambda second: raised("RuntimeError: CUDA error: unknown error", second)]
)
def test_failures_with_no_known_cause_make_a_suspect_and_are_the_operators(tmp_path, ending):
    host, found = week(tmp_path, ending)
    assert (host.suspect, host.jobs, host.failures, found.hosts[0]) == (True, 8, 8, host)
    assert found.owners == {"job": 0, "operator": host.gpu_hours}


@pytest.mark.parametrize("error", [OOM, "ValueError: no such split"])
def test_a_users_own_error_counts_against_no_host(tmp_path, error):
    host, _ = week(tmp_path, lambda second: raised(error, second))
    assert (host.suspect, host.failures) == (False, 0)


def test_a_crash_loop_counts_once(tmp_path):
    host, found = week(tmp_path, timed_out, same_job=True)
    assert (host.suspect, host.jobs, host.failures, len(found.crash_loops)) == (False, 8, 1, 1)


def test_one_proved_fault_makes_a_suspect_of_its_host_only(tmp_path):
    ecc = raised("RuntimeError: CUDA error: uncorrectable ECC error encountered", 9, rank=1)
    found = reviewed(
        tmp_path,
        {"slurm-1.out": started(["n1", "n2"]) + ecc},
        [row(2, "NODE_FAIL", 0, 9, "n[3-4]", failed="n3")],
    )
    assert {host.host: host.proved for host in found.hosts if host.suspect} == {"n2": 1, "n3": 1}
