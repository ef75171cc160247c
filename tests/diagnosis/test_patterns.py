"""Lateness as a pattern, and as chance."""

from random import Random

import pytest

from fabricwatch.diagnosis.evidence import patterns
from fabricwatch.diagnosis.evidence.timings import Samples

STEPS = 60


def series_of(delays):
    """Takes each step's delay by rank. A rank's time is the transfer, and its wait for the latest."""
    times = [[0.1 + max(step) - delay for delay in step] for step in delays]
    typical = [sorted(step)[len(step) // 2] for step in times]
    lateness = {
        r: [usual - step[r] for usual, step in zip(typical, times, strict=True)] for r in range(len(times[0]))
    }
    return Samples(
        "c", "AllReduce", 1, len(lateness), 2, {}, len(times), range(len(times)), [0.1] * len(times), typical, [],
        lateness, 1.0, 0.1, dict,
    )  # fmt: skip


def in_bursts(delays):
    return dict(patterns.bursts(series_of(delays), 0.002, 10))


@pytest.mark.parametrize(("ranks", "length"), [(2, 6), (3, 3), (3, 6), (16, 3), (16, 6)])
def test_bursts_of_one_rank_stand_out_from_everybodys_stumbles(ranks, length):
    rng = Random(ranks)
    delays = [
        [0.3 * (rank == 1 and step % 12 < length) + 2 * (rng.random() < 0.1 / ranks) for rank in range(ranks)]
        for step in range(STEPS + 12)
    ]
    found = in_bursts(delays)
    assert list(found) == [1]
    assert found[1].duty == pytest.approx(length / 12, abs=0.1)


@pytest.mark.parametrize(
    "late",
    [lambda step: step % 4 == 0, lambda step: 20 <= step < 28, lambda step: step < 30 and step % 10 < 4],
)
def test_single_steps_one_burst_and_bursts_that_are_over_are_no_pattern(late):
    assert not in_bursts([[0.3 * late(step), 0, 0, 0] for step in range(STEPS)])


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_work_that_is_merely_uneven_makes_no_pattern(ranks):
    rng = Random(ranks)
    for _ in range(100):
        delays = [[rng.lognormvariate(-2, 1) for _ in range(ranks)] for _ in range(STEPS)]
        series = series_of(delays)
        assert not in_bursts(delays)
        assert not patterns.steady(patterns.points_of(series.times, series.lateness[0]), 0.002, 10)
