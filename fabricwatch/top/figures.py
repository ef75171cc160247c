"""The figures that only the metrics have, and NIC rates from two scrapes of them."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

_OF_NICS = (
    "rdma_received_bytes_total", "rdma_transmitted_bytes_total", "pause_seconds_total", "pause_frames_total",
    "ecn_marked_packets_total", "ecn_observed_packets_total", "link_up",
)  # fmt: skip
_OTHERS = (
    "build_info",
    "fleet_verdict_timestamp_seconds",
    "last_evaluation_timestamp_seconds",
    "job_silence_seconds",
    "job_stall_limit_seconds",
    "source_up",
    "kernel_fault_timestamp_seconds",
)
_PREFIXES = tuple(f"fabricwatch_{name}" for name in (*_OF_NICS, *_OTHERS))

Nic = tuple[str, str, str]  # host, device, port
Series = tuple[str, str, str]  # name, direction, priority


@dataclass
class Figures:
    version: str = ""
    host: str = ""
    now: float = 0.0  # by the daemon's clock, when its rules last ran
    silence: dict[str, float] = field(default_factory=dict)  # by job
    limit: dict[str, float] = field(default_factory=dict)
    nics: dict[Nic, dict[Series, float]] = field(default_factory=dict)
    sources_down: set[str] = field(default_factory=set)
    kernel_faults: set[tuple[str, str]] = field(default_factory=set)  # host and signature


class NicRates(NamedTuple):
    """By the second. None is unknown."""

    nic: Nic
    down: bool
    received: float | None
    sent: float | None
    paused: float | None  # the share of time, in the worst priority
    pausing: float | None
    pause_frames: float | None
    marked: float | None  # the share of packets


def read_figures(text: str) -> Figures:
    """Raises ValueError unless the text is a daemon's metrics."""
    # Most series are of no use here, and the parser is slow.
    lines = [line for line in text.split("\n") if line.startswith(_PREFIXES) and ',switch_port="' not in line]
    figures = Figures()
    try:
        samples = [s for family in text_string_to_metric_families("\n".join(lines)) for s in family.samples]
    except IndexError:
        raise ValueError("not Prometheus text") from None
    for sample in samples:
        name, labels, value = sample.name.removeprefix("fabricwatch_"), sample.labels, sample.value
        if not 0 <= value < 1e30:
            continue
        if name == "build_info":
            figures.version, figures.host = labels.get("version", ""), labels.get("host", "")
        elif name == "fleet_verdict_timestamp_seconds":
            figures.version, figures.host, figures.now = labels.get("version", ""), "the fleet", value
        elif name == "last_evaluation_timestamp_seconds":
            figures.now = value
        elif name == "source_up":
            figures.sources_down |= set() if value else {labels.get("source", "")}
        elif name == "kernel_fault_timestamp_seconds":
            figures.kernel_faults.add((labels.get("host", ""), labels.get("signature", "")))
        elif name in _OTHERS:
            by_job = figures.silence if name == "job_silence_seconds" else figures.limit
            by_job[labels.get("job_id", "")] = value
        elif "device" in labels:
            series = figures.nics.setdefault(
                (labels.get("host", ""), labels["device"], labels.get("port", "")), {}
            )
            series[name, labels.get("direction", ""), labels.get("priority", "")] = value
    if not figures.version:
        raise ValueError("no fabricwatch_build_info")
    return figures


def nic_rates(before: Figures, after: Figures, seconds: float) -> list[NicRates]:
    """The most troubled first."""
    rates = [_rates(nic, before.nics.get(nic, {}), now, seconds) for nic, now in after.nics.items()]

    def trouble(rate: NicRates) -> tuple[object, ...]:
        # Rounded, so that rows don't change places over noise.
        pause = max(rate.paused or 0, rate.pausing or 0)
        host, device, port = rate.nic
        scale = math.ceil(math.log2(rate.marked)) if rate.marked else -math.inf
        return not rate.down, -round(pause, 2), -scale, not rate.pause_frames, host, len(device), device, port

    return sorted(rates, key=trouble)


def _rates(nic: Nic, before: dict[Series, float], after: dict[Series, float], seconds: float) -> NicRates:
    def rate(name: str, direction: str | None = None) -> float | None:
        # Priorities are paused at the same time, and "all" repeats them, so they are not summed.
        rises = [
            value - before[series]
            for series, value in after.items()
            if series[0] == name and direction in (None, series[1]) and series in before
        ]
        return max(rises) / seconds if rises and min(rises) >= 0 and seconds > 0 else None

    def share(direction: str) -> float | None:
        paused = rate("pause_seconds_total", direction)
        return None if paused is None else min(paused, 1)

    marked, packets = rate("ecn_marked_packets_total"), rate("ecn_observed_packets_total")
    return NicRates(
        nic, after.get(("link_up", "", "")) == 0, rate("rdma_received_bytes_total"),
        rate("rdma_transmitted_bytes_total"), share("rx"), share("tx"), rate("pause_frames_total"),
        min(marked / packets, 1) if marked is not None and packets else None,
    )  # fmt: skip
