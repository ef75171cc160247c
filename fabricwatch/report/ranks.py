"""Who is late, and who is behind."""

import math

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fabricwatch.report import canvas as c
from fabricwatch.report.history import History
from fabricwatch.state.job import Job
from fabricwatch.verdict import Report

MAX_LINES = 128
MAX_NAMED = 10
MAX_LABELLED = 32
# Shares of the time. The colours span at least so much, so that noise stays pale.
FULL_SCALE, LEAST_NAMED = 0.15, 0.01
AMONG_PARTNERS = (
    "This pipeline's Sends and Recvs are not timed, so a rank's peers are its tensor-parallel partners. "
)
_SHARE = c.ticks(lambda value: f"{100 * value:.3g}%")


def _name(number: int | None, pid: int | None, host: str | None) -> str:
    who = f"rank {number}" if number is not None else f"pid {pid}"
    return f"{who} · {host}" if host else who


def _culprits(report: Report, job: Job) -> set[int]:
    return {
        rank for incident in report.incidents if incident.job_id == job.id for rank in incident.culprit.ranks
    }


def _bars(axes: Axes, bars: list[tuple[float, str, bool]], canvas: c.Canvas, slots: int = 0) -> None:
    colours = [c.RED if accused else c.GREY for _, _, accused in bars]
    axes.barh(range(len(bars)), [value for value, _, _ in bars], 0.7, color=colours)
    axes.set_yticks(range(len(bars)), [canvas.label(name) for _, name, _ in bars])
    axes.set_ylim(max(len(bars), slots) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def lateness(history: History, report: Report, job: Job, canvas: c.Canvas) -> c.Picture | None:
    timed = list(history.ledger.ranks(job))
    found = history.lateness.heat_map(
        [rank for _, rank in timed], max(job.size, len(timed)), history.period(job)
    )
    ranks = [(number, rank) for number, rank in timed if rank in found.rows]
    if not ranks:
        return None
    ranks.sort(key=lambda entry: (entry[0] is None, entry[0] or 0, entry[1].process.host or ""))
    rows = [found.rows[rank] for _, rank in ranks]
    share = math.ceil(len(ranks) / MAX_LINES)
    lines = [rows[at : at + share] for at in range(0, len(rows), share)]
    drawn = c.figure(min(5.6, max(2.6, 1 + 0.15 * len(lines))))
    axes, side = drawn.subplots(1, 2, width_ratios=(5, 1.1))
    mesh = canvas.heat(axes, lines, found.width, least=FULL_SCALE)
    drawn.colorbar(mesh, ax=axes, format=_SHARE, pad=0.01, aspect=30).outline.set_visible(False)
    every = 1 if len(ranks) <= MAX_LABELLED else math.ceil(len(lines) / 16)
    marked = range(0, len(lines), every)
    axes.set_yticks(marked, ["?" if (n := ranks[at * share][0]) is None else str(n) for at in marked])
    axes.set_ylabel("Rank")
    axes.set_title("Mean lateness through work of its own, as a share of the time")
    culprits = _culprits(report, job)
    for line in {at // share for at, (number, _) in enumerate(ranks) if number in culprits}:
        axes.plot(
            0, line, ">", color=c.RED, transform=axes.get_yaxis_transform(), clip_on=False, in_layout=False
        )
    means = [
        sum(cell.total for cell in row.values()) / sum(cell.weight for cell in row.values()) for row in rows
    ]
    bars = [
        (max(mean, 0), _name(n, rank.process.pid, rank.host), n in culprits)
        for mean, (n, rank) in zip(means, ranks, strict=True)
    ]
    bars.sort(key=lambda bar: -bar[0])
    _bars(
        side,
        [bar for bar in bars[:MAX_NAMED] if bar[0] >= LEAST_NAMED] or [(0, "none", False)],
        canvas,
        MAX_NAMED,
    )
    side.xaxis.set_major_locator(MaxNLocator(2))
    side.xaxis.set_major_formatter(_SHARE)
    side.set_xlim(0, max(side.get_xlim()[1], FULL_SCALE))
    side.set_title("Latest overall")
    caption = (
        "How much later than its median peer a rank reaches their collectives, less what it waited elsewhere. "
        + AMONG_PARTNERS * found.only_partners
        + "Lateness can be the workload's, so only the verdict accuses one"
        + (" (red)." if culprits else ".")
        + f" Each line shows the latest of {share} ranks." * (share > 1)
    )
    return c.picture(drawn, caption)


def behind(report: Report, job: Job, canvas: c.Canvas) -> c.Picture | None:
    """For a job that has stopped: in a running one, counts differ by chance."""
    if not (job.failure or job.stalled_at):
        return None
    lags: dict[str, int] = {}
    for group in job.groups.values():
        members = [member for member in group.members.values() if member.opened and member.last]
        most = max((member.calls for member in members), default=0)
        for member in members:
            lags[member.process] = lags.get(member.process, 0) + most - member.calls
    culprits = _culprits(report, job)
    processes = [(lag, job.processes[key]) for key, lag in lags.items() if lag and key in job.processes]
    bars = [(float(lag), _name(n := job.rank_of(p), p.pid, p.host), n in culprits) for lag, p in processes]
    if not bars:
        return None
    bars.sort(key=lambda bar: (not bar[2], -bar[0], len(bar[1]), bar[1]))
    drawn = c.figure(0.8 + 0.24 * len(bars[:MAX_NAMED]))
    axes = drawn.subplots()
    _bars(axes, bars[:MAX_NAMED], canvas)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlim(0, max(4, axes.get_xlim()[1]))
    axes.set_xlabel("Collectives that its peers have queued and it has not, over all its communicators")
    caption = (
        f"When the job stopped, {len(bars):,} of {len(lags):,} ranks had not queued what their peers had. "
    )
    caption += (
        "Only the verdict's culprit (red) is accused: another rank may be behind because it waits."
        * bool(culprits)
    )
    return c.picture(drawn, caption)
