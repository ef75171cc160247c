"""Positions from NCCL's RAS reports.

RAS counts the collectives that each rank has launched, by operation. Ranks are sampled at different moments,
so unequal counts mean something only once a later report repeats them. A JSON report lists every rank. A text
report lists only the operations and ranks that differ, with one count for all the others.
"""

from collections.abc import Iterator
from typing import Literal

from fabricwatch.diagnosis.evidence.adapters.reports import Context, Report, by_group
from fabricwatch.diagnosis.evidence.positions import Lockstep, Position
from fabricwatch.diagnosis.evidence.roster import Who
from fabricwatch.events import GroupStatus
from fabricwatch.state.progress import START_UP_CALLS

MAX_NAMELESS = 100_000
_HEALTH: dict[str | None, Literal["silent", "dead"]] = {"unresponsive": "silent", "dead": "dead"}


def adapt(reports: list[Report], context: Context) -> Iterator[Lockstep]:
    # A live server answers for every rank each time, so only its latest answer counts.
    if latest := max((report.status.observed or 0 for report in reports), default=0):
        reports = [report for report in reports if report.status.observed == latest]
    names, still = _Names(reports, context), _has_stopped(reports, context)
    for group, own in by_group(reports).items():
        statuses = [report.status for report in own]
        name, size = f"communicator {group}", max(status.nranks or 0 for status in statuses) or None
        counted = [status for status in statuses if status.enqueued is not None]
        lost = [
            Position(names.of(status), status, health=_HEALTH[status.condition])
            for status in statuses
            if status.enqueued is None and status.condition in _HEALTH
        ]
        full = [Position(names.of(s), s, s.enqueued, tally=s.counts) for s in counted if not _is_text(s)]
        for positions in (full + lost, _from_text([s for s in counted if _is_text(s)], names)):
            for position in positions:
                position.still = still
            if positions:
                yield Lockstep(name, positions, size)


def _is_text(status: GroupStatus) -> bool:
    return len(status.counts or ()) == 1


def _has_stopped(reports: list[Report], context: Context) -> bool:
    """Says whether every count has been repeated. Live JSON reports go by the stall timer instead."""
    counted = [report for report in reports if report.status.enqueued is not None]
    is_paused = context.course.pause or context.course.excuse in ("saving", "working")
    for status, since, repeats in counted:
        excused = (status.enqueued or 0) <= START_UP_CALLS or is_paused
        patience = context.config.allowance if excused else context.config.critical_after
        if status.observed and (not _is_text(status) or status.observed - since < patience):
            return False
        if not repeats or context.course.moved_after(since):
            return False
    return bool(counted)


def _from_text(statuses: list[GroupStatus], names: "_Names") -> list[Position]:
    """Puts the lines about single operations together, into one tally for each rank."""
    usual = {op: count for s in statuses if s.group_rank is None for op, count in (s.counts or {}).items()}
    listed: dict[int, tuple[GroupStatus, dict[str, int]]] = {}
    for status in statuses:
        if status.group_rank is not None:
            listed.setdefault(status.group_rank, (status, dict(usual)))[1].update(status.counts or {})
    positions = [Position(names.of(s), s, sum(tally.values()), tally=tally) for s, tally in listed.values()]
    if rest := next((status for status in statuses if status.group_rank is None), None):
        others = names.members(rest, set(listed))
        positions += [Position(who, rest, sum(usual.values()), tally=usual) for who in others]
    return positions


class _Names:
    """RAS knows a process by its address and pid, and its rank only within a communicator."""

    def __init__(self, reports: list[Report], context: Context) -> None:
        self._roster, self._communicators = context.roster, context.communicators
        statuses = [report.status for report in reports if report.status.pid is not None]
        self._largest = max((self._roster.size, *(status.nranks or 0 for status in statuses)))
        self._known = {(s.host, s.pid): who for s in statuses if (who := self._ranked(s))}

    def _host(self, status: GroupStatus) -> str | None:
        return self._roster.host_named(status.host) if status.host else None

    def _ranked(self, status: GroupStatus) -> Who | None:
        communicator, host = self._communicators.get(status.group), self._host(status)
        has_place = communicator and status.group_rank is not None
        caller = communicator.callers.get(status.group_rank or 0) if communicator and has_place else None
        who = caller.who if caller else self._roster.of_pid(status.pid or 0, host)
        if who and who.rank is not None:
            return who
        is_global = status.group_rank is not None and status.nranks == self._largest
        return Who(status.group_rank, host, status.pid) if is_global else None

    def of(self, status: GroupStatus) -> Who:
        return self._known.get((status.host, status.pid)) or Who(None, self._host(status), status.pid)

    def members(self, status: GroupStatus, listed: set[int]) -> list[Who]:
        """Returns the ranks that a text report does not list. Without NCCL's logs they have no names."""
        callers = communicator.callers if (communicator := self._communicators.get(status.group)) else {}
        whom = [caller.who for rank, caller in callers.items() if rank not in listed]
        return whom or [Who()] * min(max(1, (status.nranks or 0) - len(listed)), MAX_NAMELESS)
