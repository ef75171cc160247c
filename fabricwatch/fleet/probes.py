"""The probes' samples, out of what ``metrics/probes.py`` has exported of them."""

from collections.abc import Iterator, Mapping
from typing import cast, get_args

from fabricwatch import events as e
from fabricwatch.diagnosis.evidence.adapters.probes import Probed, SlowWire
from fabricwatch.diagnosis.evidence.roster import Who
from fabricwatch.fleet.client import Row
from fabricwatch.fleet.overview import Part
from fabricwatch.metrics import call_signatures as signatures
from fabricwatch.metrics.probes import first_signed

POSITIONS = ("probe_calls", "probe_signatures", "probe_chunks")
WIRES = ("probe_wire_ratio",)


def probes_of(part: Part, slots: Mapping[str, Who]) -> list[Probed]:
    found: dict[str, Probed] = {}
    comms: dict[tuple[str | None, str | None], e.ProbedCommunicator] = {}
    for row in part.rows("probe_calls"):
        slot, nranks = row.get("slot") or "", row.number("nranks")
        if nranks and (who := slots.get(slot)):
            condition = row.get("process") if row.get("process") in get_args(e.ProcessCondition) else None
            sample = e.Probe(None, who.host, part.sidecar.source, 0, who.pid or 0, 0, 0.0, [])
            sample.condition = cast(e.ProcessCondition | None, condition)
            comm = e.ProbedCommunicator(row.get("comm") or "", row.number("comm_rank") or 0, nranks, 0)
            found.setdefault(slot, Probed(who, sample)).sample.communicators.append(comm)
            comms[slot, row.get("comm")] = comm
    for family, add in zip(POSITIONS, (_add_count, _add_signatures, _add_connection), strict=True):
        for row in sorted(part.rows(family), key=lambda row: row.get("state") != "queued"):
            if known := comms.get((row.get("slot"), row.get("comm"))):
                add(known, row)
    return list(found.values())


def _add_count(comm: e.ProbedCommunicator, row: Row) -> None:
    lines, count = (
        {"send": comm.sends, "recv": comm.receives}.get(row.get("direction") or ""),
        round(row.value),
    )
    counts = comm.collectives if lines is None else lines.setdefault(row.number("peer") or 0, e.CallCounts())
    if row.get("state") == "queued":
        counts.queued = counts.started = counts.finished = count
    elif row.get("state") == "started":
        counts.started = count
    else:
        counts.finished = count


def _add_signatures(comm: e.ProbedCommunicator, row: Row) -> None:
    first = first_signed(comm.collectives) + (row.number("word") or 0) * signatures.PER_WORD
    for at in range(signatures.PER_WORD):
        if value := (round(row.value) >> signatures.BITS * at) % (1 << signatures.BITS):
            op, size = signatures.describe(value)
            comm.calls.append(e.Call(first + at, op, size, first + at <= comm.collectives.finished))


def _add_connection(comm: e.ProbedCommunicator, row: Row) -> None:
    passed, state = round(row.value), row.get("state")
    connection = e.Connection(
        row.number("peer") or 0, state != "arrived", row.number("channel") or 0, row.get("use") == "transfers",
        passed + (state != "sent"), passed + (state == "credit"), passed,
    )  # fmt: skip
    comm.connections.append(connection)


def slow_wires_of(part: Part, slots: Mapping[str, Who]) -> Iterator[SlowWire]:
    for row in part.rows("probe_wire_ratio"):
        if who := slots.get(row.get("slot") or ""):
            yield SlowWire(
                who, row.get("comm") or "", row.number("peer") or 0, row.value, part.sidecar.source
            )
