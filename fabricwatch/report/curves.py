"""Pictures of the fleet's series."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fabricwatch.fleet.curves import MAX_LINES, Curve, Curves
from fabricwatch.report import canvas as c
from fabricwatch.report.bins import Cell
from fabricwatch.report.timeline import COLOURS, Span, draw_lanes
from fabricwatch.verdict import Incident

MAX_LANES = 24
_WAYS = {"rx": "received", "tx": "sent"}


class Panel(NamedTuple):
    title: str
    curves: Sequence[Curve]
    show: Callable[[float], str]
    least: float = 0  # the top of the scale is no lower, so that mere noise does not fill it


def name_of(curve: Curve) -> str:
    """Names a curve's host or port."""
    labels = curve.labels
    parts = [
        labels.get("switch_port") or labels.get("host"), labels.get("device"),
        f"port {labels['port']}" if labels.get("port", "1") != "1" else "",
        f"queue {labels['queue']}" if labels.get("queue") else "", _WAYS.get(labels.get("direction", "")),
    ]  # fmt: skip
    return " ".join(filter(None, parts))


def overview(
    incidents: Sequence[Incident], alerts: Sequence[Curve], span: Curves, canvas: c.Canvas
) -> c.Picture | None:
    lanes: dict[str, list[Span]] = {}
    for incident in incidents:
        began = max(incident.started_at or span.start, span.start)
        lanes.setdefault(incident.cause, []).append((began, incident.resolved_at, COLOURS[incident.severity]))
    for alert in alerts:
        colour = COLOURS.get(alert.labels.get("severity", ""), c.BLUE)
        spans = lanes.setdefault(alert.labels.get("name", ""), [])
        for time, _ in alert.points:
            goes_on = spans and spans[-1][2] == colour and time - (spans[-1][1] or 0) < 1.5 * span.step
            spans.append((spans.pop()[0] if goes_on else time - span.step, time, colour))
    if not (lanes := dict(list(lanes.items())[:MAX_LANES])):
        return None
    drawn = c.figure(0.9 + 0.24 * len(lanes))
    axes = drawn.subplots()
    draw_lanes(axes, lanes, span.start, span.end, canvas)
    canvas.time_axis(axes, span.start, span.end)
    return c.picture(
        drawn, "Incidents by cause, then the sidecars' alerts. Red is critical, and amber a warning."
    )


def lines(panels: Sequence[Panel], began: Sequence[float], step: float, canvas: c.Canvas) -> c.Picture | None:
    """Draws one curve in each panel, with a dashed line at each of the times in ``began``."""
    if not (panels := [panel for panel in panels if panel.curves]):
        return None
    drawn = c.figure(0.5 + 1.3 * len(panels))
    stack = drawn.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, panel in zip(stack, panels, strict=True):
        points: list[tuple[float, float]] = []
        for time, value in panel.curves[0].points:
            # A gap stays a gap.
            points += [(time, math.nan)] * bool(points and time - points[-1][0] > 1.5 * step) + [
                (time, value)
            ]
        axes.plot(*zip(*points, strict=True), color=c.BLUE, linewidth=1.2, marker=".", markersize=3)
        axes.set_ylim(0, 1.15 * max(panel.least, *(value for _, value in panel.curves[0].points)) or 1)
        axes.set_title(panel.title)
        axes.yaxis.set_major_formatter(c.ticks(panel.show))
        axes.grid(axis="y")
        for time in began:
            axes.axvline(time, color=c.RED, linewidth=1, linestyle="--")
    times = [time for panel in panels for time, _ in panel.curves[0].points]
    canvas.time_axis(stack[-1], min(times) - step, max(times) + step)
    marked = " A dashed line marks the start of an incident." * bool(began)
    return c.picture(drawn, f"The highest value on any node, every {step:,.0f} s.{marked}")


def heat_map(panel: Panel, step: float, caption: str, canvas: c.Canvas) -> c.Picture | None:
    """Draws the curves with the highest totals, one to a line."""
    worst = sorted(panel.curves, key=lambda curve: -sum(value for _, value in curve.points))[:MAX_LINES]
    if not worst:
        return None
    # A point tells of the time before it.
    rows = [
        [{int(time // step) - 1: Cell(value, 1, value) for time, value in curve.points}] for curve in worst
    ]
    drawn = c.figure(1 + 0.2 * max(3, len(worst)))
    axes = drawn.subplots()
    mesh = canvas.heat(axes, rows, step, panel.least)
    drawn.colorbar(mesh, ax=axes, format=c.ticks(panel.show), pad=0.01, aspect=10).outline.set_visible(False)
    axes.set_yticks(range(len(worst)), [canvas.label(name_of(curve), 46) for curve in worst])
    axes.tick_params(axis="y", length=0)
    axes.set_title(panel.title)
    return c.picture(drawn, caption)
