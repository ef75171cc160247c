"""Parses the large files of one job in worker processes, ahead of the replay that merges them.

A file stays with one worker, since its parser has state. The worker cuts it into the same blocks as a single
process would, so the verdict cannot depend on the number of cores.
"""

import struct
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from copy import copy
from functools import partial
from operator import attrgetter
from typing import NamedTuple, get_args

import msgspec

from fabricwatch import events as e
from fabricwatch.drivers.blocks import BLOCK, Block, Blocks
from fabricwatch.drivers.lanes import Answer, Lanes
from fabricwatch.parsing.job.batches import CallBatch, records_in
from fabricwatch.parsing.parser import Tally

BATCH_BLOCKS, BATCH_EVENTS = 16, 3072  # a batch ends at either limit
# It also ends after one such part of its file. The rules wait for every file's first batch, and the workers are idle
# during the last, so no batch should be a large share.
PARTS = 12
LEAST_BATCHES = 2  # that are asked for, of a file that is being played
# It bounds the events in one batch of all files together, and again those read ahead in files without times.
EVENTS_AHEAD = 1 << 18
LIGHTER = 8  # records of COLL batches that take as much memory as one event
# Pickling these would cost as much as parsing them, and they come by the million.
_Bulk = (
    e.Collective | e.Timing | e.CallTiming | e.Step | e.Serving | e.Bar
    | e.Channel | e.Communicator | e.Setup | e.NcclWarning | e.Benchmark
)  # fmt: skip
_BULK = frozenset(get_args(_Bulk))
_read_bulk = msgspec.json.Decoder(list[_Bulk]).decode


class _Packed(NamedTuple):
    bulk: bytes
    places: list[int]  # of the other events among all
    others: Block
    tally: Tally  # of this block alone


class _Batch(NamedTuple):
    blocks: list[_Packed]
    offset: int
    is_dated: bool


def _pack(block: Block, tally: Tally) -> _Packed:
    places = [at for at, event in enumerate(block.events) if type(event) not in _BULK]
    bulk = [event for event in block.events if type(event) in _BULK] if places else block.events
    for at in places:
        if type(batch := block.events[at]) is CallBatch and batch.times:
            # An array is pickled as one piece, and is made from bytes far quicker than from a list.
            batch.times = array("d", struct.pack(f"{len(batch.times)}d", *batch.times))
    others = block._replace(events=[block.events[at] for at in places])
    return _Packed(msgspec.json.encode(bulk), places, others, copy(tally))


def _unpack(packed: _Packed) -> Block:
    events: list[e.Event] = list(_read_bulk(packed.bulk))
    for at, event in zip(packed.places, packed.others.events, strict=True):
        events.insert(at, event)
    return packed.others._replace(events=events)


def _parse_batch(files: Sequence[Blocks], tally: Tally, index: int) -> _Batch:
    blocks, wanted = list[_Packed](), min(BATCH_EVENTS, EVENTS_AHEAD // len(files) + 1)
    file, is_dated = files[index], False
    end = file.reader.offset + (file.reader.size() or 0) // PARTS
    while wanted > 0 and len(blocks) < BATCH_BLOCKS:
        tally.clear()  # it is the worker's own copy
        blocks.append(_pack(block := file.next(), tally))
        is_dated = is_dated or any(event.time for event in block.events)
        wanted -= len(block.events) + records_in(block.events) // LIGHTER
        if block.is_last or file.reader.offset > end:
            break
    return _Batch(blocks, file.reader.offset, is_dated)


class _Worker:
    """One process, which parses batches in the order in which they are asked for.

    Files with times are needed side by side, and reading one far ahead would only hold up the others. Files without
    are played first, one after the other. So the worker reads on in the earliest of those while it is not needed.
    """

    def __init__(self, lanes: Lanes[_Batch], room: int) -> None:
        self.lanes, self.start, self.bytes = lanes, lanes.add(), 0
        self._room = room  # for batches of files without times
        self.undated: dict[_Ahead, int] = {}  # about how many batches each has left

    def read_on(self) -> None:
        """Asks for batches of the files without times, in their order, as far as there is room."""
        room = self._room
        for file, left in self.undated.items():
            file.ask(min(left, room))
            if (room := room - left) <= 0:
                return


class _Ahead:
    """One file's blocks, as its worker sends them."""

    def __init__(self, file: Blocks, index: int, worker: _Worker, tally: Tally) -> None:
        self._reader, self._index, self._worker, self._tally = file.reader, index, worker, tally
        self._size = file.reader.size() or 0
        self._asked: deque[Answer] = deque()
        self._blocks: deque[_Packed] = deque()

    def ask(self, count: int) -> None:
        """Sees to it that so many batches are on their way."""
        while len(self._asked) < count:
            self._asked.append(self._worker.start(self._index))

    def next(self) -> Block:
        self._worker.lanes.collect()
        if not self._blocks:
            self.ask(1)
            self._take(self._worker.lanes.result(self._asked.popleft()))
        packed = self._blocks.popleft()
        self._tally.add(packed.tally)
        return _unpack(packed)

    def _take(self, batch: _Batch) -> None:
        is_last = batch.blocks[-1].others.is_last
        # Every file's first batch is taken at the start, and one without times then has to wait its turn.
        if not is_last and (batch.is_dated or self in self._worker.undated):
            self.ask(LEAST_BATCHES)
        if batch.is_dated or is_last:
            self._worker.undated.pop(self, None)
        else:
            length = max(batch.offset - self._reader.offset, BLOCK)
            self._worker.undated[self] = max(self._size - batch.offset, 0) // length + 1
        self._worker.read_on()
        self._blocks += batch.blocks
        self._reader.offset = batch.offset  # for the progress bar too


@contextmanager
def read_ahead(files: Sequence[Blocks], tally: Tally, cores: int) -> Iterator[list[Callable[[], Block]]]:
    """Gives, for each file, a function that returns its next block."""
    count, sources = min(cores, len(files)), {}
    with closing(Lanes(partial(_parse_batch, files, tally))) as lanes:
        workers = [_Worker(lanes, EVENTS_AHEAD // BATCH_EVENTS // count) for _ in range(count)]
        for index in sorted(range(len(files)), key=lambda index: -(files[index].reader.size() or 0)):
            worker = min(workers, key=attrgetter("bytes"))
            worker.bytes += files[index].reader.size() or 0
            sources[index] = _Ahead(files[index], index, worker, tally)
        in_order = [sources[index] for index in range(len(files))]
        for source in in_order:
            source.ask(1)
        yield [source.next for source in in_order]
