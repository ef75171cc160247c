"""Where the network is congested, or why it is not to blame."""

from collections.abc import Iterator
from statistics import median_high
from typing import NamedTuple

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.ports import CONGESTION, Place, Sign
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.sizes import in_words
from fabricwatch.state.ports import HEAVY_MARKING
from fabricwatch.verdict import Evidence, listed

FULL_QUEUE = 5 * HEAVY_MARKING  # a full queue, or waiting for credit, weighs as much as this share of marks
LEAD_UP = 60  # seconds before an incident in which the network must have been quiet too
NEAR_BASELINE = 1.25
LATEST_SAMPLES = 5
_CHECKED = {
    "link_downs": "link failure",
    "pause_seconds": "pause storm",
    "ecn_marked_packets": "heavy marking",
}


class HotSpot(NamedTuple):
    where: Place
    queue: str | None
    weight: float
    evidence: list[Evidence]
    since: float
    lacks_credit: bool  # as InfiniBand shows congestion


def hot_spots(case: Case, recent: float) -> list[HotSpot]:
    """Returns the links towards the job's NICs with heavy marking or a full queue, the worst first.

    Light marking is how a healthy fabric works, so it points at nothing.
    """
    found: dict[Place, HotSpot] = {}
    for sign, where in _placed(case, recent):
        weight, note = _weigh(sign)
        known = found.get(where) or HotSpot(where, None, 0, [], sign.since, False)
        found[where] = HotSpot(
            where, sign.labels.get("queue") or known.queue, max(known.weight, weight),
            [*known.evidence, quote(sign.shown_by, f"{sign.port}: {note}")], min(known.since, sign.since),
            known.lacks_credit or sign.kind == "wait",
        )  # fmt: skip
    # Congestion spreads backwards from a receiver, so a link between switches only counts alone.
    spots = [spot for spot in found.values() if spot.where.nic] or list(found.values())
    return sorted(spots, key=lambda spot: -spot.weight)


def _placed(case: Case, recent: float) -> Iterator[tuple[Sign, Place]]:
    for sign in case.fabric.signs(*CONGESTION):
        # A NIC that waits for credit is held up by congestion elsewhere.
        if sign.until < recent or (sign.kind == "wait" and (recent <= 0 or "switch_port" not in sign.labels)):
            continue
        where = case.fabric.place(sign)
        if not where.nic or where.nic.host in case.roster.hosts:
            yield sign, where
        elif case.fabric.is_switch(where.nic.host):
            yield sign, Place(None, where.switch_port)


def _weigh(sign: Sign) -> tuple[float, str]:
    if sign.kind == "marks":
        return sign.level, f"{sign.level:.1%} of packets marked"
    return (
        FULL_QUEUE,
        f"{in_words(sign.level)} queued" if sign.kind == "queue" else "waits for credit to send",
    )


def why_not_the_network(case: Case, since: float, is_running: bool) -> str | None:
    """Says why the network is not to blame, if there is evidence for that and none against."""
    hosts, recent = case.roster.hosts, since - LEAD_UP
    watched = case.fabric.watched(hosts, since, recent)
    signs = case.fabric.signs("down", "wait", "storm_tx", "storm_rx")
    troubled = any(
        s.labels.get("host") in hosts and (s.until >= recent or (s.kind == "down" and s.level)) for s in signs
    )
    if troubled or watched.had_errors or hot_spots(case, recent):
        return None
    reasons = []
    across = (
        [s for s in case.timings.series if s.baseline and s.nnodes != 1 and s.complete] if is_running else []
    )
    if any(median_high(s.transfer[-LATEST_SAMPLES:]) > NEAR_BASELINE * (s.baseline or 0) for s in across):
        return None
    if across:
        reasons.append("transfer times are at their baseline")
    absent = [f"no {words}" for counter, words in _CHECKED.items() if counter in watched.counters]
    if absent and watched.hosts == hosts:
        reasons.append(f"the {watched.ports} NIC ports of its hosts show {listed(absent)}")
    return f"it isn't the network: {', and '.join(reasons)}" if reasons else None
