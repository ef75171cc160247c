"""One series against its baseline.

Healthy repeats have scattered rows several times slower, so no single row of a sweep proves anything.
Slow rows count when they are neighbours, in a range too long for the scatter seen elsewhere in the same
sweep to explain. The other outliers are set aside before the geometric mean is taken. A job's size is
different: it is the median of many calls, and speaks for itself. All of the arithmetic is on log ratios.

A size is slow if its time rose by more than the tolerance, and by more than the archive's repeats differ: twice
the standard error, or four times for a job. A range is three or more neighbours. From 400 sizes on, it takes
80% of a window of one size in a hundred, at most ten. Outliers stay in the mean if over a third of the rows are
such. A job fails on one slow size, given ten calls on each side, and its communicators of one shape are pooled.
"""

import math
from bisect import bisect
from statistics import fmean, median
from typing import Literal

from msgspec import Struct

from fabricwatch.archive.file import Origin, Point, Series, Shape
from fabricwatch.sizes import size_class

Verdict = Literal["pass", "regression", "incomplete", "not_comparable"]

SHORTEST_RANGE = 3
CHANCE = 0.002  # at most, that scatter alone made a range
MOST_SCATTER = 1 / 3  # more outliers than this are no accident
MIN_CALLS = 10


class Size(Struct):
    bytes: int
    seconds: float  # Its time now.
    baseline_seconds: float  # Its time in the archive.
    ratio: float  # The first over the second.
    bus_bandwidth: float | None  # bytes per second
    baseline_bus_bandwidth: float | None  # The archive's.
    state: Literal["ok", "slow", "scattered"]  # A ``scattered`` row is slow by itself, and fails nothing.


class SlowRange(Struct):
    first_bytes: int  # Its smallest size.
    last_bytes: int  # Its largest.
    sizes: int  # How many sizes it spans.
    ratio: float  # Its time over the archive's.


class Result(Struct, kw_only=True):
    origin: Origin  # What was measured.
    op: str | None
    nranks: int
    nnodes: int
    variant: str  # A sweep's data type, or a job's clock.
    hosts: list[str]
    verdict: Verdict  # The result.
    reason: str  # Why, in words.
    against: Literal["baseline", "pairs"] = "baseline"  # What it was compared with.
    ratio: float | None = None  # the geometric mean, without scattered rows
    ranges: list[SlowRange] = []  # Slow sizes that are neighbours.
    sizes: list[Size] = []  # Each size.

    @property
    def shape(self) -> Shape:
        return Shape(self.origin, self.op, self.nranks, self.nnodes, self.variant)


