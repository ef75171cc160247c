"""Whether this node has a proved fault, by its own sidecar. NHC and node-problem-detector act on the answer.

A failed check takes a node out of service. So only proved hardware fails it, and never a job's error, a
suspicion or trouble with the check itself.
"""

import re
from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import NamedTuple

from fabricwatch.parsing.tables import Signature
from fabricwatch.top.client import Reading
from fabricwatch.verdict import listed

STUCK_AFTER = 60  # seconds since the sidecar's rules last ran
MAX_LINE = 200
_OF_THIS_NODE = ("logs", "sysfs", "scrape", "nvml")  # sources, as against those about switches
# NHC puts the line in quotes and hands it to eval.
_UNSAFE = re.compile(r"[^\w .,:/()=+@-]", re.ASCII)


class Health(IntEnum):
    """The exit statuses. 2 is a usage error, which node-problem-detector also reads as unknown."""

    OK = 0
    FAULT = 1
    UNKNOWN = 3


class Finding(NamedTuple):
    health: Health
    why: str

    def __str__(self) -> str:
        return _UNSAFE.sub("_", f"{self.health.name}: {self.why}".replace("'", ""))[:MAX_LINE]


def _faults(reading: Reading) -> Iterator[str]:
    host = reading.figures.host
    for incident in reading.report.incidents:
        # Only a proved incident keeps the action "drain".
        if incident.action == "drain" and incident.resolved_at is None and host in incident.culprit.hosts:
            devices = incident.culprit.devices if len(incident.culprit.hosts) == 1 else []
            yield " on ".join(filter(None, (incident.reason, listed(devices))))
    for alert in reading.report.alerts:
        if alert.name == "LinkDown" and alert.state == "firing" and alert.labels.get("host") == host:
            yield f"port_down on {alert.labels.get('device')}"


def _doubts(reading: Reading, signatures: Mapping[str, Signature], now: float) -> Iterator[str]:
    figures = reading.figures
    if now - figures.now > STUCK_AFTER:
        yield f"the sidecar has judged nothing for {now - figures.now:.0f} s"
    # The line may be from before a repair, since a sidecar reads a log from its start.
    for host, name in sorted(figures.kernel_faults):
        if host == figures.host and name in signatures and signatures[name].action == "drain":
            yield f"the kernel reported {name}, and no job has failed of it"
    if down := [source for source in _OF_THIS_NODE if source in figures.sources_down]:
        yield f"the sidecar cannot read {listed(down)}"


def _in_view(reading: Reading) -> list[str]:
    host = reading.figures.host
    counts = {
        "NIC port": sum(nic[0] == host for nic in reading.figures.nics),
        "job": sum(job.state in ("running", "stalled") and host in job.hosts for job in reading.report.jobs),
    }
    return [f"{count} {name}{'s' * (count > 1)}" for name, count in counts.items() if count]


def check(reading: Reading, signatures: Mapping[str, Signature], now: float) -> Finding:
    """Judges the sidecar's node. A proved fault counts even if the sidecar is blind to something else."""
    if faults := list(dict.fromkeys(_faults(reading))):
        return Finding(Health.FAULT, listed(faults))
    if doubt := next(_doubts(reading, signatures, now), None):
        return Finding(Health.UNKNOWN, doubt)
    if seen := _in_view(reading):
        return Finding(Health.OK, f"no proved fault, with {' and '.join(seen)} in view")
    return Finding(Health.UNKNOWN, "the sidecar sees no NIC and no running job of this node")
