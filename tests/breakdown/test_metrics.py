import subprocess

import pytest

from fabricwatch.breakdown.metrics import Windows
from fabricwatch.config import Config
from fabricwatch.drivers.analysis import Analysis
from fabricwatch.sinks.breakdown import as_metrics
from support.services import program
from tests.breakdown.records import breakdown_of, record, write


def test_a_maximum_leaves_with_its_window(tmp_path):
    records = [record(rank, n, n, 0.9 if n == 30 else 0.1) for rank in (0, 1) for n in range(200)]
    analysis, maxima = Analysis(Config()), []
    windows = Windows(analysis.engine.state)

    def take(events):
        windows.add(events)
        windows.tick(analysis.engine.state.now)
        found = [s.value for m in windows.metrics for s in m.samples if s.labels.get("statistic") == "max"]
        maxima.extend(found if found != maxima[-1:] else [])

    analysis.read([write(tmp_path, records)], take)
    assert maxima == [0.9, 0.1]


def test_what_is_unknown_has_no_series(tmp_path):
    text = as_metrics(breakdown_of(write(tmp_path, [record(0, n, n, 0.1) for n in range(10)])))
    assert 'statistic="p50"' in text
    assert not any(name in text for name in ('"p90"', "waiting_ratio", "overhead", "outstanding"))


@pytest.mark.real_service
def test_promtool_accepts_the_metrics(tmp_path):
    sizes = [1 << power for power in range(12, 30)]
    records = [
        record(r, n, n, 50e-6 + size / 1e10, size=size) for r in (0, 1) for n, size in enumerate(sizes)
    ]
    text = as_metrics(breakdown_of(write(tmp_path, records)))
    checked = subprocess.run(
        [program("promtool"), "check", "metrics"], input=text, text=True, capture_output=True
    )
    assert "overhead_seconds" in text
    assert checked.returncode == 0, checked.stderr
