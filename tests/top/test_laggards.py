"""The status document's laggards, which ``top`` shows."""

from fabricwatch.config import Config
from fabricwatch.drivers.analysis import Analysis
from fabricwatch.verdict import MAX_LAGGARDS
from support.fake_job import FakeJob


def laggards(folder, ranks, steps=0, late=None, behind=(), silence=0):
    now = [1.8e9]
    job = FakeJob(
        folder, hosts=[f"n{rank}" for rank in range(ranks)], inspector=True, clock=lambda: now[0]
    ).begin()
    job.interval, job.late = 1, late or {}
    for _ in range(steps):
        now[0] += 1
        job.step()
    for rank in set(job.ranks) - set(behind):
        job.write(rank, job.call_line(rank))
    analysis = Analysis(Config())
    analysis.read([folder], lambda events: None)
    analysis.engine.sight.horizon = None  # time goes on, as it does for a sidecar
    analysis.engine.tick(now[0] + silence)
    return analysis.report().jobs[0].laggards


def test_a_rank_that_others_wait_for_is_late(tmp_path):
    (found,) = laggards(tmp_path, 4, 40, late={2: 0.2})
    assert (found.rank, found.host, found.kind) == (2, "n2", "late")
    assert "200.0 ms" in found.summary


def test_counts_that_differ_in_a_moving_job_name_nobody(tmp_path):
    assert laggards(tmp_path, 4, 20, behind=[1]) == []


def test_in_a_stall_those_behind_are_listed_up_to_a_limit(tmp_path):
    found = laggards(tmp_path, 24, 15, behind=range(4, 24), silence=60)
    assert len(found) == MAX_LAGGARDS
    assert all(laggard.kind == "behind" and laggard.rank >= 4 for laggard in found)
