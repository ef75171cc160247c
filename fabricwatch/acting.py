"""A diagnosis as single words and host lists, for a script to act on.

Each answer is one line. It holds no text from a log but node names, and only those that cannot be misread.
"""

from collections.abc import Iterable

from fabricwatch.hostlists import fold, is_node_name
from fabricwatch.verdict import Incident, Report


def _hosts(incidents: Iterable[Incident]) -> set[str]:
    return {host for incident in incidents for host in incident.culprit.hosts}


def _to_drain(report: Report) -> set[str]:
    return _hosts(incident for incident in report.incidents if incident.action == "drain")


def _to_exclude(report: Report) -> set[str]:
    """Returns the hosts that the next attempt should avoid. No other host cures an error that needs a fix."""
    return _to_drain(report) | _hosts(
        incident
        for incident in report.incidents
        if incident.action != "fix" and (incident.severity == "critical" or incident.resolved_at is None)
    )


def answers(report: Report, recognised: bool) -> dict[str, str]:
    """Returns the values of ``diagnose --get``, by name. The first incident speaks for the diagnosis."""
    first = next(iter(report.incidents), None)
    steps = [job.step for job in report.jobs if job.step is not None]
    return {
        "action": str(first.action) if first else "none" if recognised else "unknown",
        "severity": first.severity if first else "",
        "cause": first.cause if first else "",
        "reason": first.reason if first else "",
        "drain": fold(_to_drain(report)),
        "exclude": fold(_to_exclude(report)),
        "step": str(max(steps, default="")),
    }


def unlisted(report: Report) -> list[str]:
    """Returns the culprits that the host lists leave out, such as a peer known only by its address."""
    return sorted(host for host in _to_exclude(report) if not is_node_name(host))
