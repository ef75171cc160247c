"""A failed link: a port that says so, or the one endpoint that every failed transfer has in common."""

from typing import NamedTuple

from fabricwatch.diagnosis.case import Case, Clue, quote, quote_clues
from fabricwatch.diagnosis.fabric import place
from fabricwatch.verdict import Evidence, Incident, Suspects, listed

NEXT_STEP = (
    "Drain that host. Check the port with ibstat and mlxlink, and its cable, optics and switch port; "
    "test it with ib_write_bw before it takes jobs again."
)


class End(NamedTuple):
    host: str | None
    gid: str | None
    device: str | None


class Down(NamedTuple):
    host: str
    device: str | None
    evidence: Evidence


def _device(case: Case, clue: Clue, host: str | None) -> str | None:
    used = case.job.devices(host, clue.fault.pid)
    return clue.detail("device") or (used[0] if len(used) == 1 else None)


def _failed_transfers(case: Case) -> list[tuple[End, End, Clue]]:
    transfers = []
    for clue in case.with_role("unreachable"):
        host, peer = case.who(clue.fault).host, clue.detail("peer")
        local = End(host, clue.detail("local"), _device(case, clue, host) if host else clue.detail("device"))
        transfers.append(
            (local, End(case.host_named(peer) if peer else None, clue.detail("remote"), None), clue)
        )
    return transfers


def _ports_down(case: Case) -> list[Down]:
    downs = []
    for clue in case.with_role("link_down"):
        if host := case.who(clue.fault).host:
            # Every process hears of every port, so only a host's sole device can be inferred.
            used = case.job.devices(host)
            device = clue.detail("device") or (used[0] if len(used) == 1 else None)
            downs.append(Down(host, device, quote(clue.fault)))
    since = (case.began or 0) - 60
    for port in case.state.ports.ports.values():
        if not any(0 < since <= time <= since + 300 for time in port.drops) and not (
            port.down and port.down_at >= since > 0
        ):
            continue
        meter, nic = port.meters.get("link_downs"), place(port, case.state).nic
        if nic and nic.host in case.job.hosts and (sign := port.down or (meter.rose if meter else None)):
            downs.append(Down(nic.host, nic.device, quote(sign, f"{port.name} went down")))
    downs = [d for d in downs if not d.device or d.device in (case.job.devices(d.host) or [d.device])]
    for clue in case.kernel("host_link_down"):
        host = case.kernel_host(clue)
        # Every boot logs a link going down, so the line must be tied to this failure.
        tied = (clue.noted.time and case.began) or clue.fault.source in case.job.sources
        if host and host in case.job.hosts and tied and all(down.host != host for down in downs):
            downs.append(
                Down(
                    host,
                    case.state.topology.device(host, netdev := clue.detail("netdev")) or netdev,
                    quote(clue.fault),
                )
            )
    return downs


def link_fault(case: Case) -> Incident | None:
    incident = _located(case)
    if incident and len(incident.culprit.hosts) == 1:
        ports = (
            case.state.topology.switch_port_of(incident.culprit.hosts[0], d) for d in incident.culprit.devices
        )
        incident.culprit.switch_ports = sorted(filter(None, ports))
    return incident


def _located(case: Case) -> Incident | None:
    transfers = _failed_transfers(case)
    ends = [end for local, remote, _ in transfers for end in (local, remote)]
    failures = quote_clues((clue for _, _, clue in transfers), note="a transfer that got no answer")
    downs = _ports_down(case)
    if ends and all(end.host in case.job.hosts for end in ends):
        downs = [down for down in downs if any(end.host == down.host for end in ends)]
    if downs:
        culprit = Suspects([], sorted({d.host for d in downs}), sorted({d.device for d in downs if d.device}))
        evidence = list({(d.host, d.device): d.evidence for d in reversed(downs)}.values())[:3]
        summary = f"the link of {culprit} went down"
        return Incident(
            "link_fault", "proved", summary, NEXT_STEP, evidence + failures[:2], culprit, owner="operator"
        )
    for level in ("gid", "host"):
        pairs = {frozenset((getattr(a, level), getattr(b, level))) for a, b, _ in transfers}
        pairs = {pair for pair in pairs if None not in pair and len(pair) == 2}
        # Either end of a lone pair may be the broken one.
        if len(pairs) < 2 or not (common := frozenset.intersection(*pairs)):
            continue
        mine = [end for end in ends if getattr(end, level) in common]
        hosts = sorted({end.host for end in mine if end.host}, key=lambda host: host not in case.job.hosts)[
            :1
        ]
        devices = {end.device for end in mine if end.device} or set(
            case.job.devices(hosts[0] if hosts else None)
        )
        culprit = Suspects([], hosts, sorted(devices) if len(devices) == 1 else [])
        summary = f"{culprit or min(common)} is one end of all {len(pairs)} connections that failed"
        return Incident("link_fault", "proved", summary, NEXT_STEP, failures, culprit, owner="operator")
    return None


def transport_error(case: Case) -> Incident | None:
    started = case.job.progress.started
    clues = case.with_role("unreachable") or case.with_role("network", "connect")
    clues = clues or [clue for clue in case.with_role("setup") if clue.signature.startup_only and started]
    if not clues:
        return None
    hosts = sorted({e.host for a, b, _ in _failed_transfers(case) for e in (a, b) if e.host})
    hosts = hosts or sorted({host for clue in clues if (host := case.who(clue.fault).host)})
    signature = clues[0].signature
    details = [clue for clue in case.clues if clue.fault.name == "peer_closed"]  # these name the peer
    meaning = (
        "a network transfer failed" if signature.role == "setup" else signature.meaning or signature.name
    )
    summary = f"{meaning}{f' ({listed(hosts)})' if hosts else ''}, and nothing shows where the fault is"
    next_step = (
        "Check that every peer process was alive, compare the port counters and kernel logs of these hosts, "
        "and test each against a third with ib_write_bw. Use NCCL_DEBUG=INFO if it was off."
    )
    return Incident(
        "transport_error", "unproven", summary, (signature.role != "setup" and signature.next_step) or next_step,
        quote_clues([*clues, *details]), victims=Suspects([], hosts), owner="operator",
    )  # fmt: skip
