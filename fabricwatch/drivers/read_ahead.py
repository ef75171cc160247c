"""Parses the large files of one job in worker processes, ahead of the replay that merges them.

A file stays with one worker, since its parser has state. The worker cuts it into the same blocks as a single
process would, so the verdict cannot depend on the number of cores.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, get_args

import msgspec

from fabricwatch import events as e
from fabricwatch.drivers.blocks import Block, Blocks
from fabricwatch.drivers.workers import Workers, workers
from fabricwatch.parsing.job.batches import records_in
from fabricwatch.parsing.parser import Tally

BATCH_BLOCKS, BATCH_EVENTS = 128, 6144  # a batch ends at either limit
# Files without times are played first, one after the other, so only reading them far ahead keeps every worker
# busy. The others are needed together, and reading those far ahead would only hold up the first.
EVENTS_AHEAD = 1 << 18  # of all files together; twice that if there are very many
LEAST_BATCHES, MOST_BATCHES = 2, 16  # of one file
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


class _Batch(NamedTuple):
    blocks: list[_Packed]
    offset: int
    tally: Tally
    is_dated: bool


def _pack(block: Block) -> _Packed:
    places = [at for at, event in enumerate(block.events) if type(event) not in _BULK]
    bulk = [event for event in block.events if type(event) in _BULK] if places else block.events
    return _Packed(
        msgspec.json.encode(bulk), places, block._replace(events=[block.events[at] for at in places])
    )


def _unpack(packed: _Packed) -> Block:
    events: list[e.Event] = list(_read_bulk(packed.bulk))
    for at, event in zip(packed.places, packed.others.events, strict=True):
        events.insert(at, event)
    return packed.others._replace(events=events)


def _parse_batch(files: Sequence[Blocks], tally: Tally, index: int) -> _Batch:
    tally.clear()  # the worker's own copy, which so holds this batch alone
    blocks, wanted = list[_Packed](), min(BATCH_EVENTS, EVENTS_AHEAD // len(files) + 1)
    is_dated = False
    while wanted > 0 and len(blocks) < BATCH_BLOCKS:
        block = files[index].next()
        blocks.append(_pack(block))
        is_dated = is_dated or any(event.time for event in block.events)
        wanted = 0 if block.is_last else wanted - len(block.events) - records_in(block.events) // LIGHTER
    return _Batch(blocks, files[index].reader.offset, tally, is_dated)


class _Ahead:
    """One file's blocks, as its worker sends them."""

    def __init__(self, file: Blocks, index: int, worker: Workers, tally: Tally, deepest: int) -> None:
        self._file, self._index, self._worker, self._tally = file, index, worker, tally
        self._asked, self._deepest = deque([worker.start(index)]), deepest
        self._blocks: deque[_Packed] = deque()

    def next(self) -> Block:
        if not self._blocks:
            batch: _Batch = self._asked.popleft().result()
            while len(self._asked) < (LEAST_BATCHES if batch.is_dated else self._deepest):
                self._asked.append(self._worker.start(self._index))
            self._blocks += batch.blocks
            self._tally.add(batch.tally)
            self._file.reader.offset = batch.offset  # for the progress bar
        return _unpack(self._blocks.popleft())


@contextmanager
def read_ahead(files: Sequence[Blocks], tally: Tally, cores: int) -> Iterator[list[Callable[[], Block]]]:
    """Gives, for each file, a function that returns its next block."""
    deepest = min(max(EVENTS_AHEAD // (len(files) * BATCH_EVENTS), LEAST_BATCHES), MOST_BATCHES)
    with workers(partial(_parse_batch, files, tally), [1] * min(cores, len(files))) as each:
        loads, sources = [0] * len(each), {}
        for index in sorted(range(len(files)), key=lambda index: -(files[index].reader.size() or 0)):
            least = loads.index(min(loads))
            loads[least] += files[index].reader.size() or 0
            sources[index] = _Ahead(files[index], index, each[least], tally, deepest)
        yield [sources[index].next for index in range(len(files))]
