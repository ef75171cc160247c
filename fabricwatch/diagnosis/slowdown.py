"""Why a job is slow: one rank, the workload or the network. And what it costs."""

from collections.abc import Iterator

from msgspec import structs

from fabricwatch.alerting.latency import Findings, Late, imbalance
from fabricwatch.config import LatencyConfig
from fabricwatch.diagnosis.case import Who, gpu_of, quote, suspects
from fabricwatch.diagnosis.fabric import storm_over
from fabricwatch.diagnosis.network import Slowness, from_steps, from_transfers, network_incident
from fabricwatch.events import Gpu
from fabricwatch.state.job import Job, Slowdown
from fabricwatch.state.recorder import State
from fabricwatch.verdict import Harm, Incident, Suspects

MAX_SLOWDOWNS = 32
IMBALANCE_SHARE = 0.1
_EXPLANATIONS = {"compute_straggler", "network_congestion", "pfc_storm", "checkpoint_contention"}
# What a slowdown first looked like, and what then explains it better.
OUTRANKED_BY = {
    "workload_imbalance": _EXPLANATIONS,
    "unknown": _EXPLANATIONS,
    "network_congestion": {"pfc_storm"},
    "checkpoint_contention": {"pfc_storm", "network_congestion"},
}
_THROTTLES = {"thermal": "thermally throttled", "power_cap": "held at its power cap"}


def _who(job: Job, process: str) -> Who:
    found = job.processes[process.partition("/")[0]]
    return Who(job.rank_of(found), found.host, found.pid)


def _straggler(job: Job, state: State, late: list[Late]) -> tuple[Incident, float]:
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
    if gpu := _throttled(job, state, worst.process):
        how = [_THROTTLES.get(reason, "throttled by its hardware") for reason in gpu.throttled or ()]
        incident.summary += f"; its GPU is {how[0]}"
        evidence.append(quote(gpu, how[0]))
    if not worst.proved:
        incident.confidence = "likely"
        incident.culprit = Suspects([], culprit.hosts if len(culprit.hosts) == 1 else [])
        incident.summary = f"{culprit} are late step after step, and some may only be waiting for the others"
        incident.next_step = (
            "Record Send and Recv times too (Inspector from NCCL 2.30) to tell which is slow."
        )
    else:
        ranks = (job.rank_of(process) for process in job.processes.values())
        incident.victims = Suspects(sorted({rank for rank in ranks if rank is not None} - set(culprit.ranks)))
    return incident, worst.share


def _throttled(job: Job, state: State, process: str) -> Gpu | None:
    gpu = gpu_of(job.processes[process.partition("/")[0]], state)
    return gpu if gpu and gpu.throttled else None


def _network(job: Job, state: State, slowness: Slowness, config: LatencyConfig) -> Incident | None:
    if storm := storm_over(job, state):
        summary = f"{storm.summary}; the job is slowed {1 / (1 - slowness.share):.1f} times"
        return structs.replace(storm, summary=summary, evidence=storm.evidence + slowness.evidence)
    if incident := network_incident(job, state, slowness, config):
        return incident
    if not job.latency.series:
        return None
    next_step = (
        "If ranks are out of view, these may be waiting for them: give the Inspector records of all ranks together. "
        "Within a node, check NVLink errors and GPU clocks with nvidia-smi."
    )
    return Incident("unknown", "unproven", slowness.what, next_step, slowness.evidence)


def _was_slow(job: Job, state: State, config: LatencyConfig) -> bool:
    """Waiting times take a while to forget another cause."""
    recent = state.now - 3 * config.persist_steps * job.latency.round_length
    return any(
        s.updated > recent and s.incident.cause != "workload_imbalance" for s in job.slowdowns.values()
    )


def _may_hide_transfers(job: Job) -> bool:
    """Sends and receives that Inspector does not record look like work, the more so on a slow network."""
    members = [member for group in job.groups.values() for member in group.members.values() if member.last]
    return not job.latency.pipelined and (not members or any(m.sent or m.received for m in members))


def _network_is_slow(job: Job, state: State, findings: Findings, config: LatencyConfig) -> bool:
    return (
        storm_over(job, state) is not None
        or any(slow.series.complete and slow.share >= config.incident_share for slow in findings.slow)
        or len({p.facts["network"].value for p in job.processes.values() if "network" in p.facts}) > 1
    )


