"""The breakdown in words and rows, for the terminal and the page alike."""

from typing import NamedTuple

from fabricwatch.breakdown.document import Cost, JobBreakdown

ABSENT = "-"
MAX_LEADS = 3
NO_TIMING = (
    "No collective timing. Load the probe (fabricwatch probe env) or NCCL's Inspector plugin, "
    "and give its files too, or give each rank's PyTorch profiler trace."
)
_ORIGINS = {"dump": "Flight Recorder", "pytorch": "PyTorch message", "ras": "RAS", "log": "COLL lines"}


class Table(NamedTuple):
    title: str
    head: list[str]
    rows: list[list[str]]
    note: str = ""
    words: int = 1  # leading columns that hold text; the rest are numbers
    shown: int = 10  # rows that a page shows unfolded


def _scaled(value: float | None, units: list[tuple[float, str]]) -> str:
    if value is None:
        return ABSENT
    scale, unit = next((entry for entry in units if value >= entry[0]), units[-1])
    return f"{value / scale:,.0f} {unit}" if value / scale >= 100 else f"{value / scale:.3g} {unit}"


def seconds(value: float | None) -> str:
    return "0" if value == 0 else _scaled(value, [(1, "s"), (1e-3, "ms"), (1e-6, "us")])


def size(value: float | None) -> str:
    return _scaled(value, [(2**40, "TiB"), (2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (1, "B")])


def rate(value: float | None) -> str:
    return _scaled(value, [(1e9, "GB/s"), (1e6, "MB/s")])


def percent(value: float | None) -> str:
    return ABSENT if value is None else f"{100 * value:.2g}%" if value < 0.01 else f"{value:.1%}"


def count(value: float | None) -> str:
    return ABSENT if value is None else f"{value:,.0f}"


def sentences(job: JobBreakdown) -> list[str]:
    if not (busiest := job.communication):
        return [] if job.operations or job.fits else [NO_TIMING]
    who = " on ".join(
        filter(None, (f"rank {busiest.rank}" if busiest.rank is not None else "", busiest.host))
    )
    who = f"the busiest of {job.ranks_timed:,} timed rank{'s' * (job.ranks_timed > 1)} ({who})"
    if busiest.step_share is None:
        lines = [f"Communication takes {seconds(busiest.seconds)} on {who}: too few records for a share."]
    else:
        step = f"the {seconds(job.step_seconds)} step" if job.step_seconds else "the time"
        spent = f"{seconds(busiest.seconds)} of {seconds(busiest.elapsed_seconds)}"
        lines = [f"Communication takes {percent(busiest.step_share)} of {step} on {who}: {spent}."]
    if (waiting := busiest.waiting_share) is None:
        lines.append("Waiting cannot be told from transfer: that needs the same call from two ranks.")
    else:
        lines.append(
            f"Of its time in collectives, {percent(waiting)} is waiting for other ranks "
            f"and {percent(1 - waiting)} is transfer."
        )
    if bubble := job.bubble:
        lines.append(
            f"Ranks wait for other stages or for experts {percent(bubble.median)} of the time, from "
            f"{percent(bubble.least)} to {percent(bubble.most)}. That bubble comes with the layout, and is no fault."
        )
    lines += [f"A lead, and no proof: {lead}." for lead in job.leads[:MAX_LEADS]]
    if busiest.estimated:
        lines.append(
            "These are estimates: Inspector sampled the calls, and each record stands for those before it."
        )
    if not job.fits:
        lines.append(
            "Fixed overhead cannot be told from bandwidth at these sizes: an nccl-tests sweep gives both."
        )
    return lines


def tables(job: JobBreakdown) -> list[Table]:
    window = f" in this window of {seconds(job.end - job.start)}" if job.start and job.end else ""
    found = [
        Table(
            "Operations",
            ["Operation", "Share", "Waiting", "Calls", "Bytes", "Mean", "p50", "p90", "p99", "p99.9", "Max", "Bus bw"],
            [
                [
                    row.op, percent(row.share), percent(row.waiting_share), count(row.calls), size(row.bytes),
                    *map(seconds, (row.mean, row.p50, row.p90, row.p99, row.p999, row.max)), rate(row.bus_bandwidth),
                ]
                for row in job.operations
            ],
            f"Share, Waiting, Calls and Bytes are the busiest rank's; the rest cover all ranks{window}. "
            "A percentile needs four samples above it.",
        ),
        Table(
            "Fixed overhead against bandwidth",
            ["Operation", "Ranks", "Nodes", "Sizes", "Overhead", "Bandwidth", "Bus bw", "Time in overhead"],
            [
                [
                    fit.op or "unnamed", count(fit.ranks), count(fit.nodes), count(fit.sizes), seconds(fit.overhead),
                    rate(fit.bandwidth), rate(fit.bus_bandwidth), percent(fit.overhead_share),
                ]
                for fit in job.fits
            ],
        ),
        Table(
            "Still outstanding",
            ["Communicator", "Shown by", "Operations", "Bytes"],
            [[row.communicator, _ORIGINS[row.origin], count(row.operations), size(row.bytes)] for row in job.outstanding],
            words=2,
        ),
    ]  # fmt: skip
    return [table for table in found if table.rows]


def own_cost(cost: Cost) -> str:
    return (
        f"fabricwatch itself used {seconds(cost.cpu_seconds)} of CPU and {size(cost.peak_memory_bytes)} "
        f"of memory for {cost.events:,} events."
    )
