"""Counts the pages that healthy simulated jobs raise. Exits 1 if there is any.

python benchmarks/healthy.py [--runs 2000] [--first-seed 0]

The jobs are small, and their variants, step lengths and missing sources are random.
"""

import argparse
import sys
from collections import Counter
from dataclasses import replace
from itertools import cycle
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from fabricwatch.simulate import SCENARIOS, Options
from support.scoring import diagnosed

NAMES = [name for name in SCENARIOS if name.startswith("healthy") for _ in SCENARIOS[name].variants]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    runs, stalls, pages = Counter(), Counter(), Counter()
    for seed, name in zip(range(args.first_seed, args.first_seed + args.runs), cycle(NAMES)):
        options = Options.random(seed, hosts=2 + seed % 2, gpus=1 + (seed % 5 == 0))
        label, report = diagnosed(name, replace(options, switches=False))
        kind = name, label["variant"]
        runs[kind] += 1
        stalls[kind] += any(alert.name == "SilentStall" for alert in report.alerts)
        if critical := [alert.summary for alert in report.alerts if alert.severity == "critical"]:
            pages[kind] += 1
            print(*kind, f"seed {seed} paged: {critical[0]}", flush=True)
    print("| Scenario | Runs | With a `SilentStall` | With a page |\n|---|---|---|---|")
    for kind in sorted(runs):
        print(f"| {' '.join(kind)} | {runs[kind]} | {stalls[kind]} | {pages[kind]} |")
    print(f"| All | {runs.total()} | {stalls.total()} | {pages.total()} |")
    return bool(pages)


if __name__ == "__main__":
    sys.exit(main())
