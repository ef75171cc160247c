"""Often only one node knows why a job is silent. Neither the rules nor the fleet's verdict page on the others' word."""

import json

import pytest
import yaml

from fabricwatch.alerting.pages import PAGE
from fabricwatch.promql.rules import render_rules
from fabricwatch.simulate import SCENARIOS
from support.fleet import nodes

pytestmark = pytest.mark.real_service
SMALL = {"hosts": 3, "gpus": 1, "step_seconds": 1.5}
# The incidents of the sidecars that the rules pass on to the pager.
RULE = next(
    rule["expr"]
    for group in yaml.safe_load(render_rules(nodes.CONFIG))["groups"]
    for rule in group["rules"]
    if rule.get("record") == "fabricwatch:incident:sidecars"
)


def pages(past, time):
    """The pages of the shipped rule, and those of the fleet's verdict."""
    alerts = past.fleet.judge(time).report.alerts
    by_rule = [row for row in past.fleet.server.instant(RULE, time) if row.get("severity") == "critical"]
    return by_rule, [alert for alert in alerts if alert.name == PAGE]


def scraped(past, sidecars, until):
    """Loads the sidecars' series. Returns the times at which one of them would page by itself."""
    scrapes = list(nodes.scrapes(sidecars, until, every=10))
    past.load(scrapes)
    return [
        time
        for time, _, series in scrapes
        if any(
            ("__name__", "fabricwatch_incident") in key and ("severity", "critical") in key for key in series
        )
    ]


def add(sidecar, time, kind, **fields):
    event = {"kind": kind, "time": time, "host": sidecar.host, "source": "proc", "line": 0} | fields
    lines = [*sidecar.unread, (time, "job/more.jsonl", json.dumps(event))]
    sidecar.unread.clear()
    sidecar.unread.extend(sorted(lines, key=lambda line: line[0]))


def pid_of(sidecar):
    return next(int(path.split(".")[1]) for _, path, _ in sidecar.unread if "/nccl/" in path)


@pytest.mark.parametrize("variant", SCENARIOS["healthy_quiet"].variants)
def test_a_silence_that_one_node_can_explain_pages_by_neither_route(past, variant):
    job = past.job("healthy_quiet", variant=variant, seed=3, **SMALL)
    end = job._output.end
    alone = scraped(past, nodes.nodes_of(job), end)
    assert bool(alone) == (variant not in ("suspended", "varied_sizes"))
    assert [pages(past, time) for time in (*alone[:1], *alone[-1:], end - 20)] == [([], [])] * (
        1 + 2 * bool(alone)
    )


def test_a_node_that_is_stopped_among_running_ones_pages_and_is_named(past):
    job = past.job("unknown", variant="default_logs", silence=90, **SMALL)
    sidecars, stop = nodes.nodes_of(job), job.label["last_progress_at"]
    for sidecar in sidecars:
        state = "stopped" if sidecar is sidecars[1] else None
        add(sidecar, stop, "process", pid=pid_of(sidecar), alive=True, state=state)
    scraped(past, sidecars, stop + 90)
    by_rule, (page,) = pages(past, stop + 90)
    assert by_rule
    assert "rank 1" in page.summary
    assert "is stopped" in page.summary


def test_a_server_that_seems_idle_pages_if_a_rank_on_another_node_is_behind(past):
    job = past.job("rank_missing", variant="one", trainer=False, silence=90, steps=30, **SMALL)
    sidecars, stop = nodes.nodes_of(job), job.label["last_progress_at"]
    add(sidecars[0], stop - 5, "serving", server="sglang")
    scraped(past, sidecars, stop + 90)
    (incident,) = past.fleet.judge(stop + 90).report.incidents
    assert (incident.severity, incident.culprit.ranks) == ("critical", job.label["culprit_ranks"])


def test_a_node_that_sees_only_traffic_holds_no_page_back(past):
    job = past.job("rank_missing", hosts=2, gpus=1)
    times = range(job.label["options"]["start"], int(end := job.label["last_progress_at"] + 620), 2)
    lines = nodes.by_host(job)
    for host, own in lines.items():
        own += [line for line in nodes.every_counter(host, times, nics=1) if '"rx_packets"' in line[2]]
    sidecars = [nodes.Node(host, sorted(own)) for host, own in lines.items()]
    add(sidecars[-1], times[5], "process", pid=pid_of(sidecars[-1]), alive=True)
    past.load(nodes.scrapes(sidecars, end, end - 15))
    assert all(pages(past, end))


def test_the_fleets_page_ends_with_the_jobs_cancellation(past):
    job = past.job("rank_missing", variant="one", silence=90, **SMALL)
    sidecars, stop = nodes.nodes_of(job), job.label["last_progress_at"]
    for sidecar in sidecars:
        add(sidecar, stop - 5, "process", pid=pid_of(sidecar), alive=True)
    add(sidecars[-1], stop + 120, "job_end", outcome="cancelled", text="CANCELLED")
    scraped(past, sidecars, stop + 150)
    assert all(pages(past, stop + 110))
    assert pages(past, stop + 150) == ([], [])
