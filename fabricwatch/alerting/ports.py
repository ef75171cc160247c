"""Pause frames, ECN marks and switch buffers.

Each stays true until a sample says otherwise, so missing data resolves nothing.
"""

from collections.abc import Iterator

from fabricwatch.alerting.links import Surroundings, link_conditions, storm_conditions
from fabricwatch.config import Config
from fabricwatch.sizes import in_words
from fabricwatch.state.alerts import Condition
from fabricwatch.state.ports import Port, buffer_limit, meter_key

NEARLY = 0.9
UNDATED_SAMPLES = 3


def port_conditions(port: Port, around: Surroundings, now: float, config: Config) -> list[Condition]:
    """Returns every condition that holds for one port."""
    conditions = [*_pauses(port, config), *_marking(port, config), *_buffer(port, config)]
    return [*conditions, *link_conditions(port, around, now, config), *storm_conditions(port, config)]


def _pauses(port: Port, config: Config) -> Iterator[Condition]:
    for meter in port.meters.values():
        sample = meter.last
        frames = max(meter.unreported, meter.increase)
        if sample.name != "pause_frames" or not frames:
            continue
        labels = port.labels | {"direction": sample.direction or "", "priority": sample.priority or ""}
        verb = "sent" if sample.direction == "tx" else "received"
        summary = f"{port.name} {verb} {frames:,.0f} pause frames"
        summary += f" on priority {sample.priority}" if (sample.priority or "").isdigit() else ""
        summary += f" in {meter.interval:.3g} s" if meter.interval else ""
        paused = port.meters.get(meter_key("pause_seconds", sample.direction, sample.priority))
        if paused and paused.interval:
            summary += f", paused {min(1, paused.increase / paused.interval):.2%} of the time"
        yield Condition(
            "PfcPauseFrames", {name: value for name, value in labels.items() if value}, summary, frames,
            since=meter.rose_at, keep_firing_for=config.pause.keep_firing_for,
        )  # fmt: skip


def _marking(port: Port, config: Config) -> Iterator[Condition]:
    if not (marking := port.marking):
        return
    ratio = max(marking.unreported, marking.ratio or 0)
    if ratio > config.ecn.ratio:
        summary = f"{port.name}: {ratio:.2%} of packets carry an ECN mark (limit {config.ecn.ratio:.2%})"
        since = marking.anchor.time if marking.anchor else None
        yield Condition(
            "EcnMarkingHigh",
            port.labels,
            summary,
            ratio,
            since=since,
            keep_firing_for=config.ecn.keep_firing_for,
        )


def _buffer(port: Port, config: Config) -> Iterator[Condition]:
    if not port.buffer or port.full_since is None:
        return
    # Samples come a little early or late, and without times only their number is known.
    lasted = port.buffer_seen - port.full_since >= NEARLY * config.buffer.for_
    if lasted or (not port.buffer_seen and port.full_samples >= UNDATED_SAMPLES):
        summary = f"{port.name} holds {in_words(port.buffer.value)} (limit {in_words(buffer_limit(port.buffer, config))})"
        yield Condition(
            "SwitchBufferHigh", port.labels, summary, port.buffer.value,
            since=port.buffer_seen, keep_firing_for=config.buffer.keep_firing_for,
        )  # fmt: skip
