"""Everything in an input that a baseline is made from or compared with."""

from collections.abc import Sequence
from dataclasses import dataclass

from fabricwatch import events as e
from fabricwatch.archive.file import Series
from fabricwatch.baseline.sweeps import Sweep, Sweeps
from fabricwatch.baseline.transfers import Transfers
from fabricwatch.errors import FabricwatchError


@dataclass
class Measured:
    sweeps: list[Sweep]
    jobs: list[Series]
    notes: list[str]


class Collector:
    """Give ``feed`` to ``Analysis.read``, then call ``close`` once."""

    def __init__(self) -> None:
        self._sweeps, self._transfers = Sweeps(), Transfers()

    def feed(self, events: Sequence[e.Event]) -> None:
        self._sweeps.feed(events)
        for event in events:
            if type(event) is e.Timing:
                self._transfers.add(event)

    def close(self) -> Measured:
        """Raises FabricwatchError if there was nothing to measure."""
        transfers = self._transfers
        sweeps, jobs, notes = self._sweeps.close(), transfers.close(), []
        if not sweeps and not jobs:
            raise FabricwatchError(
                f"none of the {transfers.records:,} Inspector records gives a transfer time: that takes "
                "several ranks' records of the same collectives, past the warm-up"
                if transfers.records
                else "the input holds no nccl-tests sweep and no Inspector timings"
            )
        if over_tcp := sum(len(sweep.hosts) > 1 and sweep.transport.is_tcp for sweep in sweeps):
            notes.append(f"{over_tcp:,} of {len(sweeps):,} sweeps ran over TCP, and used no RDMA")
        if transfers.partial:
            notes.append("some ranks' timings are missing, so transfer times may include waiting for them")
        if transfers.unjoined:
            notes.append(f"collectives left out because not every rank recorded them: {transfers.unjoined:,}")
        return Measured(sweeps, jobs, notes)
