"""Every rank's time against its replicas', over the periods in which some rank is late.

All figures are medians, so that a stumble changes nothing, and shares of wall time, so that they add up.
"""

from collections.abc import Sequence
from statistics import fmean, median, median_low

from msgspec import Struct, field

from fabricwatch.diagnosis.evidence.layout import Layout
from fabricwatch.diagnosis.evidence.timings import Samples, Timings

LEAST_SAMPLES = 3
REACH = 0.6  # steps around a late sample within which another is of the same step


class Standing(Struct):
    """One rank's figures."""

    busy: float  # in all communication
    waited: float  # outside its replicas' communicator, above what they do
    is_placed: bool  # some of that was seen
    late: float = 0.0  # among its replicas, in the operations where that is consistent
    felt: float = 0.0  # the part of that which the others are known to have waited for
    spread: dict[str, float] = field(
        default_factory=dict
    )  # its replicas' mean wait for anybody, by operation
    spread_rise: float = 0.0  # of all those, above other times
    by_op: dict[str, float] = {}
    consistent: set[str] = field(default_factory=set)
    at_other_times: dict[str, float] = {}  # the same, outside the periods
    worst: tuple[float, Samples, int] | None = None  # its greatest lateness, the series, and its rank there

    @property
    def own_work(self) -> float:
        """By how much its own time exceeds its replicas'."""
        return self.late - self.waited


def compare(timings: Timings, layout: Layout, periods: Sequence[tuple[float, float]]) -> dict[str, Standing]:
    """Returns the standing of each process that has replicas."""
    reach = REACH * timings.step
    spans = [(first - reach, last + reach) for first, last in periods]
    rounds, _ = _split(timings.ends, spans)
    standings = {}
    for name in layout.replicas:
        load = timings.loads[name]
        excess = _picked(load.excess, rounds) or load.excess[-1:]
        standings[name] = Standing(load.busy_share, -median(excess or [0.0]), bool(excess))
    for series in timings.series:
        within, outside = _split(series.times, spans)
        if typical := _picked(series.typical, within):
            _add(series, median(typical), within, outside, standings, timings)
    teams = {id(team): team for team in layout.replicas.values()}
    usual = {
        key: median_low([standings[name].waited for name in team & standings.keys()])
        for key, team in teams.items()
    }
    for name, team in layout.replicas.items():
        standings[name].waited -= usual[id(team)]
    return standings


def _add(
    series: Samples,
    typical: float,
    within: list[int],
    outside: list[int],
    standings: dict[str, Standing],
    timings: Timings,
) -> None:
    # A sampling Inspector can catch one rank always on the short call of a step, and its peers on the long one.
    # That looks like lateness, but the peers' time has not risen for it.
    otherwise = _picked(series.typical, outside)
    has_risen = (typical - median(otherwise)) * series.rate if len(otherwise) > LEAST_SAMPLES else 0.0
    spread = _trimmed_mean(_picked(series.waiting, within)) * series.rate
    usual_spread = (
        _trimmed_mean(_picked(series.waiting, outside)) * series.rate
        if len(otherwise) > LEAST_SAMPLES
        else spread
    )
    for rank, history in series.lateness.items():
        if not (standing := standings.get(name := series.members.get(rank, ""))):
            continue
        values = sorted(_picked(history, within))
        share = median(values) * series.rate if len(values) >= LEAST_SAMPLES else 0.0
        standing.busy += typical * series.rate
        if timings.loads[name].replicas != series.comm:
            standing.waited += typical * series.rate - share
            standing.is_placed |= series.nnodes == 1 and len(values) >= LEAST_SAMPLES
            continue
        standing.spread[series.op] = standing.spread.get(series.op, 0.0) + spread
        standing.spread_rise += spread - usual_spread
        standing.by_op[series.op] = standing.by_op.get(series.op, 0.0) + share
        if len(others := _picked(history, outside)) > LEAST_SAMPLES:
            standing.at_other_times[series.op] = median(others) * series.rate
        # A median that comes of luck has many values far below it.
        if share > 0 and values[len(values) // 4] * series.rate > share / 4:
            standing.consistent.add(series.op)
            standing.late += share
            standing.felt += max(0.0, min(share, has_risen)) if series.has_gaps else share
        if not standing.worst or share > standing.worst[0]:
            standing.worst = share, series, rank


def _trimmed_mean(values: list[float]) -> float:
    """Returns the mean without the highest fifth, which stumbles fill."""
    return fmean(sorted(values)[: len(values) - len(values) // 5])


def _split(times: Sequence[float], spans: list[tuple[float, float]]) -> tuple[list[int], list[int]]:
    """Returns the samples within the spans and those outside, counted from the end."""
    within, outside = list[int](), list[int]()
    for at, time in enumerate(times, -len(times)):
        for first, last in spans:
            if first <= time <= last:
                within.append(at)
                break
        else:
            outside.append(at)
    return within, outside


def _picked(values: Sequence[float | None], places: list[int]) -> list[float]:
    count = len(values)
    return [value for at in places if -at <= count and (value := values[at]) is not None]
