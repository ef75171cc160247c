"""Whether a job has stopped or failed, and the first explanation that the evidence proves."""

from msgspec import structs

from fabricwatch.config import StallConfig
from fabricwatch.diagnosis.case import Case, gpu_of, quote, suspects
from fabricwatch.diagnosis.crash import crash, dead_processes, failed_gpus
from fabricwatch.diagnosis.fabric import storm_over
from fabricwatch.diagnosis.hang import missing_rank, unexplained
from fabricwatch.diagnosis.links import link_fault, transport_error
from fabricwatch.diagnosis.mismatch import mismatch
from fabricwatch.diagnosis.setup import fatal_setup
from fabricwatch.diagnosis.waits import Waits
from fabricwatch.events import Gpu
from fabricwatch.verdict import Incident, Suspects

# These need no waiting to be sure of.
PROOFS = (
    "rank_crashed",
    "link_fault",
    "transport_error",
    "collective_mismatch",
    "misconfiguration",
    "pfc_storm",
)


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
        (c.signature.fatal or c.detail("uncaught"))
        and (job.end or max(c.noted.time, c.noted.read_at) < settled_before)
        for c in fatal
    )


def _never_started(case: Case) -> bool:
    members = [member for group in case.job.groups.values() for member in group.members.values()]
    return bool(members) and all(member.state == "starting" for member in members)


def _explain(case: Case, waits: Waits) -> Incident:
    """In the order of proof."""
    if incident := fatal_setup(case) or crash(case) or dead_processes(case):
        return incident
    storm = storm_over(case.job, case.state)
    # A storm stops transfers as a dead link does, and so do its victims' retries run out.
    if storm and storm.culprit and not case.with_role("link_down") and not mismatch(case):
        return structs.replace(storm, summary=f"{storm.summary}; the job has stopped")
    if incident := link_fault(case) or mismatch(case):
        return incident
    # After a network error ranks stop anywhere, so their counts prove nothing.
    errors = case.with_role("unreachable", "network")
    broken = any(clue.fault.name != "remote_error" for clue in errors)
    incident = (transport_error(case) if broken else None) or missing_rank(case, waits)
    return incident or transport_error(case) or unexplained(case, waits)


def _name_the_crashed(case: Case, waits: Waits, incident: Incident) -> None:
    """An unlabelled traceback is the rank's that then held everyone up."""
    hung = case.timeouts or (case.job.stalled_at and not case.job.end)
    behind = suspects(waits.whom[key] for key in waits.roots()[0])
    all_in_view = case.ranks_seen() == case.ranks_expected()
    if hung and all_in_view and len(behind.ranks) == 1 and set(incident.culprit.hosts) <= set(behind.hosts):
        incident.culprit = behind
        incident.summary += f"; {behind} is the one that stopped"


def busy_gpus(case: Case) -> list[Gpu]:
    """A GPU that waits in a collective spins, and shows as fully busy."""
    gpus = [gpu_of(process, case.state) for process in case.job.processes.values()]
    fresh = [gpu for gpu in gpus if gpu and (gpu.observed or gpu.time or 0) > case.job.progress.last + 2]
    busy = [gpu for gpu in fresh if (gpu.utilisation or 0) >= 0.9]
    return busy if 2 * len(busy) >= len(fresh) else []


def failure(case: Case, config: StallConfig, silent_for: float, settled_before: float) -> Incident | None:
    job = case.job
    if job.outcome == "completed":
        return None
    timed_out_starting = _never_started(case) and "TIME LIMIT" in job.last_words
    failed = timed_out_starting or _has_failed(case, config, settled_before)
    if not failed and not job.stalled_at:
        return None
    waits = Waits(case)
    incident = _explain(case, waits)
    if incident.cause == "rank_crashed" and not incident.culprit.ranks:
        _name_the_crashed(case, waits, incident)
    if busy := busy_gpus(case) if job.stalled_at and not job.end else []:
        incident.summary += (
            f"; {len(busy)} GPUs are {min(g.utilisation or 0 for g in busy):.0%} busy with no progress"
        )
        incident.evidence = [*incident.evidence, quote(busy[0], "busy waiting")]
    if not failed and not (incident.cause in PROOFS and incident.confidence == "proved"):
        polled = any(status.observed for _, status in case.statuses("ras"))
        there = bool(waits.behind or job.is_alive or polled or busy)
        long = job.progress.is_long(silent_for, config)
        if job.end and not incident.culprit and not (long and job.outcome == "cancelled"):
            # A job that is wrapping up is silent too.
            return job.failure if job.failure and job.failure.severity == "critical" else None
        incident.severity = "critical" if there and long else "warning"
    if not incident.victims and incident.cause != "misconfiguration":
        ranks = {case.who(noted.event).rank for noted in case.timeouts} | case.by_rank.keys()
        ranks -= {None, *incident.culprit.ranks}
        incident.victims = Suspects(sorted(rank or 0 for rank in ranks))
    incident.started_at = case.began
    return incident
