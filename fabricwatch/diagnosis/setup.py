"""Set-up faults: those that stop a job, and those that let it run slowly without a word."""

import re
from collections import Counter
from collections.abc import Iterator

from fabricwatch.diagnosis.case import Case, quote, quote_clues, suspects
from fabricwatch.diagnosis.crash import before_all
from fabricwatch.events import Channel, Setup
from fabricwatch.verdict import Incident, Suspects, listed

_LOCAL_INTERFACE = re.compile(r"lo:|docker|virbr|br-|veth|cni|lxc|podman")
_ONE_VERSION = (
    "Install one NCCL version everywhere, and check LD_LIBRARY_PATH and the image on the hosts that differ."
)


def _facts(case: Case, name: str) -> dict[str, Setup]:
    return {p.host: p.facts[name] for p in case.job.processes.values() if p.host and name in p.facts}


def fatal_setup(case: Case) -> Incident | None:
    """The set-up fault behind a job's failure."""
    progress = case.job.progress
    earlier = case.timeouts + [clue.noted for clue in case.with_role("crash") if clue.signature.fatal]
    clues = [
        clue
        for clue in case.with_role("setup")
        if not (clue.signature.startup_only and progress.started) and before_all(clue, earlier)
    ]
    if clues:
        signature = clues[0].signature
        clues = [clue for clue in clues if clue.signature is signature]
        hosts = sorted({host for clue in clues if (host := case.who(clue.fault).host)})
        evidence = quote_clues(clues)
        if signature.name == "queue_pair_setup":
            evidence += [quote(fact) for fact in _facts(case, "NCCL_IB_GID_INDEX").values()][:1]
        summary = (signature.meaning or signature.name) + (f" on {listed(hosts)}" if hosts else "")
        return Incident(
            "misconfiguration", "proved", summary, signature.next_step or "Fix the setting that the line names.",
            evidence, Suspects([], hosts), owner=signature.owner,
        )  # fmt: skip
    if incident := _wrong_interface(case):
        return incident
    if progress.last_step or progress.started or case.with_role("crash"):
        return None
    # Ranks that differ in these cannot even connect.
    mixed_networks = len({fact.value for fact in _facts(case, "network").values()}) > 1
    return _mixed_versions(case) or (_socket_fallback(case) if mixed_networks else None)


def quiet_faults(case: Case) -> Iterator[Incident]:
    for find in (_socket_fallback, _gpudirect_off, _mixed_versions):
        if incident := find(case):
            incident.severity = "warning"
            yield incident


def _wrong_interface(case: Case) -> Incident | None:
    clues = case.with_role("connect")
    peers = {clue.detail("peer") for clue in clues}
    announced = {
        host: fact
        for host, fact in _facts(case, "bootstrap").items()
        if _LOCAL_INTERFACE.match(fact.value) and (fact.value.partition(":")[2] in peers or None in peers)
    }
    if not announced or not case.job.spans_nodes:
        return None
    interfaces = sorted({fact.value.partition(":")[0] for fact in announced.values()})
    culprit = Suspects([], sorted(announced), interfaces)
    return Incident(
        "misconfiguration", "proved", f"NCCL announced the address of {culprit}, which other hosts cannot reach",
        "Set NCCL_SOCKET_IFNAME to the interface that connects the hosts, or exclude the others: ^lo,docker.",
        [quote(next(iter(announced.values()))), quote(clues[0].fault, "a victim")], culprit,
    )  # fmt: skip


def _mixed_versions(case: Case) -> Incident | None:
    by_host = _facts(case, "version")
    versions = {
        key: fact
        for key, process in case.job.processes.items()
        if process.pid and (fact := process.facts.get("version") or by_host.get(process.host or ""))
    }
    counts = Counter(fact.value for fact in versions.values()).most_common()
    if len(counts) < 2:
        clues = [clue for clue in case.clues if clue.fault.name == "version_mismatch"]
        evidence = [quote(clue.fault) for clue in clues[:3]]
        summary = "ranks run different NCCL versions"
        return Incident("misconfiguration", "proved", summary, _ONE_VERSION, evidence) if clues else None
    usual, odd = counts[0][0], [key for key, fact in versions.items() if fact.value != counts[0][0]]
    named = 2 * len(odd) < len(versions)
    whom = suspects(case.of_process(case.job.processes[key]) for key in odd)
    evidence = [
        quote(versions[odd[0]]),
        quote(next(fact for fact in versions.values() if fact.value == usual)),
    ]
    summary = f"{whom} runs NCCL {versions[odd[0]].value}, and the other ranks {usual}"
    return Incident(
        "misconfiguration", "proved", summary, _ONE_VERSION, evidence, whom if named else Suspects()
    )


def _socket_fallback(case: Case) -> Incident | None:
    networks = _facts(case, "network")
    on_sockets = {host: fact for host, fact in networks.items() if fact.value == "Socket"}
    if not on_sockets or not case.job.spans_nodes:
        return None
    unopened = [clue for clue in case.all_named("device_unopened") if clue.fault.host in on_sockets]
    if len(on_sockets) == len(networks):
        # With no RDMA anywhere, sockets are all there is.
        on_sockets = {clue.fault.host: on_sockets[clue.fault.host] for clue in unopened if clue.fault.host}
        if not on_sockets:
            return None
    devices = sorted({device for clue in unopened if (device := clue.detail("device"))})
    evidence = [quote(clue.fault) for clue in unopened[:1]] + [quote(next(iter(on_sockets.values())))]
    evidence += [quote(fact, "a peer") for fact in networks.values() if fact.value != "Socket"][:1]
    return Incident(
        "misconfiguration", "proved", f"{listed(sorted(on_sockets))} fell back to TCP sockets, and RDMA goes unused",
        "Expose /dev/infiniband to the job there, check ibv_devinfo inside its container, and check NCCL_IB_HCA "
        "and NCCL_IB_DISABLE.",
        evidence, Suspects([], sorted(on_sockets), devices),
    )  # fmt: skip


def _gpudirect_off(case: Case) -> Incident | None:
    channels: dict[str, list[Channel]] = {}
    for process in case.job.processes.values():
        rdma = [channel for channel in process.channels.values() if channel.transport != "NET/Socket"]
        if process.host and rdma:
            channels.setdefault(process.host, []).extend(rdma)
    off: dict[str, Channel | Setup] = {
        host: legs[0] for host, legs in channels.items() if not any(leg.gpudirect for leg in legs)
    }
    networks = _facts(case, "network")
    for host, fact in _facts(case, "ring_gpudirect").items():
        uses_rdma = host in networks and networks[host].value != "Socket"
        if fact.value == "0" and host not in channels and uses_rdma and len(case.job.hosts) > 1:
            off[host] = fact
    if not off:
        return None
    disabled = [
        fact
        for process in case.job.processes.values()
        for fact in process.facts.values()
        if fact.name == "gpudirect_disabled" and process.host in off
    ]
    evidence = [quote(fact) for fact in disabled[:1]] + [quote(next(iter(off.values())), "no GDRDMA")]
    return Incident(
        "misconfiguration", "proved",
        f"GPUDirect RDMA is off on {listed(sorted(off))}, so traffic between nodes goes through host memory",
        "Load nvidia-peermem or use the open kernel driver with DMA-BUF, and check NCCL_NET_GDR_LEVEL against "
        "nvidia-smi topo -m.",
        evidence, Suspects([], sorted(off), sorted({fact.value for fact in disabled})), owner="operator",
    )  # fmt: skip
