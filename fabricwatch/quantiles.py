"""A distribution of durations in fixed log buckets, so that any two can be merged.

Bucket ``i`` holds the durations above ``GROWTH ** (i - 1)`` seconds and up to ``GROWTH ** i``. Baseline
archives store these indices: changing GROWTH needs a new version of that format.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence

from msgspec import Struct

GROWTH = 1.02
MIN_ABOVE = 4  # with fewer samples above it, a quantile is only the maximum under another name

_SCALE = 1 / math.log(GROWTH)
_SHORTEST, _LONGEST = 1e-9, 1e6
_FIRST, _LAST = (math.ceil(math.log(seconds) * _SCALE) for seconds in (_SHORTEST, _LONGEST))


def _bucket(seconds: float) -> int:
    if seconds <= _SHORTEST:
        return _FIRST
    return math.ceil(math.log(seconds) * _SCALE) if seconds < _LONGEST else _LAST


class Sketch(Struct):
    count: int = 0  # The samples.
    buckets: dict[int, int] = {}  # Bucket ``i`` counts the times above 1.02^(i-1) and up to 1.02^i seconds.

    def __post_init__(self) -> None:
        if sum(self.buckets.values()) != self.count:
            raise ValueError("the buckets do not add up to the count")
        if not all(_FIRST <= index <= _LAST and count > 0 for index, count in self.buckets.items()):
            raise ValueError("a bucket is out of range")

    def add(self, seconds: float) -> None:
        if not math.isnan(seconds):
            index = _bucket(seconds)
            self.buckets[index] = self.buckets.get(index, 0) + 1
            self.count += 1

    def extend(self, ordered: Sequence[float]) -> None:
        """Adds durations that are in rising order. Those close together share the work of finding their bucket."""
        start = 0
        while start < len(ordered):
            index = _bucket(ordered[start])
            end = bisect_right(ordered, GROWTH**index, start + 1)
            self.buckets[index] = self.buckets.get(index, 0) + end - start
            start = end
        self.count += len(ordered)

    def merge(self, other: "Sketch") -> None:
        """Adds the other's samples to this one."""
        for index, count in other.buckets.items():
            self.buckets[index] = self.buckets.get(index, 0) + count
        self.count += other.count

    def quantile(self, q: float) -> float | None:
        """Seconds, within 1%. None with fewer than four samples above it."""
        if not 0 <= q <= 1:
            raise ValueError("a quantile is between 0 and 1")
        remaining = max(1, math.ceil(q * self.count - 1e-9))
        if self.count - remaining < MIN_ABOVE:
            return None
        for index in sorted(self.buckets):
            remaining -= self.buckets[index]
            if remaining <= 0:
                break
        return math.exp((index - 0.5) / _SCALE)
