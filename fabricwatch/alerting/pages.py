"""When a job counts as stalled, and when an incident pages. A sidecar and the fleet's watcher share this."""

from collections.abc import Iterable, Iterator, Sequence

from fabricwatch.config import StallConfig
from fabricwatch.diagnosis.evidence.course import Course
from fabricwatch.events import Alert
from fabricwatch.state.alerts import Alerts, Condition
from fabricwatch.verdict import Incident

PAGE = "TrainingIncident"
SETTLE = 3  # seconds that a cause and culprit must stand before they page, since ranks report one by one
AFTERMATH = 300  # for which an ended job's alerts go on, and beyond which an old log is history
SHORTEST_PAGE = 45  # for which a page stays open, so that it outlasts a scrape and Alertmanager's wait
RETENTION = 3600  # for which a live view keeps ended jobs and resolved alerts
RESEND_RESOLVED = 900  # for which Alertmanager is told again that an alert has resolved


def has_settled(since: float, now: float) -> bool:
    return now - since >= SETTLE


def was_called_off(course: Course, config: StallConfig, known_since: float, now: float) -> bool:
    """Says whether someone has ended a job that hung, so that its alerts need not go on.

    A job that fails by itself has not been seen to, so its alerts stay for a while.
    """
    was_killed = course.outcome == "exited" and course.stalled_at and course.has_been_silent_long(config)
    if not (course.outcome == "cancelled" or was_killed):
        return False
    due = min(course.moved + config.critical_after, course.ended_at or now)
    return now >= max(known_since, due) + SHORTEST_PAGE


def stall_conditions(
    job_id: str, course: Course, failures: Sequence[Incident], limit: float | None, timed_out: bool = False
) -> Iterator[Condition]:
    """Yields ``SilentStall`` while the job is silent past its limit, or once its ranks say that they timed out."""
    if timed_out or (course.stalled_at and not course.ends):
        silence = f"no progress for {course.silent_for:,.0f} s" + (f" (limit {limit:.3g} s)" if limit else "")
        summary = silence if course.stalled_at else "ranks timed out in a collective"
        severity = failures[0].severity if failures else "warning"
        seconds = max(course.silent_for, 0)
        yield Condition("SilentStall", {"job_id": job_id}, summary, seconds, severity, course.stalled_at)


def page_labels(incident: Incident, job_id: str) -> dict[str, str]:
    """Returns the labels of an incident's page. A storm is one page, however many jobs it hurts."""
    labels = {
        "job_id": "" if incident.cause == "pfc_storm" else job_id,
        "cause": incident.cause,
        "culprit": str(incident.culprit),
        "owner": incident.owner,
    }
    return {name: value for name, value in labels.items() if value}


def page_conditions(incidents: Iterable[Incident], job_id: str) -> Iterator[Condition]:
    """Yields a page for each critical incident. A page goes far, so it leaves out the job's own words."""
    for incident in incidents:
        if incident.severity == "critical":
            summary = f"{incident.without_message().summary}. {incident.next_step}"
            yield Condition(PAGE, page_labels(incident, job_id), summary, 1, "critical")


def to_send(alerts: Alerts, now: float) -> list[Alert]:
    """Returns what Alertmanager is told each time, so that a lost request heals itself."""
    return [alert for alert in alerts.listed() if (alert.resolved_at or now) > now - RESEND_RESOLVED]
