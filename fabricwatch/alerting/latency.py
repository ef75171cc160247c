"""Which ranks are persistently late, and which transfers persistently slow."""

from collections.abc import Iterator
from statistics import fmean, median, stdev
from typing import NamedTuple

from fabricwatch.config import LatencyConfig
from fabricwatch.state.alerts import Condition
from fabricwatch.state.job import Job
from fabricwatch.state.latency import TAIL, Latency, RankTimes, Series

MOSTLY = 0.8
# Lateness that only rotates passes each of these about once in a million windows.
T_LIMITS = (12, 8, 7)


class Late(NamedTuple):
    process: str
    series: Series
    comm_rank: int
    seconds: float  # for each call
    share: float  # of wall time
    proved: bool = True


class Slow(NamedTuple):
    series: Series
    ratio: float
    share: float


class Findings(NamedTuple):
    late: list[Late]
    slow: list[Slow]
    tails: list[Series]


def _current(latency: Latency) -> list[Series]:
    def is_current(series: Series) -> bool:
        if not series.times:
            return False
        age = (latency.round_started - series.times[-1]) / 5
        return age <= latency.round_length or age <= (series.pace.normal or 0)

    return [series for series in latency.series.values() if is_current(series)] if latency.elapsed else []


def transfer_ratio(series: Series, config: LatencyConfig) -> float | None:
    """The multiple of its baseline that most of the latest samples reached."""
    if not series.baseline or series.samples < config.persist_steps:
        return None
    recent = sorted(series.transfer[-config.persist_steps :])
    return recent[int(len(recent) * (1 - MOSTLY) + 1e-9)] / series.baseline


def _persistent(lateness: list[float], margin: float, steps: int) -> float | None:
    for multiple, limit in enumerate(T_LIMITS, 1):
        if len(lateness) < multiple * steps:
            break
        window = sorted(lateness[-multiple * steps :])
        if window[int(len(window) * (1 - MOSTLY) + 1e-9)] <= margin:
            continue
        # One long pause must not hide a steady straggler.
        trim = len(window) // 10
        window = [min(max(value, window[trim]), window[-1 - trim]) for value in window]
        if fmean(window) * len(window) ** 0.5 >= limit * stdev(window):
            return median(window)
    return None


