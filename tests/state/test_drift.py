import math
from random import Random

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabricwatch.state import drift as drift_module
from fabricwatch.state.drift import Drift

SEEDS = range(5)


def ramp(length, quiet=60):
    return [0.0] * quiet + [(step + 1) / length for step in range(length)]


def step_times(levels, seed=0):
    """Steps of about a second, in which one rank is late by a random part of each level."""
    rng = Random(seed)
    return [rng.gauss(1, 0.01) + 0.4 * level * rng.uniform(0.2, 1.8) for level in levels]


def add_step(drift, seconds):
    drift.add_steps([seconds])


def scores(samples, add=add_step, drift=None):
    drift = drift or Drift()
    seen = []
    for sample in samples:
        add(drift, sample)
        seen.append(drift.score)
    return seen


def add_retries_and_step(drift, count):
    if count:
        drift.add_retries(count)
    drift.add_steps([1.0])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("length", [30, 200, 1500])
def test_growing_jitter_alarms_before_the_end_and_not_before_the_start(length, seed):
    seen = scores(step_times(ramp(length, quiet=2 * length), seed))
    assert max(seen[: 2 * length]) < 1
    assert max(seen[:-3]) > 1


@pytest.mark.parametrize("seed", SEEDS)
def test_the_same_samples_shuffled_stay_quiet(seed):
    samples = step_times(ramp(60), seed)
    assert max(scores(samples)) > 1
    Random(seed).shuffle(samples)
    assert max(scores(samples)) < 1


def test_variance_that_grows_around_a_steady_mean_alarms():
    rng = Random(0)
    assert max(scores(math.exp(rng.gauss(0, 0.01 + 0.3 * level)) for level in ramp(150, quiet=150))) > 1


def test_skew_alone_alarms_and_is_named():
    drift = Drift()
    scores([0.02 + 0.2 * level for level in ramp(20)], Drift.add_skew, drift)
    assert drift.score > 1
    assert drift.reason().startswith("Arrival skew rose from 2.0% to ")


@pytest.mark.parametrize("add", [add_retries_and_step, Drift.add_retries])
def test_retries_alone_alarm_with_or_without_step_lines(add):
    drift = Drift()
    scores([round(5 * level) for level in ramp(30)], add, drift)
    assert drift.score > 1
    assert drift.reason().startswith("Allocator retries rose from 0 to ")


@pytest.mark.parametrize("counts", [[2] * 300, [0] * 100 + [500] + [0] * 200, [0, 0, 0, 1] * 100])
def test_steady_or_isolated_retries_stay_quiet(counts):
    assert max(scores(counts, add_retries_and_step)) < 1


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "levels",
    [
        pytest.param([30, 8, 2] + [0] * 200, id="warm-up"),
        pytest.param([0] * 100 + [70] + [0] * 100, id="spike"),
        pytest.param([0] * 100 + [1] * 8 + [0] * 100, id="burst"),
        pytest.param([0, 0, 0, 0, 5] * 100, id="periodic"),
        pytest.param([1] * 500, id="noisy from the start"),
        pytest.param(ramp(100)[::-1], id="settling down"),
    ],
)
def test_healthy_patterns_stay_quiet(levels, seed):
    assert max(scores(step_times(levels, seed))) < 1


def test_a_jump_to_a_noisier_level_is_seldom_taken_for_a_drift():
    alarms = sum(max(scores(step_times([0] * 100 + [1] * 100, seed))) > 1 for seed in range(50))
    assert alarms <= 5


def test_a_growing_batch_size_is_no_drift():
    assert max(scores(t * (1 + step / 100) for step, t in enumerate(step_times([0] * 400)))) < 1


@pytest.mark.parametrize("memory", [0, 0.9])
@pytest.mark.parametrize("add", [add_step, Drift.add_skew])
def test_long_noise_stays_quiet(add, memory):
    rng = Random(0)
    value, samples = 0.0, []
    for _ in range(10_000):
        value = memory * value + math.sqrt(1 - memory**2) * rng.gauss(0, 0.3)
        samples.append(0.1 * math.exp(value))
    assert max(scores(samples, add)) < 1


def test_there_is_no_score_without_a_baseline():
    drift = Drift()
    assert set(scores(step_times(ramp(20, quiet=5)), drift=drift)) == {0}
    assert "no rise" in drift.reason()


def test_a_long_drift_does_not_become_the_baseline():
    drift = Drift()
    seen = scores([0.02 + 0.8 * level for level in ramp(200)], Drift.add_skew, drift)
    assert min(seen[-150:]) > 1
    assert "from 2.0% " in drift.reason()


def test_the_score_comes_down_at_a_new_steady_level():
    seen = scores(step_times(ramp(40) + [1] * 400))
    assert max(seen) > 1
    assert max(seen[-200:]) < 1


def test_the_speed_of_the_job_does_not_matter():
    samples = step_times(ramp(40))
    assert scores(samples) == pytest.approx(scores([128 * sample for sample in samples]))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("noise", [0, 0.05, 0.2])
def test_a_calm_window_rests_only_while_its_score_cannot_change(monkeypatch, noise, seed):
    samples = step_times([noise + level for level in ramp(30, quiet=100)] * 4, seed)
    monkeypatch.setattr(drift_module, "_REST", 0)  # the rest after a poor fit is a guess
    rested, judge = scores(samples), drift_module._Window.judge

    def restless(window, *given):
        score = judge(window, *given)
        window.rest, window.quiet = 0, 0.0
        return score

    monkeypatch.setattr(drift_module._Window, "judge", restless)
    assert scores(samples) == rested
    assert max(rested) > 0


def test_a_snapshot_resumes_exactly():
    samples = step_times(ramp(40))
    drift = Drift()
    scores(samples[:80], drift=drift)
    restored = msgspec.json.decode(msgspec.json.encode(drift), type=Drift)
    assert scores(samples[80:], drift=restored) == scores(samples[80:], drift=drift)


def test_memory_is_bounded():
    drift = Drift()
    for seconds in step_times([1] * 5000):
        drift.add_steps([seconds])
        drift.add_skew(seconds / 10)
    assert msgspec.json.encode(drift).count(b",") < 700


@given(st.lists(st.tuples(st.floats(), st.floats(), st.integers()), max_size=10))
def test_any_input_leaves_a_finite_score_and_a_valid_snapshot(samples):
    drift = Drift()
    for seconds, share, count in samples * 8:
        drift.add_retries(count)
        drift.add_steps([seconds])
        drift.add_skew(share)
    assert 0 <= drift.score < math.inf
    assert msgspec.json.decode(msgspec.json.encode(drift), type=Drift) == drift