def size_text(size: int) -> str:
    power = min((size.bit_length() - 1) // 10, 4)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def not_comparable(now: Series, hosts: list[str], reason: str) -> Result:
    return Result(**now.shape._asdict(), hosts=hosts, verdict="not_comparable", reason=reason)


def _noise(before: Point, now: Point, origin: Origin) -> float:
    """How far apart the two medians can be by chance. 0 where the baseline has no repeats to tell."""
    error = (before.spread or 0) * math.sqrt(1 / before.times.count + 1 / now.times.count)
    return (4 if origin == "job" else 2) * error


def _ranges(logs: list[float], limits: list[float]) -> list[range]:
    """Stretches of mostly slow rows that the rate of similar rows elsewhere does not explain."""
    fast = [False, *(-log > limit for log, limit in zip(logs, limits, strict=True)), False]
    # A lone fast row is the baseline's own scatter, and must not cut a range in two.
    rows = [at for at in range(len(logs)) if fast[at : at + 3] != [False, True, False]]
    over = {at for at in rows if logs[at] > limits[at]}
    width = min(max(SHORTEST_RANGE, len(rows) // 100), 10)
    found: list[range] = []
    for start in range(len(rows) - width + 1):
        hits = [at for at in rows[start : start + width] if at in over]
        if len(hits) >= 0.8 * width:
            first = found.pop().start if found and hits[0] <= found[-1].stop else hits[0]
            found.append(range(first, hits[-1] + 1))
    others, counted = sorted(logs[at] for at in over.difference(*found)), set(rows)
    outside = len(counted.difference(*found))

    def is_chance(stretch: range) -> bool:
        length, slow = len(counted.intersection(stretch)), [logs[at] for at in stretch if at in over]
        similar = bisect(others, 2 * median(slow)) - bisect(others, median(slow) / 2)
        if not similar:
            return False
        ways = math.lgamma(length + 1) - math.lgamma(len(slow) + 1) - math.lgamma(length - len(slow) + 1)
        return math.log(len(rows)) + ways + len(slow) * math.log(similar / outside) > math.log(CHANCE)

    return [stretch for stretch in found if not is_chance(stretch)]


def _scattered(logs: list[float], limits: list[float], slow: list[range]) -> set[int]:
    """Rows far from the usual ratio, either way (the baseline has scatter too), and in no range."""
    fast = _ranges([-log for log in logs], limits)
    outside = set(range(len(logs))).difference(*slow, *fast)
    usual = median(logs)
    found = {at for at in outside if abs(logs[at] - usual) > limits[at]}
    slower = sum(logs[at] > usual for at in found)
    return found if slower <= MOST_SCATTER * len(logs) and len(found) < len(logs) else set()


def _common(before: Series, now: Series) -> list[tuple[Point, Point]]:
    if now.origin == "sweep":
        known = {point.bytes: point for point in before.points}
        return [(known[point.bytes], point) for point in now.points if point.bytes in known]
    known = {size_class(point.bytes): point for point in before.points}
    pairs = ((known.get(size_class(point.bytes)), point) for point in now.points)
    return [(old, new) for old, new in pairs if old and min(old.times.count, new.times.count) >= MIN_CALLS]


def judge(before: Series, now: Series, hosts: list[str], tolerance: float) -> Result:
    pairs, is_job = _common(before, now), now.origin == "job"
    if is_job and not pairs:
        return not_comparable(now, hosts, f"no size has {MIN_CALLS} calls both here and in the baseline")
    needed = max(min(len(before.points), len(now.points)) / 2, min(SHORTEST_RANGE, len(before.points)))
    if not is_job and len(pairs) < needed:
        shared = f"{len(pairs)} of its {len(now.points)} sizes"
        return not_comparable(now, hosts, f"{shared} are among the baseline's {len(before.points)}")
    logs = [math.log(new.median / old.median) for old, new in pairs]
    limits = [max(math.log1p(tolerance), _noise(old, new, now.origin)) for old, new in pairs]
    over = [log > limit for log, limit in zip(logs, limits, strict=True)]
    slow = (
        [range(at, at + 1) for at, is_over in enumerate(over) if is_over] if is_job else _ranges(logs, limits)
    )
    scattered = set() if is_job else _scattered(logs, limits, slow)
    mean, limit = fmean(log for at, log in enumerate(logs) if at not in scattered), median(limits)
    ranges = [
        SlowRange(pairs[s[0]][1].bytes, pairs[s[-1]][1].bytes, len(s), math.exp(median(logs[at] for at in s)))
        for s in slow
    ]
    counted = set(range(len(logs))) - scattered if mean > limit else set[int]().union(*slow)
    factor = now.bus_factor or before.bus_factor
    sizes = [
        Size(
            new.bytes, new.median, old.median, math.exp(logs[at]),
            factor and factor * new.bytes / new.median, factor and factor * old.bytes / old.median,
            "ok" if not over[at] else "slow" if at in counted else "scattered",
        )
        for at, (old, new) in enumerate(pairs)
    ]  # fmt: skip
    reason = (
        f"time {math.expm1(mean):+.1%} as a geometric mean over {len(pairs)} size{'s' * (len(pairs) > 1)}"
    )
    for stretch in sorted(ranges, key=lambda stretch: -stretch.sizes)[:3]:
        first, last = size_text(stretch.first_bytes), size_text(stretch.last_bytes)
        reason += f"; {'a median of ' * (stretch.sizes > 1)}{stretch.ratio - 1:+.0%} " + (
            f"from {first} to {last}" if stretch.sizes > 1 else f"at {first}"
        )
    if lone := sum(size.state == "scattered" for size in sizes):
        reason += f"; {lone} scattered slow row{'s' * (lone > 1)}"
    if limit > math.log1p(tolerance):
        reason += f"; the baseline's own noise hides a rise below {math.expm1(limit):.0%}"
    return Result(
        **now.shape._asdict(), hosts=hosts, verdict="regression" if slow or mean > limit else "pass",
        reason=reason, ratio=math.exp(mean), ranges=ranges, sizes=sizes,
    )  # fmt: skip