def _causes(
    job: Job, state: State, findings: Findings, config: LatencyConfig
) -> Iterator[tuple[Incident, float]]:
    late = [finding for finding in findings.late if finding.share >= config.incident_share]
    if late and _network_is_slow(job, state, findings, config) and _may_hide_transfers(job):
        if (opened := job.slowdowns.get("compute_straggler")) and not opened.critical:
            del job.slowdowns["compute_straggler"]
    elif late:
        yield _straggler(job, state, late)
    # Ranks that wait for a straggler out of view look slow to themselves.
    slow = [finding for finding in findings.slow if finding.series.complete or not late]
    slowness = (
        from_transfers(slow, config) if slow else None if job.latency.series else from_steps(job, config)
    )
    if slowness and slowness.share >= config.incident_share:
        if incident := _network(job, state, slowness, config):
            yield incident, slowness.share
    elif (
        not findings.late
        and not _was_slow(job, state, config)
        and (uneven := imbalance(job.latency, config))
        and uneven[0] >= IMBALANCE_SHARE
    ):
        share, series = uneven
        events = sorted(series.latest.values(), key=lambda event: event.duration)
        incident = Incident(
            "workload_imbalance", "likely",
            "ranks wait for each other, but no rank is slower than its replicas: the work is uneven",
            "Balance the work: pack or sort sequences by length, and even out the pipeline stages. No host is at fault.",
            [quote(events[0], "the last to arrive in one step"), quote(events[-1], "a rank that waited")],
        )  # fmt: skip
        yield incident, share


def _continued(job: Job, incident: Incident) -> Slowdown | None:
    """The slowdown that this one goes on from: the open one, or an earlier spell of the same fault."""
    if found := job.slowdowns.get(incident.cause):
        return found
    for key, slowdown in job.slowdowns.items():
        if (slowdown.incident.cause, slowdown.incident.culprit) == (incident.cause, incident.culprit):
            slowdown.heavy_since = None
            return job.slowdowns.pop(key)
    return None


def track(job: Job, state: State, findings: Findings, config: LatencyConfig) -> None:
    """Opens, updates and closes the job's slowdowns."""
    now, current, gpus = state.now, set(), job.size or len(job.processes)
    step = job.latency.round_length if job.latency.rounds else job.progress.step_seconds or 0
    sure_after = config.persist_steps * step
    for incident, share in _causes(job, state, findings, config):
        current.add(incident.cause)
        slowdown = _continued(job, incident) or Slowdown(incident, now - sure_after)
        before, since = slowdown.incident, max(slowdown.updated, now - sure_after)
        if before.culprit and not incident.culprit and incident.cause == "network_congestion":
            incident = before  # the counters recover before the timings show it
        seconds = (before.harm.seconds if before.harm else 0) + share * (now - since)
        incident.harm = Harm(round(share, 3), round(seconds, 3), round(seconds * gpus / 3600, 4))
        incident.started_at, incident.resolved_at = before.started_at or since, None
        heavy = share >= config.critical_share and incident.cause not in ("workload_imbalance", "unknown")
        slowdown.heavy_since = (slowdown.heavy_since or since) if heavy else None
        lasted = slowdown.heavy_since is not None and now - slowdown.heavy_since >= config.critical_after
        slowdown.critical |= lasted or (incident.cause == "pfc_storm" and bool(incident.culprit))
        incident.severity = "critical" if slowdown.critical else "warning"
        slowdown.incident, slowdown.updated = incident, now
        job.slowdowns[incident.cause] = slowdown
    for key, slowdown in list(job.slowdowns.items()):
        if slowdown.incident.resolved_at is not None or key in current:
            continue
        if current & OUTRANKED_BY.get(key, set()):
            del job.slowdowns[key]
        elif now - slowdown.updated >= sure_after:
            slowdown.incident.resolved_at = slowdown.updated
            job.slowdowns[f"{key}@{slowdown.updated}"] = job.slowdowns.pop(key)
    while len(job.slowdowns) > MAX_SLOWDOWNS:
        del job.slowdowns[next(key for key in job.slowdowns if "@" in key)]
