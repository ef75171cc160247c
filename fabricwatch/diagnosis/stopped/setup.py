"""A set-up fault that stops a job: one that an error names, or settings with which ranks cannot connect."""

import re
from collections.abc import Iterator
from functools import partial

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.errors import Error, quote_errors
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.diagnosis.evidence.roster import Who
from fabricwatch.diagnosis.hypothesis import Ground, Hypothesis
from fabricwatch.diagnosis.settings import mixed_versions, socket_fallback
from fabricwatch.verdict import Suspects, listed

_LOCAL_INTERFACE = re.compile(r"lo:|docker|virbr|br-|veth|cni|lxc|podman")


def propose(case: Case) -> Iterator[Hypothesis]:
    course = case.course
    for error in case.with_role("setup"):
        if not (error.signature.startup_only and course.started):
            yield _named_by(case, [error], [error.who])
    yield from _unreachable_address(case)
    if not (course.has_steps or course.started or case.with_role("crash")):
        mixed_networks = len({fact.value for fact in case.roster.facts("network").values()}) > 1
        yield from filter(None, (mixed_versions(case), socket_fallback(case) if mixed_networks else None))


def _named_by(case: Case, errors: list[Error], whom: list[Who]) -> Hypothesis:
    first, row = errors[0], errors[0].signature
    hosts = sorted({who.host for who in whom if who.host})
    # A wrong argument or a missing module is wrong on any host, so it accuses none unless others were spared.
    is_local = row.owner == "operator" or not first.detail("traceback") or set(hosts) < case.roster.hosts
    settings = [quote(fact) for name in row.settings for fact in list(case.roster.facts(name).values())[:1]]
    summary = first.meaning + (f" on {listed(hosts)}" if hosts and is_local else "") + first.particulars
    return Hypothesis(
        "misconfiguration", "proved" if first.is_fatal else "likely", summary, quote_errors(errors) + settings,
        Ground.SETUP_ERROR if first.is_fatal else Ground.SURVIVABLE, first.at, row.reason or row.name,
        Suspects([], hosts if is_local else []), next_step=first.next_step or "Fix the setting that the line names.",
        owner=row.owner, action=row.action, message=first.message, whom=whom, errors=errors,
        restate=partial(_named_by, case),
    )  # fmt: skip


def _unreachable_address(case: Case) -> Iterator[Hypothesis]:
    refused = case.with_role("connect")
    peers = {error.detail("peer") for error in refused}
    announced = {
        host: fact
        for host, fact in case.roster.facts("bootstrap").items()
        if _LOCAL_INTERFACE.match(fact.value) and (fact.value.partition(":")[2] in peers or None in peers)
    }
    if announced and case.roster.spans_nodes:
        interfaces = sorted({fact.value.partition(":")[0] for fact in announced.values()})
        culprit = Suspects([], sorted(announced), interfaces)
        yield Hypothesis(
            "misconfiguration", "proved", f"NCCL announced the address of {culprit}, which other hosts cannot reach",
            [quote(next(iter(announced.values()))), quote(refused[0].event, "a victim")], Ground.SETTINGS,
            refused[0].at, "wrong_interface", culprit,
            next_step="Set NCCL_SOCKET_IFNAME to the interface that connects the hosts, or exclude the others: ^lo,docker.",
        )  # fmt: skip
