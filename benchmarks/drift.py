"""Lead and false alarms of the drift score, on seeded simulated series and on real logs.

Usage: python benchmarks/drift.py [--seeds N] [--steps N] [LOG...]
"""

import argparse
import json
import math
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from random import Random
from statistics import median
from typing import NamedTuple

from fabricwatch.state.drift import Drift


class Sample(NamedTuple):
    seconds: float | None
    skew: float | None = None
    retries: int = 0


Noise = Callable[[Random], Iterator[float]]
Job = Callable[[Random], Iterable[Sample]]


def gaussian(rng: Random) -> Iterator[float]:
    while True:
        yield rng.gauss(0, 1)


def heavy_tailed(rng: Random) -> Iterator[float]:
    """Student's t with two degrees of freedom, whose variance is infinite."""
    while True:
        yield min(max(rng.gauss(0, 1) / math.sqrt(rng.expovariate(1)), -100), 100)


def autocorrelated(rng: Random, memory: float) -> Iterator[float]:
    value = rng.gauss(0, 1)
    while True:
        value = memory * value + math.sqrt(1 - memory**2) * rng.gauss(0, 1)
        yield value


def drifting(
    rng: Random,
    length: int,
    noise: float = 0.01,
    peak: float = 0.3,
    power: float = 1.0,
    signals: str = "steps skew",
) -> list[Sample]:
    """A healthy start, then one rank is ever later, by ``peak`` steps on average when the job stalls."""
    base = rng.uniform(0.2, 20)
    samples = []
    for step in range(-max(length, rng.randint(30, 80)), length):
        progress = ((step + 1) / length) ** power if step >= 0 else 0.0
        delay = peak * progress * rng.uniform(0.2, 1.8)
        seconds = math.exp(rng.gauss(0, noise))
        waited = 3 * noise * rng.lognormvariate(0, 0.3)
        if signals == "retries":
            sample = Sample(base * seconds, retries=sum(rng.random() < progress / 2 for _ in range(6)))
        elif signals == "spread":
            sample = Sample(base * seconds * math.exp(rng.gauss(0, peak * progress)))
        elif signals == "smooth":
            sample = Sample(base * seconds * (1 + peak * progress))
        else:
            sample = Sample(
                base * (seconds + delay) if "steps" in signals else None,
                (waited + delay) / (seconds + delay) if "skew" in signals else None,
            )
        samples.append(sample)
    return samples


def shuffled(rng: Random, job: Job) -> list[Sample]:
    samples = list(job(rng))
    rng.shuffle(samples)
    return samples


def pure_noise(rng: Random, steps: int, noise: Noise) -> Iterator[Sample]:
    width = rng.choice((0.01, 0.05, 0.2))
    skew = rng.choice((0.02, 0.05, 0.1))
    for a, b in islice(zip(noise(rng), noise(rng), strict=True), steps):
        yield Sample(math.exp(width * a), min(skew * math.exp(0.4 * b), 1))


def healthy(rng: Random, steps: int) -> Iterator[Sample]:
    """Warm-up, spikes, unannounced periodic evaluations, uneven batches and a steady rate of retries."""
    period = rng.choice((5, 10, 50, 200))
    uneven = rng.choice((0, 0.05, 0.3))
    retry_rate = rng.choice((0, 0.01, 0.1, 0.5))
    for step in range(steps):
        waited = 0.02 * rng.lognormvariate(0, 0.3) + uneven * rng.random()
        seconds = math.exp(rng.gauss(0, 0.01)) + waited + 10 * 0.3**step
        if step % period == 0:
            seconds += 3
        if rng.random() < 0.005:
            seconds *= rng.uniform(2, 30)
        yield Sample(seconds, waited / seconds, int(rng.random() < retry_rate))


def jump(rng: Random, lasts: int) -> Iterator[Sample]:
    """A quiet job turns slower and noisier from one step to the next."""
    start = rng.randint(40, 400)
    for step in range(start + 400):
        delay = 0.3 * rng.uniform(0.2, 1.8) if start <= step < start + lasts else 0
        seconds = math.exp(rng.gauss(0, 0.01)) + delay
        yield Sample(seconds, (0.03 * rng.lognormvariate(0, 0.3) + delay) / seconds)


