"""A hang with no error behind it: a rank that is missing or busy saving, or no proof at all."""

import re

from fabricwatch.diagnosis.case import Case, Clue, Who, quote, quote_clues, suspects
from fabricwatch.diagnosis.waits import Key, Lag, Waits
from fabricwatch.events import Checkpoint, Event, Timeout
from fabricwatch.verdict import Evidence, Incident, ranges

LOOK_AT_IT = (
    "Take that rank's stack with py-spy dump --native --pid {pid}: look for data loading, a lock or a branch "
    "that only it takes. The other ranks and the network are only waiting."
)
SAVE_FASTER = (
    "Check the storage that the checkpoint goes to. Raise the process group's timeout above the time that a "
    "save takes, or save in shards or asynchronously."
)
WIDEN = "Some ranks are out of view: run fabricwatch diagnose on all the logs, or with --prometheus."
ASK_RAS = "While it hangs, run fabricwatch with --ras localhost:28028 (NCCL 2.24 and later). "
COLLECT = (
    "For next time set TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1, or NCCL_DEBUG=INFO with "
    "NCCL_DEBUG_SUBSYS=INIT,BOOTSTRAP,ENV,COLL, and keep every rank's output."
)


def _open_save(case: Case) -> Checkpoint | None:
    progress = case.job.progress
    went_on = progress.paused_at and progress.last > progress.paused_at + 600
    return progress.pause if isinstance(progress.pause, Checkpoint) and not went_on else None


def _missing(case: Case, waits: Waits, found: dict[Key, Lag], proved: bool) -> Incident:
    whom = [waits.whom[key] for key in found]
    culprit, lag = suspects(whom), next(iter(found.values()))
    subject = str(whom[0]) if len(whom) == 1 else f"{culprit}: the first of them"
    evidence = [item for each in list(found.values())[:2] for item in each.evidence]
    evidence += [quote(noted.event, "a rank left waiting") for noted in case.timeouts[:1]]
    victims = suspects(who for key, who in waits.whom.items() if key not in found)
    incident = Incident(
        "rank_missing", "proved" if proved else "likely", f"{subject} {lag.description}",
        LOOK_AT_IT.format(pid=whom[0].pid or "PID"), evidence, culprit, victims,
    )  # fmt: skip
    if waits.stuck:
        incident.next_step = (
            "Its GPU stopped first: look for Xid lines in that host's kernel log, and run dcgmi diag."
        )
        incident.owner = "operator"
    elif save := _open_save(case):
        incident.cause, incident.next_step = "checkpoint", SAVE_FASTER
        incident.summary = f"a save never ended: {incident.summary}"
        evidence.insert(0, quote(save, "no line says that it ended"))
    return incident


def missing_rank(case: Case, waits: Waits) -> Incident | None:
    if proved := waits.roots()[0]:
        return _missing(case, waits, proved, True)
    if incident := _reported_absent(case) or _saving(case):
        return incident
    if not waits.roots()[1] and (skipper := waits.skipper()):
        return _missing(case, waits, skipper, False)
    return unfinished_start(case)


def _reported_absent(case: Case) -> Incident | None:
    if not (clues := case.with_role("absent")):
        return None
    ranks = [int(rank) for clue in clues for rank in re.findall(r"\d{1,7}", clue.detail("ranks") or "")]
    expected = clues[0].detail("expected") or ""
    # The store's first client is the rank that serves it.
    if clues[0].detail("joined") == "1" and expected.isdecimal() and len(expected) < 6:
        ranks = list(range(1, int(expected)))
    # A group's id comes from its first rank, which is rank 0 if a waiter has its global rank in it.
    if any(c.fault.name == "unique_id_missing" and _in_place(c) for c in clues):
        ranks.append(0)
    whom = [case.of_rank(rank) for rank in ranks]
    culprit, signature = suspects(whom), clues[0].signature
    summary = (signature.meaning or signature.name) + (f": {culprit} missing" if culprit else "")
    next_step = signature.next_step or LOOK_AT_IT.format(pid=(whom and whom[0].pid) or "PID")
    return Incident("rank_missing", "proved", summary, next_step, quote_clues(clues), culprit)


def _in_place(clue: Clue) -> bool:
    return bool(clue.detail("default_group")) or str(clue.fault.rank) == clue.detail("waiter")


def _silent_ranks(case: Case) -> list[int]:
    """Those with no timeout of their own. Their output may merely be absent."""
    timed_out = {case.who(noted.event).rank for noted in case.timeouts} - {None}
    size = case.ranks_expected() or max((rank or 0 for rank in timed_out), default=-1) + 1
    return [rank for rank in range(size) if rank not in timed_out] if timed_out else []


