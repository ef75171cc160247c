"""Large input is shared between processes, with the same result."""

import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from fabricwatch.config import Config
from fabricwatch.drivers import analysis, fingerprints, lanes, read_ahead, replay
from fabricwatch.drivers.workers import Workers, workers
from fabricwatch.errors import FabricwatchError
from fabricwatch.simulate import Options, simulate
from support.logs import T, coll

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


def diagnosis(folder, cores):
    reading = analysis.Analysis(Config(timezone="UTC"), cores=cores)
    reading.read([folder])
    return reading.report(), vars(reading.tally), reading.skipped


@pytest.fixture
def tasks(monkeypatch):
    """The tasks that any worker was given."""
    given = []
    for kind in Workers, lanes._Lane:
        monkeypatch.setattr(
            kind, "start", lambda own, task, start=kind.start: given.append(task) or start(own, task)
        )
    return given


@pytest.mark.parametrize(
    "scenarios", [["rank_missing"], ["compute_straggler"], ["rank_crashed", "rank_missing", "link_fault"]]
)
def test_two_cores_give_the_verdict_of_one(tmp_path, monkeypatch, tasks, scenarios):
    for seed, name in enumerate(scenarios):
        simulate(name, Options(hosts=2, seed=seed, start=1_780_000_000 + 86400 * seed)).write(
            tmp_path / name / "job"
        )
        (tmp_path / name / "job.json").unlink()
        (tmp_path / name / "job" / "cut.log.gz").write_bytes(b"\x1f\x8b\x08 not what it claims")
    alone = diagnosis(tmp_path, 1)
    for module, name in (analysis, "WORTH_SHARING"), (replay, "WORTH_SHARING"), (replay, "LARGE_FILE"):
        monkeypatch.setattr(module, name, 1)
    assert diagnosis(tmp_path, 2) == alone
    assert len(alone[0].incidents) == len(scenarios) <= len(tasks)
    assert not multiprocessing.active_children()


def test_other_jobs_are_judged_by_workers_while_the_largest_is_read(tmp_path, monkeypatch):
    for seed, hosts in enumerate([8, 2]):
        job = simulate("rank_missing", Options(hosts=hosts, seed=seed, start=1_780_000_000 + 86400 * seed))
        job.write(tmp_path / f"run-{'ab'[seed]}" / "job")
        (tmp_path / f"run-{'ab'[seed]}" / "job.json").unlink()
    alone, here, judge = diagnosis(tmp_path, 1), [], analysis.Analysis._judge
    for module, name in (analysis, "WORTH_SHARING"), (replay, "WORTH_SHARING"), (replay, "LARGE_FILE"):
        monkeypatch.setattr(module, name, 1)
    monkeypatch.setattr(analysis.Analysis, "_judge", lambda *given: here.append(given[1]) or judge(*given))
    assert diagnosis(tmp_path, 2) == alone
    assert len(alone[0].incidents) == 2
    assert ["run-a" in bundle[0].name for bundle in here] == [True]
    assert not multiprocessing.active_children()


def asked_at_the_start(folder, monkeypatch, tasks, stamp):
    """Reads four files of 12 batches each. Returns how many of each were asked for before the rules ran."""
    for node in range(4):
        lines = (f"{stamp(n)}{coll(f'n{node}', number=n)}\n" for n in range(5000))
        (folder / f"slurm-7-node{node}.out").write_text("".join(lines))
    alone, counts, first = diagnosis(folder, 1), [], replay.Replay._open

    def opened(*given):
        heap = first(*given)
        counts.extend(tasks.count(node) for node in range(4))
        return heap

    for name in "WORTH_SHARING", "LARGE_FILE", "BUFFERED":
        monkeypatch.setattr(replay, name, 1)
    monkeypatch.setattr(read_ahead, "BATCH_BLOCKS", 4)
    monkeypatch.setattr(read_ahead, "EVENTS_AHEAD", 2 * 16 * read_ahead.BATCH_EVENTS)
    monkeypatch.setattr(replay.Replay, "_open", opened)
    assert diagnosis(folder, 2) == alone
    return counts


