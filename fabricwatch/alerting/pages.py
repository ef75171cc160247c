"""When a job counts as stalled, and when an incident pages. A sidecar and the fleet's watcher share this."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from fabricwatch.config import StallConfig
from fabricwatch.diagnosis.evidence.course import Course
from fabricwatch.events import Alert
from fabricwatch.state.alerts import Alerts, Condition
from fabricwatch.state.scheduling import UNKNOWN, Scheduling
from fabricwatch.verdict import Incident, listed

PAGE = "TrainingIncident"
SETTLE = 3  # seconds that a cause and culprit must stand before they page, since ranks report one by one
AFTERMATH = 300  # for which an ended job's alerts go on, and beyond which an old log is history
SHORTEST_PAGE = 45  # for which a page stays open, so that it outlasts a scrape and Alertmanager's wait
RETENTION = 3600  # for which a live view keeps ended jobs and resolved alerts
RESEND_RESOLVED = 900  # for which Alertmanager is told again that an alert has resolved

Trouble = tuple[str, bool]  # a job's id, and whether the job is only slow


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


def page_labels(incident: Incident, job_id: str, scheduling: Scheduling = UNKNOWN) -> dict[str, str]:
    """Returns the labels of an incident's page. A storm is one page, however many jobs it hurts."""
    hosts = incident.culprit.hosts
    labels = {
        "cause": incident.cause, "reason": incident.reason, "culprit": str(incident.culprit),
        "host": hosts[0] if len(hosts) == 1 else None, "owner": incident.owner, "action": incident.action,
    }  # fmt: skip
    if job_id and incident.cause != "pfc_storm":
        labels |= {
            "job_id": job_id, "state": "slow" if incident.is_slowdown else "stopped",
            "workload": scheduling.workload, "namespace": scheduling.namespace, "user": scheduling.user,
        }  # fmt: skip
    return {name: value for name, value in labels.items() if value}


def page_conditions(
    incidents: Iterable[Incident], job_id: str, scheduling: Scheduling = UNKNOWN
) -> Iterator[Condition]:
    """Yields a page for each critical incident. A page goes far, so it leaves out the job's own words."""
    for incident in incidents:
        if incident.severity == "critical":
            notes = _annotations(incident, scheduling)
            summary = f"{notes['description']} {notes['next_step']}"
            yield Condition(
                PAGE, page_labels(incident, job_id, scheduling), summary, 1, "critical", annotations=notes
            )


def _annotations(incident: Incident, scheduling: Scheduling) -> dict[str, str]:
    pids = ", ".join(str(process.pid) for process in incident.processes)
    pods = listed(scheduling.pods_on(incident.culprit.hosts))
    particulars = [f"Reason: {incident.reason}", pods and f"pod {pods}", pids and f"pid {pids}"]
    notes = {
        "description": f"{incident.without_message().summary}. {'; '.join(filter(None, particulars))}.",
        "cause": incident.cause, "reason": incident.reason, "culprit": str(incident.culprit),
        "action": incident.action or "", "next_step": incident.next_step, "pid": pids, "pod": pods,
    }  # fmt: skip
    return {name: text for name, text in notes.items() if text}


def trouble_of(labels: Mapping[str, str]) -> Trouble:
    """Returns what a page is about, whatever explains it: one job's stop, its slowness, or the fabric's storm."""
    return labels.get("job_id", ""), labels.get("state") == "slow"


def open_pages(alerts: Alerts) -> dict[Trouble, list[dict[str, str]]]:
    """Returns the labels of the pages that are firing."""
    pages: dict[Trouble, list[dict[str, str]]] = {}
    for firing in alerts.firing.values():
        if firing.alert.name == PAGE:
            pages.setdefault(trouble_of(firing.alert.labels), []).append(firing.alert.labels)
    return pages


def under_open_pages(conditions: list[Condition], alerts: Alerts) -> list[Condition]:
    """Puts each trouble that has paged already under the labels that it paged with.

    Labels are an alert's identity, so new ones would resolve the page and wake someone a second time. What has
    been learned since goes into the summary and the annotations.
    """
    due: dict[Trouble, list[Condition]] = {}
    for condition in conditions:
        if condition.name == PAGE:
            due.setdefault(trouble_of(condition.labels), []).append(condition)
    if not due:
        return conditions
    result, pages = [condition for condition in conditions if condition.name != PAGE], open_pages(alerts)
    for trouble, current in due.items():
        opened = pages.get(trouble, [])
        unpaged = [condition for condition in current if condition.labels not in opened]
        for labels in opened:
            own = [condition for condition in current if condition.labels == labels]
            result.append(_joined(own + unpaged or current, labels))
        result += [] if opened else current
    return result


def _joined(conditions: list[Condition], labels: dict[str, str]) -> Condition:
    """Makes one page of several incidents. The first is the main one."""
    first, *others = {condition.summary: condition for condition in conditions}.values()
    more = "".join(f" Also: {other.summary}" for other in others)
    notes = {**first.annotations, "next_step": first.annotations["next_step"] + more}
    return first._replace(labels=labels, summary=first.summary + more, annotations=notes)


def to_send(alerts: Alerts, now: float) -> list[Alert]:
    """Returns what Alertmanager is told each time, so that a lost request heals itself."""
    return [alert for alert in alerts.listed() if (alert.resolved_at or now) > now - RESEND_RESOLVED]
