"""Communicators out of their members' counts, and the first call on which nodes disagree.

Each node gives signatures of its last calls only. So a disagreement counts only where the calls before
it can be seen to agree, and a rank whose call at that position is out of sight gets no vote.
"""

from collections import Counter
from typing import Literal, cast

from fabricwatch import events as e
from fabricwatch.fleet.client import Row
from fabricwatch.metrics import call_signatures as signatures
from fabricwatch.metrics.summaries import EVERY_PEER, UNKNOWN_COMM
from fabricwatch.state.job import Dispute, Group, Job, Member

MOST_LOST = 3  # lines, in the test for a log that is merely shifted
_State = Literal["starting", "ready", "closed"]


class _Node:
    """One sidecar's members of one communicator."""

    __slots__ = ("disputed", "ranks", "words")

    def __init__(self) -> None:
        self.ranks: list[int] = []
        self.words: dict[int, int] = {}
        self.disputed: dict[int, tuple[int, int]] = {}  # position and signature, by rank


class Calls:
    def __init__(self, job: Job, counts_compare: bool) -> None:
        self._job, self._compare = job, counts_compare
        self._nodes: dict[str, list[_Node]] = {}

    def add(self, source: str, slots: dict[str, str], rows: dict[str, list[Row]], whole: bool) -> None:
        nodes: dict[str, _Node] = {}
        counted: dict[tuple[str | None, str | None], tuple[Group, int]] = {}
        for row in rows.get("rank_calls", ()):
            if (key := slots.get(row.get("slot") or "")) and (joined := self._join(source, key, row, whole)):
                counted[row.get("slot"), row.get("comm")] = group, rank = joined
                (nodes.get(group.key) or nodes.setdefault(group.key, _Node())).ranks.append(rank)
        transfers = sorted(rows.get("rank_transfers", ()), key=lambda row: row.get("peer") != EVERY_PEER)
        for row in (*transfers, *rows.get("rank_dispute", ())):
            if not (found := counted.get((row.get("slot"), row.get("comm")))):
                continue
            (group, rank), value = found, round(row.value)
            member = group.members[rank]
            counts = member.sent if row.get("direction") == "send" else member.received
            if row.name == "rank_dispute":
                back, call = divmod(value, 1 << signatures.BITS)
                nodes[group.key].disputed[rank] = member.calls - back, call
            elif (peer := row.number("peer")) is not None:
                counts[peer] = value
            elif group.nranks <= 1 << 16:
                counts.update({peer: value for peer in range(group.nranks) if peer != rank})
            member.last = member.last or self._call(group, rank, "Send", "unknown size")
        for row in rows.get("comm_signatures", ()):
            if (node := nodes.get(row.get("comm") or "")) and (index := row.number("word")) is not None:
                node.words[index] = round(row.value)
        for key, node in nodes.items():
            self._nodes.setdefault(key, []).append(node)

    def _join(self, source: str, key: str, row: Row, whole: bool) -> tuple[Group, int] | None:
        """Returns the place of a member whose count compares."""
        job, name, rank = self._job, row.get("comm") or UNKNOWN_COMM, row.number("comm_rank") or 0
        process, nranks = job.processes[key], row.number("nranks") or 0
        if name == UNKNOWN_COMM:
            name = f"{key}/{name}"
        if (group := job.groups.get(name)) is None:
            guessed = name.startswith("size-")
            group = Group(name, nranks, "none" if "/" in name else "guessed" if guessed else "printed")
            job.groups[name] = group
        if rank in group.members:
            return None
        state = row.get("state") if row.get("state") in ("starting", "closed") else "ready"
        member = group.members[rank] = Member(key, None, cast(_State, state), round(row.value))
        process.comms[name] = name, rank
        counted = self._compare and whole and row.get("counted") == "all"
        if counted or state == "starting":
            at = None, process.host, source, 0, process.pid
            member.opened = e.Communicator(
                *at, "starting" if state == "starting" else "ready", name, rank, nranks
            )
        if member.calls or row.get("counted") == "some":
            member.last = self._call(group, rank, "a call", "unknown size")
        return (group, rank) if counted else None

    def _call(self, group: Group, rank: int, op: str, size: str) -> e.Collective:
        process = self._job.processes[group.members[rank].process]
        return e.Collective(
            None, process.host, process.source, 0, process.pid, op, -1, size, None, 0, group.key, group.nranks
        )

    def settle(self, job_id: str) -> None:
        job = self._job
        known = [group for group in job.groups.values() if group.identity != "none"]
        world = job.groups.get(job_id) or max(known, key=lambda group: group.nranks, default=None)
        job.world = world.key if world else None
        for key, nodes in self._nodes.items():
            self._find_dispute(job.groups[key], nodes)

    def _find_dispute(self, group: Group, nodes: list[_Node]) -> None:
        members = group.members
        seen = [signatures.unpack(n.words, max(members[rank].calls for rank in n.ranks)) for n in nodes]
        local = min((position for node in nodes for position, _ in node.disputed.values()), default=None)
        first: dict[int, int] = {}
        differing = [p for calls in seen for p, call in calls.items() if first.setdefault(p, call) != call]
        position = min(differing, default=None)
        if position is not None and (local is None or position < local):
            if not _is_real(position, seen):
                for member in members.values():
                    member.opened = None
                return
        elif (position := local) is None:
            return
        votes = {}
        for node, calls in zip(nodes, seen, strict=True):
            for rank in (rank for rank in node.ranks if members[rank].calls > position):
                at, own = node.disputed.get(rank, (None, 0))
                if call := own if at == position else calls.get(position):
                    votes[rank] = call
                else:
                    members[rank].opened = None
        if len(set(votes.values())) > 1:
            usual = Counter(votes.values()).most_common(1)[0][0]
            made = {rank: self._call(group, rank, *signatures.describe(call)) for rank, call in votes.items()}
            example = next(rank for rank, call in votes.items() if call == usual)
            others = {rank: call for rank, call in made.items() if votes[rank] != usual}
            group.dispute = Dispute(position, made[example], others)


def _is_real(position: int, seen: list[dict[int, int]]) -> bool:
    """A log that lost a line long ago differs from its peers too: by a shift, or from the first call in sight."""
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
