"""Slowdowns in noisy jobs, with pipelines, experts and background marks. benchmarks/slowdowns.py runs hundreds."""

from dataclasses import replace

import pytest

from fabricwatch.simulate import Options
from support.scoring import diagnosed, innocents, wrong_verdict

SAMPLED = {"nccl": "2.29.3", "inspector_interval": 0.5}
FAULTS = {
    "a slow rank and not its partner": ("rough_straggler", {"variant": "steady", **SAMPLED}),
    "a slow rank in an untimed pipeline with no partner": (
        "rough_straggler",
        {"variant": "pipeline", "tp": 1, **SAMPLED},
    ),
    "a slow rank among experts": ("rough_straggler", {"variant": "experts", **SAMPLED}),
    "a rank that is slow in bursts": ("rough_straggler", {"variant": "bursts", **SAMPLED}),
    "a slow host in an untimed pipeline": ("rough_straggler", {"variant": "host", "pp": 2, **SAMPLED}),
    "a rail that is slow from the start": ("rough_network", {"variant": "from_start", **SAMPLED}),
    "an uplink": ("rough_network", {"variant": "uplink"}),
    "a NIC at half speed": ("rough_network", {"variant": "half_speed", **SAMPLED}),
    "a lossy NIC": ("rough_network", {"variant": "lossy", "absent_ranks": 1}),
}


def run(scenario, **options):
    return diagnosed(scenario, Options(**{"gpus": 2, "coll_lines": False, "seed": 2} | options))


@pytest.mark.parametrize(("scenario", "options"), FAULTS.values(), ids=FAULTS)
def test_the_culprit_is_named_with_what_it_costs(scenario, options):
    label, report = run(scenario, **options)
    assert (wrong_verdict(label, report.incidents), innocents(label, report)) == (None, set())
    # Without a healthy past, or among experts, the loss is only estimated.
    tolerance = 0.1 if label["variant"] in ("from_start", "experts") else 0.03
    assert report.incidents[0].harm.step_share == pytest.approx(label["step_share"], abs=tolerance)


def test_two_faults_are_two_incidents_that_share_one_loss_and_page():
    label, report = run("two_faults", step_seconds=2, **SAMPLED)
    assert wrong_verdict(label, report.incidents) is None
    assert sum(each.harm.step_share for each in report.incidents) == pytest.approx(
        label["step_share"], abs=0.03
    )
    assert report.incidents[0].severity == "critical"


@pytest.mark.parametrize("variant", ["pipeline", "experts"])
def test_the_usual_bubble_is_no_incident(variant):
    assert not run("healthy_rough", variant=variant)[1].incidents


HARD = {
    "waiting for experts out of view is no slow network": ("healthy_rough", "experts", 1015455),
    "the optimizer shows a slow rank whose reductions were not sampled": ("rough_straggler", "steady", 15109),
}


@pytest.mark.parametrize(("scenario", "variant", "seed"), HARD.values(), ids=HARD)
def test_a_partial_view_misleads_no_verdict(scenario, variant, seed):
    label, report = diagnosed(scenario, replace(Options.random(seed), variant=variant, coll_lines=False))
    assert wrong_verdict(label, report.incidents) is None


def test_a_slow_ranks_peer_in_an_untimed_pipeline_is_not_accused():
    assert not innocents(*diagnosed("drift_then_hang", Options.random(40050)))
