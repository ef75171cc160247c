"""Where the network slows a job, or why it is not to blame.

Healthy fabrics have marks and errors here and there all day. So a port explains a slowdown only if it lies on the
path of the slow transfers, and its sign began with them.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import takewhile
from statistics import median_high
from typing import NamedTuple

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.patterns import Onset
from fabricwatch.diagnosis.evidence.ports import HINDRANCES, Kind, Place, Sign
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.diagnosis.evidence.roster import Who
from fabricwatch.sizes import in_words
from fabricwatch.state.ports import HEAVY_MARKING
from fabricwatch.state.topology import Nic
from fabricwatch.verdict import Evidence, listed

FULL_QUEUE = 5 * HEAVY_MARKING  # a full queue, or waiting for credit, weighs as much as this share of marks
LEAD_UP = 60  # seconds before an incident in which the network must have been quiet too
RECENT_SECONDS, RECENT_STEPS = 30, 3  # within which a port's signs must have been seen
SLACK_SECONDS, SLACK_STEPS = 6, 3  # by which a sign and a slowdown that began together can seem apart
ALIKE = 2  # a port with this fraction of the worst one's signs suffers alike
NEAR_BASELINE = 1.25
LATEST_SAMPLES = 5
_CHECKED = {
    "link_downs": "link failure",
    "pause_seconds": "pause storm",
    "ecn_marked_packets": "heavy marking",
}


class Spot(NamedTuple):
    """One link, with the signs at either end of it."""

    where: Place  # without a NIC, it is a link between switches
    signs: list[Sign]

    @property
    def weight(self) -> float:
        """How congested it is."""
        marks = max((sign.level for sign in self.signs if sign.kind == "marks"), default=0)
        return marks + FULL_QUEUE * self.shows("queue", "wait")

    @property
    def at_the_switch(self) -> "Spot":
        """The same link, with only the signs that its switch shows."""
        return Spot(self.where, [sign for sign in self.signs if "switch_port" in sign.labels])

    @property
    def queue(self) -> str | None:
        return next((sign.labels["queue"] for sign in self.signs if "queue" in sign.labels), None)

    @property
    def evidence(self) -> list[Evidence]:
        return [quote(sign.shown_by, f"{sign.port}: {describe(sign)}") for sign in self.signs]

    def shows(self, *kinds: Kind) -> bool:
        return any(sign.kind in kinds for sign in self.signs)


def describe(sign: Sign) -> str:
    return {
        "marks": f"{sign.level:.1%} of packets marked",
        "queue": f"{in_words(sign.level)} queued",
        "wait": "waits for credit to send",
        "errors": f"{sign.level:,.0f} errors a second",
        "resent": f"sends again {sign.level:,.0f} times a second",
        "gaps": f"{sign.level:,.0f} packets a second arrive out of order",
        "slower": f"runs at {sign.level:.0%} of its speed",
    }[sign.kind]


class Path:
    """The links through which some of a job's processes send."""

    def __init__(self, case: Case, whom: Iterable[Who]) -> None:
        self._case, self._whom = case, whom

    @cached_property
    def _devices(self) -> dict[str | None, set[str]]:
        """By host. None listed means that any may be in use."""
        devices: dict[str | None, set[str]] = {}
        for who in self._whom:
            devices.setdefault(who.host, set()).update(self._case.roster.devices(who.host, who.pid))
        return devices

    @cached_property
    def _leaves(self) -> set[str]:
        topology = self._case.fabric.topology
        return {
            link.switch for port, link in topology.neighbours.items() if self.passes(topology.nic_at(port))
        }

    def passes(self, nic: Nic | None) -> bool:
        if not nic or (devices := self._devices.get(nic.host)) is None:
            return False
        return not devices or not nic.device or nic.device in devices

    def place(self, sign: Sign) -> Place | None:
        """Returns where a sign is, if that may be on this path."""
        where = self._case.fabric.place(sign)
        if self.passes(where.nic):
            return where
        if "switch_port" not in sign.labels or (where.nic and not self._is_switch(where)):
            return None
        ends = {sign.labels["switch_port"].partition(":")[0], where.nic.host if where.nic else None}
        return Place(None, where.switch_port) if not self._leaves or ends & self._leaves else None

    def _is_switch(self, where: Place) -> bool:
        """Says whether a port's neighbour is a switch. One that is not watched still names its ports like one."""
        fabric = self._case.fabric
        link = fabric.topology.neighbours[where.switch_port or ""]
        if link.remote_host in self._case.roster.hosts or link.remote_host in fabric.topology.nics:
            return False
        return fabric.is_switch(link.remote_host or "") or _letters(link.remote_port or "") == _letters(
            link.port
        )

    def spots(self, kinds: tuple[Kind, ...], onset: Onset, step: float) -> list[Spot]:
        """Returns the links on the path whose signs began with a slowdown and go on, the most congested first."""
        recent = self._case.course.now - max(RECENT_SECONDS, RECENT_STEPS * step)
        slack, found = max(SLACK_SECONDS, SLACK_STEPS * step), dict[Place, Spot]()
        for sign in self._case.fabric.signs(*kinds):
            # A NIC that waits for credit is held up by congestion elsewhere.
            if sign.until < recent - sign.interval or (
                sign.kind == "wait" and "switch_port" not in sign.labels
            ):
                continue
            if onset.after - slack <= sign.since <= onset.by + slack + 2 * sign.interval and (
                where := self.place(sign)
            ):
                found.setdefault(where, Spot(where, [])).signs.append(sign)
        return sorted(found.values(), key=lambda spot: -spot.weight)


def _letters(port: str) -> str:
    return "".join(takewhile(str.isalpha, port))


def worst_congested(spots: list[Spot]) -> list[Spot]:
    """Picks where congestion arises, among the links that show it.

    A full queue towards a receiver backs up into the links between switches. But marks that only NICs see were made
    further up, and a congested link between switches is where.
    """
    between = [spot for spot in spots if not spot.where.nic]
    receivers = [spot for spot in spots if spot.where.nic]
    if between:
        receivers = [spot for spot in receivers if ALIKE * spot.at_the_switch.weight >= between[0].weight]
    spots = receivers or between
    return [spot for spot in spots if ALIKE * spot.weight >= spots[0].weight]


def worst_degraded(spots: list[Spot], by_resending: bool) -> list[Spot]:
    """Picks the faulty link, among those that lose packets or speed.

    A sender sends again whatever is lost on the way, and a receiver sees the gaps. So without errors on the link
    itself, it takes both to show that a NIC's own link loses them.
    """
    if not by_resending:
        return [spot for spot in spots if spot.shows("errors", "slower")]
    return [spot for spot in spots if spot.shows("resent") and spot.shows("gaps")] or spots


def _hindered(case: Case, recent: float) -> Iterator[Sign]:
    """Yields the signs of late on any link that the job may use, whenever they began."""
    path = Path(case, [Who(None, host) for host in case.roster.hosts])
    return (sign for sign in case.fabric.signs(*HINDRANCES) if sign.until >= recent and path.place(sign))


def why_not_the_network(case: Case, since: float, is_running: bool) -> str | None:
    """Says why the network is not to blame, if there is evidence for that and none against."""
    hosts, recent = case.roster.hosts, since - LEAD_UP
    watched = case.fabric.watched(hosts, since, recent)
    signs = case.fabric.signs("down", "wait", "storm_tx", "storm_rx")
    troubled = any(
        s.labels.get("host") in hosts and (s.until >= recent or (s.kind == "down" and s.level)) for s in signs
    )
    if troubled or watched.had_errors or any(_hindered(case, recent)):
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
