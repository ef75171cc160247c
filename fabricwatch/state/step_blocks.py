"""The arithmetic on one block of step times: its median, its work, its spikes, and where a rise in it begins."""

from msgspec import Struct

from fabricwatch.events import Step
from fabricwatch.structs import often_set

ROUND_STEPS = 100

# Lines that follow each other, of one source, trainer and total. Each has the time at which it counts, or 0.
StepLines = list[tuple[Step, float]]


class Sample(Struct, array_like=True, gc=False):
    """One line, or several where a line covers too little time to be measured."""

    seconds: float  # for each step
    steps: int
    work: float  # in each step, in whatever unit; 0 if unknown
    time: float  # 0 if unknown
    line: Step  # the last
    starts_over: bool  # the count of steps has just begun again


class Level(Struct, array_like=True, gc=False):
    """The median of a block, or of several."""

    seconds: float
    spread: float  # from the lower quartile to the median, which spikes do not move
    work: float
    samples: int
    line: Step  # one that shows it
    rhythm: float  # the multiple of it that a fifth of the steps reach

    def allowing(self, work: float) -> float:
        """Returns the time for a step with that much work. Less work need not take less time."""
        return self.seconds * (work / self.work if work > self.work > 0 else 1)


@often_set
class Spikes(Struct, array_like=True, gc=False):
    """Those of one block."""

    seconds: float  # of the whole block
    lost: float = 0.0
    count: int = 0
    worst: Sample | None = None


def work_of(event: Step, previous: Step, steps: int, seconds: float) -> float:
    """Returns a measure of a step's work that its time grows no faster than. Attention is quadratic in length."""
    batch, length = event.batch or 0.0, event.sequence_length
    if not length and event.tokens and previous.tokens and event.tokens > previous.tokens:
        tokens = (event.tokens - previous.tokens) / steps
        return tokens * tokens / batch if batch else tokens
    if length:
        return (batch or 1) * length * length
    return batch or (event.throughput or 0.0) * seconds


def level_of(block: list[Sample]) -> Level:
    """Returns the median. Where work differs between steps, their times are scaled to the median work first."""
    works = sorted([sample.work for sample in block])
    work = works[len(works) // 2]
    if 0 < works[0] < works[-1]:
        times = [sample.seconds * min(1, work / sample.work) for sample in block]
    else:
        times = [sample.seconds for sample in block]
    ordered = sorted(times)
    middle = ordered[(len(ordered) - 1) // 2]
    spread = middle - ordered[(len(ordered) - 1) // 4]
    rhythm = ordered[-max(min(2, len(block)), len(block) // 5)] / middle
    return Level(middle, spread, work, len(block), block[times.index(middle)].line, rhythm)


def onset_in(samples: list[Sample], usual: Level, ratio: float) -> int:
    """Returns the place from which most samples are above that multiple of the usual time, and before it few."""
    best, onset, score = 0, len(samples) - 1, 0
    for at in reversed(range(len(samples))):
        score += 1 if samples[at].seconds > ratio * usual.allowing(samples[at].work) else -1
        if score > best:
            best, onset = score, at
    return onset


def spikes_in(block: list[Sample], usual: Level, multiple: float) -> Spikes:
    """Returns the steps of a block that took over that multiple of the usual time."""
    found = Spikes(sum([sample.seconds * sample.steps for sample in block]))
    least, was_long = multiple * usual.seconds, False
    for sample in block:
        is_long = sample.seconds > least and sample.seconds > multiple * usual.allowing(sample.work)
        if is_long and not _may_be_no_step(sample):
            found.lost += (sample.seconds - usual.allowing(sample.work)) * sample.steps
            found.count += not was_long
            found.worst = sample if not found.worst or sample.seconds > found.worst.seconds else found.worst
        was_long = is_long
    return found


def recurring_share(blocks: list[Spikes], least: int) -> float:
    """Returns the share of the time that spikes cost, if at least so many blocks have any.

    One long pause is no habit, so the worst block's are left out.
    """
    losses = [block.lost for block in blocks if block.count]
    if len(losses) < max(least, 1):
        return 0.0
    return (sum(losses) - max(losses)) / (sum([block.seconds for block in blocks]) - max(losses) or 1)


def _may_be_no_step(sample: Sample) -> bool:
    """Says whether a long gap between two lines has a harmless reading.

    Trainers evaluate and save at round step numbers, and many do not say so. And output that waited in a buffer
    looks like a long step to a reader that times its arrival.
    """
    line = sample.line
    is_round = line.step is not None and line.step % ROUND_STEPS <= sample.steps
    return not line.duration and (is_round or not line.time)
