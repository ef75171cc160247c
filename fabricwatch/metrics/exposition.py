"""Every metric's name and type, and one scrape's samples. docs/metrics.md and fleet.md describe each."""

import io
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric

MAX_LABEL = 128
MAX_NEXT_STEP = 512  # the one label that holds sentences
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"  # the one that every scraper reads

Kind = Literal["counter", "gauge", "summary", "histogram"]
FAMILIES: dict[str, tuple[Kind, str]] = {
    "pause_frames": ("counter", "Pause frames."),
    "pause_seconds": ("counter", "Time paused."),
    "ecn_marked_packets": ("counter", "Packets with an ECN mark."),
    "ecn_observed_packets": ("counter", "All packets over the same intervals as the marked ones."),
    "rdma_received_bytes": ("counter", "RDMA traffic received."),
    "rdma_transmitted_bytes": ("counter", "RDMA traffic sent."),
    "rdma_received_packets": ("counter", "RDMA packets received."),
    "rdma_retransmissions": ("counter", "Retransmissions and timeouts, on ports in use."),
    "link_up": ("gauge", "0 while a port in use is down."),
    "link_downs": ("counter", "Times that a port in use went down."),
    "link_errors": ("counter", "Symbol, CRC and uncorrectable FEC errors, on ports in use."),
    "link_info": ("gauge", "1, with the NIC that a switch port leads to."),
    "lossless_drops": ("counter", "Packets dropped from a class that PFC protects."),
    "transmit_wait_ticks": ("counter", "InfiniBand's time waiting for credit, in the vendor's ticks."),
    "congestion_notifications": ("counter", "CNPs, FECNs and BECNs."),
    "pfc_watchdog_events": ("counter", "Times that a switch's PFC watchdog fired."),
    "pfc_watchdog_stormed": ("gauge", "1 while the PFC watchdog has a queue stopped."),
    "gpu_utilisation_ratio": ("gauge", "The share of time that a GPU ran a kernel."),
    "gpu_throttled": ("gauge", "1 for each reason that a GPU's clock is held down."),
    "switch_queue_occupancy_bytes": ("histogram", "A queue's occupancy, as sampled."),
    "collective_tail_ratio": ("gauge", "The share of transfers that are surely above their p99.9 limit."),
    "saturated": ("gauge", "1 for a hardware counter that is stuck at its maximum."),
    "switch_queue_peak_bytes": ("gauge", "A queue's latest peak."),
    "switch_queue_capacity_bytes": ("gauge", "A queue's capacity."),
    "job_ranks": ("gauge", "Ranks that this sidecar sees."),
    "job_silence_seconds": ("gauge", "Time since the last progress."),
    "job_stall_limit_seconds": ("gauge", "The silence that is a stall now."),
    "job_step_seconds": ("gauge", "Recent step time."),
    "job_step_loss_ratio": (
        "gauge",
        "The share of time lost to slow steps that no collective timing explains.",
    ),
    "drift_score": ("gauge", "The drift score, as a multiple of its threshold."),
    "incident": ("gauge", "1 for each open incident."),
    "incident_pid": ("gauge", "The process id of a rank that an incident accuses."),
    "collective_duration_seconds": ("summary", "A rank's time in one operation, waiting included."),
    "rank_communication_seconds": ("counter", "A rank's time in all operations."),
    "collective_transfer_ratio": ("gauge", "Transfer time as a multiple of its baseline."),
    "slow_collectives": ("counter", "Single collectives above the limit that their baseline sets."),
    "job_info": ("gauge", "1, with a job's host, its scheduler's names for it and its set-up."),
    "job_world_size": ("gauge", "Ranks in the job's largest communicator."),
    "job_watched_timestamp_seconds": ("gauge", "Up to when the job's signs of progress have been read."),
    "job_event_timestamp_seconds": ("gauge", "When the job started, last moved, stalled or saved."),
    "job_end_timestamp_seconds": ("gauge", "When the job ended."),
    "job_step_baseline_seconds": ("gauge", "The job's usual step time."),
    "job_alive": ("gauge", "1 while something shows that the job is still there."),
    "job_blind": ("gauge", "1 while a job's summary lacks something."),
    "rank_pid": ("gauge", "A rank's process id, with its identity and set-up."),
    "rank_gone_timestamp_seconds": ("gauge", "When a rank's process was found gone."),
    "rank_stopped_timestamp_seconds": ("gauge", "When a rank's process was found stopped."),
    "rank_calls": ("gauge", "Collectives that a rank has queued in a communicator."),
    "rank_transfers": ("gauge", "Sends or receives that a rank has queued for a peer."),
    "rank_call_order": (
        "gauge",
        "Which of a stalled rank's latest calls were of this kind, one bit for each.",
    ),
    "rank_dispute": ("gauge", "A rank's call where this node's ranks first disagreed, packed."),
    "comm_signatures": ("gauge", "Signatures of a communicator's latest calls, packed."),
    "probe_calls": ("gauge", "Calls that a stalled rank has queued, started and finished, by the probe."),
    "probe_signatures": ("gauge", "Signatures of the calls around a stalled rank's position, packed."),
    "probe_chunks": ("gauge", "Chunks that have left or arrived on a stalled rank's connection."),
    "probe_wire_ratio": ("gauge", "A slow connection's wait on the wire, as a multiple of its best."),
    "fault_timestamp_seconds": ("gauge", "When an error that the job has not outlived was logged."),
    "kernel_fault_timestamp_seconds": ("gauge", "When the kernel logged a GPU or link error."),
    "timeout_timestamp_seconds": ("gauge", "When PyTorch's watchdog gave up on a collective."),
    "timeout_waited_seconds": ("gauge", "How long it had waited."),
    "timeout_position": ("gauge", "The number of the collective that timed out."),
    "timeout_elements": ("gauge", "The size of the collective that timed out."),
    "group_enqueued": ("gauge", "Collectives queued, by PyTorch's message."),
    "group_completed": ("gauge", "Collectives completed, by PyTorch's message."),
    "verdict_timestamp_seconds": ("gauge", "When an incident in this sidecar's own view began."),
    "verdict_culprit": ("gauge", "1 for each part of that incident's culprit."),
    "nic_info": ("gauge", "1, with an RDMA device's interface and address."),
    "port_sign_timestamp_seconds": ("gauge", "Since when a port has shown a sign of trouble."),
    "port_sign_level": ("gauge", "The strength of that sign."),
    "fleet_up": ("gauge", "1 if the watcher's latest verdict had a whole answer from Prometheus."),
    "fleet_incident": ("gauge", "1 for each incident that the watcher finds."),
    "fleet_incident_pages_after_seconds": ("gauge", "The silence at which a warning about a hang pages."),
    "fleet_culprit": ("gauge", "1 for each host that such an incident names."),
    "fleet_sidecars": ("gauge", "Sidecars in and out of the watcher's view."),
    "fleet_verdict_timestamp_seconds": ("gauge", "When the watcher last judged, with its version."),
    "fleet_verdict_seconds": ("gauge", "How long the latest verdict took."),
    "build_info": ("gauge", "1, with the version and the host."),
    "last_evaluation_timestamp_seconds": ("gauge", "When the rules last ran."),
    "alerts_firing": ("gauge", "Open alerts."),
    "source_up": ("gauge", "1 if the last poll worked."),
    "blind": ("gauge", "1 while a signal is missing."),
    "lines": ("counter", "Lines read."),
    "events": ("counter", "Events."),
    "problems": ("counter", "Bad lines, failed sends and other losses."),
}


