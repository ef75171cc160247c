"""Splits an export from a log store into one log for each writer, oldest line first.

The result is what ``kubectl logs --timestamps`` would have saved for each, so all that follows treats an export
as a folder of logs. Stores answer newest first, or one stream after another, and a query can return more than
fits in memory, so SQLite sorts the records on disk.
"""

import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import tzinfo
from itertools import groupby
from operator import itemgetter

from fabricwatch.events import short_host
from fabricwatch.parsing.exports.layouts import Layout
from fabricwatch.parsing.exports.reading import read_records
from fabricwatch.parsing.exports.records import Record, as_printed, stamp_of
from fabricwatch.parsing.lines.wrappers import is_cri
from fabricwatch.sources.logs.files import FileReader
from fabricwatch.sources.logs.inflate import Damaged
from fabricwatch.sources.logs.scratch import Scratch, no_room

MAX_STREAMS = 20_000
UNNAMED = "log"

# A launcher's labels, and the host in NCCL's prefix.
_RELAYED = re.compile(r"^ *(?:P\d+ +)?\d{1,7}: |<std(?:out|err)>:|pid=\d+, ip=|^\[pod/|^srun: ")
_NCCL_HOST = re.compile(r"(?<![\w.-])([\w.-]{1,253}+):\d++:\d++ \[")
_PREFIX = 400  # characters in which those are sought


@dataclass
class _Stream:
    number: int
    host: str | None
    node: str | None = None  # a pod's machine, unless NCCL knows its processes by the pod's name
    latest: str = ""
    ascent: int = 0  # how much more often its time rose than fell

    def note(self, record: Record, stamp: str) -> None:
        if self.latest:
            self.ascent += (stamp > self.latest) - (stamp < self.latest)
        self.latest = stamp
        # A stream that carries other hosts' output must not have their errors blamed on its own.
        if self.host:
            prefix = record.text[:_PREFIX]
            named = _NCCL_HOST.search(prefix) if " NCCL " in prefix else None
            if _RELAYED.search(prefix) or (named and short_host(named[1]) != self.host):
                self.host = self.node = None
            elif named:
                self.node = None


def split_export(
    reader: FileReader, layout: Layout, zone: tzinfo | None, scratch: Scratch
) -> Iterator[tuple[FileReader, str]]:
    """Gives a reader and a name for each writer. Raises Damaged after them if part of the export was lost."""
    streams: dict[str, _Stream] = {}
    whole, damage = _Stream(-1, None), None
    try:
        with closing(sqlite3.connect("")) as database:
            database.execute("create table records (stream, stamp, text)")
            try:
                rows = _rows(read_records(layout, reader.blocks()), zone, streams, whole)
                database.executemany("insert into records values (?, ?, ?)", rows)
            except (ValueError, Damaged) as error:
                damage = str(error)
            # Records of one instant stand in the order of their stream, or failing that of the export.
            signs = [-1 if (stream.ascent or whole.ascent) < 0 else 1 for stream in streams.values()]
            database.create_function("direction", 1, signs.__getitem__, deterministic=True)
            ordered = database.execute(
                "select * from records order by stream, stamp, rowid * direction(stream)"
            )
            for (name, stream), (_, own) in zip(
                streams.items(), groupby(ordered, itemgetter(0)), strict=False
            ):
                log = scratch.keep(_lines(stamp, text) for _, stamp, text in own)
                log.host, log.node = stream.host, stream.node
                yield log, name or UNNAMED
    except sqlite3.Error as error:
        raise no_room(str(error)) from None
    if damage or not streams:
        raise Damaged(damage or f"{layout.name} in which no record has a message")


def _rows(
    records: Iterable[Record], zone: tzinfo | None, streams: dict[str, _Stream], whole: _Stream
) -> Iterator[tuple[int, str, str]]:
    for record in records:
        if not record.text.strip():
            continue
        if (stream := streams.get(record.stream)) is None:
            if len(streams) >= MAX_STREAMS:
                raise ValueError(f"the export has more than the limit of {MAX_STREAMS:,} streams")
            host, node = (name and short_host(name) for name in (record.host, record.node))
            stream = streams[record.stream] = _Stream(len(streams), host, node)
        stamp = stamp_of(record.time, zone) if record.time else stream.latest
        stream.note(record, stamp)
        whole.note(record, stamp)
        yield stream.number, stamp, as_printed(record)


def _lines(stamp: str, text: str) -> bytes:
    if not stamp or is_cri(text):
        return text.rstrip("\n").encode() + b"\n"
    lines = text.rstrip("\r\n").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return "".join(f"{stamp} {line}\n" for line in lines).encode()
