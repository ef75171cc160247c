"""Eight jobs, seven in pods, on eight real sidecars, through the real Prometheus and Alertmanager to a pager."""

import json
import re
import time
from urllib.parse import quote

import pytest

from fabricwatch.simulate import Options, simulate
from support.daemon_process import fetch
from support.fleet.live import HOSTS, Cluster, play
from support.fleet.nodes import by_host
from support.services import program
from tests.fleet.command import diagnose

SETTINGS = """
[stall]
critical_after = 8
[latency]
critical_after = 12
critical_share = 0.15
[pause]
storm_after = 3
[prometheus]
window = 12
[fleet]
interval = 1
"""
FAULTS = {
    "rank_missing": "pager-job",
    "collective_mismatch": "pager-job",
    "compute_straggler": "pager-operator",
    "link_fault": "pager-operator",
    "pfc_storm": "pager-operator",
}
CANCELLED = "slurmstepd: error: *** JOB 8 ON job8-1 CANCELLED AT 2026-01-01T00:00:00 ***"
SECONDS = 38  # at least: long enough for a job that ended to be paged as hung


def jobs(start):
    def job(number, scenario, **more):
        options = {"hosts": HOSTS, "gpus": 1, "start": start, "step_seconds": 0.45, "switches": False} | more
        return simulate(scenario, Options(host_names=f"job{number}-worker-{{}}", seed=number, **options))

    return {
        "rank_missing": job(1, "rank_missing", gpus=2),
        "collective_mismatch": job(2, "collective_mismatch"),
        "compute_straggler": job(3, "compute_straggler", variant="from_start", gpus=2, steps=170),
        "link_fault": job(4, "link_fault"),
        "pfc_storm": job(5, "pfc_storm", steps=150, step_seconds=0.3),
        "healthy": job(6, "healthy_busy_fabric", steps=200),
        "finished": job(7, "healthy_finished", steps=30, silence=5),
        "cancelled": job(8, "healthy_busy_fabric", steps=60),
    }


def script(cluster, start):
    """Returns the jobs, their lines and their start."""
    recordings, lines = jobs(start), []
    for number, (name, recording) in enumerate(recordings.items(), 1):
        # Each has NICs of its own, so that one's dead link is not another's. A storm would reach them all.
        own = [
            (at, path, text.replace("mlx5_", f"mlx5_{number}"))
            for at, path, text in cluster.lines(name, recording, in_pods=name != "pfc_storm")
        ]
        if name == "cancelled":
            # Ranks are killed wherever they are, and only one node has the line that says why.
            trainer = next(path for _, path, _ in own if path.name.endswith("train.log"))
            own = [
                line
                for line in own
                if line[0] < start + 18 + 0.3 * int(line[1].relative_to(cluster.folder).parts[0][-1])
            ]
            own.append((start + 20.5, trainer, CANCELLED))
        lines += own
    return recordings, lines, start


def in_time(write):
    """Has the script written before its own start. A late one would reach the sidecars in one burst."""
    lead = 4
    while True:
        began = time.time()
        written = write(began + lead)
        if (took := time.time() - began) < lead:
            return written
        lead = 1.5 * took


@pytest.mark.real_service
def test_each_fault_is_one_page_that_names_the_culprit_and_other_jobs_are_none(tmp_path):
    program("prometheus"), program("prometheus-alertmanager")
    with Cluster(tmp_path, SETTINGS, scrape=1, group_wait="1s") as cluster:
        cluster.start()
        recordings, lines, start = in_time(lambda start: script(cluster, start))
        play(lines, until=lambda: time.time() > start + SECONDS and len(cluster.pages()) >= len(FAULTS))
        played = time.time() - 2  # the healthy jobs fall silent now
        pages, status = cluster.pages(), cluster.watcher.status()
        ever = 'last_over_time(ALERTS{alertname="TrainingIncident"}[1h])'
        alerts = json.loads(fetch(f"{cluster.prometheus}/api/v1/query?query={quote(ever)}")[1])["data"][
            "result"
        ]
        assert max(len(sidecar.samples()) for sidecar in cluster.sidecars) < 1000

        config = cluster.watcher.folder / "config.toml"
        exit_status, output, errors = diagnose(
            cluster.prometheus, "--json", "--config", config, "--until", played
        )

    assert len(pages) == len(FAULTS), [page["summary"] for _, _, page in pages]
    for number, (cause, pager) in enumerate(FAULTS.items(), 1):
        label = recordings[cause].label
        nodes = {
            pod: f"node{at}" for at, pod in enumerate(by_host(recordings[cause])) if cause != "pfc_storm"
        }
        hosts = [nodes.get(host, host) for host in label["culprit_hosts"]]
        ((name, summary),) = [
            (name, page["summary"]) for name, _, page in pages if f": {cause}," in page["summary"]
        ]
        named = (
            [f"rank {rank} " for rank in label["culprit_ranks"]]
            + hosts
            + [device.replace("mlx5_", f"mlx5_{number}") for device in label["culprit_devices"]]
        )
        assert name == pager
        assert named
        assert all(part in summary for part in named), summary
        (labels,) = (alert["metric"] for alert in alerts if alert["metric"]["cause"] == cause)
        assert [labels["host"]] == hosts
        assert not nodes or (labels["workload"], labels["namespace"]) == (f"job{number}", "ml")
        assert bool(re.search(r"; pod job\S+; pid \d+\. ", summary)) == bool(label["culprit_ranks"]), summary
        assert "Runbook: fabricwatch rules --runbook TrainingIncident" in summary
    assert {"completed", "cancelled", "running", "stalled"} <= {job["state"] for job in status["jobs"]}
    assert exit_status == 1, errors
    assert {incident["cause"] for incident in json.loads(output)["incidents"]} >= FAULTS.keys()
