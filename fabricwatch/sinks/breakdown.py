"""The breakdown as the command prints it."""

from collections.abc import Callable, Iterator

import msgspec

from fabricwatch.breakdown.document import Breakdown
from fabricwatch.breakdown.metrics import metrics
from fabricwatch.breakdown.tables import NO_TIMING, Table, own_cost, sentences, tables
from fabricwatch.errors import plain
from fabricwatch.metrics.exposition import Exposition

MAX_ROWS = 20


def hidden(breakdown: Breakdown, hide: Callable[[str], str]) -> Breakdown:
    copy = msgspec.convert(msgspec.to_builtins(breakdown), Breakdown)
    for job in copy.jobs:
        if job.communication and job.communication.host:
            job.communication.host = hide(job.communication.host)
        for lead in job.leads:
            lead.host = lead.host and hide(lead.host)
        for row in job.outstanding:
            row.communicator = hide(row.communicator)
    return copy


def as_json(breakdown: Breakdown) -> str:
    return msgspec.json.format(msgspec.json.encode(breakdown), indent=1).decode() + "\n"


def as_metrics(breakdown: Breakdown) -> str:
    out = Exposition()
    out.include(metrics(breakdown))
    return out.text().decode()


def table_lines(table: Table, json_flag: str = "--format json", limit: int = MAX_ROWS) -> Iterator[str]:
    """Lays a table out. It is never wrapped or cut to a terminal's width, so that it can be pasted."""
    rows = [table.head, *([plain(cell) for cell in row] for row in table.rows[:limit])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("", f"{table.title}:")
    for row in rows:
        cells = (
            cell.ljust(widths[at]) if at < table.words else cell.rjust(widths[at])
            for at, cell in enumerate(row)
        )
        yield "  " + "  ".join(cells)
    if table.rows[limit:]:
        yield f"  and {len(table.rows) - limit:,} more: {json_flag} lists all"
    if table.note:
        yield f"  {table.note}"


def as_text(breakdown: Breakdown) -> str:
    lines: list[str] = []
    for job in breakdown.jobs:
        if found := tables(job):
            lines += [
                f"Job {job.job_id}",
                *sentences(job),
                *(line for table in found for line in table_lines(table)),
                "",
            ]
    return "".join(plain(line) + "\n" for line in (*(lines or [NO_TIMING]), own_cost(breakdown.cost)))
