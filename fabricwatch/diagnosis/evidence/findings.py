"""Which transfers are persistently slow, and with that all that a job's timings show.

The fastest rank's time is the transfer. Its baseline is its own past, or an archive. One that was slow from the
start has neither, but communicators of one shape move the same bytes, so the fastest of them stands in.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from fabricwatch.config import LatencyConfig
from fabricwatch.diagnosis.evidence.lateness import Late, late_ranks
from fabricwatch.diagnosis.evidence.layout import Layout
from fabricwatch.diagnosis.evidence.patterns import Onset, mostly_above, points_of, rise
from fabricwatch.diagnosis.evidence.timings import Samples, Timings
from fabricwatch.state.series import TAIL

NOTICEABLE = 1.1  # times the baseline. So little counts only beside a sign on a port that began with it.
RISING, RISING_SAMPLES = 1.3, 3
LEAST_TRANSFER = 5e-6  # seconds; nothing crosses a network in less, so such a time is no standard for others


class Slow(NamedTuple):
    series: Samples
    ratio: float
    baseline: float
    onset: Onset
    is_high: bool  # by enough to show a slow network, with no counter to say so
    by_siblings: bool = False  # the baseline is theirs


class Findings(NamedTuple):
    late: Sequence[Late] = ()
    slower: Sequence[Slow] = ()  # the slowest first
    tails: Sequence[Samples] = ()

    @property
    def slow(self) -> list[Slow]:
        return [finding for finding in self.slower if finding.is_high]

    def costly_late(self, config: LatencyConfig) -> list[Late]:
        """Returns the late ranks, if they may cost enough for an incident."""
        is_costly = any(finding.may_cost(config.incident_share) for finding in self.late)
        return list(self.late) if is_costly else []


def findings_of(timings: Timings, config: LatencyConfig, before: Findings) -> Findings:
    tails = [series for series in timings.series if series.tail and (series.tail.sure_share or 0) > TAIL]
    slower = sorted(_slow_transfers(timings, config, before), key=lambda finding: -finding.ratio)
    late = late_ranks(timings, config, before.late)
    # A slow link makes a rank late through Sends and Recvs that are not timed.
    if late and not late[0].in_optimizer and Layout(timings).hides_waits and _may_be_slow(timings, slower):
        late = []
    return Findings(late, slower, tails)


def _may_be_slow(timings: Timings, slower: list[Slow]) -> bool:
    """Says whether the network is slow, or has begun to be and may soon pass the tests."""
    between_nodes = [series for series in timings.series if series.complete and series.nnodes != 1]
    high = {finding.series.comm for finding in slower if finding.is_high}
    return any(
        series.comm in high or min(series.transfer[-RISING_SAMPLES:]) > RISING * (series.baseline or math.inf)
        for series in between_nodes
    )


def transfer_ratio(series: Samples, config: LatencyConfig) -> float | None:
    """Returns the multiple of its baseline that most of the latest samples reached."""
    if not series.baseline or series.count < config.persist_steps:
        return None
    return mostly_above(sorted(series.transfer[-config.persist_steps :])) / series.baseline


def _slow_transfers(timings: Timings, config: LatencyConfig, before: Findings) -> Iterator[Slow]:
    steps, known = config.persist_steps, {(s.series.comm, s.series.shape): s.onset for s in before.slower}
    shapes: dict[object, list[tuple[float, Samples]]] = {}
    for series in timings.series:
        if series.count >= steps:
            usual = series.baseline or median(series.transfer[-steps:])
            shapes.setdefault(series.shape, []).append((usual, series))
    for siblings in shapes.values():
        least = min(usual for usual, _ in siblings)
        for _, series in siblings:
            level = mostly_above(sorted(series.transfer[-steps:]))
            if level <= NOTICEABLE * least or not (found := _judged(series, level, siblings, config)):
                continue
            baseline, is_high, by_siblings = found
            _, onset = rise(points_of(series.times, series.transfer), (baseline + level) / 2)
            onset = onset if onset.is_known else known.get((series.comm, series.shape), onset)
            yield Slow(series, level / baseline, baseline, onset, is_high, by_siblings)


def _judged(
    series: Samples, level: float, siblings: list[tuple[float, Samples]], config: LatencyConfig
) -> tuple[float, bool, bool] | None:
    """Returns the baseline that a transfer time is above, whether by much, and whether that is the siblings'."""
    own, limit = series.baseline or math.inf, config.baseline_multiple
    if level > limit * own:
        return own, True, False
    if series.nnodes == 1:
        return None
    others = [(usual, other) for usual, other in siblings if other is not series and usual > LEAST_TRANSFER]
    # Rails between the same hosts should be alike. Other hosts may be further apart, or another stage's.
    hosts = series.hosts
    rail = min(
        (usual for usual, other in others if len(hosts) > 1 and other.hosts == hosts), default=math.inf
    )
    if level > limit * rail:
        return rail, True, True
    if level > NOTICEABLE * own:
        return own, False, False
    twin = min((usual for usual, other in others if 0 < series.bytes == other.bytes), default=math.inf)
    return (min(rail, twin), False, True) if level > NOTICEABLE * min(rail, twin) else None
