"""The breakdown as Prometheus metrics. All are gauges, since each belongs to a window."""

from collections.abc import Iterable, Iterator

from prometheus_client.metrics_core import Metric

from fabricwatch.breakdown.document import Breakdown, JobBreakdown
from fabricwatch.breakdown.ledger import Ledger
from fabricwatch.breakdown.summary import summarise
from fabricwatch.events import Event
from fabricwatch.state.recorder import State

MAX_JOBS = 32
MAX_OPERATIONS = 16
MAX_LABEL = 128
MAX_HELD = 20_000  # a sidecar sees few of a call's ranks, so most calls stay open
WINDOW = (60, 600)  # seconds: ten steps, within these

FAMILIES = {
    "window_seconds": "The span of the records that the other figures cover.",
    "communication_ratio": "The busiest rank's share of the step in communication.",
    "waiting_ratio": "The share of the busiest rank's collective time spent waiting for other ranks.",
    "operation_ratio": "An operation's share of the busiest rank's communication time.",
    "operation_waiting_ratio": "The share of an operation's time that the busiest rank spent waiting.",
    "operation_calls": "The busiest rank's calls in the window.",
    "operation_bytes": "The busiest rank's bytes in the window.",
    "operation_duration_seconds": "The mean, maximum and percentiles over all ranks' records in the window.",
    "operation_bus_bytes_per_second": "Bus bandwidth, waiting included.",
    "overhead_seconds": "The fixed cost of a call, by a fit over sizes.",
    "bandwidth_bytes_per_second": "The bandwidth by the same fit.",
    "outstanding_operations": "Queued and not finished, over all communicators.",
    "outstanding_bytes": "Their bytes.",
    "own_cpu_seconds": "fabricwatch's own CPU time so far.",
    "own_peak_memory_bytes": "fabricwatch's own peak memory.",
}

Sample = tuple[str, float | None, dict[str, str]]


def _samples(job: JobBreakdown) -> Iterator[Sample]:
    if job.communication and job.start is not None and job.end is not None:
        yield "window_seconds", job.end - job.start, {}
        yield "communication_ratio", job.communication.step_share, {}
        yield "waiting_ratio", job.communication.waiting_share, {}
    for row in job.operations[:MAX_OPERATIONS]:
        op = {"op": row.op[:MAX_LABEL]}
        yield "operation_ratio", row.share, op
        yield "operation_waiting_ratio", row.waiting_share, op
        yield "operation_calls", row.calls, op
        yield "operation_bytes", row.bytes, op
        yield "operation_bus_bytes_per_second", row.bus_bandwidth, op
        for statistic in ("mean", "max", "p50", "p90", "p99", "p999"):
            yield "operation_duration_seconds", getattr(row, statistic), op | {"statistic": statistic}
    # Of an operation's fits the one over most nodes comes first, and wins.
    for fit in sorted(job.fits, key=lambda fit: (-(fit.nodes or 0), -(fit.ranks or 0)))[:MAX_OPERATIONS]:
        op = {"op": (fit.op or "unknown")[:MAX_LABEL]}
        yield "overhead_seconds", fit.overhead, op
        yield "bandwidth_bytes_per_second", fit.bandwidth, op
    if job.outstanding:
        sizes = [stuck.bytes for stuck in job.outstanding]
        yield "outstanding_operations", sum(stuck.operations for stuck in job.outstanding), {}
        yield "outstanding_bytes", None if None in sizes else sum(filter(None, sizes)), {}


def metrics(breakdown: Breakdown) -> list[Metric]:
    samples: list[Sample] = [
        ("own_cpu_seconds", breakdown.cost.cpu_seconds, {}),
        ("own_peak_memory_bytes", breakdown.cost.peak_memory_bytes, {}),
    ]
    jobs = [job for job in reversed(breakdown.jobs) if job.operations or job.fits or job.outstanding]
    for job in jobs[:MAX_JOBS]:
        owner = {"job_id": job.job_id[:MAX_LABEL]}
        samples += [(family, value, owner | labels) for family, value, labels in _samples(job)]
    families = {
        name: Metric(f"fabricwatch_breakdown_{name}", text, "gauge") for name, text in FAMILIES.items()
    }
    seen = set()
    for family, value, labels in samples:
        if value is not None and (series := (family, *labels.values())) not in seen:
            seen.add(series)
            families[family].add_sample(families[family].name, labels, value)
    return [family for family in families.values() if family.samples]


class Windows:
    """For a live watch: the figures of the last whole window, so that an old maximum goes away."""

    def __init__(self, state: State) -> None:
        self._ledger, self._opened = Ledger(state, max_held=MAX_HELD), 0.0
        self.metrics: list[Metric] = []

    def add(self, events: Iterable[Event]) -> None:
        self._ledger.add(events)

    def tick(self, now: float) -> None:
        state = self._ledger.state
        step = max((job.progress.step_seconds or 0 for job in state.jobs.values() if not job.end), default=0)
        if not 0 < self._opened <= now:
            self._opened = now
        elif now - self._opened >= min(max(10 * step, WINDOW[0]), WINDOW[1]):
            self.metrics = metrics(summarise(self._ledger))
            self._ledger, self._opened = Ledger(state, max_held=MAX_HELD), now
