"""Latency against its baseline: over time for a job, and over sizes for a sweep."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, LogLocator, NullFormatter

from fabricwatch.archive.expected import Expected
from fabricwatch.baseline.judge import Result
from fabricwatch.breakdown.summary import transfers, typical
from fabricwatch.breakdown.tables import seconds, size
from fabricwatch.report import canvas as c
from fabricwatch.report.bins import fold
from fabricwatch.report.history import History
from fabricwatch.state.job import Job
from fabricwatch.state.series import size_class
from fabricwatch.verdict import listed

MAX_PANELS = 6


def over_time(
    history: History, job: Job, expected: Expected | None, limit: float, canvas: c.Canvas
) -> c.Picture | None:
    learned = {
        (s.first.comm_id, s.first.op, s.first.clock, size_class(s.first.bytes)): s.baseline
        for s in job.latency.series.values()
    }
    own, archived = set(history.ledger.series(job)), False
    factor = math.ceil(history.period(job) / history.transfers.width)
    curves: dict[str, dict[int, float]] = {}
    labels: dict[tuple[str, int, int, int], str] = {}
    weights: dict[str, float] = {}
    for (series, kind), row in history.transfers.rows.items():
        if series not in own:
            continue
        first, bytes_ = series.first, history.sizes[series, kind]
        reference = expected and expected.lookup(first.op, first.nranks, first.nnodes, bytes_)
        baseline = (
            reference.median if reference else learned.get((first.comm_id, first.op, first.clock, kind))
        )
        if not baseline:
            continue
        archived |= bool(reference)
        nodes = f" on {first.nnodes} node{'s' * (first.nnodes > 1)}" if first.nnodes else ""
        label = f"{canvas.label(first.op)} {size(bytes_)}, {first.nranks} ranks{nodes}"
        name = labels.setdefault((first.op, kind, first.nranks, first.nnodes), label)
        curve = curves.setdefault(name, {})
        weights[name] = max(weights.get(name, 0), sum(cell.total for cell in row.values()))
        for index, cell in fold({}, row, factor).items():
            curve[index] = max(curve.get(index, 0), cell.mean / baseline)
    if not curves:
        return None
    drawn, width = c.figure(2.8), factor * history.transfers.width
    axes = drawn.subplots()
    names = sorted(curves, key=lambda name: -weights[name])[:MAX_PANELS]
    for name, colour in zip(names, c.PALETTE, strict=False):
        order = sorted(curves[name])
        times, ratios = [(i + 0.5) * width for i in order], [curves[name][i] for i in order]
        axes.plot(times, ratios, color=colour, linewidth=1.1, marker=".", markersize=2, label=name)
    axes.axhline(limit, color=c.RED, linewidth=1, linestyle=":", label=f"Limit, {limit:g} times")
    later = [curves[name][index] for name in names for index in sorted(curves[name])[1:]]
    top = 1.15 * max([limit * 1.2, *later])  # the first call also connects
    if top > 8:
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter(c.ticks("{:g}".format))
    axes.set_ylim(0.5 if top > 8 else 0, top)
    axes.set_ylabel("Transfer time / baseline")
    axes.grid(axis="y")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    used = [index for name in names for index in curves[name]]
    canvas.time_axis(axes, min(used) * width, (max(used) + 1) * width)
    origin = "from the archive where it has one" if archived else "learned from the job itself"
    return c.picture(
        drawn,
        "Transfer time is the fastest rank's, so a late rank does not raise it. Each line follows the "
        f"slowest communicator of its kind. The baseline is {origin}.",
    )


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    columns = min(count, 3 if count > 4 else 2)
    drawn = c.figure(2.8 * (rows := math.ceil(count / columns)))
    return drawn, [drawn.add_subplot(rows, columns, number + 1) for number in range(count)]


def _log_axes(axes: Axes, title: str, sizes: Sequence[float]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    low, high = math.floor(math.log2(min(sizes))), math.ceil(math.log2(max(sizes)))
    axes.xaxis.set_major_locator(
        FixedLocator([2.0**p for p in range(high, low - 1, -max(1, (high - low + 3) // 4))])
    )
    axes.xaxis.set_major_formatter(c.ticks(size))
    bottom, top = axes.get_ylim()
    axes.set_ylim(bottom / 1.5, top * 1.5)
    axes.yaxis.set_major_locator(LogLocator(subs=(1,) if top > 50 * bottom else (1, 2, 5)))
    axes.yaxis.set_major_formatter(c.ticks(seconds))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid()
    axes.set_title(title)


def against_archive(results: Sequence[Result], canvas: c.Canvas) -> c.Picture | None:
    measured = [result for result in results if result.sizes]
    shown = sorted(measured, key=lambda result: (result.verdict == "pass", -(result.ratio or 0)))[:MAX_PANELS]
    if not shown:
        return None
    drawn, panels = _panels(len(shown))
    for axes, result in zip(panels, shown, strict=True):
        rows = result.sizes[:: -math.ceil(len(result.sizes) / 200)]
        sizes = [row.bytes for row in rows]
        axes.plot(sizes, [row.baseline_seconds for row in rows], ".-", color=c.GREY, label="Baseline")
        axes.plot(sizes, [row.seconds for row in rows], ".-", color=c.BLUE, linewidth=1, label="Now")
        if slow := [row for row in rows if row.state == "slow"]:
            axes.plot(
                [r.bytes for r in slow],
                [r.seconds for r in slow],
                "o",
                color=c.RED,
                markersize=4,
                label="Slow",
            )
        title = canvas.label(f"{result.op or 'Sweep'}, {result.nranks} ranks", 48)
        _log_axes(axes, title + "\n" * bool(result.hosts) + canvas.label(listed(result.hosts, 2), 48), sizes)
        axes.legend()
    worst = f" The worst {len(shown)} of {len(measured)} series." * (len(measured) > len(shown))
    return c.picture(drawn, "Time by message size, against the archive." + worst)


def over_sizes(history: History, job: Job, canvas: c.Canvas) -> c.Picture | None:
    shapes = [entry for entry in transfers(history.ledger, job).items() if len(entry[1]) >= 4][:MAX_PANELS]
    if not shapes:
        return None
    drawn, panels = _panels(len(shapes))
    for axes, ((op, ranks, _), by_size) in zip(panels, shapes, strict=True):
        points = sorted((max(x, 1), max(t, 1e-7)) for x, t in map(typical, by_size.values()))
        axes.plot(*zip(*points, strict=True), ".-", color=c.BLUE, linewidth=1)
        _log_axes(
            axes, canvas.label(op or "Sweep") + f", {ranks} ranks" * bool(ranks), [x for x, _ in points]
        )
    return c.picture(drawn, "Transfer time by message size. Give --baseline to see it beside an archive.")
