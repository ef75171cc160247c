"""Ties the probe's connections to NICs and switch ports."""

from collections.abc import Iterable
from typing import NamedTuple

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.roster import Who
from fabricwatch.verdict import Lead, Suspects


class Ends(NamedTuple):
    sender: Who
    receiver: Who


def place_of(case: Case, whom: Iterable[Who]) -> Suspects:
    """Returns the hosts of some ranks and, if they all use one NIC, that NIC and its switch port."""
    ranks = list(whom)
    hosts = sorted({who.host for who in ranks if who.host})
    devices = {device for who in ranks for device in case.roster.devices(who.host, who.pid) or [""]}
    if len(hosts) != 1 or len(devices) != 1 or not (device := min(devices)):
        return Suspects([], hosts)
    port = case.fabric.switch_port_of(hosts[0], device)
    return Suspects([], hosts, [device], [port] if port else [])


def path_of(case: Case, ends: Ends) -> str:
    """Traces a connection from its sender, through NICs and switch ports, to its receiver."""
    out, back = (place_of(case, [who]) for who in ends)
    hops = [ends.sender, *out.devices, *out.switch_ports, *back.switch_ports, *back.devices, ends.receiver]
    return " → ".join(map(str, hops))


def common_end(connections: Iterable[Ends]) -> list[Who]:
    """Returns the ranks of the one host that is an end of all these connections.

    Either end of a lone pair of hosts may be the broken one, so that gives none.
    """
    every = list(connections)
    pairs = {frozenset(who.host for who in ends) for ends in every}
    if len(pairs) <= 1 or any(None in pair or len(pair) == 1 for pair in pairs):
        return []
    common = frozenset.intersection(*pairs)
    return list({who for ends in every for who in ends if who.host in common})


def leads_to(case: Case, ends: Ends, what: str) -> list[Lead]:
    places = (place_of(case, [who]) for who in ends)
    return [
        Lead([], place.hosts, place.devices, place.switch_ports, f"the {end} of the connection {what}")
        for place, end in zip(places, ("sender", "receiver"), strict=True)
        if place.hosts
    ]
