"""A ledger's sums as the breakdown of each job."""

import resource
import sys
from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from fabricwatch.breakdown.document import (
    Breakdown,
    Bubble,
    Communication,
    Cost,
    Fit,
    JobBreakdown,
    Operation,
)
from fabricwatch.breakdown.fit import fit_line
from fabricwatch.breakdown.ledger import Ledger, Rank, Series, Size, Stream
from fabricwatch.breakdown.outstanding import outstanding
from fabricwatch.diagnosis.last_arrivals import often_last
from fabricwatch.quantiles import Sketch
from fabricwatch.sizes import bus_factor
from fabricwatch.state.job import Job

Shape = tuple[str | None, int | None, int | None]  # operation, ranks, nodes


def summarise(ledger: Ledger) -> Breakdown:
    """Closes the ledger."""
    ledger.close()
    jobs = sorted(ledger.state.jobs.values(), key=lambda job: (job.first_seen, min(job.sources, default="")))
    usage = resource.getrusage(resource.RUSAGE_SELF)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    cost = Cost(usage.ru_utime + usage.ru_stime, peak, sum(ledger.state.seen.values()))
    return Breakdown(jobs=[job_breakdown(ledger, job) for job in jobs], cost=cost)


def job_breakdown(ledger: Ledger, job: Job) -> JobBreakdown:
    ranks, series = list(ledger.ranks(job)), list(ledger.series(job))
    result = JobBreakdown(job.id, len(ranks), step_seconds=job.ranked.step or job.progress.step_seconds)
    result.leads = often_last(job)
    result.fits, result.outstanding = list(_fits(transfers(ledger, job))), outstanding(job)
    if not ranks:
        return result
    number, busiest = max(ranks, key=lambda entry: (entry[1].busy.seconds, _seconds(entry[1].streams)))
    if timed := [rank.busy for _, rank in ranks if rank.busy.seconds]:
        result.start, result.end = min(busy.start for busy in timed), max(busy.end for busy in timed)
        result.communication = _communication(number, busiest, result.step_seconds)
        result.bubble = _bubble([rank for _, rank in ranks], result.step_seconds)
    by_op: dict[str, list[Series]] = {}
    for one in series:
        by_op.setdefault(one.first.op, []).append(one)
    operations = (_operation(op, alike, busiest) for op, alike in by_op.items())
    result.operations = sorted(operations, key=lambda row: (-row.seconds, -row.mean, row.op))
    return result


def _seconds(streams: Iterable[Stream]) -> float:
    return sum(stream.seconds for stream in streams)


def _waiting_share(streams: Sequence[Stream]) -> float | None:
    compared = sum(stream.compared for stream in streams)
    return sum(stream.waiting for stream in streams) / compared if compared else None


def _communication(number: int | None, rank: Rank, step: float | None) -> Communication:
    seconds, elapsed = rank.busy.seconds, rank.busy.elapsed(step)
    return Communication(
        number, rank.host, seconds, elapsed, seconds / elapsed if rank.busy.passes > 1 else None,
        _waiting_share(rank.streams), any(stream.calls > stream.records for stream in rank.streams),
    )  # fmt: skip


def _bubble(ranks: list[Rank], step: float | None) -> Bubble | None:
    shares = []
    for rank in ranks:
        exchanges = [stream for stream in rank.streams if stream.series.first.op == "AlltoAll"]
        if (rank.handovers or exchanges) and rank.busy.passes > 1 and (elapsed := rank.busy.elapsed(step)):
            # The quickest handover had no wait, so it shows what each takes to transfer.
            waited = (
                rank.handover_seconds - rank.handovers * rank.quickest_handover if rank.handovers else 0.0
            )
            waited += _seconds(exchanges) * (_waiting_share(exchanges) or 0)
            shares.append(min(1.0, max(0.0, waited / elapsed)))
    return Bubble(median(shares), min(shares), max(shares)) if shares else None


def _operation(op: str, series: list[Series], busiest: Rank) -> Operation:
    own = [stream for stream in busiest.streams if stream.series.first.op == op]
    times, total = Sketch(), _seconds(busiest.streams)
    for one in series:
        times.merge(one.times)
    seconds, longest = sum(one.seconds for one in series), max(one.longest for one in series)
    kind = "SendRecv" if op in ("Send", "Recv") else op
    on_bus = sum(one.bytes * (bus_factor(kind, one.first.nranks) or 0) for one in series)

    def percentile(q: float) -> float | None:
        value = times.quantile(q)
        return None if value is None else min(value, longest)

    return Operation(
        op, _seconds(own) / total if total else None, _seconds(own),
        sum(stream.calls for stream in own), sum(stream.bytes for stream in own), _waiting_share(own),
        times.count, seconds / times.count, longest,
        percentile(0.5), percentile(0.9), percentile(0.99), percentile(0.999),
        on_bus / seconds if on_bus and seconds else None,
    )  # fmt: skip


def transfers(ledger: Ledger, job: Job) -> dict[Shape, dict[int, Size]]:
    """Transfer times by size, from timing records and from nccl-tests rows."""
    parts: list[tuple[Shape, dict[int, Size]]] = [
        ((one.first.op, one.first.nranks, one.first.nnodes or None), one.transfers)
        for one in ledger.series(job)
    ]
    parts += [
        ((op, n, None), sizes) for (source, op, n), sizes in ledger.sweeps.items() if source in job.sources
    ]
    merged: dict[Shape, dict[int, Size]] = {}
    for shape, sizes in parts:
        for key, size in sizes.items():
            whole = merged.setdefault(shape, {}).setdefault(key, Size())
            whole.times.merge(size.times)
            whole.bytes += size.bytes
            whole.seconds += size.seconds
    return merged


def typical(size: Size) -> tuple[float, float]:
    """Bytes and seconds. A few calls have no median, so their mean stands in."""
    count = size.times.count
    return size.bytes / count, size.times.quantile(0.5) or size.seconds / count


def _fits(shapes: dict[Shape, dict[int, Size]]) -> Iterator[Fit]:
    for (op, ranks, nodes), sizes in shapes.items():
        if line := fit_line([typical(size) for size in sizes.values()]):
            overhead, bandwidth = line
            fixed = overhead * sum(size.times.count for size in sizes.values())
            moving = sum(size.bytes for size in sizes.values()) / bandwidth
            factor = bus_factor(op, ranks or 0)
            bus = bandwidth * factor if factor else None
            yield Fit(op, ranks, nodes, len(sizes), overhead, bandwidth, bus, fixed / (fixed + moving))
