"""Uneven work: ranks wait for each other, but lateness rotates or sits at one stage of every replica."""

from collections.abc import Iterator
from statistics import median

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.findings import MOST_SHARE, Findings
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.diagnosis.evidence.timings import Load, Timings
from fabricwatch.diagnosis.hypothesis import Hypothesis

LEAST_SHARE = 0.1
NEXT_STEP = "Balance the work: pack or sort sequences by length, and even out the pipeline stages. No host is at fault."


def propose(case: Case, findings: Findings) -> Iterator[Hypothesis]:
    timings, window = case.timings, 2 * case.config.latency.persist_steps
    replicas = {load.replicas for load in timings.loads.values()}
    compared = [s for s in timings.series if s.lateness and s.comm in replicas and s.count >= window]
    if findings.late or not compared:
        return
    waiting = [median(series.waiting[-window:]) * series.rate for series in compared]
    by_comm: dict[str, float] = {}
    for series, share in zip(compared, waiting, strict=True):
        by_comm[series.comm] = by_comm.get(series.comm, 0) + share
    share = max(median(by_comm.values()), _between_stages(timings) if timings.pipelined else 0)
    if share >= LEAST_SHARE:
        latest = sorted(
            compared[waiting.index(max(waiting))].latest().values(), key=lambda each: each.duration
        )
        yield Hypothesis(
            "workload_imbalance", "likely",
            "ranks wait for each other, but no rank is slower than its replicas: the work is uneven",
            [quote(latest[0].shown_by, "the last to arrive in one step"), quote(latest[-1].shown_by, "a rank that waited")],
            next_step=NEXT_STEP, share=min(share, MOST_SHARE),
        )  # fmt: skip


def _between_stages(timings: Timings) -> float:
    """Returns the share of wall time that the other stages of a pipeline wait for the heaviest."""
    stages: dict[str, list[Load]] = {}
    for load in timings.loads.values():
        if load.replicas:
            stages.setdefault(load.replicas, []).append(load)
    busy = {comm: median(load.busy_share for load in loads) for comm, loads in stages.items()}
    heaviest = min(busy, key=busy.__getitem__)
    # A late stage waits for the pipeline to fill, and twice as long for it to drain. The second wait is in
    # a collective too small for Inspector to record, so it looks like work.
    filling = median(load.busy_share * load.receiving for load in stages[heaviest])
    return max(busy.values()) - busy[heaviest] - 2 * filling
