"""What the pictures need of the event stream. The engine keeps only the present."""

from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from fabricwatch import events as e
from fabricwatch.breakdown.ledger import Call, Ledger, Series
from fabricwatch.config import Config
from fabricwatch.report.bins import Bins
from fabricwatch.report.lateness import Lateness
from fabricwatch.report.network import Fabric
from fabricwatch.state.job import Job
from fabricwatch.state.series import size_class
from fabricwatch.state.state import State

MAX_PAUSES = 10_000
MAX_NAMES = 200_000
MAX_CURVES = 20_000


class History:
    def __init__(self, state: State, config: Config) -> None:
        self.lateness, self.fabric = Lateness(), Fabric(config.ecn)
        self.ledger = Ledger(state, self._call, on_handover=self.lateness.add_handover)
        self.steps: Bins[str] = Bins(0.25)  # durations, by source
        self.numbered_steps: Bins[str] = Bins(1)  # the same by step number, for lines without a time
        self.calls: Bins[str] = Bins(0.25)  # COLL lines, by source
        self.transfers: Bins[tuple[Series, int]] = Bins(1 / 64)  # by size class
        self.sizes: dict[tuple[Series, int], int] = {}  # a real one of each class
        self.pauses: deque[e.Pause] = deque(maxlen=MAX_PAUSES)
        self.names: dict[str | None, str] = {}  # "host", "switch" or "address"
        self._last_steps: dict[str, e.Step] = {}
        self._paused: set[str] = set()  # sources whose next step time includes a save or an evaluation

    def add(self, events: Sequence[e.Event]) -> None:
        self.ledger.add(events)
        names = self.names if len(self.names) < MAX_NAMES else {}
        for event in events:
            if event.host not in names:
                names[event.host] = "host"
            if isinstance(event, e.Collective):
                if event.time:
                    self.calls.add(event.source, event.time, 1)
            elif not isinstance(event, e.Timing):
                self._rare(event, names)

    def period(self, job: Job) -> float:
        """About a step. In narrower bins a picture would show which operation fell where, and no trend."""
        if step := job.ranked.step or job.progress.step_seconds:
            return step
        own = set(self.ledger.series(job))
        rows = [
            sorted(row) for (series, _), row in self.transfers.rows.items() if series in own and len(row) > 8
        ]
        return self.transfers.width * max(
            (median(b - a for a, b in pairwise(row)) for row in rows), default=1
        )

    def _rare(self, event: e.Event, names: dict[str | None, str]) -> None:
        if isinstance(event, (e.Counter, e.Buffer, e.Histogram, e.Link, e.Neighbour)):
            names[event.switch] = "switch"
        match event:
            case e.Counter():
                self.fabric.count(event)
            case e.Buffer():
                self.fabric.fill(event)
            case e.Histogram():
                self.fabric.histogram(event)
            case e.Step():
                self._step(event)
            case e.Pause():
                self.pauses.append(event)
                self._paused.add(event.source)
            case e.Link():
                names[event.address] = "address"
            case e.Neighbour():
                names.setdefault(event.remote_host, "host")

    def _step(self, event: e.Step) -> None:
        last = self._last_steps.get(event.source)
        # Every rank may print the line, and a progress bar may repeat it.
        if last and last.trainer != event.trainer and last.trainer != "tqdm":
            return
        if last and last.trainer == event.trainer and event.step is not None and event.step == last.step:
            return
        self._last_steps[event.source], duration = event, event.duration
        if event.source in self._paused:
            self._paused.remove(event.source)
            return
        if duration is None and last and last.time and event.time and event.time > last.time:
            duration = (event.time - last.time) / max(1, (event.step or 0) - (last.step or 0))
        if duration and event.time:
            self.steps.add(event.source, event.time, duration)
        elif duration and event.step is not None:
            self.numbered_steps.add(event.source, event.step, duration)

    def _call(self, call: Call) -> None:
        stream, fastest = call[0]
        if not (time := fastest.time):
            return
        key = stream.series, size_class(fastest.bytes)
        if key in self.transfers.rows or len(self.transfers.rows) < MAX_CURVES:
            self.transfers.add(key, time, fastest.duration)
            self.sizes[key] = fastest.bytes
        self.lateness.add_call(call, time)
