"""Eight jobs at once on eight real sidecars, through the real Prometheus and Alertmanager to a pager."""

import json
import time

import pytest

from fabricwatch.simulate import Options, simulate
from tests.fleet.command import diagnose
from tests.fleet.live import HOSTS, Cluster, play
from tests.services import program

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
    """Each has host names of its own, as pods do, so that one's dead link is not another's."""

    def job(number, scenario, **more):
        options = {"hosts": HOSTS, "gpus": 1, "start": start, "step_seconds": 0.45, "switches": False} | more
        return simulate(scenario, Options(host_names=f"job{number}-{{}}", seed=number, **options))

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


@pytest.mark.real_service
def test_each_fault_is_one_page_that_names_the_culprit_and_other_jobs_are_none(tmp_path):
    program("prometheus"), program("prometheus-alertmanager")
    with Cluster(tmp_path, SETTINGS, scrape=1, group_wait="1s") as cluster:
        cluster.start()
        recordings = jobs(start := time.time() + 1)
        lines = []
        for name, recording in recordings.items():
            own = list(cluster.lines(name, recording))
            if name == "cancelled":
                # Ranks are killed wherever they are, and only one node has the line that says why.
                trainer = next(path for _, path, _ in own if path.name.endswith("train.log"))
                own = [line for line in own if line[0] < start + 18 + 0.3 * int(line[1].parts[-4][-1])]
                own.append((start + 20.5, trainer, CANCELLED))
            lines += own
        play(lines, until=lambda: time.time() > start + SECONDS and len(cluster.pages()) >= len(FAULTS))
        played = time.time() - 2  # the healthy jobs fall silent now
        pages, status = cluster.pages(), cluster.watcher.status()
        assert max(len(sidecar.samples()) for sidecar in cluster.sidecars) < 1000

        config = cluster.watcher.folder / "config.toml"
        exit_status, output, errors = diagnose(
            cluster.prometheus, "--json", "--config", config, "--until", played
        )

    assert len(pages) == len(FAULTS), [page["summary"] for _, _, page in pages]
    for cause, pager in FAULTS.items():
        label = recordings[cause].label
        ((name, summary),) = [
            (name, page["summary"]) for name, _, page in pages if f": {cause}," in page["summary"]
        ]
        named = (
            [f"rank {rank} " for rank in label["culprit_ranks"]]
            + label["culprit_hosts"]
            + label["culprit_devices"]
        )
        assert name == pager
        assert named
        assert all(part in summary for part in named), summary
        assert "Runbook: fabricwatch rules --runbook TrainingIncident" in summary
    assert {"completed", "cancelled", "running", "stalled"} <= {job["state"] for job in status["jobs"]}
    assert exit_status == 1, errors
    assert {incident["cause"] for incident in json.loads(output)["incidents"]} >= FAULTS.keys()
