"""What launchers, schedulers and PyTorch's own checks say about a failure."""

import pytest

from support.scenes import Job, fired, only, stamp, steps, timeout, verdict

SPAWN = "torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with signal "
REMOTE = "[rank0]: RuntimeError: NCCL error: remote process exited or there was a network error"
RAY = "(raylet) A worker died or was killed while executing a task. Worker IP address: 10.0.0.2 Worker port: 1 Worker PID: 103"
EXIT = "failed (exitcode: 1) local_rank: 1 (pid: 103) of binary: python"


def named(tmp_path, *lines, job=None):
    start = [line for lines in (job or Job()).files.values() for line in lines]
    incident = only(verdict(tmp_path, log=[*start, *lines]))
    return incident.cause, incident.culprit.ranks, incident.culprit.hosts


def no_id(rank, within, keys=""):
    return (
        f"[rank{rank}]: torch.distributed.DistBackendError: [{within}] is setting up NCCL communicator and retrieving "
        f"ncclUniqueId from [0] via c10d key-value store by key '0', but store->get('0') got error: wait timeout {keys}"
    )


def params(rank, own, other, theirs):
    return (
        f"[rank{rank}]: RuntimeError: DDP expects same model across all ranks, but Rank {rank} has {own} params, "
        f"while rank {other} has inconsistent {theirs} params."
    )


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([SPAWN + "SIGKILL"], ("rank_crashed", [], [])),
        (
            ["n1: [launch.py:1] ['train.py', '--local_rank=1'] exits with return code = -9", REMOTE],
            ("rank_crashed", [], ["n1"]),
        ),
        ([RAY, REMOTE], ("rank_crashed", [3], ["n1"])),
        ([REMOTE, RAY], ("transport_error", [], [])),
        ([timeout(0), "srun: error: Node failure on n1"], ("rank_crashed", [], ["n1"])),
        (["OSError: bad image", EXIT, timeout(0)], ("rank_crashed", [3], ["n1"])),
        (["OSError: bad image", timeout(0), EXIT], ("rank_crashed", [], [])),
        (
            ["[rank2]: Traceback (most recent call last):", "[rank2]: KeyError: 'loss'"],
            ("rank_crashed", [2], ["n1"]),
        ),
        ([no_id(1, 1)], ("rank_missing", [0], ["n0"])),
        ([no_id(3, 1)], ("rank_missing", [], [])),
        ([params(0, 9, 3, 8), params(1, 9, 3, 8), params(3, 8, 0, 9)], ("collective_mismatch", [3], ["n1"])),
        ([timeout(0), params(0, 9, 1, 0)], ("unknown", [], [])),
    ],
)
def test_a_failure_is_put_down_to_whom_it_proves(tmp_path, lines, expected):
    assert named(tmp_path, *lines) == expected


@pytest.mark.parametrize("signal", ["SIGKILL", "SIGSEGV"])
def test_a_spawned_process_is_a_rank_if_the_job_has_one_node(tmp_path, signal):
    assert named(tmp_path, SPAWN + signal, job=Job(1, 4)) == ("rank_crashed", [1], ["n0"])


@pytest.mark.parametrize("line", ["[rank0]: KeyError: 'caught'", "KeyError: 'caught'", RAY])
def test_an_error_that_may_have_been_handled_is_no_failure(tmp_path, line):
    assert not verdict(tmp_path, Job().files, train=[*steps(20), line]).incidents


def test_an_announced_loopback_address_is_a_set_up_fault(tmp_path):
    job = Job()
    job.files = {
        name: [line.replace("eth0:10.0.0.1", "lo:127.0.0.1") for line in lines]
        for name, lines in job.files.items()
    }
    job.say(2, "socketStartConnect: Connect to 127.0.0.1<1> failed : Connection refused", 1, "WARN")
    assert named(tmp_path, "ncclSystemError: System call failed", job=job) == ("misconfiguration", [], ["n0"])


def test_an_unexplained_failure_quotes_the_warning_before_it(tmp_path):
    job = Job()
    job.say(1, "something nobody has seen before", 1, "WARN")
    incident = only(verdict(tmp_path, job.files, err=["RuntimeError: NCCL error: internal error"]))
    assert incident.evidence[0].text == "something nobody has seen before"


def test_a_save_in_parts_has_not_ended_with_its_first(tmp_path):
    save = ["Saving checkpoint", "Model checkpoint saved to /c/model-00001-of-00030.safetensors"]
    assert named(tmp_path, *save, *map(timeout, (1, 2, 3))) == ("checkpoint", [0], ["n0"])


def test_a_save_whose_lines_have_no_time_may_last_until_the_next_step(tmp_path):
    save = [
        "saving checkpoint at iteration 20 to /c",
        "successfully saved checkpoint from iteration 20 to /c",
    ]
    assert not verdict(tmp_path, train=[*steps(20), *save, *steps(5, start=400, first=21)]).alerts


def test_a_crash_pages_in_a_replay_whose_next_line_comes_ten_minutes_later(tmp_path):
    lines = [
        *steps(20),
        "[rank3]: OSError: disk full",
        f"{stamp(21)} {EXIT}",
        f"{stamp(620)} failed (exitcode: -6) local_rank: 0 (pid: 100)",
    ]
    (page,) = fired(verdict(tmp_path, log=lines), "TrainingIncident")
    assert page.fired_at < page.resolved_at
