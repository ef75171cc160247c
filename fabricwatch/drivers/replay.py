"""One bundle of saved files, merged by event time in a stream."""

import heapq
import math
import os
import time
from collections.abc import Callable, Sequence
from operator import attrgetter

from fabricwatch import events as e
from fabricwatch.config import Config
from fabricwatch.drivers.blocks import Blocks, keep_freed_blocks
from fabricwatch.drivers.saved_input import OUTCOMES, SavedInput
from fabricwatch.drivers.timeline import Emit, Timeline
from fabricwatch.engine import Engine
from fabricwatch.parsing.content import EventReader
from fabricwatch.parsing.lines.stamps import Calendar, first_full_stamp
from fabricwatch.parsing.parser import Tally
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.logs.files import HEAD, FileReader
from fabricwatch.sources.logs.unpack import Input
from fabricwatch.state.job import Job
from fabricwatch.text import decode

BUFFERED = 16 << 20  # over all files
LEAST_BLOCK = 1 << 14
WORTH_SHARING = 16 << 20  # bytes; less is read before other processes would pay for their start
LARGE_FILE = 1 << 19
UNSEEN_GAP = 60
STDIN = "<stdin>"
SAMPLED_FILES = 64  # in which a year is looked for
HALF_A_YEAR = 180 * 86400
# A trainer's log that is this many seconds from every other file is probably in another zone.
NEAREST_ZONE, FURTHEST_ZONE = 600, 27 * 3600
MAX_ZONE_WARNINGS = 8
OF_HOSTS = (e.Counter, e.Statistic, e.Buffer, e.Histogram, e.Link, e.Neighbour, e.Gpu)
_TIME = attrgetter("time")


