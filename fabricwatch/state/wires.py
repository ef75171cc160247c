"""How long each of a process's connections waits on the wire for a byte, against its own best."""

from msgspec import Struct

from fabricwatch.events import Probe

WINDOW = 5  # seconds
# The probe's clock ticks every few milliseconds, so a shorter wait than this says little.
LEAST_WAIT = 0.02
CLEARLY_FASTER = 0.8
SLOW, MAX_SLOW = 2, 16


class Wire(Struct, array_like=True, gc=False):
    """All that a rank sends to one peer in one communicator."""

    comm_id: str
    peer: int
    seconds: float  # the totals when the window opened
    bytes: int
    best: float = 0.0  # seconds for each byte
    ratio: float = 0.0  # of the latest window to the best


class Wires(Struct):
    opened: float = 0.0
    by_peer: dict[str, Wire] = {}

    @property
    def slow(self) -> list[Wire]:
        """The worst of those that wait for much longer than they did."""
        risen = [wire for wire in self.by_peer.values() if wire.ratio >= SLOW]
        return sorted(risen, key=lambda wire: -wire.ratio)[:MAX_SLOW]

    def add(self, sample: Probe) -> None:
        """Closes the window once it is long enough. Only a sender's wait is the wire's alone."""
        if abs(sample.moved_at - self.opened) < WINDOW:
            return
        totals: dict[str, Wire] = {}
        for comm in sample.communicators:
            for link in (link for link in comm.connections if link.sends):
                wire = totals.setdefault(f"{comm.comm_id}/{link.peer}", Wire(comm.comm_id, link.peer, 0, 0))
                wire.seconds += link.wire_seconds
                wire.bytes += link.bytes
        for key, wire in totals.items():
            if before := self.by_peer.get(key):
                totals[key] = _compared(wire, before) if wire.bytes != before.bytes else before
        self.opened, self.by_peer = sample.moved_at, totals


def _compared(wire: Wire, before: Wire) -> Wire:
    if wire.bytes > before.bytes:
        waited, moved = wire.seconds - before.seconds, wire.bytes - before.bytes
        cost = max(waited, LEAST_WAIT) / moved
        # The best is only ever lowered, so that it cannot learn from a fault.
        wire.best = cost if not before.best or cost < CLEARLY_FASTER * before.best else before.best
        wire.ratio = waited / moved / wire.best if waited > LEAST_WAIT else 0.0
    return wire
