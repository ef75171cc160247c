"""Communicators out of the sidecars' counts, and the first call on which nodes disagree.

Each node gives signatures of its last calls only. So a disagreement counts only where the calls before
it can be seen to agree, and a rank whose call at that position is out of sight gets no vote.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from fabricwatch.diagnosis.evidence.adapters.counts import Caller, Counted
from fabricwatch.diagnosis.evidence.positions import Call
from fabricwatch.diagnosis.evidence.roster import Who
from fabricwatch.fleet.client import Row
from fabricwatch.fleet.overview import Part
from fabricwatch.metrics import call_signatures as signatures
from fabricwatch.metrics.summaries import EVERY_PEER, UNKNOWN_COMM
from fabricwatch.state.call_order import COLLECTIVES, Line, received_from, sent_to
from fabricwatch.verdict import Evidence

MOST_LOST = 3  # lines, in the test for a log that is merely shifted
MAX_PEERS = 1 << 16

Seat = tuple[str | None, str | None]  # a slot and a communicator, on one sidecar


@dataclass(slots=True)
class _Node:
    """One sidecar's members of one communicator."""

    source: str
    ranks: list[int] = field(default_factory=list)
    words: dict[int, int] = field(default_factory=dict)
    disputed: dict[int, tuple[int, int]] = field(default_factory=dict)  # position and signature, by rank


class Calls:
    def __init__(self, counts_compare: bool) -> None:
        self._compare = counts_compare
        self._communicators: dict[str, Counted] = {}
        self._nodes: dict[str, list[_Node]] = {}

    def add(self, part: Part, slots: Mapping[str, Who]) -> None:
        """Takes in one sidecar's counts."""
        nodes: dict[str, _Node] = {}
        counted: dict[Seat, tuple[Counted, int]] = {}
        for row in part.rows("rank_calls"):
            if (who := slots.get(row.get("slot") or "")) and (joined := self._join(part, who, row)):
                counted[_seat(row)] = communicator, rank = joined
                nodes.setdefault(communicator.name, _Node(part.sidecar.source)).ranks.append(rank)
        _add_transfers(part, counted)
        _add_order(part, counted)
        for row in part.rows("rank_dispute"):
            if _seat(row) in counted:
                (communicator, rank), (back, call) = (
                    counted[_seat(row)],
                    divmod(round(row.value), 1 << signatures.BITS),
                )
                nodes[communicator.name].disputed[rank] = communicator.callers[rank].calls - back, call
        for row in part.rows("comm_signatures"):
            if (node := nodes.get(row.get("comm") or "")) and (index := row.number("word")) is not None:
                node.words[index] = round(row.value)
        for name, node in nodes.items():
            self._nodes.setdefault(name, []).append(node)

    def _join(self, part: Part, who: Who, row: Row) -> tuple[Counted, int] | None:
        """Adds a member. Returns its place if its count compares."""
        name, rank, calls = row.get("comm") or UNKNOWN_COMM, row.number("comm_rank") or 0, round(row.value)
        name = f"{who.key}/{name}" if name == UNKNOWN_COMM else name
        if (communicator := self._communicators.get(name)) is None:
            communicator = self._communicators[name] = Counted(name, row.number("nranks") or 0)
        if rank in communicator.callers:
            return None
        proof = Evidence(part.sidecar.source, 0, f"{calls} collectives in communicator {name}")
        caller = communicator.callers[rank] = Caller(
            who, proof, calls, starting=row.get("state") == "starting"
        )
        caller.has_called = bool(calls) or row.get("counted") == "some"
        caller.counted = self._compare and "summary" not in part.blind and row.get("counted") == "all"
        return (communicator, rank) if caller.counted else None

    def settle(self, job_id: str) -> dict[str, Counted]:
        """Returns the communicators, once every sidecar's counts are in."""
        every = self._communicators
        if world := every.get(job_id) or max(every.values(), key=lambda each: each.nranks, default=None):
            world.is_world = True
        for name, nodes in self._nodes.items():
            _find_dispute(every[name], nodes)
        return every


def _seat(row: Row) -> Seat:
    return row.get("slot"), row.get("comm")


def _add_transfers(part: Part, counted: Mapping[Seat, tuple[Counted, int]]) -> None:
    for row in sorted(part.rows("rank_transfers"), key=lambda row: row.get("peer") != EVERY_PEER):
        if _seat(row) not in counted:
            continue
        communicator, rank = counted[_seat(row)]
        caller, peer = communicator.callers[rank], row.number("peer")
        peers = range(min(communicator.nranks, MAX_PEERS)) if peer is None else [peer]
        counts = caller.sent if row.get("direction") == "send" else caller.received
        counts.update({other: round(row.value) for other in peers if other != rank})
        caller.has_called = True


def _add_order(part: Part, counted: Mapping[Seat, tuple[Counted, int]]) -> None:
    for row in sorted(part.rows("rank_call_order"), key=lambda row: row.number("word") or 0):
        if _seat(row) in counted:
            (communicator, rank), peer = counted[_seat(row)], row.number("peer") or 0
            lines: dict[str | None, Line] = {"send": sent_to(peer), "recv": received_from(peer)}
            order, line = communicator.callers[rank].order, lines.get(row.get("direction"), COLLECTIVES)
            order[line] = order.get(line, ()) + signatures.unpack_order(
                row.number("word") or 0, round(row.value)
            )


def _find_dispute(communicator: Counted, nodes: list[_Node]) -> None:
    callers = communicator.callers
    seen = [signatures.unpack(node.words, max(callers[rank].calls for rank in node.ranks)) for node in nodes]
    first: dict[int, int] = {}
    across = min(
        (at for calls in seen for at, call in calls.items() if first.setdefault(at, call) != call),
        default=None,
    )
    position = min((at for node in nodes for at, _ in node.disputed.values()), default=None)
    if across is not None and (position is None or across < position):
        if not _is_real(across, seen):
            for caller in callers.values():
                caller.counted = False
            return
        position = across
    if position is not None:
        communicator.dispute = position + 1
        for node, calls in zip(nodes, seen, strict=True):
            _vote(communicator, node, position, calls.get(position))


def _vote(communicator: Counted, node: _Node, position: int, usual: int | None) -> None:
    """Gives each of a node's ranks its call at the disputed position."""
    for rank in node.ranks:
        caller, (at, own) = communicator.callers[rank], node.disputed.get(rank, (None, 0))
        if caller.calls <= position:
            continue
        if signature := own if at == position else usual:
            what = " of ".join(signatures.describe(signature))
            caller.disputed = Call(
                what, Evidence(node.source, 0, f"{what} in communicator {communicator.name}")
            )
        else:
            caller.counted = False


def _is_real(position: int, seen: list[dict[int, int]]) -> bool:
    """Rules out a log that lost a line long ago, which differs by a shift or from the first call in sight."""
    having = [calls for calls in seen if position in calls]
    usual = Counter(calls[position] for calls in having).most_common(1)[0][0]
    sides = [max((c for c in having if (c[position] == usual) is same), key=len) for same in (True, False)]
    if position and not all(position - 1 in calls for calls in sides):
        return False
    for one, other in (sides, reversed(sides)):
        for lost in range(1, MOST_LOST + 1):
            pairs = [(call, other[at + lost]) for at, call in one.items() if at + lost in other]
            if position + lost in other and all(a == b for a, b in pairs):
                return False
    return True
