"""What began at the moment when a job's steps became slow.

Step lines say when, and never where. A sign that began then is a lead. It proves the place only if it is of a kind
that slows a job by itself, is on the job's own GPU or NIC, and lasts as long as the slow steps do.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.ports import DEGRADED, at_places
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.diagnosis.evidence.roster import lead
from fabricwatch.state.step_times import Coincidence, SlowSpell
from fabricwatch.verdict import Lead

LEAST_SLACK, SLACK_STEPS = 30, 3  # by which two clocks, and a sample and a step, may be apart
FAINT_SHARE, FAINT_SLACK_STEPS = 0.2, 10  # noise blurs the first step of a smaller rise
LEAD_UP = 120  # seconds that a fault may take to show in the steps
MAX_COINCIDENCES = 16
_THROTTLES = {
    "thermal": "thermally throttled",
    "power_brake": "throttled by its power brake",
    "hardware": "throttled by its hardware",
    "power_cap": "held at its power cap",
}
# What each sign says, and the reason that it can prove. The peers of a bad link resend packets too.
_LINKS = {
    "slower": ("fell in speed", "link_speed"),
    "errors": ("began to receive damaged packets", "link_errors"),
    "resent": ("began to send packets again", None),
    "gaps": ("began to miss packets", None),
}


class SlowSteps(NamedTuple):
    """When steps were slow, and how slow."""

    began: float
    until: float
    step: float  # the seconds of one
    share: float
    is_rise: bool  # and not spikes, which have no clear beginning
    blur: float = 0.0  # the seconds that the first slow line covers


class _Onset:
    def __init__(self, slow: SlowSteps, job_began: float) -> None:
        self._slow, steps = slow, FAINT_SLACK_STEPS if slow.share < FAINT_SHARE else SLACK_STEPS
        self._slack = max(LEAST_SLACK, steps * slow.step) + slow.blur
        # What was there from the job's start did not slow it later.
        self._earliest = max(slow.began - LEAD_UP - self._slack, job_began + LEAST_SLACK)

    def is_near(self, time: float) -> bool:
        return self._earliest <= time <= self._slow.began + self._slack

    def is_matched_by(self, since: float, until: float) -> bool:
        """Says whether a sign came with the slow steps, and has lasted as they have."""
        slow, slack = self._slow, self._slack
        return slow.is_rise and abs(since - slow.began) <= slack and until >= slow.until - slack


def coincidences(slow: SlowSteps, case: Case) -> list[Coincidence]:
    onset = _Onset(slow, case.course.first_seen)
    return [*_throttled_gpus(case, onset), *_degraded_links(case, onset), *_newcomers(case, onset)]


def note_coincidences(spell: SlowSpell, case: Case) -> None:
    """Brings up to date what began with a spell. A sign that has since passed stays, as a lead."""
    if not (first := spell.first).time:
        return
    slow = SlowSteps(
        spell.began,
        spell.last.time,
        first.seconds,
        spell.share,
        spell.kind == "rise",
        first.time - spell.began,
    )
    found = coincidences(slow, case)
    current = [each.lead for each in found]
    past = [Coincidence(old.lead, old.evidence) for old in spell.coincidences if old.lead not in current]
    spell.coincidences = sorted([*found, *past], key=lambda each: not each.proves)[:MAX_COINCIDENCES]


def _throttled_gpus(case: Case, onset: _Onset) -> Iterator[Coincidence]:
    roster = case.roster
    owners = {
        (gpu.host, gpu.index): process.who
        for process in (roster.processes.values() if case.fabric.topology.throttling else ())
        if (gpu := case.gpu_of(process))
    }
    for throttling in case.fabric.topology.throttling.values():
        gpu = throttling.sample
        who = owners.get((gpu.host, gpu.index))
        # Without NCCL's lines, nothing says which GPUs are the job's.
        if not (throttling.since and gpu.throttled and onset.is_near(throttling.since)) or (
            owners and not who
        ):
            continue
        if roster.hosts and gpu.host not in roster.hosts:
            continue
        why = f"{gpu.host} GPU {gpu.index} began to be {_THROTTLES.get(gpu.throttled[0], 'throttled')}"
        named = lead([who], why) if who else Lead(hosts=[gpu.host or ""], why=why)
        # Healthy GPUs reach their power cap under load.
        is_proof = (
            who and gpu.throttled != ["power_cap"] and onset.is_matched_by(throttling.since, throttling.until)
        )
        yield Coincidence(named, quote(gpu, why), "gpu_throttled" if is_proof else None)


def _degraded_links(case: Case, onset: _Onset) -> Iterator[Coincidence]:
    roster = case.roster
    for sign in case.fabric.signs(*DEGRADED):
        if not onset.is_near(sign.since):
            continue
        place = case.fabric.place(sign)
        nic, named = place.nic, at_places([place])
        if nic and roster.hosts and nic.host not in roster.hosts and not case.fabric.is_switch(nic.host):
            continue
        used = (
            {name for merged in roster.devices(nic.host, None) for name in merged.split("+")} if nic else ()
        )
        if nic and used and nic.device and nic.device not in used:
            continue
        words, reason = _LINKS[sign.kind]
        why = f"{sign.port} {words}"
        is_proof = (
            used and named.devices and roster.spans_nodes and onset.is_matched_by(sign.since, sign.until)
        )
        yield Coincidence(
            Lead([], named.hosts, named.devices, named.switch_ports, why), quote(sign.shown_by, why),
            reason if is_proof else None,
        )  # fmt: skip


def _newcomers(case: Case, onset: _Onset) -> Iterator[Coincidence]:
    for started, evidence in case.neighbours():
        if onset.is_near(started):
            why = "another job started, and may share the network, the storage or a host"
            yield Coincidence(Lead(why=why), evidence)
