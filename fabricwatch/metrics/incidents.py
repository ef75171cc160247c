"""An incident as series, with all that the rule for the page needs. A sidecar and the watcher share this."""

import re

from fabricwatch.alerting.pages import page_labels
from fabricwatch.events import Severity
from fabricwatch.metrics.exposition import Exposition
from fabricwatch.state.scheduling import Scheduling
from fabricwatch.verdict import Incident, listed

# A scrape adds labels of its own under these names, and they would fill the gaps in an incident's.
RENAMED = {"host": "culprit_host", "namespace": "job_namespace"}
_PID = re.compile(r"\b(pid|process) \d+", re.IGNORECASE)


def next_step_label(incident: Incident) -> str:
    """Returns the next step without its pid, which is a sample's value and never a label."""
    return _PID.sub(r"\1 PID", incident.next_step)


def incident_labels(
    incident: Incident, job_id: str, scheduling: Scheduling, severity: Severity
) -> dict[str, str]:
    labels = {
        RENAMED.get(name, name): text for name, text in page_labels(incident, job_id, scheduling).items()
    }
    return labels | {"severity": severity, "next_step": next_step_label(incident)}


def add_pids(out: Exposition, incident: Incident, job_id: str, scheduling: Scheduling) -> None:
    for process in incident.processes:
        labels = {
            "job_id": job_id, "culprit": str(incident.culprit), "culprit_host": process.host,
            "culprit_pod": listed(scheduling.pods_on([process.host])),
            "rank": None if process.rank is None else str(process.rank),
        }  # fmt: skip
        out.add("incident_pid", process.pid, labels)
