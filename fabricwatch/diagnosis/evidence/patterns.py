"""Whether a rank's lateness is a pattern or chance. There are two patterns: step after step, and in bursts.

Healthy ranks are late too: one stumbles for a step, or the longest batch goes round. Neither lasts, and neither
stays with one rank.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import fmean, median
from typing import NamedTuple

from fabricwatch.diagnosis.evidence.timings import Samples

MOSTLY = 0.8
# Lateness that only rotates passes each of these about once in a million windows.
T_LIMITS = (12, 8, 7)
STANDS_OUT = 3  # times anybody else's lateness
LEAST_BURSTS, LEAST_PAIRS = 3, 6  # a pair is two late samples in a row
UNEVEN = 5  # times the least lateness that counts as part of a burst
CHANCE = 1e-4  # that so many of all the late samples are any one rank's
MOST_TRIALS = 1000  # beyond this, so many ranks are late that none stands out
EDGE = 3  # samples; a change within the first few may be older than they are

Points = list[tuple[float, float]]  # time and value


class Onset(NamedTuple):
    """A change came between these times. The first is minus infinity if it may be as old as the job."""

    after: float
    by: float

    @property
    def is_known(self) -> bool:
        return self.after > -math.inf


class Pattern(NamedTuple):
    periods: list[tuple[float, float]]  # the first and last late sample of each
    seconds: float  # the usual lateness within them
    onset: Onset
    duty: float = 1.0  # the share of the steps since the onset that they cover


def mostly_above(ordered: Sequence[float]) -> float:
    """Returns the value that most of these reach."""
    return ordered[int(len(ordered) * (1 - MOSTLY) + 1e-9)]


def points_of(times: Sequence[float], values: Sequence[float | None]) -> Points:
    """Pairs two histories that end together, and leaves out the samples without a value."""
    pairs = zip(reversed(times), reversed(values), strict=False)
    return [(time, value) for time, value in pairs if value is not None][::-1]


def rise(points: Points, threshold: float) -> tuple[int, Onset]:
    """Finds where values went above a threshold to stay: the start of the ending with the most above it."""
    best, score, start = 0, 0, len(points) - 1
    for at in reversed(range(len(points))):
        score += 1 if points[at][1] > threshold else -1
        if score > best:
            best, start = score, at
    return start, Onset(points[start - 1][0] if start > EDGE else -math.inf, points[start][0])


def steady(points: Points, margin: float, steps: int) -> Pattern | None:
    """Returns lateness that has been above the margin step after step, if it is more than chance explains."""
    for multiple, limit in enumerate(T_LIMITS, 1):
        window = sorted(value for _, value in points[-multiple * steps :])
        if len(window) < multiple * steps or mostly_above(window) <= margin:
            continue
        # One long pause must not hide a steady straggler.
        trim = len(window) // 10
        window = [min(max(value, window[trim]), window[-1 - trim]) for value in window]
        mean = fmean(window)
        if mean**2 * len(window) * (len(window) - 1) >= limit**2 * sum((v - mean) ** 2 for v in window):
            return lasting(points, median(window), steps)
    return None


def lasting(points: Points, seconds: float, steps: int) -> Pattern:
    """Describes lateness of about this size that goes on to the latest sample."""
    start, onset = rise(points, seconds / 2)
    first = points[max(start, len(points) - len(T_LIMITS) * steps)]
    return Pattern([(first[0], points[-1][0])], seconds, onset)


def bursts(series: Samples, margin: float, steps: int) -> Iterator[tuple[int, Pattern]]:
    """Yields the ranks that have been late for a few steps in a row, again and again, while no other has."""
    seen = {
        rank: [value for value in history if value is not None] for rank, history in series.lateness.items()
    }
    # A stumble lasts one step, so the lesser of two samples in a row does not show it.
    levels = {
        rank: sorted(map(min, values, values[1:]))[-LEAST_PAIRS]
        for rank, values in seen.items()
        if len(values) > LEAST_PAIRS
    }
    if (top := max(levels.values(), default=0)) <= margin:
        return
    group = [rank for rank, level in levels.items() if STANDS_OUT * level > top]
    if 2 * len(group) > len(levels):
        return
    counts = {rank: sum(1 < 2 * value / top <= UNEVEN for value in values) for rank, values in seen.items()}
    others = sum(count for rank, count in counts.items() if rank not in group) // len(group)
    for rank in group:
        chance = _chance(counts[rank], others, len(group) / len(levels)) * len(levels)
        if chance <= CHANCE and (
            pattern := _in_runs(points_of(series.times, series.lateness[rank]), top / 2, steps)
        ):
            yield rank, pattern


def _chance(own: int, others: int, share: float) -> float:
    """Returns the probability of at least ``own`` successes in ``own + others`` trials."""
    trials = own + others
    if own <= share * trials or trials > MOST_TRIALS:
        return 1.0
    return sum(math.comb(trials, k) * share**k * (1 - share) ** (trials - k) for k in range(own, trials + 1))


def _in_runs(points: Points, threshold: float, steps: int) -> Pattern | None:
    stretches = [list(run) for is_late, run in groupby(points, lambda p: p[1] > threshold) if is_late]
    runs = [run for run in stretches if len(run) > 1]
    if len(runs) < LEAST_BURSTS or runs[-1][-1][0] < points[-min(2 * steps, len(points))][0]:
        return None
    start, late = points.index(runs[0][0]), [value for run in runs for _, value in run]
    if median(late) > UNEVEN * threshold:
        return None  # stumbles, joined up by a little lateness between them
    onset = Onset(points[start - 1][0] if start > steps else -math.inf, points[start][0])
    duty = len(late) / (len(points) - start)
    return Pattern([(run[0][0], run[-1][0]) for run in runs], median(late), onset, duty)