def test_files_with_times_are_read_ahead_alike(tmp_path, monkeypatch, tasks):
    assert asked_at_the_start(tmp_path, monkeypatch, tasks, lambda n: f"[{T + n / 100:.6f}] ") == [3] * 4


def test_files_without_times_are_read_ahead_in_their_order_and_within_bounds(tmp_path, monkeypatch, tasks):
    counts = asked_at_the_start(tmp_path, monkeypatch, tasks, lambda n: "")
    assert min(counts[:2]) >= 12
    assert counts[0] + counts[2] == counts[1] + counts[3] == 2 + 16


def test_the_first_bad_line_is_that_which_one_core_finds(tmp_path, monkeypatch):
    for node, place in enumerate([1500, 800]):
        lines = [f"[{T + n / 100:.6f}] {coll(f'n{node}', number=n)}\n" for n in range(2000)]
        lines.insert(place, '{"header": oops}\n')
        (tmp_path / f"slurm-7-node{node}.out").write_text("".join(lines))
    monkeypatch.setattr(replay, "BUFFERED", 1)
    monkeypatch.setattr(read_ahead, "PARTS", 1)
    monkeypatch.setattr(read_ahead, "BATCH_BLOCKS", 100)
    alone = diagnosis(tmp_path, 1)
    for name in "WORTH_SHARING", "LARGE_FILE":
        monkeypatch.setattr(replay, name, 1)
    assert "node1" in alone[1]["first_bad"]
    assert diagnosis(tmp_path, 2) == alone


def test_files_are_told_apart_alike_on_two_cores(tmp_path, monkeypatch, tasks):
    for seed in range(2):
        simulate("rank_missing", Options(hosts=2, seed=seed)).write(tmp_path / f"run-{'ab'[seed]}" / "job")
    alone = diagnosis(tmp_path, 1)
    monkeypatch.setattr(fingerprints, "WORTH_SHARING", 1)
    assert diagnosis(tmp_path, 2) == alone
    assert len(alone[0].incidents) == 2 <= len(tasks)


@pytest.mark.parametrize(
    "start",
    [
        "with workers.workers(str, 2) as pool: pool.start(0).result()",
        "each = lanes.Lanes(str); each.add(); each.result(each.add()(0))",
    ],
)
def test_a_worker_does_not_outlive_a_killed_parent(start):
    program = f"import os\nfrom fabricwatch.drivers import lanes, workers\n{start}; os.kill(os.getpid(), 9)"
    # The workers share its output, which ends only when the last of them has.
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=30, check=False)
    assert (ended.returncode, ended.stderr) == (-signal.SIGKILL, b"")


def die(task):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_worker_is_an_error_and_not_a_wait():
    with pytest.raises(FabricwatchError, match="worker process was killed"), workers(die, 1) as pool:
        pool.start(0).result()


def test_so_is_a_killed_lane():
    with closing(lanes.Lanes(die)) as each:
        start, _ = each.add(), each.add()
        answers = [start(task) for task in range(500)]
        with pytest.raises(FabricwatchError, match="worker process was killed"):
            each.result(answers[-1])
    assert not multiprocessing.active_children()


def test_a_lane_raises_what_its_task_did():
    with closing(lanes.Lanes(lambda task: 6 // task)) as each:
        start = each.add()
        failed, following = start(0), start(2)
        assert each.result(following) == 3
        with pytest.raises(ZeroDivisionError):
            each.result(failed)


def test_more_tasks_and_answers_than_the_pipes_hold_do_not_block():
    with closing(lanes.Lanes(lambda task: (task, bytes(1 << 22 if task < 2 else 100)))) as each:
        starts = each.add(), each.add()
        answers = [starts[task % 2](task) for task in range(20_000)]
        assert [each.result(answer)[0] for answer in answers] == list(range(20_000))
