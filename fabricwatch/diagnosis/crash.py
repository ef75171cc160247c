"""A rank that failed first, for a reason of its own."""

from fabricwatch.diagnosis.case import Case, Clue, Who, precedes, quote, quote_clues, suspects
from fabricwatch.state.job import Noted
from fabricwatch.verdict import Incident


def _bus_id(pci: str) -> int | None:
    """A PCI address as NCCL prints it: the same digits, with the function and without separators."""
    try:
        return int(pci.replace(":", "") + "0", 16)
    except ValueError:
        return None


def failed_gpus(case: Case) -> list[tuple[Clue, Who]]:
    """Xid lines for a GPU that one of the job's ranks announced."""
    found = []
    for clue in case.kernel("gpu"):
        host, bus = case.kernel_host(clue), _bus_id(clue.detail("pci") or "")
        owners = [
            process
            for process in case.job.processes.values()
            if host in (None, process.host) and process.first and int(process.first.bus_id or "-1", 16) == bus
        ]
        if len({process.host for process in owners}) == 1:
            found.append((clue, case.of_process(owners[0])))
    return found


def before_all(clue: Clue, others: list[Noted]) -> bool:
    # The first of each source is enough, and a large job has thousands.
    firsts = {noted.event.source: noted for noted in sorted(others, key=lambda noted: -noted.order)}
    return not any(precedes(noted, clue.noted) for noted in firsts.values())


def crash(case: Case) -> Incident | None:
    timeouts = case.timeouts + [clue.noted for clue in case.with_role("stuck")]
    # The scheduler notices a dead node minutes after its peers do.
    if dead := [clue for clue in case.clues if clue.fault.name == "node_failure"]:
        return _first_of(case, dead)
    crashes = [clue for clue in case.with_role("crash") if before_all(clue, timeouts)]
    if gpus := failed_gpus(case):
        gpus.sort(key=lambda found: not found[0].signature.fatal)
        alike = [found for found in gpus if found[0].signature.fatal == gpus[0][0].signature.fatal]
        culprits = {who.key: who for _, who in alike}
        own = [clue for clue in crashes if case.who(clue.fault).key in culprits]
        xid = f" (Xid {code})" if (code := alike[0][0].detail("xid")) else ""
        # An Xid 13 or 31 is the program's doing, and its own error says more.
        if alike[0][0].signature.fatal or not crashes:
            return _incident(case, [clue for clue, _ in alike] + own, list(culprits.values()), ":", xid)
    if crashes:
        crashes.sort(key=lambda clue: not clue.signature.fatal)
        return _first_of(case, crashes)
    fallout = case.with_role("unreachable", "network", "consequence", "link_down", "mismatch", "absent")
    consequences = timeouts + [clue.noted for clue in fallout]
    waiting = {case.who(noted.event).key for noted in timeouts}
    exceptions = [
        clue
        for clue in case.with_role("exception")
        if before_all(clue, consequences) and (case.who(clue.fault).key not in waiting or not timeouts)
    ]
    if not exceptions:
        return None
    # An unlabelled traceback is the rank's that the launcher then reports as the first to exit.
    exits = [clue for clue in case.all_named("first_exit") if before_all(clue, consequences)]
    return _first_of(case, exceptions, exits[0] if len(exits) == 1 else None)


def _first_of(case: Case, clues: list[Clue], first_exit: Clue | None = None) -> Incident:
    first = clues[0]
    alike = [c for c in clues if c.signature is first.signature and c.detail("type") == first.detail("type")]
    if first.fault.name in ("cuda_error", "gpu_hardware_error"):
        # One GPU's failure reaches its NVLink peers as an error of theirs.
        alike = [clue for clue in alike if not precedes(first.noted, clue.noted)]
    else:
        alike = [c for c in alike if not (first.noted.time and c.noted.time > first.noted.time + 30)]
    culprits = {
        who.key: who for who in (case.who(clue.fault) for clue in alike) if who.rank is not None or who.host
    }
    # torchrun's table repeats a traceback with the rank that the first copy lacked.
    named = [who for who in culprits.values() if who.rank is not None]
    if not named and first_exit and (exited := case.who(first_exit.fault)).rank is not None:
        hosts = {who.host for who in culprits.values()}
        if hosts <= {exited.host}:
            named, alike = [exited], [*alike[:2], first_exit]
    named = named or list(culprits.values())
    incident = _incident(case, alike, named, "", f" ({kind})" if (kind := first.detail("type")) else "")
    if kind and len(named) > 1 and len(named) >= case.ranks_seen():
        incident.next_step = (
            "Every rank raised it, so look at the code, its settings and its data, not at a host."
        )
    return incident


def _incident(case: Case, clues: list[Clue], culprits: list[Who], colon: str, detail: str) -> Incident:
    signature, culprit = clues[0].signature, suspects(culprits)
    subject = str(culprit) if culprit.ranks else f"a rank on {culprit}" if culprit else "a rank"
    evidence = quote_clues(clues)
    evidence += [quote(noted.event, "a rank left waiting") for noted in case.timeouts[:1]]
    return Incident(
        "rank_crashed", "proved" if signature.fatal and culprit else "likely",
        f"{subject}{colon} {signature.meaning or signature.name}{detail}",
        signature.next_step or "Read that rank's output just before the quoted line.",
        evidence, culprit, owner=signature.owner,
    )  # fmt: skip


def dead_processes(case: Case) -> Incident | None:
    """Gone without a word, while the others are still there."""
    processes = case.job.processes.values()
    gone = [(p.liveness, case.of_process(p)) for p in processes if p.liveness and not p.liveness.alive]
    if not gone or case.job.end or not case.job.stalled_at:
        gone = []
    first = min((event.time or 0 for event, _ in gone), default=0)
    found = [
        (quote(event), who) for event, who in gone if (event.time or 0) <= first + 1 and not case.timeouts
    ]
    for _, status in case.statuses("ras"):
        if status.condition == "dead":
            found.append((quote(status), case.of_ras(status)))
    if not found:
        return None
    culprit = suspects(who for _, who in found)
    return Incident(
        "rank_crashed", "proved", f"{culprit or 'a process'} is gone, and the other ranks are waiting for it",
        "Read the end of that rank's output, and look for oom-kill or Xid lines in its host's kernel log.",
        [evidence for evidence, _ in found[:3]], culprit,
    )  # fmt: skip
