"""A job that the network slows: by a faulty link, congestion at a port, its own saves, or a storm.

Transfer times that rise on every rank show that it is the network, and the counters then say where. A small rise,
or slow steps without timings, count only beside counters that say where, since much else slows a step.
"""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from fabricwatch.diagnosis.congestion import Path, Spot, describe, worst_congested, worst_degraded
from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.course import LONGEST_SAVE
from fabricwatch.diagnosis.evidence.findings import NOTICEABLE, RISING_SAMPLES, Findings, Slow
from fabricwatch.diagnosis.evidence.layout import Layout
from fabricwatch.diagnosis.evidence.patterns import MOSTLY, Onset, rise
from fabricwatch.diagnosis.evidence.ports import CONGESTION, DEGRADED, at_places
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.diagnosis.evidence.roster import Who
from fabricwatch.diagnosis.hypothesis import Hypothesis
from fabricwatch.diagnosis.step_growth import Cost
from fabricwatch.diagnosis.storms import as_hypothesis
from fabricwatch.events import Checkpoint
from fabricwatch.state.progress import Save
from fabricwatch.state.topology import Nic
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
UPLINK = "Spread the flows over that switch's other uplinks: check its ECMP hashing, and raise NCCL_IB_QPS_PER_CONNECTION."
SHARED = " They probably share an uplink: the switches' counters would name it."
MEND_THE_LINK = (
    "Reseat or replace that link's cable and optics (mlxlink -d DEVICE -m -c), and keep the host drained until it "
    "is clean."
)
SLOW_STEP = 1.15
MOST_SHARE = 0.95
CEILING = 4  # times the extra transfer time; Sends and Recvs are slowed too, and are no part of that
MAX_ACCUSED = 4
COMPARABLE = 3  # an operation with this fraction of another's transfer time is large too
TELLING_MARKS = 0.04
IN_SAVES = 0.9  # the share of slow samples that must fall within saves
LONGEST_SAVE_STEPS = 50
# Another job is a suspect if it started this long after this one, and this shortly before or after it slowed.
NEWCOMER_AFTER, BEFORE_SLOWING, AFTER_SLOWING = 60, 120, 30


class Slowness(NamedTuple):
    cost: Cost
    what: str
    evidence: list[Evidence]
    times: list[float]  # of the latest slow samples
    path: Path
    step: float
    measured: bool  # on the collectives themselves, with every rank in view
    is_clear: bool  # it is worth telling even if no counter says where


def propose(case: Case, findings: Findings) -> Iterator[Hypothesis]:
    config = case.config.latency
    # Ranks that wait for a straggler out of view look slow to themselves.
    slow = [f for f in findings.slower if len(f.series.members) > 1 or not findings.costly_late(config)]
    if not case.timings.teams:
        if (slowness := _from_steps(case)) and (found := _explain(case, slowness)):
            yield found
        return
    if slow and all(_is_waiting(case, finding) for finding in slow):
        # With experts, some group or other is always being waited for.
        if (slowness := _from_transfers(case, slow)).is_clear and not Layout(case.timings).has_experts:
            yield _unplaced(slowness)
        return
    if slow and (faulty := _faulty_link(case, _from_transfers(case, slow), by_resending=False)):
        yield faulty
        # Another rail can be slow for a reason of its own.
        slow = [f for f in slow if f.is_high and not _passes(case, f, faulty)]
    if slow and (found := _explain(case, _from_transfers(case, slow))):
        yield found


def _is_waiting(case: Case, slow: Slow) -> bool:
    """Says whether the ranks in view only wait for others. A slow network would slow all their large operations."""
    series = slow.series
    return (
        not series.complete
        and not slow.by_siblings
        and any(
            other.comm == series.comm
            and other.baseline
            and slow.baseline < COMPARABLE * other.baseline
            and max(other.transfer[-RISING_SAMPLES:]) < NOTICEABLE * other.baseline
            for other in case.timings.series
        )
    )


def _unplaced(slowness: Slowness) -> Hypothesis:
    return Hypothesis(
        "unknown", "unproven", slowness.what, slowness.evidence, reason="slow_transfers", next_step=WIDEN, cost=slowness.cost
    )  # fmt: skip


