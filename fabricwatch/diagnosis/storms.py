"""A pause storm: one incident for the whole fabric, however many ports and jobs it reaches.

The NIC that sends pause without end is the origin, and those that receive it are victims. On a switch it is the
other way round: the port that receives pause from a host faces the origin.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fabricwatch.config import PauseConfig
from fabricwatch.diagnosis.evidence.ports import STORMS, Fabric, Place, Sign, at_places
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.diagnosis.hypothesis import Hypothesis
from fabricwatch.state.state import State
from fabricwatch.verdict import Evidence, Incident

MAX_STORMS = 16  # that are remembered after they ended
SIGN_LIFE = 300  # seconds for which a port that is no longer sampled still counts
AT_THE_ORIGIN = (
    "Check that host's PCIe link (lspci -vv: LnkSta) and its NIC, and drain it if it stays. Turn the switch's "
    "PFC watchdog on, so that one NIC cannot stop the others."
)
FIND_THE_ORIGIN = "Find the NIC that sends pause: give fabricwatch every node's counters, or the switches'."


class _Side(NamedTuple):
    is_origin: bool
    where: Place
    evidence: Evidence


def _sides(fabric: Fabric, signs: list[Sign], least_seconds: float) -> Iterator[_Side]:
    for sign in signs:
        on_switch, where = "switch_port" in sign.labels, fabric.place(sign)
        faces_host = not on_switch or (where.nic is not None and not fabric.is_switch(where.nic.host))
        where = where if faces_host else Place(None, where.switch_port)
        if sign.kind == "watchdog":
            if faces_host or where.switch_port not in fabric.topology.neighbours:
                yield _Side(True, where, quote(sign.shown_by, "the switch's PFC watchdog fired"))
        elif sign.until - sign.since >= least_seconds:
            sends = sign.kind == "storm_tx"
            note = f"{sign.port} {'sends' if sends else 'receives'} pause {sign.level:.0%} of the time"
            yield _Side(sends != on_switch and faces_host, where, quote(sign.shown_by, note))


def find_storm(fabric: Fabric, now: float, config: PauseConfig, goes_on: bool = False) -> Incident | None:
    """Returns the storm that the ports show now. One that ``goes_on`` needs no further proof of its length."""
    signs = [sign for sign in fabric.signs(*STORMS) if now - sign.until <= SIGN_LIFE]
    if not (sides := list(_sides(fabric, signs, 0 if goes_on else config.storm_after - 1e-6))):
        return None
    origins, victims = (
        [side for side in sides if side.is_origin],
        [side for side in sides if not side.is_origin],
    )
    culprit, paused = at_places([side.where for side in origins]), at_places([side.where for side in victims])
    paused.hosts = [host for host in paused.hosts if host not in culprit.hosts or len(paused.hosts) == 1]
    evidence = [side.evidence for side in (*origins[:2], *victims[:2])]
    if origins:
        others = (
            f", and {len(victims)} other port{'s are' if victims[1:] else ' is'} paused" if victims else ""
        )
        found = Hypothesis("pfc_storm", "proved", f"{culprit} sends pause without end{others}", evidence)
    else:
        summary = f"{paused} is paused most of the time, and the storm's origin is not in view"
        found = Hypothesis("pfc_storm", "unproven", summary, evidence)
    found.culprit, found.victims, found.next_step = (
        culprit,
        paused,
        AT_THE_ORIGIN if origins else FIND_THE_ORIGIN,
    )
    storm = found.incident()
    storm.severity = "critical" if origins else "warning"
    storm.started_at = min((sign.since for sign in signs if sign.kind != "watchdog"), default=now) or None
    return storm


def track_storm(state: State, fabric: Fabric, config: PauseConfig) -> None:
    """Opens, updates and closes the fabric's storm."""
    before = state.storm
    if not (storm := find_storm(fabric, state.now, config, goes_on=before is not None)):
        if before and state.now - state.storm_seen >= config.keep_firing_for:
            before.resolved_at, state.storm = state.storm_seen, None
            state.past_storms = [*state.past_storms[1 - MAX_STORMS :], before]
        return
    state.storm_seen = state.now
    if before and before.culprit and not storm.culprit:
        return  # its victims outlast it by a sample
    if before:
        storm.started_at, storm.harm = before.started_at, before.harm
    state.storm = storm
    state.ports.changes += not before or before.culprit != storm.culprit


def as_hypothesis(storm: Incident, effect: str) -> Hypothesis:
    """Offers the storm as the explanation of what one job suffers."""
    return Hypothesis(
        storm.cause, storm.confidence, f"{storm.summary}; {effect}", list(storm.evidence), culprit=storm.culprit,
        victims=storm.victims, next_step=storm.next_step,
    )  # fmt: skip
