"""Puts a verdict's incidents together, in the same way for saved files, a sidecar and the fleet."""

from collections.abc import Iterable, Sequence

from fabricwatch.causes import CAUSES
from fabricwatch.diagnosis.congestion import why_not_the_network
from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.roster import accused
from fabricwatch.diagnosis.harm import harm_of_stop
from fabricwatch.diagnosis.settings import quiet_faults
from fabricwatch.verdict import SEVERITIES, Incident


def job_incidents(
    case: Case, failures: Sequence[Incident], slowdowns: Iterable[Incident], with_past: bool
) -> list[Incident]:
    """Lists what stopped the job, what slows it, and its quiet set-up faults. A live view omits what is over."""
    incidents, is_current = list(failures), not case.course.ends
    for slow in slowdowns:
        if same := next(
            (f for f in failures if f.cause == slow.cause and f.culprit and f.culprit == slow.culprit), None
        ):
            same.harm = slow.harm
        elif with_past or (is_current and slow.resolved_at is None):
            incidents.append(slow)
    for main in failures[:1]:
        main.harm = harm_of_stop(case, main.harm)
    for quiet in quiet_faults(case) if with_past or is_current else ():
        if all(quiet.summary != failure.summary for failure in failures):
            incidents.append(quiet.incident())
            incidents[-1].severity = "warning"
    name_processes(case, incidents)
    for incident in incidents:
        incident.job_id, incident.ranks_seen = case.job_id, case.ranks_seen
        incident.ranks_expected = case.ranks_expected
        if CAUSES[incident.cause].may_clear_network and incident.resolved_at is None:
            incident.network = why_not_the_network(case, incident.started_at or 0, is_running=not failures)
    return incidents


def name_processes(case: Case, incidents: Iterable[Incident]) -> None:
    """Adds the culprit's processes to each incident whose detector gave only their ranks."""
    for incident in incidents:
        if incident.culprit.ranks and not incident.processes:
            incident.processes = accused(map(case.roster.of_rank, incident.culprit.ranks), incident.culprit)


def with_storms(incidents: list[Incident], storms: Iterable[Incident]) -> list[Incident]:
    """Adds the fabric's storms that no job's incident tells of already."""
    untold = [
        storm
        for storm in storms
        if not any(
            told.cause == storm.cause and (told.culprit == storm.culprit or not storm.culprit)
            for told in incidents
        )
    ]
    return in_order([*incidents, *untold])


def in_order(incidents: Iterable[Incident]) -> list[Incident]:
    """Puts the most severe first, then those that still go on."""
    return sorted(
        incidents,
        key=lambda i: (-SEVERITIES.index(i.severity), i.resolved_at is not None, CAUSES[i.cause].listed),
    )
