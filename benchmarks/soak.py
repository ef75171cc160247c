"""Runs many short jobs past the real daemon, and watches its memory, series, descriptors and state.

python benchmarks/soak.py [N]

Exits 1 if any of them peaks clearly higher in the last third of the run than in the middle third, if a
line is lost, or if an alert fires.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from fabricwatch import engine
from fabricwatch.breakdown import metrics
from fabricwatch.sources.logs import tail
from support.daemon_process import Daemon
from support.fake_job import FakeJob
from support.planted import limits

AT_ONCE = 50
LEAST = 6 * AT_ONCE  # two rounds in each third
GROWTH = {"memory (MiB)": 1.05, "series": 1.05, "descriptors": 1.5, "state (KiB)": 1.25}
EXPECTED = {"series_dropped", "state_not_saved"}  # the cap on series at work; a save skipped at this pace


def hurried_daemon(folder, logs, jobs):
    """Jobs come a thousand times faster than on a real node, so what is over must be let go faster too."""
    planted = [
        limits(tail, GRACE=0.1),
        limits(metrics, WINDOW=(0.5, 0.5)),
        # The first third must get past the ended jobs that the daemon keeps on purpose.
        limits(engine, MAX_ENDED=min(engine.MAX_ENDED, jobs // 6)),
    ]
    config = "run = { evaluation_interval = 0.1, save_interval = 0.1 }"
    return Daemon(folder, "--logs", logs / "*.log", config=config, planted=planted)


def measure(daemon):
    samples = daemon.samples()
    values = {sample.name: sample.value for sample in samples}
    state = daemon.state / "state.json"
    return {
        "memory (MiB)": values["process_resident_memory_bytes"] / 2**20,
        # Those of the breakdown come and go with its window, and have a cap of their own.
        "series": sum("_breakdown_" not in sample.name for sample in samples),
        "descriptors": values["process_open_fds"],
        "state (KiB)": state.stat().st_size / 1024 if state.exists() else 0,
    }


def run_together(daemon, folder, numbers, calls_before):
    jobs = [FakeJob(folder, number=number, inspector=True).begin() for number in numbers]
    for job in jobs:
        for _ in range(3):
            job.step(5)
    calls = calls_before + sum(sum(job.calls) for job in jobs)
    daemon.wait_until(lambda: daemon.metric("events_total", kind="collective") == calls, "every call")
    measured = measure(daemon)
    for job in jobs:
        job.finish()
    daemon.wait_until(lambda: daemon.metric("job_ranks") is None, "the jobs' series to go")
    for path in folder.iterdir():
        path.unlink()
    files = sum(len(job.paths) for job in jobs)
    most = measured["descriptors"] - files / 2
    daemon.wait_until(lambda: daemon.metric("process_open_fds") < most, "the deleted files to be closed")
    return calls, measured


def main():
    options = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    options.add_argument("jobs", nargs="?", type=int, default=10_000)
    if (jobs := options.parse_args().jobs) < LEAST:
        options.error(f"give at least {LEAST} jobs")
    calls, history, began = 0, [], time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        logs = Path(scratch, "logs")
        logs.mkdir()
        with hurried_daemon(Path(scratch), logs, jobs) as daemon:
            for first in range(0, jobs, AT_ONCE):
                calls, measured = run_together(daemon, logs, range(first, min(first + AT_ONCE, jobs)), calls)
                history.append(measured)
            alerts = daemon.alerts()
            problems = {
                s.labels["reason"]: s.value for s in daemon.samples() if "reason" in s.labels and s.value
            }
    third, grown = len(history) // 3, []
    print(f"{jobs:,} jobs in {time.monotonic() - began:.0f} s: {len(alerts)} alerts, problems {problems}")
    print(f"{'peak of':14}{'middle third':>14}{'last third':>14}")
    for name, allowed in GROWTH.items():
        middle, last = (max(m[name] for m in part) for part in (history[third:-third], history[-third:]))
        print(f"{name:14}{middle:14.1f}{last:14.1f}")
        grown += [name] * (last > allowed * middle)
    if grown:
        print(f"not flat: {', '.join(grown)}")
    return bool(grown or alerts or problems.keys() - EXPECTED)


if __name__ == "__main__":
    sys.exit(main())
