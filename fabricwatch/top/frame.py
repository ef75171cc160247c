"""One screen. Every row is one line of plain text, and the sections share the height."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from fabricwatch.errors import plain
from fabricwatch.events import Alert
from fabricwatch.top.figures import Figures, NicRates
from fabricwatch.top.watch import Picture
from fabricwatch.verdict import MAX_LAGGARDS, SEVERITIES, Incident, JobSummary, Report

MAX_CELL = 40
MAX_TEXT = 2000
NARROWEST = 20  # columns, below which nothing is wrapped
_STYLES = {"critical": "bold red", "warning": "yellow", "info": "cyan"}


class _Section(NamedTuple):
    title: str
    rows: list[Text]
    heading: str = ""  # what follows the title, such as the names of columns
    entries: int | None = None  # where an entry takes several rows
    weight: int = 1  # rows for each turn, when height is shared out


def _row(text: str, style: str = "") -> Text:
    return Text(plain(text[:MAX_TEXT]), style)


def _span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _table(title: str, names: Sequence[str], rows: Sequence[tuple[Sequence[str], str]]) -> _Section:
    """The first column is under the title and to the left, and the others are to the right."""
    cells = [[plain(cell)[:MAX_CELL] for cell in row] for row, _ in rows]
    cells = [[f"  {first}", *rest] for first, *rest in cells]
    lines = [[f"{title} ({len(rows)})", *names], *cells]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def joined(row: list[str]) -> str:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        return "  ".join([row[0] + gaps[0], *map(str.__add__, gaps[1:], row[1:])]).rstrip()

    body = [_row(joined(row), style) for row, (_, style) in zip(cells, rows, strict=True)]
    return _Section(title, body, joined(lines[0])[len(lines[0][0]) :])


def _paragraph(text: str, size: tuple[int, int] | None) -> list[Text]:
    """Wraps text that is worth reading whole, to at most a sixth of the screen."""
    if not size or size[0] < NARROWEST:
        return [_row(text)]
    lines = textwrap.wrap(
        _row(text).plain, size[0], subsequent_indent="    ", break_on_hyphens=False,
        max_lines=max(1, size[1] // 6), placeholder=" …",
    )  # fmt: skip
    return [Text(line) for line in lines]


def _incidents(incidents: Sequence[Incident], now: float, size: tuple[int, int] | None) -> _Section:
    rows = []
    for incident in incidents:
        line = (
            f"  {incident.severity.upper()} {incident.cause}: {str(incident.culprit) or 'no culprit proved'}"
        )
        details = [
            incident.confidence,
            f"began {_span(now - incident.started_at)} ago" if incident.started_at else "",
            f"job {incident.job_id}" if incident.job_id else "",
        ]
        rows.append(_row(f"{line} ({', '.join(filter(None, details))})", _STYLES[incident.severity]))
    # Each incident gets its line before the first gets its reasons.
    for incident in incidents[:1]:
        which = " (first)" * (len(incidents) > 1)
        rows += _paragraph(f"  Why{which}: {incident.summary}", size)
        rows += _paragraph(f"  Next{which}: {incident.next_step}", size)
    return _Section("Incidents", rows, entries=len(incidents), weight=len(rows) - len(incidents) + 1)


def _jobs(jobs: Sequence[JobSummary], figures: Figures) -> _Section:
    rows = []
    order = {"stalled": 0, "running": 1}
    for job in sorted(jobs, key=lambda job: (order.get(job.state, 2), job.job_id)):
        live = job.state in ("running", "stalled")
        silence = figures.silence.get(job.job_id)
        if silence is None and job.last_progress:
            silence = figures.now - job.last_progress
        limit = figures.limit.get(job.job_id)
        cells = [
            job.job_id,
            job.state,
            f"{job.ranks_seen}/{job.ranks_expected or '?'}",
            "-" if job.step is None else f"{job.step:,}",
            f"{job.step_seconds:.3g} s" if job.step_seconds else "-",
            _span(silence) if live and silence is not None else "-",
            _span(limit) if live and limit else "-",
        ]
        rows.append((cells, "bold red" if job.state == "stalled" else "" if live else "dim"))
    return _table("Jobs", ["state", "ranks", "step", "a step", "silent", "limit"], rows)


def _laggards(jobs: Sequence[JobSummary]) -> _Section:
    rows = []
    for job in jobs:
        for laggard in job.laggards:
            who = "a rank" if laggard.rank is None else f"rank {laggard.rank}"
            who += f" on {laggard.host}" if laggard.host else ""
            rows.append(
                _row(f"  {who} {laggard.summary}" + f" (job {job.job_id})" * (len(jobs) > 1), "yellow")
            )
    capped = any(len(job.laggards) >= MAX_LAGGARDS for job in jobs)
    return _Section("Laggards", rows, f"  at most {MAX_LAGGARDS} are listed for a job" * capped)


def _percent(share: float | None) -> str:
    if share is None:
        return "-"
    return "0" if not share else "<0.01%" if share < 0.0001 else f"{share:.{2 if share < 0.1 else 0}%}"


def _nics(nics: Sequence[NicRates], figures: Figures) -> _Section:
    rows = []
    for rate in nics:
        host, device, port = rate.nic
        name = (
            ("" if host in ("", figures.host) else f"{host} ") + device + f":{port}" * (port not in ("", "1"))
        )
        traffic = ["-" if value is None else f"{value * 8e-9:.1f}" for value in (rate.received, rate.sent)]
        frames = (
            "-" if rate.pause_frames is None else f"{rate.pause_frames:,.{int(0 < rate.pause_frames < 1)}f}"
        )
        cells = [name + " DOWN" * rate.down, *traffic, _percent(rate.paused), _percent(rate.pausing), frames]
        rows.append(([*cells, _percent(rate.marked)], "bold red" if rate.down else ""))
    return _table("NICs", ["rx Gb/s", "tx Gb/s", "paused", "pausing", "pauses/s", "marked"], rows)


def _alerts(alerts: Sequence[Alert]) -> _Section:
    """One row for each name, since a storm raises the same alert on every port."""
    by_name: dict[str, list[Alert]] = {}
    # The pager's alert only repeats an incident.
    firing = [alert for alert in alerts if alert.state == "firing" and alert.name != "TrainingIncident"]
    for alert in sorted(firing, key=lambda alert: (-SEVERITIES.index(alert.severity), -alert.value)):
        by_name.setdefault(alert.name, []).append(alert)
    rows = [
        _row(f"  {name}{f' x{len(rest) + 1}' * bool(rest)}: {worst.summary}", _STYLES[worst.severity])
        for name, (worst, *rest) in sorted(
            by_name.items(), key=lambda entry: (-SEVERITIES.index(entry[1][0].severity), entry[0])
        )
    ]
    return _Section("Alerts", rows)


def _sections(
    report: Report, figures: Figures, nics: Sequence[NicRates], size: tuple[int, int] | None
) -> list[_Section]:
    sections = [
        _incidents(report.incidents, figures.now, size),
        _jobs(report.jobs, figures),
        _laggards(report.jobs),
        _nics(nics, figures),
        _alerts(report.alerts),
        _Section("Blind spots", [_row(f"  {spot}", "dim") for spot in report.blind_spots]),
    ]
    return [section for section in sections if section.rows]


def _share_out(sections: Sequence[_Section], height: int) -> list[int]:
    """Rows for each section, in turns. Titles are paid for first."""
    given, left = [0] * len(sections), height - len(sections)
    while left > 0 and any(n < len(section.rows) for n, section in zip(given, sections, strict=True)):
        for at, section in enumerate(sections):
            more = min(section.weight, len(section.rows) - given[at], left)
            given[at], left = given[at] + more, left - more
    return given


def _head(url: str, picture: Picture, now: float) -> list[Text]:
    reading = picture.reading
    name = f"fabricwatch {reading.figures.version} on {reading.figures.host}" if reading else "fabricwatch"
    lines = [_row(f"{name}  {url}", "bold")]
    if picture.trouble:
        age = f"Shown as it was {_span(now - reading.at)} ago. " if reading else ""
        lines += [_row(f"NO DAEMON: {picture.trouble}", "bold white on red"), _row(f"{age}Trying again.")]
    elif not reading:
        lines.append(_row("Connecting"))
    elif now - reading.at > 5:
        lines.append(
            _row(f"Waiting for the daemon. Shown as it was {_span(now - reading.at)} ago.", "yellow")
        )
    elif picture.note:
        lines.append(_row(picture.note, "yellow"))
    if reading and not reading.report.incidents and not picture.trouble:
        seen = bool(reading.report.events)
        lines.append(
            _row("No incident in what can be seen", "green") if seen else _row("Nothing seen yet", "yellow")
        )
    return lines


def frame(url: str, picture: Picture, now: float, size: tuple[int, int] | None = None) -> Text:
    """``size`` is columns and lines. Without it nothing is left out."""
    lines, reading = _head(url, picture, now), picture.reading
    sections = _sections(reading.report, reading.figures, picture.nics, size) if reading else []
    shown = _share_out(sections, size[1] - len(lines)) if size else [len(s.rows) for s in sections]
    for section, count in zip(sections, shown, strict=True):
        total = section.entries or len(section.rows)
        title = _row(f"{section.title} ({total})", "bold")
        title.append(section.heading, "not bold dim")
        if count < total:
            title.append(f"  +{total - count} more", "not bold cyan")
        body = [title, *section.rows[:count]]
        lines += [Text(line.plain, "dim") for line in body] if picture.trouble else body
    if size:
        lines = lines[: size[1]]
        for line in lines:
            line.truncate(size[0], overflow="ellipsis")
    return Text("\n").join(lines)
