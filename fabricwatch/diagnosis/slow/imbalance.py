"""Uneven work: replicas wait for each other in most steps, and no one of them is the cause.

A pipeline's stages and a layer's experts always wait for each other. That is how they work, so it is no incident.
The breakdown shows it.
"""

from collections.abc import Iterator
from statistics import median, median_high

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.findings import Findings
from fabricwatch.diagnosis.evidence.layout import Layout
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.diagnosis.evidence.timings import Samples
from fabricwatch.diagnosis.hypothesis import Hypothesis

LEAST_SHARE, MOST_SHARE = 0.1, 0.9
NEXT_STEP = "Balance the work: pack or sort sequences by length. No host is at fault."


def propose(case: Case, findings: Findings) -> Iterator[Hypothesis]:
    layout, window = Layout(case.timings), 2 * case.config.latency.persist_steps
    compared = [series for series in layout.among_replicas if series.count >= window]
    waiting = [median(series.waiting[-window:]) * series.rate for series in compared]
    if findings.late or (share := _share(compared, waiting)) < LEAST_SHARE or layout.has_experts:
        return
    # A rank that is slow in bursts leaves quiet steps between them, and its proof takes a while.
    if _share(compared, [sorted(s.waiting[-window:])[window // 3] * s.rate for s in compared]) < share / 3:
        return
    latest = sorted(compared[waiting.index(max(waiting))].latest().values(), key=lambda each: each.duration)
    yield Hypothesis(
        "workload_imbalance", "likely",
        "ranks wait for each other, but no rank is slower than its replicas: the work is uneven",
        [quote(latest[0].shown_by, "the last to arrive in one step"), quote(latest[-1].shown_by, "a rank that waited")],
        next_step=NEXT_STEP, share=min(share, MOST_SHARE),
    )  # fmt: skip


def _share(compared: list[Samples], waiting: list[float]) -> float:
    """Returns the share of wall time that the middle group of replicas waits."""
    by_comm: dict[str, float] = {}
    for series, share in zip(compared, waiting, strict=True):
        by_comm[series.comm] = by_comm.get(series.comm, 0) + share
    return median_high(by_comm.values() or [0.0])
