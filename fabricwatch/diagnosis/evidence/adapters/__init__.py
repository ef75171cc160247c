"""One adapter for each source of positions.

A source that reports on ranks gives ``group_status`` events with an ``origin`` of its own, and has a row in
``SOURCES``. Counts of COLL lines are no reports, so ``counts`` takes communicators instead, and ``probes``
takes samples of whole processes.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from fabricwatch.diagnosis.evidence.adapters import dumps, ras, stacks, watchdog
from fabricwatch.diagnosis.evidence.adapters.reports import Context, Report
from fabricwatch.diagnosis.evidence.positions import Lockstep


class Source(NamedTuple):
    adapter: Callable[[list[Report], Context], Iterable[Lockstep]]
    signal: str | None  # its name among a job's ``signals``


# A mismatch is told from the first source that shows it, so those that know most come first.
SOURCES: dict[str, Source] = {
    "dump": Source(dumps.adapt, "dumps"),
    "pytorch": Source(watchdog.adapt, None),
    "ras": Source(ras.adapt, "ras"),
    "stack": Source(stacks.adapt, "stacks"),
}
