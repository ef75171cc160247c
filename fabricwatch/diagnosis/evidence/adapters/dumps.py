"""Positions from PyTorch's Flight Recorder. A dump shows all of a rank's unfinished work, in every group."""

from collections.abc import Iterator

from fabricwatch.diagnosis.evidence.adapters.reports import Context, Report, by_group
from fabricwatch.diagnosis.evidence.positions import PAIR, Call, Lockstep, Position
from fabricwatch.events import GroupStatus

_MUTUAL = ("all_reduce", "allreduce", "all_gather", "allgather", "reduce_scatter", "all_to_all", "barrier")


def adapt(reports: list[Report], context: Context) -> Iterator[Lockstep]:
    dumped = {report.status.rank for report in reports}
    size = max((report.status.nranks or 0 for report in reports), default=0)
    for name, group in by_group(reports).items():
        statuses = [report.status for report in group]
        positions = [_position(status, context) for status in statuses]
        nranks = statuses[0].nranks
        # Only the largest group's ranks are known to be the global ones.
        absent = tuple(rank for rank in range(size) if rank not in dumped) if nranks == size else ()
        yield Lockstep(f"group {name}", positions, nranks, absent=absent)
        if len(positions) == PAIR and not any(p.queued != p.finished for p in positions):
            yield _pair(name, positions)


def _position(status: GroupStatus, context: Context) -> Position:
    who = context.roster.writer_of(status)
    calls = {
        call.seq: Call(f"{call.op} {call.size}".strip(), status, any(word in call.op for word in _MUTUAL))
        for call in status.calls or ()
    }
    finished = status.completed or 0
    # Gloo records a collective that failed as finished.
    if finished and who.key in context.gave_up and not status.unfinished:
        finished -= 1
    waiting = bool(status.unfinished)
    return Position(
        who, status, status.enqueued or 0, finished, waiting, whole=True, still=waiting, calls=calls,
        is_counted=status.enqueued is not None,
    )  # fmt: skip


def _pair(name: str, positions: list[Position]) -> Lockstep:
    """Returns who waits for whom in a group of two.

    Send and Recv have no common numbers. But in a group of two, an unfinished one waits for the other rank.
    """
    ends = [Position(p.who, p.shown_by, int(p.waiting), 0, whole=True) for p in positions]
    return Lockstep(f"group {name}", ends, PAIR, unit=None)
