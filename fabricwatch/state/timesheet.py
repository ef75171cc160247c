"""Adds up how long a job trained, saved and evaluated, in constant space.

Time counts as work only where step lines show it. The lines are cut into stretches of a few seconds, so that
coarse stamps and buffered output even out. A stretch is work, less the pauses that were timed within it, and less
what it took beyond its steps. That excess belongs to a pause if one was announced, and otherwise to nothing.

Lines with no time show work only if they state a step's duration. Each trainer has a tally of its own, since two
of them often print the same steps.
"""

from statistics import median
from typing import Literal

from msgspec import Struct

from fabricwatch.events import Checkpoint, Evaluation, Step
from fabricwatch.state.step_blocks import StepLines
from fabricwatch.structs import often_set

STRETCH = 5  # seconds
KEPT_STRETCHES = 7
TOLERANCE = 1.1  # times its stated duration that a step may take by the clock
OUTLIER = 2  # times the usual duration, beyond which a step is more than work
MAX_TALLIES = 16

Pause = Literal["save", "evaluation"]


@often_set
class Tally(Struct):
    """The work that one trainer's lines show."""

    lines: int = 0
    first_step: int | None = None
    step: int | None = None
    at_total: bool = False  # so its count may start again, with the next epoch
    first_at: float = 0.0
    last_at: float = 0.0
    opening: float = 0.0  # seconds of work before its first line
    worked: float = 0.0  # from there to the open stretch
    being_saved: float | None = None  # the work that the open save holds
    saved: float = 0.0  # the work that the last completed save holds
    recent: list[float] = []  # seconds for a step, in each of the latest stretches
    excess: dict[Pause, float] = {}
    outliers: float = 0.0  # the excess of very long steps that nothing announced

    # ---- The open stretch
    since: float = 0.0
    steps: int = 0
    stated: float | None = 0.0  # the sum of its steps' durations; None if a line gives none
    paused: float = 0.0
    announced: Pause | None = None  # a pause in it that could not be timed

    @property
    def total(self) -> float:
        return self.opening + self.worked + max(0.0, self.last_at - self.since - self.paused)

    def add(self, event: Step, time: float) -> bool:
        """Records a step line. Returns whether it said anything new."""
        step, before = event.step, self.step
        advance = 1 if step is None or before is None else step - before
        if advance <= 0:
            # Every rank may print the line, and one may lag behind another.
            if not advance or not (time > 0.0 or self.at_total):
                return False
            advance = 1
        self.step, self.at_total = step, step == event.total
        duration = event.duration or 0.0
        if not self.lines:
            self.first_step, self.opening = step, duration
        elif self.since:
            self.steps += advance
            if self.stated is not None:
                self.stated = self.stated + advance * duration if duration and step else None
        else:
            self.worked += advance * duration
        if self.lines == 1:
            # The first line stands for as many steps as the second, unless the job had only just begun.
            each = duration or (max(0.0, time - self.since - self.paused) / advance if self.since else 0)
            self.opening = each * min(advance, self.first_step or 1)
        self.lines += 1
        if time:
            if time > self.last_at:
                self.first_at, self.last_at = self.first_at or time, time
            if time - self.since >= STRETCH:
                self._close(time)
        return True

    def _close(self, time: float) -> None:
        if self.since:
            spent = max(0.0, time - self.since - self.paused)
            work = self.stated if self.stated and spent > TOLERANCE * self.stated else spent
            usual = self.steps * median(self.recent) if self.recent else work
            self.recent = [*self.recent[1 - KEPT_STRETCHES :], work / self.steps]
            if self.announced or work > OUTLIER * usual:
                self.outliers += 0 if self.announced else work - usual
                work = min(work, usual)
            if self.announced:
                self.excess[self.announced] = self.excess.get(self.announced, 0) + spent - work
            # The first stretch had nothing to be compared with, and often holds a compilation.
            if not self.recent[2:] and usual > OUTLIER * work:
                self.worked, self.opening = self.worked * work / usual, self.opening * work / usual
            self.worked += work
        self.since, self.steps, self.stated, self.paused, self.announced = time, 0, 0.0, 0.0, None


class Timesheet(Struct):
    tallies: dict[str, Tally] = {}
    timed: dict[Pause, float] = {}  # seconds in pauses that have both ends, and no step between them
    open: dict[Pause, float] = {}  # when each began, until a step follows
    has_begun_a_save: bool = False
    has_ended_a_save: bool = False
    resumed_at: float = 0.0  # the end of the latest pause

    @property
    def main(self) -> Tally:
        """The tally that shows the most work. Of two that show about as much, the one with times is better."""
        tallies = self.tallies.values()
        return max(
            tallies, key=lambda t: (t.total * (TOLERANCE if t.last_at else 1), t.lines), default=Tally()
        )

    @property
    def mentions_saves(self) -> bool:
        return self.has_begun_a_save or self.has_ended_a_save

    def seconds_in(self, pause: Pause) -> float:
        return self.timed.get(pause, 0.0) + self.main.excess.get(pause, 0.0)

    def add_steps(self, lines: StepLines) -> None:
        """Adds step lines to their trainer's tally."""
        tally, has_moved = self.tallies.get(lines[0][0].trainer), False
        for event, time in lines:
            # Some trainers print step 0 before they load a checkpoint.
            if event.step == 0:
                continue
            if tally is None:
                if len(self.tallies) >= MAX_TALLIES:
                    return
                tally = self.tallies[event.trainer] = Tally()
            if tally.add(event, time):
                has_moved = True
        if has_moved and self.open:
            self.open = {}
        # A trainer that never says when a save has ended shows it by going on.
        if has_moved and tally and tally.being_saved is not None and not self.has_ended_a_save:
            tally.saved = tally.being_saved

    def announce(self, event: Checkpoint | Evaluation, time: float) -> None:
        pause: Pause = "save" if isinstance(event, Checkpoint) else "evaluation"
        if event.state == "begin":
            self._begin(pause, time)
        else:
            self._end(pause, time)

    def _begin(self, pause: Pause, time: float) -> None:
        if pause in self.open:
            return  # every rank may print the line
        self.open[pause] = time
        self.has_begun_a_save |= pause == "save"
        for tally in self.tallies.values():
            tally.announced = pause
            if pause == "save":
                tally.being_saved = tally.total

    def _end(self, pause: Pause, time: float) -> None:
        began = self.open.pop(pause, 0.0)
        seconds = max(0.0, time - max(began, self.resumed_at)) if began and time else None
        if seconds is not None:
            self.timed[pause] = self.timed.get(pause, 0.0) + seconds
        self.resumed_at = max(self.resumed_at, time)
        self.has_ended_a_save |= pause == "save"
        for tally in self.tallies.values():
            if pause == "save":
                tally.saved = tally.total if tally.being_saved is None else tally.being_saved
                tally.being_saved = None
            tally.paused += seconds or 0
            tally.announced = pause if seconds is None else None

    def fuller(self, other: "Timesheet") -> "Timesheet":
        """Picks one of two sheets that have turned out to be of one job."""
        return max(self, other, key=lambda sheet: (sheet.main.total, sheet.mentions_saves))

    def shift(self, delta: float) -> None:
        """Follows a jump of the clock. A time of 0 is unknown, and stays so."""
        self.open = {pause: time and time + delta for pause, time in self.open.items()}
        self.resumed_at += delta * bool(self.resumed_at)
        for tally in self.tallies.values():
            if tally.since:
                tally.first_at, tally.last_at = tally.first_at + delta, tally.last_at + delta
                tally.since += delta
