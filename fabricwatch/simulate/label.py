"""The right diagnosis of a recording, as far as its files prove it.

A missing rank with neither COLL lines nor dumps is ``unknown``, and congestion without counters has no culprit.

- ``cause`` is ``none`` for a healthy job, or a list if several are right. ``also`` has further faults.
- ``alerts_fire`` and ``alerts_quiet`` hold at the default thresholds. An alert in neither may do either.
- ``last_progress_at`` is given if SilentStall must fire, and ``stalled_at`` if it is also due within 10 s.
- ``timezone`` is UTC if some stamps name no zone, and ``absent_ranks`` are those whose output was left out.
"""

import math
from dataclasses import asdict
from typing import Any

from fabricwatch.simulate.scene import Scene, Truth
from fabricwatch.simulate.telemetry import Pressure

# Up to this step length a stall is promised within ten seconds.
_PROMPT_STEP = 2.0
_FULL_QUEUE = 4 << 20


def label(name: str, scene: Scene, truth: Truth) -> dict[str, Any]:
    options = scene.options
    fire, quiet = _counter_alerts(scene)
    fire, quiet = fire | truth.fire, quiet | truth.quiet
    progress = _millis(scene.output.progress) if "SilentStall" in fire else None
    stalled_at = progress if options.step_seconds <= _PROMPT_STEP else None
    if stalled_at is None:
        fire.discard("DeviationRising")  # It is judged by coming before stalled_at.
    return {
        "kind": name,
        "variant": options.variant,
        "cause": truth.cause,
        "why": truth.why,
        **_culprit(truth),
        "also": [{"cause": other.cause, **_culprit(other)} for other in truth.also],
        "step_share": truth.step_share and round(truth.step_share, 3),
        "alerts_fire": sorted(fire),
        "alerts_quiet": sorted(quiet - fire),
        "fault_at": _millis(truth.fault_at),
        "stalled_at": stalled_at,
        "last_progress_at": progress,
        "timezone": "UTC" if options.zoneless else None,
        "absent_ranks": sorted(scene.absent),
        "options": asdict(options),
    }


def _culprit(truth: Truth) -> dict[str, Any]:
    return {
        "culprit_ranks": sorted(rank.index for rank in truth.ranks),
        "culprit_hosts": sorted({host.name for host in (*truth.hosts, *(r.host for r in truth.ranks))}),
        "culprit_devices": sorted(truth.devices),
        "culprit_switch_ports": sorted(truth.switch_ports),
    }


def _counter_alerts(scene: Scene) -> tuple[set[str], set[str]]:
    """An alert near its threshold, or with too few samples, is left out of both sets."""
    options, pressures = scene.options, [*scene.fabric.pressures, *scene.fabric.uplinks.values()]
    period = options.scrape_seconds

    def seen(seconds: float) -> list[Pressure]:
        return [p for p in pressures if min(p.end, scene.until - period) - p.start >= seconds]

    sampled = seen(max(period, 2 * options.step_seconds))
    held = seen(10 + 2 * period)
    fire = {
        "PfcPauseFrames": options.nics and any(p.pause_rx or p.pause_tx for p in sampled),
        "EcnMarkingHigh": scene.fabric.peak_marked > 0.002,
        "PfcStorm": options.nics and any(p.pause_tx > 0.55 for p in held),
        "SwitchBufferHigh": options.switches and any(p.queue_bytes > _FULL_QUEUE for p in held),
    }
    quiet = {
        "PfcPauseFrames": not any(p.pause_rx or p.pause_tx for p in pressures),
        "EcnMarkingHigh": not any(p.marked for p in pressures),
        "PfcStorm": all(p.pause_rx + p.pause_tx < 0.4 for p in pressures),
        "SwitchBufferHigh": all(p.queue_bytes < _FULL_QUEUE for p in pressures),
    }
    return {name for name, holds in fire.items() if holds}, {name for name, holds in quiet.items() if holds}


def _millis(at: float | None) -> float | None:
    # Rounded down, so that an alert at that very moment is not early.
    return None if at is None else math.floor(at * 1000) / 1000
