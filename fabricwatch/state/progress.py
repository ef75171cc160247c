"""When a job last moved, and how long its gaps normally are.

Each signal (collective lines, timing records, step lines, RAS counts, RDMA traffic) learns its own normal gap.
``silence`` measures against those.
"""

import math
import re
from statistics import median

from msgspec import Struct, field

from fabricwatch.config import StallConfig
from fabricwatch.events import Bar, Checkpoint, Evaluation, Serving, Step
from fabricwatch.state.activity import Activity
from fabricwatch.state.pace import Pace
from fabricwatch.state.step_blocks import StepLines
from fabricwatch.structs import often_set

RESOLUTION = 0.05  # beats closer than this are one beat
MAX_TRAINERS = 16
START_UP_CALLS = 100  # by RAS's count, broadcasts aside
MAX_RECURRING = 256
KEPT_STEPS, LEARNING_STEPS, BASELINE_STEPS, LATEST_STEPS = 40, 15, 12, 9
CLEARLY_FASTER = 0.9
KEPT_SAVES = 8
SAMPLE_JITTER = 0.5

# What changes when a line is merely printed again: the time of day, and a bar's clocks and rate.
_CLOCKS = re.compile(r"\[[\d:]+<.*|\d+:\d\d(?::\d\d)?(?:[.,]\d+)?")


def a_while(config: StallConfig) -> float:
    """Returns the seconds for which calls must go on to count as work, and not as setting up or shutting down."""
    return config.gap_multiple * config.floor


class Traffic(Struct):
    """RDMA traffic is known by intervals: there was some after ``since``, and none after ``until``."""

    since: float = 0.0
    until: float = 0.0
    watched_until: float = 0.0
    idle: Pace = field(default_factory=Pace)
    own: bool = False  # a NIC that the job chose has reported, so the host's others say nothing about it


@often_set
class Trainer(Struct):
    step: int | None = None
    time: float | None = None
    steps: int = 0


@often_set
class StepHistory(Struct):
    recent: list[tuple[float, float]] = []  # time and duration
    count: int = 0
    baseline: float | None = None
    learned_at: float = 0.0

    def add(self, steps: list[tuple[float, float]]) -> None:
        """Takes steps' times and durations."""
        recent = self.recent
        for step in steps:
            recent.append(step)
            # Only ever lowered, so that it cannot learn from a fault.
            if self.baseline is None or step[1] < CLEARLY_FASTER * self.baseline:
                self._learn(step[0])
        del recent[:-KEPT_STEPS]
        self.count += len(steps)

    def _learn(self, time: float) -> None:
        if len(self.recent) >= LEARNING_STEPS:
            usual = median([duration for _, duration in self.recent[-BASELINE_STEPS:]])
            if self.baseline is None or usual < CLEARLY_FASTER * self.baseline:
                self.baseline, self.learned_at = usual, time

    def is_slow(self, share: float) -> bool:
        """Says whether the latest step took longer than the baseline by more than that share."""
        return self.baseline is not None and self.recent[-1][1] > (1 + share) * self.baseline


class Save(Struct):
    event: Checkpoint
    began: float
    ended: float | None = None


