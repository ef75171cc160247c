"""The review's pictures."""

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from fabricwatch.report import canvas
from fabricwatch.report.canvas import AMBER, BLUE, GREEN, GREY, PURPLE, RED, Canvas, Picture
from fabricwatch.review import tables
from fabricwatch.review.document import PARTS, JobRow, Review
from fabricwatch.review.summary import gpu_hours_by_part, jobs_frame
from fabricwatch.review.words import OWNER_NAMES, PART_NAMES, counted

COLOURS = dict(zip(PARTS, (GREEN, BLUE, "#0e9aa7", "#8c564b", PURPLE, RED, AMBER, "#cbd2d9"), strict=True))
OWNER_COLOURS = {"job": BLUE, "operator": AMBER}
MAX_CAUSES, MAX_HOSTS, MAX_LABELS, MAX_BARS = 12, 12, 8, 56
_BACKING = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1}
_WIDTHS = (60, 600, 3600, 3 * 3600, 6 * 3600, 86400, 7 * 86400)  # of a bar, in seconds


def over_time(review: Review, drawing: Canvas) -> Picture | None:
    """Draws the GPUs in use. A job's parts are spread evenly over its run."""
    frame = jobs_frame(review.jobs)
    frame = frame[(frame["ended_at"] > frame["started_at"]) & (frame["gpu_hours"] > 0)]
    if frame.empty:
        return None
    starts, ends, parts = (
        frame["started_at"].to_numpy(),
        frame["ended_at"].to_numpy(),
        gpu_hours_by_part(frame),
    )
    length = ends.max() - starts.min()
    width = next((width for width in _WIDTHS if length / width <= MAX_BARS), length / MAX_BARS)
    edges = np.arange(starts.min(), ends.max() + width, width)
    done = np.clip((edges[:, None] - starts) / (ends - starts), 0, 1)
    gpus = pd.DataFrame(np.diff(done, axis=0) @ parts.to_numpy() * 3600 / width, columns=parts.columns)
    figure = canvas.figure(2.9)
    axes, below = figure.subplots(), np.zeros(len(gpus))
    for part in (part for part in PARTS if gpus[part].any()):
        axes.bar(
            edges[:-1],
            gpus[part],
            0.92 * width,
            below,
            align="edge",
            color=COLOURS[part],
            label=PART_NAMES[part],
        )
        below = below + gpus[part].to_numpy()
    axes.set_ylabel("GPUs in use")
    axes.set_ylim(0, 1.05 * below.max())
    drawing.time_axis(axes, edges[0], edges[-1])
    figure.legend(loc="outside upper left", ncols=len(PARTS))
    return canvas.picture(
        figure, "What the GPUs were doing. Each job's parts are spread evenly over its run."
    )


def causes(review: Review, drawing: Canvas) -> Picture | None:
    if not (rows := [row for row in review.causes[:MAX_CAUSES] if row.gpu_hours]):
        return None
    figure = canvas.figure(0.9 + 0.27 * len(rows))
    axes = figure.subplots()
    operators = np.array([row.operator_gpu_hours for row in rows])
    axes.barh(range(len(rows)), operators, color=OWNER_COLOURS["operator"])
    owners = np.array([row.gpu_hours for row in rows]) - operators
    bars = axes.barh(range(len(rows)), owners, left=operators, color=OWNER_COLOURS["job"])
    labels = [
        f"{tables.lost(row)} in {counted(row.jobs, 'job')}{', crash loop' * row.crash_loop}" for row in rows
    ]
    axes.bar_label(bars, labels, padding=4)
    axes.set_yticks(range(len(rows)), [drawing.label(tables.cause_name(row), 48) for row in rows])
    axes.set(xlabel="GPU-hours lost", xlim=(0, 1.25 * rows[0].gpu_hours), ylim=(len(rows) - 0.4, -0.6))
    keys = [
        Patch(color=colour, label=f"For the {OWNER_NAMES[owner]}") for owner, colour in OWNER_COLOURS.items()
    ]
    figure.legend(handles=keys, loc="outside upper right", ncols=2)
    return canvas.picture(figure, "The dearest causes, and who can act on each.")


def failures_against_expected(review: Review, drawing: Canvas) -> Picture | None:
    if not any(row.unexplained for row in review.hosts):
        return None
    figure = canvas.figure(2.9)
    axes = figure.subplots()
    named = [row for row in review.hosts if row.suspect]
    for rows, colour, label in (
        ([r for r in review.hosts if not r.suspect], GREY, "Other hosts"),
        (named, RED, "Suspects"),
    ):
        points = sorted({(row.expected, row.unexplained) for row in rows})
        if points:
            axes.scatter(
                *zip(*points, strict=True), color=colour, label=label, alpha=0.8, clip_on=False, zorder=3
            )
    labels: dict[tuple[float, int], list[str]] = {}
    for row in named[:MAX_LABELS]:
        labels.setdefault((row.expected, row.unexplained), []).append(
            row.host + " (proved fault)" * bool(row.proved)
        )
    for point, hosts in labels.items():
        axes.annotate(
            drawing.label(", ".join(hosts), 48),
            point,
            (6, 5),
            textcoords="offset points",
            bbox=_BACKING,
            zorder=4,
        )
    right, top = (
        1.15 * max(1, *values)
        for values in zip(*((r.expected, r.unexplained) for r in review.hosts), strict=True)
    )
    axes.plot([0, right], [0, right], color=GREY, linestyle="--", linewidth=1, label="As expected")
    axes.set(
        xlabel="Expected from its jobs",
        ylabel="Unexplained failures",
        xlim=(0, right),
        ylim=(0, max(top, right)),
    )
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside upper left", ncols=3)
    return canvas.picture(
        figure, "Each host's unexplained failures, against what a sound host would have had."
    )


def jobs_of_hosts(review: Review, drawing: Canvas) -> Picture | None:
    """Draws the jobs of the worst hosts, which shows whether the suspects' failures go on."""
    if not tables.suspects(review):
        return None
    worst = [row for row in review.hosts if row.failures][:MAX_HOSTS]
    runs: dict[str, list[tuple[float, float, JobRow]]] = {row.host: [] for row in worst}
    for job in review.jobs:
        for host in runs.keys() & job.hosts if job.started_at and job.ended_at else ():
            runs[host].append((job.started_at or 0, job.ended_at or 0, job))
    if not (times := [time for each in runs.values() for run in each for time in run[:2]]):
        return None
    figure = canvas.figure(1.0 + 0.25 * len(worst))
    axes = figure.subplots()
    for place, (host, each) in enumerate(runs.items()):
        spans = [(start, end - start) for start, end, _ in each]
        axes.broken_barh(spans, (place - 0.3, 0.6), color="#cbd2d9", edgecolor="white", linewidth=0.6)
        ends = [end for _, end, job in each if host in job.counts_against]
        axes.scatter(ends, [place] * len(ends), color=RED, marker="X", zorder=3, clip_on=False)
    axes.set_yticks(range(len(worst)), [drawing.label(row.host) for row in worst])
    for label, row in zip(axes.get_yticklabels(), worst, strict=True):
        if row.suspect:
            label.set(color=RED, fontweight="bold")
    axes.set_ylim(len(worst) - 0.4, -0.6)
    drawing.time_axis(axes, min(times), max(times))
    cross = Line2D(
        [], [], color=RED, marker="X", linestyle="", label="A failure that counts against the host"
    )
    figure.legend(handles=[Patch(color="#cbd2d9", label="A job"), cross], loc="outside upper left", ncols=2)
    return canvas.picture(figure, "The jobs of the hosts that stand out most. Suspects are named in red.")
