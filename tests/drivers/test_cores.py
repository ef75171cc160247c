"""Large input is shared between processes, with the same result."""

import multiprocessing
import os
import signal
import subprocess
import sys

import pytest

from fabricwatch.config import Config
from fabricwatch.drivers import analysis, read_ahead, replay
from fabricwatch.drivers.workers import Workers, workers
from fabricwatch.errors import FabricwatchError
from fabricwatch.simulate import Options, simulate
from support.logs import T, coll

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


def diagnosis(folder, cores):
    reading = analysis.Analysis(Config(timezone="UTC"), cores=cores)
    reading.read([folder])
    return reading.report(), vars(reading.tally), reading.skipped


@pytest.mark.parametrize(
    "scenarios", [["rank_missing"], ["compute_straggler"], ["rank_crashed", "rank_missing", "link_fault"]]
)
def test_two_cores_give_the_verdict_of_one(tmp_path, monkeypatch, scenarios):
    for seed, name in enumerate(scenarios):
        simulate(name, Options(hosts=2, seed=seed, start=1_780_000_000 + 86400 * seed)).write(
            tmp_path / name / "job"
        )
        (tmp_path / name / "job.json").unlink()
        (tmp_path / name / "job" / "cut.log.gz").write_bytes(b"\x1f\x8b\x08 not what it claims")
    alone, tasks, start = diagnosis(tmp_path, 1), [], Workers.start
    for module, name in (analysis, "WORTH_SHARING"), (replay, "WORTH_SHARING"), (replay, "LARGE_FILE"):
        monkeypatch.setattr(module, name, 1)
    monkeypatch.setattr(Workers, "start", lambda pool, task: tasks.append(task) or start(pool, task))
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


def asked_at_the_start(folder, monkeypatch, stamp):
    """Reads four files of 12 batches each. Returns how many of each were asked for before the rules ran."""
    for node in range(4):
        lines = (f"{stamp(n)}{coll(f'n{node}', number=n)}\n" for n in range(5000))
        (folder / f"slurm-7-node{node}.out").write_text("".join(lines))
    alone, tasks, counts, start, first = diagnosis(folder, 1), [], [], Workers.start, replay.Replay._open

    def opened(*given):
        heap = first(*given)
        counts.extend(tasks.count(node) for node in range(4))
        return heap

    for name in "WORTH_SHARING", "LARGE_FILE", "BUFFERED":
        monkeypatch.setattr(replay, name, 1)
    monkeypatch.setattr(read_ahead, "BATCH_BLOCKS", 4)
    monkeypatch.setattr(read_ahead, "EVENTS_AHEAD", 2 * 16 * read_ahead.BATCH_EVENTS)
    monkeypatch.setattr(replay.Replay, "_open", opened)
    monkeypatch.setattr(Workers, "start", lambda pool, task: tasks.append(task) or start(pool, task))
    assert diagnosis(folder, 2) == alone
    return counts


def test_files_with_times_are_read_ahead_alike(tmp_path, monkeypatch):
    assert asked_at_the_start(tmp_path, monkeypatch, lambda n: f"[{T + n / 100:.6f}] ") == [3] * 4


def test_files_without_times_are_read_ahead_in_their_order_and_within_bounds(tmp_path, monkeypatch):
    counts = asked_at_the_start(tmp_path, monkeypatch, lambda n: "")
    assert min(counts[:2]) >= 12
    assert counts[0] + counts[2] == counts[1] + counts[3] == 2 + 16


def test_a_worker_does_not_outlive_a_killed_parent():
    program = (
        "import os\nfrom fabricwatch.drivers.workers import workers\n"
        "with workers(str, [2]) as (pool,):\n    pool.start(0).result()\n    os.kill(os.getpid(), 9)"
    )
    # The workers share its output, which ends only when the last of them has.
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=30, check=False)
    assert ended.returncode == -signal.SIGKILL


def test_a_killed_worker_is_an_error_and_not_a_wait():
    killed = workers(lambda _: os.kill(os.getpid(), signal.SIGKILL), [1])
    with pytest.raises(FabricwatchError, match="worker process was killed"), killed as (pool,):
        pool.start(0).result()
