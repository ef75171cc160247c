"""Set-up faults that no error names. They show only when the ranks' start-up facts are put side by side.

A job often runs on with one of these, slowly and without a word.
"""

from collections import Counter
from collections.abc import Iterator

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.quotes import Quotable, quote
from fabricwatch.diagnosis.evidence.roster import suspects
from fabricwatch.diagnosis.evidence.standings import named, verb
from fabricwatch.diagnosis.hypothesis import Ground, Hypothesis
from fabricwatch.verdict import Evidence, Suspects, listed

SOCKETS = "Socket"  # NCCL's name for its TCP transport


def quiet_faults(case: Case) -> Iterator[Hypothesis]:
    yield from filter(None, (socket_fallback(case), _gpudirect_off(case), mixed_versions(case)))


def _fault(
    reason: str, summary: str, next_step: str, evidence: list[Evidence], culprit: Suspects
) -> Hypothesis:
    return Hypothesis(
        "misconfiguration", "proved", summary, evidence, Ground.SETTINGS, reason=reason, culprit=culprit,
        next_step=next_step,
    )  # fmt: skip


def mixed_versions(case: Case) -> Hypothesis | None:
    next_step = "Install one NCCL version everywhere, and check LD_LIBRARY_PATH and the image on the hosts that differ."
    by_host = case.roster.facts("version")
    versions = [
        (process.who, fact)
        for process in case.roster.processes.values()
        if process.who.pid and (fact := process.facts.get("version") or by_host.get(process.who.host or ""))
    ]
    counts = Counter(fact.value for _, fact in versions).most_common()
    if len(counts) <= 1:
        told = [quote(error.event) for error in case.errors if error.signature.shows == "mixed_versions"]
        summary = "ranks run different NCCL versions"
        return _fault("mixed_versions", summary, next_step, told[:3], Suspects()) if told else None
    usual = next(fact for _, fact in versions if fact.value == counts[0][0])
    odd = [(who, fact) for who, fact in versions if fact.value != usual.value]
    whom = [who for who, _ in odd]
    summary = (
        f"{named(whom)} {verb(whom, 'runs', 'run')} NCCL {odd[0][1].value}, and the other ranks {usual.value}"
    )
    culprit = suspects(whom if 2 * len(odd) < len(versions) else [])
    return _fault("mixed_versions", summary, next_step, [quote(odd[0][1]), quote(usual)], culprit)


def socket_fallback(case: Case) -> Hypothesis | None:
    networks = case.roster.facts("network")
    on_sockets = {host: fact for host, fact in networks.items() if fact.value == SOCKETS}
    if not on_sockets or not case.roster.spans_nodes:
        return None
    unusable = [
        e for e in case.every_error if e.signature.shows == "unusable_device" and e.who.host in on_sockets
    ]
    if len(on_sockets) == len(networks):
        # With no RDMA anywhere, sockets are all there is.
        hosts = {error.who.host for error in unusable}
        if not (on_sockets := {host: fact for host, fact in on_sockets.items() if host in hosts}):
            return None
    devices = sorted({device for error in unusable if (device := error.detail("device"))})
    evidence = [quote(error.event) for error in unusable[:1]] + [quote(next(iter(on_sockets.values())))]
    evidence += [quote(fact, "a peer") for fact in networks.values() if fact.value != SOCKETS][:1]
    return _fault(
        "socket_fallback", f"{listed(sorted(on_sockets))} fell back to TCP sockets, and RDMA goes unused",
        "Expose /dev/infiniband to the job there, check ibv_devinfo inside its container, and check NCCL_IB_HCA "
        "and NCCL_IB_DISABLE.",
        evidence, Suspects([], sorted(on_sockets), devices),
    )  # fmt: skip


def _hosts_without_gpudirect(case: Case) -> dict[str, Quotable]:
    roster, channels = case.roster, dict[str, list[tuple[bool, Quotable]]]()
    for process in roster.processes.values():
        if process.who.host and process.gpudirect:
            channels.setdefault(process.who.host, []).append(process.gpudirect)
    off = {host: legs[0][1] for host, legs in channels.items() if not any(uses for uses, _ in legs)}
    networks = roster.facts("network")
    # Newer versions print no channels by default, and say it of their rings instead.
    for host, fact in roster.facts("ring_gpudirect").items():
        uses_rdma = host in networks and not networks[host].value.endswith(SOCKETS)
        if fact.value == "0" and host not in channels and uses_rdma and len(roster.hosts) > 1:
            off[host] = fact
    return off


def _gpudirect_off(case: Case) -> Hypothesis | None:
    if not (off := _hosts_without_gpudirect(case)):
        return None
    there = (process for process in case.roster.processes.values() if process.who.host in off)
    disabled = [
        fact for process in there for fact in process.facts.values() if fact.name == "gpudirect_disabled"
    ]
    found = _fault(
        "gpudirect_off",
        f"GPUDirect RDMA is off on {listed(sorted(off))}, so traffic between nodes goes through host memory",
        "Load nvidia-peermem or use the open kernel driver with DMA-BUF, and check NCCL_NET_GDR_LEVEL against "
        "nvidia-smi topo -m.",
        [quote(fact) for fact in disabled[:1]] + [quote(next(iter(off.values())), "no GDRDMA")],
        Suspects([], sorted(off), sorted({fact.value for fact in disabled})),
    )  # fmt: skip
    found.owner = "operator"
    return found