class Replay:
    def __init__(
        self, config: Config, tables: Tables, engine: Engine, tally: Tally, files: Sequence[Input]
    ) -> None:
        self._config, self._tables, self._engine, self._tally = config, tables, engine, tally
        calendar = Calendar(config.zone, self._reference([file.reader for file in files]))
        share = max(BUFFERED // max(len(files), 1), LEAST_BLOCK)
        self._blocks = []
        for file in files:
            # The lines of a batch are numbered upwards.
            in_batches = not engine.has_readers and not file.reader.last_line
            events = EventReader(tables, calendar, file.name, tally, is_saved=True, in_batches=in_batches)
            self._blocks.append(Blocks(file.reader, events, share))
        self.inputs = [
            SavedInput(file.name, blocks.next) for file, blocks in zip(files, self._blocks, strict=True)
        ]
        self._ended: dict[str, float] = {}  # the last time in each file that has been read to its end
        self._witnesses: list[str] = []
        engine.keep_apart({file.name: file.family for file in files if file.family is not None})
        if len(files) > 1:
            engine.sight.horizon = self._horizon

    def _reference(self, readers: list[FileReader]) -> float:
        """Picks the time from which stamps without a year take theirs: another file's, or when they were written."""
        for reader in readers[:: max(1, len(readers) // SAMPLED_FILES)]:
            if found := first_full_stamp(decode(reader.peek(4 * HEAD)), self._config.zone):
                return found + HALF_A_YEAR
        written = [
            os.path.getmtime(reader.path) for reader in readers[:SAMPLED_FILES] if os.path.isfile(reader.path)
        ]
        return max(written, default=time.time())

    def _horizon(self, job: Job) -> float:
        """Returns until when the job is in view: through its own files, or through those that are no other job's."""
        if not job.sources.keys() <= self._ended.keys():
            return math.inf
        self._witnesses = [name for name in self._witnesses if not self._engine.job_of(name)]
        return max(self._ended.get(name, math.inf) for name in (*job.sources, *self._witnesses))

    def _is_outcome(self, event: e.Event) -> bool:
        if isinstance(event, e.Fault):
            return event.name in self._tables.signature and self._tables.signature[event.name].role != "hint"
        return type(event) in OUTCOMES

    def run(self, emit: Emit, on_block: Callable[[], None], cores: int = 1) -> None:
        """Plays all files. With more than one core, worker processes parse the large ones."""
        keep_freed_blocks()
        sizes = [blocks.reader.size() or 0 for blocks in self._blocks] if cores > 1 else []
        large = [at for at, size in enumerate(sizes) if size >= LARGE_FILE]
        # Inspector's records are parsed as quickly as they could be passed between processes.
        large = [at for at in large if not self._blocks[at].reader.peek(HEAD).startswith(b'{"header"')]
        # For one file, handing the events over costs a third more CPU time and saves little waiting.
        if len(large) == 1 or sum(sizes[at] for at in large) < WORTH_SHARING:
            self._play(emit, on_block)
            return
        from fabricwatch.drivers.read_ahead import read_ahead

        with read_ahead([self._blocks[at] for at in large], self._tally, cores) as sources:
            for at, next_block in zip(large, sources, strict=True):
                self.inputs[at].next_block = next_block
            self._play(emit, on_block)

    def _play(self, emit: Emit, on_block: Callable[[], None]) -> None:
        timeline, clock = Timeline(self._engine, emit), 0.0
        # One stream is in the right order as it is.
        is_outcome = self._is_outcome if len(self.inputs) > 1 else lambda _: False
        heap = self._open(is_outcome, on_block)
        while heap:
            second, index = heap[0]
            source = self.inputs[index]
            run = source.runs.popleft()
            if second == math.inf:
                timeline.flush()
                run.second = second = clock
            elif second and not source.has_begun:
                source.has_begun = True
                # A file that starts much later is another job's, unless it tells how this one ended.
                is_late = clock and second > clock + UNSEEN_GAP
                timeline.advance(second, bool(is_late and not any(map(self._is_outcome, run.events[:1]))))
            if second > clock:
                clock = second
            if source.is_inspector and (not source.lacks_times or all(map(_TIME, run.events))):
                timeline.merge(run)
            else:
                timeline.play(run)
            if (following := source.upcoming(is_outcome)) is None:
                heapq.heappop(heap)
                self._engine.close(source.name, source.lines)
            else:
                heapq.heapreplace(heap, (following, index))
            if following is None or following == math.inf:
                self._ended[source.name] = source.slicer.latest
        timeline.finish(max((source.slicer.latest for source in self.inputs), default=0))

    def _open(
        self, is_outcome: Callable[[e.Event], bool], on_block: Callable[[], None]
    ) -> list[tuple[float, int]]:
        """Reads the start of each file. Returns a heap of the second at which each goes on, and its index."""
        heap = []
        for index, source in enumerate(self.inputs):
            source.on_block = on_block
            if (second := source.upcoming(is_outcome)) in (None, math.inf):
                self._ended[source.name] = 0.0
            elif any(
                isinstance(event, OF_HOSTS) or self._is_outcome(event) for event in source.runs[0].events[:1]
            ):
                self._witnesses.append(source.name)
            if second is not None:
                heap.append((second, index))
        heapq.heapify(heap)
        return heap

    def blind_spots(self) -> list[str]:
        """Names the trainers' logs that overlap nothing else, which are usually in another zone."""
        views = {name: view for job in self._engine.state.jobs.values() for name, view in job.sources.items()}
        timed = [source for source in self.inputs if source.slicer.first]
        trainers = [
            source
            for source in timed
            if (view := views.get(source.name)) and view.steps and not view.processes
        ]
        spots = []
        for source in trainers[:MAX_ZONE_WARNINGS]:
            own, others = source.slicer, (other.slicer for other in timed if other is not source)
            gap = min(
                (max(other.first - own.latest, own.first - other.latest) for other in others), default=0
            )
            if NEAREST_ZONE < gap < FURTHEST_ZONE:
                spots.append(
                    f"{source.name} is {gap / 3600:.1f} h away from every other file: check --timezone"
                )
        return spots
