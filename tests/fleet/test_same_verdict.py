"""The fleet's verdict is that of the files, on Prometheus and on VictoriaMetrics. benchmarks/fleet.py runs more."""

import pytest

from fabricwatch.fleet import timing
from fabricwatch.fleet.verdict import Fleet
from fabricwatch.simulate import SCENARIOS
from support.fleet import nodes, remote_write
from support.fleet.parity import SLOWDOWNS, Case, accusations

pytestmark = pytest.mark.real_service
NAMES = sorted(set(SCENARIOS) - {"hang_default_logs"})
CASES = [(name, seed) for name in NAMES for seed in ([7] if name in SLOWDOWNS else [2, 7])]


@pytest.mark.parametrize(("scenario", "seed"), CASES)
def test_prometheus_gives_the_causes_and_culprits_of_the_files(past, scenario, seed):
    case = Case(scenario, seed, past.start())
    past.load(case.scrapes())
    expected = accusations(case.on_files)
    if scenario == "drift_then_hang":
        # The files may also list the culprit's earlier slowness. The fleet's verdict is of one moment.
        expected = [found for found in expected if found != ("compute_straggler", expected[0][1])]
    assert accusations(case.verdict(past.fleet)) == expected
    assert accusations(case.on_files) or scenario.startswith(("healthy", "workload"))


def test_victoria_metrics_gives_the_same_verdicts(past, victoria):
    scenarios = (
        "healthy",
        "rank_missing",
        "collective_mismatch",
        "link_fault",
        "compute_straggler",
        "pfc_storm",
    )
    cases, series = [Case(scenario, 6, past.start()) for scenario in scenarios], []
    for case in cases:
        series.append(past.load(case.scrapes()))
    host, end = cases[-1].recording.label["culprit_hosts"][0], cases[-1].end
    ended = {key: [(end + 2, None)] for key in series[-1] if ("instance", f"{host}:9478") in key}
    ended |= {key: [(end + 2, 0)] for key in nodes.Node(host, []).failed_scrape()}
    remote_write.load_victoria_metrics(victoria, [*series, ended])
    assert Fleet(victoria, nodes.CONFIG).judge(end + 5).out_of_view == 1
    for case in cases:
        reports = case.verdict(Fleet(victoria, nodes.CONFIG)), case.verdict(past.fleet)
        assert accusations(reports[0]) == accusations(reports[1]) == accusations(case.on_files)
        assert reports[0].blind_spots == reports[1].blind_spots
        assert [i.severity for i in reports[0].incidents] == [i.severity for i in reports[1].incidents]


def test_ranks_that_wait_in_an_untimed_pipeline_are_not_accused(past):
    layout = {"gpus": 2, "pp": 2, "nccl": "2.28.3", "inspector": True, "inspector_interval": 0.05}
    job = past.job("compute_straggler", variant="from_start", step_seconds=5, coll_lines=False, **layout)
    past.load(nodes.scrapes(nodes.nodes_of(job), end := job._output.progress - 10))
    (incident,) = past.fleet.judge(end).report.incidents
    assert (incident.cause, incident.culprit.ranks) == ("compute_straggler", job.label["culprit_ranks"])


def test_a_straggler_is_found_whatever_the_scrape_interval(past):
    job = past.job("compute_straggler", variant="from_start", hosts=3, gpus=1, step_seconds=8, steps=60)
    past.load(nodes.scrapes(nodes.nodes_of(job), end := job._output.progress - 10, every=30))
    (incident,) = past.fleet.judge(end).report.incidents
    assert incident.culprit.ranks == job.label["culprit_ranks"]


def test_uneven_work_among_one_nodes_ranks_accuses_nobody(past):
    job = past.job("workload_imbalance", variant="rotating", hosts=2, gpus=4, tp=1, step_seconds=0.5)
    past.load(nodes.scrapes(nodes.nodes_of(job), end := job._output.progress))
    found = nodes.findings(past.fleet.judge(end).report)
    assert found == nodes.findings(nodes.on_files(job)) == [("workload_imbalance", "")]


@pytest.mark.parametrize("scenario", ["compute_straggler", "network_congestion"])
def test_a_sample_of_a_large_jobs_nodes_gives_the_same_verdict(past, monkeypatch, scenario):
    monkeypatch.setattr(timing, "SUSPECTS", 1)
    monkeypatch.setattr(timing, "REPLICAS", 3)
    job = past.job(scenario, hosts=6, step_seconds=5, coll_lines=False)
    past.load(nodes.scrapes(nodes.nodes_of(job), end := job._output.progress - 5, end - 400))
    found = nodes.findings(past.fleet.judge(end).report)
    assert found == nodes.findings(nodes.on_files(job))
    assert [cause for cause, _ in found] == [scenario]
