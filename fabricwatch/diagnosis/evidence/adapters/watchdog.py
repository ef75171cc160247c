"""Positions from PyTorch's watchdog: its timeouts, and the counts that it prints with them or at a dump signal."""

from collections.abc import Iterator

from fabricwatch.diagnosis.evidence.adapters.reports import Context, Report, by_group
from fabricwatch.diagnosis.evidence.errors import Wait
from fabricwatch.diagnosis.evidence.positions import Call, Lockstep, Position

DEFAULT_GROUP = "0"
# PyTorch numbers groups within each process, so such a name joins nothing.
_LOCAL = "local-"
# Ranks may rightly give these different sizes, and the last ones different names too.
_UNEVEN = ("ALLTOALL", "GATHER", "SCATTER")
_PAIRWISE = ("SEND", "RECV", "COALESCED", "UNKNOWN")


def adapt(reports: list[Report], context: Context) -> Iterator[Lockstep]:
    yield from _timeouts(reports, context)
    groups = by_group(reports)
    # A dump signal gives the default group's counts only, and hides waiting in any other.
    others = {wait.event.group for wait in context.timeouts} - {None, DEFAULT_GROUP}
    if groups.keys() == {DEFAULT_GROUP} and not others:
        positions = [
            Position(context.roster.writer_of(status), status, status.enqueued or 0, status.completed or 0)
            for status in (report.status for report in groups[DEFAULT_GROUP])
        ]
        yield Lockstep(_name(DEFAULT_GROUP), positions, context.roster.size or None)


def _name(group: str) -> str:
    return "the default group" if group == DEFAULT_GROUP else f"group {group}"


def _timeouts(reports: list[Report], context: Context) -> Iterator[Lockstep]:
    """Yields the ranks that timed out, by group.

    A timeout's line seldom names its group, but the rank's own counts do.
    """
    statuses = sorted((report.status for report in reports), key=lambda status: status.group != DEFAULT_GROUP)
    named = {(status.rank, status.group_rank): status.group for status in statuses if not status.signalled}
    groups: dict[str, list[Wait]] = {}
    for wait in context.timeouts:
        event = wait.event
        guess = DEFAULT_GROUP if event.rank in (None, event.group_rank) else _LOCAL
        group = event.group or named.get((event.rank, event.group_rank), guess)
        if event.seq and not group.startswith(_LOCAL):
            groups.setdefault(group, []).append(wait)
    for group, waits in sorted(groups.items()):
        # The same place twice means that the guess has put two groups together.
        places = {(wait.event.seq, wait.event.group_rank) for wait in waits}
        if len(places) == len(waits):
            size = context.roster.size or None if group == DEFAULT_GROUP else None
            yield Lockstep(_name(group), _positions(waits), size)


def _positions(waits: list[Wait]) -> list[Position]:
    events = [wait.event for wait in waits]
    unsized = {e.seq for e in events if e.numel_in is None or (e.op or "").startswith(_UNEVEN)}
    positions = []
    for wait, event in zip(waits, events, strict=True):
        number, calls = event.seq or 0, {}
        if event.op and not event.op.startswith(_PAIRWISE):
            calls[number] = Call(
                event.op if number in unsized else f"{event.op} of {event.numel_in} elements", event
            )
        positions.append(Position(wait.who, event, finished=number - 1, waiting=True, calls=calls))
    return positions
