import random

import pytest

from fabricwatch.baseline.judge import judge
from support.sweeps import SIZES, series, times

DENSE = [1024 * step for step in range(1, 1025)]


def verdict(now, *before, tolerance=0.15):
    return judge(series(*before or [times(99, list(now))]), series(now), [], tolerance)


def scatter(seed, sizes, count):
    return dict.fromkeys(random.Random(seed).sample(range(len(sizes)), count), 3)


@pytest.mark.parametrize(
    ("sizes", "count", "runs", "most"), [(SIZES, 2, 100, 0), (SIZES, 4, 200, 8), (DENSE, 150, 10, 0)]
)
def test_scattered_rows_three_times_slower_pass(sizes, count, runs, most):
    """In a short sweep, three of four can land side by side, which is a range."""
    before = times(999, sizes, slower=scatter(999, sizes, count))
    results = [
        verdict(times(seed, sizes, slower=scatter(seed, sizes, count)), before) for seed in range(runs)
    ]
    assert sum(result.verdict != "pass" for result in results) <= most
    assert all(result.ratio < 1.15 for result in results)


def test_scatter_that_would_lift_a_plain_geometric_mean_passes():
    result = verdict(times(slower=dict.fromkeys(range(1, 29, 4), 3)))
    assert (result.verdict, [size.state for size in result.sizes].count("scattered")) == ("pass", 7)


@pytest.mark.parametrize(("sizes", "length", "count"), [(SIZES, 3, 0), (SIZES, 5, 3), (DENSE, 30, 100)])
def test_a_shift_in_one_range_fails_even_amid_scatter(sizes, length, count):
    for seed in range(10):
        start = random.Random(seed).randrange(len(sizes) - length + 1)
        shift = dict.fromkeys(range(start, start + length), 1.3)
        result = verdict(times(seed, sizes, slower=scatter(seed, sizes, count) | shift))
        assert result.verdict == "regression"
        assert any(r.first_bytes <= sizes[start + length // 2] <= r.last_bytes for r in result.ranges)


@pytest.mark.parametrize("sizes", [SIZES, SIZES[:1], SIZES[:2]])
@pytest.mark.parametrize(("multiple", "expected"), [(0.5, "pass"), (1.14, "pass"), (1.16, "regression")])
def test_the_limit_is_fifteen_percent(sizes, multiple, expected):
    before = times(sizes=sizes, noise=0)
    assert verdict({size: time * multiple for size, time in before.items()}, before).verdict == expected


def test_the_geometric_mean_fails_with_no_range():
    now = times(noise=0, slower={at: 1.12 if at % 2 else 1.25 for at in range(29)})
    result = verdict(now, times(noise=0))
    assert (result.verdict, result.ranges) == ("regression", [])


def test_every_other_row_slow_is_no_scatter():
    assert verdict(times(slower=dict.fromkeys(range(0, 29, 2), 3))).verdict == "regression"


def test_a_faster_range_does_not_excuse_a_slower_one():
    result = verdict(times(slower=dict.fromkeys(range(10), 0.5) | dict.fromkeys(range(24, 29), 1.4)))
    assert (result.verdict, result.ratio < 1) == ("regression", True)


def test_repeats_in_the_baseline_set_the_noise():
    def run(multiple):
        return {size: time * multiple for size, time in times(noise=0).items()}

    noisy = [run(multiple) for multiple in (0.8, 0.9, 1, 1.1, 1.25)]
    assert verdict(run(1.25), *noisy).verdict == "pass"
    assert "own noise" in verdict(run(1.25), *noisy).reason
    assert verdict(run(1.7), *noisy).verdict == "regression"
    assert verdict(run(1.25), run(1), run(1.01), run(3)).verdict == "regression"


def test_bus_bandwidth_comes_from_time():
    [size] = verdict({8: 20e-6}).sizes
    assert size.bus_bandwidth == pytest.approx(8 / 20e-6 * 1.5)
