"""Ranks that called different collectives at the same position."""

from collections.abc import Iterator
from typing import NamedTuple

from fabricwatch.diagnosis.case import Case, Who, quote, suspects
from fabricwatch.events import Collective, Event, Timeout
from fabricwatch.state.job import WINDOW, Group
from fabricwatch.verdict import Incident

NEXT_STEP = (
    "Find the branch or the shape that differs between ranks, such as a condition on the data or on the rank. "
    "TORCH_DISTRIBUTED_DEBUG=DETAIL stops the job at the first such call."
)
# Ranks may rightly give these different sizes; the last ones also different names.
UNEVEN = ("ALLTOALL", "GATHER", "SCATTER")
PAIRWISE = ("SEND", "RECV", "COALESCED", "UNKNOWN")


class Vote(NamedTuple):
    who: Who
    call: str
    event: Event | None


class Ballot(NamedTuple):
    where: str
    votes: list[Vote]
    nranks: int | None


def is_countable(case: Case, group: Group) -> bool:
    """Whether each rank's lines were all read, and are known to be of one communicator."""
    job = case.job
    if group.identity == "none" or (group.identity == "guessed" and group.nranks != len(case.by_rank)):
        return False
    sources = {event.source for m in group.members.values() for event in (m.opened, m.last) if event}
    if any(job.sources[source].loss for source in sources if source in job.sources):
        return False
    return not group.dispute or _dispute_is_fresh(case, group)


def _dispute_is_fresh(case: Case, group: Group) -> bool:
    """A job that ran on after the ranks disagreed has merely lost a line."""
    assert group.dispute
    least = min((member.calls for member in group.members.values() if member.opened), default=0)
    if least > group.dispute.position + WINDOW:
        return False
    calls = (group.dispute.first, *group.dispute.others.values())
    time = max(call.observed or call.time or 0 for call in calls)
    return not time or case.job.progress.last - time <= case.job.few_steps


def _describe(call: Collective) -> str:
    if call.count < 0:  # from a fleet summary, which has only a name for the size
        return f"{call.op} of {call.datatype}"
    return f"{call.op} of {call.count} {call.datatype}" + (f" from rank {call.root}" if call.root else "")


def _from_calls(case: Case) -> Iterator[Ballot]:
    disputed = [(g.dispute, g) for g in case.job.groups.values() if g.dispute and is_countable(case, g)]
    for dispute, group in sorted(disputed, key=lambda found: found[0].first.time or 0):
        votes = []
        for rank, member in group.members.items():
            if member.opened and member.calls > dispute.position:
                process, call = case.job.processes[member.process], dispute.others.get(rank, dispute.first)
                own = (call.host, call.pid) == (process.host, process.pid)
                votes.append(Vote(case.of_process(process), _describe(call), call if own else None))
        yield Ballot(f"call {dispute.position + 1} of communicator {group.key}", votes, group.nranks)


def _from_dumps(case: Case) -> Iterator[Ballot]:
    ballots: dict[tuple[str, int], Ballot] = {}
    unfinished = set()
    for _, status in case.statuses("dump"):
        for call in status.calls or ():
            key = status.group, call.seq
            ballot = ballots.setdefault(
                key, Ballot(f"collective {call.seq} of group {status.group}", [], status.nranks)
            )
            ballot.votes.append(Vote(case.who(status), f"{call.op} {call.size}".strip(), status))
            if not call.done:
                unfinished.add(key)
    yield from (ballots[key] for key in sorted(unfinished, key=lambda key: (key[1], key[0])))