class _Shape(NamedTuple):
    """What the series of one name and one set of label names share."""

    name: str
    labels: tuple[str, ...]


class _Family(NamedTuple):
    kind: str
    text: str
    samples: dict[tuple[Any, ...], float]  # by shape and label values


class _OneFamily(NamedTuple):
    metric: Metric

    def collect(self) -> list[Metric]:
        return [self.metric]


@lru_cache(maxsize=1024)
def _shape(name: str, *labels: str) -> _Shape:
    return _Shape(name, tuple(sorted(labels)))


@lru_cache(maxsize=4096)
def _clean(name: str, label: str) -> str:
    """Makes a label's value safe to serve. One label that is not UTF-8 would fail the whole scrape."""
    return label[: MAX_NEXT_STEP if name == "next_step" else MAX_LABEL].encode(errors="replace").decode()


class Exposition:
    """One scrape's samples. A repeated series would fail the whole scrape, so the first one wins.

    A collector has over 100,000 series. The client library's objects for them cost more memory than the
    ports do, so each is kept as one tuple of shared strings, and the library gets one family at a time.
    """

    def __init__(self) -> None:
        self._families: dict[str, _Family] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(
        self, family: str, value: float, labels: Mapping[str, str | None] | None = None, part: str = ""
    ) -> None:
        kind, text = FAMILIES[family]
        name = f"fabricwatch_{family}"
        known = self._families.get(name) or self._families.setdefault(name, _Family(kind, text, {}))
        self._put(known, name + ("_total" if kind == "counter" else part), labels or {}, value)

    def include(self, metrics: Iterable[Metric]) -> None:
        for metric in metrics:
            known = self._families.setdefault(metric.name, _Family(metric.type, metric.documentation, {}))
            for sample in metric.samples:
                self._put(known, sample.name, sample.labels, sample.value)

    def _put(self, family: _Family, name: str, labels: Mapping[str, str | None], value: float) -> None:
        shape = _shape(name, *[key for key, label in labels.items() if label])
        if (series := (shape, *[_clean(key, labels[key]) for key in shape.labels])) not in family.samples:
            family.samples[series] = value
            self._count += 1

    def text(self) -> bytes:
        """Returns the series in Prometheus's text format."""
        body = io.BytesIO()
        for metric in self.collect():
            # The library holds three copies of whatever it writes at once.
            body.write(generate_latest(_OneFamily(metric)))
        return body.getvalue()

    def collect(self) -> Iterator[Metric]:
        """Yields each family as the client library's object."""
        for name, (kind, text, samples) in self._families.items():
            metric = Metric(name, text, kind)
            for (shape, *labels), value in samples.items():
                metric.add_sample(shape.name, dict(zip(shape.labels, labels, strict=True)), value)
            yield metric
