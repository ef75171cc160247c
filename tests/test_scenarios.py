"""Every simulated scenario gets its label's verdict. benchmarks/accuracy.py runs thousands."""

import pytest

from benchmarks.accuracy import judge
from fabricwatch.simulate import SCENARIOS


@pytest.mark.parametrize("seed", [2, 4])
@pytest.mark.parametrize("scenario", sorted(SCENARIOS))
def test_the_verdict_matches_the_label(scenario, seed):
    _, _, miss, paged, wrong_alerts, *_ = judge((scenario, seed, None))
    assert (miss, paged, wrong_alerts) == (None, False, [])


def test_a_pipelines_bubble_is_no_imbalance():
    assert judge(("healthy_finished", 10141, None))[2] is None


def test_a_pipeline_neighbour_is_not_accused_because_it_passed_the_tests_first():
    assert judge(("drift_then_hang", 20012, None))[2] is None
