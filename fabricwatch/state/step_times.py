"""Finds lasting rises and recurring spikes in the times that a trainer's own lines give.

Lines are gathered into blocks of about ten steps, and only a block's median is judged, so one long step counts
for nothing and a line costs little. A block is slow if it exceeds the usual time by more than a fixed share, and
by more than the job's own noise explains. The usual time never learns from slow blocks.

Whatever the log explains is left out: warm-up, saves, evaluation, more work in a step, and a new stage that
counts its steps from the start. A log may have no time stamps, so nothing here waits for a tick.

A block has at least 10 steps, 5 lines and 10 s. The usual time is known after two blocks, and from the twelfth
on it can only fall. A rise takes 2 blocks in a row at 1.5 times, 3 at 1.25 times, and 6 below that. Spikes are
steps of over 1.3 times the usual that come in 5 of the last 24 blocks.
"""

from functools import lru_cache
from itertools import dropwhile
from operator import attrgetter
from typing import Literal

from msgspec import Struct, structs

from fabricwatch.config import LatencyConfig
from fabricwatch.events import Checkpoint, Evaluation, Step
from fabricwatch.state.naming import unrotated
from fabricwatch.state.step_blocks import (
    Level,
    Sample,
    Spikes,
    StepLines,
    level_of,
    onset_in,
    recurring_share,
    spikes_in,
    work_of,
)
from fabricwatch.structs import often_set
from fabricwatch.verdict import Evidence, Incident, Lead

MAX_SERIES = 8
MAX_SPELLS = 16  # of one series; the cheapest makes room
WARM_UP_LINES = 3
AFTER_PAUSE = 2  # lines: that of the step before a save can come just after the save's own
# Lines that a save may last: until a trainer has shown that it reports a save's end, and from then on.
FIRST_SAVE, LONGEST_SAVE = 20, 500
# The seconds that a sample covers at least: with exact times, and with whole seconds or times of arrival.
SHORTEST_SAMPLE, SHORTEST_ROUGH_SAMPLE = 0.25, 10
BLOCK_SAMPLES, BLOCK_SECONDS = 5, 10
LEARNING_BLOCKS, BASELINE_BLOCKS = 2, 12
# A rise is lasting after so many blocks in a row, each up by this share and by this multiple of the noise.
PROOFS = ((2, 0.5, 5), (3, 0.25, 4), (6, 0.0, 2))
WITHIN_BLOCKS, BETWEEN_BLOCKS = (
    2.5,
    1.5,
)  # turn the distance from a quartile to the median into a standard error
RECOVERY_BLOCKS = 2
SAME_WORK = 1.1
# A spike is this many times the usual time, and this many spreads above it.
SPIKE_MULTIPLE, SPIKE_SPREADS = 1.3, 9
SPIKE_BLOCKS, LEAST_SPIKY_BLOCKS = 24, 5


class Coincidence(Struct):
    """Something that began together with a spell."""

    lead: Lead
    evidence: Evidence
    proves: str | None = None  # the incident's reason, if this is enough to name a culprit


class SlowSpell(Struct):
    """A stretch of slow steps, or of recurring spikes."""

    kind: Literal["rise", "spikes"]
    usual: Level
    first: Sample
    last: Sample
    lost: float = 0.0  # seconds
    seconds: float = 0.0  # that its steps took
    count: int = 0  # of steps in a rise, or of spikes
    is_open: bool = True
    coincidences: list[Coincidence] = []

    @property
    def began(self) -> float:
        """When its first step began. 0 if the log has no times."""
        return self.first.time and self.first.time - self.first.seconds * self.first.steps

    @property
    def share(self) -> float:
        return self.lost / self.seconds if self.seconds else 0.0

    def charge(self, samples: list[Sample]) -> None:
        """Adds what these steps have cost. By their median, so that a pause among them does not count."""
        level, steps = level_of(samples), sum([sample.steps for sample in samples])
        self.lost += max(0.0, level.seconds - self.usual.allowing(level.work)) * steps
        self.seconds += level.seconds * steps
        self.count, self.last = self.count + steps, samples[-1]


