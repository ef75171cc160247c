"""Reads the one huge array of a Chrome trace in pieces, whether it is written over many lines or on one.

A piece is cut where one event seems to end and the next to begin. Such a place can also lie within an event,
but then the piece is no valid JSON, and an earlier place is tried. So the decoder alone decides what is whole.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw, Struct

from fabricwatch.parsing.lines.json_text import TOO_DEEP
from fabricwatch.text import Decoder

PIECE = 1 << 18
MAX_HELD = 32 << 20  # characters of one event, and of all that stands before or after the array
TRIED_CUTS = 3

_ARRAY = re.compile(r'"traceEvents"\s*:\s*\[')
_AFTER_CUT = re.compile(r"\s*,\s*(?=\{)")
_OPENING = re.compile(r'\s*\{\s*"')
_HALLMARK = re.compile(r'"(?:traceEvents|deviceProperties)"\s*:\s*\[|"distributedInfo"\s*:\s*\{')
_SECOND_OBJECT = re.compile(r"\}\s*\n\{")


class TraceEvent(Struct, gc=False):
    cat: Any = ""
    name: Any = ""
    pid: Any = None
    tid: Any = None
    ts: Any = None
    dur: Any = None
    args: Raw = Raw(b"{}")


class About(
    Struct, rename={"ranks": "distributedInfo", "base_ns": "baseTimeNanoseconds", "events": "traceEvents"}
):
    """The keys of the top level. They can stand on either side of the events."""

    ranks: Raw = Raw()
    base_ns: float = 0
    host_name: str = ""
    events: list[TraceEvent] = []


_EVENTS, _ABOUT = msgspec.json.Decoder(list[TraceEvent]), msgspec.json.Decoder(About)


def looks_like_trace(head: str) -> bool:
    return bool(_OPENING.match(head) and _HALLMARK.search(head) and not _SECOND_OBJECT.search(head))


class TraceStream:
    """Raises ValueError, with a one-line cause, for anything but a whole trace within the limits."""

    def __init__(self) -> None:
        self._decoder, self._parts, self._size, self._next_try = Decoder(), list[str](), 0, PIECE
        self._head: str | None = None  # all before the first event

    def feed(self, data: bytes) -> Sequence[TraceEvent]:
        """Returns the events that these bytes complete."""
        self._parts.append(self._decoder.decode(data))
        self._size += len(self._parts[-1])
        if self._size < self._next_try:
            return []
        events, rest = self._cut("".join(self._parts))
        if len(rest) > MAX_HELD:
            raise ValueError(f"the trace is damaged, or has a value over the limit of {MAX_HELD >> 20} MiB")
        # Doubling keeps the work linear where no cut can be made.
        self._parts, self._size, self._next_try = (
            [rest],
            len(rest),
            min(max(PIECE, 2 * len(rest)), MAX_HELD + 1),
        )
        return events

    def close(self) -> About:
        """Returns the top level's keys, with the last events."""
        try:
            return _ABOUT.decode("".join([self._head or "", *self._parts]))
        except RecursionError:
            raise ValueError(TOO_DEEP) from None
        except msgspec.ValidationError as error:
            raise ValueError(f"not a profiler trace: {error}") from None
        except msgspec.DecodeError as error:
            raise ValueError(
                f"the trace is {'cut short' if 'truncated' in str(error) else 'no valid JSON'}"
            ) from None

    def _cut(self, text: str) -> tuple[Sequence[TraceEvent], str]:
        if self._head is None:
            if not (array := _ARRAY.search(text)):
                return [], text
            self._head, text = text[: array.end()], text[array.end() :]
        # If the last places lie within one event that holds a list of objects, those further back may not.
        for limit in (len(text), len(text) // 2):
            for end, start in islice(_cuts(text, limit), TRIED_CUTS):
                try:
                    return _EVENTS.decode(f"[{text[:end]}]"), text[start:]
                except (msgspec.DecodeError, RecursionError):
                    continue
        return [], text


def _cuts(text: str, at: int) -> Iterator[tuple[int, int]]:
    """Yields where an object ends and the next begins, backwards from a place."""
    while (at := text.rfind("}", 0, at)) >= 0:
        if between := _AFTER_CUT.match(text, at + 1):
            yield at + 1, between.end()
