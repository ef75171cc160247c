"""The fabric's pictures and tables."""

import math
from collections.abc import Callable

from fabricwatch.breakdown.tables import Table, count, percent, seconds, size
from fabricwatch.report import canvas as c
from fabricwatch.report.bins import Row
from fabricwatch.report.network import Fabric, Port, Queue

MAX_LINES = 16
MAX_EPISODES = 50
MAX_HISTOGRAMS = 6
_WAYS = {"rx": "received", "tx": "sent"}
_MEASURES = {"histogram": "the switch's histogram", "queue_peak_bytes": "peaks", "queue_bytes": "samples"}


def _most(lines: list[tuple[str, Row]]) -> list[tuple[str, Row]]:
    return sorted(lines, key=lambda line: (-sum(cell.total for cell in line[1].values()), line[0]))[
        :MAX_LINES
    ]


def heat_maps(fabric: Fabric, limit: float, canvas: c.Canvas) -> c.Picture | None:
    pauses = [
        (
            f"{port.name} {_WAYS.get(way or '', '')}" + f", priority {priority}" * (priority or "").isdigit(),
            row,
        )
        for (port, way, priority), row in fabric.pauses.rows.items()
    ]
    marks = [(port.name, row) for port, row in fabric.marks.rows.items() if port.heavy]
    kinds: list[tuple[str, list[tuple[str, Row]], float, Callable[[float], str], float]] = [
        ("Pause frames a second", _most(pauses), fabric.pauses.width, count, 10),
        (
            f"Packets with an ECN mark, where they passed {percent(limit)}",
            _most(marks),
            fabric.marks.width,
            percent,
            2 * limit,
        ),
    ]
    maps = [kind for kind in kinds if kind[1]]
    if not maps:
        return None
    heights = [0.5 + 0.2 * max(3, len(lines)) for _, lines, *_ in maps]
    drawn = c.figure(0.5 + sum(heights))
    panels = drawn.subplots(len(maps), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    end = 0.0
    for axes, (title, lines, width, show, least) in zip(panels, maps, strict=True):
        mesh = canvas.heat(axes, [[row] for _, row in lines], width, least)
        drawn.colorbar(mesh, ax=axes, format=c.ticks(show), pad=0.01, aspect=10).outline.set_visible(False)
        axes.set_yticks(range(len(lines)), [canvas.label(name, 46) for name, _ in lines])
        axes.tick_params(axis="y", length=0)
        axes.set_title(title)
        end = max(end, axes.get_xlim()[1])
        axes.set_xlabel("")
    canvas.time_axis(panels[-1], min(fabric.start, end - 1), end)
    return c.picture(
        drawn,
        "The ports with most, each from its first pause or mark on. Both also occur on healthy fabrics: "
        "they matter where they coincide with slow transfers.",
    )


def port_table(fabric: Fabric, limit: float) -> Table | None:
    def figures(port: Port) -> list[float | None]:
        return [
            port.total("pause_frames", "tx"), port.total("pause_frames", "rx"), port.total("pause_seconds", "tx"),
            port.total("pause_seconds", "rx"), port.total("ecn_marked_packets"),
        ]  # fmt: skip

    watched = [(port, row) for port in fabric.ports.values() if (row := figures(port)) != [None] * 5]
    if not watched:
        return None
    troubled = [(port, row) for port, row in watched if any(row)]
    # The worst by each figure come first, since frames and marks don't add up.
    tops = [max((row[at] or 0 for _, row in troubled), default=0) or 1 for at in range(5)]
    troubled.sort(key=lambda entry: -max((v or 0) / t for v, t in zip(entry[1], tops, strict=True)))
    paused_ports = {port for port, row in troubled if any(row[:4])}
    notable = paused_ports | {port for port, _ in troubled if port.heavy}
    troubled.sort(key=lambda entry: entry[0] not in notable)
    rows = [
        [
            port.name, count(sent), count(received), seconds(asked), seconds(paused), count(marks),
            percent(min(1, port.paired / port.packets) if port.packets else None),
        ]
        for port, (sent, received, asked, paused, marks) in troubled
    ]  # fmt: skip
    head = [
        "Port",
        "Pauses sent",
        "Pauses received",
        "Pausing its peer",
        "Paused",
        "ECN marks",
        "Marked, whole run",
    ]
    note = (
        f"Of {len(watched):,} ports and queues with such counters, {len(paused_ports):,} saw pauses, "
        f"{sum(bool(row[4]) for _, row in troubled):,} saw marks, and {sum(port.heavy for port, _ in troubled):,} "
        f"had over {percent(limit)} of their packets marked. A dash is unknown."
    )
    return Table("", head, rows, note, shown=min(10, max(3, len(notable))))


def marking_log(fabric: Fabric, canvas: c.Canvas) -> Table | None:
    episodes = sorted(
        fabric.episodes()[:MAX_EPISODES], key=lambda e: (not e.heavy, e.start or 0, e.port.name)
    )
    rows = [
        [
            canvas.when(e.start, "%b %d %H:%M:%S") or "-", e.port.name,
            f"{e.first.source.rpartition('/')[2]}:{e.first.line}",
            seconds(e.end - e.start if e.end and e.start else None), count(e.marks), percent(e.ratio),
        ]
        for e in episodes
    ]  # fmt: skip
    note = "Each row is an unbroken run of samples with new marks. Those above the limit come first."
    note += f" The largest {len(rows)} of {fabric.episodes_seen:,}." * (fabric.episodes_seen > len(rows))
    head = ["From", "Port", "First seen in", "Lasted", "ECN marks", "Marked"]
    shown = min(10, sum(e.heavy for e in episodes))
    return Table("Marking log", head, rows, note, words=3, shown=shown) if rows else None


def histograms(queues: list[Queue], canvas: c.Canvas) -> c.Picture | None:
    if not (shown := [queue for queue in queues if any(queue.counts)][:MAX_HISTOGRAMS]):
        return None
    columns = min(len(shown), 3)
    drawn = c.figure(2.3 * (rows := math.ceil(len(shown) / columns)))
    # Those made from samples share their bins, so that they compare at a glance.
    widest = max((queue.bounds for queue in shown if queue.measure != "histogram"), key=len, default=[])
    for number, queue in enumerate(shown):
        axes, total = drawn.add_subplot(rows, columns, number + 1), sum(queue.counts)
        bounds = queue.bounds if queue.measure == "histogram" else widest
        axes.bar(
            range(len(queue.counts)), [n / total for n in queue.counts], 0.94, align="edge", color=c.BLUE
        )
        edges = range(0, len(bounds) + 1, max(1, math.ceil(len(bounds) / 5)))
        axes.set_xticks(edges, [size(bounds[at - 1]) if at else "0" for at in edges], fontsize=8)
        axes.set_xlim(0, len(bounds) + (queue.measure == "histogram"))
        axes.set_ylim(0, 1)
        axes.yaxis.set_major_formatter(c.ticks(lambda share: f"{share:.0%}"))
        axes.grid(axis="y")
        measure = _MEASURES.get(queue.measure, queue.measure.removesuffix("_bytes").replace("_", " "))
        peak = f", highest {size(queue.peak)}" if queue.peak is not None else ""
        peak += f" of {size(queue.capacity)}" if peak and queue.capacity else ""
        axes.set_title(f"{canvas.label(queue.name, 42)}\n{measure}{peak}")
    return c.picture(
        drawn, f"The share of samples at each depth, for the deepest {len(shown)} of {len(queues):,} queues."
    )