@often_set
class Series(Struct):
    """The lines of one trainer in one source. Progress bars of different lengths are different series."""

    kind: str  # what the copies that other ranks write have in common
    began: int  # the place of its first line among the job's, and of its last
    ended: int = 0
    trust: int = 1  # stated times are better than the gaps between lines, and those better than averages
    seconds: float = 0.0
    skip: int = WARM_UP_LINES
    previous: Step | None = None
    # The open sample, and the open block.
    elapsed: float = 0.0
    steps: int = 0
    starts_over: bool = False
    block: list[Sample] = []
    block_seconds: float = 0.0
    block_steps: int = 0
    # What the closed blocks have shown.
    levels: list[Level] = []  # the latest that were not slow
    usual: Level | None = None
    spread: float = 0.0  # of single steps, as a share of the usual time
    # The least of any block. Every other step may be long by design, as with gradient accumulation.
    rhythm: float = 0.0
    noise: float = 0.0  # of a block's median, as a share of it
    before: list[Sample] = []  # the last block that was not slow
    suspect: list[list[Sample]] = []  # the slow blocks since
    calm: int = 0  # blocks since the open rise last showed
    spikes: list[Spikes] = []
    spells: list[SlowSpell] = []

    def open_spell(self, kind: str) -> SlowSpell | None:
        return next((spell for spell in self.spells if spell.is_open and spell.kind == kind), None)

    def add(self, event: Step, time: float, config: LatencyConfig) -> bool:
        """Records a line. Returns true if it completed a block."""
        previous, steps = self.previous, 1
        if previous and event.step is not None and previous.step is not None:
            steps = event.step - previous.step
            # Every rank may print the line, and some print it late.
            if steps <= 0 and 2 * event.step >= previous.step:
                return False
            if steps < 0:
                self.skip, self.starts_over = max(self.skip, 1), True
        self.previous = event
        if self.skip or not previous:
            self.skip, self.elapsed, self.steps = max(self.skip - 1, 0), 0.0, 0
            return False
        shortest = SHORTEST_SAMPLE
        if event.duration:
            elapsed = event.duration * steps
        elif event.time and previous.time:
            elapsed = event.time - previous.time
            shortest = SHORTEST_SAMPLE if event.time % 1 or previous.time % 1 else SHORTEST_ROUGH_SAMPLE
        elif event.observed and previous.observed:
            elapsed, shortest = event.observed - previous.observed, SHORTEST_ROUGH_SAMPLE
        else:
            return False
        if elapsed < 0.0:
            return False  # the clock was set back
        self.elapsed += elapsed
        self.steps += steps
        if self.elapsed < shortest:
            return False
        seconds = self.elapsed / self.steps
        work = work_of(event, previous, steps, seconds)
        self.block.append(Sample(seconds, self.steps, work, time, event, self.starts_over))
        self.block_seconds += self.elapsed
        self.block_steps += self.steps
        self.elapsed, self.steps, self.starts_over = 0.0, 0, False
        if (
            self.block_steps < config.persist_steps
            or len(self.block) < BLOCK_SAMPLES
            or self.block_seconds < BLOCK_SECONDS
        ):
            return False
        self._close_block(config)
        return True

    def _close_block(self, config: LatencyConfig) -> None:
        block, level = self.block, level_of(self.block)
        self.seconds += self.block_seconds
        self.block, self.block_seconds, self.block_steps = [], 0.0, 0
        if not (usual := self.usual):
            self._learn(level, block)
            return
        rise = level.seconds / usual.allowing(level.work) - 1
        limit = max(config.incident_share / (1 - config.incident_share), PROOFS[-1][2] * self.noise)
        if spell := self.open_spell("rise"):
            self._follow(spell, block, rise > limit / 2)
            return
        if rise > limit:
            self._suspect(block, usual)
            return
        # Slow blocks that led to no lasting rise were spikes.
        multiple = max(SPIKE_MULTIPLE * self.rhythm, (1 + self.spread) ** SPIKE_SPREADS)
        for each in (*self.suspect, block):
            self._watch_spikes(spikes_in(each, usual, multiple), usual, config)
        self._learn(level, block)

    def _learn(self, level: Level, block: list[Sample]) -> None:
        """Takes a block that is not slow into the usual time, which may rise only while there are few."""
        known = self.usual or next(iter(self.levels), level)
        if max(level.work, known.work) > SAME_WORK * min(level.work, known.work):
            self._forget()
        levels, is_young = self.levels, len(self.levels) < BASELINE_BLOCKS
        levels.append(level)
        del levels[:-BASELINE_BLOCKS]
        self.before, self.suspect = block, []
        self.rhythm = min(self.rhythm, level.rhythm) if levels[1:] else level.rhythm
        if len(levels) < LEARNING_BLOCKS:
            return
        ordered = sorted(levels, key=attrgetter("seconds"))
        middle, quartile = ordered[len(ordered) // 2], ordered[len(ordered) // 4]
        self.spread = sum([each.spread for each in levels]) / len(levels) / middle.seconds
        # A median's standard error, by the scatter within blocks and by that between them.
        within = WITHIN_BLOCKS * self.spread / middle.samples**0.5
        between = BETWEEN_BLOCKS * (1 - quartile.seconds / middle.seconds)
        self.noise = max(within, between)
        # The luckiest stretch of a long run is no fair standard.
        if not self.usual or is_young or middle.seconds < (1 - 2 * self.noise) * self.usual.seconds:
            self.usual = middle

    def _forget(self) -> None:
        self.usual, self.levels, self.suspect, self.spikes = None, [], [], []
        if spell := self.open_spell("spikes"):
            spell.is_open = False

    def _suspect(self, block: list[Sample], usual: Level) -> None:
        """Notes a slow block, and opens a spell once there are enough in a row."""
        self.suspect.append(block)
        rises = [level.seconds / usual.allowing(level.work) - 1 for level in map(level_of, self.suspect)]
        if not any(
            len(rises) >= count and min(rises[-count:]) >= max(share, multiple * self.noise)
            for count, share, multiple in PROOFS
        ):
            return
        samples = [sample for each in (self.before, *self.suspect) for sample in each]
        onset = onset_in(samples, usual, 1 + rises[0] / 2)
        if any(sample.starts_over for sample in samples[max(0, onset - 1) : onset + 2]):
            self._forget()  # another stage, or another model
            return
        spell = SlowSpell("rise", usual, samples[onset], samples[-1])
        spell.charge(samples[onset:])
        self.spikes = []
        if spikes := self.open_spell("spikes"):
            spikes.is_open = False
        self.suspect, self.calm = [], 0
        self._keep(spell)

    def _follow(self, spell: SlowSpell, block: list[Sample], is_slow: bool) -> None:
        self.calm = 0 if is_slow else self.calm + 1
        if is_slow:
            spell.charge(block)
        elif self.calm >= RECOVERY_BLOCKS:
            spell.is_open, self.before = False, block

    def _watch_spikes(self, found: Spikes, usual: Level, config: LatencyConfig) -> None:
        window, spell = self.spikes, self.open_spell("spikes")
        window.append(found)
        del window[:-SPIKE_BLOCKS]
        if not (found.count or spell):
            return
        if spell:
            spell.is_open = recurring_share(window, 0) >= config.spike_share / 2
            counted = [found] if spell.is_open else []
        elif recurring_share(window, LEAST_SPIKY_BLOCKS) >= config.spike_share:
            counted = (
                list(dropwhile(lambda each: each.lost < config.spike_share * each.seconds, window)) or window
            )
            first = next(each.worst for each in counted if each.worst)
            self._keep(spell := SlowSpell("spikes", usual, first, first))
        else:
            return
        for each in counted:
            spell.lost, spell.seconds = spell.lost + each.lost, spell.seconds + each.seconds
            spell.count, spell.last = spell.count + each.count, each.worst or spell.last
        if not spell.is_open:
            window.clear()

    def _keep(self, spell: SlowSpell) -> None:
        if len(self.spells) >= MAX_SPELLS:
            self.spells.remove(min(self.spells, key=lambda each: (each.is_open, each.lost)))
        self.spells.append(spell)

    def up_to_date(self, spell: SlowSpell) -> SlowSpell:
        """Returns an open rise with the steps of the unfinished block counted in."""
        if not (spell.is_open and spell.kind == "rise" and self.block) or self.calm:
            return spell
        whole = structs.replace(spell)
        whole.charge(self.block)
        return whole


@lru_cache(maxsize=4096)
def _key(source: str, trainer: str, total: int | None) -> str:
    return f"{unrotated(source)}|{trainer}|{total}"


@often_set
class StepTimes(Struct):
    series: dict[str, Series] = {}
    lines: int = 0
    blocks: int = 0  # that were closed while there was a spell, so that the diagnosis knows when to look
    saving: int = 0  # lines still to leave out for the open save
    save_lines: int = FIRST_SAVE
    incidents: list[Incident] = []  # those that go on, as the diagnosis last found them

    def add(self, lines: StepLines, now: float, is_average: bool, config: LatencyConfig) -> None:
        """Records step lines. ``is_average`` says that their times are smoothed, as a progress bar's are."""
        first = lines[0][0]
        key = _key(first.source, first.trainer, first.total)
        series = self.series.get(key) or self._start(key, first, is_average)
        series.ended = self.lines = self.lines + len(lines)
        for event, time in lines:
            if self.saving:
                series.skip, self.saving = series.skip or 1, self.saving - 1
                self.save_lines = self.save_lines if self.saving else 0
            if series.add(event, time or now, config) and (series.spells or self.incidents):
                self.blocks += 1

    def _start(self, key: str, event: Step, is_average: bool) -> Series:
        if len(self.series) >= MAX_SERIES:
            del self.series[min(reversed(self.series), key=lambda name: self.series[name].seconds)]
        trust = 1 if is_average else 4 if event.duration else 2
        series = self.series[key] = Series(f"{event.trainer}|{event.total}", self.lines + 1, trust=trust)
        return series

    def pause(self, event: Checkpoint | Evaluation) -> None:
        """Leaves out the steps around a save or an evaluation, and those that go on during a save."""
        for series in self.series.values():
            series.skip = max(series.skip, AFTER_PAUSE)
        if isinstance(event, Checkpoint) and event.state == "end":
            self.saving, self.save_lines = 0, LONGEST_SAVE
        elif isinstance(event, Checkpoint):
            self.saving = self.saving or self.save_lines

    def is_running(self, series: Series) -> bool:
        """Says whether a series is still being written, and has not given way to a later stage's."""
        return all(other.began < series.ended or not other.usual for other in self.series.values())

    def leading(self) -> list[Series]:
        """Returns the series that speak for the job. Of those that tell of the same steps, it is the fullest."""
        chosen: list[Series] = []
        for series in self.series.values():
            rivals = [
                other
                for other in chosen
                if other.kind == series.kind or (other.began < series.ended and series.began < other.ended)
            ]
            # With a margin, so that two ranks' copies do not take turns.
            if all(series.trust * series.seconds > 1.5 * other.trust * other.seconds for other in rivals):
                chosen = [other for other in chosen if not any(other is rival for rival in rivals)] + [series]
        return chosen

    def absorb(self, other: "StepTimes") -> None:
        for key, series in other.series.items():
            if len(self.series) < MAX_SERIES:
                self.series.setdefault(key, series)
        self.lines, self.blocks = max(self.lines, other.lines), self.blocks + other.blocks
