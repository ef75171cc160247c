"""The review in sentences and rows, for the terminal and the page alike."""

import textwrap
from collections.abc import Iterator
from datetime import datetime, tzinfo

from fabricwatch.breakdown.tables import Table
from fabricwatch.errors import plain
from fabricwatch.hostlists import fold
from fabricwatch.review.document import PARTS, CauseRow, HostRow, JobRow, Review
from fabricwatch.review.words import ABSENT, OWNER_NAMES, PART_NAMES, counted, hours, share
from fabricwatch.sinks.breakdown import table_lines
from fabricwatch.verdict import duration

MAX_WORDS = 60  # characters of an error, in a row
MAX_NAME = 36  # of a job; a path is cut at its start
JOBS_IN_TEXT = 10
MAX_NOTES = 20


def when(time: float | None, zone: tzinfo | None) -> str:
    try:
        return datetime.fromtimestamp(time, zone).strftime("%Y-%m-%d %H:%M") if time else ABSENT
    except (ValueError, OverflowError, OSError):
        return ABSENT


def cut(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def scope(review: Review, zone: tzinfo | None) -> str:
    period = (
        f", {when(review.started_at, zone)} to {when(review.ended_at, zone)}" if review.started_at else ""
    )
    failed = sum(job.state in ("failed", "stalled") for job in review.jobs)
    return f"{counted(len(review.jobs), 'job')} on {counted(len(review.hosts), 'host')}{period}; {failed:,} failed"


def goodput(review: Review) -> str:
    if review.goodput is None:
        return "Goodput is unknown: no job shows both its times and its GPUs."
    unexplained = share(review.split.unexplained / review.gpu_hours)
    return f"Goodput {share(review.goodput)} of {hours(review.gpu_hours)} GPU-hours; {unexplained} is unexplained."


def cause_name(row: CauseRow | JobRow) -> str:
    return (row.cause or "") + (f": {row.reason}" if row.reason != row.cause else "")


def time_table(review: Review) -> Table:
    values = [(part, getattr(review.split, part)) for part in PARTS]
    rows = [
        [PART_NAMES[part], hours(value), share(value / review.gpu_hours)] for part, value in values if value
    ]
    return Table("Where the time went", ["Part", "GPU-hours", "Share"], rows)


def owners(review: Review) -> str:
    parts = [f"{hours(value)} for the {OWNER_NAMES[whose]}" for whose, value in review.owners.items()]
    assumed = " A ~ marks a sum with assumed work in it." * any(row.assumed for row in review.causes)
    return f"GPU-hours to win back: {' and '.join(parts)}.{assumed}"


def owner(row: CauseRow) -> str:
    return "both" if 0 < row.operator_gpu_hours < row.gpu_hours else row.owner


def lost(row: CauseRow) -> str:
    return "~" * (row.assumed and row.gpu_hours > 0) + hours(row.gpu_hours)


def cause_table(review: Review) -> Table:
    rows = [
        [
            cause_name(row) + " (crash loop)" * row.crash_loop, owner(row), cut(row.message or row.summary, MAX_WORDS),
            f"{row.jobs:,}", lost(row),
        ]
        for row in review.causes
    ]  # fmt: skip
    head = ["Cause", "Owner", "For example", "Jobs", "GPU-hours"]
    return Table("Lost GPU-hours", head, rows, owners(review), words=3)


def loop_table(review: Review) -> Table:
    rows = [
        [
            loop.name,
            loop.user or ABSENT,
            cut(loop.summary, 2 * MAX_WORDS),
            f"{loop.attempts:,}",
            hours(loop.gpu_hours),
        ]
        for loop in review.crash_loops
    ]
    return Table("Crash loops", ["Job", "User", "Error", "Attempts", "GPU-hours held"], rows, words=3)


def suspects(review: Review) -> list[HostRow]:
    return [row for row in review.hosts if row.suspect]


def suspect_table(review: Review) -> Table:
    found = suspects(review)
    rows = [[row.host, row.why, f"{row.jobs:,}", f"{row.failures:,}", hours(row.gpu_hours)] for row in found]
    names = fold(row.host for row in found)
    head = ["Host", "Why", "Jobs", "Failures", "GPU-hours"]
    return Table("Suspect hosts", head, rows, f"As a host list: {names}" if names else "", words=2)


def no_suspect(review: Review) -> str:
    if not review.hosts:
        return "No host is named in the logs, so none could be tested."
    return "No suspect host: none has a proved fault, or more unexplained failures than its jobs predict."


def host_table(review: Review) -> Table:
    rows = [
        [
            row.host,
            f"{row.jobs:,}",
            f"{row.proved:,}",
            f"{row.unexplained:,}",
            f"{row.expected:.1f}",
            f"{row.chance:.2g}",
        ]
        for row in review.hosts
    ]
    note = "Chance is the probability that some sound host stands out as much."
    head = ["Host", "Jobs", "Proved faults", "Unexplained failures", "Expected", "Chance"]
    return Table("All hosts", head, rows, note, shown=0)


def job_table(review: Review, zone: tzinfo | None, limit: int) -> Table:
    rows = [
        [
            cut(job.name[::-1], MAX_NAME)[::-1], job.user or ABSENT, when(job.started_at, zone),
            "no end seen" if job.state == "running" else job.state,
            cause_name(job) or ABSENT, f"{job.gpus:,}" if job.gpus else ABSENT,
            duration(seconds) if (seconds := sum(getattr(job.seconds, part) for part in PARTS)) else ABSENT,
            share(job.goodput), hours(job.lost_gpu_hours),
        ]
        for job in review.jobs[:limit]
    ]  # fmt: skip
    head = ["Job", "User", "Start", "State", "Cause", "GPUs", "Time", "Goodput", "Lost GPU-hours"]
    note = f"The first {limit:,} of {len(review.jobs):,}: --json lists all." if review.jobs[limit:] else ""
    return Table("Jobs, by what they lost", head, rows, note, words=5)


def as_text(review: Review, zone: tzinfo | None) -> str:
    return "".join(plain(line).rstrip() + "\n" for line in _lines(review, zone))


def _lines(review: Review, zone: tzinfo | None) -> Iterator[str]:
    yield from (scope(review, zone), goodput(review))
    for table in time_table(review), cause_table(review), loop_table(review), suspect_table(review):
        yield from table_lines(table, "--json") if table.rows else ()
    if not suspects(review):
        yield from ("", no_suspect(review))
    yield from table_lines(job_table(review, zone, JOBS_IN_TEXT), "--json")
    for title, notes in ("Blind spots", review.blind_spots), ("Skipped", review.skipped):
        yield from ("", f"{title}:", *(f"  {note}" for note in notes[:MAX_NOTES])) if notes else ()
        if notes[MAX_NOTES:]:
            yield f"  and {len(notes) - MAX_NOTES:,} more: --json lists all"
    yield from ("", *textwrap.wrap(review.definition, 110))
