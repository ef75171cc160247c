"""Which ranks are persistently late, and which transfers persistently slow.

A collective's time includes waiting, so the late rank shows the shortest time, and the fastest rank's time is
the transfer. A rank that waited elsewhere arrives late too, so it takes two tests to name one: it arrives last
in most steps, and it has more work of its own than its replicas.
"""

from collections.abc import Iterator, Sequence
from statistics import fmean, median, stdev
from typing import NamedTuple

from fabricwatch.config import LatencyConfig
from fabricwatch.diagnosis.evidence.timings import Samples, Timings
from fabricwatch.state.latency import TAIL

MOSTLY = 0.8
# Lateness that only rotates passes each of these about once in a million windows.
T_LIMITS = (12, 8, 7)
MOST_SHARE = 0.99


class Late(NamedTuple):
    process: str
    series: Samples
    comm_rank: int
    seconds: float  # for each call
    share: float  # of wall time
    proved: bool = True


class Slow(NamedTuple):
    series: Samples
    ratio: float
    share: float


class Findings(NamedTuple):
    late: Sequence[Late] = ()
    slow: Sequence[Slow] = ()
    tails: Sequence[Samples] = ()

    def costly_late(self, config: LatencyConfig) -> list[Late]:
        """Returns the late ranks that cost enough for an incident."""
        return [finding for finding in self.late if finding.share >= config.incident_share]


def findings_of(timings: Timings, config: LatencyConfig, before: Findings) -> Findings:
    tails = [series for series in timings.series if series.tail and (series.tail.sure_share or 0) > TAIL]
    known = {late.process for late in before.late}
    return Findings(_late_ranks(timings, config, known), _slow_transfers(timings, config), tails)


def _mostly_above(ordered: Sequence[float]) -> float:
    """Returns the value that most of these reach."""
    return ordered[int(len(ordered) * (1 - MOSTLY) + 1e-9)]


def transfer_ratio(series: Samples, config: LatencyConfig) -> float | None:
    """Returns the multiple of its baseline that most of the latest samples reached."""
    if not series.baseline or series.count < config.persist_steps:
        return None
    return _mostly_above(sorted(series.transfer[-config.persist_steps :])) / series.baseline


def _slow_transfers(timings: Timings, config: LatencyConfig) -> list[Slow]:
    slow = []
    for series in timings.series:
        if series.baseline and (ratio := transfer_ratio(series, config) or 0) > config.baseline_multiple:
            extra = median(series.transfer[-config.persist_steps :]) - series.baseline
            slow.append(Slow(series, ratio, extra * series.rate))
    return sorted(slow, key=lambda finding: -finding.ratio)


def _persistent(lateness: Sequence[float], margin: float, steps: int) -> float | None:
    """Returns the usual lateness, if it is more than chance explains."""
    for multiple, limit in enumerate(T_LIMITS, 1):
        if len(lateness) < multiple * steps:
            break
        window = sorted(lateness[-multiple * steps :])
        if _mostly_above(window) <= margin:
            continue
        # One long pause must not hide a steady straggler.
        trim = len(window) // 10
        window = [min(max(value, window[trim]), window[-1 - trim]) for value in window]
        if fmean(window) * len(window) ** 0.5 >= limit * stdev(window):
            return median(window)
    return None


def _arriving_last(
    series: Samples, timings: Timings, config: LatencyConfig, known: set[str]
) -> Iterator[Late]:
    margin = config.node_departure * median(series.typical[-config.persist_steps :])
    for comm_rank, history in series.lateness.items():
        # For the median to be over half the margin, one of the later half must be.
        if max(history[-config.persist_steps // 2 - 1 :]) <= margin / 2:
            continue
        process = series.members.get(comm_rank)
        if not process or timings.loads[process].replicas != series.comm:
            continue
        if (recent := median(history[-config.persist_steps :])) <= margin / 2:
            continue
        # Once named, a rank stays so until it is clearly back.
        if seconds := recent if process in known else _persistent(history, margin, config.persist_steps):
            yield Late(process, series, comm_rank, seconds, seconds * series.rate)


def _late_ranks(timings: Timings, config: LatencyConfig, known: set[str]) -> list[Late]:
    found: dict[str, list[Late]] = {}
    replicas = {load.replicas for load in timings.loads.values()}
    for series in timings.series:
        for finding in _arriving_last(series, timings, config, known) if series.comm in replicas else ():
            found.setdefault(finding.process, []).append(finding)
    late = []
    for process, findings in found.items():
        load, share = timings.loads[process], sum(finding.share for finding in findings)
        matters = min(config.min_wait_share, config.node_departure * (load.busy_share + share))
        if share >= matters and load.excess and (excess := median(load.excess)) >= share / 2:
            worst = max(findings, key=lambda finding: finding.share)
            late.append(worst._replace(share=min(excess, share, MOST_SHARE)))
    return late if timings.pipelined or not late else _without_neighbours(timings, late)


def _without_neighbours(timings: Timings, late: list[Late]) -> list[Late]:
    """Leaves out ranks that only wait in a pipeline, which looks like work where Send and Recv are not timed.

    Such ranks are late together with all their partners in a stage. A slow rank leaves its partners waiting.
    """
    # A neighbour may fall just short of the tests that these have passed.
    nearly = min(finding.share for finding in late) / 2
    loads = timings.loads.items()
    suspects = {
        name: r.replicas for name, r in loads if r.replicas and r.excess and median(r.excess) >= nearly
    }
    suspects |= {finding.process: finding.series.comm for finding in late}
    if len(stages := set(suspects.values())) == 1:
        return late
    world = max(team.nranks for team in timings.teams)
    groups = [
        set(team.processes) for team in timings.teams if team.nranks < world and team.comm not in stages
    ]
    alone = [f for f in late if any(f.process in group and not group <= suspects.keys() for group in groups)]
    if not alone and len({finding.series.comm for finding in late}) == 1:
        return []  # until the others pass too, or fall back
    return alone or [finding._replace(proved=suspects.keys() in groups) for finding in late]
