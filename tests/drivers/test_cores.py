"""Large input is shared between processes, with the same result."""

import multiprocessing
import os
import signal

import pytest

from fabricwatch.config import Config
from fabricwatch.drivers import analysis, replay
from fabricwatch.drivers.workers import Workers, workers
from fabricwatch.errors import FabricwatchError
from fabricwatch.simulate import Options, simulate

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


def test_a_killed_worker_is_an_error_and_not_a_wait():
    killed = workers(lambda _: os.kill(os.getpid(), signal.SIGKILL), [1])
    with pytest.raises(FabricwatchError, match="worker process was killed"), killed as (pool,):
        pool.start(0).result()
