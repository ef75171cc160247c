"""The engine's state as Prometheus metrics. docs/metrics.md describes each."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

from prometheus_client.metrics_core import Metric

from fabricwatch.engine import Engine
from fabricwatch.rules.latency import host_of, transfer_ratio
from fabricwatch.state.job import Job
from fabricwatch.state.ports import Port

MAX_JOB_SERIES = 5000
MAX_LABEL = 128

Kind = Literal["counter", "gauge", "summary"]
FAMILIES: dict[str, tuple[Kind, str]] = {
    "pause_frames": ("counter", "Pause frames."),
    "pause_seconds": ("counter", "Time paused."),
    "ecn_marked_packets": ("counter", "Packets with an ECN mark."),
    "ecn_observed_packets": ("counter", "All packets over the same intervals as the marked ones."),
    "rdma_received_bytes": ("counter", "RDMA traffic received."),
    "rdma_transmitted_bytes": ("counter", "RDMA traffic sent."),
    "counter_saturated": ("gauge", "1 for a hardware counter that is stuck at its maximum."),
    "switch_queue_peak_bytes": ("gauge", "A queue's latest peak."),
    "switch_queue_capacity_bytes": ("gauge", "A queue's capacity."),
    "job_ranks": ("gauge", "Ranks that this sidecar sees."),
    "job_silence_seconds": ("gauge", "Time since the last progress."),
    "job_stall_limit_seconds": ("gauge", "The silence that is a stall now."),
    "job_step_seconds": ("gauge", "Recent step time."),
    "drift_score": ("gauge", "The drift score, as a multiple of its threshold."),
    "incident": ("gauge", "1 for each open incident."),
    "collective_duration_seconds": ("summary", "A rank's time in one operation, waiting included."),
    "rank_communication_seconds": ("counter", "A rank's time in all operations."),
    "collective_transfer_ratio": ("gauge", "Transfer time as a multiple of its baseline."),
    "slow_collectives": ("counter", "Single collectives above the limit that their baseline sets."),
    "build_info": ("gauge", "1, with the version and the host."),
    "last_evaluation_timestamp_seconds": ("gauge", "When the rules last ran."),
    "alerts_firing": ("gauge", "Open alerts."),
    "source_up": ("gauge", "1 if the last poll worked."),
    "blind": ("gauge", "1 while a signal is missing."),
    "lines": ("counter", "Lines read."),
    "events": ("counter", "Events."),
    "problems": ("counter", "Bad lines, failed sends and other losses."),
}
_METERS = {
    "pause_frames": "pause_frames", "pause_seconds": "pause_seconds",
    "rx_bytes": "rdma_received_bytes", "tx_bytes": "rdma_transmitted_bytes",
}  # fmt: skip


class Exposition:
    """One scrape's samples. A repeated series would fail the whole scrape, so the first one wins."""

    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}
        self._series: set[tuple[str, ...]] = set()

    def __len__(self) -> int:
        return len(self._series)

    def add(
        self, family: str, value: float, labels: Mapping[str, str | None] | None = None, part: str = ""
    ) -> None:
        kind, text = FAMILIES[family]
        name = f"fabricwatch_{family}"
        kept = {key: label[:MAX_LABEL] for key, label in sorted((labels or {}).items()) if label}
        if (series := (family, part, *kept, *kept.values())) not in self._series:
            self._series.add(series)
            metric = self._families.get(family) or self._families.setdefault(family, Metric(name, text, kind))
            metric.add_sample(name + ("_total" if kind == "counter" else part), kept, value)

    def include(self, metrics: Iterable[Metric]) -> None:
        self._families |= {metric.name: metric for metric in metrics}

    def collect(self) -> Iterator[Metric]:
        return iter(self._families.values())


