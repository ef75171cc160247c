"""A rank that computes longer than its replicas, so that they wait for it step after step."""

from collections.abc import Iterator

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.findings import Findings, Late
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.diagnosis.evidence.roster import lead, suspects
from fabricwatch.diagnosis.hypothesis import Hypothesis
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
    summary = (
        f"{culprit} computes longer than its replicas and reaches {worst.series.op} {worst.seconds * 1000:,.0f} ms "
        "late, step after step"
    )
    found = Hypothesis(
        "compute_straggler", "proved", summary, _evidence(case, worst), reason="slow_rank", culprit=culprit,
        victims=Suspects(sorted(case.roster.by_rank.keys() - set(culprit.ranks))), next_step=NEXT_STEP,
        share=worst.share,
    )  # fmt: skip
    if (gpu := case.gpu_of(case.roster.of_timed(worst.process))) and gpu.throttled:
        how = _THROTTLES.get(gpu.throttled[0], "throttled by its hardware")
        found.summary, found.reason = f"{summary}; its GPU is {how}", "gpu_throttled"
        found.evidence.append(quote(gpu, how))
    if not worst.proved:
        found.confidence, found.next_step, found.victims = "likely", TIME_THE_PIPELINE, Suspects()
        found.culprit = Suspects([], culprit.hosts if len(culprit.hosts) == 1 else [])
        found.summary = f"{culprit} are late step after step, and some may only be waiting for the others"
        found.leads = [lead(whom, "late step after step")]
    yield found


def _evidence(case: Case, late: Late) -> list[Evidence]:
    latest, who = late.series.latest(), case.roster.of_timed(late.process).who
    own = latest[late.comm_rank]
    peer = max(
        (other for rank, other in latest.items() if rank != late.comm_rank), key=lambda other: other.duration
    )
    return [
        quote(own.shown_by, f"{who}: {own.duration * 1000:,.1f} ms, the shortest, since it arrives last"),
        quote(peer.shown_by, f"a peer: {peer.duration * 1000:,.1f} ms, mostly waiting"),
    ]


def is_masked(case: Case, findings: Findings) -> bool:
    """Says whether lateness may be a slow network's: Sends and Recvs that are not timed look like work."""
    config = case.config.latency
    if case.timings.pipelined or not findings.costly_late(config):
        return False
    network_is_slow = (
        case.storm is not None
        or any(slow.series.complete and slow.share >= config.incident_share for slow in findings.slow)
        or len({fact.value for fact in case.roster.facts("network").values()}) > 1
    )
    if not network_is_slow:
        return False
    callers = [c for comm in case.communicators.values() for c in comm.callers.values() if c.has_called]
    return not callers or any(caller.sent or caller.received for caller in callers)
