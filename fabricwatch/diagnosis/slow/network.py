"""A job that the network slows: by congestion at a port, by its own saves, or by a storm.

Transfer times that rise on every rank show that it is the network, and the counters then say where. Without
timings, slow steps count only beside counters that say where, since much else slows a step.
"""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from fabricwatch.diagnosis.congestion import HotSpot, hot_spots
from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.course import LONGEST_SAVE
from fabricwatch.diagnosis.evidence.findings import MOSTLY, Findings, Slow
from fabricwatch.diagnosis.evidence.ports import at_places
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.diagnosis.hypothesis import Hypothesis
from fabricwatch.diagnosis.storms import as_hypothesis
from fabricwatch.events import Checkpoint
from fabricwatch.state.progress import Save
from fabricwatch.verdict import Evidence, Lead

FIND_THE_PORT = (
    "Look for ECN marks, pause frames and full queues on its hosts' NICs and switch ports: no counter in view "
    "says where."
)
ROCE = (
    "Look for incast and uneven hashing{towards}, and tune DCQCN for this cluster: marking thresholds, alpha gain "
    "and the rate timer."
)
INFINIBAND = "Turn adaptive routing on, and look for a degraded link on the path with ibdiagnet."
SAVES = "Move storage traffic off the training fabric, stagger the saves, or use GPUDirect Storage on a path of its own."
NEIGHBOURS = " Another job started then: use gang scheduling and topology-aware placement."
WIDEN = (
    "If ranks are out of view, these may be waiting for them: give the Inspector records of all ranks together. "
    "Within a node, check NVLink errors and GPU clocks with nvidia-smi."
)
SLOW_STEP = 1.15
MOST_SHARE = 0.95
RECENT_SECONDS, RECENT_STEPS = 30, 3  # within which a port's signs count
ALIKE = 3  # a port with this fraction of the worst one's signs suffers alike
MAX_ACCUSED = 4
IN_SAVES = 0.9  # the share of slow samples that must fall within saves
LONGEST_SAVE_STEPS = 50
# Another job is a suspect if it started this long after this one, and this shortly before or after it slowed.
NEWCOMER_AFTER, BEFORE_SLOWING, AFTER_SLOWING = 60, 120, 30


class Slowness(NamedTuple):
    share: float  # of the step time
    what: str
    evidence: list[Evidence]
    times: list[float]  # of the latest slow samples
    measured: bool  # on the collectives themselves, with every rank in view

    @property
    def effect(self) -> str:
        return f"the job is slowed {1 / (1 - self.share):.1f} times"


def propose(case: Case, findings: Findings) -> Iterator[Hypothesis]:
    config = case.config.latency
    # Ranks that wait for a straggler out of view look slow to themselves.
    slow = [
        finding for finding in findings.slow if finding.series.complete or not findings.costly_late(config)
    ]
    slowness = _from_transfers(case, slow) if slow else None if case.timings.teams else _from_steps(case)
    if slowness and slowness.share >= config.incident_share and (found := _explain(case, slowness)):
        found.share = slowness.share
        yield found


def _from_transfers(case: Case, slow: Sequence[Slow]) -> Slowness:
    shares: dict[str, float] = {}
    for finding in slow:
        shares[finding.series.comm] = shares.get(finding.series.comm, 0) + finding.share
    series, ratio, _ = max(
        slow, key=lambda found: (found.series.complete, found.series.nnodes != 1, found.share)
    )
    fastest, baseline = min(series.latest().values(), key=lambda each: each.duration), series.baseline or 0
    note = f"the fastest rank: {fastest.duration * 1000:,.1f} ms, against a baseline of {baseline * 1000:,.1f} ms"
    what = f"{series.op} takes {ratio:.1f} times its baseline on every rank"
    if not series.complete:
        what += f" in view ({len(series.members)} of {series.nranks})"
    elif series.nnodes == 1:
        what += " of one node"
    limit = case.config.latency.baseline_multiple * baseline
    times = [time for time, transfer in zip(series.times, series.transfer, strict=True) if transfer > limit]
    share, measured = min(max(shares.values()), MOST_SHARE), series.complete and series.nnodes != 1
    return Slowness(share, what, [quote(fastest.shown_by, note)], times, measured)


def _from_steps(case: Case) -> Slowness | None:
    steps, persist_steps = case.steps, case.config.latency.persist_steps
    if not steps.baseline or not steps.shown_by:
        return None
    recent = steps.recent[-persist_steps:]
    times = [time for time, duration in recent if duration > SLOW_STEP * steps.baseline]
    if len(times) < MOSTLY * persist_steps:
        return None
    now = median(duration for _, duration in recent)
    what = f"steps take {now:.3g} s, against a baseline of {steps.baseline:.3g} s"
    return Slowness(1 - steps.baseline / now, what, [quote(steps.shown_by, what)], times, False)


