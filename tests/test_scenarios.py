"""Every plain scenario gets its label's verdict. benchmarks/accuracy.py runs thousands."""

import pytest

from fabricwatch.simulate import SCENARIOS
from fabricwatch.simulate.scenarios import rough
from support.scoring import judge


@pytest.mark.parametrize("seed", [2, 4])
@pytest.mark.parametrize("scenario", sorted(SCENARIOS.keys() - rough.SCENARIOS.keys()))
def test_the_verdict_matches_the_label(scenario, seed):
    _, _, miss, paged, wrong_alerts, *_ = judge((scenario, seed, None))
    assert (miss, paged, wrong_alerts) == (None, False, [])


HARD = {
    "timings that are written after the end are no next stage": ("healthy_finished", 30003, None),
    "a pipeline's bubble is no imbalance": ("healthy_finished", 10141, None),
    "a neighbour that is found late first is no straggler": ("drift_then_hang", 20012, None),
    "a rank that waits for a storm's victim is no straggler": ("pfc_storm", 20043, True),
    "a rank that waits for a host on sockets is no straggler": ("misconfiguration", 30153, None),
    "a set-up fault comes before uneven work": ("misconfiguration", 20131, None),
}


@pytest.mark.parametrize("case", HARD.values(), ids=HARD)
def test_pipelines_mislead_no_verdict(case):
    assert judge(case)[2] is None
