"""Positions from the probe, which shows what each rank has queued, and what its GPU has started and finished.

NCCL reports no kernel for some calls, such as those on symmetric memory. So a call that has not started says
something about its GPU only if a peer's GPU has started the same call.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fabricwatch.diagnosis.evidence.adapters.reports import Context
from fabricwatch.diagnosis.evidence.positions import PAIR, Call, Lockstep, Position
from fabricwatch.diagnosis.evidence.roster import Who
from fabricwatch.events import CallCounts, Probe, ProbedCommunicator
from fabricwatch.verdict import Evidence


class Probed(NamedTuple):
    who: Who
    sample: Probe


class SlowWire(NamedTuple):
    """A connection whose chunks wait on the wire for longer than they did."""

    sender: Who
    comm_id: str
    peer: int  # its rank in that communicator
    ratio: float
    source: str


class Member(NamedTuple):
    who: Who
    sample: Probe
    comm: ProbedCommunicator
    is_in_a_call: bool  # in any of its communicators


def members(probes: Sequence[Probed]) -> dict[str, dict[int, Member]]:
    """Returns each communicator's members by their rank in it. A probe that skipped calls has counts that are too low."""
    found: dict[str, dict[int, Member]] = {}
    for who, sample in probes:
        is_in_a_call = sample.is_in_a_call
        for comm in sample.communicators if sample.is_whole else ():
            found.setdefault(comm.comm_id, {})[comm.comm_rank] = Member(who, sample, comm, is_in_a_call)
    return found


def adapt(probes: Sequence[Probed], context: Context) -> Iterator[Lockstep]:
    # A running job's GPUs are always a little apart, and its ranks leave one by one.
    has_stopped = bool(context.course.stalled_at or context.gave_up)
    # After a timeout, ranks leave because they have waited.
    lost = _lost(probes, ("stopped",) if context.gave_up else ("stopped", "gone")) if has_stopped else {}
    if lost:
        yield Lockstep("the probes", list(lost.values()), unit=None)
    for comm_id, every in members(probes).items():
        name, size = f"communicator {comm_id}", next(iter(every.values())).comm.nranks
        own = {rank: member for rank, member in every.items() if member.who not in lost}
        if size > 1 and own:
            ends = [(member, member.comm.collectives) for member in own.values()]
            positions = _positions(ends, f"collectives of {name}", has_stopped)
            for member, position in zip(own.values(), positions, strict=True):
                position.calls = {
                    call.seq: Call(f"{call.op} of {call.size}", position.shown_by)
                    for call in member.comm.calls
                }
            yield Lockstep(name, positions, size, complete=len(own) == size)
            yield from _transfers(name, own, has_stopped)


def _lost(probes: Sequence[Probed], conditions: Sequence[str]) -> dict[Who, Position]:
    """Finds the processes that are stopped or gone while others wait. Their counts show only where that happened."""
    if not any(sample.is_in_a_call for _, sample in probes if sample.condition in ("running", "alive")):
        return {}
    return {
        who: Position(
            who, Evidence(sample.source, 0, f"process {sample.pid} is {sample.condition}"),
            health="dead" if sample.condition == "gone" else "silent", place=f"its process is {sample.condition}",
        )
        for who, sample in probes
        if sample.condition in conditions
    }  # fmt: skip


def _positions(ends: list[tuple[Member, CallCounts]], what: str, has_stopped: bool) -> list[Position]:
    positions, most_started = [], max(counts.started for _, counts in ends)
    for member, counts in ends:
        text = f"{what}: {counts.queued} queued, {counts.started} started, {counts.finished} finished"
        position = Position(member.who, Evidence(member.sample.source, 0, text), counts.queued)
        position.waiting, position.started = member.is_in_a_call, counts.started if has_stopped else None
        may_run_unseen = counts.queued > counts.finished == most_started
        if not may_run_unseen:
            position.finished, position.whole = counts.finished, True
        positions.append(position)
    return positions


def _transfers(name: str, own: dict[int, Member], has_stopped: bool) -> Iterator[Lockstep]:
    """Pairs each Send with its Recv, where one of them is unfinished."""
    pairs: set[tuple[int, int]] = set()
    for rank, member in own.items():
        pairs |= {(rank, peer) for peer, n in member.comm.sends.items() if n.queued > n.finished}
        pairs |= {(peer, rank) for peer, n in member.comm.receives.items() if n.queued > n.finished}
    for sender, receiver in sorted(pair for pair in pairs if pair[0] != pair[1]):
        ends = [(own[sender], own[sender].comm.sends.get(receiver, CallCounts()))] if sender in own else []
        if receiver in own:
            ends.append((own[receiver], own[receiver].comm.receives.get(sender, CallCounts())))
        positions = _positions(ends, f"transfers from {sender} to {receiver} of {name}", has_stopped)
        yield Lockstep(name, positions, PAIR, complete=len(ends) == PAIR, unit="transfer")
