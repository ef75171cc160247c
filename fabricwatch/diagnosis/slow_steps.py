"""The slowdowns that a trainer's step lines show, where no collective timing explains them."""

import math
from collections.abc import Iterable, Sequence

from msgspec import structs

from fabricwatch.causes import CAUSES
from fabricwatch.config import LatencyConfig
from fabricwatch.diagnosis.coincidences import note_coincidences
from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.layout import Layout
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.state.step_times import Coincidence, SlowSpell, StepTimes
from fabricwatch.verdict import Harm, Incident, Suspects

UNEXPLAINED = "unexplained_slowdown"
# Spells that have passed are worth telling if they cost this share of the run, or this many seconds.
LEAST_PAST_SHARE, LEAST_PAST_SECONDS = 0.02, 300
ROUTING = 0.25  # of the step time
ASK_THE_JOB = "Ask whether the job's data or settings changed at that step. "
TIME_THE_COLLECTIVES = (
    "Load the Inspector plugin or record a profiler trace, and read the NIC and GPU counters, to tell a slow rank "
    "from the network."
)
ALL_RANKS_ALIKE = "The timings in view single out no rank or link: check the data loader and its storage."
SPIKES = "Look for work that the log does not announce: saves, evaluation, garbage collection, a data loader that runs dry. "
# For each reason that a sign can prove: the cause, and the next step.
_PROVED = {
    "gpu_throttled": (
        "compute_straggler",
        "Check that GPU's cooling and power (nvidia-smi -q -d PERFORMANCE,TEMPERATURE). If it stays throttled, "
        "drain the host.",
    ),
    "link_speed": (
        "link_fault",
        "Check that port's cable and transceiver, and its switch port: the link has trained down.",
    ),
    "link_errors": (
        "link_fault",
        "Clean or replace that port's cable and transceiver, and check its switch port.",
    ),
}


def step_slowdowns(
    times: StepTimes, case: Case, others: Iterable[Incident], with_past: bool
) -> list[Incident]:
    """Returns an incident for each fault, however many spells it had. ``others`` are those that timings show."""
    explaining = [other for other in others if other.cause in CAUSES[UNEXPLAINED].outranked_by]
    incidents = []
    for series in times.leading():
        faults: dict[tuple[str, str], list[SlowSpell]] = {}
        for spell in series.spells:
            if spell.is_open:
                note_coincidences(spell, case)
            if not any(_explains(other, spell) for other in explaining):
                faults.setdefault((spell.kind, str(_culprit(_proofs(spell.coincidences)))), []).append(
                    series.up_to_date(spell)
                )
        for spells in faults.values():
            lost = sum(spell.lost for spell in spells)
            is_costly = lost >= min(LEAST_PAST_SECONDS, LEAST_PAST_SHARE * series.seconds)
            if _is_routing(spells, case):
                continue
            if (spells[-1].is_open and times.is_running(series)) or (
                with_past and (is_costly or spells[-1].is_open)
            ):
                incidents.append(_incident(spells, case))
    return incidents


def _is_routing(spells: list[SlowSpell], case: Case) -> bool:
    """Says whether a rise is within what a job with experts goes through, as one or another becomes popular."""
    is_small = all(
        spell.kind == "rise" and spell.share < ROUTING and not _proofs(spell.coincidences) for spell in spells
    )
    return is_small and Layout(case.timings).has_experts


def _explains(other: Incident, spell: SlowSpell) -> bool:
    """Says whether another slowdown goes on with this spell, or covered most of it."""
    if not spell.first.time or (spell.is_open and other.resolved_at is None):
        return True
    start, end = max(spell.began, other.started_at or 0), min(spell.last.time, other.resolved_at or math.inf)
    return end - start >= (0 if spell.kind == "spikes" else (spell.last.time - spell.began) / 3)


