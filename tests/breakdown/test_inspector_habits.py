"""What real Inspector does to ids and sequence numbers."""

import pytest

from support.scenes import Job, verdict
from tests.breakdown.records import breakdown_of, record, write


def test_a_gap_for_grouped_calls_is_no_time(tmp_path):
    records = [record(rank, 4 * n, n, 0.1) for rank in (0, 1) for n in range(1, 11)]
    for one in records:
        one["header"]["comm_name"] = "unknown"
    (job,) = breakdown_of(write(tmp_path, records)).jobs
    assert (job.operations[0].seconds, job.communication.estimated) == (pytest.approx(1), False)


def test_calls_that_share_one_number_are_still_joined_rank_by_rank(tmp_path):
    # Each rank writes two calls at a time, and rank 1 is the late one.
    records = [
        record(rank, 32, n // 2 + rank / 10, 0.1 if rank else 0.4) for rank in (0, 1) for n in range(2, 22)
    ]
    (job,) = breakdown_of(write(tmp_path, records)).jobs
    assert job.communication.waiting_share == pytest.approx(0.75)


class LongIds(Job):
    def id(self, name):
        return super().id(name) + "c0ffee" * 2


def test_a_shortened_id_finds_its_job_among_namesakes(tmp_path):
    """Two jobs in containers have the same hosts and pids, so only the id says whose records these are."""
    timed, other = LongIds(2, seed=9), LongIds(2, seed=10)
    timed.timed(5)
    for name in timed.groups:
        for path in [path for path in timed.files if path.startswith("inspector")]:
            timed.files[path] = [
                line.replace(timed.id(name), timed.id(name)[:16]) for line in timed.files[path]
            ]
    jobs = verdict(tmp_path, timed.files, {f"z{path}": lines for path, lines in other.files.items()}).jobs
    assert {job.job_id: "timing" in job.signals for job in jobs} == {
        timed.id("world"): True,
        other.id("world"): False,
    }
