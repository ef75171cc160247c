"""Ranks that called different collectives at the same place. Only a strict minority is accused."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.errors import Error
from fabricwatch.diagnosis.evidence.moments import Moment, first_of
from fabricwatch.diagnosis.evidence.positions import Call, Lockstep
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.diagnosis.evidence.roster import Who, lead, number, suspects
from fabricwatch.diagnosis.evidence.standings import named
from fabricwatch.diagnosis.hypothesis import Ground, Hypothesis

NEXT_STEP = (
    "Find the branch or the shape that differs between ranks, such as a condition on the data or on the rank. "
    "TORCH_DISTRIBUTED_DEBUG=DETAIL stops the job at the first such call."
)
CLEAR_MAJORITY = 3  # times the minority, where too few ranks are in view for a majority of the whole group


class Vote(NamedTuple):
    who: Who
    call: Call


class Ballot(NamedTuple):
    lockstep: Lockstep
    number: int
    votes: list[Vote]


def propose(case: Case) -> Iterator[Hypothesis]:
    ballots = [
        ballot for lockstep in case.positions for ballot in (*_by_call(lockstep), *_by_tally(lockstep))
    ]
    # After a first disagreement, ranks disagree in their other groups too.
    ballots.sort(key=lambda b: (not b.lockstep.positions[0].whole, b.lockstep.disputed_at or float("inf")))
    if ballots:
        yield _counted(case, ballots[0])
    if errors := case.with_role("mismatch"):
        yield _reported(case, errors)


def _by_call(lockstep: Lockstep) -> Iterator[Ballot]:
    """Yields the first unfinished call on which the ranks disagree."""
    votes: dict[int, list[Vote]] = {}
    unfinished = set()
    for position in lockstep.positions:
        for at, call in position.calls.items():
            votes.setdefault(at, []).append(Vote(position.who, call))
            if position.finished is None or at > position.finished:
                unfinished.add(at)
    for at in sorted(unfinished):
        if len({vote.call.what for vote in votes[at]}) > 1:
            yield Ballot(lockstep, at, votes[at])
            return


def _by_tally(lockstep: Lockstep) -> Iterator[Ballot]:
    """Finds a disagreement in counts by operation. The odd rank can be ahead, since its shorter call may finish."""
    tallied = [
        (p, {op: n for op, n in p.tally.items() if n}) for p in lockstep.positions if p.tally is not None
    ]
    kinds: dict[frozenset[tuple[str, int]], list[Vote]] = {}
    for position, tally in tallied:
        words = ", ".join(f"{count} {op}" for op, count in sorted(tally.items())) or "nothing"
        kinds.setdefault(frozenset(tally.items()), []).append(
            Vote(position.who, Call(words, position.shown_by))
        )
    if len(kinds) <= 1:
        return
    usual = max(kinds, key=lambda kind: len(kinds[kind]))
    odd = [kind for kind in kinds if _conflict(dict(kind), dict(usual), len(kinds[usual]) > len(kinds[kind]))]
    if odd:
        votes = [vote for kind in (usual, *odd) for vote in kinds[kind]]
        yield Ballot(lockstep, sum(count for _, count in usual), votes)


def _conflict(odd: Mapping[str, int], usual: Mapping[str, int], is_minority: bool) -> bool:
    """Says whether one tally cannot simply be the other a few calls earlier or later."""
    ahead = [op for op, count in odd.items() if count > usual.get(op, 0)]
    is_behind = any(count > odd.get(op, 0) for op, count in usual.items())
    is_foreign = is_minority and bool(usual) and any(op not in usual for op in ahead)
    return bool(ahead) and (is_behind or is_foreign)


def _counted(case: Case, ballot: Ballot) -> Hypothesis:
    sides: dict[str, list[Vote]] = {}
    for vote in ballot.votes:
        sides.setdefault(vote.call.what, []).append(vote)
    majority, *rest = sorted(sides.values(), key=len, reverse=True)
    minority = [vote for side in rest for vote in side]
    odd = [vote.who for vote in minority]
    is_certain = 2 * len(majority) > max(ballot.lockstep.size or 0, len(ballot.votes))
    accuses = (is_certain or len(majority) >= CLEAR_MAJORITY * len(minority)) and not case.lines_were_folded
    others = f"{len(majority)} other ranks" if len(majority) > 1 else str(majority[0].who)
    summary = (
        f"at collective {ballot.number:,} of {ballot.lockstep.name}, {named(odd)} called {minority[0].call.what}, "
        f"and {others} called {majority[0].call.what}"
    )
    shown = [v for v in minority if v.call.shown_by][:2] + [v for v in majority if v.call.shown_by][:1]
    disputed_at = ballot.lockstep.disputed_at
    found = Hypothesis(
        "collective_mismatch", "proved" if is_certain or not accuses else "likely",
        summary + ("" if accuses else "; no majority shows which is wrong"),
        [quote(call.shown_by, f"{who}: {call.what}") for who, call in shown if call.shown_by], Ground.MISMATCH,
        Moment(disputed_at, case.stop.places) if disputed_at else case.stop, "different_calls",
        suspects(odd if accuses else []), suspects(vote.who for vote in (majority if accuses else ballot.votes)),
        next_step=NEXT_STEP,
    )  # fmt: skip
    if not accuses and len(minority) < len(majority):
        found.leads = [lead(odd, "in the minority, among the ranks in view")]
    return found


def _reported(case: Case, errors: list[Error]) -> Hypothesis:
    """Proposes the mismatch that PyTorch or NCCL reported.

    Each line sets one rank against another, so the odd one out is in all of them.
    """
    pairs = {frozenset((a, b)) for e in errors if (a := e.detail("first")) and (b := e.detail("second"))}
    common = frozenset.intersection(*pairs) if len(pairs) > 1 else frozenset()
    culprit = suspects(case.roster.of_rank(rank) for rank in map(number, common) if rank is not None)
    first, row = errors[0], errors[0].signature
    return Hypothesis(
        "collective_mismatch", "proved", first.meaning + (f": {culprit} differs" if culprit else ""),
        [quote(error.event) for error in errors[:3]], Ground.MISMATCH, first_of(error.at for error in errors),
        row.reason or row.name, culprit, next_step=first.next_step or NEXT_STEP, action=row.action,
    )  # fmt: skip
