"""A rank that computes longer than its replicas, so that they wait for it: step after step, or in bursts."""

from collections.abc import Iterator

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.findings import Findings
from fabricwatch.diagnosis.evidence.lateness import Late
from fabricwatch.diagnosis.evidence.layout import Layout
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.diagnosis.evidence.roster import lead, suspects
from fabricwatch.diagnosis.hypothesis import Hypothesis
from fabricwatch.diagnosis.step_growth import Cost
from fabricwatch.verdict import Evidence, Suspects

NEXT_STEP = (
    "Check that GPU for throttling (nvidia-smi -q -d PERFORMANCE,CLOCK), and its host for a busy CPU or a slow "
    "data loader. If it stays slow under another rank's work, drain the host."
)
TIME_THE_PIPELINE = "Record Send and Recv times too (Inspector from NCCL 2.30) to tell which is slow."
_THROTTLES = {"thermal": "thermally throttled", "power_cap": "held at its power cap"}


def propose(case: Case, findings: Findings) -> Iterator[Hypothesis]:
    late = findings.costly_late(case.config.latency)
    if not late or is_masked(case, findings):
        return
    worst = max(late, key=lambda finding: finding.share)
    whom = [case.roster.of_timed(finding.process).who for finding in late]
    culprit = suspects(whom)
    does = (
        "computes longer than its replicas and reaches"
        if len(late) == 1
        else "compute longer than their replicas and reach"
    )
    when = "step after step" if worst.duty == 1 else f"in bursts that cover {worst.duty:.0%} of the steps"
    summary = f"{culprit} {does} {worst.series.op} {worst.seconds * 1000:,.0f} ms late, {when}"
    found = Hypothesis(
        "compute_straggler", "proved", summary, _evidence(case, worst), reason="slow_rank", culprit=culprit,
        victims=Suspects(sorted(case.roster.by_rank.keys() - set(culprit.ranks))), next_step=NEXT_STEP,
        cost=Cost(worst.share, worst.ceiling, worst.onset, worst.periods if worst.duty < 1 else ()),
    )  # fmt: skip
    if (gpu := case.gpu_of(case.roster.of_timed(worst.process))) and gpu.throttled:
        how = _THROTTLES.get(gpu.throttled[0], "throttled by its hardware")
        found.summary, found.reason = f"{summary}; its GPU is {how}", "gpu_throttled"
        found.evidence.append(quote(gpu, how))
    if not worst.proved:
        found.confidence, found.next_step, found.victims = "likely", TIME_THE_PIPELINE, Suspects()
        found.culprit = Suspects()
        found.summary = f"{culprit} are late {when}, and some may only be waiting for the others"
        found.leads = [lead(whom, f"late {when}")]
    yield found


def _evidence(case: Case, late: Late) -> list[Evidence]:
    latest, who = late.series.latest(), case.roster.of_timed(late.process).who
    peer = max(
        (rank for rank in latest if rank != late.comm_rank),
        key=lambda rank: latest[rank].duration,
        default=None,
    )
    note = f"{who}, whose time is {late.seconds * 1000:,.1f} ms shorter than its peers' when it arrives last"
    quoted = (
        (latest.get(late.comm_rank), note),
        (latest.get(-1 if peer is None else peer), "a peer, whose time includes the wait"),
    )
    return [quote(record.shown_by, words) for record, words in quoted if record]


def is_masked(case: Case, findings: Findings) -> bool:
    """Says whether lateness may be a slow network's: Sends and Recvs that are not timed look like work."""
    config = case.config.latency
    if case.timings.pipelined or not (late := findings.costly_late(config)) or late[0].in_optimizer:
        return False
    network_is_slow = (
        case.storm is not None
        or any(slow.series.complete and slow.series.nnodes != 1 for slow in findings.slow)
        or len({fact.value for fact in case.roster.facts("network").values()}) > 1
    )
    if not network_is_slow:
        return False
    callers = (caller for comm in case.communicators.values() for caller in comm.callers.values())
    return Layout(case.timings).hides_waits or any(caller.sent or caller.received for caller in callers)
