"""The short path for COLL records, which are nearly all of the largest logs.

The first record of each kind takes the general path, which fills the caches here. The rest are cut up by
one pattern for the whole block, and cost a few look-ups each. Every part of such a line is looked up or
checked, so both paths give the same events. A block of nothing but such records is read column by column,
which takes half the time again, and may stay in that form (see ``batches``).
"""

import math
import re
import sys
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple, cast

from fabricwatch.events import Collective, Event
from fabricwatch.parsing.job.batches import Kind, as_batches, as_events
from fabricwatch.parsing.job.nccl import BUFFERS, CallFields
from fabricwatch.parsing.lines.stamps import Stamp, decode_numbers
from fabricwatch.parsing.lines.wrappers import WrapperStamps
from fabricwatch.parsing.word_index import ZEROS

MAX_CACHED = 65_536
MAX_LINE = 1024

_WHO = re.compile(r"(?:\S*[\]>]:)?([\w-]+)[\w.-]*:\d+:\d+ \[-?\d+\] NCCL INFO [A-Za-z]+", re.ASCII)
_RECORD = re.compile(rf": opCount [0-9a-f]*+ sendbuff {BUFFERS.pattern} count (.*+)\n")
_ANY_TENS = 100_000_000  # for stamps whose time is not used

Seconds = dict[str, tuple[float, int, float, str]]  # see ``Calendar.seconds``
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


class _Kinds(dict[tuple[str, str], Kind]):
    """The kinds of record, by their caller's text and their tail. Raises KeyError if either is unknown."""

    def __init__(
        self, source: str, callers: dict[str, _Caller], zone: str, tails: dict[str, CallFields]
    ) -> None:
        self._source, self._callers, self._zone, self._tails = source, callers, zone, tails

    def __missing__(self, key: tuple[str, str]) -> Kind:
        host, pid, op, zone = self._callers[key[0]]
        if zone != self._zone:
            raise KeyError(key)
        if len(self) >= MAX_CACHED:
            self.clear()
        kind = self[key] = Kind(host, self._source, pid, op, *self._tails[key[1]])
        return kind


class Calls:
    def __init__(self, source: str, seconds: Seconds, wrapper: WrapperStamps | None, in_batches: bool):
        self._source, self._seconds, self._wrapper, self._in_batches = source, seconds, wrapper, in_batches
        self._kinds: dict[str | None, _Kinds] = {}  # by the zone's text; None for records without a stamp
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
        if ": opCount " not in text:
            return others(text, number, events)[0], 0
        *pieces, last = _RECORD.split(text)
        outer = self._wrapper.times() if self._wrapper else None
        if ready and pieces and (calls := self._all_at_once(pieces[::2], pieces[1::2], number, outer)):
            events += calls
            cached = len(pieces) // 2
            number += cached
        else:
            number, cached = self._one_by_one(text, pieces, number, ready, outer, others, events)
        return others(last, number, events)[0], cached

    def _all_at_once(
        self, leads: list[str], tails: list[str], first: int, outer: list[float | None] | None
    ) -> Sequence[Event] | None:
        """Reads records that follow each other. Returns None unless all are of known kinds, and stamped alike."""
        times, zone = outer, None
        try:
            if leads[0] not in self._unstamped:
                if not (stamped := self._stamps_at_once(leads)):
                    return None
                own, end, zone = stamped
                leads = list(map(itemgetter(end), leads))
                times = cast("list[float | None] | None", own) or outer
            if (known := self._kinds.get(zone)) is None:
                callers = self._unstamped if zone is None else self._callers
                known = self._kinds[zone] = _Kinds(self._source, callers, zone or "", self._tails)
            kinds = list(map(known.__getitem__, zip(leads, tails, strict=True)))
        except KeyError:
            return None
        if self._in_batches and (times is not outer or all(outer or ())):
            return as_batches(kinds, cast("list[float] | None", times), first)
        return as_events(kinds, times, first)

    def _stamps_at_once(self, leads: list[str]) -> tuple[list[float] | None, slice, str] | None:
        """Reads the stamps of many leads. Returns None unless all are known, and written alike.

        It returns their times, the part of a lead that names its caller, and the zone's text. The times are None
        where a container runtime's stamps count instead.
        """
        cut = leads[0].rfind(".") - 1
        if leads[0][:cut] not in self._seconds or leads[-1][:cut] not in self._seconds:
            return None
        _, width, scale, zone = self._seconds[start := leads[0][:cut]]
        end = cut + 2 + width
        # With each start replaced by the tens of its time, the stamps are plain numbers.
        numbers = "".join(map(itemgetter(slice(end)), leads))
        starts = {start} if leads[-1].startswith(start) else set(map(itemgetter(slice(cut)), leads))
        for start in starts:
            whole, *form = self._seconds[start]
            if form != [width, scale, zone] or whole % 10:
                return None
            numbers = numbers.replace(start, f",{int(whole) // 10 or _ANY_TENS}")
        if numbers.encode().translate(ZEROS) != (b",0000000000." + b"0" * width) * len(leads):
            return None
        return None if scale == math.inf else decode_numbers(f"[{numbers[1:]}]"), slice(end, None), zone

    def _one_by_one(
        self,
        text: str,
        pieces: list[str],
        number: int,
        ready: bool,
        outer: list[float | None] | None,
        others: Others,
        events: list[Event],
    ) -> tuple[int, int]:
        source, append = self._source, events.append
        unstamped, callers, tails, seconds = self._unstamped, self._callers, self._tails, self._seconds
        cached, first, each = len(pieces) // 2, number, iter(pieces)
        lines: list[str] = []
        # Other lines may come before a record's lead, in the same piece.
        for lead, tail in zip(each, each, strict=True):
            while True:
                if ready and (fields := tails.get(tail)):
                    time: float | None = None
                    if not (caller := unstamped and unstamped.get(lead)):
                        second, _, rest = lead.rpartition(".")
                        if not (stamp := seconds.get(second[:-1])):
                            caller, time = self._by_whole_seconds(lead)
                        else:
                            whole, width, scale, zone = stamp
                            caller, digits = callers.get(rest[width:]), second[-1:] + rest[:width]
                            if caller and caller[3] == zone and digits.isdecimal() and digits.isascii():
                                time = whole + int(digits) / scale
                            else:
                                caller = None
                    if caller:
                        host, pid, op, _ = caller
                        size, kind, total, root, comm, ranks = fields  # quicker than a starred call
                        time = time or (outer[number - first] if outer else None)
                        append(
                            Collective(
                                time, host, source, number, pid, op, size, kind, total, root, comm, ranks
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
        return number, cached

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
        elif stamp.fraction[0] == len(second) + 1 and len(second) > 1:
            width = stamp.fraction[1] - stamp.fraction[0]
            whole, zone = (
                float(round(stamp.time - float(f"{second[-1]}.{fraction[:width]}"))),
                sys.intern(fraction[width:]),
            )
            # A time of 0 is replaced by the wrapper's.
            self._seconds[second[:-1]] = (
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
