"""The drift score: is the job getting steadily more erratic?

Three signals are watched: step-time jitter, arrival skew and allocator retries. Each keeps a short window
of samples, whose oldest part is its baseline, and two more of coarser blocks for slower drifts. A window
scores the weakest of three tests, each divided by its threshold:

- Size: the latest samples are well above the baseline. Medians ignore spikes and periodic slow steps.
- Order: the samples' ranks follow a ramp. Shuffled data and noise of any distribution fail here.
- Shape: a ramp fits the samples better than one jump. Healthy jobs do jump to a noisier level and stay there.

The measured leads and the controls are in docs/reference/figures.md.

A window has 52 samples of 1, 6 or 36 steps each. The score is 0 for the first 31, and an alarm lasts until the
signal has set no new high for 50. It misses a drift of under about 15 samples, one that is under way in the
first 20, one that is small beside the job's noise or does not double within about 1,900 steps, and delays that
hit fewer than a quarter of the steps.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate
from operator import mul
from statistics import fmean, median

from msgspec import Struct, field

from fabricwatch.structs import often_set

_WINDOW = 52
_BASELINE = 20
_QUARTILE = _BASELINE * 3 // 4  # the place of the baseline's upper quartile
_FLAT = 1e-12  # a variance that is only rounding
_WORTH_A_FIT = 0.5  # of the size that alerts
_REST = 12  # samples until the next fit, for each whole point that the last was short of being suspect
_LATEST = 10
_AHEAD = 3  # samples for which a window rests if that many cannot make it worth a fit
_SHORTEST_RAMP = 12
_BLOCK = 6  # samples of one window that make a sample of the next
_SCALES = 3

_ORDER = 4.5  # standard deviations of the rank correlation under random order
_ALONE, _WITNESSED = 0.85, 1.33  # weights of jitter's order, without and with rising step times
_SHAPE = 1.05  # squared error of the best jump over that of the best ramp
_SUSPECT = 0.7  # above this score a window keeps its baseline
_HOLD = 50  # samples for which an alarm outlasts the signal's last new high
_FADE, _FADED = 0.98, 0.01  # per sample, until it is this low
_LARGEST = 1e9  # keeps sums finite whatever a log claims


class _Limit(Struct, frozen=True):
    """A rise counts from ``factor`` times the baseline's upper quartile, and from ``floor`` above it."""

    factor: float
    floor: float

    def size(self, latest: float, usual: float) -> float:
        return (latest - usual) / max(usual * (self.factor - 1), self.floor)


_JITTER = _Limit(factor=2.0, floor=0.035)
_SKEW = _Limit(factor=2.5, floor=0.04)
_RETRIES = _Limit(factor=2.0, floor=0.1)


@cache
def _scales(n: int) -> tuple[list[float], list[float]]:
    """Returns what gives unit variance to a ramp, and to a jump, over the last 1, 2, ... of n values."""
    ramps, jumps = [], []
    for length in range(1, n):
        heights = length * (length + 1) / 2
        ramps.append((heights * (2 * length + 1) / 3 - heights**2 / n) ** -0.5 * (length >= _SHORTEST_RAMP))
        jumps.append((length * (1 - length / n)) ** -0.5)
    return ramps, jumps


def _explained(values: Sequence[float]) -> tuple[float, float]:
    """Returns the shares of variance that the best flat-then-rising ramp and the best upward jump explain."""
    mean = fmean(values)
    deviations = [value - mean for value in reversed(values)]
    if (total := sum(map(mul, deviations, deviations))) < _FLAT:
        return 0.0, 0.0
    # Running sums from the end give every candidate's covariance in one pass.
    tails, (ramps, jumps) = list(accumulate(deviations)), _scales(len(values))
    ramp, jump = max(0.0, *map(mul, accumulate(tails), ramps)), max(0.0, *map(mul, tails, jumps))
    return ramp**2 / total, jump**2 / total


