"""In a job that the network slows, finds the connection whose chunks wait on the wire."""

from fabricwatch.diagnosis.connections import Ends, common_end, leads_to, path_of, place_of
from fabricwatch.diagnosis.evidence.adapters.probes import SlowWire
from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.roster import Who
from fabricwatch.diagnosis.hypothesis import Hypothesis
from fabricwatch.verdict import Evidence

ALIKE = 0.5  # a connection whose wait grew by this fraction of the worst one's growth suffers alike
CHECK_THAT_PORT = (
    "Look for ECN marks, pause frames, errors and a lower link speed on that host's NIC and switch port."
)


def add_slow_wires(case: Case, found: Hypothesis) -> None:
    """Adds those connections to a hypothesis about slow transfers. Counters that name a port count for more."""
    if not (found.cause == "network_congestion" or found.reason == "slow_transfers"):
        return
    if not (wires := sorted(case.slow_wires, key=lambda wire: -wire.ratio)):
        return
    worst = [wire for wire in wires if wire.ratio - 1 >= ALIKE * (wires[0].ratio - 1)]
    ends = [Ends(wire.sender, _receiver(case, wire)) for wire in worst]
    there = common_end(ends)
    # If connections all over the job have slowed, none of them says where.
    if not there and len({(each.sender.host, each.receiver.host) for each in ends}) > 1:
        return
    path = path_of(case, ends[0])
    text = f"its chunks wait on the wire {worst[0].ratio:.1f} times as long as they did"
    found.evidence = [*found.evidence, Evidence(worst[0].source, 0, text, path)]
    if found.culprit:
        return
    if there:
        found.culprit, found.reason, found.next_step = (
            place_of(case, there),
            "slow_connection",
            CHECK_THAT_PORT,
        )
        found.summary += f"; {found.culprit} is one end of every connection that waits on the wire"
    else:
        found.reason = "slow_connection"
        found.summary += f"; the connection that waits on the wire is {path}"
        found.leads = [*leads_to(case, ends[0], "that waits on the wire"), *found.leads]


def _receiver(case: Case, wire: SlowWire) -> Who:
    communicator = case.communicators.get(wire.comm_id)
    if communicator and (caller := communicator.callers.get(wire.peer)):
        return caller.who
    return Who(wire.peer if communicator and communicator.is_world else None)
