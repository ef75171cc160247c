"""How the review's time and memory grow with its jobs.

python benchmarks/review.py [--jobs 10000]

It reviews a simulated week with a tenth of the jobs and one with all, each job a log of 100 kB, and writes the JSON
and the page. Memory is the peak of the proportional set sizes of the command and its workers together. Exits 1 if
the CPU time grows over 12 times, if memory passes 1 GiB, or if a job is missing.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from fabricwatch.simulate.week import WeekOptions, record_week

GROWTH, MEMORY = 12, 1 << 30


def cpu_seconds():
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def measure(jobs):
    """Returns the CPU seconds and the peak memory."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as output:
        recording = record_week(WeekOptions(jobs=jobs, hosts=max(48, jobs // 16), log_bytes=100_000))
        recording.write(week := Path(scratch, "week"))
        size = sum(path.stat().st_size for path in week.rglob("*.out"))
        command = [sys.executable, "-m", "fabricwatch", "review", week, "--json", "-o", f"{week}.html"]
        before, began, peak = cpu_seconds(), time.monotonic(), 0
        process = psutil.Popen(command, stdout=output, stdin=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_full_info().pss for each in (process, *process.children())))
            time.sleep(0.2)
        cpu, wall = cpu_seconds() - before, time.monotonic() - began
        output.seek(0)
        review = json.load(output)
    if len(review["jobs"]) != sum(recording.label["fates"].values()) or review["skipped"]:
        sys.exit(f"wrong result: {len(review['jobs'])} attempts, and skipped {review['skipped'][:1]}")
    print(
        f"{jobs:,} jobs, {size / 1e6:,.0f} MB: {cpu:.1f} s of CPU, {wall:.1f} s, {peak >> 20} MiB", flush=True
    )
    return cpu, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    jobs = parser.parse_args().jobs
    (few, _), (many, peak) = measure(jobs // 10), measure(jobs)
    print(f"Ten times the jobs take {many / few:.1f} times the CPU time")
    sys.exit(many > GROWTH * few or peak > MEMORY)


if __name__ == "__main__":
    main()
