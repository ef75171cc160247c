"""Positions from py-spy's stacks, which show whether a rank is inside a collective, and no counts.

A running job's ranks are anywhere, so a stack shows a stop only once a later one repeats it.
"""

from collections.abc import Iterator

from fabricwatch.diagnosis.evidence.adapters.reports import Context, Report
from fabricwatch.diagnosis.evidence.positions import Lockstep, Position


def adapt(reports: list[Report], context: Context) -> Iterator[Lockstep]:
    still = all(report.repeats for report in reports)
    positions = [
        Position(
            context.roster.writer_of(s), s, min(s.unfinished, 1), 0, whole=True, still=still, place=s.text
        )
        for s in (report.status for report in reports)
    ]
    # A data loader's workers and the launcher have stacks too, and are no ranks.
    ranks = [p for p in positions if p.who.rank is not None or p.queued]
    if positions:
        yield Lockstep("the stacks", ranks if context.roster.by_rank else positions, unit=None)
