"""The breakdown as Prometheus metrics. All are gauges, since each belongs to a window."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from prometheus_client.metrics_core import Metric

from fabricwatch.breakdown.document import Breakdown, JobBreakdown
from fabricwatch.breakdown.ledger import Ledger
from fabricwatch.breakdown.summary import job_breakdown
from fabricwatch.events import Benchmark, Event, Timing
from fabricwatch.state.state import State

MAX_JOBS = 32
MAX_OPERATIONS = 16
MAX_LABEL = 128
MAX_HELD = 8192  # a sidecar sees few of a call's ranks, so most calls stay open
WINDOW = (60, 600)  # seconds: ten steps, within these
# A window that has both ends early. Adding up 2,000 records a second would take half of a sidecar's CPU budget.
ENOUGH_RECORDS, ENOUGH_STEPS = 2000, 5  # for each rank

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


class Sample(NamedTuple):
    family: str
    value: float
    labels: dict[str, str]


def _figures(job: JobBreakdown) -> Iterator[tuple[str, float | None, dict[str, str]]]:
    """The most telling first, since a sidecar may have no room for the last."""
    if job.communication and job.start is not None and job.end is not None:
        yield "window_seconds", job.end - job.start, {}
        yield "communication_ratio", job.communication.step_share, {}
        yield "waiting_ratio", job.communication.waiting_share, {}
    if job.outstanding:
        sizes = [stuck.bytes for stuck in job.outstanding]
        yield "outstanding_operations", sum(stuck.operations for stuck in job.outstanding), {}
        yield "outstanding_bytes", None if None in sizes else sum(filter(None, sizes)), {}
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


def _of_jobs(jobs: Iterable[JobBreakdown]) -> list[Sample]:
    samples: dict[tuple[str, ...], Sample] = {}
    for job in [job for job in jobs if job.operations or job.fits or job.outstanding][::-1][:MAX_JOBS]:
        for family, value, own in _figures(job):
            if value is not None:
                labels = {"job_id": job.job_id[:MAX_LABEL]} | own
                samples.setdefault((family, *labels.values()), Sample(family, value, labels))
    return list(samples.values())


def as_families(samples: Iterable[Sample]) -> list[Metric]:
    families = {
        name: Metric(f"fabricwatch_breakdown_{name}", text, "gauge") for name, text in FAMILIES.items()
    }
    for family, value, labels in samples:
        families[family].add_sample(families[family].name, labels, value)
    return [family for family in families.values() if family.samples]


def metrics(breakdown: Breakdown) -> list[Metric]:
    cost = breakdown.cost
    own = [
        Sample("own_cpu_seconds", cost.cpu_seconds, {}),
        Sample("own_peak_memory_bytes", cost.peak_memory_bytes, {}),
    ]
    return as_families([*own, *_of_jobs(breakdown.jobs)])


class Windows:
    """For a live watch: running jobs' figures over the last whole window, so that an old maximum goes away.

    The watch's own cost is left to its ``process_*`` metrics.
    """

    def __init__(self, state: State) -> None:
        self._ledger, self._opened, self._dropped = Ledger(state, max_held=MAX_HELD), 0.0, 0
        self._records, self._full = 0, False
        self.samples: list[Sample] = []

    @property
    def metrics(self) -> list[Metric]:
        return as_families(self.samples)

    @property
    def dropped(self) -> int:
        """Records that a window wanted and could not take."""
        return self._dropped + self._ledger.dropped

    def add(self, events: Iterable[Event]) -> None:
        if not self._full:
            taken = [event for event in events if isinstance(event, (Timing, Benchmark))]
            self._records += len(taken)
            self._ledger.add(taken)

    def tick(self, now: float) -> None:
        state = self._ledger.state
        running = [job for job in state.jobs.values() if not job.end]
        step = max((job.progress.step_seconds or 0 for job in running), default=0)
        if not 0 < self._opened <= now:
            self._opened = now
        elif now - self._opened >= min(max(10 * step, WINDOW[0]), WINDOW[1]):
            # Replaced first, so that a window that trips a bug is not tried again and again.
            whole, self._dropped, self.samples = self._ledger, self.dropped, []
            self._ledger, self._opened = Ledger(state, max_held=MAX_HELD), now
            self._records, self._full = 0, False
            whole.close()
            self.samples = _of_jobs(job_breakdown(whole, job) for job in running)
        elif now - self._opened >= ENOUGH_STEPS * step:
            self._full = self._records > ENOUGH_RECORDS * sum(len(job.processes) for job in running) > 0