def add_engine(out: Exposition, engine: Engine) -> bool:
    """False if series had to be left out."""
    state = engine.state
    for port in state.ports.ports.values():
        # A vanished NIC has no value, which is not the same as its last one.
        if state.now - port.seen < 300:
            _add_port(out, port, engine)
    firing: dict[tuple[str, str], int] = {}
    for alert in (entry.alert for entry in state.alerts.firing.values()):
        firing[alert.name, alert.severity] = firing.get((alert.name, alert.severity), 0) + 1
    for (name, severity), count in firing.items():
        out.add("alerts_firing", count, {"name": name, "severity": severity})
    for kind, count in state.seen.items():
        out.add("events", count, {"kind": kind})
    jobs = [job for job in reversed(state.jobs.values()) if not engine.is_history(job)]
    running = [job for job in jobs if not job.end]
    ports = state.ports.ports.values()
    for signal, blind in {
        "everything": not state.seen,
        "progress": any(engine.silence(job) is None for job in running),
        "timing": any(not job.latency.ranks for job in running),
        "pause": not any(
            meter.last.name == "pause_frames" for port in ports for meter in port.meters.values()
        ),
        "ecn": not any(port.marking for port in ports),
    }.items():
        out.add("blind", blind, {"signal": signal})
    limit = len(out) + MAX_JOB_SERIES
    for job in jobs:
        for incident in engine.open_incidents(job):
            labels = {
                "cause": incident.cause,
                "severity": incident.severity,
                "culprit": str(incident.culprit),
            }
            out.add("incident", 1, {"job_id": job.id, **labels})
    for job in running:
        if len(out) < limit:
            _add_job(out, job, engine)
            _add_latency(out, job, engine, limit)
    return len(out) < limit


def _add_port(out: Exposition, port: Port, engine: Engine) -> None:
    for meter in port.meters.values():
        sample = meter.last
        if meter.saturated:
            out.add("counter_saturated", 1, port.labels | {"counter": sample.name})
        if sample.name in _METERS and not (sample.switch and sample.name.endswith("_bytes")):
            labels = {**port.labels, "direction": sample.direction, "priority": sample.priority}
            out.add(_METERS[sample.name], meter.total, labels)
    if port.marking:
        out.add("ecn_marked_packets", port.marking.marked, port.labels)
        out.add("ecn_observed_packets", port.marking.packets, port.labels)
    if port.buffer:
        out.add("switch_queue_peak_bytes", port.buffer.value, port.labels)
        if capacity := port.buffer.capacity or engine.config.buffer.capacity_bytes:
            out.add("switch_queue_capacity_bytes", capacity, port.labels)


def _add_job(out: Exposition, job: Job, engine: Engine) -> None:
    labels = {"job_id": job.id}
    out.add("job_ranks", sum(bool(process.pid) for process in job.processes.values()), labels)
    if (silence := engine.silence(job)) and not (job.progress.finishing and not job.is_alive):
        seconds = max(0.0, engine.state.now - silence.since)
        # The engine discounts silence that it could not have seen, and the rule must too.
        out.add("job_silence_seconds", seconds if job.stalled_at else min(seconds, silence.limit), labels)
        out.add("job_stall_limit_seconds", silence.limit, labels)
    if step := job.progress.step_seconds:
        out.add("job_step_seconds", step, labels)
    out.add("drift_score", 0 if job.stalled_at else job.drift.score, labels)


def _add_latency(out: Exposition, job: Job, engine: Engine, limit: int) -> None:
    latency, job_id = job.latency, job.id
    if not latency.ranks:
        return
    out.add("slow_collectives", latency.slow, {"job_id": job_id})
    ratios: dict[tuple[str, str], float] = {}
    comm_ranks: dict[tuple[str, str], int] = {}
    for series in latency.series.values():
        comm_ranks |= {(process, series.first.comm_id): rank for rank, process in series.members.items()}
        if (ratio := transfer_ratio(series, engine.config.latency)) is not None and not job.stalled_at:
            key = series.first.comm_id, series.first.op
            ratios[key] = max(ratio, ratios.get(key, 0))
    for (comm, op), ratio in ratios.items():
        if len(out) < limit:
            out.add("collective_transfer_ratio", ratio, {"job_id": job_id, "comm": comm, "op": op})
    for process, rank in latency.ranks.items():
        # Only the communicator between nodes is of use to a rule that compares nodes.
        across = [(moved, comm) for comm, moved in rank.moved.items() if (process, comm) in comm_ranks]
        across = [entry for entry in across if latency.shapes[entry[1]][1] != 1]
        if not across or len(out) >= limit:
            continue
        comm = max(across)[1]
        labels = {
            "job_id": job_id,
            "host": host_of(job, process),
            "comm": comm,
            "rank": str(comm_ranks[process, comm]),
        }
        out.add("rank_communication_seconds", rank.communication, labels)
        for stream, (seconds, calls) in rank.totals.items():
            if stream.startswith(f"{comm}/"):
                by_op = labels | {"op": stream.partition("/")[2]}
                out.add("collective_duration_seconds", seconds, by_op, "_sum")
                out.add("collective_duration_seconds", calls, by_op, "_count")