def late_ranks(latency: Latency, config: LatencyConfig, known: set[str]) -> list[Late]:
    """It takes two tests, since a rank that waited elsewhere arrives late too: that one has no extra work."""
    found: dict[str, list[Late]] = {}
    replicas = {rank.replicas for rank in latency.ranks.values()}
    for series in _current(latency):
        if series.first.comm_id not in replicas:
            continue
        margin = config.node_departure * median(series.typical[-config.persist_steps :])
        for comm_rank, history in series.lateness.items():
            # For the median to be over half the margin, one of the later half must be.
            if max(history[-config.persist_steps // 2 - 1 :]) <= margin / 2:
                continue
            process = series.members.get(comm_rank)
            if not process or latency.ranks[process].replicas != series.first.comm_id:
                continue
            if (recent := median(history[-config.persist_steps :])) <= margin / 2:
                continue
            # Once named, a rank stays so until it is clearly back.
            seconds = recent if process in known else _persistent(history, margin, config.persist_steps)
            if seconds:
                share = seconds * series.calls / latency.elapsed
                found.setdefault(process, []).append(Late(process, series, comm_rank, seconds, share))
    late = []
    for process, findings in found.items():
        rank, share = latency.ranks[process], sum(finding.share for finding in findings)
        matters = min(config.min_wait_share, config.node_departure * (rank.busy_share + share))
        if share >= matters and rank.excess and (excess := median(rank.excess)) >= share / 2:
            worst = max(findings, key=lambda finding: finding.share)
            late.append(worst._replace(share=min(excess, share, 0.99)))
    return late if latency.pipelined else _without_neighbours(latency, late)


def _without_neighbours(latency: Latency, late: list[Late]) -> list[Late]:
    """With no Send and Recv times, waiting in a pipeline looks like work.

    Such ranks are late together with all their partners in a stage. A slow rank leaves its partners waiting.
    """
    if not late:
        return late
    # A neighbour may fall just short of the tests that these have passed.
    nearly = min(finding.share for finding in late) / 2
    ranks = latency.ranks.items()
    suspects = {
        name: r.replicas for name, r in ranks if r.replicas and r.excess and median(r.excess) >= nearly
    }
    suspects |= {finding.process: finding.series.first.comm_id for finding in late}
    if len(set(suspects.values())) < 2:
        return late
    world = max(nranks for nranks, _ in latency.shapes.values())
    groups = [
        set(series.members.values())
        for series in latency.series.values()
        if series.first.nranks < world and series.first.comm_id not in suspects.values()
    ]
    alone = [f for f in late if any(f.process in group and not group <= suspects.keys() for group in groups)]
    if not alone and len({finding.series.first.comm_id for finding in late}) < 2:
        return []  # until the others pass too, or fall back
    return alone or [finding._replace(proved=suspects.keys() in groups) for finding in late]


def slow_transfers(latency: Latency, config: LatencyConfig) -> list[Slow]:
    slow = []
    for series in _current(latency):
        if series.baseline and (ratio := transfer_ratio(series, config) or 0) > config.baseline_multiple:
            extra = median(series.transfer[-config.persist_steps :]) - series.baseline
            slow.append(Slow(series, ratio, extra * series.calls / latency.elapsed))
    return sorted(slow, key=lambda finding: -finding.ratio)


def findings_of(latency: Latency, config: LatencyConfig, before: Findings) -> Findings:
    tails = [series for series in _current(latency) if (series.tail.sure_share or 0) > TAIL]
    known = {late.process for late in before.late}
    return Findings(late_ranks(latency, config, known), slow_transfers(latency, config), tails)


def imbalance(latency: Latency, config: LatencyConfig) -> tuple[float, Series] | None:
    """The share of wall time that replicas spend waiting for each other, or for a longer pipeline stage."""
    shares: dict[str, float] = {}
    worst: tuple[float, Series] | None = None
    replicas = {rank.replicas for rank in latency.ranks.values()}
    for series in _current(latency):
        if (
            series.lateness
            and series.first.comm_id in replicas
            and series.samples >= 2 * config.persist_steps
        ):
            share = median(series.waiting[-2 * config.persist_steps :]) * series.calls / latency.elapsed
            shares[series.first.comm_id] = shares.get(series.first.comm_id, 0) + share
            worst = (share, series) if not worst or share > worst[0] else worst
    if not worst:
        return None
    share = median(shares.values())
    if latency.pipelined:
        share = max(share, _between_stages(latency))
    return min(share, 0.99), worst[1]


def _between_stages(latency: Latency) -> float:
    stages: dict[str, list[RankTimes]] = {}
    for rank in latency.ranks.values():
        if rank.replicas:
            stages.setdefault(rank.replicas, []).append(rank)
    busy = {comm: median(rank.busy_share for rank in ranks) for comm, ranks in stages.items()}
    heaviest = min(busy, key=busy.__getitem__)
    # A late stage waits for the pipeline to fill, and twice as long for it to drain. The second wait is in
    # a collective too small for Inspector to record, so it looks like work.
    filling = median(
        rank.busy_share * sum(ops["Recv"].seconds for ops in rank.totals.values() if "Recv" in ops)
        / (rank.communication or 1)
        for rank in stages[heaviest]
    )  # fmt: skip
    return max(busy.values()) - busy[heaviest] - 2 * filling


def host_of(job: Job, process: str) -> str:
    return job.processes[process.partition("/")[0]].host or ""


def latency_conditions(job: Job, findings: Findings) -> Iterator[Condition]:
    for late in sorted(findings.late, key=lambda finding: -finding.share):
        host, first = host_of(job, late.process), late.series.first
        one_host = len({host_of(job, finding.process) for finding in findings.late}) == 1
        if (late.proved or one_host) and len({host_of(job, p) for p in late.series.members.values()}) > 1:
            departure = late.seconds / (late.seconds + max(late.series.transfer[-1], 1e-9))
            summary = (
                f"{host} arrives {late.seconds * 1000:,.1f} ms after its peers in {first.op} of communicator "
                f"{first.comm_id}, and they wait for it"
            )
            yield Condition("NodeLatencyVariance", {"job_id": job.id, "host": host}, summary, departure)
    for series in findings.tails:
        tail = series.tail
        summary = (
            f"{tail.above / tail.count:.2%} of {series.first.op} transfers are well above the baseline's p99.9 of "
            f"{(tail.baseline or 0) * 1000:,.2f} ms"
        )
        yield Condition(
            "TailLatencyShift", {"job_id": job.id, "op": series.first.op}, summary, tail.above / tail.count
        )
    for series, ratio, _ in findings.slow:
        summary = (
            f"{series.first.op} of {series.first.bytes:,} bytes takes {ratio:.1f} times its baseline of "
            f"{(series.baseline or 0) * 1000:,.2f} ms on its fastest rank"
        )
        if not series.complete:
            summary += f" ({len(series.members)} of {series.first.nranks} ranks seen: this may be waiting)"
        yield Condition("CollectiveLatencyHigh", {"job_id": job.id, "op": series.first.op}, summary, ratio)
