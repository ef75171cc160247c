"""Precision, recall and time to detect for each cause, on random simulated jobs.

python benchmarks/accuracy.py [--runs 200] [--first-seed 0] [SCENARIO...]

A verdict is right if its first incident has the labelled cause and exactly the labelled culprit, and no
other incident accuses anyone else. Exits 1 below 0.95, or with a page on a healthy job.
benchmarks/slowdowns.py measures the rough scenarios.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from fabricwatch.simulate import SCENARIOS
from fabricwatch.simulate.scenarios import rough
from support.scoring import OF_THE_FABRIC, judge

TARGET = 0.95


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "scenarios", nargs="*", default=[name for name in SCENARIOS if name not in rough.SCENARIOS]
    )
    parser.add_argument("--runs", type=int, default=200, help="for each scenario")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--misses", action="store_true", help="list each miss")
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.runs)
    cases = [
        (scenario, seed, switches)
        for scenario in args.scenarios
        for switches in ((True, False) if scenario in OF_THE_FABRIC else (None,))
        for seed in seeds
    ]
    runs, claims, right = (defaultdict(int) for _ in range(3))
    delays = defaultdict(list)
    pages = healthy = wrong_alerts = 0
    with ProcessPoolExecutor() as pool:
        for case, result in zip(cases, pool.map(judge, cases, chunksize=4), strict=True):
            truth, said, miss, paged, alerts, seconds, steps, variant = result
            runs[truth] += 1
            claims[said] += 1
            right[truth] += not miss
            pages += paged
            healthy += truth in ("`none`", "`workload_imbalance`")
            wrong_alerts += bool(alerts)
            delays[truth] += [(seconds, steps)] if seconds and not miss else []
            if args.misses and (miss or paged or alerts):
                print(*case, variant, f"[{truth}]", miss or "", "PAGED" * paged, *alerts, flush=True)
    print("| Cause | Runs | Precision | Recall | Median time to detect |\n|---|---|---|---|---|")
    worst = 1.0
    for cause in sorted(runs):
        precision, recall = right[cause] / max(claims[cause], 1), right[cause] / runs[cause]
        worst = min(worst, precision, recall)
        medians = [statistics.median(column) for column in zip(*delays[cause], strict=True)]
        delay = "{:.0f} s, {:.0f} steps".format(*medians) if medians else ""
        print(f"| {cause} | {runs[cause]} | {precision:.3f} | {recall:.3f} | {delay} |")
    print(
        f"\nFalse pages: {pages} in {healthy} healthy runs. Runs with a missing or false alert: {wrong_alerts}."
    )
    if "workload_imbalance" in args.scenarios:
        found = claims["`workload_imbalance`"]
        print(f"Uneven work may pass as healthy: it was reported in {found} of its {args.runs} runs.")
    sys.exit(bool(pages) or worst < TARGET)


if __name__ == "__main__":
    main()
