"""What the probes of one node show, for the fleet verdict. ``fleet/probes.py`` reads it back."""

from collections.abc import Iterator, Mapping

from fabricwatch.events import CallCounts, Connection, Probe, ProbedCommunicator
from fabricwatch.metrics import call_signatures as signatures
from fabricwatch.state.wires import Wires

Sample = tuple[str, float, Mapping[str, str | None]]

# The signatures are of two words of calls: the last that finished, and the next.
SIGNED_CALLS = 2 * signatures.PER_WORD


def first_signed(counts: CallCounts) -> int:
    return counts.finished - signatures.PER_WORD + 1


def positions(slot: str, sample: Probe) -> Iterator[Sample]:
    """Yields where a process stands. A count that is left out reads as 0, so these must all be given or none."""
    for comm in sample.communicators if sample.is_whole else ():
        if comm.nranks == 1:
            continue
        seat = {"slot": slot, "comm": comm.comm_id}
        place = {"comm_rank": str(comm.comm_rank), "nranks": str(comm.nranks), "process": sample.condition}
        yield from _counts(comm.collectives, seat, place)
        for direction, lines in (("send", comm.sends), ("recv", comm.receives)):
            for peer, counts in lines.items():
                yield from _counts(counts, seat | {"direction": direction, "peer": str(peer)}, {})
        yield from _signatures(comm, seat)


def _counts(counts: CallCounts, labels: dict[str, str], more: Mapping[str, str | None]) -> Iterator[Sample]:
    yield "probe_calls", counts.queued, {**labels, **more, "state": "queued"}
    for state, count in (("started", counts.started), ("finished", counts.finished)):
        if count != counts.queued:
            yield "probe_calls", count, labels | {"state": state}


def _signatures(comm: ProbedCommunicator, seat: dict[str, str]) -> Iterator[Sample]:
    words: dict[int, int] = {}
    for call in comm.calls:
        if 0 <= (at := call.seq - first_signed(comm.collectives)) < SIGNED_CALLS:
            word, place = divmod(at, signatures.PER_WORD)
            words[word] = words.get(word, 0) | signatures.of(call.op, call.size) << signatures.BITS * place
    for word, packed in words.items():
        yield "probe_signatures", packed, seat | {"word": str(word)}


def chunks(samples: Mapping[str, Probe]) -> Iterator[Sample]:
    """Yields what each connection has sent, and what has arrived on those that wait.

    Not all may fit, so senders with a chunk in hand come first, and those with none last.
    """
    links = [
        (slot, comm.comm_id, link)
        for slot, sample in samples.items()
        for comm in sample.communicators
        for link in comm.connections
        if link.sends or link.posted > link.passed
    ]
    for slot, comm_id, link in sorted(links, key=lambda each: _dullness(each[2])):
        state = "arrived" if not link.sends else "credit" if link.ready > link.passed else "sent"
        yield "probe_chunks", link.passed, {
            "slot": slot, "comm": comm_id, "peer": str(link.peer), "channel": str(link.channel), "state": state,
            "use": "transfers" if link.for_transfers else "collectives",
        }  # fmt: skip


def _dullness(link: Connection) -> int:
    return 1 if not link.sends else 0 if max(link.ready, link.passed) > link.done else 2


def slow_wires(by_slot: Mapping[str, Wires]) -> Iterator[Sample]:
    for slot, wires in by_slot.items():
        for wire in wires.slow:
            yield "probe_wire_ratio", wire.ratio, {"slot": slot, "comm": wire.comm_id, "peer": str(wire.peer)}
