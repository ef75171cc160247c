"""A failed link: a port that says so, or the one endpoint that every failed transfer has in common.

Either end of a lone pair may be the broken one, so that proves no place and is only a transport error.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.errors import Error, quote_errors
from fabricwatch.diagnosis.evidence.moments import Moment, earlier_by_time, first_of
from fabricwatch.diagnosis.evidence.positions import PAIR
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.diagnosis.hypothesis import Ground, Hypothesis
from fabricwatch.diagnosis.settings import SOCKETS
from fabricwatch.verdict import Evidence, Lead, Suspects, listed

CHECK_THE_LINK = (
    "Drain that host. Check the port with ibstat and mlxlink, and its cable, optics and switch port; "
    "test it with ib_write_bw before it takes jobs again."
)
CHECK_THE_PEERS = (
    "Check that every peer process was alive, compare the port counters and kernel logs of these hosts"
)
TEST_RDMA = ", and test each against a third with ib_write_bw. Use NCCL_DEBUG=INFO if it was off."
TEST_TCP = ", and test the connection between them with iperf3."
FIND_THE_FIRST = "Find the rank that ended first, and read the end of its output and its host's kernel log."
# A port's fall counts from this long before the trouble began until this long after, in seconds.
DOWN_BEFORE, DOWN_AFTER = 60, 240
SAMPLING_DELAY = 60  # by which a counter can show a fall late


class Endpoint(NamedTuple):
    host: str | None
    gid: str | None
    device: str | None


class Transfer(NamedTuple):
    local: Endpoint
    remote: Endpoint
    error: Error


class Down(NamedTuple):
    host: str
    device: str | None
    evidence: Evidence
    onset: Moment


def propose(case: Case) -> Iterator[Hypothesis]:
    transfers = [_transfer(case, error) for error in case.with_role("unreachable")]
    yield from _dead_ports(case, transfers)
    yield from _common_endpoint(case, transfers)
    yield from _unplaced(case, transfers)


def _sole(names: list[str]) -> str | None:
    return names[0] if len(names) == 1 else None


def _transfer(case: Case, error: Error) -> Transfer:
    host, peer, roster = error.who.host, error.detail("peer"), case.roster
    used = (roster.devices(host, error.event.pid) or roster.devices(host, None)) if host else []
    local = Endpoint(host, error.detail("local"), error.detail("device") or _sole(used))
    return Transfer(
        local, Endpoint(roster.host_named(peer) if peer else None, error.detail("remote"), None), error
    )


def _onset(case: Case, errors: list[Error]) -> Moment:
    return case.onset(first_of(error.at for error in errors), errors[0].signature.delay)


def _link_fault(case: Case, culprit: Suspects, summary: str, evidence: list[Evidence]) -> Hypothesis:
    if len(culprit.hosts) == 1:
        ports = (case.fabric.topology.switch_port_of(culprit.hosts[0], device) for device in culprit.devices)
        culprit.switch_ports = sorted(filter(None, ports))
    return Hypothesis(
        "link_fault", "proved", summary, evidence, culprit=culprit, next_step=CHECK_THE_LINK, owner="operator"
    )


def _quote_failures(transfers: list[Transfer]) -> list[Evidence]:
    return quote_errors((transfer.error for transfer in transfers), note="a transfer that got no answer")


# ---- A port says that it went down


def _reported_by_nccl(case: Case) -> Iterator[Down]:
    for error in case.with_role("link_down"):
        if host := error.who.host:
            # Every process hears of every port, so only a host's sole device can be inferred.
            device = error.detail("device") or _sole(case.roster.devices(host, None))
            yield Down(host, device, quote(error.event), _onset(case, [error]))


def _shown_by_counters(case: Case) -> Iterator[Down]:
    if not (began := case.began):
        return
    for sign in case.fabric.signs("down"):
        in_time = sign.since >= began - DOWN_BEFORE and (sign.level or sign.since <= began + DOWN_AFTER)
        if in_time and (nic := case.fabric.place(sign).nic) and nic.host in case.roster.hosts:
            evidence = quote(sign.shown_by, f"{sign.port} went down")
            yield Down(nic.host, nic.device, evidence, case.onset(Moment(sign.since), SAMPLING_DELAY))


def _reported_by_kernels(case: Case) -> Iterator[Down]:
    for error in case.kernel("host_link_down"):
        host, netdev = error.who.host, error.detail("netdev")
        # Every boot logs a link going down, so the line must be tied to this failure.
        is_tied = (error.at.time and case.began) or error.event.source in case.roster.writers
        if host and host in case.roster.hosts and is_tied:
            device = case.fabric.topology.device(host, netdev) or netdev
            yield Down(host, device, quote(error.event), _onset(case, [error]))


def _dead_ports(case: Case, transfers: list[Transfer]) -> Iterator[Hypothesis]:
    roster = case.roster
    downs = [*_reported_by_nccl(case), *_shown_by_counters(case)]
    downs = [d for d in downs if not d.device or d.device in (roster.devices(d.host, None) or [d.device])]
    known = {down.host for down in downs}
    downs += [down for down in _reported_by_kernels(case) if down.host not in known]
    ends = {end.host for transfer in transfers for end in transfer[:2]}
    if ends and ends <= roster.hosts:
        downs = [down for down in downs if down.host in ends]
    if not downs:
        return
    # A port that falls later, as when a host is rebooted, did not stop the job.
    onset = first_of(down.onset for down in downs)
    first_hosts = {down.host for down in downs if not earlier_by_time(onset, down.onset)}
    downs = [down for down in downs if down.host in first_hosts]
    culprit = Suspects([], sorted(first_hosts), sorted({down.device for down in downs if down.device}))
    evidence = list({(down.host, down.device): down.evidence for down in reversed(downs)}.values())[:3]
    found = _link_fault(
        case, culprit, f"the link of {culprit} went down", evidence + _quote_failures(transfers)[:2]
    )
    # Transfers that failed through this port date its fall, even if its own report came after theirs.
    failed = [_onset(case, [transfer.error for transfer in transfers])] if transfers else []
    found.ground, found.onset, found.reason = Ground.DEAD_PORT, first_of([onset, *failed]), "port_down"
    found.independent = True
    yield found


# ---- Transfers fail


def _unanswered(transfers: list[Transfer]) -> set[str]:
    """Returns the hosts that only others complain of. A broken link is noticed at both of its ends."""
    return {t.remote.host for t in transfers if t.remote.host} - {t.local.host for t in transfers}


def _common_endpoint(case: Case, transfers: list[Transfer]) -> Iterator[Hypothesis]:
    for level in ("gid", "host"):
        pairs = {frozenset((getattr(t.local, level), getattr(t.remote, level))) for t in transfers}
        pairs = {pair for pair in pairs if None not in pair and len(pair) > 1}
        if len(pairs) <= 1 or not (common := frozenset.intersection(*pairs)):
            continue
        there = [end for transfer in transfers for end in transfer[:2] if getattr(end, level) in common]
        hosts = sorted(
            {end.host for end in there if end.host}, key=lambda h: (h not in case.roster.hosts, h)
        )[:1]
        devices = sorted({end.device for end in there if end.device}) or case.roster.devices(
            _sole(hosts), None
        )
        culprit = Suspects([], hosts, devices if len(devices) == 1 else [])
        summary = f"{culprit or min(common)} is one end of all {len(pairs)} connections that failed"
        found = _link_fault(case, culprit, summary, _quote_failures(transfers))
        found.ground, found.reason, found.errors = (
            Ground.ENDPOINT,
            "unreachable_nic",
            [t.error for t in transfers],
        )
        found.onset, found.unanswered = _onset(case, found.errors), _unanswered(transfers) & set(hosts)
        yield found
        return


def _unplaced(case: Case, transfers: list[Transfer]) -> Iterator[Hypothesis]:
    """Proposes a network error whose place nothing proves."""
    errors = [transfer.error for transfer in transfers] or case.with_role("network", "connect")
    errors = errors or [
        e for e in case.with_role("setup") if e.signature.startup_only and case.course.started
    ]
    if not errors:
        return
    firsthand = [error for error in errors if not error.signature.secondhand]
    first = (firsthand or errors)[0]
    row, is_late_setup = first.signature, first.signature.role == "setup"
    hosts = sorted({end.host for transfer in transfers for end in transfer[:2] if end.host})
    hosts = hosts or sorted({error.who.host for error in errors if error.who.host})
    meaning = "a network transfer failed" if is_late_setup else first.meaning
    naming_the_peer = [error for error in case.with_role("consequence") if error.signature.secondhand]
    found = Hypothesis(
        "transport_error", "unproven",
        f"{meaning}{f' ({listed(hosts)})' if hosts else ''}, and nothing shows where the fault is",
        quote_errors([*firsthand, *errors, *naming_the_peer]), Ground.HEARSAY,
        reason="transfer_failed" if is_late_setup else row.reason or row.name, victims=Suspects([], hosts),
        next_step=("" if is_late_setup else first.next_step) or _how_to_test(case, bool(firsthand)),
        action=None if is_late_setup else row.action, errors=firsthand or errors,
    )  # fmt: skip
    if firsthand:
        found.ground, found.onset = Ground.NETWORK_ERROR, _onset(case, firsthand)
        found.unanswered = _unanswered(transfers)
    if transfers and len(hosts) == PAIR:
        found.leads = [
            Lead([], hosts, why="transfers between these two failed, and either end may be at fault")
        ]
    yield found


def _how_to_test(case: Case, is_firsthand: bool) -> str:
    if not is_firsthand and not case.roster.spans_nodes:
        return FIND_THE_FIRST
    networks = {fact.value for fact in case.roster.facts("network").values()}
    return CHECK_THE_PEERS + (TEST_TCP if networks == {SOCKETS} else TEST_RDMA)
