"""Jobs and restart attempts stay apart, and loose files find their own."""

import pytest

from fabricwatch.state import job as job_module
from support.logs import info
from support.scenes import Job, only, stamp, steps, time_passes, timeout, verdict


def under(folder, files):
    return {f"{folder}/{name}": lines for name, lines in files.items()}


def hung(culprit, **how):
    start = how.get("start", 0)
    job = Job(**how).run(20, start=start + 1).hang(culprit, start + 21)
    return job.files | {"job.err": [timeout((culprit + 1) % 4)]}


def test_two_jobs_on_the_same_hosts_get_a_verdict_each(tmp_path):
    report = verdict(tmp_path, under("a", hung(1)), under("b", hung(2, seed=2, pid=200)))
    assert sorted((i.job_id, i.culprit.ranks) for i in report.incidents) == [("0x1000", [1]), ("0x2000", [2])]
    assert len(report.jobs) == 2


@pytest.mark.parametrize(
    "how", [{"seed": 2, "pid": 200}, {"seed": 2}, {"pid": 200}], ids=["new pids", "same pids", "same id"]
)
def test_a_restart_in_the_same_stream_is_a_job_of_its_own(tmp_path, how):
    first, second = hung(1), Job(start=700, **how).run(30, start=701).files
    lines = [
        line
        for files in (first, second)
        for line in sorted((x for each in files.values() for x in each), key=lambda x: x[:33])
    ]
    report = verdict(tmp_path, log=lines)
    assert only(report).culprit.ranks == [1]
    assert [(job.ranks_seen, job.state) for job in report.jobs] == [(4, "exited"), (4, "running")]


def test_attempts_in_containers_with_the_same_pids_stay_apart(tmp_path):
    report = verdict(tmp_path, under("attempt_0", hung(1)), under("attempt_1", hung(2, seed=2, start=900)))
    assert [incident.culprit.ranks for incident in report.incidents] == [[1], [2]]


def test_a_trainers_log_joins_the_nearest_job(tmp_path):
    jobs = [
        under(name, Job(seed=seed, pid=100 * seed).files | {"train.log": steps(count)})
        for name, seed, count in (("a", 1, 12), ("b", 2, 90))
    ]
    assert {job.job_id: job.step for job in verdict(tmp_path, *jobs).jobs} == {"0x1000": 12, "0x2000": 90}


def test_each_ranks_own_stderr_is_part_of_one_job(tmp_path):
    files = {
        f"{rank}/stderr.log": [timeout(rank, op="BROADCAST" if rank == 3 else "ALLREDUCE")]
        for rank in range(4)
    }
    assert only(verdict(tmp_path, files)).culprit.ranks == [3]


def test_unrelated_logs_with_no_nccl_lines_stay_apart(tmp_path):
    report = verdict(
        tmp_path,
        one=[timeout(0), timeout(1)],
        other=[timeout(0, op="BROADCAST")],
        fine=[*steps(5), "Training completed"],
    )
    assert [incident.cause for incident in report.incidents] == ["unknown", "unknown"]


def test_a_trainers_log_in_another_zone_is_a_blind_spot(tmp_path):
    report = verdict(tmp_path, Job().run(30).files, train=steps(30, start=7200))
    assert not report.incidents
    assert any("--timezone" in spot for spot in report.blind_spots)


def test_logs_that_were_not_read_from_their_start_are_one_job(tmp_path):
    files = {name: lines[20:] for name, lines in Job().run(30).files.items()}
    assert len(verdict(tmp_path, files).jobs) == 1


def test_jobs_that_start_side_by_side_in_one_folder_stay_apart(tmp_path):
    def slow_start(job, name):
        """A tick falls between each rank's first line and its communicators."""
        return {
            f"nccl/{name}-{rank}.log": [lines[0].replace(stamp(5), stamp(3)), *lines[1:]]
            for rank, lines in enumerate(job.files.values())
        }

    one = slow_start(Job(start=5).run(20, start=6).hang(1, 26), "x")
    other = slow_start(Job(seed=2, pid=200, start=5).run(90, start=6), "y")
    report = verdict(
        tmp_path, one, other, train_x=steps(20, start=6), train_y=steps(90, start=6), clock=time_passes(96)
    )
    assert [(i.job_id, i.culprit.ranks) for i in report.incidents if i.culprit] == [("0x1000", [1])]


@pytest.mark.parametrize("walk", ["calls_by", "lines_by"])
def test_a_process_s_communicators_are_not_gone_through_once_for_each_of_them(tmp_path, monkeypatch, walk):
    who = "comm 0x55{0:04x} rank 0 nranks 2 cudaDev 0 nvmlDev 0 busId 1b000 commId 0xabc{0:04x}"
    lines = [info(f"ncclCommInitRank {who.format(number)} - Init COMPLETE") for number in range(200)]
    walks, real = [], getattr(job_module.Job, walk)
    monkeypatch.setattr(job_module.Job, walk, lambda *given: walks.append(1) or real(*given))
    report = verdict(tmp_path, {"job.log": ["starting", *lines], "copy.log": lines})
    assert len(report.jobs) == 1
    assert 0 < len(walks) < 10
