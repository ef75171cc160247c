"""The short path for COLL records, which are nearly all of the largest logs.

The first record of each kind takes the general path, which fills the caches here. The rest are cut up by
one pattern for the whole block, and cost a few look-ups each. Every part of such a line is looked up or
checked, so both paths give the same events.
"""

import math
import re
import sys
from collections.abc import Callable
from typing import NamedTuple

from fabricwatch.events import Collective, Event
from fabricwatch.parsing.job.nccl import BUFFERS, CallFields
from fabricwatch.parsing.lines.stamps import Stamp

MAX_CACHED = 65_536
MAX_LINE = 1024

_WHO = re.compile(r"(?:\S*[\]>]:)?([\w-]+)[\w.-]*:\d+:\d+ \[-?\d+\]", re.ASCII)
_RECORD = re.compile(
    rf" NCCL INFO ([A-Za-z]++)(: opCount [0-9a-f]*+ sendbuff {BUFFERS.pattern} count )(.*+)\n"
)

# By the text before a stamp's fraction: the time, the fraction's width and scale, and the text after it.
Seconds = dict[str, tuple[float, int, float, str]]
# Reads lines by the general path, from the given number on. Returns the number of the last, and whether
# the next can be read by itself.
Others = Callable[[str, int, list[Event]], tuple[int, bool]]


class PlainRecord(NamedTuple):
    """What stood before the level in a line that was one whole NCCL record and nothing else."""

    host: str
    pid: int | None
    stamp: Stamp | None  # as written in the line
    outranked: bool  # the time is that of a container runtime's wrapper, and not that stamp's


class Calls:
    def __init__(self, source: str, seconds: Seconds, wrapper_time: Callable[[int], float | None] | None):
        self._source, self._seconds, self._wrapper_time = source, seconds, wrapper_time
        # By the text from the end of a stamp's fraction, or else from the host. With that text's zone.
        self._processes: dict[str, tuple[str, int | None, str]] = {}
        self._operations: dict[str, str] = {}
        self._tails: dict[str, CallFields] = {}
        self._times: dict[str, tuple[float | None]] = {}  # by the whole text before the host

    def read(
        self, text: str, number: int, ready: bool, others: Others, events: list[Event]
    ) -> tuple[int, int]:
        """Reads a block. Returns the number of the line at its end, and how many took the short path."""
        source, append, wrapper_time = self._source, events.append, self._wrapper_time
        processes, operations, tails = self._processes, self._operations, self._tails
        seconds, times = self._seconds, self._times
        pieces = _RECORD.split(text) if ": opCount " in text else [text]
        last, cached = pieces.pop(), len(pieces) // 4
        each = iter(pieces)
        # The lead is all that precedes a record: its own prefix, and any other lines before that.
        for lead, name, buffers, tail in zip(each, each, each, each, strict=True):
            while True:
                if ready and (fields := tails.get(tail)) and (op := operations.get(name)):
                    count, kind, size, root, comm, ranks = fields  # quicker than a starred call
                    second, _, rest = lead.rpartition(".")
                    if stamp := seconds.get(second):
                        whole, width, scale, zone = stamp
                        who, digits = processes.get(rest[width:]), rest[:width]
                        if who and who[2] == zone and digits.isdecimal():
                            time = whole + int(digits) / scale or (wrapper_time and wrapper_time(number))
                            host, pid, _ = who
                            append(
                                Collective(
                                    time, host, source, number, pid, op, count, kind, size, root, comm, ranks
                                )
                            )
                            break
                    else:
                        cut = lead.rfind(" ", 0, -5) + 1
                        if (who := processes.get(lead[cut:])) and (when := times.get(lead[:cut])):
                            time = when[0] or (wrapper_time and wrapper_time(number))
                            host, pid, _ = who
                            append(
                                Collective(
                                    time, host, source, number, pid, op, count, kind, size, root, comm, ranks
                                )
                            )
                            break
                earlier, newline, lead = lead.rpartition("\n")
                if not newline:
                    number, ready = others(f"{lead} NCCL INFO {name}{buffers}{tail}", number, events)
                    cached -= 1
                    break
                number, ready = others(earlier, number, events)
                number += 1
            number += 1
        return others(last, number, events)[0], cached

    def remember(self, line: str, event: Collective, record: PlainRecord) -> None:
        """Learns from a line that the general path has read."""
        head, _, message = line.partition(" NCCL INFO ")
        cut = head.rfind(" ", 0, -5) + 1
        before, who = head[:cut], head[cut:]
        host, pid, stamp, outranked = record
        # Not where the name was mended, or where the stamp touches it.
        name = _WHO.fullmatch(who)
        if (
            not name
            or name[1] != host
            or (stamp and (stamp.end > cut or stamp.repeats))
            or len(line) > MAX_LINE
        ):
            return
        self._make_room()
        self._operations[event.op] = event.op
        fields = event.count, event.datatype, event.bytes, event.root, event.comm, event.nranks
        self._tails[message.partition(" sendbuff ")[2].partition(" count ")[2]] = fields
        second, _, fraction = before.rpartition(".")
        if stamp and stamp.fraction[0] == len(second) + 1 and second:
            width = stamp.fraction[1] - stamp.fraction[0]
            whole, zone = round(stamp.time - float("." + fraction[:width])), sys.intern(fraction[width:])
            # A time of 0 is replaced by the wrapper's.
            self._seconds[second] = (
                (0.0, width, math.inf, zone) if outranked else (whole, width, 10**width, zone)
            )
            self._processes[zone + who] = host, pid, zone
        else:
            self._times[before] = (None if outranked else event.time,)
            self._processes[who] = host, pid, ""

    def _make_room(self) -> None:
        for cache in self._processes, self._operations, self._tails:
            if len(cache) >= MAX_CACHED:
                cache.clear()
        # Only the latest seconds are of use, once for each launcher label.
        if len(self._times) > 8 + 4 * len(self._processes):
            self._times.clear()
        if len(self._seconds) > 512 + 4 * len(self._processes):
            self._seconds.clear()
