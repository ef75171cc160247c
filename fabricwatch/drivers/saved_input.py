"""One saved file of a replay, as runs of events that can be merged with other files' by time."""

import math
from collections import deque
from collections.abc import Callable
from operator import attrgetter

from fabricwatch import events as e
from fabricwatch.drivers.blocks import Block
from fabricwatch.drivers.timeline import Run, Slicer
from fabricwatch.parsing.job.batches import records_in

MAX_LOOKAHEAD = 20_000
OUTCOMES = frozenset({e.Fault, e.Timeout, e.JobEnd, e.GroupStatus})  # what may say how a job ended
_TIME = attrgetter("time")


class SavedInput:
    def __init__(self, name: str, next_block: Callable[[], Block]) -> None:
        self.name, self.next_block, self.slicer = name, next_block, Slicer()
        self.runs: deque[Run] = deque()
        self.lines = 0
        self.has_begun = False
        self.is_inspector: bool | None = None
        self.lacks_times = False  # some of Inspector's records do
        self._done = self._postponed = False
        self.on_block: Callable[[], None] = lambda: None

    def _more(self) -> list[e.Event]:
        """Reads a block into runs, and returns its events."""
        events, self.lines, is_dump, self._done = self.next_block()
        self.on_block()
        if not events:
            return events
        if self.is_inspector is None:
            self.is_inspector = type(events[0]) in (e.Timing, e.P2pTiming)
        # Asked of each run instead, this would fetch records that have left the processor's cache.
        self.lacks_times |= self.is_inspector and not all(map(_TIME, events))
        if is_dump:
            self.runs += self.slicer.runs([event for event in events if isinstance(event, e.Timing)])
            # Its time is that of its last entry, but it was written when everything else was over.
            self.runs.append(Run(math.inf, [event for event in events if not isinstance(event, e.Timing)]))
        else:
            self.runs += self.slicer.runs(events)
        return events

    def upcoming(self, is_outcome: Callable[[e.Event], bool]) -> float | None:
        """Returns the second of the next run, or None at the end."""
        while not self.runs and not self._done:
            self._more()
        if not self.runs:
            return None
        return math.inf if self._postponed else self.runs[0].second or self._place_undated(is_outcome)

    def _place_undated(self, is_outcome: Callable[[e.Event], bool]) -> float:
        """Returns the second of a run that comes before the file's first time."""
        events = self.runs[0].events
        outcomes = (at for at, event in enumerate(events) if type(event) in OUTCOMES and is_outcome(event))
        if (cut := next(outcomes, None)) is None:
            return 0
        if cut:
            self.runs[0] = Run(0, events[cut:])
            self.runs.appendleft(Run(0, events[:cut]))
            return 0
        # How a job ended must not come before what other files say about its course.
        held = sum(records_in(run.events) for run in self.runs)
        while not self.slicer.first and not self._done and held < MAX_LOOKAHEAD:
            held += records_in(self._more())
        self._postponed = not self.slicer.first
        self.runs = deque(Run(run.second or self.slicer.first // 1, run.events) for run in self.runs)
        return math.inf if self._postponed else self.runs[0].second
