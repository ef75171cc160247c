import pytest

from fabricwatch.config import Config
from fabricwatch.drivers.analysis import Analysis
from fabricwatch.sinks.exposition import Exposition
from fabricwatch.sinks.metrics import add_engine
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
