"""What a slowdown costs: by how much the step has grown since it began.

Waiting times only estimate that. They overlap with compute and with each other, so their sum can be twice the
loss. The step is measured by the trainer's lines, or else by how often a collective comes round.
"""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.layout import Layout
from fabricwatch.diagnosis.evidence.patterns import Onset
from fabricwatch.state.latency import SPAN, call_periods

LEAST_STEPS, MOST_STEPS = 4, 20
MOST_SERIES = 16


class Cost(NamedTuple):
    """What the timings say of one fault's share of the step."""

    estimate: float
    ceiling: float  # growth beyond this has some other cause
    onset: Onset
    bursts: Sequence[tuple[float, float]] = ()  # the first and last slow step of each, if it comes and goes


def usual_step(case: Case, cost: Cost) -> float | None:
    """Returns the step time without the fault, if the trainer's lines show it."""
    steps, onset = case.steps, cost.onset
    before = [seconds for time, seconds in steps.recent if 0 < time <= onset.after][-MOST_STEPS:]
    if len(before) >= LEAST_STEPS:
        return median(before)
    if cost.bursts and len(between := _by_bursts(steps.recent, cost)[False]) >= LEAST_STEPS:
        return median(between)
    if steps.baseline and 0 < steps.learned_at <= onset.after:
        return steps.baseline
    # With no onset, a baseline may have been learned from the fault. It then shows no growth.
    grown = steps.baseline and growth(steps.recent, steps.baseline, cost)
    return steps.baseline if grown and grown >= cost.estimate / 3 else None


def growth(steps: Sequence[tuple[float, float]], usual: float, cost: Cost) -> float | None:
    """Returns the share of the step time that is above the usual. Single long steps are no part of it."""
    since = [seconds for time, seconds in steps if time >= cost.onset.by]
    if len(since) < LEAST_STEPS:
        return None
    if not cost.bursts:
        return 1 - usual / median(since[-MOST_STEPS:])
    if not (during := _by_bursts(steps, cost)[True]):
        return None
    high = median(during)
    extra = (high - usual) * sum(seconds > (usual + high) / 2 for seconds in since) / len(since)
    return extra / (usual + extra)


def _by_bursts(steps: Sequence[tuple[float, float]], cost: Cost) -> dict[bool, list[float]]:
    """Parts the step times by whether they fall in a burst."""
    parts: dict[bool, list[float]] = {False: [], True: []}
    for time, seconds in steps:
        parts[any(first - seconds / 2 <= time <= last + seconds / 2 for first, last in cost.bursts)].append(
            seconds
        )
    return parts


def growth_of_periods(case: Case, cost: Cost) -> float | None:
    """Measures the growth without step lines. It is good to a few points, as records are stamped late."""
    found = []
    for series in Layout(case.timings).among_replicas[:MOST_SERIES] if not cost.bursts else ():
        periods = call_periods(series.times, series.numbers)
        before = [seconds for time, seconds in periods if time <= cost.onset.after][-MOST_STEPS:]
        after = [seconds for time, seconds in periods if time >= cost.onset.by][SPAN:]
        if min(len(before), len(after)) >= LEAST_STEPS:
            found.append(1 - median(before) / median(after))
    return median(found) if found else None
