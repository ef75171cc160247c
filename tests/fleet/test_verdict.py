"""What goes wrong with the watching itself: scrapes, clocks, and sidecars that go and come back."""

import math
import re
from datetime import datetime
from itertools import repeat

import pytest

from support.fleet.nodes import Node, by_host, every_counter, findings, nodes_of, on_files, scrapes
from support.scenes import T0
from tests.diagnosis.test_positions import pipeline_hang

pytestmark = pytest.mark.real_service


def stopped_at(job):
    return job.label["last_progress_at"]


def test_counts_that_differ_by_the_moment_of_the_scrape_mean_nothing(past):
    job = past.job("healthy", step_seconds=0.5)
    series = past.load(scrapes(nodes_of(job), end := job._output.progress))
    counts = {points[2][1] for key, points in series.items() if {("comm_rank", "0"), ("nranks", "2"), ("counted", "all")} <= set(key) and points[2:]}  # fmt: skip
    assert len(counts) > 1
    for time in range(job.label["options"]["start"] + 6, int(end), 2):
        assert not past.fleet.judge(time).report.incidents


def test_a_hang_is_a_warning_and_then_critical_and_never_names_another(past):
    job = past.job("rank_missing")
    past.load(scrapes(nodes_of(job), stopped_at(job) + 72))
    seen = [past.fleet.judge(stopped_at(job) + after).report for after in (0, 3, 6, 9, 14, 55, 70)]
    assert {tuple(findings(report)) for report in seen} == {(), tuple(findings(on_files(job)))}
    assert [report.incidents[0].severity for report in seen[-3:]] == ["warning", "warning", "critical"]


def test_traffic_through_a_silence_delays_the_page_as_it_does_on_the_files(past):
    job = past.job("rank_missing", hosts=2)
    times = range(job.label["options"]["start"], int(end := stopped_at(job) + 72), 2)
    nodes = [Node(h, sorted([*own, *every_counter(h, times, nics=2)])) for h, own in by_host(job).items()]
    past.load(scrapes(nodes, end, end - 15))
    assert [incident.severity for incident in past.fleet.judge(end).report.incidents] == ["warning"]


def test_a_wrong_clock_on_one_node_changes_nothing(past):
    job = past.job("rank_missing")
    nodes = nodes_of(job)
    nodes[0].ahead, nodes[1].ahead = 400, -400
    past.load(scrapes(nodes, end := stopped_at(job) + 20))
    assert not past.fleet.judge(stopped_at(job)).report.incidents
    assert findings(past.fleet.judge(end).report) == findings(on_files(job))


@pytest.mark.parametrize("fate", ["down", "dropped", "stuck"])
@pytest.mark.parametrize("hangs", [False, True])
def test_a_sidecar_out_of_view_is_blind_and_its_node_is_not_accused(past, fate, hangs):
    job = past.job("rank_missing" if hangs else "healthy", step_seconds=4)
    end = stopped_at(job) + 30 if hangs else job._output.progress
    host, lost_at = (job.label["culprit_hosts"] or sorted(by_host(job)))[0], end - 100
    nodes, last = nodes_of(job), {}

    def with_the_loss():
        for time, scraped, series in scrapes(nodes, end, lost_at - 15):
            if scraped != host or time < lost_at:
                last[scraped] = series
                yield time, scraped, series
            elif fate != "dropped":
                yield time, host, last[host] if fate == "stuck" else Node(host, []).failed_scrape()

    past.load(with_the_loss())
    verdict = past.fleet.judge(end)
    assert [str(incident.culprit) for incident in verdict.report.incidents] == [""] * hangs
    assert (verdict.sidecars, verdict.out_of_view) == (3, 1)
    assert any(host in spot and "not accused" in spot for spot in verdict.report.blind_spots)


@pytest.mark.parametrize("rotated", [False, True])
def test_a_sidecar_that_lost_its_state_compares_again_or_says_that_it_cannot(past, rotated):
    job = past.job("rank_missing", steps=40, tp=1)
    lines, (guilty,) = by_host(job), job.label["culprit_hosts"]
    host, restart = next(host for host in lines if host != guilty), int(stopped_at(job)) - 18
    nodes = nodes_of(job)
    again = Node(host, [line for line in lines[host] if line[0] > restart - 2 or not rotated])

    def with_the_restart():
        yield from scrapes(nodes, restart)
        yield from scrapes([again if n.host == host else n for n in nodes], restart + 45, start=restart + 1)

    past.load(with_the_restart())
    assert not past.fleet.judge(stopped_at(job)).report.incidents
    report = past.fleet.judge(restart + 45).report
    assert [(job.state, job.ranks_seen) for job in report.jobs] == [("stalled", 8)]
    assert findings(report) == findings(on_files(job))
    assert any(f"no comparable counts of collectives on {host}" in s for s in report.blind_spots) == rotated