def _from_timeouts(case: Case) -> Iterator[Ballot]:
    groups = {
        (status.rank, status.group_rank): status.group
        for _, status in case.statuses("pytorch")
        if "dump signal" not in status.text
    }
    found: dict[tuple[str, int], list[Timeout]] = {}
    for event in (noted.event for noted in case.timeouts):
        if isinstance(event, Timeout) and event.seq and event.op and not event.op.startswith(PAIRWISE):
            default = "0" if event.rank in (None, event.group_rank) else "local-"
            group = groups.get((event.rank, event.group_rank), default)
            # PyTorch numbers groups within each process, so such a number joins nothing.
            if not group.startswith("local-"):
                found.setdefault((group, event.seq), []).append(event)
    for (group, seq), events in sorted(found.items()):
        if len({event.group_rank for event in events}) < len(events):
            continue
        sized = all(e.numel_in is not None and not (e.op or "").startswith(UNEVEN) for e in events)
        votes = [
            Vote(case.who(e), f"{e.op} of {e.numel_in} elements" if sized else str(e.op), e) for e in events
        ]
        yield Ballot(
            f"collective {seq} of group {group}", votes, case.job.size or None if group == "0" else None
        )


def _from_ras(case: Case) -> Iterator[Ballot]:
    """Equal totals made of different operations."""
    ballots: dict[tuple[str, int], Ballot] = {}
    for _, status in case.statuses("ras"):
        if status.enqueued and status.counts and len(status.counts) > 1:
            ballot = Ballot(f"call {status.enqueued} of communicator {status.group}", [], status.nranks)
            calls = ", ".join(f"{count} {op}" for op, count in sorted(status.counts.items()) if count)
            ballots.setdefault((status.group, status.enqueued), ballot).votes.append(
                Vote(case.of_ras(status), calls, status)
            )
    yield from ballots.values()


def mismatch(case: Case) -> Incident | None:
    for ballots in (_from_dumps, _from_calls, _from_timeouts, _from_ras):
        for ballot in ballots(case):
            if len({vote.call for vote in ballot.votes}) > 1:
                return _incident(case, ballot)
    if not (clues := case.with_role("mismatch")):
        return None
    # Each line sets one rank against another, so the odd one out is in all of them.
    pairs = {frozenset((a, b)) for c in clues if (a := c.detail("first")) and (b := c.detail("second"))}
    common = frozenset.intersection(*pairs) if len(pairs) > 1 else frozenset()
    culprit = suspects(case.of_rank(int(rank)) for rank in common if rank.isdecimal() and len(rank) < 10)
    summary = f"{clues[0].signature.meaning or 'ranks disagree'}" + (
        f": {culprit} differs" if culprit else ""
    )
    return Incident(
        "collective_mismatch", "proved", summary, NEXT_STEP, [quote(c.fault) for c in clues[:3]], culprit
    )


def _incident(case: Case, ballot: Ballot) -> Incident:
    sides: dict[str, list[Vote]] = {}
    for vote in ballot.votes:
        sides.setdefault(vote.call, []).append(vote)
    majority, *rest = sorted(sides.values(), key=len, reverse=True)
    minority = [vote for side in rest for vote in side]
    certain = 2 * len(majority) > max(ballot.nranks or 0, len(ballot.votes))
    folded = any(source.loss and source.loss.reason == "folded" for source in case.job.sources.values())
    named = (certain or len(majority) >= 3 * len(minority)) and not folded
    odd = suspects(vote.who for vote in minority)
    others = f"{len(majority)} other ranks" if len(majority) > 1 else str(majority[0].who)
    summary = (
        f"at {ballot.where}, {odd or 'a rank'} called {minority[0].call} and {others} {majority[0].call}"
    )
    shown = [vote for vote in minority if vote.event][:2] + [vote for vote in majority if vote.event][:1]
    return Incident(
        "collective_mismatch", "proved" if certain or not named else "likely",
        summary + ("" if named else "; no majority shows which is wrong"), NEXT_STEP,
        [quote(vote.event, f"{vote.who}: {vote.call}") for vote in shown if vote.event],
        odd if named else suspects([]), suspects(vote.who for vote in (majority if named else ballot.votes)),
    )  # fmt: skip