def first_alarm(samples: Iterable[Sample]) -> tuple[int | None, int]:
    """The step at which the score first passed 1, if it did, and the number of steps."""
    drift = Drift()
    first = None
    step = 0
    for step, sample in enumerate(samples, 1):
        if sample.retries:
            drift.add_retries(sample.retries)
        if sample.seconds is not None:
            drift.add_steps([sample.seconds])
        if sample.skew is not None:
            drift.add_skew(sample.skew)
        if first is None and drift.score > 1:
            first = step
    return first, step


DRIFTS: dict[str, Job] = {
    "15 steps": partial(drifting, length=15),
    "30 steps": partial(drifting, length=30),
    "100 steps": partial(drifting, length=100),
    "1,000 steps": partial(drifting, length=1000),
    "30 steps, 3% noise": partial(drifting, length=30, noise=0.03),
    "30 steps, 10% noise": partial(drifting, length=30, noise=0.1),
    "30 steps, to 10% late": partial(drifting, length=30, peak=0.1),
    "100 steps, accelerating": partial(drifting, length=100, power=3),
    "100 steps, levelling off": partial(drifting, length=100, power=0.5),
    "30 steps, step times only": partial(drifting, length=30, signals="steps"),
    "100 steps, step times only": partial(drifting, length=100, signals="steps"),
    "100 steps, step variance only": partial(drifting, length=100, signals="spread"),
    "30 steps, skew only": partial(drifting, length=30, signals="skew"),
    "100 steps, retries only": partial(drifting, length=100, signals="retries"),
    "100 steps, smooth slowdown only": partial(drifting, length=100, signals="smooth"),
}


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def measure(name: str, jobs: Iterable[Job], seeds: int, stalls: bool = False) -> None:
    # A shuffled run shares its seed, and so its samples, with a drifting one.
    runs = [first_alarm(job(Random(1000 + seed))) for job in jobs for seed in range(seeds)]
    leads = [steps - first for first, steps in runs if first is not None]
    lead = f"{median(leads):.0f}" if stalls and leads else "-"
    row(name, f"{sum(steps for _, steps in runs):,}", f"{len(leads)} of {len(runs)}", lead)


def measure_log(path: Path) -> None:
    command = [sys.executable, "-m", "fabricwatch", "parse", "--format", "jsonl", str(path)]
    steps = 0
    alarmed = False
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        for event in map(json.loads, process.stdout or ()):
            steps += event["kind"] == "step"
            alarmed |= event["kind"] == "alert" and event["name"] == "DeviationRising"
    if process.returncode:
        sys.exit(f"fabricwatch parse failed on {path}")
    row(f"Log: {path.name}", f"{steps:,}", f"{alarmed:d} of 1", "-")


def main() -> None:
    parser = argparse.ArgumentParser(description="Lead and false alarms of the drift score.")
    parser.add_argument("logs", nargs="*", type=Path, metavar="LOG", help="a real job's log")
    parser.add_argument("--seeds", type=int, default=100, help="runs per row; a tenth for long controls")
    parser.add_argument("--steps", type=int, default=100_000, help="length of a long control")
    args = parser.parse_args()

    row("Series", "Steps", "Runs that alarm", "Median lead, steps")
    row("---", "---:", "---:", "---:")
    for name, job in DRIFTS.items():
        measure(f"Drift: {name}", [job], args.seeds, stalls=True)
    measure("Control: every drift, shuffled", [partial(shuffled, job=j) for j in DRIFTS.values()], args.seeds)
    noise = partial(pure_noise, steps=args.steps)
    long_controls: dict[str, Job] = {
        "healthy": partial(healthy, steps=args.steps),
        "Gaussian noise": partial(noise, noise=gaussian),
        "heavy-tailed noise": partial(noise, noise=heavy_tailed),
        "noise, autocorrelation 0.5": partial(noise, noise=partial(autocorrelated, memory=0.5)),
        "noise, autocorrelation 0.9": partial(noise, noise=partial(autocorrelated, memory=0.9)),
        "noise, autocorrelation 0.99": partial(noise, noise=partial(autocorrelated, memory=0.99)),
    }
    for name, job in long_controls.items():
        measure(f"Control: {name}", [job], max(args.seeds // 10, 1))
    measure("Control: burst of 8 slow steps", [partial(jump, lasts=8)], args.seeds)
    measure("Control: jump to a noisier level", [partial(jump, lasts=400)], args.seeds)
    for path in args.logs:
        measure_log(path)


if __name__ == "__main__":
    main()
