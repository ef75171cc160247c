"""A rank that holds the others up with no error of its own: it is behind, or it never joined."""

import re
from collections.abc import Iterator, Mapping

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.errors import Error, quote_errors
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.diagnosis.evidence.roster import Key, Who, lead, number, suspects
from fabricwatch.diagnosis.evidence.standings import describe_lag, named, quote_lag, verb
from fabricwatch.diagnosis.evidence.waits import Lag
from fabricwatch.diagnosis.hypothesis import Ground, Hypothesis
from fabricwatch.verdict import Confidence, ranges

TAKE_ITS_STACK = (
    "Take that rank's stack with py-spy dump --native --pid {pid}: look for data loading, a lock or a branch "
    "that only it takes. The other ranks and the network are only waiting."
)
READ_ITS_OUTPUT = (
    "Read the end of that rank's output: look for data loading, a lock or a branch that only it takes. The job has "
    "ended, so if it hangs again, take that rank's stack with py-spy dump --native while the others wait."
)
CHECK_ITS_GPU = "Its GPU stopped first: look for Xid lines in that host's kernel log, and run dcgmi diag."
FIND_THE_KERNEL = " If it is healthy, look for a kernel of the job's own that never ends, with cuda-gdb."
CHECK_ITS_PROCESS = "Check with ps whether that process is stopped or gone, and read its host's kernel log."
MAX_JOINERS = 100_000


def propose(case: Case) -> Iterator[Hypothesis]:
    waits = case.waits
    if roots := waits.proved or waits.likely:
        yield _behind(case, roots, "proved" if waits.proved else "likely")
    elif not waits.doubtful and (skipper := waits.skipper()):
        found = _behind(case, skipper, "likely")
        found.reason, found.ground = "skipped_call", Ground.CIRCUMSTANCE
        yield found
    if errors := case.with_role("absent"):
        yield _reported_absent(case, errors)
    yield from _never_formed(case)


def _behind(case: Case, roots: Mapping[Key, Lag], confidence: Confidence) -> Hypothesis:
    lags = sorted(roots.values(), key=lambda lag: lag.who.rank or 0)
    whom, first = [lag.who for lag in lags], lags[0]
    summary = f"{first.who} {describe_lag(first)}"
    if len(whom) > 1:
        summary = f"{named(whom)} hold the others up. For one, {summary}"
    evidence = [item for lag in lags[:2] for item in quote_lag(lag)]
    evidence += [quote(wait.event, "a rank left waiting") for wait in case.timeouts[:1]]
    everyone = {p.who.key: p.who for lockstep in case.positions for p in lockstep.positions}
    everyone |= {line.who.key: line.who for line in case.giving_up}
    found = Hypothesis(
        "rank_missing", confidence, summary, evidence, Ground.POSITION, case.stop, "rank_behind", suspects(whom),
        suspects(who for key, who in everyone.items() if key not in roots), whom=whom,
        next_step=_take_its_stack(case, first.who.pid),
    )  # fmt: skip
    if case.waits.stuck:
        found.reason, found.next_step, found.owner = "gpu_stuck", CHECK_ITS_GPU, "operator"
        found.next_step += "" if first.position.started is None else FIND_THE_KERNEL
    elif first.peer is None:
        found.reason, found.next_step = "rank_unresponsive", CHECK_ITS_PROCESS
    return found


def _absent_ranks(errors: list[Error]) -> list[int]:
    ranks = {int(rank) for error in errors for rank in re.findall(r"\d{1,7}", error.detail("ranks") or "")}
    first = errors[0]
    # The store's first client is the one that serves it. A launcher's store counts nodes, and a rank's counts ranks.
    is_a_rank = first.who.rank is not None or first.detail("frame")
    if first.detail("joined") == "1" and is_a_rank and (expected := number(first.detail("expected")) or 0):
        ranks = set(range(1, min(expected, MAX_JOINERS)))
    # A group's id comes from its first rank, which is rank 0 if a waiter has its global rank in the group.
    waiters = [error for error in errors if error.detail("waiter")]
    if any(
        error.detail("default_group") or str(error.event.rank) == error.detail("waiter") for error in waiters
    ):
        ranks.add(0)
    return sorted(ranks)


def _reported_absent(case: Case, errors: list[Error]) -> Hypothesis:
    whom, first = [case.roster.of_rank(rank) for rank in _absent_ranks(errors)], errors[0]
    summary = first.meaning + (
        f": {named(whom)} {verb(whom, 'is', 'are')} missing" if whom else first.particulars
    )
    return Hypothesis(
        "rank_missing", "proved", summary, quote_errors(errors), Ground.POSITION if whom else Ground.CIRCUMSTANCE,
        reason=first.signature.reason or first.signature.name, culprit=suspects(whom), action=first.signature.action,
        next_step=first.next_step or _take_its_stack(case, whom[0].pid if whom else None),
        message=None if whom else first.message,
    )  # fmt: skip


def _never_formed(case: Case) -> Iterator[Hypothesis]:
    for communicator in case.communicators.values():
        callers = communicator.callers
        if (
            not callers
            or len(callers) >= communicator.nranks
            or not all(c.starting for c in callers.values())
        ):
            continue
        absent = [rank for rank in range(min(communicator.nranks, MAX_JOINERS)) if rank not in callers]
        # Their own output must be in view, or they may have arrived unseen.
        idle = [p.who for p in case.roster.processes.values() if p.who.pid and not p.has_communicator]
        is_proved = communicator.is_world and len(idle) == len(absent)
        summary = (
            f"communicator {communicator.name} never formed: {len(callers)} of its {communicator.nranks} ranks "
            "were seen to start it"
        )
        found = Hypothesis(
            "rank_missing", "proved" if is_proved else "likely", summary,
            [quote(c.shown_by, "never completed") for c in list(callers.values())[:2] if c.shown_by],
            Ground.CIRCUMSTANCE, reason="never_joined",
            next_step=f"Find out what its rank{'s' * (len(absent) > 1)} {ranges(absent)} did before the first collective.",
        )  # fmt: skip
        if is_proved:
            found.culprit.ranks, found.culprit.hosts = absent, sorted({who.host for who in idle if who.host})
        elif communicator.is_world:
            found.leads = [
                lead(map(Who, absent), "not seen to start the communicator, though its output may be absent")
            ]
        yield found
        return


def _take_its_stack(case: Case, pid: int | None) -> str:
    return READ_ITS_OUTPUT if case.course.ends else TAKE_ITS_STACK.format(pid=pid or "PID")
