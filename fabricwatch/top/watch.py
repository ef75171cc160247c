"""What is known about the daemon now, across its going away and coming back."""

from collections import deque
from typing import NamedTuple

from fabricwatch.top.client import Reading
from fabricwatch.top.figures import Figures, NicRates, nic_rates

WINDOW = 10  # seconds that a rate covers: counters move in jumps, once for each poll
SHORTEST_WINDOW = 1.5
STUCK_AFTER = 10
SAY_BACK_FOR = 15


class Picture(NamedTuple):
    reading: Reading | None = None  # the latest, however old
    nics: tuple[NicRates, ...] = ()
    trouble: str = ""  # why the reading is not current
    note: str = ""


class Watch:
    """``picture`` is replaced whole, so another thread may draw it."""

    def __init__(self) -> None:
        self.picture = Picture()
        self._earlier: deque[tuple[float, Figures]] = deque()
        self._lost_at: float | None = None
        self._back = (0.0, "")  # until when to say so, and what
        self._ran_at = 0.0  # when the daemon's rules were last seen to have run

    def failed(self, why: str, at: float) -> None:
        # A daemon that starts again may count from 0.
        self._earlier.clear()
        self._lost_at = at if self._lost_at is None else self._lost_at
        self.picture = self.picture._replace(trouble=why, note="")

    def saw(self, reading: Reading) -> None:
        at, figures, last = reading.at, reading.figures, self.picture.reading
        if last and self._lost_at is not None:
            self._back = at + SAY_BACK_FOR, f"The daemon is back after {at - self._lost_at:,.0f} s"
        if not self._earlier or self._earlier[-1][1].now != figures.now:
            self._ran_at = at
        self._lost_at = None
        self._earlier.append((at, figures))
        while len(self._earlier) > 2 and at - self._earlier[0][0] > WINDOW + 0.5:
            self._earlier.popleft()
        since, before = self._earlier[0]
        nics = nic_rates(before, figures, at - since if at - since >= SHORTEST_WINDOW else 0)
        note = self._back[1] if at < self._back[0] else ""
        if at - self._ran_at >= STUCK_AFTER:
            note = f"The daemon answers, but its rules have not run for {at - self._ran_at:,.0f} s"
        self.picture = Picture(reading, tuple(nics), "", note)
