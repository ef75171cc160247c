"""Timing records joined into calls and samples."""

import pytest

from fabricwatch.config import Config
from fabricwatch.drivers.analysis import Analysis
from tests.breakdown.records import record, write


def series_of(tmp_path, records):
    analysis = Analysis(Config())
    analysis.read([write(tmp_path, records)], lambda events: None)
    (job,) = analysis.engine.state.jobs.values()
    (series,) = job.latency.series.values()
    return series


def test_ranks_are_compared_on_the_same_call_whenever_each_wrote_it(tmp_path):
    records = [record(rank, n, n + 0.7 * rank, 0.1 + 0.01 * (n % 5)) for rank in (0, 1) for n in range(30)]
    series = series_of(tmp_path, records)
    assert series.samples > 20
    assert {value for history in series.lateness.values() for value in history} == {0}


def test_a_sequence_number_that_stands_still_loses_no_call(tmp_path):
    records = [record(rank, 7, n // 3, 0.1 + 0.2 * rank) for rank in (0, 1) for n in range(90)]
    series = series_of(tmp_path, records)
    assert series.samples > 20
    assert (series.transfer[-1], series.lateness[0][-1]) == pytest.approx((0.1, 0.2))


def test_a_rank_that_falls_silent_stops_holding_up_the_others(tmp_path):
    records = [record(rank, n, n, 0.1, nranks=3) for rank in range(3) for n in range(120 if rank else 20)]
    series = series_of(tmp_path, records)
    assert sorted(series.members) == [1, 2]
    assert series.numbers[-1] > 110
