"""What /metrics serves, and what the docs say of it."""

import json
import re
import subprocess
import time
from pathlib import Path

import pytest

from fabricwatch.breakdown import ledger
from fabricwatch.breakdown import metrics as breakdown
from fabricwatch.metrics import jobs, ports
from fabricwatch.metrics.jobs import LEAST_BREAKDOWN
from support.fake_job import FakeJob
from support.fake_sysfs import FakeSysfs
from support.planted import limits
from support.services import program
from tests.daemon import faults

ROOT = Path(__file__).parents[2]
SHORT_WINDOWS = limits(breakdown, WINDOW=(0.5, 0.5))
OPERATIONS = "AllReduce", "AllGather", "ReduceScatter", "Broadcast", "Reduce", "AlltoAll"


class VariedJob(FakeJob):
    def _timing(self, rank):
        record = super()._timing(rank)
        return "".join(record.replace("AllReduce", op) for op in OPERATIONS)


def test_every_reason_in_the_source_is_served_from_zero(run):
    code = "".join(
        path.read_text()
        for part in ("daemon", "sources", "parsing", "sinks", "serving")
        for path in (ROOT / "fabricwatch" / part).rglob("*.py")
    )
    counted = set(re.findall(r'(?:problem|_count)\("(\w+)"', code))
    zeros = {s.labels["reason"] for s in run().samples() if s.name.endswith("problems_total") and not s.value}
    assert {"bad_message", "buffer_full", "switch_backlog"} <= counted <= zeros


def test_the_breakdown_follows_the_latest_window_and_goes_with_its_job(run, train):
    daemon = run(planted=[SHORT_WINDOWS])
    job = train(daemon, inspector=True)

    def longest():
        return daemon.metric("breakdown_operation_duration_seconds", job_id=job.id, statistic="max")

    for job.late, seconds in (({1: 0.03}, 0.04), ({}, 0.01)):
        daemon.wait_until(lambda seconds=seconds: longest() == pytest.approx(seconds, 0.01), "the maximum")
    assert "pandas" not in Path(f"/proc/{daemon.process.pid}/maps").read_text()
    job.finish()
    daemon.wait_until(lambda: daemon.metric("job_ranks") is None, "the job's end")
    assert longest() is None


def test_a_breakdown_without_room_keeps_its_shares_and_counts_the_rest(run, logs, stack):
    daemon = run(planted=[SHORT_WINDOWS, limits(jobs, MOST_SERIES=0)])
    stack.enter_context(VariedJob(logs, inspector=True))

    def served():
        names = [sample.name for sample in daemon.samples() if "breakdown" in sample.name]
        return "fabricwatch_breakdown_communication_ratio" in names and names

    assert len(daemon.wait_until(served, "a window")) == LEAST_BREAKDOWN
    assert daemon.metric("problems_total", reason="series_dropped") > 0


def test_records_that_no_window_has_room_for_are_counted(run, logs):
    daemon = run(planted=[limits(ledger, MAX_STREAMS=1)])
    job = FakeJob(logs, inspector=True).begin()
    job.step()
    daemon.wait_until(lambda: daemon.metric("problems_total", reason="sample_dropped") == 1, "the loss")


@pytest.mark.real_service
def test_a_full_node_stays_under_a_thousand_series_that_promtool_accepts(run, logs, tmp_path, stack):
    sysfs = FakeSysfs(tmp_path / "sys")
    for number in range(8):
        sysfs.add(f"mlx5_{number}", f"fake{number}")
    config = "run.nvml = true"
    daemon = run("--sysfs-root", sysfs.root, config=config, planted=[SHORT_WINDOWS, faults.fake_devices])
    stack.enter_context(VariedJob(logs, ranks=8, inspector=True))

    def scrape():
        text = daemon.get("/metrics")[1]
        return "breakdown_operation_calls" in text and "gpu_throttled" in text and text

    daemon.wait_until(lambda: (daemon.metric("job_stall_limit_seconds") or 600) < 600, "start-up to end")
    text = daemon.wait_until(scrape, "a window")
    series = [line for line in text.splitlines() if not line.startswith("#")]
    assert sum(line.startswith("fabricwatch_pause_") for line in series) >= 8 * 32
    assert len(series) <= 1000
    command = [program("promtool"), "check", "metrics"]
    checked = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert (checked.returncode, checked.stderr) == (0, "")


def test_queues_beyond_the_limit_of_histograms_are_counted(run, logs):
    daemon = run(planted=[limits(ports, MAX_HISTOGRAMS=2)])
    daemon.let_pass(0.1)
    about = {"kind": "buffer", "time": time.time(), "host": None, "source": "s", "line": 0, "switch": "leaf"}
    samples = [about | {"name": "queue_peak_bytes", "value": 9000, "port": port} for port in "123"]
    (logs / "leaf.log").write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    daemon.wait_until(lambda: daemon.metric("events_total", kind="buffer") == 3, "the samples")
    assert daemon.metric("switch_queue_occupancy_bytes_count") == 2
    assert daemon.metric("problems_total", reason="series_dropped") > 0
