"""Fixed overhead against bandwidth, from transfer times over sizes."""

import math
from collections.abc import Sequence

MIN_SIZES = 4
MIN_PART = 0.2  # of the time at the smallest size for overhead, and at the largest for bandwidth
MAX_ERROR = 1 / 3


def fit_line(points: Sequence[tuple[float, float]]) -> tuple[float, float] | None:
    """Overhead and bandwidth from (bytes, seconds), or None if the sizes cannot tell them apart.

    Least squares on relative error, or else the largest size alone would decide both.
    """
    points = sorted((size, seconds) for size, seconds in points if seconds > 0)
    if len(points) < MIN_SIZES:
        return None
    weights = [seconds**-2 for _, seconds in points]
    total = sum(weights)
    mean_size = sum(w * x for w, (x, _) in zip(weights, points, strict=True)) / total
    mean_time = sum(w * t for w, (_, t) in zip(weights, points, strict=True)) / total
    spread = sum(w * (x - mean_size) ** 2 for w, (x, _) in zip(weights, points, strict=True))
    if not spread:
        return None
    slope = sum(w * (x - mean_size) * t for w, (x, t) in zip(weights, points, strict=True)) / spread
    overhead = mean_time - slope * mean_size
    variance = sum((1 - (overhead + slope * x) / t) ** 2 for x, t in points) / (len(points) - 2)
    identified = (
        overhead >= MIN_PART * points[0][1]
        and slope * points[-1][0] >= MIN_PART * points[-1][1]
        and math.sqrt(variance / spread) <= MAX_ERROR * slope
        and math.sqrt(variance * (1 / total + mean_size**2 / spread)) <= MAX_ERROR * overhead
    )
    return (overhead, 1 / slope) if identified else None