def _order(samples: list[float]) -> float:
    # Order among ordinary samples is noise, so they all tie.
    ordinary, ordered = sorted(samples[:_BASELINE])[_QUARTILE], sorted(samples)
    tied = bisect_right(ordered, ordinary)
    ranks = [
        bisect_left(ordered, sample) + bisect_right(ordered, sample) if sample > ordinary else tied
        for sample in samples
    ]
    return math.sqrt(_explained(ranks)[0] * (len(samples) - 1)) / _ORDER


def _shape(samples: list[float]) -> float:
    low, high = median(samples[:_BASELINE]), sorted(samples)[-3]
    if high <= low:
        return 0.0
    # Clipping drops spikes, and the logarithm evens out scatter that grows with the level.
    heights = [0 if each < low else 1 if each > high else (each - low) / (high - low) for each in samples]
    ramp, jump = _explained([math.log1p(3 * height) for height in heights])
    return (1 - jump) / max(1 - ramp, 0.01) / _SHAPE


@often_set
class _Window(Struct):
    samples: list[float] = []
    block: list[float] = []  # on its way to the next window
    score: float = 0.0
    rest: int = 0  # samples for which the score stands
    quiet: float = 0.0  # a sample below this cannot change the score, so it uses up none of the rest

    def judge(self, limit: _Limit, coarser: list["_Window"], witness: list[float] | None) -> float:
        if len(self.samples) < _BASELINE + _SHORTEST_RAMP:
            return 0.0
        recent, middle = sorted(self.samples[-_LATEST:]), _LATEST // 2
        if (latest := (recent[middle - 1] + recent[middle]) / 2) < (low := _WORTH_A_FIT * limit.floor):
            # The median stays that low until half of the samples are higher.
            self.rest = max(0, bisect_left(recent, low) - middle - 1)
            self.quiet = low if recent[middle] < low else 0.0
            return 0.0
        baseline, self.quiet = sorted(self.samples[:_BASELINE]), 0.0
        size = limit.size(latest, baseline[_QUARTILE])
        if size < _WORTH_A_FIT:  # nearly every call has ended by here
            # Each new sample can move the median up, and the quartile down, by one place at most.
            is_far = limit.size(recent[middle + _AHEAD], baseline[_QUARTILE - _AHEAD]) < _WORTH_A_FIT
            self.rest = _AHEAD if is_far else 0
            return 0.0
        # A signal that wanders by nature must also leave the range that it has had before.
        for depth, window in enumerate(coarser, 1):
            earlier = window.samples[: -math.ceil((_WINDOW - _BASELINE) / _BLOCK**depth)]
            if earlier:
                size = min(size, limit.size(latest, max(earlier)))
        if size <= 0:
            return 0.0
        order = _order(self.samples)
        clearest = self.samples
        if witness:
            # Neighbouring jitter samples share a step, so their order alone proves less. Step times that
            # rise with them are further evidence, and show the shape with less noise.
            witnessed = _order(witness)
            order = max(order * _ALONE, min(order * _WITNESSED, witnessed))
            if witnessed > 1:
                clearest = witness
        # A noisy job comes here at every step, and one sample changes a fit little.
        fit = max(0.0, min(order, _shape(clearest)))
        self.rest = max(0, int(_REST * (_SUSPECT - fit)))
        return min(size, fit)


