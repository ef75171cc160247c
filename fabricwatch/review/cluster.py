"""Judges bundles on a Dask cluster. Only paths and results travel: the workers read the logs themselves.

This machine still lists the files and reads the first MiB of each, to split them into jobs. It also reads
whatever it has to unpack first: archives, exports of log stores, and most files in xz, bzip2 or zstd.
"""

import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from msgspec.structs import replace

from fabricwatch.config import Config, FleetConfig, PrometheusConfig, RunConfig
from fabricwatch.errors import FabricwatchError, missing_extra, reason
from fabricwatch.review.attempts import Judge, Judged, unread
from fabricwatch.review.cores import KILLED, size_of
from fabricwatch.review.reading import Bundle
from fabricwatch.sources.logs.files import FileReader
from fabricwatch.sources.logs.unpack import Input
from fabricwatch.version import __version__

try:
    distributed: Any = import_module("distributed")  # most of it has no types
except ImportError:
    raise missing_extra("--dask", "dask") from None

CONNECTING, FIRST_WORKER = 10, 120  # seconds to wait
# A task costs the scheduler about a millisecond, so small jobs share one.
TASK_BYTES, TASK_BUNDLES, LEAST_TASKS = 8 << 20, 50, 200


class _Order(NamedTuple):
    """What a worker must have in common with this machine to give the same result."""

    config: Config
    version: str
    local_zone: tuple[int, int] | None  # None if the settings name a zone


class _File(NamedTuple):
    path: str
    name: str
    is_text: bool


_own = threading.local()  # a worker's threads share no parser


@contextmanager
def connected(address: str) -> Iterator[Any]:
    # Its own messages about a lost connection would repeat the one line that tells of it.
    for name in "distributed", "distributed.client":
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        client = distributed.Client(address, timeout=CONNECTING, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise FabricwatchError(f"--dask: cannot reach a scheduler at {address}: {reason(error)}") from None
    with client:
        try:
            client.wait_for_workers(1, FIRST_WORKER)
        except TimeoutError:
            raise FabricwatchError(f"--dask: no worker joined {address} within {FIRST_WORKER} s") from None
        yield client


def on_cluster(client: Any, judge: Judge, found: Sequence[Bundle]) -> Iterator[tuple[int, Judged]]:
    """Dask runs a lost worker's tasks again, and gives up on those that were there at several deaths.

    Their bundles are then tried one at a time, to find the one at fault.
    """
    order = _order(judge.config)

    def start(batch: list[int]) -> Any:
        files = [list(map(_file, found[at])) for at in batch]
        return client.submit(partial(_on_worker, order, files), pure=False)

    shared = [at for at, bundle in enumerate(found) if all(map(_is_shared, bundle))]
    batches, doubtful = {start(batch): batch for batch in _batches(shared, found)}, []
    for at in sorted(set(range(len(found))) - set(shared)):
        yield at, judge.judge(found[at])
    for future in distributed.as_completed(batches, loop=client.loop):
        batch = batches.pop(future)
        if results := _results(future):
            yield from zip(batch, results, strict=True)
        else:
            doubtful += batch
    for at in doubtful:
        results = _results(start([at]))
        yield at, results[0] if results else unread([file.name for file in found[at]], KILLED)


def _file(file: Input) -> _File:
    return _File(os.path.abspath(file.reader.path), file.name, file.reader.is_text)


def _order(config: Config) -> _Order:
    """Sends only the settings that a replay uses, which hold no secret, and with paths that are whole."""
    archive = config.baseline.archive
    settings = replace(
        config,
        run=RunConfig(),
        prometheus=PrometheusConfig(),
        fleet=FleetConfig(),
        parser_dirs=tuple(folder.absolute() for folder in config.parser_dirs),
        wiring=config.wiring and config.wiring.absolute(),
        baseline=replace(config.baseline, archive=archive and archive.absolute()),
    )
    return _Order(settings, __version__, None if config.zone else _local_zone())


def _local_zone() -> tuple[int, int]:
    return time.timezone, time.altzone


def _is_shared(file: Input) -> bool:
    """Says whether a worker can open it. What was unpacked from an archive is on this machine only."""
    return type(file.reader) is FileReader and not file.reader.keeps and os.path.isfile(file.reader.path)


def _batches(indexes: list[int], found: Sequence[Bundle]) -> Iterator[list[int]]:
    most, sizes = (
        min(TASK_BUNDLES, 1 + len(indexes) // LEAST_TASKS),
        {at: size_of(found[at]) for at in indexes},
    )
    batch: list[int] = []
    for at in sorted(indexes, key=lambda at: -sizes[at]):
        batch.append(at)
        if len(batch) == most or sum(map(sizes.__getitem__, batch)) >= TASK_BYTES:
            yield batch
            batch = []
    if batch:
        yield batch


def _results(future: Any) -> list[Judged] | None:
    """Returns None if the task killed every worker that tried it."""
    try:
        results: list[Judged] | str = future.result()
    except distributed.KilledWorker:
        return None
    except (CancelledError, OSError):
        results = "the connection to the scheduler was lost"
    except Exception as error:
        results = f"{reason(error)}: the scheduler and its workers need fabricwatch {__version__}"
    if isinstance(results, str):
        raise FabricwatchError(f"--dask: {results}")
    return results


def _on_worker(order: _Order, bundles: list[list[_File]]) -> list[Judged] | str:
    """Returns an error as its words. Dask's client waits forever for one whose traceback cannot be pickled."""
    try:
        return _judge(order, bundles)
    except Exception as error:
        return reason(error)


def _judge(order: _Order, bundles: list[list[_File]]) -> list[Judged]:
    if order.version != __version__:
        raise FabricwatchError(f"a worker has fabricwatch {__version__}, and this is {order.version}")
    if order.local_zone not in (None, _local_zone()):
        raise FabricwatchError("a worker is in another time zone than this machine: give --timezone")
    if getattr(_own, "config", None) != order.config:
        _own.judge, _own.config = Judge(order.config), order.config
    return [_own.judge.judge([_open(file) for file in files]) for files in bundles]


def _open(file: _File) -> Input:
    # A single log may have been removed since it was listed, and then costs only its own job.
    if not os.path.isdir(folder := os.path.dirname(file.path)):
        raise FabricwatchError(f"a worker cannot see {folder}: all need the logs under the same path")
    reader = FileReader(file.path)
    reader.is_text = file.is_text
    return Input(reader, file.name, False)