def _whom(case: Case, slow: Sequence[Slow]) -> list[Who]:
    return [case.roster.of_timed(name).who for name in {n for f in slow for n in f.series.members.values()}]


def _passes(case: Case, slow: Slow, faulty: Hypothesis) -> bool:
    """Says whether slow transfers may pass a faulty link."""
    path, culprit = Path(case, _whom(case, [slow])), faulty.culprit
    nics = [Nic(host, device) for host in culprit.hosts for device in culprit.devices or [""]]
    return not nics or any(map(path.passes, nics))


def _from_transfers(case: Case, slow: Sequence[Slow]) -> Slowness:
    steps, shares = case.config.latency.persist_steps, dict[str, float]()
    for finding in slow:
        extra = (median(finding.series.transfer[-steps:]) - finding.baseline) * finding.series.rate
        shares[finding.series.comm] = shares.get(finding.series.comm, 0) + extra
    worst = max(slow, key=lambda f: (f.series.nnodes != 1, shares[f.series.comm], f.series.complete, f.ratio))
    series, baseline, share = worst.series, worst.baseline, min(shares[worst.series.comm], MOST_SHARE)
    # A communicator that is only a little slower does not lengthen the path.
    slow = [finding for finding in slow if CEILING * shares[finding.series.comm] >= share]
    onset = min((f.onset for f in slow if f.series.comm == series.comm), key=lambda onset: onset.by)
    fastest = min(series.latest().values(), key=lambda each: each.duration)
    against = "a sibling's" if worst.by_siblings else "a baseline of"
    note = f"the fastest rank: {fastest.duration * 1000:,.1f} ms, against {against} {baseline * 1000:,.1f} ms"
    usual = "as long as in a sibling communicator," if worst.by_siblings else "its baseline"
    what = f"{series.op} takes {worst.ratio:.1f} times {usual} on every rank"
    if not series.complete:
        what += f" in view ({series.in_view})"
    elif series.nnodes == 1:
        what += " of one node"
    limit = baseline * (1 + worst.ratio) / 2
    times = [time for time, transfer in zip(series.times, series.transfer, strict=True) if transfer > limit]
    return Slowness(
        Cost(share, min(CEILING * share, MOST_SHARE), onset), what, [quote(fastest.shown_by, note)], times,
        Path(case, _whom(case, [f for f in slow if f.series.nnodes != 1] or slow)), case.steps.seconds or case.timings.step,
        measured=series.complete and series.nnodes != 1, is_clear=any(finding.is_high for finding in slow),
    )  # fmt: skip


def _from_steps(case: Case) -> Slowness | None:
    steps, persist_steps = case.steps, case.config.latency.persist_steps
    if not steps.baseline or not steps.shown_by:
        return None
    recent, limit = steps.recent[-persist_steps:], SLOW_STEP * steps.baseline
    times = [time for time, duration in recent if duration > limit]
    if len(times) < MOSTLY * persist_steps:
        return None
    now, (_, onset) = median(duration for _, duration in recent), rise(list(steps.recent), limit)
    what, share = (
        f"steps take {now:.3g} s, against a baseline of {steps.baseline:.3g} s",
        1 - steps.baseline / now,
    )
    # Signs that were there while the job ran at full speed explain nothing.
    cost = Cost(share, share, Onset(max(onset.after, steps.learned_at), onset.by))
    path = Path(case, [Who(None, host) for host in case.roster.hosts])
    return Slowness(
        cost, what, [quote(steps.shown_by, what)], times, path, now, measured=False, is_clear=False
    )


def _explain(case: Case, slowness: Slowness) -> Hypothesis | None:
    if found := _cause_of(case, slowness):
        found.cost = slowness.cost
    return found


