"""Time and memory of ``fabricwatch report``, from one to ten times the input.

python benchmarks/report.py [--steps 300]

CPU time is what the input adds to that of a short job, since start-up and drawing are fixed costs that would
hide any growth. Exits 1 if the time for each event, or the memory, grows by more than half.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SHORT = 44
LIMIT = 1.5


def run(*words):
    """CPU seconds and peak MiB."""
    child = subprocess.Popen(
        [sys.executable, "-m", "fabricwatch", *map(str, words)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"fabricwatch {words[0]} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    steps, results = parser.parse_args().steps, {}
    with tempfile.TemporaryDirectory() as scratch:
        for times in (0, 1, 3, 10):
            job, page = Path(scratch, f"job{times}"), Path(scratch, "page.html")
            run("simulate", "healthy", "--steps", SHORT + times * steps, "-o", job)
            size = sum(file.stat().st_size for file in job.rglob("*") if file.is_file())
            seconds, memory = results[times] = min(run("report", job, "-o", page) for _ in range(2))
            print(
                f"{times:>2}x: {size / 1e6:6.1f} MB in, {seconds:5.1f} s of CPU, {memory:4.0f} MiB, "
                f"page {page.stat().st_size / 1e3:.0f} kB",
                flush=True,
            )
    growth = (results[10][0] - results[0][0]) / (results[1][0] - results[0][0])
    memory = results[10][1] / results[1][1]
    print(f"ten times the input: {growth:.1f} times the time, {memory:.2f} times the memory")
    return int(growth > 10 * LIMIT or memory > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
