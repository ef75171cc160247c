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


def judge(case):
    scenario, seed, switches = case
    options = Options.random(seed)
    recording = simulate(scenario, options if switches is None else replace(options, switches=switches))
    label = recording.label
    with tempfile.TemporaryDirectory() as scratch:
        recording.write(Path(scratch, "job"))
        analysis = Analysis(Config(timezone=label["timezone"] or "UTC"))
        analysis.read([Path(scratch, "job")], lambda events: None)
        report = analysis.report()
    causes = [label["cause"]] if isinstance(label["cause"], str) else label["cause"]
    said = report.incidents[0].cause if report.incidents else "none"
    miss = None if said in causes else f"said {said}"
    for at, incident in enumerate(report.incidents):
        if not at or incident.cause != "misconfiguration" or incident.severity == "critical":
            miss = miss or wrong_culprit(label, incident, exact=not at)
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
