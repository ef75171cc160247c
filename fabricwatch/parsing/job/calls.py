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

_WHO = re.compile(r"(?:\S*[\]>]:)?([\w-]+)[\w.-]*:\d+:\d+ \[-?\d+\] NCCL INFO [A-Za-z]+", re.ASCII)
_RECORD = re.compile(rf": opCount [0-9a-f]*+ sendbuff {BUFFERS.pattern} count (.*+)\n")

# By the text before a stamp's fraction: the time, the fraction's width and scale, and the text after it.
Seconds = dict[str, tuple[float, int, float, str]]
# Reads lines by the general path, from the given number on. Returns the number of the last, and whether
# the next can be read by itself.
Others = Callable[[str, int, list[Event]], tuple[int, bool]]
_Caller = tuple[str, int | None, str, str]  # host, pid, operation, and the text after the stamp's fraction


def _start_of_host(lead: str) -> int:
    return lead.rfind(" ", 0, lead.rfind(" [")) + 1


class PlainRecord(NamedTuple):
    """What stood before the level in a line that was one whole NCCL record and nothing else."""

    host: str
    pid: int | None
    stamp: Stamp | None  # as written in the line
    outranked: bool  # the time is that of a container runtime's wrapper, and not that stamp's


class Calls:
    def __init__(self, source: str, seconds: Seconds, wrapper_time: Callable[[int], float | None] | None):
        self._source, self._seconds, self._wrapper_time = source, seconds, wrapper_time
        # A record's lead is all of its line before ": opCount". Its tail is all after the buffers.
        self._tails: dict[str, CallFields] = {}
        self._unstamped: dict[str, _Caller] = {}  # by the whole lead
        self._callers: dict[
            str, _Caller
        ] = {}  # by the lead from the end of a stamp's fraction, or from the host
        self._times: dict[str, tuple[float | None]] = {}  # by the lead before the host

    def read(
        self, text: str, number: int, ready: bool, others: Others, events: list[Event]
    ) -> tuple[int, int]:
        """Reads a block. Returns the number of the line at its end, and how many took the short path."""
        source, append, wrapper_time = self._source, events.append, self._wrapper_time
        unstamped, callers, tails, seconds = self._unstamped, self._callers, self._tails, self._seconds
        pieces = _RECORD.split(text) if ": opCount " in text else [text]
        last, cached, first = pieces.pop(), len(pieces) // 2, number
        each = iter(pieces)
        lines: list[str] = []
        # Other lines may come before a record's lead, in the same piece.
        for lead, tail in zip(each, each, strict=True):
            while True:
                if ready and (fields := tails.get(tail)):
                    time: float | None = None
                    if not (caller := unstamped and unstamped.get(lead)):
                        second, _, rest = lead.rpartition(".")
                        if not (stamp := seconds.get(second)):
                            caller, time = self._by_whole_seconds(lead)
                        else:
                            whole, width, scale, zone = stamp
                            caller, digits = callers.get(rest[width:]), rest[:width]
                            if caller and caller[3] == zone and digits.isdecimal():
                                time = whole + int(digits) / scale
                            else:
                                caller = None
                    if caller:
                        host, pid, op, _ = caller
                        count, kind, size, root, comm, ranks = fields  # quicker than a starred call
                        time = time or (wrapper_time and wrapper_time(number))
                        append(
                            Collective(
                                time, host, source, number, pid, op, count, kind, size, root, comm, ranks
                            )
                        )
                        break
                earlier, newline, lead = lead.rpartition("\n")
                if not newline:
                    lines = lines or text.split("\n")
                    number, ready = others(lines[number - first], number, events)
                    cached -= 1
                    break
                number, ready = others(earlier, number, events)
                number += 1
            number += 1
        return others(last, number, events)[0], cached

    def _by_whole_seconds(self, lead: str) -> tuple[_Caller | None, float | None]:
        cut = _start_of_host(lead)
        when = self._times.get(lead[:cut])
        return (self._callers.get(lead[cut:]), when[0]) if when else (None, None)

    def remember(self, line: str, event: Collective, record: PlainRecord) -> None:
        """Learns from a line that the general path has read."""
        lead, _, rest = line.partition(": opCount ")
        cut = _start_of_host(lead)
        before, who = lead[:cut], lead[cut:]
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
        fields = event.count, event.datatype, event.bytes, event.root, event.comm, event.nranks
        self._tails[rest.partition(" count ")[2]] = fields
        second, _, fraction = before.rpartition(".")
        if not stamp:
            self._unstamped[lead] = host, pid, event.op, ""
        elif stamp.fraction[0] == len(second) + 1 and second:
            width = stamp.fraction[1] - stamp.fraction[0]
            whole, zone = (
                float(round(stamp.time - float("." + fraction[:width]))),
                sys.intern(fraction[width:]),
            )
            # A time of 0 is replaced by the wrapper's.
            self._seconds[second] = (
                (0.0, width, math.inf, zone) if outranked else (whole, width, 10.0**width, zone)
            )
            self._callers[zone + who] = host, pid, event.op, zone
        else:
            self._times[before] = (None if outranked else event.time,)
            self._callers[who] = host, pid, event.op, ""

    def _make_room(self) -> None:
        for cache in self._callers, self._unstamped, self._tails:
            if len(cache) >= MAX_CACHED:
                cache.clear()
        # Only the latest seconds are of use, once for each launcher label.
        if len(self._times) > 8 + 4 * len(self._callers):
            self._times.clear()
        if len(self._seconds) > 512 + 4 * len(self._callers):
            self._seconds.clear()
