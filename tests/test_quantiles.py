import random

import msgspec
import pytest

from fabricwatch.quantiles import Sketch


def sketch(values):
    result = Sketch()
    for value in values:
        result.add(value)
    return result


@pytest.mark.parametrize("q", [0.5, 0.9, 0.99, 0.999])
def test_a_quantile_is_within_one_percent_of_the_sorted_samples(q):
    draw = random.Random(1)
    values = sorted(draw.lognormvariate(-7, 2) for _ in range(10_000))
    assert sketch(values).quantile(q) == pytest.approx(values[round(q * len(values)) - 1], rel=0.01)


def test_a_quantile_needs_four_samples_above_it():
    assert sketch([1.0] * 3999).quantile(0.999) is None
    assert sketch([1.0] * 4000).quantile(0.999) == pytest.approx(1, rel=0.01)
    assert Sketch().quantile(0.5) is None


def test_merging_equals_adding_and_survives_json():
    merged = sketch([0.1, 0.2])
    merged.merge(sketch([0.2, 3]))
    assert msgspec.json.decode(msgspec.json.encode(merged), type=Sketch) == sketch([0.1, 0.2, 0.2, 3])


def test_extreme_durations_count_and_nan_does_not():
    assert sketch([0, -1, float("inf"), float("nan")]).count == 3


def test_extending_a_sketch_is_adding_each_duration():
    durations = sorted([0.0, 1e9, *(0.004 + 1e-6 * n**2 for n in range(300))])
    one_by_one, at_once = Sketch(), Sketch()
    for seconds in durations:
        one_by_one.add(seconds)
    at_once.extend(durations)
    assert at_once == one_by_one
