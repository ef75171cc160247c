"""How often made-up sweeps fail against a baseline, and how time grows with the input.

python benchmarks/baseline.py
"""

import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from fabricwatch.baseline.compare import compare, measure
from fabricwatch.baseline.judge import judge
from fabricwatch.baseline.record import record
from fabricwatch.config import Config
from support.sweeps import SIZES, series, table, times

DENSE = [1024 * step for step in range(1, 1025)]


def failing(sizes: list[int], scattered: int, shifted: int, runs: int) -> float:
    """The baseline has as many rows three times slower as the sweep. A shift is 30%."""
    failed = 0
    for seed in range(runs):
        draw = random.Random(seed)
        old, new = (dict.fromkeys(draw.sample(range(len(sizes)), scattered), 3.0) for _ in range(2))
        start = draw.randrange(len(sizes) - shifted + 1)
        new = dict.fromkeys(range(start, start + shifted), 1.3) | new
        before, now = series(times(runs + seed, sizes, slower=old)), series(times(seed, sizes, slower=new))
        failed += judge(before, now, [], 0.15).verdict == "regression"
    return failed / runs


def cpu_seconds(rows: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sweep.log").write_text(table(times(sizes=[1024 * (row + 1) for row in range(rows)])))
        started = time.process_time()
        measured = measure([Path(folder)], Config())
        compare(record(measured, 0.15, 0)[0], measured, 0.15)
        return time.process_time() - started


if __name__ == "__main__":
    for sizes, scattered, shifted in (
        (SIZES, 0, 0), (SIZES, 2, 0), (SIZES, 4, 0), (SIZES, 0, 3), (SIZES, 2, 5), (SIZES, 2, 8),
        (DENSE, 100, 0), (DENSE, 100, 30),
    ):  # fmt: skip
        share = failing(sizes, scattered, shifted, 1000 if sizes is SIZES else 100)
        print(f"{len(sizes):5} sizes, {scattered:3} scattered, {shifted:2} shifted: {share:6.1%} fail")
    small, large = (min(cpu_seconds(rows) for _ in range(2)) for rows in (5_000, 50_000))
    print(f"ten times the rows take {large / small:.1f} times as long")
