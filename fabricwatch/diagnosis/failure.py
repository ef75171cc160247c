"""Whether a job has stopped or failed, and the first explanation that the evidence proves."""

from fabricwatch.config import StallConfig
from fabricwatch.diagnosis.case import Case, suspects
from fabricwatch.diagnosis.crash import crash, dead_processes, failed_gpus
from fabricwatch.diagnosis.hang import missing_rank, unexplained
from fabricwatch.diagnosis.links import link_fault, transport_error
from fabricwatch.diagnosis.mismatch import mismatch
from fabricwatch.diagnosis.setup import fatal_setup
from fabricwatch.diagnosis.waits import Waits
from fabricwatch.report import Incident, Suspects

# These need no waiting to be sure of.
PROOFS = ("rank_crashed", "link_fault", "transport_error", "collective_mismatch", "misconfiguration")


def timed_out(case: Case) -> bool:
    """Whether the job itself has said that it hung."""
    return case.job.outcome != "completed" and bool(case.timeouts or case.with_role("stuck"))


def _ras_is_frozen(case: Case, config: StallConfig) -> bool:
    """The same unequal counts twice. Live JSON reports go by the stall timer instead."""
    counted = [(n, s) for n, s in case.statuses("ras") if s.enqueued is not None]
    for noted, status in counted:
        young = (status.enqueued or 0) <= 100 or case.job.progress.pause
        patience = config.allowance if young else config.critical_after
        if status.observed and (len(status.counts or ()) > 1 or status.observed - noted.time < patience):
            return False
        if case.outlived(noted, by_steps=False):
            return False
    counts: dict[tuple[str, str], set[tuple[tuple[str, int], ...]]] = {}
    for _, status in counted:
        operations = status.counts or {}
        counts.setdefault((status.group, "/".join(operations)), set()).add(tuple(operations.items()))
    return all(noted.repeats for noted, _ in counted) and any(len(seen) > 1 for seen in counts.values())


def _has_failed(case: Case, config: StallConfig, settled_before: float) -> bool:
    job = case.job
    if job.outcome == "failed" or timed_out(case) or case.with_role("mismatch", "absent"):
        return True
    if any(status.unfinished for _, status in case.statuses("dump")) or _ras_is_frozen(case, config):
        return True
    if not job.end and any(status.condition == "dead" for _, status in case.statuses("ras")):
        return True
    fatal = [
        *case.clues,
        *(clue for clue, _ in failed_gpus(case) if clue.noted.time or not job.progress.last),
    ]
    # The job gets the time of a few steps to outlive an error.
    return any(
        c.signature.fatal and (job.end or max(c.noted.time, c.noted.read_at) < settled_before) for c in fatal
    )


def _never_started(case: Case) -> bool:
    members = [member for group in case.job.groups.values() for member in group.members.values()]
    return bool(members) and all(member.state == "starting" for member in members)


def failure(case: Case, config: StallConfig, silent_for: float, settled_before: float) -> Incident | None:
    job = case.job
    if job.outcome == "completed":
        return None
    failed = _has_failed(case, config, settled_before) or (
        _never_started(case) and "TIME LIMIT" in job.last_words
    )
    if not failed and not job.stalled_at:
        return None
    incident = fatal_setup(case) or crash(case) or dead_processes(case) or link_fault(case) or mismatch(case)
    waits = Waits(case)
    if incident is None:
        # After a network error ranks stop anywhere, so their counts prove nothing.
        broken = case.with_role("unreachable") or [
            c for c in case.with_role("network") if c.fault.name != "remote_error"
        ]
        incident = (transport_error(case) if broken else None) or missing_rank(case, waits)
    incident = incident or transport_error(case) or unexplained(case, waits)
    if incident.cause == "rank_crashed" and not incident.culprit.ranks:
        behind = suspects(waits.whom[key] for key in waits.roots()[0])
        if len(behind.ranks) == 1 and set(incident.culprit.hosts) <= set(behind.hosts):
            incident.culprit, incident.summary = (
                behind,
                f"{incident.summary}; {behind} is the one that stopped",
            )
    if not failed and incident.cause not in PROOFS:
        there = bool(waits.behind) or job.is_alive or any(s.observed for _, s in case.statuses("ras"))
        long = silent_for >= config.critical_after
        if job.end and not incident.culprit and not (long and job.outcome == "cancelled"):
            # A job that is wrapping up is silent too.
            return job.failure if job.failure and job.failure.severity == "critical" else None
        incident.severity = "critical" if there and long else "warning"
    if not incident.victims and incident.cause != "misconfiguration":
        ranks = {case.who(noted.event).rank for noted in case.timeouts} | case.by_rank.keys()
        incident.victims = Suspects(
            sorted(r for r in ranks if r is not None and r not in incident.culprit.ranks)
        )
    incident.started_at = case.began
    return incident
