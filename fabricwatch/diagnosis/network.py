"""A job that the network slows: by congestion at a port, by its own saves, or by a storm."""

from statistics import median
from typing import NamedTuple

from fabricwatch.alerting.latency import MOSTLY, Slow
from fabricwatch.config import LatencyConfig
from fabricwatch.diagnosis.case import quote
from fabricwatch.diagnosis.fabric import HotSpot, at_places, hot_spots
from fabricwatch.events import Checkpoint
from fabricwatch.state.job import Job
from fabricwatch.state.progress import Save
from fabricwatch.state.recorder import State
from fabricwatch.verdict import Evidence, Incident

ROCE = (
    "Look for incast and uneven hashing towards that port, and tune DCQCN for this cluster: marking thresholds, "
    "alpha gain and the rate timer."
)
INFINIBAND = "Turn adaptive routing on, and look for a degraded link on the path with ibdiagnet."
SAVES = "Move storage traffic off the training fabric, stagger the saves, or use GPUDirect Storage on a path of its own."
NEIGHBOURS = " Another job started then: use gang scheduling and topology-aware placement."
SLOW_STEP = 1.15
LONGEST_SAVE = 600


class Slowness(NamedTuple):
    share: float  # of the step time
    what: str
    evidence: list[Evidence]
    times: list[float]  # of the latest slow samples
    measured: bool  # on the collectives themselves, with every rank in view


def from_transfers(slow: list[Slow], config: LatencyConfig) -> Slowness:
    shares: dict[str, float] = {}
    for finding in slow:
        shares[finding.series.first.comm_id] = shares.get(finding.series.first.comm_id, 0) + finding.share
    series, ratio, _ = max(
        slow, key=lambda found: (found.series.complete, found.series.first.nnodes != 1, found.share)
    )
    fastest, baseline = min(series.latest.values(), key=lambda event: event.duration), series.baseline or 0
    note = f"the fastest rank: {fastest.duration * 1000:,.1f} ms, against a baseline of {baseline * 1000:,.1f} ms"
    what = f"{fastest.op} takes {ratio:.1f} times its baseline on every rank"
    if not series.complete:
        what += f" in view ({len(series.members)} of {fastest.nranks})"
    elif fastest.nnodes == 1:
        what += " of one node"
    samples = zip(series.times, series.transfer, strict=True)
    times = [time for time, transfer in samples if transfer > config.baseline_multiple * baseline]
    measured = series.complete and fastest.nnodes != 1
    return Slowness(min(max(shares.values()), 0.95), what, [quote(fastest, note)], times, measured)


def from_steps(job: Job, config: LatencyConfig) -> Slowness | None:
    """Much besides the network slows a step, so this counts only beside counters that say where."""
    steps, step = job.progress.history, job.progress.last_step
    recent = steps.recent[-config.persist_steps :]
    if not steps.baseline or not step:
        return None
    times = [time for time, duration in recent if duration > SLOW_STEP * steps.baseline]
    if len(times) < MOSTLY * config.persist_steps:
        return None
    now = median(duration for _, duration in recent)
    what = f"steps take {now:.3g} s, against a baseline of {steps.baseline:.3g} s"
    return Slowness(1 - steps.baseline / now, what, [quote(step, what)], times, False)


def _save_behind(job: Job, slowness: Slowness, config: LatencyConfig) -> Checkpoint | None:
    saves, step = job.progress.saves, max(job.latency.round_length, job.progress.step_seconds or 0)
    times, slack = slowness.times[-2 * config.persist_steps :], 2 * step + 1

    def end(save: Save) -> float:
        if save.ended:
            return save.ended
        # Many trainers never say that a save has ended, so an open one needs the slowness to start with it.
        together = any(save.began - slack <= time <= save.began + 2 * slack for time in slowness.times)
        return save.began + max(LONGEST_SAVE, 50 * step) * (together or any(other.ended for other in saves))

    spans = [(save.began - slack, end(save) + slack) for save in saves]
    during = sum(any(start <= time <= stop for start, stop in spans) for time in times)
    return saves[-1].event if times and during >= 0.9 * len(times) else None


def _path(job: Job, spot: HotSpot) -> str:
    nic, ranks = spot.where.nic, []
    for process in job.processes.values() if nic and nic.device else ():
        if nic and process.host == nic.host and (rank := job.rank_of(process)) is not None:
            ranks += [rank] if nic.device in job.devices(process.host, process.pid, exact=True) else []
    hops = [
        f"rank {', '.join(map(str, sorted(ranks)))}" if ranks else None,
        *(nic or ()),
        spot.where.switch_port,
    ]
    return " → ".join(filter(None, hops)) + (f", queue {spot.queue}" if spot.queue else "")


def _newcomer(job: Job, state: State, onset: float) -> Evidence | None:
    for other in state.jobs.values():
        if (
            other is not job
            and job.first_seen + 60 < other.first_seen
            and -120 < other.first_seen - onset < 30
        ):
            for process in other.processes.values():
                if process.first:
                    return quote(process.first, f"job {other.id} started as this one slowed")
    return None


def network_incident(job: Job, state: State, slowness: Slowness, config: LatencyConfig) -> Incident | None:
    recent = state.now - max(30, 3 * (job.progress.step_seconds or job.latency.round_length))
    spots = hot_spots(job, state, recent)
    if not slowness.measured:
        # Marks that were there while the job ran at full speed explain nothing.
        spots = [spot for spot in spots if spot.since > job.progress.history.learned_at]
        if not spots:
            return None
    slowed = f"the job is slowed {1 / (1 - slowness.share):.1f} times"
    evidence = slowness.evidence + [item for spot in spots[:2] for item in spot.evidence[:3]]
    if save := _save_behind(job, slowness, config):
        summary = f"{slowed} while it saves: {slowness.what}"
        evidence.insert(0, quote(save, "the save that the slow steps fall in"))
        return Incident("checkpoint_contention", "likely", summary, SAVES, evidence[:5], owner="operator")
    incident = Incident(
        "network_congestion", "likely", f"{slowed} by the network: {slowness.what}",
        "Look for ECN marks, pause frames and full queues on its hosts' NICs and switch ports: no counter in view "
        "says where.",
        evidence, owner="operator",
    )  # fmt: skip
    worst = [spot for spot in spots if 3 * spot.weight >= spots[0].weight]
    if worst:
        waits = any("credit" in item.note for item in worst[0].evidence)
        incident.next_step = INFINIBAND if waits else ROCE
    if worst and len(worst) <= max(1, min(4, len(job.hosts) // 2)):
        incident.culprit = at_places([spot.where for spot in worst])
        incident.confidence = "proved" if slowness.measured and worst[0].where.nic else "likely"
        incident.summary = f"{slowed}, by congestion at {_path(job, worst[0])}: {slowness.what}"
    elif worst:
        incident.summary += f", and {len(worst)} ports are congested alike"
        incident.next_step = incident.next_step.replace(" towards that port", "")
    if slowness.times and (newcomer := _newcomer(job, state, slowness.times[0])):
        evidence.append(newcomer)
        incident.next_step += NEIGHBOURS
    return incident
