"""Whether a port counted errors between the readings in the input."""

from fabricwatch.accept.document import Check
from fabricwatch.state.ports import LINK_ERRORS, Ports
from fabricwatch.verdict import listed

_FAULTS = frozenset({*LINK_ERRORS, "link_downs", "retries_exceeded"})
# A sound but busy fabric also has some of these.
_LOSSES = frozenset(
    {"ack_timeouts", "retransmits", "sequence_errors", "rx_discards", "tx_discards", "priority_discards"}
)


def error_counters(ports: Ports) -> Check:
    compared = [
        (port, meter)
        for port in ports.ports.values()
        for meter in port.meters.values()
        if meter.last.name in _FAULTS | _LOSSES and meter.samples - meter.breaks > 1
    ]
    if not compared:
        return Check("counters", "not_judged", "add the ports' counters from before and after the sweeps")
    compared.sort(key=lambda entry: -entry[1].total)

    def grown(names: frozenset[str]) -> list[str]:
        return [
            f"{meter.last.name} rose by {meter.total:,.0f} on {port.name}"
            for port, meter in compared
            if meter.last.name in names and meter.total
        ]

    if faults := grown(_FAULTS):
        return Check("counters", "fail", listed(faults))
    if losses := grown(_LOSSES):
        return Check("counters", "warning", listed(losses))
    count = len({port.name for port, _ in compared})
    return Check("counters", "pass", f"none rose on {count:,} port{'s' * (count > 1)}")
