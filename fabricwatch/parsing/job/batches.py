"""COLL records that follow each other, as one event.

Nearly every such record only adds one to a count, and building its event costs as much as reading its line. So
where nobody reads the events, a batch keeps them as columns, and the few that the state keeps are built on demand.
A batch is internal: it is never written out or shown to a caller.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, pairwise, repeat

from fabricwatch.events import Collective, Event

WORTH_A_BATCH = 64  # records


@dataclass(slots=True, eq=False)
class Kind:
    """What all records of one process, communicator, operation and size have in common."""

    host: str
    source: str
    pid: int | None
    op: str
    count: int
    datatype: str
    bytes: int | None
    root: int
    comm: str
    nranks: int | None


class CallBatch(Event):
    """Records on consecutive lines. Its time is their latest, which is in the same second as their first."""

    kinds: list[Kind]
    times: Sequence[float] | None

    def event(self, at: int) -> Collective:
        k, time = self.kinds[at], self.times[at] if self.times else None
        return Collective(
            time, k.host, k.source, self.line + at, k.pid, k.op, k.count, k.datatype, k.bytes, k.root, k.comm, k.nranks
        )  # fmt: skip

    def events(self) -> list[Collective]:
        events = as_events(self.kinds, self.times, self.line)
        for event in events if self.observed else ():
            event.observed = self.observed
        return events


def as_events(kinds: list[Kind], times: Sequence[float | None] | None, first: int) -> list[Collective]:
    """Returns an event for each record, given the line of the first."""
    return [
        Collective(time, k.host, k.source, line, k.pid, k.op, k.count, k.datatype, k.bytes, k.root, k.comm, k.nranks)
        for k, time, line in zip(kinds, times or repeat(None), count(first))
    ]  # fmt: skip


def as_batches(kinds: list[Kind], times: list[float] | None, first: int) -> Sequence[Event]:
    """Returns a batch for each second, since the rules run between seconds. Few records stay single events."""
    source, latest = kinds[0].source, max(times) if times else None
    starts = _starts(times) if times and latest and latest >= times[0] // 1 + 1 else [0]
    if len(kinds) < WORTH_A_BATCH * len(starts):
        return as_events(kinds, times, first)
    if not times or len(starts) == 1:
        return [CallBatch(latest, None, source, first, kinds, times)]
    return [
        CallBatch(max(times[start:stop]), None, source, first + start, kinds[start:stop], times[start:stop])
        for start, stop in pairwise([*starts, len(kinds)])
    ]


def _starts(times: list[float]) -> list[int]:
    """Returns where each second begins. A record with an earlier time stays where it is."""
    starts, end = [], 0.0
    for at, time in enumerate(times):
        if time >= end:
            starts.append(at)
            end = time // 1 + 1
    return starts


def records_in(events: Sequence[Event]) -> int:
    """Counts events, and a batch for as many as it holds."""
    return sum([len(event.kinds) if type(event) is CallBatch else 1 for event in events])