def _saving(case: Case) -> Incident | None:
    if not (save := _open_save(case)):
        return None
    silent = _silent_ranks(case)
    if case.timeouts and not silent:
        return None  # every rank reached a collective, so nobody is still writing
    saver = case.who(save).rank
    proved = len(silent) == 1 and silent[0] == (saver or 0)
    culprit = suspects([case.of_rank(silent[0])] if proved else [])
    summary = (
        f"{culprit} was still saving when all others timed out" if proved else "a save began and never ended"
    )
    evidence = [quote(save, "no line says that it ended"), *(quote(n.event) for n in case.timeouts[:2])]
    return Incident("checkpoint", "proved" if proved else "likely", summary, SAVE_FASTER, evidence, culprit)


def unfinished_start(case: Case) -> Incident | None:
    job = case.job
    for group in job.groups.values():
        starting = [member for member in group.members.values() if member.state == "starting"]
        if not starting or len(starting) < len(group.members) or len(starting) == group.nranks:
            continue
        absent = [rank for rank in range(group.nranks) if rank not in group.members]
        # Their own output must be in view, or they may have arrived unseen.
        idle = [process for process in job.processes.values() if process.pid and not process.comms]
        proved = group.key == job.world and len(idle) == len(absent)
        hosts = [Who(None, process.host) for process in idle]
        culprit = suspects([*hosts, *(case.of_rank(rank) for rank in absent)] if proved else [])
        summary = f"communicator {group.key} never formed: {len(starting)} of {group.nranks} ranks were seen to start it"
        next_step = f"Find out what its rank{'s' * (len(absent) > 1)} {ranges(absent)} did before the first collective."
        evidence = [quote(member.opened, "never completed") for member in starting[:2] if member.opened]
        return Incident(
            "rank_missing", "proved" if proved else "likely", summary, next_step, evidence, culprit
        )
    return None


def unexplained(case: Case, waits: Waits) -> Incident:
    job, stuck = case.job, case.with_role("stuck")
    errors = [clue for clue in case.clues if clue.signature.role in ("consequence", "exception", "crash")]
    evidence: list[Evidence] = [quote(noted.event) for noted in case.timeouts[:2]]
    next_step = collect = COLLECT if job.end or case.timeouts else ASK_RAS + COLLECT
    if case.ranks_seen() < (case.ranks_expected() or 0):
        next_step = collect = f"{WIDEN} {collect}"
    if case.timeouts:
        first = case.timeouts[0].event
        what = f" in {first.op} {first.seq}" if isinstance(first, Timeout) and first.op and first.seq else ""
        count = len(case.timeouts)
        summary = f"{count} rank{'s' * (count > 1)} timed out, the first{what}"
        if 0 < len(silent := _silent_ranks(case)) < count:
            summary += f" (no word from rank {ranges(silent)})"
    elif stuck:
        summary, next_step = (
            stuck[0].signature.meaning or "ranks are stuck",
            stuck[0].signature.next_step or collect,
        )
        evidence = [quote(clue.fault) for clue in stuck[:2]]
    elif unfinished := [status for _, status in case.statuses("dump") if status.unfinished]:
        summary, evidence = "ranks are stuck in collectives that all of them queued", [quote(unfinished[0])]
        next_step = (
            "Suspect a GPU or the network: read the hosts' kernel logs, NCCL warnings and port counters."
        )
    elif job.stalled_at and job.outcome != "failed":
        summary = "the job has stopped making progress"
    else:
        summary = "the job failed" + (
            f": {errors[0].signature.meaning}" if errors and errors[0].signature.meaning else ""
        )
        next_step = "Read the first error in every rank's output."
        next_step += "" if job.groups else " If there is none, run again with NCCL_DEBUG=INFO."
        evidence = quote_clues(errors, 2) + ([quote(job.end.event)] if job.end else [])
    if job.warning and not case.outlived(job.warning):
        evidence.insert(0, quote(job.warning.event, "a warning of NCCL's with no known meaning"))
    if doubtful := waits.roots()[1]:
        who = suspects(waits.whom[key] for key in doubtful)
        summary += f"; {who} is behind, but may be waiting for ranks that are not in view"
        evidence += next(iter(doubtful.values())).evidence
    else:
        summary += ", and nothing shows which rank is at fault"
    victims = suspects(case.who(noted.event) for noted in case.timeouts)
    return Incident(
        "unknown", "unproven", summary, next_step, evidence or _last_progress(case), victims=victims
    )


def _last_progress(case: Case) -> list[Evidence]:
    job = case.job
    members = [member for group in job.groups.values() for member in group.members.values()]
    events: list[Event | None] = [
        job.progress.last_step,
        *(member.last or member.opened for member in members),
    ]
    events += [event for series in job.latency.series.values() for event in series.latest.values()]
    events += [noted.event for noted in job.statuses.values()]
    last = max(filter(None, events), key=lambda event: event.observed or event.time or 0, default=None)
    return [quote(last, "the last sign of progress")] if last else []
