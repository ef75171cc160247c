"""The hypothesis of last resort: what is known of a failure that nothing explains, and what to collect next."""

from collections.abc import Iterator

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.errors import Error, quote_errors
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.diagnosis.evidence.roster import lead, suspects
from fabricwatch.diagnosis.evidence.standings import leads, named, verb
from fabricwatch.diagnosis.hypothesis import Hypothesis
from fabricwatch.verdict import Evidence, Lead

WIDEN = "Some ranks are out of view: run fabricwatch diagnose on all the logs, or with --prometheus. "
ASK_RAS = "While it hangs, run fabricwatch with --ras localhost:28028 (NCCL 2.24 and later). "
COLLECT = (
    "For next time set TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1, or NCCL_DEBUG=INFO with "
    "NCCL_DEBUG_SUBSYS=INIT,BOOTSTRAP,ENV,COLL, and keep every rank's output."
)
AT_THE_START = (
    "It hung in its first collectives. Either one rank was still preparing data or compiling, and needs a longer "
    "timeout, or the ranks cannot reach each other: run nccl-tests on these hosts with the job's NCCL_* settings. "
)
SUSPECT_HARDWARE = (
    "Suspect a GPU or the network: read the hosts' kernel logs, NCCL warnings and port counters."
)
ON_GLOO = (
    "A peer never reached this call on Gloo: read the end of the other ranks' output, and look for one that was "
    "saving, loading or gone. For next time set TORCH_DISTRIBUTED_DEBUG=DETAIL, which names the missing ranks."
)
FIRST_COLLECTIVES = 20
MAX_LEADS = 4


def propose(case: Case) -> Iterator[Hypothesis]:
    found = _timed_out(case) or _gave_up(case) or _all_queued(case) or _stalled(case) or _failed(case)
    if warning := case.unknown_warning():
        found.evidence.insert(0, quote(warning, "a warning of NCCL's with no known meaning"))
    found.leads = [*leads(case.positions, case.waits), *_silent(case)][:MAX_LEADS]
    if found.leads:
        found.summary += f"; {found.leads[0].why}"
    elif not found.message:
        found.summary += ", and nothing shows which rank is at fault"
    if not found.evidence and (last := case.last_sign()):
        found.evidence = [quote(last, "the last sign of progress")]
    found.victims = suspects(wait.who for wait in case.timeouts)
    yield found


def _unknown(reason: str, summary: str, evidence: list[Evidence], next_step: str) -> Hypothesis:
    return Hypothesis("unknown", "unproven", summary, evidence, reason=reason, next_step=next_step)


def _what_to_collect(case: Case) -> str:
    widen = WIDEN if case.ranks_seen < (case.ranks_expected or 0) else ""
    return widen + ("" if case.course.ends or case.giving_up else ASK_RAS) + COLLECT


def _silent(case: Case) -> Iterator[Lead]:
    whom = [case.roster.of_rank(rank) for rank in case.silent_ranks]
    if 0 < len(whom) < len(case.gave_up):
        absent = verb(whom, "its output may merely be absent", "their output may merely be absent")
        yield lead(whom, f"{named(whom)} printed no timeout, though {absent}")


def _timed_out(case: Case) -> Hypothesis | None:
    if not (waits := case.timeouts):
        return None
    first = waits[0].event
    place = f" in {first.op} {first.seq:,}" if first.op and first.seq else ""
    summary = f"{len(waits)} ranks timed out{', the first' * bool(place)}{place}"
    summary = summary if len(waits) > 1 else f"{waits[0].who} timed out{place}"
    numbers = [wait.event.seq for wait in waits if wait.event.seq]
    is_early = bool(numbers) and max(numbers) <= FIRST_COLLECTIVES and not case.course.has_steps
    evidence = [quote(wait.event) for wait in waits[:2]]
    if is_early:
        return _unknown("timeout_at_start", summary, evidence, AT_THE_START + _what_to_collect(case))
    return _unknown("timeout", summary, evidence, _what_to_collect(case))


def _told_by(errors: list[Error], summary: str, otherwise: str) -> Hypothesis:
    first, row = errors[0], errors[0].signature
    found = _unknown(
        row.reason or row.name,
        summary + first.particulars,
        quote_errors(errors, 2),
        first.next_step or otherwise,
    )
    found.message, found.owner, found.action = first.message, row.owner, row.action
    return found


def _gave_up(case: Case) -> Hypothesis | None:
    stuck = case.with_role("stuck")
    if not stuck:
        return None
    is_gloo = "gloo" in stuck[0].event.text.lower()
    return _told_by(stuck, stuck[0].meaning, ON_GLOO if is_gloo else _what_to_collect(case))


def _all_queued(case: Case) -> Hypothesis | None:
    waiting = [
        p for lockstep in case.reported_positions for p in lockstep.positions if p.waiting and p.shown_by
    ]
    if not waiting or not waiting[0].shown_by:
        return None
    evidence = [quote(waiting[0].shown_by)]
    if case.waits.behind or any(lockstep.absent for lockstep in case.reported_positions):
        return _unknown("stall", "ranks are stuck in collectives", evidence, _what_to_collect(case))
    return _unknown(
        "all_queued", "ranks are stuck in collectives that all of them queued", evidence, SUSPECT_HARDWARE
    )


def _stalled(case: Case) -> Hypothesis | None:
    if (
        not case.course.stalled_at
        or case.course.failure_report
        or any(error.is_fatal for error in case.errors)
    ):
        return None
    evidence = [
        quote(p.shown_by)
        for lag in list(case.waits.doubtful.values())[:1]
        for p in lag[1:]
        if p and p.shown_by
    ]
    what = (
        "the job made no progress until its time limit"
        if case.course.hit_time_limit
        else "the job has stopped making progress"
    )
    return _unknown("stall", what, evidence, _what_to_collect(case))


def _failed(case: Case) -> Hypothesis:
    end = case.course.end
    next_step = "Read the first error in every rank's output."
    next_step += "" if case.communicators else " If there is none, run again with NCCL_DEBUG=INFO."
    errors = [error for error in case.with_role("consequence") if error.signature.meaning]
    errors.sort(key=lambda error: (not error.is_fatal, error.signature.secondhand))
    if errors:
        is_sure = end or any(error.is_fatal for error in case.errors) or case.giving_up
        what = "the job failed" if is_sure else "the output ends with an error"
        found = _told_by(errors, f"{what}: {errors[0].meaning}", next_step)
    else:
        reason = f", by {end.event.reason}" if end and end.event.reason else ""
        found = _unknown("failed", f"the job failed{reason}", quote_errors(case.errors, 2), next_step)
    found.evidence += [quote(end.event)] if end else []
    return found
