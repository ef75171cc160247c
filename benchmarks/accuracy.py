"""Precision, recall and time to detect for each cause, on random simulated jobs.

python benchmarks/accuracy.py [--runs 200] [--first-seed 0] [SCENARIO...]

A verdict is right if its first incident has the labelled cause and exactly the labelled culprit, and no
other incident accuses anyone else. Exits 1 below 0.95, or with a page on a healthy job.
"""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from fabricwatch.config import Config
from fabricwatch.drivers.analysis import Analysis
from fabricwatch.simulate import SCENARIOS, Options, simulate

TARGET = 0.95
FIELDS = ("ranks", "hosts", "devices", "switch_ports")
OF_THE_FABRIC = ("network_congestion", "pfc_storm", "checkpoint_contention")
DETECTIONS = {"SilentStall", "NodeLatencyVariance", "CollectiveLatencyHigh", "PfcStorm", "TrainingIncident"}


def wrong_culprit(label, incident, exact):
    right = {name: set(label.get(f"culprit_{name}", [])) for name in FIELDS}
    # A rank may bring its host, and a NIC its ranks and its switch port.
    implied = {"hosts": len(right["ranks"]), "ranks": 2 * len(right["devices"]), "devices": 0}
    implied["switch_ports"] = len(right["devices"])
    for name in FIELDS:
        got = set(getattr(incident.culprit, name))
        if right[name] and not (got == right[name] if exact else got <= right[name]):
            return f"{name} {sorted(got)}, not {sorted(right[name])}"
        if not right[name] and label["cause"] != "misconfiguration" and len(got) > implied[name]:
            return f"accuses {name} {sorted(got)}"
    return None


def judge(case):
    scenario, seed, switches = case
    options = Options.random(seed)
    recording = simulate(scenario, options if switches is None else replace(options, switches=switches))
    label = recording.label
    with tempfile.TemporaryDirectory() as scratch:
        recording.write(Path(scratch, "job"))
        analysis = Analysis(Config(timezone=label["timezone"] or "UTC"))
        analysis.read([Path(scratch, "job")], lambda events: None)
        report = analysis.engine.report()
    causes = [label["cause"]] if isinstance(label["cause"], str) else label["cause"]
    said = report.incidents[0].cause if report.incidents else "none"
    miss = None if said in causes else f"said {said}"
    for at, incident in enumerate(report.incidents):
        if not at or incident.cause != "misconfiguration" or incident.severity == "critical":
            miss = miss or wrong_culprit(label, incident, exact=not at)
    fired = {alert.name for alert in report.alerts}
    alerts = [f"no {name}" for name in label["alerts_fire"] if name not in fired]
    alerts += [f"false {name}" for name in label["alerts_quiet"] if name in fired]
    paged = "none" in causes and any(alert.severity == "critical" for alert in report.alerts)
    began = label["last_progress_at"] or label["fault_at"]
    times = [
        a.fired_at - began
        for a in report.alerts
        if began and a.name in DETECTIONS and (a.fired_at or 0) > began
    ]
    steps = min(times) / label["options"]["step_seconds"] if times else None
    truth = said if said in causes else causes[-1]
    seen = "with" if label["options"]["switches"] else "without"
    truth, said = (f"`{c}`" + f" {seen} switch data" * (c in OF_THE_FABRIC) for c in (truth, said))
    return truth, said, miss, paged, alerts, min(times, default=None), steps, label["variant"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=list(SCENARIOS))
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
