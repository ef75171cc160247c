"""Tells whether a log's newest line is first, as log stores and ``journalctl -r`` give it.

Reading a log in the wrong direction turns a failure into a recovery, in either case. And real logs are a little
out of order: ranks interleave, clocks differ, and files are joined by ``cat``. So each kind of evidence votes,
and a log is turned round only by a large majority that has much of one kind, or some of two.
"""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from fabricwatch.parsing.lines.stamps import Calendar, Stamps

MAJORITY = 4  # votes against for each vote in favour
ENOUGH_OF_ONE_KIND = 8
ENOUGH_OF_TWO_KINDS = 4
_START_UP_VOTES = 4  # for each process
_TRACEBACK_VOTES = 8
_GLANCE = 6
_FIRST_PART = 24  # a trend leaves out the first 1/24 of its values
_MAX_STAMPS = 64  # more are no surer, and a tree can have thousands of files

_HAS_TIME = re.compile(r":\d\d:\d\d|\[[12]\d{9}[.\]]", re.ASCII)
# "Step" or "iteration". A pattern that starts with one fixed letter is found several times as quickly.
_STEP = re.compile(r"t(?:(?<=[Ss]t)ep|(?<=[Ii]t)eration)[ :=]{1,12}(\d{1,12})\b", re.ASCII)
_PROCESS = re.compile(r"[\w-]{1,64}:\d{1,9}(?=:\d{1,9} \[-?\d{1,9}\] NCCL INFO )", re.ASCII)
_CHOOSES, _COMPLETE = " : Using ", " - Init COMPLETE"
_TRACEBACK, _FRAME = "Traceback (most recent call last)", '  File "'


class _Votes(NamedTuple):
    forward: int
    backward: int


def is_newest_first(sample: str, calendar: Calendar) -> bool:
    """Judges by a sample of the log's lines, in the file's order."""
    lines = sample.split("\n")
    if _runs_forward(lines, calendar):
        return False
    steps = [int(number) for number in _STEP.findall(sample)]
    kinds = [_trend(_times(lines, calendar)), _trend(steps), _start_up(lines), _tracebacks(lines)]
    forward, backward = (sum(votes) for votes in zip(*kinds, strict=True))
    agreeing = sum(votes.backward > votes.forward for votes in kinds)
    enough = ENOUGH_OF_TWO_KINDS if agreeing > 1 else ENOUGH_OF_ONE_KIND
    return backward >= max(enough, MAJORITY * forward)


def _runs_forward(lines: Sequence[str], calendar: Calendar) -> bool:
    """Says whether a few lines, evenly spread, have times that only rise. That settles most logs at once."""
    times = _times(lines[:: len(lines) // _GLANCE + 1], calendar)
    return times == sorted(times) and len(set(times)) > _GLANCE // 2


def _times(lines: Sequence[str], calendar: Calendar) -> list[float]:
    timed, stamps = [line for line in lines if _HAS_TIME.search(line, 0, 128)], Stamps(calendar)
    found = map(stamps.find, timed[:: len(timed) // _MAX_STAMPS + 1])
    return [stamp.time for stamp in found if stamp]


def _trend(values: Sequence[float]) -> _Votes:
    """Counts new highs and new lows, which jitter between neighbours does not add to."""
    # A scheduler's line at the very end, in another zone, would leave no room for a new extreme.
    values = values[len(values) // _FIRST_PART :]
    highs, lows = (len(set(accumulate(values, extreme))) - bool(values) for extreme in (max, min))
    rises = sum((after > before) - (after < before) for before, after in pairwise(values))
    # Files that were joined newest first each set one new low, and rise within themselves.
    return _Votes(highs, lows) if rises < len(values) // MAJORITY else _Votes(max(highs, rises), 0)


def _start_up(lines: Sequence[str]) -> _Votes:
    """A process chooses its network before its first communicator is complete."""
    courses: dict[str, list[bool]] = {}
    for line in lines:
        if ((chooses := _CHOOSES in line) or _COMPLETE in line) and (
            process := _PROCESS.search(line, 0, 512)
        ):
            courses.setdefault(process[0], []).append(chooses)
    ends = [(course[0], course[-1]) for course in courses.values()]
    return _Votes(_START_UP_VOTES * ends.count((True, False)), _START_UP_VOTES * ends.count((False, True)))


def _tracebacks(lines: Sequence[str]) -> _Votes:
    """A traceback's first frame follows its heading."""
    sides = [
        (_FRAME in after) - (_FRAME in before)
        for before, line, after in zip(["", *lines], lines, [*lines[1:], ""], strict=False)
        if _TRACEBACK in line
    ]
    return _Votes(_TRACEBACK_VOTES * (1 in sides), _TRACEBACK_VOTES * (-1 in sides and 1 not in sides))