def _explain(case: Case, slowness: Slowness) -> Hypothesis | None:
    if storm := case.storm:
        found = as_hypothesis(storm, slowness.effect)
        found.evidence += slowness.evidence
        return found
    step = case.steps.seconds or case.timings.step
    spots = hot_spots(case, case.course.now - max(RECENT_SECONDS, RECENT_STEPS * step))
    # Unless the transfers prove it, marks that were there while the job ran at full speed explain nothing.
    spots = [spot for spot in spots if slowness.measured or spot.since > case.steps.learned_at]
    if not spots and not slowness.measured:
        unexplained = Hypothesis("unknown", "unproven", slowness.what, slowness.evidence, next_step=WIDEN)
        unexplained.reason = "slow_transfers"
        return unexplained if case.timings.teams else None
    evidence = slowness.evidence + [item for spot in spots[:2] for item in spot.evidence[:3]]
    if save := _save_behind(case, slowness):
        summary = f"{slowness.effect} while it saves: {slowness.what}"
        evidence = [quote(save, "the save that the slow steps fall in"), *evidence[:4]]
        return Hypothesis("checkpoint_contention", "likely", summary, evidence, next_step=SAVES)
    return _congestion(case, slowness, spots, evidence)


def _save_behind(case: Case, slowness: Slowness) -> Checkpoint | None:
    """Returns the latest save, if the slow samples fall within saves."""
    saves, step = case.course.saves, max(case.timings.step, case.steps.seconds or 0)
    times, slack = slowness.times[-2 * case.config.latency.persist_steps :], 2 * step + 1

    def end(save: Save) -> float:
        # Many trainers never say that a save has ended, so an open one needs the slowness to start with it.
        together = any(save.began - slack <= time <= save.began + 2 * slack for time in slowness.times)
        may_go_on = together or any(other.ended for other in saves)
        return save.ended or save.began + (max(LONGEST_SAVE, LONGEST_SAVE_STEPS * step) if may_go_on else 0)

    spans = [(save.began - slack, end(save) + slack) for save in saves]
    during = sum(any(start <= time <= stop for start, stop in spans) for time in times)
    return saves[-1].event if times and during >= IN_SAVES * len(times) else None


def _congestion(case: Case, slowness: Slowness, spots: list[HotSpot], evidence: list[Evidence]) -> Hypothesis:
    summary = f"{slowness.effect} by the network: {slowness.what}"
    found = Hypothesis("network_congestion", "likely", summary, evidence, next_step=FIND_THE_PORT)
    if worst := [spot for spot in spots if ALIKE * spot.weight >= spots[0].weight]:
        places = at_places([spot.where for spot in worst])
        is_placed = len(worst) <= max(1, min(MAX_ACCUSED, len(case.roster.hosts) // 2))
        towards = " towards that port" if is_placed else ""
        found.next_step = INFINIBAND if worst[0].lacks_credit else ROCE.format(towards=towards)
        if is_placed:
            found.culprit, found.reason = places, "congested_port"
            found.confidence = "proved" if slowness.measured and worst[0].where.nic else "likely"
            found.summary = f"{slowness.effect}, by congestion at {_path(case, worst[0])}: {slowness.what}"
        else:
            found.summary += f", and {len(worst)} ports are congested alike"
            found.leads = [Lead([], places.hosts, places.devices, places.switch_ports, "congested alike")]
    if newcomer := _newcomer(case, slowness.times[0]) if slowness.times else None:
        found.evidence.append(newcomer)
        found.next_step += NEIGHBOURS
    return found


def _path(case: Case, spot: HotSpot) -> str:
    """Traces a congested link from its ranks to its switch queue."""
    nic, roster = spot.where.nic, case.roster
    there = [who for who in roster.by_rank.values() if nic and nic.device and who.host == nic.host]
    ranks = sorted(who.rank or 0 for who in there if nic and nic.device in roster.devices(who.host, who.pid))
    hops = [f"rank {', '.join(map(str, ranks))}" if ranks else None, *(nic or ()), spot.where.switch_port]
    return " → ".join(filter(None, hops)) + (f", queue {spot.queue}" if spot.queue else "")


def _newcomer(case: Case, onset: float) -> Evidence | None:
    for started, evidence in case.neighbours():
        if (
            started > case.course.first_seen + NEWCOMER_AFTER
            and -BEFORE_SLOWING < started - onset < AFTER_SLOWING
        ):
            return evidence
    return None
