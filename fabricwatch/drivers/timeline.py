"""Event time as the engine's clock.

The rules run on whole seconds of event time, so where the input was cut into blocks changes nothing.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter

from msgspec import Struct

from fabricwatch import events as e
from fabricwatch.engine import Engine
from fabricwatch.parsing.job.batches import CallBatch

Emit = Callable[[Sequence[e.Event]], None]

JUMP = 900  # the smallest difference between time zones
MAX_HELD = 200_000
# NCCL stamps its warnings in local time, even amid lines in UTC. A jump there is no time passing.
_INCIDENTAL = (e.NcclWarning, e.Fault, e.Setup, e.Channel, e.Communicator)
_TIME = attrgetter("time")
_PROGRESS = (e.Step, e.Collective, CallBatch, e.Pause)


class Run(Struct, gc=False):
    second: float  # 0 before any time is known
    events: list[e.Event]


class Slicer:
    """Cuts one source's events into runs by second. Those with no time, or an earlier one, stay in place.

    One odd stamp proves nothing: a line can be in another zone than its neighbours. So a sign of progress that
    jumps far ahead counts as happening now, until a later one shows that the clock has really moved.
    """

    def __init__(self) -> None:
        self.first = self.second = self.latest = 0.0
        self._unconfirmed = 0.0  # the time that such a line gave
        self._far: float = JUMP

    def runs(self, events: list[e.Event]) -> list[Run]:
        runs, start, latest, end = [], 0, self.latest, self.second + 1
        for at, event in enumerate(events):
            if (time := event.observed or event.time or 0.0) > latest:
                if time >= end:
                    if latest and time - latest > JUMP and self._is_odd(event, time, latest):
                        continue
                    if at > start:
                        runs.append(Run(self.second, events[start:at]))
                    start, self.second, self.first = at, time // 1, self.first or time
                    end, self._unconfirmed = self.second + 1, 0.0
                latest = time
        self.latest = latest
        return [*runs, Run(self.second, events[start:])] if events else []

    def _is_odd(self, event: e.Event, time: float, latest: float) -> bool:
        if isinstance(event, _INCIDENTAL):
            return True
        if not isinstance(event, _PROGRESS) or event.observed or time - latest <= self._far:
            return False
        if self._unconfirmed and time >= self._unconfirmed + 1:
            # Lines can be this far apart in a job with very long steps.
            self._far = max(JUMP, 3 * (time - self._unconfirmed))
            return False
        self._unconfirmed, event.observed = self._unconfirmed or time, latest
        return True


class Timeline:
    def __init__(self, engine: Engine, emit: Emit) -> None:
        self._engine, self._emit = engine, emit
        self._second, self._timers = 0.0, engine.timers()
        self._timings: list[e.Event] = []

    def play(self, run: Run) -> None:
        """Feeds one run at its second."""
        self.advance(run.second)
        self._feed(run.events)

    def merge(self, run: Run) -> None:
        """Holds a run of Inspector's until its second is over, since the ranks must be seen side by side."""
        if run.second > self._second:
            self.advance(run.second)
        self._timings += run.events
        if len(self._timings) > MAX_HELD:
            self.flush()

    def advance(self, second: float, unseen: bool = False) -> None:
        if second <= self._second:
            return
        self.flush()
        if self._second and second > self._second + 1:
            self._emit(self._engine.tick(self._second + 1))
        if unseen:
            self._engine.lose_sight()
        # A live run would have paged within a gap, on a failure that is stale by its end.
        for later in self._timers if self._second else ():
            if self._second + later >= second:
                break
            self._emit(self._engine.tick(self._second + later))
        self._second = second
        self._emit(self._engine.tick(second))

    def flush(self) -> None:
        if self._timings:
            timings, self._timings = self._timings, []
            self._feed(sorted(timings, key=_TIME))

    def _feed(self, events: list[e.Event]) -> None:
        if events:
            self._engine.feed(events)
            self._emit(events)

    def finish(self, latest: float) -> None:
        self.flush()
        self._emit(self._engine.finish(latest))