def _cause_of(case: Case, slowness: Slowness) -> Hypothesis | None:
    if storm := case.storm:
        found = as_hypothesis(storm, f"it slows the job: {slowness.what}")
        found.evidence += slowness.evidence
        return found
    spots = worst_congested(slowness.path.spots(CONGESTION, slowness.cost.onset, slowness.step))
    # Healthy fabrics mark a few packets in a hundred, which is too little to explain what is itself in doubt.
    spots = [spot for spot in spots if slowness.is_clear or spot.weight >= TELLING_MARKS]
    if not spots and case.timings.teams and (lossy := _faulty_link(case, slowness, by_resending=True)):
        return lossy
    if not spots and not slowness.is_clear:
        return None
    evidence = slowness.evidence + [item for spot in spots[:2] for item in spot.evidence[:3]]
    if save := _save_behind(case, slowness):
        evidence = [quote(save, "the save that the slow steps fall in"), *evidence[:4]]
        summary = f"the job is slowed while it saves: {slowness.what}"
        return Hypothesis("checkpoint_contention", "likely", summary, evidence, next_step=SAVES)
    if spots or slowness.measured:
        return _congestion(case, slowness, spots, evidence)
    return _unplaced(slowness)


def _faulty_link(case: Case, slowness: Slowness, by_resending: bool) -> Hypothesis | None:
    spots = worst_degraded(slowness.path.spots(DEGRADED, slowness.cost.onset, slowness.step), by_resending)
    if not spots:
        return None
    places, sign = (
        at_places([spot.where for spot in spots]),
        min(spots[0].signs, key=lambda s: DEGRADED.index(s.kind)),
    )
    evidence = slowness.evidence + [item for spot in spots[:2] for item in spot.evidence[:3]]
    summary = f"the job is slowed, and links on its path lose packets or speed: {slowness.what}"
    found = Hypothesis(
        "link_fault", "unproven", summary, evidence, reason="link_slower" if sign.kind == "slower" else "link_lossy",
        next_step=MEND_THE_LINK, action="investigate", cost=slowness.cost,
    )  # fmt: skip
    if len(spots) > 1 or (by_resending and not spots[0].shows("resent")):
        found.leads = [Lead([], places.hosts, places.devices, places.switch_ports, "losing packets or speed")]
        return found
    found.summary = (
        f"the job is slowed by the link {_path(case, spots[0])} ({describe(sign)}): {slowness.what}"
    )
    is_proved = slowness.measured and not by_resending
    found.culprit, found.confidence = places, "proved" if is_proved else "likely"
    found.action = "drain" if is_proved and places.hosts else "investigate"
    return found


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


def _congestion(case: Case, slowness: Slowness, spots: list[Spot], evidence: list[Evidence]) -> Hypothesis:
    summary = f"the job is slowed by the network: {slowness.what}"
    found = Hypothesis("network_congestion", "likely", summary, evidence, next_step=FIND_THE_PORT)
    if spots:
        places, worst = at_places([spot.where for spot in spots]), spots[0]
        # A NIC counts the marks of every switch on the way, so several hosts with marks show no one place.
        is_placed = len(spots) == 1 or (
            len(spots) <= min(MAX_ACCUSED, len(case.roster.hosts) // 2)
            and (len(places.hosts) == 1 or all(spot.at_the_switch.signs for spot in spots))
        )
        found.next_step = (
            INFINIBAND if worst.shows("wait") else ROCE.format(towards=" towards that port" * is_placed)
        )
        if is_placed:
            is_uplink = not worst.where.nic and worst.where.switch_port in case.fabric.topology.neighbours
            found.culprit, found.reason = places, "congested_uplink" if is_uplink else "congested_port"
            found.confidence = "proved" if slowness.measured and (worst.where.nic or is_uplink) else "likely"
            place = "the uplink " * is_uplink + _path(case, worst)
            found.summary = f"the job is slowed by congestion at {place}: {slowness.what}"
            found.next_step = UPLINK if is_uplink and not worst.shows("wait") else found.next_step
        else:
            found.summary += f", and {len(spots)} ports are congested alike"
            found.leads = [Lead([], places.hosts, places.devices, places.switch_ports, "congested alike")]
            found.next_step += SHARED * (not any(spot.at_the_switch.signs for spot in spots))
    if newcomer := _newcomer(case, slowness.times[0]) if slowness.times else None:
        found.evidence.append(newcomer)
        found.next_step += NEIGHBOURS
    return found


def _path(case: Case, spot: Spot) -> str:
    """Traces a link from its ranks to its switch queue."""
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
