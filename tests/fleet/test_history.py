"""``diagnose --prometheus`` on a past range of time."""

import json
from datetime import UTC
from itertools import chain

import pytest

from fabricwatch.errors import FabricwatchError
from fabricwatch.fleet import history
from fabricwatch.fleet.verdict import NO_SIDECARS
from support.fleet.nodes import Node, by_host, findings, nodes_of, scrapes
from tests.fleet.command import diagnose


def played(job, nodes, seconds):
    """Its sidecars then go away."""
    end = job.label["options"]["start"] + seconds
    return chain(scrapes(nodes, end), ((end + 1, node.host, {}) for node in nodes))


@pytest.mark.real_service
def test_incidents_that_are_over_are_found_and_a_host_in_several_jobs_is_a_repeat_offender(past):
    start = past.start()
    for seed, (scenario, host) in enumerate([("rank_missing", "bad"), ("rank_crashed", "bad"), ("rank_missing", "once")]):  # fmt: skip
        job = past.job(scenario, seed=seed, start=start + 3600 * seed, hosts=3)
        (guilty,) = job.label["culprit_hosts"]
        nodes = [
            Node(name.replace(guilty, host), [(at, path, text.replace(guilty, host)) for at, path, text in own])
            for name, own in by_host(job).items()
        ]  # fmt: skip
        past.load(played(job, nodes, 120))
    span = "--since", start, "--until", start + 4 * 3600
    status, text, _ = diagnose(past.url, *span)
    assert status == 1
    assert "Repeat offenders:\n  bad: 2 jobs (rank_crashed, rank_missing)\nJobs:" in text
    assert "no sidecar's metrics for 9" in text
    incidents = json.loads(diagnose(past.url, *span, "--json")[1])["incidents"]
    assert [incident["culprit"]["hosts"] for incident in incidents] == [["once"], ["bad"], ["bad"]]
    assert all(start < i["started_at"] < i["resolved_at"] < start + 3 * 3600 for i in incidents)
    assert len(history.diagnose(past.fleet, start + 3000, start + 4000).incidents) == 1


@pytest.mark.real_service
def test_a_past_straggler_is_found_though_no_sidecar_or_watcher_saw_it(past):
    job = past.job("compute_straggler", variant="from_start", gpus=1, step_seconds=4)
    start = job.label["options"]["start"]
    series = past.load(played(job, nodes_of(job), 220))
    assert not any(("__name__", "fabricwatch_incident") in key for key in series)
    (rank,), (host,) = job.label["culprit_ranks"], job.label["culprit_hosts"]
    report = history.diagnose(past.fleet, start, start + 900)
    assert findings(report) == [("compute_straggler", f"rank {rank} on {host}")]


@pytest.mark.real_service
def test_a_time_without_sidecars_is_not_healthy(past):
    start = past.start()
    status, text, _ = diagnose(past.url, "--since", start, "--until", start + 600)
    assert status == 3
    assert NO_SIDECARS in text
    assert "No incident" not in text


@pytest.mark.real_service
@pytest.mark.parametrize(("since", "problem"), [(-100 * 86400, "limit of 90 days"), (9e9, "later than")])
def test_an_impossible_range_is_refused(past, since, problem):
    with pytest.raises(FabricwatchError, match=problem):
        history.diagnose(past.fleet, since, None)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("6h", -21600), ("1.5m", -90), ("1772721000", 1772721000), ("2026-03-05T14:30", 1772721000),
     ("2026-03-05T15:30+01:00", 1772721000)],
)  # fmt: skip
def test_a_time_is_an_age_a_stamp_or_unix_seconds(text, seconds):
    assert history.parse_time(text, "--since", UTC) == seconds


@pytest.mark.parametrize("text", ["", "yesterday", "6", "-1h", "nan", "1900-01-01", "2026-13-01"])
def test_any_other_time_names_its_flag(text):
    with pytest.raises(FabricwatchError, match=r"^--until: should be"):
        history.parse_time(text, "--until", UTC)
