"""Whether a sweep was fast enough: against the specification, and against the same sweep on other nodes.

Only the largest size counts, since small ones measure latency. Bus bandwidth says what share of the line rate
was used only if the data went round a ring, through each node's NICs once. A tree on two nodes sends about
half as much, so a node that has lost half of its NICs can still show 94% of its line rate. Such a sweep can
fail, but it cannot pass.
"""

from collections.abc import Iterator, Sequence

from fabricwatch.accept.document import Check, JudgedSweep, State
from fabricwatch.accept.specification import Specification
from fabricwatch.baseline.judge import size_text
from fabricwatch.baseline.pairs import MIN_PAIRS
from fabricwatch.baseline.transport import Transport
from fabricwatch.breakdown.tables import rate

SATURATING = 10**9  # bytes, from which a healthy ring comes close to its line rate
STEADY = 64 * 10**6  # bytes, from which one row is steady enough to compare between nodes
ROUNDING = 1.02
_RINGS = ("AllReduce", "AllGather", "ReduceScatter", "Broadcast", "Reduce")
_POINT_TO_POINT = ("AlltoAll", "SendRecv")  # which fill the NICs alike only with one rank on each node
_RING_ONLY = {"ring", "allreduce:ring"}


def _measured(sweep: JudgedSweep) -> str:
    return f"{rate(sweep.bus_bandwidth)} at {size_text(sweep.bytes or 1)}"


def _why_unrelated_to_line_rate(sweep: JudgedSweep, nnodes: int) -> str | None:
    if nnodes < 2:
        return "it ran on one node, and used no NIC" if nnodes else "its output names no nodes"
    if sweep.op is None:
        return "it does not name its collective: name the file after it, such as all_gather.log"
    if sweep.op in _RINGS or (sweep.op in _POINT_TO_POINT and sweep.nranks == nnodes):
        return None
    return f"the line rate sets no figure for {sweep.op}"


def _against_line_rate(
    sweep: JudgedSweep, nnodes: int, transport: Transport, line_rate: float, spec: Specification
) -> tuple[State, str]:
    if why := _why_unrelated_to_line_rate(sweep, nnodes):
        return "not_judged", why
    share, settings = (sweep.bus_bandwidth or 0) / line_rate, spec.settings
    said = f"{_measured(sweep)} is {share:.0%} of the line rate of {rate(line_rate)}"
    if share < settings.pass_share and (sweep.bytes or 0) < SATURATING:
        return "not_judged", f"{said}, but it takes 1 GiB or more to fill the links"
    if share < settings.fail_share:
        return "fail", f"{said}, below {settings.fail_share:.0%}"
    is_ring = transport.algorithms <= _RING_ONLY if transport.algorithms else settings.ring
    if sweep.op == "AllReduce" and nnodes == 2 < sweep.nranks and not is_ring:
        advice = "run it with NCCL_ALGO=Ring, and give --ring unless the log shows that"
        return "not_judged", f"{said}, but on two nodes NCCL uses a tree, which hides slow links: {advice}"
    if share > ROUNDING:
        return (
            "not_judged",
            f"{said}, so the data took another way (a tree, SHARP, NVLink) or there are more NICs",
        )
    if share < settings.pass_share:
        return "warning", f"{said}, below {settings.pass_share:.0%}"
    return "pass", said


def against_specification(
    sweep: JudgedSweep, nnodes: int, transport: Transport, spec: Specification
) -> Iterator[Check]:
    """Yields a check for each figure that the specification gives."""
    if sweep.bus_bandwidth is None or (spec.operations and sweep.op not in spec.operations):
        return
    if spec.line_rate:
        yield Check("line_rate", *_against_line_rate(sweep, nnodes, transport, spec.line_rate, spec))
    if least := spec.least_bandwidth:
        state: State = "pass" if sweep.bus_bandwidth >= least else "fail"
        yield Check("bus_bandwidth", state, f"{_measured(sweep)}, against a minimum of {rate(least)}")


def compare_with_each_other(sweeps: Sequence[JudgedSweep], tolerance: float) -> None:
    """Adds a check to the sweeps that ran alike on several sets of nodes. All being alike is no pass."""
    groups: dict[tuple[object, ...], list[JudgedSweep]] = {}
    for sweep in sweeps:
        if sweep.op and sweep.bus_bandwidth and (sweep.bytes or 0) >= STEADY:
            groups.setdefault((sweep.op, sweep.nranks, len(sweep.hosts), sweep.bytes), []).append(sweep)
    for group in groups.values():
        if len({tuple(sweep.hosts) for sweep in group}) < MIN_PAIRS:
            continue
        # The upper quartile, since one bad node of four spoils half of the pairs.
        good = sorted((sweep.bus_bandwidth or 0 for sweep in group), reverse=True)[(len(group) - 1) // 4]
        for sweep in group:
            state: State = "pass"
            if (sweep.bus_bandwidth or 0) * (1 + tolerance) < good:
                meets_specification = "pass" in (sweep.state_of("line_rate"), sweep.state_of("bus_bandwidth"))
                state = "warning" if meets_specification else "fail"
            sweep.checks.append(Check("alike", state, f"{_measured(sweep)}, where others reach {rate(good)}"))
