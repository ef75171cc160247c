"""A connection on which sent data never arrives, by the probe's counts of chunks at both of its ends.

In any hang most receivers wait, since their senders have nothing to send. Only where the sender has a chunk that
the receiver is asking for does the network hold the job up. A frozen process looks the same from outside.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fabricwatch.diagnosis.connections import Ends, common_end, leads_to, path_of, place_of
from fabricwatch.diagnosis.evidence.adapters.probes import Member, members
from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.hypothesis import Ground, Hypothesis
from fabricwatch.diagnosis.stopped.links import CHECK_THE_LINK
from fabricwatch.verdict import Evidence

CHECK_BOTH_ENDS = (
    "Check that both processes were running, compare the port counters of both ends, and test each host against a "
    "third with ib_write_bw or iperf3."
)


class Lost(NamedTuple):
    ends: Ends
    evidence: list[Evidence]
    is_certain: bool


def propose(case: Case) -> Iterator[Hypothesis]:
    if not (case.course.stalled_at or case.giving_up):
        return
    lost = [found for own in members(case.probes).values() for found in _lost(own)]
    if not lost:
        return
    # One channel stands for all between two ranks.
    lost = list({found.ends: found for found in sorted(lost, key=lambda found: found.is_certain)}.values())
    first, count = lost[0], len(lost)
    evidence = [item for found in lost[:2] for item in found.evidence]
    there = common_end(found.ends for found in lost)
    # Data for a frozen process does not arrive either, but what it has sent does.
    if any(f.ends.sender in there for f in lost) and any(f.ends.receiver in there for f in lost):
        culprit, is_proved = place_of(case, there), all(found.is_certain for found in lost)
        yield Hypothesis(
            "link_fault", "proved" if is_proved else "likely",
            f"{culprit} is one end of every connection on which sent data never arrives ({count})", evidence,
            Ground.ENDPOINT if is_proved else Ground.CIRCUMSTANCE, case.stop, "data_never_arrives", culprit,
            next_step=CHECK_THE_LINK if is_proved else CHECK_BOTH_ENDS, action=None if is_proved else "investigate",
        )  # fmt: skip
        return
    which = "one connection:" if count == 1 else f"{count} connections, such as"
    yield Hypothesis(
        "transport_error", "likely", f"sent data never arrives on {which} {path_of(case, first.ends)}", evidence,
        Ground.CIRCUMSTANCE, case.stop, "data_never_arrives", next_step=CHECK_BOTH_ENDS,
        leads=leads_to(case, first.ends, "on which data never arrives"),
    )  # fmt: skip


def _lost(own: dict[int, Member]) -> Iterator[Lost]:
    asking = {
        (link.peer, rank, link.channel, link.for_transfers): link
        for rank, member in own.items()
        for link in member.comm.connections
        if not link.sends and link.posted > link.passed
    }
    for rank, sender in own.items():
        for link in (link for link in sender.comm.connections if link.sends):
            other = asking.get((rank, link.peer, link.channel, link.for_transfers))
            if not other or max(link.ready, link.passed) <= other.passed:
                continue
            receiver = own[link.peer]
            conditions = {sender.sample.condition, receiver.sample.condition}
            if "stopped" in conditions or ("gone" in conditions and len(conditions) > 1):
                continue
            where = f"channel {link.channel} of communicator {sender.comm.comm_id}"
            waiting = ", and the next waits for credit" if link.ready > link.passed else ""
            evidence = [
                Evidence(
                    sender.sample.source, 0, f"{where}: {link.passed} chunks sent{waiting}", str(sender.who)
                ),
                Evidence(
                    receiver.sample.source, 0, f"{where}: {other.passed} chunks arrived", str(receiver.who)
                ),
            ]
            # NCCL can post the Recvs from several peers as one, which then all wait for the last sender.
            is_certain = conditions == {"running"} and not link.for_transfers
            yield Lost(Ends(sender.who, receiver.who), evidence, is_certain)