@pytest.mark.parametrize("later", [0, 8])
def test_two_jobs_on_the_same_nodes_stay_apart(past, later):
    hung = past.job("rank_missing", hosts=3)
    start, hosts = hung.label["options"]["start"], by_host(hung, "first")
    healthy = by_host(
        past.job("healthy_busy_fabric", hosts=3, seed=1, start=start + later, steps=60), "second"
    )
    nodes = []
    for (host, own), (name, other) in zip(hosts.items(), healthy.items(), strict=True):
        logs = [(at, path, text.replace(name, host)) for at, path, text in other if path.endswith(".log")]
        nodes.append(Node(host, sorted(own + logs)))
    past.load(scrapes(nodes, end := stopped_at(hung) + 20, end - 15))
    report = past.fleet.judge(end).report
    assert findings(report) == findings(on_files(hung))
    assert sorted((job.state, job.ranks_seen) for job in report.jobs) == [("running", 6), ("stalled", 6)]


def test_a_pods_rank_is_accused_on_its_node(past):
    job = past.job("rank_missing", host_names="llama-worker-{}")
    nodes = []
    for number, (pod, lines) in enumerate(by_host(job).items()):
        path = f"/var/log/pods/training_{pod}_{'ab' * 16}/main/0.log"
        nodes.append(Node(f"node{number}", [(at, path, text) for at, _, text in lines]))
    past.load(scrapes(nodes, end := stopped_at(job) + 20))
    (incident,), (rank,) = past.fleet.judge(end).report.incidents, job.label["culprit_ranks"]
    assert str(incident.culprit) == f"rank {rank} on node{rank // 2}"
    assert incident.summary.endswith("(in llama)")


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/logs/slurm-77.{host}.out", ["slurm-77"]),
        (f"/var/log/pods/team_llama-worker-{{number}}_{'ab' * 16}/main/0.log", ["team/llama"]),
        ("/logs/slurm-77_{number}.out", None),
        (f"/var/log/pods/team_sweep-{{number}}_{'ab' * 16}/main/0.log", None),
    ],
)
def test_without_a_communicator_the_scheduler_says_which_nodes_are_one_job(past, path, expected):
    job = past.job("rank_missing", hosts=3, watchdog=True, timeout=20)
    console = [line for line in by_host(job).popitem()[1] if line[1].endswith("train.log")]
    nodes = []
    for number in range(3):
        own = re.compile(rf"\[rank[{2 * number}{2 * number + 1}]\]| iteration ")
        name = path.format(host=f"n{number}", number=number)
        nodes.append(Node(f"n{number}", [(at, name, text) for at, _, text in console if own.search(text)]))
    past.load(scrapes(nodes, end := job._output.end + 15))
    ids = [incident.job_id for incident in past.fleet.judge(end).report.incidents]
    assert ids == expected if expected else len(set(ids)) == 3


def test_a_console_with_every_ranks_timeout_leaves_room_for_the_counts(past):
    job = past.job("rank_missing", hosts=10, gpus=8, watchdog=True, timeout=20, steps=14)
    lines, end = by_host(job), math.ceil(job._output.end) + 8
    last = list(lines)[-1]
    lines[last] = sorted([*lines[last], *every_counter(last, range(end - 20, end, 5), 0)])
    nodes = [Node(host, own) for host, own in lines.items()]
    past.load(scrapes(nodes, end, end - 6))
    report = past.fleet.judge(end).report
    assert len(nodes[-1].series()) <= 1000
    assert [incident.culprit.ranks for incident in report.incidents] == [job.label["culprit_ranks"]]
    assert [spot for spot in report.blind_spots if "summary" in spot] == [
        f"the summary of {last} has no room for every error and timeout: diagnose the job's logs"
    ]


def test_counters_that_stop_with_the_job_do_not_delay_the_page(past):
    job = past.job("rank_missing", hosts=2, nics=True, silence=1)
    past.load(scrapes(nodes_of(job), end := stopped_at(job) + 72, end - 15))
    assert [incident.severity for incident in past.fleet.judge(end).report.incidents] == ["critical"]


def test_a_hang_in_a_pipeline_names_only_the_rank_that_stopped(past):
    lines, start = {}, past.start()
    for rank, (path, texts) in enumerate(pipeline_hang(start - T0).files.items()):
        times = (datetime.fromisoformat(text[1:32]).timestamp() for text in texts)
        lines.setdefault(f"n{rank // 2}", []).extend(zip(times, repeat(path), texts))
    past.load(
        scrapes(
            [Node(host, sorted(own, key=lambda line: line[0])) for host, own in lines.items()], start + 45
        )
    )
    assert findings(past.fleet.judge(start + 45).report) == [("rank_missing", "rank 1 on n0")]
