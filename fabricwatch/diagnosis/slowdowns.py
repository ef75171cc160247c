"""Follows a running job's slowdowns over time: when each began, what it has cost, and when it pages."""

from fabricwatch.causes import CAUSES
from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.findings import Findings
from fabricwatch.diagnosis.hypothesis import Hypothesis, detectors
from fabricwatch.diagnosis.slow.straggler import is_masked
from fabricwatch.diagnosis.slow_wires import add_slow_wires
from fabricwatch.state.job import Slowdown
from fabricwatch.verdict import Harm

MAX_SLOWDOWNS = 32
LINGERING = 3  # for this many times its proof, an earlier cause still shows in waiting times

Slowdowns = dict[str, Slowdown]  # the open ones by cause, and past ones under keys of their own


def track(slowdowns: Slowdowns, case: Case, findings: Findings) -> None:
    """Opens, updates and closes the job's slowdowns."""
    now = case.course.now
    proof_takes = case.config.latency.persist_steps * (case.timings.step or case.steps.seconds or 0)
    proposed = [
        found for propose in detectors("fabricwatch.diagnosis.slow") for found in propose(case, findings)
    ]
    for found in proposed:
        add_slow_wires(case, found)
    if (opened := slowdowns.get("compute_straggler")) and not opened.critical and is_masked(case, findings):
        del slowdowns["compute_straggler"]
    current = {found.cause for found in proposed}
    lately = {s.incident.cause for s in slowdowns.values() if s.updated > now - LINGERING * proof_takes}
    for found in proposed:
        cause = CAUSES[found.cause]
        if cause.listed and cause.outranked_by & (current | lately):
            current.discard(found.cause)
        else:
            _update(slowdowns, found, case, proof_takes)
    _close(slowdowns, current, now, proof_takes)


def _continued(slowdowns: Slowdowns, found: Hypothesis) -> Slowdown | None:
    """Returns the slowdown that this one goes on from: the open one, or an earlier spell of the same fault."""
    if opened := slowdowns.get(found.cause):
        return opened
    for key, slowdown in slowdowns.items():
        if (slowdown.incident.cause, slowdown.incident.culprit) == (found.cause, found.culprit):
            slowdown.heavy_since = None
            return slowdowns.pop(key)
    return None


def _update(slowdowns: Slowdowns, found: Hypothesis, case: Case, proof_takes: float) -> None:
    now, config, cause, incident = case.course.now, case.config.latency, CAUSES[found.cause], found.incident()
    slowdown = _continued(slowdowns, found) or Slowdown(incident, now - proof_takes)
    before, since = slowdown.incident, max(slowdown.updated, now - proof_takes)
    if found.cause == "network_congestion" and before.culprit and not incident.culprit:
        incident = before  # a port's counters recover before the timings show it
    seconds = (before.harm.seconds if before.harm else 0) + found.share * (now - since)
    gpus = case.roster.size or len(case.roster.processes)
    incident.harm = Harm(round(found.share, 3), round(seconds, 3), round(seconds * gpus / 3600, 4))
    incident.started_at, incident.resolved_at = before.started_at or since, None
    is_heavy = found.share >= config.critical_share and not cause.never_pages
    slowdown.heavy_since = (slowdown.heavy_since or since) if is_heavy else None
    has_lasted = slowdown.heavy_since is not None and now - slowdown.heavy_since >= config.critical_after
    slowdown.critical |= has_lasted or (cause.is_final and bool(incident.culprit))
    incident.severity = "critical" if slowdown.critical else "warning"
    slowdown.incident, slowdown.updated = incident, now
    slowdowns[found.cause] = slowdown


def _close(slowdowns: Slowdowns, current: set[str], now: float, proof_takes: float) -> None:
    for key, slowdown in list(slowdowns.items()):
        incident = slowdown.incident
        if incident.resolved_at is not None or incident.cause in current:
            continue
        if current & CAUSES[incident.cause].outranked_by:
            del slowdowns[key]
        elif now - slowdown.updated >= proof_takes:
            incident.resolved_at = slowdown.updated
            slowdowns[f"{key}@{slowdown.updated}"] = slowdowns.pop(key)
    past = [key for key, slowdown in slowdowns.items() if slowdown.incident.resolved_at is not None]
    for key in past[: max(0, len(slowdowns) - MAX_SLOWDOWNS)]:
        del slowdowns[key]
