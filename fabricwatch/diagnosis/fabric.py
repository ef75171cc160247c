"""What the counters say about where a network fault is: a storm's origin, a congested port, or nowhere."""

from collections.abc import Iterator
from typing import NamedTuple

from fabricwatch.alerting.links import ERRORS
from fabricwatch.alerting.ports import size
from fabricwatch.config import Config
from fabricwatch.diagnosis.case import quote
from fabricwatch.state.job import Job
from fabricwatch.state.ports import HEAVY_MARKING, Port
from fabricwatch.state.recorder import State
from fabricwatch.state.topology import Nic
from fabricwatch.verdict import Evidence, Incident, Suspects, listed

MAX_STORMS = 16
STORM_NEXT_STEP = (
    "Check that host's PCIe link (lspci -vv: LnkSta) and its NIC, and drain it if it stays. Turn the switch's "
    "PFC watchdog on, so that one NIC cannot stop the others."
)


class Place(NamedTuple):
    nic: Nic | None
    switch_port: str | None


def place(port: Port, state: State) -> Place:
    """Both ends of a port's link, as far as they are known."""
    topology, labels = state.topology, port.labels
    if switch_port := labels.get("switch_port"):
        return Place(topology.nic_at(switch_port), switch_port)
    if not (host := labels.get("host")):
        return Place(None, None)
    device = topology.device(host, labels.get("device")) or labels.get("device")
    return Place(Nic(host, device), topology.switch_port_of(host, device))


def at_places(places: list[Place]) -> Suspects:
    nics = [p.nic for p in places if p.nic]
    return Suspects(
        [], sorted({nic.host for nic in nics}), sorted({nic.device for nic in nics if nic.device}),
        sorted({p.switch_port for p in places if p.switch_port}),
    )  # fmt: skip


def _is_switch(name: str, state: State) -> bool:
    return any(neighbour.switch == name for neighbour in state.topology.neighbours.values())


def _storm_sides(
    state: State, config: Config
) -> tuple[list[tuple[Place, Evidence]], list[tuple[Place, Evidence]]]:
    """A NIC that sends pause starts a storm. On a switch it shows as the port that receives it."""
    origins: list[tuple[Place, Evidence]] = []
    victims: list[tuple[Place, Evidence]] = []
    for port in (state.ports.ports[key] for key in sorted(state.ports.storming)):
        if state.now - port.seen > 300:
            continue
        on_switch, where = "switch_port" in port.labels, place(port, state)
        to_host = not on_switch or (where.nic is not None and not _is_switch(where.nic.host, state))
        where = where if to_host else Place(None, where.switch_port)
        for meter in port.meters.values():
            if meter.storm_seconds >= config.pause.storm_after or (meter.storm_seconds and state.storm):
                sends = meter.last.direction == "tx"
                note = f"{port.name} {'sends' if sends else 'receives'} pause {min(1, meter.rate or 0):.0%} of the time"
                (origins if sends != on_switch and to_host else victims).append(
                    (where, quote(meter.last, note))
                )
        if (fired := port.watchdog_fired) and (to_host or where.switch_port not in state.topology.neighbours):
            origins.append((where, quote(fired, "the switch's PFC watchdog fired")))
    return origins, victims


def track_storm(state: State, config: Config) -> None:
    """One incident however many ports are paused."""
    origins, victims = _storm_sides(state, config)
    before = state.storm
    if not origins and not victims:
        if before and state.now - state.storm_seen >= config.pause.keep_firing_for:
            before.resolved_at, state.storm = state.storm_seen, None
            state.past_storms = [*state.past_storms[1 - MAX_STORMS :], before]
        return
    state.storm_seen = state.now
    if before and before.culprit and not origins:
        return  # its victims outlast it by a sample
    culprit, paused = at_places([where for where, _ in origins]), at_places([where for where, _ in victims])
    paused.hosts = [host for host in paused.hosts if host not in culprit.hosts or len(paused.hosts) == 1]
    evidence = [item for _, item in (*origins[:2], *victims[:2])]
    if origins:
        others = (
            f", and {len(victims)} other port{'s are' if len(victims) > 1 else ' is'} paused"
            if victims
            else ""
        )
        storm = Incident(
            "pfc_storm", "proved", f"{culprit} sends pause without end{others}", STORM_NEXT_STEP, evidence
        )
    else:
        storm = Incident(
            "pfc_storm", "unproven", f"{paused} is paused most of the time, and the storm's origin is not in view",
            "Find the NIC that sends pause: give fabricwatch every node's counters, or the switches'.",
            evidence, severity="warning",
        )  # fmt: skip
    storm.culprit, storm.victims, storm.owner = culprit, paused, "operator"
    began = min(
        (
            m.storm_since
            for k in state.ports.storming
            for m in state.ports.ports[k].meters.values()
            if m.storm_seconds
        ),
        default=state.now,
    )
    storm.started_at = (before.started_at if before else began) or None
    storm.harm = before.harm if before else None
    state.storm = storm
    state.ports.changes += not before or before.culprit != culprit