@often_set
class Progress(Struct):
    signals: dict[str, Pace] = {}
    traffic: Traffic = field(default_factory=Traffic)
    trainers: dict[str, Trainer] = {}
    history: StepHistory = field(default_factory=StepHistory)
    saves: list[Save] = []
    last_step: Step | None = None
    steps_per_line: int = 0
    started: bool = False
    recurring: dict[str, tuple[int, float]] = {}
    pause: Checkpoint | Evaluation | None = None
    paused_at: float = 0.0  # the latest beginning or end
    steps_since_pause: int = 2
    end_is_undated: bool = False  # so the pause may have lasted until the next step
    finishing: bool = False
    undated: int = 0  # progress without a time since the last with one
    usual_undated: int = 0
    activity: Activity = field(default_factory=Activity)
    explained_at: float = 0.0  # a gap that holds this time says nothing about the job's pace
    steady: dict[str, tuple[float, float]] = {}  # in start-up: from when to when each signal has kept going

    @property
    def last(self) -> float:
        last = 0.0
        for pace in self.signals.values():  # asked at every tick, and max() takes four times as long
            last = pace.last if pace.last > last else last
        return last

    @property
    def step_seconds(self) -> float | None:
        return (
            median([seconds for _, seconds in self.history.recent[-LATEST_STEPS:]])
            if self.history.recent
            else None
        )

    @property
    def is_server(self) -> bool:
        """Whether the job answers requests. A trainer can have a server inside it, for its rollouts."""
        return bool(self.activity.requests) and (not self.last_step or self.finishing)

    @property
    def is_finishing(self) -> bool:
        """Whether it has reached its last step. For a server, that was the end of a bar that loaded something."""
        return self.finishing and not self.is_server

    @property
    def served_at(self) -> float:
        """When a server last got ready, took requests or made tokens. 0 for any other job."""
        return self.activity.moved_at if self.activity.requests and self.is_server else 0.0

    @property
    def is_idle_server(self) -> bool:
        return self.is_server and not self.activity.has_requests

    @property
    def could_run_graphs(self) -> bool:
        """Whether the counts of calls may have stopped because CUDA graphs replay them."""
        return "ras" in self.signals or (self.signals.keys() == {"collective"} and not self.started)

    def beat(self, signal: str, time: float) -> None:
        if not time:
            self.undated += 1
            return
        pace = self.signals.get(signal) or self.signals.setdefault(signal, Pace())
        if time - pace.last < RESOLUTION:
            return
        # Only the first beat has everything undated before it, which may be whole files.
        if self.undated:
            self.usual_undated = max(self.usual_undated, self.undated) if pace.beats else self.usual_undated
            self.undated = 0
        pace.beat(time, self.paused_at < pace.last - 1 and self.explained_at <= pace.last)

    def recur(self, what: str, time: float, config: StallConfig) -> None:
        """Ends start-up once the same operation keeps coming back. A job may print no step lines."""
        if len(self.recurring) > MAX_RECURRING:
            self.recurring.clear()
        count, first = self.recurring.get(what, (0, time))
        self.recurring[what] = count + 1, first
        shortest = max(2, config.startup_steps * (self.step_seconds or 0))
        if count + 1 >= config.startup_steps and time - first >= shortest:
            self.started, self.recurring = True, {}

    def keep_on(self, signal: str, time: float, config: StallConfig) -> None:
        """Ends start-up once calls of any sizes have gone on for a while, with no gap that would be a stall."""
        first, last = self.steady.get(signal, (time, time))
        normal = self.signals[signal].normal
        first = first if time - last <= self.limit(normal or 0, config) else time
        self.steady[signal] = first, time
        if normal and time - first >= max(a_while(config), config.startup_steps * (self.step_seconds or 0)):
            self.started, self.recurring, self.steady = True, {}, {}

    def add_steps(self, lines: StepLines, config: StallConfig) -> list[float]:
        """Records step lines. Returns those of their durations that say something about the job's speed."""
        if not (trainer := self.trainers.get(name := lines[0][0].trainer)):
            if len(self.trainers) >= MAX_TRAINERS:
                return []
            trainer = self.trainers[name] = Trainer()
        timed, latest, pace, steps_per_line = [], None, self.signals.get("step"), 0
        for event, time in lines:
            step, duration, own_time = event.step, event.duration, event.time or event.observed
            if step is None or trainer.step is None:
                steps_per_line = 0
            elif step > trainer.step:
                steps_per_line = step - trainer.step
                if duration is None and own_time and trainer.time and own_time > trainer.time:
                    duration = (own_time - trainer.time) / steps_per_line
            elif step < trainer.step:
                steps_per_line = 1  # a new epoch or stage, after a pause
            else:
                continue  # every rank may print the line
            latest, trainer.step, trainer.time = event, step, own_time
            trainer.steps += steps_per_line or 1
            if not (pace and time and time - pace.last < RESOLUTION):
                self.beat("step", time)
            self.steps_since_pause += 1
            # The line of the step before a save can come just after the save's own.
            if self.pause and (self.steps_since_pause > 1 or (step or 0) > (self.pause.step or math.inf)):
                self.pause = None
            if duration and self.steps_since_pause > 1:
                timed.append((time, duration))
        if latest:
            self.history.add(timed)
            self.started = self.started or trainer.steps >= config.startup_steps
            self.finishing = latest.step is not None and latest.step == latest.total
            self.last_step, self.steps_per_line = latest, steps_per_line
            self.activity.end_bar()
        return [duration for _, duration in timed]

    def announce(self, event: Checkpoint | Evaluation, time: float) -> None:
        """Records the beginning or the end of a save or an evaluation."""
        if self._is_repeat(event):
            return
        self.end_is_undated = event.state == "end" and not (event.time or event.observed)
        if isinstance(event, Checkpoint) and time:
            if event.state == "begin":
                self.saves = [*self.saves[1 - KEPT_SAVES :], Save(event, time)]
            elif self.saves:
                self.saves[-1].ended = time
        if event.state == "begin":
            self.pause = event
        elif type(self.pause) is type(event):
            self.pause = None
        self.paused_at, self.steps_since_pause = max(self.paused_at, time), 0

    def _is_repeat(self, event: Checkpoint | Evaluation) -> bool:
        """Says whether the open pause's line has come again with nothing new, as from a heartbeat or a bar at rest."""
        if not self.pause or event.state != "begin" or self.steps_since_pause or self.last > self.paused_at:
            return False
        return _CLOCKS.sub("", event.text) == _CLOCKS.sub("", self.pause.text)

    def draw(self, bar: Bar, time: float) -> None:
        """Records a progress bar that counts no steps."""
        self.activity.draw(bar, time, self.last)
        self.explained_at = max(self.explained_at, self.activity.moved_at)

    def serve(self, status: Serving, time: float) -> None:
        """Records a server's status. Its start-up ends with its first request."""
        self.activity.serve(status, time)
        self.explained_at = max(self.explained_at, self.activity.moved_at)
        self.started |= self.is_server and bool(status.requests or status.tokens_per_second)

    def resume(self, time: float) -> None:
        """Records the end of a suspension, from which the silence starts again."""
        self.paused_at, self.steps_since_pause = max(self.paused_at, time), 0

    def start_again(self, time: float) -> None:
        """Records that a new stage of the job begins, with a start-up of its own."""
        self.started, self.trainers, self.last_step = False, {}, None
        self.recurring, self.steady = {}, {}
        self.resume(time)

    def carried(self, start: float, end: float, moving: bool, own: bool, config: StallConfig) -> None:
        """Records whether a NIC carried traffic in one interval. ``own`` says that the job chose that NIC."""
        traffic = self.traffic
        if traffic.own and not own:
            return
        traffic.own = own
        traffic.watched_until = max(traffic.watched_until, end)
        if not moving or end < traffic.until + RESOLUTION:
            return
        if traffic.until and start >= traffic.until - SAMPLE_JITTER:
            traffic.idle.beats += 1
            if self.paused_at < traffic.until - 1:
                traffic.idle.learn(max(0.0, start - traffic.until), end)
        traffic.since, traffic.until = max(traffic.since, start), end
        if not self.signals and traffic.idle.beats >= 2 * config.startup_steps:
            self.started = True

    def limit(self, gap: float, config: StallConfig) -> float:
        """Returns the longest silence that is normal for a signal with this gap."""
        return max(config.floor, config.gap_multiple * max(gap, self.step_seconds or 0))

    def is_recent(self, now: float, config: StallConfig) -> bool:
        """Says whether the latest progress is within every limit that ``silence`` could apply."""
        quiet = now - (last := self.last)
        if last and (quiet < config.floor or quiet < self.limit(0, config)):
            return True
        served_at = self.served_at
        return bool(served_at) and now - served_at < self.limit(max(self.activity.gaps, default=0), config)

    def absorb(self, other: "Progress") -> None:
        for name, pace in other.signals.items():
            if name not in self.signals or pace.beats > self.signals[name].beats:
                self.signals[name] = pace
        if other.last_step and not self.last_step:
            self.trainers, self.history, self.last_step = other.trainers, other.history, other.last_step
            self.finishing = other.finishing
        self.pause, self.saves = self.pause or other.pause, self.saves or other.saves
        self.paused_at = max(self.paused_at, other.paused_at)
        self.started |= other.started
        if other.activity.moved_at > self.activity.moved_at:
            self.activity, other.activity = other.activity, self.activity
        self.activity.requests = other.activity.requests | self.activity.requests

    def shift(self, delta: float) -> None:
        """Follows a jump of the clock."""
        for pace in (*self.signals.values(), self.traffic.idle):
            pace.last += delta
            pace.first += delta
            for gap in pace.gaps:
                gap.at += delta
        self.paused_at += delta * bool(self.paused_at)
        self.traffic = Traffic(idle=self.traffic.idle, own=self.traffic.own)
        self.activity.moved_at += delta * bool(self.activity.moved_at)
        self.explained_at += delta * bool(self.explained_at)
        self.recurring, self.steady = {}, {}
