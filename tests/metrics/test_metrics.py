import pytest

from fabricwatch.breakdown.metrics import Windows
from fabricwatch.config import Config
from fabricwatch.drivers.analysis import Analysis
from fabricwatch.metrics.exposition import Exposition
from fabricwatch.metrics.jobs import add_engine
from tests.breakdown.records import record, write


@pytest.mark.parametrize("shifted", [0, 1])
def test_a_tail_that_shifts_in_one_size_is_not_hidden_by_another(tmp_path, shifted):
    records = [record(rank, n, n, 0.1, size=4096 << n % 2) for rank in (0, 1) for n in range(20)]
    analysis = Analysis(Config())
    analysis.read([write(tmp_path, records)], lambda events: None)
    (job,) = analysis.engine.state.jobs.values()
    for number, series in enumerate(job.latency.series.values()):
        series.tail.count, series.tail.above = 10_000, 1000 * (number == shifted)
    add_engine(out := Exposition(), analysis.engine)
    (family,) = (family for family in out.collect() if family.name == "fabricwatch_collective_tail_ratio")
    assert [sample.value for sample in family.samples] == [pytest.approx(0.1, abs=0.01)]


def test_a_window_with_enough_records_ends_early_and_the_next_starts_afresh(tmp_path, monkeypatch):
    monkeypatch.setattr("fabricwatch.breakdown.metrics.ENOUGH_RECORDS", 20)
    analysis, calls = Analysis(Config()), {}
    windows = Windows(analysis.engine.state)

    def take(events):
        windows.add(events)
        windows.tick(analysis.engine.state.now)
        calls.update({s.value: s for s in windows.samples if s.family == "operation_calls"})

    analysis.read([write(tmp_path, [record(rank, n, n, 0.1) for rank in (0, 1) for n in range(200)])], take)
    assert calls
    assert all(20 < count < 30 for count in calls)
