"""Recall, false accusations and the error of the harm for each kind of slowdown, on random rough jobs.

python benchmarks/slowdowns.py [--runs 50] [--first-seed 0] [--misses] [SCENARIO/VARIANT...]

Recall is over the runs that lose at least 5% of the step and whose files can prove the fault. A verdict is right if
it has the labelled causes and exactly the labelled culprits. Exits 1 below 0.9, or if more than 1 run in 200
accuses an innocent.
"""

import argparse
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from fabricwatch.simulate import Options
from fabricwatch.simulate.scenarios.rough import SCENARIOS
from support.scoring import causes_of, diagnosed, innocents, wrong_verdict

RECALL, INNOCENTS, LEAST_LOSS = 0.9, 1 / 200, 0.05
MOST_RANKS = 32
KINDS = [f"{name}/{variant}" for name, scenario in SCENARIOS.items() for variant in scenario.variants]


class Run(NamedTuple):
    counts: bool  # towards recall
    miss: str | None
    accused: set
    harm_error: float | None
    false_alert: bool  # NodeLatencyVariance on a host with no slow rank
    about: str


def options_for(kind, seed):
    """Draws jobs until one suits the variant. COLL lines take most of the time, and no slowdown rests on them."""
    name, variant = kind.split("/")
    while True:
        options = replace(Options.random(seed), variant=variant, coll_lines=False)
        if options.ranks <= MOST_RANKS and SCENARIOS[name].variants[variant].fits(options):
            return options
        seed += 1_000_003


def run(kind, seed):
    label, report = diagnosed(kind.split("/")[0], options_for(kind, seed * len(KINDS) + KINDS.index(kind)))
    loss, miss, used = label["step_share"], wrong_verdict(label, report.incidents), label["options"]
    counts = loss is None or (loss >= LEAST_LOSS and "none" not in causes_of(label))
    harm = sum(incident.harm.step_share for incident in report.incidents if incident.harm)
    late = {alert.labels["host"] for alert in report.alerts if alert.name == "NodeLatencyVariance"}
    about = " ".join(
        f"{key}={used[key]}" for key in ("hosts", "gpus", "tp", "pp", "experts", "nccl", "step_seconds")
    )
    return Run(
        counts, miss, innocents(label, report), abs(harm - loss) if counts and loss and not miss else None,
        bool(late - set(label["culprit_hosts"] if label["culprit_ranks"] else ())), f"loss={loss} {about}",
    )  # fmt: skip


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=KINDS)
    parser.add_argument("--runs", type=int, default=50, help="for each kind")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--misses", action="store_true", help="list each miss")
    args = parser.parse_args()
    seeds, rows, worst, accusing = range(args.first_seed, args.first_seed + args.runs), [], 1.0, 0
    with ProcessPoolExecutor(args.workers) as pool:
        for kind in args.kinds:
            runs = list(pool.map(run, [kind] * args.runs, seeds))
            for seed, each in zip(seeds, runs, strict=True):
                if args.misses and ((each.counts and each.miss) or each.accused or each.false_alert):
                    print(
                        kind,
                        seed,
                        each.about,
                        each.miss,
                        *each.accused,
                        "FALSE ALERT" * each.false_alert,
                        flush=True,
                    )
            counted = [each for each in runs if each.counts]
            right, wrong = sum(not each.miss for each in counted), sum(bool(each.accused) for each in runs)
            errors = [each.harm_error for each in runs if each.harm_error is not None]
            error = f"{100 * statistics.median(errors):.1f} points" if errors else ""
            alerts = sum(each.false_alert for each in runs)
            rows.append(f"| `{kind}` | {right} of {len(counted)} | {wrong} | {alerts} | {error} |")
            worst, accusing = min(worst, right / max(len(counted), 1)), accusing + wrong
    print(
        "| Kind | Right | Accused an innocent | Alerted on one | Median error of the harm |\n|---|---|---|---|---|"
    )
    print(*rows, f"\nAn innocent was accused in {accusing} of {args.runs * len(args.kinds)} runs.", sep="\n")
    sys.exit(worst < RECALL or accusing > INNOCENTS * args.runs * len(args.kinds))


if __name__ == "__main__":
    main()
