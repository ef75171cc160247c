"""Scores the verdict on one simulated job against its label, for tests and benchmarks/accuracy.py."""

import tempfile
from dataclasses import replace
from pathlib import Path

from fabricwatch.config import Config
from fabricwatch.drivers.analysis import Analysis
from fabricwatch.simulate import Options, simulate

FIELDS = ("ranks", "hosts", "devices", "switch_ports")
OF_THE_FABRIC = ("network_congestion", "pfc_storm", "checkpoint_contention")
DETECTIONS = {"SilentStall", "NodeLatencyVariance", "CollectiveLatencyHigh", "PfcStorm", "TrainingIncident"}


def wrong_culprit(label, incident, exact):
    right = {name: set(label.get(f"culprit_{name}", [])) for name in FIELDS}
    # A rank may bring its host, and a NIC its ranks and its switch port.
    implied = {"hosts": len(right["ranks"]), "ranks": 2 * len(right["devices"]), "devices": 0}
    implied["switch_ports"] = len(right["devices"])
    for name in FIELDS:
        got = set(getattr(incident.culprit, name))
        if right[name] and not (got == right[name] if exact else got <= right[name]):
            return f"{name} {sorted(got)}, not {sorted(right[name])}"
        if not right[name] and label["cause"] != "misconfiguration" and len(got) > implied[name]:
            return f"accuses {name} {sorted(got)}"
    return None


def wrong_verdict(label, incidents):
    """Says how the incidents differ from a label, or None if they do not."""
    incidents = list(incidents)
    for second in label["also"]:
        if not (found := next((each for each in incidents if each.cause == second["cause"]), None)):
            return f"no {second['cause']}"
        incidents.remove(found)
        if miss := wrong_culprit(second, found, exact=True):
            return miss
    if (said := incidents[0].cause if incidents else "none") not in causes_of(label):
        return f"said {said}"
    for at, incident in enumerate(incidents):
        is_judged = not at or incident.cause != "misconfiguration" or incident.severity == "critical"
        if is_judged and (miss := wrong_culprit(label, incident, exact=not at)):
            return miss
    return None


def innocents(label, report):
    """Returns all that a report accuses and that has no part in any labelled fault."""
    faults = [label, *label["also"]]
    accused = set()
    for incident in report.incidents:
        for name in FIELDS:
            right = {each for fault in faults for each in fault[f"culprit_{name}"]}
            # A NIC brings its switch port.
            if right or name != "switch_ports" or not any(fault["culprit_devices"] for fault in faults):
                accused |= set(getattr(incident.culprit, name)) - right
    return accused


def causes_of(label):
    return [label["cause"]] if isinstance(label["cause"], str) else label["cause"]


def diagnosed(scenario, options):
    """Returns a simulated job's label, and the report on it."""
    recording = simulate(scenario, options)
    with tempfile.TemporaryDirectory() as scratch:
        recording.write(Path(scratch, "job"))
        analysis = Analysis(Config(timezone=recording.label["timezone"] or "UTC"))
        analysis.read([Path(scratch, "job")], lambda events: None)
        return recording.label, analysis.report()


def judge(case):
    scenario, seed, switches = case
    options = Options.random(seed)
    label, report = diagnosed(scenario, options if switches is None else replace(options, switches=switches))
    causes, miss = causes_of(label), wrong_verdict(label, report.incidents)
    seconds = {second["cause"] for second in label["also"]}
    said = next((incident.cause for incident in report.incidents if incident.cause not in seconds), "none")
    fired = {alert.name for alert in report.alerts}
    alerts = [f"no {name}" for name in label["alerts_fire"] if name not in fired]
    alerts += [f"false {name}" for name in label["alerts_quiet"] if name in fired]
    paged = "none" in causes and any(alert.severity == "critical" for alert in report.alerts)
    began = label["last_progress_at"] or label["fault_at"]
    times = [
        a.fired_at - began
        for a in report.alerts
        if began and a.name in DETECTIONS and (a.fired_at or 0) > began
    ]
    steps = min(times) / label["options"]["step_seconds"] if times else None
    truth = said if said in causes else causes[-1]
    seen = "with" if label["options"]["switches"] else "without"
    truth, said = (f"`{c}`" + f" {seen} switch data" * (c in OF_THE_FABRIC) for c in (truth, said))
    return truth, said, miss, paged, alerts, min(times, default=None), steps, label["variant"]
