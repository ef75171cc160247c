"""Slow steps across a fleet. One sidecar reads the step lines, and any node's NIC may have caused them."""

from fabricwatch.diagnosis.coincidences import MAX_COINCIDENCES, SlowSteps, coincidences
from fabricwatch.diagnosis.slow_steps import UNEXPLAINED, add_coincidences
from fabricwatch.fleet.case import FleetCase
from fabricwatch.verdict import Incident


def in_view_of_the_fleet(incident: Incident, case: FleetCase) -> Incident:
    """Adds to a sidecar's unexplained slowdown its cost, and what began with it on any node."""
    view, now, began = case.view, case.course.now, incident.started_at
    if incident.cause != UNEXPLAINED or not began:
        return incident
    share, is_rise = view.most("job_step_loss_ratio"), incident.reason == "slow_steps"
    incident.summary = (
        f"{'slow steps' if is_rise else 'spikes in the step time'} cost {share:.0%} of the time"
    )
    found = coincidences(SlowSteps(began, now, view.most("job_step_seconds"), share, is_rise), case)
    add_coincidences(incident, found[:MAX_COINCIDENCES], share, now - began, case.config.latency)
    return incident
