"""Pause frames, ECN marks and switch buffers.

Each stays true until a sample says otherwise, so missing data resolves nothing.
"""

from collections.abc import Iterable, Iterator

from fabricwatch.alerting.links import Surroundings, link_conditions, storm_conditions
from fabricwatch.config import Config
from fabricwatch.state.alerts import Condition
from fabricwatch.state.job import Job
from fabricwatch.state.ports import Port, Ports, buffer_limit, meter_key


def size(count: float) -> str:
    return f"{count / (1 << 20):.1f} MiB" if count >= 1 << 20 else f"{count / 1024:.0f} KiB"


def fabric_conditions(ports: Ports, jobs: Iterable[Job], now: float, config: Config) -> Iterator[Condition]:
    around = Surroundings(ports, jobs)
    for key in sorted(ports.troubled):
        port = ports.ports[key]
        conditions = [*_pauses(port, config), *_marking(port, config), *_buffer(port, config)]
        conditions += [*link_conditions(port, around, now, config), *storm_conditions(port, config)]
        for meter in port.meters.values():
            meter.unreported = 0
        if any(condition.name == "TransmitWaitHigh" for condition in conditions):
            port.waited_at = now
            ports.heat(key, now)
        yield from conditions
        if not conditions and port.full_since is None:
            ports.troubled.discard(key)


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
    ratio, marking.unreported = max(marking.unreported, marking.ratio or 0), 0.0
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
    lasted = port.buffer_seen - port.full_since >= 0.9 * config.buffer.for_
    if lasted or (not port.buffer_seen and port.full_samples >= 3):
        summary = (
            f"{port.name} holds {size(port.buffer.value)} (limit {size(buffer_limit(port.buffer, config))})"
        )
        yield Condition(
            "SwitchBufferHigh", port.labels, summary, port.buffer.value,
            since=port.buffer_seen, keep_firing_for=config.buffer.keep_firing_for,
        )  # fmt: skip
