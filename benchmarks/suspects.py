"""How often the review finds a bad host, and how often it names a sound one, on simulated weeks.

python benchmarks/suspects.py [--weeks 300]

No log is written: each planned job goes straight to the review's test of hosts. A bad host makes each of its jobs
fail with a probability of one half. Exits 1 if a target is missed.
"""

import argparse
import sys
from collections import Counter
from dataclasses import replace

from fabricwatch.review.attempts import Attempt, Finding
from fabricwatch.review.hosts import host_rows
from fabricwatch.review.loops import mark_loops
from fabricwatch.simulate.week.plan import OWN_ERRORS, PROVED, UNEXPLAINED, WeekOptions, plan

FOUND, FALSE_WEEKS, LEAST_JOBS = 0.9, 0.05, 10
CLUSTERS = {
    "16 hosts, 100 jobs": WeekOptions(hosts=16, jobs=100),
    "64 hosts, 230 jobs": WeekOptions(hosts=64, jobs=230),
    "64 hosts, 400 jobs": WeekOptions(),
    "The same, neighbours together": WeekOptions(packed=True),
    "256 hosts, 1,000 jobs, 3 bad hosts": WeekOptions(hosts=256, jobs=1000, lemons=3),
    "64 hosts, 400 jobs, 10% unexplained": WeekOptions(unexplained=0.1),
}
BLAME = (
    dict.fromkeys(OWN_ERRORS, "none")
    | dict.fromkeys(UNEXPLAINED, "unexplained")
    | dict.fromkeys(PROVED, "proved")
)


def attempt(run):
    found = Attempt(
        "", f"slurm-{run.number}", "", None, run.hosts, 8, run.start, run.end, ["log"], span=run.end - run.start,
        user=run.user,
    )  # fmt: skip
    if run.fate in BLAME:
        named = [] if run.fate == "timeout" else [run.culprit]
        found.failure = Finding("unknown", run.fate, "job", "investigate", "", "", BLAME[run.fate], named)
    return found


def score(options):
    """Counts what happened in one week."""
    week, counts = plan(options), Counter()
    attempts = [attempt(run) for run in week.runs]
    mark_loops(attempts)
    rows = {
        row.host: row for row in host_rows(attempts, [[a.failure] if a.failure else [] for a in attempts])
    }
    for row in (rows[host] for host in week.lemons if host in rows and rows[host].jobs >= LEAST_JOBS):
        counts.update(bad=1, found=row.suspect)
        if 2 * row.failures >= row.jobs:
            counts.update(half=1, half_found=row.suspect)
    # A sound host that ran all the same jobs as a bad one is rightly named with it.
    jobs = {
        host: {run.number for run in week.runs if host in run.hosts} for host in rows if rows[host].suspect
    }
    excused = [jobs[host] for host in week.lemons if host in jobs]
    counts.update(wrong=any(not rows[host].proved and its not in excused for host, its in jobs.items()))
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weeks", type=int, default=300)
    weeks, is_met = parser.parse_args().weeks, True
    print(
        "Cluster | found: failed half | found: all bad hosts | false weeks: no bad host | false weeks: with"
    )
    for name, options in CLUSTERS.items():
        bad, clean = Counter(), Counter()
        for seed in range(weeks):
            bad.update(score(replace(options, seed=seed)))
            clean.update(score(replace(options, seed=weeks + seed, lemons=0)))
        found, wrong = (
            bad["half_found"] / max(1, bad["half"]),
            [each["wrong"] / weeks for each in (clean, bad)],
        )
        print(
            f"{name} | {found:.1%} of {bad['half']} | {bad['found'] / max(1, bad['bad']):.1%} of {bad['bad']} | "
            f"{wrong[0]:.1%} | {wrong[1]:.1%}",
            flush=True,
        )
        is_met &= max(wrong) < FALSE_WEEKS and found >= FOUND
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