@often_set
class _Signal(Struct):
    windows: list[_Window] = field(default_factory=lambda: [_Window() for _ in range(_SCALES)])
    score: float = 0.0
    usual: float = 0.0  # the level before the rise
    latest: float = 0.0  # the level that it has reached
    hold: int = 0

    def add(self, sample: float, limit: _Limit, witness: list[float] | None = None) -> None:
        has_score, scale = self.score, 0
        while scale < _SCALES:
            window, scale = self.windows[scale], scale + 1
            window.samples.append(sample)
            if len(window.samples) > _WINDOW:
                del window.samples[_BASELINE if window.score > _SUSPECT else 0]
            if sample >= window.quiet:
                if window.rest:
                    window.rest -= 1
                else:
                    window.score = window.judge(limit, self.windows[scale:], witness)
                has_score = has_score or window.score
            block = window.block
            block.append(sample)
            if len(block) < _BLOCK:
                break
            # Retries are rare events, whose median would be zero.
            block.sort()
            sample = fmean(block) if limit is _RETRIES else (block[_BLOCK // 2 - 1] + block[_BLOCK // 2]) / 2
            window.block, witness = [], None
        if has_score:
            self._update_score()

    def _update_score(self) -> None:
        alarmed = self.score > 1
        if self.hold:
            self.hold -= 1
        else:
            self.score = self.score * _FADE if self.score > _FADED else 0.0
        for window in self.windows:
            if window.score > self.score:
                self.score = window.score
                if not alarmed:
                    self.usual = median(window.samples[:_BASELINE])
                    self.latest = median(window.samples[-_LATEST:])
        # A long drift outgrows the window that found it, so the alarm lasts while the signal climbs.
        if self.score > 1:
            latest = median(self.windows[0].samples[-_LATEST:])
            if not alarmed or latest > self.latest:
                self.latest = max(self.latest, latest)
                self.hold = _HOLD


@often_set
class Drift(Struct):
    """One job's drift score. Samples that cannot be right, such as NaN or negative ones, are ignored."""

    jitter: _Signal = field(default_factory=_Signal)
    skew: _Signal = field(default_factory=_Signal)
    retries: _Signal = field(default_factory=_Signal)
    steps: _Window = field(default_factory=_Window)
    new_retries: float = 0.0
    zeros: int = 0  # steps without a retry that ``retries`` has not been given

    def add_steps(self, durations: Iterable[float]) -> None:
        """Takes step times, each of one step or the mean over a log interval."""
        steps, jitter, retries = self.steps.samples, self.jitter, self.retries.windows[0].samples
        for seconds in durations:
            if not 0.0 < seconds < _LARGEST:
                continue
            steps.append(seconds)
            if (count := len(steps)) > 1:
                # Relative and step to step, so a smooth slowdown or a growing batch is no jitter.
                before = steps[-2]
                change = (seconds - before) / seconds if seconds > before else (before - seconds) / before
                if count > _WINDOW:
                    del steps[_BASELINE if jitter.windows[0].score > _SUSPECT else 0]
                jitter.add(change, _JITTER, steps)
            # Most jobs never report a retry, so their zeros are only counted until the first comes.
            if retries or self.new_retries:
                self._count_retries()
            else:
                self.zeros += 1

    def add_skew(self, share: float) -> None:
        """Takes the share of one step that ranks spent waiting for the last to arrive."""
        if 0 <= share < _LARGEST:
            self.skew.add(share, _SKEW)

    def add_retries(self, count: int) -> None:
        """Takes new allocator retries. They count towards the next step."""
        if not 0 <= count < _LARGEST:
            return
        self.new_retries += count
        if not self.steps.samples:  # without step lines, the reports are the only clock
            self._count_retries()

    def _count_retries(self) -> None:
        for _ in range(min(self.zeros, _WINDOW * _BLOCK ** (_SCALES - 1))):
            self.retries.add(0.0, _RETRIES)
        self.retries.add(self.new_retries, _RETRIES)
        self.new_retries, self.zeros = 0.0, 0

    @property
    def is_rising(self) -> bool:
        return self.jitter.score > 1 or self.skew.score > 1 or self.retries.score > 1

    @property
    def score(self) -> float:
        """Above 1 when a signal is drifting; 0 while there is no baseline."""
        return max(self.jitter.score, self.skew.score, self.retries.score)

    def reason(self) -> str:
        """Returns one sentence on the signals above their threshold, or else on the closest one."""
        if not self.score:
            return "Step-time jitter, arrival skew and allocator retries show no rise."
        per = "step" if self.steps.samples else "report"
        wording = (
            (self.jitter, "step-to-step jitter rose from {:.1%} to {:.1%} of the step time"),
            (self.skew, "arrival skew rose from {:.1%} to {:.1%} of the step time"),
            (self.retries, "allocator retries rose from {:.3g} to {:.3g} per " + per),
        )
        sentence = ", and ".join(
            text.format(signal.usual, signal.latest)
            for signal, text in wording
            if signal.score >= min(self.score, 1)
        )
        return f"{sentence.capitalize()}."
