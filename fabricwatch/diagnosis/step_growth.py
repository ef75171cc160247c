"""What a slowdown costs: by how much the step has grown since it began.

Waiting times only estimate that. They overlap with compute and with each other, so their sum can be twice the
loss. The step is measured by the trainer's lines, or else by how often a collective comes round.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.layout import Layout
from fabricwatch.diagnosis.evidence.patterns import Onset
from fabricwatch.diagnosis.evidence.timings import Steps
from fabricwatch.state.latency import call_periods

LEAST_STEPS, MOST_STEPS = 4, 20
MOST_SERIES = 8
PAUSE = 4  # times the usual gap between samples
# Parts of the estimate that a loss is taken to reach, where the measure itself is rough.
LEAST_BY_PERIODS, LEAST_WITH_EXPERTS = 1 / 3, 0.7


class Cost(NamedTuple):
    """What the timings say of one fault's share of the step."""

    estimate: float
    ceiling: float  # growth beyond this has some other cause
    onset: Onset
    bursts: Sequence[tuple[float, float]] = ()  # the first and last slow step of each, if it comes and goes


class Loss(NamedTuple):
    share: float  # of the step time
    usual_step: float | None = None
    is_exact: bool = False  # measured on step lines


def losses(costs: Mapping[str, Cost], known: Mapping[str, float | None], case: Case) -> dict[str, Loss]:
    """Divides the step's growth among a job's faults, so that it is counted once.

    ``known`` holds the usual step of those that began too long ago for the latest steps to show it.
    """
    found = {name: Loss(cost.estimate) for name, cost in costs.items()}
    if not costs:
        return found
    has_lines, layout = bool(case.steps.recent), Layout(case.timings)
    steps = case.steps if has_lines else _steps_from_periods(layout)
    # A period spans several steps, which blurs bursts.
    usual = {
        name: seconds
        for name, cost in costs.items()
        if (has_lines or not cost.bursts) and (seconds := known.get(name) or _usual_step(steps, cost))
    }
    if not usual or (estimated := sum(costs[name].estimate for name in usual)) <= 0:
        return found
    latest = max((costs[name] for name in usual), key=lambda cost: (bool(cost.bursts), cost.onset.by))
    if (grown := _growth(steps.recent, min(usual.values()), latest)) is None:
        return found | {name: Loss(costs[name].estimate, seconds) for name, seconds in usual.items()}
    # Experts change the step time by as much as a mild fault does, and can hide it.
    grown = max(
        grown,
        estimated * (LEAST_WITH_EXPERTS if layout.has_experts else 0 if has_lines else LEAST_BY_PERIODS),
    )
    return found | {
        name: Loss(min(grown * costs[name].estimate / estimated, costs[name].ceiling), seconds, has_lines)
        for name, seconds in usual.items()
    }


def _steps_from_periods(layout: Layout) -> Steps:
    """Takes the period of the rarest collective for the step. It is good to a few points, as records are stamped late."""
    found = []
    for series in layout.among_replicas[:MOST_SERIES]:
        gaps = [later - earlier for earlier, later in pairwise(series.times)]
        longest = PAUSE * median(gaps or [0.0])
        pauses = [time for time, gap in zip(series.times[1:], gaps, strict=True) if gap > longest]
        periods = call_periods(series.times, series.numbers, pauses)
        found += [periods] * bool(periods)
    return Steps(max(found, key=lambda periods: median(seconds for _, seconds in periods), default=()))


def _usual_step(steps: Steps, cost: Cost) -> float | None:
    """Returns the step time without the fault, if that was seen."""
    onset = cost.onset
    before = [seconds for time, seconds in steps.recent if 0 < time <= onset.after][-MOST_STEPS:]
    if len(before) >= LEAST_STEPS:
        return median(before)
    if cost.bursts and len(between := _by_bursts(steps.recent, cost)[False]) >= LEAST_STEPS:
        return median(between)
    if steps.baseline and 0 < steps.learned_at <= onset.after:
        return steps.baseline
    # With no onset, a baseline may have been learned from the fault. It then shows no growth.
    grown = steps.baseline and _growth(steps.recent, steps.baseline, cost)
    return steps.baseline if grown and grown >= cost.estimate / 3 else None


def _growth(steps: Sequence[tuple[float, float]], usual: float, cost: Cost) -> float | None:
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