def _proofs(found: Sequence[Coincidence]) -> list[Coincidence]:
    """Returns the signs that prove a place. Those on several hosts at once point at something else."""
    proofs = [each for each in found if each.proves]
    places = {(_PROVED[each.proves or ""][0], *each.lead.hosts) for each in proofs}
    return proofs if len(places) == 1 else []


def _culprit(proofs: Sequence[Coincidence]) -> Suspects:
    leads = [proof.lead for proof in proofs]
    return Suspects(
        sorted({rank for lead in leads for rank in lead.ranks}),
        sorted({host for lead in leads for host in lead.hosts}),
        sorted({device for lead in leads for device in lead.devices}),
        sorted({port for lead in leads for port in lead.switch_ports}),
    )


def _incident(spells: list[SlowSpell], case: Case) -> Incident:
    main = spells[-1] if spells[-1].is_open else max(spells, key=lambda spell: spell.lost)
    lost, seconds = sum(spell.lost for spell in spells), sum(spell.seconds for spell in spells)
    summary = _summary(main) + (f"; it happened {len(spells)} times" if spells[1:] else "")
    is_rise = main.kind == "rise"
    evidence = [
        quote(main.usual.line, f"a usual step: {main.usual.seconds:.3g} s"),
        quote(
            main.first.line, f"the first {'slow step' if is_rise else 'spike'}: {main.first.seconds:.3g} s"
        ),
        quote(main.last.line, f"the latest: {main.last.seconds:.3g} s"),
    ]
    advice = (ASK_THE_JOB if is_rise else SPIKES) + (
        ALL_RANKS_ALIKE if case.timings.series else TIME_THE_COLLECTIVES
    )
    incident = Incident(
        UNEXPLAINED, "unproven", summary, advice, evidence, severity="warning", is_slowdown=True,
        started_at=spells[0].began or None, resolved_at=None if main.is_open else spells[-1].last.time or None,
        harm=Harm(round(lost / seconds, 3), round(lost, 3), round(lost * (case.ranks_expected or case.ranks_seen) / 3600, 4)),
        reason="slow_steps" if is_rise else "step_spikes",
    )  # fmt: skip
    add_coincidences(incident, main.coincidences, main.share, main.seconds, case.config.latency)
    return incident


def add_coincidences(
    incident: Incident, found: Sequence[Coincidence], share: float, lasted: float, config: LatencyConfig
) -> None:
    """Adds what began with an unexplained slowdown: as its culprit if that is proved, and else as leads."""
    proofs = _proofs(found)
    incident.evidence += [each.evidence for each in found]
    incident.leads = [
        structs.replace(each.lead, why=f"at that moment, {each.lead.why}")
        for each in found
        if each not in proofs
    ]
    if not proofs:
        return
    incident.reason = proofs[0].proves or ""
    incident.cause, incident.next_step = _PROVED[incident.reason]
    incident.culprit, incident.confidence, incident.owner = _culprit(proofs), "proved", "operator"
    incident.summary += f". At that moment, {proofs[0].lead.why}"
    if share >= config.critical_share and lasted >= config.critical_after:
        incident.severity = "critical"


def _summary(spell: SlowSpell) -> str:
    first, last = spell.first.line.step, spell.last.line.step
    when = (
        ""
        if first is None
        else f"since step {first}, "
        if spell.is_open
        else f"from step {first} to {last}, "
    )
    if spell.kind == "spikes":
        return (
            f"{when}{spell.count:,} spikes cost {spell.share:.0%} of the time: each adds about "
            f"{spell.lost / spell.count:.3g} s, where a step takes {spell.usual.seconds:.3g} s"
        )
    now, expected = (
        spell.seconds / spell.count,
        (spell.seconds - spell.lost) / spell.count or spell.usual.seconds,
    )
    is_scaled = not math.isclose(expected, spell.usual.seconds, rel_tol=0.01)
    return (
        f"{when}steps {'take' if spell.is_open else 'took'} {now:.3g} s, {now / expected:.2f} times the usual "
        f"{expected:.3g} s{' for that much work' * is_scaled}"
    )