def storm_over(job: Job, state: State) -> Incident | None:
    storm = state.storm
    hosts = {*storm.culprit.hosts, *storm.victims.hosts} if storm else set()
    return storm if hosts & job.hosts else None


class HotSpot(NamedTuple):
    where: Place
    queue: str | None
    weight: float
    evidence: list[Evidence]
    since: float


def hot_spots(job: Job, state: State, recent: float) -> list[HotSpot]:
    """The links towards the job's NICs with heavy marking or a full queue, the worst first.

    Light marking is how a healthy fabric works, so it points at nothing.
    """
    found: dict[Place, HotSpot] = {}
    for key in sorted(state.ports.hot):
        port = state.ports.ports[key]
        signs = list(_signs(port, recent))
        where = place(port, state)
        if not signs or (
            where.nic and where.nic.host not in job.hosts and not _is_switch(where.nic.host, state)
        ):
            continue
        if where.nic and where.nic.host not in job.hosts:
            where = Place(None, where.switch_port)
        known = found.get(where) or HotSpot(where, None, 0, [], state.now)
        found[where] = HotSpot(
            where, port.labels.get("queue") or known.queue, max(known.weight, *(weight for weight, _ in signs)),
            known.evidence + [evidence for _, evidence in signs], min(known.since, port.hot_since),
        )  # fmt: skip
    # Congestion spreads backwards from a receiver, so a link between switches only counts alone.
    spots = [spot for spot in found.values() if spot.where.nic] or list(found.values())
    return sorted(spots, key=lambda spot: -spot.weight)


def _signs(port: Port, recent: float) -> Iterator[tuple[float, Evidence]]:
    if (marking := port.marking) and marking.heavy_at >= recent and marking.heavy:
        sample = port.meters["ecn_marked_packets"].last
        yield marking.heavy, quote(sample, f"{port.name}: {marking.heavy:.1%} of packets marked")
    if port.full and port.full_at >= recent:
        yield 5 * HEAVY_MARKING, quote(port.full, f"{port.name}: {size(port.full.value)} queued")
    if port.waited_at >= recent > 0 and "switch_port" in port.labels:
        yield (
            5 * HEAVY_MARKING,
            quote(port.meters["transmit_wait"].last, f"{port.name}: waits for credit to send"),
        )


def clean_bill(job: Job, state: State, since: float | None) -> str | None:
    """Why it isn't the network, if there is evidence for that and none against."""
    ports = [port for port in state.ports.ports.values() if port.labels.get("host") in job.hosts]
    ports = [port for port in ports if any(meter.samples > 1 for meter in port.meters.values())]
    recent = (since or 0) - 60
    for port in ports:
        rose = (m for m in port.meters.values() if m.rose and m.rose_at >= recent)
        broken = any(m.last.name in (*ERRORS, "link_downs", "retries_exceeded", "ack_timeouts") for m in rose)
        if (
            broken
            or port.down
            or port.waited_at > max(recent, 0)
            or any(m.storm_seconds for m in port.meters.values())
        ):
            return None
    if hot_spots(job, state, recent):
        return None
    reasons = []
    series = [s for s in job.latency.series.values() if s.baseline and s.first.nnodes != 1 and s.complete]
    if series and not job.failure:
        if any(sorted(s.transfer[-5:])[len(s.transfer[-5:]) // 2] > 1.25 * (s.baseline or 0) for s in series):
            return None
        reasons.append("transfer times are at their baseline")
    hosts = {port.labels["host"] for port in ports if port.seen >= (since or 0)}
    if hosts and hosts == job.hosts:
        names = {meter.last.name for port in ports for meter in port.meters.values()}
        checked = {
            "link_downs": "link failure",
            "pause_seconds": "pause storm",
            "ecn_marked_packets": "heavy marking",
        }
        if absent := [words for name, words in checked.items() if name in names]:
            reasons.append(
                f"the {len(ports)} NIC ports of its hosts show no {listed(absent).replace(', ', ', no ')}"
            )
    return f"it isn't the network: {', and '.join(reasons)}" if reasons else None
