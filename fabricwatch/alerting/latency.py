"""The alerts on a job's speed: a node that is late, slow transfers, a heavier tail, slow steps, and drift."""

from collections.abc import Callable, Iterator

from fabricwatch.diagnosis.evidence.findings import Findings
from fabricwatch.state.alerts import Condition
from fabricwatch.state.job import Job


def host_of(job: Job, process: str) -> str:
    """Returns the node of a process that the timings name."""
    host = job.timed(process).host or ""
    return (host in job.placements and job.placements[host].node) or host


def latency_conditions(job: Job, findings: Findings) -> Iterator[Condition]:
    yield from _late_nodes(job.id, findings, lambda process: host_of(job, process))
    for series in findings.tails:
        if tail := series.tail:
            share, baseline = tail.above / tail.count, (tail.baseline or 0) * 1000
            summary = f"{share:.2%} of {series.op} transfers are well above the baseline's p99.9 of {baseline:,.2f} ms"
            yield Condition("TailLatencyShift", {"job_id": job.id, "op": series.op}, summary, share)
    for series, ratio, baseline, _, _, by_siblings in findings.slow:
        summary = (
            f"{series.op} of {series.bytes:,} bytes takes {ratio:.1f} times "
            f"{'a sibling rail, at' if by_siblings else 'its baseline of'} {baseline * 1000:,.2f} ms on its fastest rank"
        )
        if not series.complete:
            summary += f" (ranks seen: {series.in_view}; this may be waiting)"
        yield Condition("CollectiveLatencyHigh", {"job_id": job.id, "op": series.op}, summary, ratio)
    for incident in job.step_times.incidents:
        yield Condition(
            "StepTimeHigh",
            {"job_id": job.id},
            incident.summary,
            incident.harm.step_share if incident.harm else 0,
        )
    if (score := job.drift.score) > 1:
        yield Condition("DeviationRising", {"job_id": job.id}, job.drift.reason(), score, "info")


def _late_nodes(job_id: str, findings: Findings, host: Callable[[str], str]) -> Iterator[Condition]:
    for late in sorted(findings.late, key=lambda finding: -finding.share):
        series, own = late.series, host(late.process)
        if late.proved and late.departs and any(host(peer) != own for peer in series.members.values()):
            departure = late.seconds / (late.seconds + max(series.transfer[-1], 1e-9))
            summary = (
                f"{own} arrives {late.seconds * 1000:,.1f} ms after its peers in {series.op} of communicator "
                f"{series.comm}, and they wait for it"
            )
            yield Condition("NodeLatencyVariance", {"job_id": job_id, "host": own}, summary, departure)
