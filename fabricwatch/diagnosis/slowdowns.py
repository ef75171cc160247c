"""Follows a running job's slowdowns over time: when each began, what it has cost, and when it pages."""

from fabricwatch.causes import CAUSES
from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.findings import Findings
from fabricwatch.diagnosis.hypothesis import Hypothesis, detectors
from fabricwatch.diagnosis.slow.straggler import is_masked
from fabricwatch.diagnosis.slow_wires import add_slow_wires
from fabricwatch.diagnosis.step_growth import losses
from fabricwatch.state.job import Slowdown
from fabricwatch.verdict import Harm

MAX_SLOWDOWNS = 32
LINGERING = 3  # for this many times its proof, an earlier cause still shows in waiting times
# Parts of the share for an incident. Step times measure a loss to a point or two, and an estimate errs upwards.
MEASURED, ESTIMATED, GOING_ON = 0.7, 0.9, 0.5
LONGEST_STEP = 3  # times the usual
MAIN_PART = 1 / 3  # of what all of a job's faults cost, from which one pages for them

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
    usual = _price(proposed, slowdowns, case)
    proposed = [found for found in proposed if found.share > 0]
    total = sum(found.share for found in proposed if not CAUSES[found.cause].never_pages)
    current = {found.cause for found in proposed}
    lately = {s.incident.cause for s in slowdowns.values() if s.updated > now - LINGERING * proof_takes}
    for found in proposed:
        cause = CAUSES[found.cause]
        if cause.listed and cause.outranked_by & (current | lately):
            current.discard(found.cause)
        else:
            is_heavy = total >= case.config.latency.critical_share and found.share >= MAIN_PART * total
            _update(slowdowns, found, case, proof_takes, is_heavy and not cause.never_pages)
            slowdowns[found.cause].usual_step = usual.get(found.cause)
    _close(slowdowns, current, now, proof_takes)


def _price(proposed: list[Hypothesis], slowdowns: Slowdowns, case: Case) -> dict[str, float | None]:
    """Gives each estimated fault its share of the step, or none if that is too little for an incident.

    Returns the step time before each.
    """
    costs = {found.cause: found.cost for found in proposed if found.cost}
    lost = losses(costs, {cause: slowdown.usual_step for cause, slowdown in slowdowns.items()}, case)
    for found in proposed:
        if found.cost:
            loss = lost[found.cause]
            # Without step lines the measure is rough, and counts only for a fault that has a place too.
            rough = max(loss.share, found.cost.estimate) if found.culprit else found.cost.estimate
            share, part = (loss.share, MEASURED) if loss.is_exact else (rough, ESTIMATED)
            least = case.config.latency.incident_share * (GOING_ON if found.cause in slowdowns else part)
            found.share = loss.share if share >= least else 0.0
    return {cause: loss.usual_step for cause, loss in lost.items()}


def _continued(slowdowns: Slowdowns, found: Hypothesis) -> Slowdown | None:
    """Returns the slowdown that this one goes on from: the open one, or an earlier spell of the same fault."""
    opened = slowdowns.get(found.cause)
    if opened and (opened.incident.culprit or not found.culprit):
        return opened
    for key, slowdown in slowdowns.items():
        if (slowdown.incident.cause, slowdown.incident.culprit) == (found.cause, found.culprit):
            slowdown.heavy_since = None
            return slowdowns.pop(key)
    return opened


def _update(slowdowns: Slowdowns, found: Hypothesis, case: Case, proof_takes: float, is_heavy: bool) -> None:
    now, config, incident = case.course.now, case.config.latency, found.incident()
    slowdown = _continued(slowdowns, found) or Slowdown(incident, now - proof_takes)
    before, since = slowdown.incident, max(slowdown.updated, now - proof_takes)
    if not before.started_at and found.cost and found.cost.onset.is_known:
        since = min(found.cost.onset.by, now)
    # A port's counters recover before the timings show it, and slight evidence against a rank comes and goes.
    if before.culprit and not incident.culprit:
        incident = before
    # A save or an evaluation between two steps is no part of the loss.
    running = (
        min(now - since, LONGEST_STEP * proof_takes / config.persist_steps) if before.harm else now - since
    )
    seconds = (before.harm.seconds if before.harm else 0) + found.share * running
    gpus = case.roster.size or len(case.roster.processes)
    incident.harm = Harm(round(found.share, 3), round(seconds, 3), round(seconds * gpus / 3600, 4))
    incident.started_at, incident.resolved_at, incident.is_slowdown = before.started_at or since, None, True
    slowdown.heavy_since = (slowdown.heavy_since or since) if is_heavy else None
    has_lasted = slowdown.heavy_since is not None and now - slowdown.heavy_since >= config.critical_after
    slowdown.critical |= has_lasted or (found.cause == "pfc_storm" and bool(incident.culprit))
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
