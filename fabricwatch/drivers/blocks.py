"""A saved file as blocks of events."""

from functools import cache
from typing import NamedTuple

from fabricwatch import events as e
from fabricwatch.parsing.content import EventReader
from fabricwatch.parsing.forms import DUMP, PROBE, TEXT
from fabricwatch.parsing.job.batches import CallBatch
from fabricwatch.sources.logs.files import FileReader, Unreadable
from fabricwatch.sources.logs.inflate import Damaged
from fabricwatch.sources.node.probe import add_what_the_node_shows

BLOCK = 1 << 16  # its events still fit the processor's cache
# For records that are read in bulk, where starting a block costs as much as reading dozens of them.
BATCH_BLOCK = 1 << 18
_IN_BULK = (CallBatch, e.Timing)


@cache
def keep_freed_blocks() -> None:
    """Stops glibc from returning each large block's memory to the system, which it learns from one larger block."""
    bytes(16 * BATCH_BLOCK)


class Block(NamedTuple):
    events: list[e.Event]
    lines: int  # the number of the line that has been reached
    is_dump: bool
    is_last: bool


class Blocks:
    def __init__(self, reader: FileReader, events: EventReader, largest: int) -> None:
        self.reader, self._events, self._largest, self._size = reader, events, largest, BLOCK
        self._end = reader.size()
        if reader.is_text:
            events.form = TEXT

    def next(self) -> Block:
        try:
            data = self.reader.read(min(self._size, self._largest))
            events = self._events.feed(data, final=not data or self._is_exhausted())
        except Damaged as error:
            events = self._events.abandon(str(error))
        except Unreadable as error:
            events = self._events.abandon(error.why)
        self._place(events)
        self._size = BATCH_BLOCK if events and type(events[0]) in _IN_BULK else BLOCK
        if self._events.form is PROBE and events and isinstance(events[-1], e.Probe):
            add_what_the_node_shows(self.reader.path, events[-1])
        return Block(events, self._events.lines, self._events.form is DUMP, self._events.done)

    def _is_exhausted(self) -> bool:
        """Finds the end of a file together with its last block, so that its parser need not wait its turn."""
        if self._end is None or self.reader.offset < self._end:
            return False
        return not self.reader.peek(1) and not self.reader.damage

    def _place(self, events: list[e.Event]) -> None:
        """Adds what the reader knows and the lines do not say."""
        if last_line := self.reader.last_line:
            for event in events:
                event.line = event.line and last_line + 1 - event.line
        if host := self.reader.node or self.reader.host:
            for event in events:
                if isinstance(event, (e.Fault, e.Timeout)):
                    event.host = event.host or host
