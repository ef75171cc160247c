"""Positions from counts of COLL lines, whether they were counted here or by each node's sidecar.

A COLL line marks the enqueue, so it never shows what has finished. Send and Recv are counted apart from
collectives, for each pair of ranks.
"""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from fabricwatch.diagnosis.evidence.positions import PAIR, Call, Lockstep, Position
from fabricwatch.diagnosis.evidence.quotes import Quotable
from fabricwatch.diagnosis.evidence.roster import Who
from fabricwatch.state.call_order import COLLECTIVES, Line, received_from, sent_to


class Caller(Struct):
    """One member of a communicator."""

    who: Who
    shown_by: Quotable | None
    calls: int = 0
    sent: dict[int, int] = {}
    received: dict[int, int] = {}
    has_called: bool = False
    counted: bool = False  # every one of its calls was seen
    starting: bool = False  # it began to set the communicator up, and never finished
    disputed: Call | None = None  # its call at the place where the members first disagreed
    order: dict[Line, tuple[int, ...]] = {}  # as in Position


class Counted(Struct):
    """A communicator."""

    name: str
    nranks: int
    callers: dict[int, Caller] = {}
    is_world: bool = False
    dispute: int | None = None  # the number of the first call on which the members disagree
    disputed_at: float = 0.0


def adapt(communicator: Counted) -> Iterator[Lockstep]:
    name, callers = f"communicator {communicator.name}", communicator.callers
    counted = {rank: caller for rank, caller in callers.items() if caller.counted}
    positions = [_among_all(caller, communicator.dispute) for caller in counted.values()]
    if positions:
        complete = len(counted) == communicator.nranks
        yield Lockstep(name, positions, communicator.nranks, complete, disputed_at=communicator.disputed_at)
    for rank, caller in callers.items():
        if caller.counted:
            yield from _transfers(name, rank, counted)
        elif caller.has_called and communicator.nranks != 1:
            yield Lockstep(name, [Position(caller.who, caller.shown_by)], communicator.nranks, complete=False)


def _among_all(caller: Caller, dispute: int | None) -> Position:
    calls = {dispute: caller.disputed} if dispute and caller.disputed else {}
    order = caller.order.get(COLLECTIVES, ())
    return Position(caller.who, caller.shown_by, caller.calls, calls=calls, order=order)


def _end(caller: Caller, count: int, line: Line) -> Position:
    return Position(caller.who, caller.shown_by, count, order=caller.order.get(line, ()))


def _transfers(name: str, rank: int, counted: Mapping[int, Caller]) -> Iterator[Lockstep]:
    """Pairs each Send with its Recv, once for each pair."""
    caller = counted[rank]
    for peer, count in caller.sent.items():
        ends = [_end(caller, count, sent_to(peer))]
        if other := counted.get(peer):
            ends.append(_end(other, other.received.get(rank, 0), received_from(rank)))
        yield Lockstep(name, ends, PAIR, complete=other is not None, unit="transfer")
    for peer, count in caller.received.items():
        if (other := counted.get(peer)) is None or rank not in other.sent:
            ends = [_end(caller, count, received_from(peer))]
            ends += [_end(other, 0, sent_to(rank))] if other else []
            yield Lockstep(name, ends, PAIR, complete=other is not None, unit="transfer")
