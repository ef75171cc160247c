"""Why a job is slow: one rank, the workload or the network. And what it costs."""

from collections.abc import Iterator

from fabricwatch.config import LatencyConfig
from fabricwatch.diagnosis.case import Who, quote, suspects
from fabricwatch.report import Evidence, Harm, Incident, Suspects
from fabricwatch.rules.latency import Findings, Late, Slow, imbalance
from fabricwatch.state.job import Job, Slowdown

MAX_SLOWDOWNS = 32
IMBALANCE_SHARE = 0.1


def _who(job: Job, process: str) -> Who:
    found = job.processes[process.partition("/")[0]]
    return Who(job.rank_of(found), found.host, found.pid)


def _straggler(job: Job, late: list[Late]) -> tuple[Incident, float]:
    worst = max(late, key=lambda finding: finding.share)
    series, whom = worst.series, [_who(job, finding.process) for finding in late]
    peer = max((e for rank, e in series.latest.items() if rank != worst.comm_rank), key=lambda e: e.duration)
    own = series.latest[worst.comm_rank]
    evidence = [
        quote(
            own,
            f"{_who(job, worst.process)}: {own.duration * 1000:,.1f} ms, the shortest, since it arrives last",
        ),
        quote(peer, f"a peer: {peer.duration * 1000:,.1f} ms, mostly waiting"),
    ]
    culprit = suspects(whom)
    # Without Send and Recv times, a slow rank's pipeline neighbours look just like it.
    groups = {finding.series.first.comm_id for finding in late}
    proved = job.latency.pipelined or len(groups) == 1 or len(culprit.hosts) == 1
    summary = (
        f"{culprit} computes longer than its replicas and reaches {own.op} {worst.seconds * 1000:,.0f} ms late, "
        "step after step"
    )
    next_step = (
        "Check that GPU for throttling (nvidia-smi -q -d PERFORMANCE,CLOCK), and its host for a busy CPU or a slow "
        "data loader. If it stays slow under another rank's work, drain the host."
    )
    incident = Incident(
        "compute_straggler", "proved", summary, next_step, evidence, culprit, owner="operator"
    )
    if not proved:
        incident.confidence, incident.culprit = "likely", Suspects()
        incident.summary = f"{culprit} are late step after step, and some may only be waiting for the others"
        incident.next_step = (
            "Record Send and Recv times too (Inspector from NCCL 2.30) to tell which is slow."
        )
    else:
        ranks = (job.rank_of(process) for process in job.processes.values())
        incident.victims = Suspects(sorted({rank for rank in ranks if rank is not None} - set(culprit.ranks)))
    return incident, worst.share


def _slow_network(slow: list[Slow]) -> tuple[Incident, float]:
    shares: dict[str, float] = {}
    for finding in slow:
        shares[finding.series.first.comm_id] = shares.get(finding.series.first.comm_id, 0) + finding.share
    series, ratio, _ = max(slow, key=lambda finding: (finding.series.complete, finding.share))
    fastest = min(series.latest.values(), key=lambda event: event.duration)
    note = f"the fastest rank: {fastest.duration * 1000:,.1f} ms, against {(series.baseline or 0) * 1000:,.1f} ms before"
    evidence: list[Evidence] = [quote(fastest, note)]
    summary = f"{fastest.op} takes {ratio:.1f} times its baseline on every rank"
    if series.complete and fastest.nnodes != 1:
        incident = Incident(
            "network_congestion", "likely", f"{summary}, so the network is slow",
            "Look for ECN marks, pause frames and full queues on these hosts' ports, and for a job that started then.",
            evidence, owner="operator",
        )  # fmt: skip
    elif series.complete:
        next_step = (
            "Check that host's NVLink errors and GPU clocks: nvidia-smi nvlink -e, nvidia-smi -q -d CLOCK."
        )
        incident = Incident("unknown", "unproven", f"{summary}, within one node", next_step, evidence)
    else:
        summary = (
            f"{summary} in view, but only {len(series.members)} of {fastest.nranks} are: they may be waiting"
        )
        next_step = "Give fabricwatch the Inspector records of all ranks together."
        incident = Incident("unknown", "unproven", summary, next_step, evidence)
    return incident, min(max(shares.values()), 0.99)


def _causes(job: Job, findings: Findings, config: LatencyConfig) -> Iterator[tuple[Incident, float]]:
    late = [finding for finding in findings.late if finding.share >= config.incident_share]
    if late:
        yield _straggler(job, late)
    # Ranks that wait for a straggler out of view look slow to themselves.
    slow = [finding for finding in findings.slow if finding.series.complete or not late]
    if slow and (found := _slow_network(slow))[1] >= config.incident_share:
        yield found
    elif not findings.late and (uneven := imbalance(job.latency, config)) and uneven[0] >= IMBALANCE_SHARE:
        share, series = uneven
        events = sorted(series.latest.values(), key=lambda event: event.duration)
        incident = Incident(
            "workload_imbalance", "likely",
            "ranks wait for each other, but no rank is slower than its replicas: the work is uneven",
            "Balance the work: pack or sort sequences by length, and even out the pipeline stages. No host is at fault.",
            [quote(events[0], "the last to arrive in one step"), quote(events[-1], "a rank that waited")],
        )  # fmt: skip
        yield incident, share


def track(job: Job, findings: Findings, now: float, config: LatencyConfig) -> None:
    """Opens, updates and closes the job's slowdowns."""
    current = set()
    gpus = job.size or len(job.processes)
    for incident, share in _causes(job, findings, config):
        current.add(incident.cause)
        # It took this long to be sure.
        began = now - config.persist_steps * job.latency.round_length
        slowdown = job.slowdowns.get(incident.cause) or Slowdown(incident, began)
        before = slowdown.incident
        seconds = (before.harm.seconds if before.harm else 0) + share * min(
            now - slowdown.updated, 2 * config.persist_steps * job.latency.round_length
        )
        incident.harm = Harm(round(share, 3), round(seconds, 3), round(seconds * gpus / 3600, 4))
        incident.started_at = before.started_at or began
        heavy = share >= config.critical_share and incident.cause not in ("workload_imbalance", "unknown")
        slowdown.heavy_since = (slowdown.heavy_since or slowdown.updated) if heavy else None
        lasted = slowdown.heavy_since is not None and now - slowdown.heavy_since >= config.critical_after
        incident.severity = (
            "critical" if lasted or (before is not incident and before.severity == "critical") else "warning"
        )
        slowdown.incident, slowdown.updated = incident, now
        job.slowdowns[incident.cause] = slowdown
    for key, slowdown in list(job.slowdowns.items()):
        if slowdown.incident.resolved_at is not None or key in current:
            continue
        quiet = now - slowdown.updated >= config.persist_steps * job.latency.round_length
        # What looked like uneven work or an unknown cause has now found its explanation.
        if key in ("workload_imbalance", "unknown") and current:
            del job.slowdowns[key]
        elif quiet:
            slowdown.incident.resolved_at = slowdown.updated
            job.slowdowns[f"{key}@{slowdown.updated}"] = job.slowdowns.pop(key)
    while len(job.slowdowns) > MAX_SLOWDOWNS:
        del job.slowdowns[next(key for key in job.slowdowns if "@" in key)]
