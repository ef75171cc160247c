"""Saved files, merged by event time in a stream."""

import heapq
import math
import os
import time
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path

from fabricwatch import events as e
from fabricwatch.config import Config
from fabricwatch.drivers.progress_bar import progress_bar
from fabricwatch.drivers.saved_input import SavedInput
from fabricwatch.drivers.timeline import Emit, Run, Timeline
from fabricwatch.engine import Engine
from fabricwatch.parsing.lines.stamps import Calendar, first_full_stamp
from fabricwatch.parsing.parser import Tally
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.logs.files import HEAD, FileReader, expand
from fabricwatch.sources.logs.unpack import Input
from fabricwatch.sources.node.saved_sysfs import saved_readers
from fabricwatch.text import decode

BUFFERED = 16 << 20  # over all files
BLOCK = 1 << 16  # its events still fit the processor's cache; four times as much is a quarter slower
UNSEEN_GAP = 60
STDIN = "<stdin>"
_TIME = attrgetter("time")


class Replay:
    def __init__(self, config: Config, tables: Tables, engine: Engine, tally: Tally) -> None:
        self._config, self._tables, self._engine, self._tally = config, tables, engine, tally
        self.inputs: list[SavedInput] = []

    def open(self, paths: Sequence[Path], stdin: bool | FileReader = False) -> None:
        """``stdin`` says whether standard input is read too, or is a reader that has begun to read it."""
        piped = FileReader(STDIN, 0) if stdin is True else stdin
        given = Input(piped, STDIN, True) if piped else None
        readers = saved_readers(expand(paths), self._tables.counters, self._config.zone, given)
        calendar = Calendar(self._config.zone, self._reference([reader for reader, _, _ in readers]))
        block = min(max(BUFFERED // max(len(readers), 1), HEAD), BLOCK)
        for reader, name, _ in readers:
            self.inputs.append(SavedInput(reader, name, self._tables, calendar, self._tally, block))

    def _reference(self, readers: list[FileReader]) -> float:
        """Stamps without a year take it from another file's, or else from when they were written."""
        for reader in readers[:: max(1, len(readers) // 64)]:
            if found := first_full_stamp(decode(reader.peek(4 * HEAD)), self._config.zone):
                return found + 180 * 86400
        written = [os.path.getmtime(reader.path) for reader in readers[:64] if os.path.isfile(reader.path)]
        return max(written, default=time.time())

    def _is_outcome(self, event: e.Event) -> bool:
        if isinstance(event, e.Fault):
            return event.name in self._tables.signature and self._tables.signature[event.name].role != "hint"
        return isinstance(event, (e.Timeout, e.JobEnd, e.GroupStatus))

    def run(self, emit: Emit) -> None:
        with progress_bar([source.reader for source in self.inputs]) as advance:
            for source in self.inputs:
                source.on_block = advance
            self._merge(emit)

    def _merge(self, emit: Emit) -> None:
        timeline, clock = Timeline(self._engine, emit), 0.0
        # One stream is in the right order as it is.
        is_outcome = self._is_outcome if len(self.inputs) > 1 else lambda _: False
        upcoming = ((source.upcoming(is_outcome), index) for index, source in enumerate(self.inputs))
        heap = [(second, index) for second, index in upcoming if second is not None]
        heapq.heapify(heap)
        while heap:
            second, index = heap[0]
            source = self.inputs[index]
            events = source.runs.popleft().events
            if second == math.inf:
                timeline.flush()
                second = clock
            elif second and not source.has_begun:
                source.has_begun = True
                # A file that starts much later is another job's, unless it tells how this one ended.
                unseen = clock and second > clock + UNSEEN_GAP and not any(map(self._is_outcome, events[:1]))
                timeline.advance(second, bool(unseen))
            clock = max(clock, second)
            timeline.play(Run(second, events), bool(source.is_inspector) and all(map(_TIME, events)))
            if (following := source.upcoming(is_outcome)) is None:
                heapq.heappop(heap)
            else:
                heapq.heapreplace(heap, (following, index))
        timeline.finish(max((source.slicer.latest for source in self.inputs), default=0))

    def blind_spots(self) -> list[str]:
        """A trainer's log that overlaps nothing else is usually in another zone."""
        views = {name: view for job in self._engine.state.jobs.values() for name, view in job.sources.items()}
        timed = [source for source in self.inputs if source.slicer.first]
        spots = []
        for source in [s for s in timed if (view := views.get(s.name)) and view.steps and not view.processes][
            :8
        ]:
            own = source.slicer
            others = (other.slicer for other in timed if other is not source)
            gap = min(
                (max(other.first - own.latest, own.first - other.latest) for other in others), default=0
            )
            if 600 < gap < 27 * 3600:
                spots.append(
                    f"{source.name} is {gap / 3600:.1f} h away from every other file: check --timezone"
                )
        return spots
