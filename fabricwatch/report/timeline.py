"""Steps, alerts and checkpoints on one time axis."""

from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes

from fabricwatch import events as e
from fabricwatch.breakdown.tables import seconds
from fabricwatch.report import canvas as c
from fabricwatch.report.bins import Bins, Row, fold
from fabricwatch.report.history import History
from fabricwatch.state.job import Job
from fabricwatch.verdict import SEVERITIES, Report

MAX_LANES = 16
TALLEST = 3  # times what nine in ten steps stay under; longer ones are cut off
COLOURS = {"critical": c.RED, "warning": c.AMBER, "info": c.BLUE}

Span = tuple[float, float | None, str]  # an open one has no end


def _pauses(pauses: Sequence[e.Pause], kind: type[e.Pause], colour: str) -> Iterator[Span]:
    """A pause with no end line is open only if it is the last."""
    began = None
    for pause in pauses:
        if isinstance(pause, kind) and pause.time:
            if pause.state == "end":
                yield began or pause.time, pause.time, colour
            elif began:
                yield began, began, colour
            began = pause.time if pause.state == "begin" else None
    if began:
        yield began, None, colour


def _lanes(history: History, report: Report, job: Job | None) -> dict[str, list[Span]]:
    pauses = [pause for pause in history.pauses if job and pause.source in job.sources]
    lanes = {
        "Checkpoint": list(_pauses(pauses, e.Checkpoint, c.GREEN)),
        "Evaluation": list(_pauses(pauses, e.Evaluation, c.PURPLE)),
    }
    for alert in report.alerts:
        if alert.fired_at and (not job or alert.labels.get("job_id", job.id) == job.id):
            lanes.setdefault(alert.name, []).append(
                (alert.fired_at, alert.resolved_at, COLOURS[alert.severity])
            )
    return dict([lane for lane in lanes.items() if lane[1]][:MAX_LANES])


def _steps(bins: Bins[str], job: Job | None) -> Row:
    """Returns the step times of the source that has most. One point makes no picture."""
    rows = (row for source, row in bins.rows.items() if job and source in job.sources and len(row) > 1)
    return max(rows, key=len, default={})


def _draw_steps(axes: Axes, row: Row, width: float) -> None:
    order = sorted(row)
    places, means, peaks = (
        [(i + 0.5) * width for i in order],
        [row[i].mean for i in order],
        [row[i].peak for i in order],
    )
    axes.plot(places, means, color=c.BLUE, linewidth=1.2, marker=".", markersize=3)
    if peaks != means:
        axes.vlines(places, means, peaks, color=c.BLUE, linewidth=0.6, alpha=0.5)
    # The first step includes start-up. It, or one long pause, would flatten the rest.
    top = 1.25 * min(max(peaks[1:] or peaks), TALLEST * sorted(means)[len(means) * 9 // 10])
    if peaks[0] > top:
        axes.annotate(
            f"first step {seconds(peaks[0])}",
            (places[0], top),
            (14, -10),
            textcoords="offset points",
            color=c.BLUE,
        )
    axes.set_ylim(0, top)
    axes.set_ylabel("Step time")
    axes.yaxis.set_major_formatter(c.ticks(seconds))
    axes.grid(axis="y")


def draw_lanes(axes: Axes, lanes: dict[str, list[Span]], start: float, end: float, canvas: c.Canvas) -> None:
    thinnest = (end - start) / 400
    for number, spans in enumerate(lanes.values()):
        for colour in (c.GREEN, c.PURPLE, *(COLOURS[severity] for severity in SEVERITIES)):
            # A storm fires thousands at once: those that touch are drawn as one.
            merged: list[list[float]] = []
            for since, until in sorted(
                (s, max(u or end, s + thinnest)) for s, u, own in spans if own == colour
            ):
                if merged and since <= merged[-1][1]:
                    merged[-1][1] = max(merged[-1][1], until)
                else:
                    merged.append([since, until])
            axes.broken_barh([(a, b - a) for a, b in merged], (number - 0.3, 0.6), color=colour, linewidth=0)
    names = [
        canvas.label(name) + (f" ({len(spans):,})" if spans[1:] else "") for name, spans in lanes.items()
    ]
    axes.set_yticks(range(len(lanes)), names)
    axes.set_ylim(len(lanes) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def timeline(history: History, report: Report, job: Job | None, canvas: c.Canvas) -> c.Picture | None:
    steps, lanes, calls = _steps(history.steps, job), _lanes(history, report, job), Row()
    for source in job.sources if job and not steps else ():
        fold(calls, history.calls.rows.get(source, {}))
    times = [time for spans in lanes.values() for span in spans for time in span[:2] if time]
    for row, width in ((steps, history.steps.width), (calls, history.calls.width)):
        times += [min(row) * width, (max(row) + 1) * width] if row else []
    if not times:
        return _by_number(history, job)
    times += [job.first_seen, job.last_active] if job and job.first_seen and not steps else []
    start, end = min(times), max(times)
    if len(report.jobs) <= 1 and any(span[1] is None for spans in lanes.values() for span in spans):
        end = max(end, history.ledger.state.now)
    elif job and job.first_seen and len(report.jobs) > 1:
        # The fabric's alerts, and a stream's earlier attempts, may be of another time.
        own = [alert.fired_at or 0 for alert in report.alerts if alert.labels.get("job_id") == job.id]
        start, end = job.first_seen, max([job.last_active, *own])
    margin = max(0.015 * (end - start), 0.5)
    heights = [1.9] * bool(steps or calls) + [0.2 + 0.24 * len(lanes)] * bool(lanes)
    drawn = c.figure(0.6 + sum(heights))
    panels = drawn.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    if steps:
        _draw_steps(panels[0], steps, history.steps.width)
    elif calls:
        width = history.calls.width
        rates = [cell.total / width for cell in calls.values()]
        panels[0].bar([index * width for index in calls], rates, width, align="edge", color=c.BLUE)
        panels[0].set_ylabel("COLL lines a second")
    if lanes:
        draw_lanes(panels[-1], lanes, start, end + margin, canvas)
    began = [i.started_at for i in report.incidents if job and i.job_id == job.id and i.started_at]
    for axes in panels:
        for time in began[:5]:
            axes.axvline(time, color=c.RED, linewidth=1, linestyle="--")
    canvas.time_axis(panels[-1], start - margin, end + margin)
    caption = [
        "Step times, without saves and evaluation."
        if steps
        else "No step times: give the trainer's log, with time stamps.",
        "Alerts are red if critical, amber if warnings."
        if lanes.keys() - {"Checkpoint", "Evaluation"}
        else "",
        "A dashed line marks the start of an incident." if began else "",
    ]
    return c.picture(drawn, " ".join(filter(None, caption)))


def _by_number(history: History, job: Job | None) -> c.Picture | None:
    if not (steps := _steps(history.numbered_steps, job)):
        return None
    drawn = c.figure(2.4)
    axes = drawn.subplots()
    _draw_steps(axes, steps, history.numbered_steps.width)
    axes.set_xlabel("Step")
    return c.picture(drawn, "Step times by step number. Alerts and checkpoints need time stamps in the log.")
