"""Reads an export's records in the file's order, in memory that does not depend on its length."""

import csv
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC
from itertools import dropwhile
from typing import Any

import ijson

from fabricwatch.parsing.exports.layouts import Layout, header_delimiter, record_in
from fabricwatch.parsing.exports.records import Record, record_of
from fabricwatch.parsing.lines.framing import MAX_LINE, Framer
from fabricwatch.parsing.lines.json_text import MAX_DEPTH, TOO_DEEP
from fabricwatch.text import Decoder

MAX_RECORD = 2 << 20  # with all that lies between it and the one before

# The keys that lead to a list of records. The empty path is a document that is itself such a list.
_RECORD_LISTS = {
    (),
    ("data", "result", "values"), ("result", "values"), ("streams", "values"), ("values",),  # Loki
    ("events",), ("logEvents",), ("results",),  # CloudWatch
    ("entries",),  # Google Cloud
    ("hits", "hits"), ("rawResponse", "hits", "hits"), ("responses", "hits", "hits"),  # Elasticsearch
}  # fmt: skip

Container = dict[str, Any] | list[Any]


def read_records(layout: Layout, blocks: Iterable[bytes]) -> Iterator[Record]:
    """Raises ValueError where the rest of the export cannot be read."""
    meter = _Meter(blocks)
    if layout.kind == "lines":
        yield from _line_records(_lines(blocks))
        return
    rows = (
        _document_rows(meter, layout.title)
        if layout.kind == "document"
        else _table_rows(_lines(meter), layout)
    )
    for fields in rows:
        if fields:
            meter.since_record = 0
        if record := record_of(fields):
            # Logs Insights writes UTC without saying so.
            is_utc = "@message" in fields and record.time and not record.time.tzinfo
            yield record._replace(time=record.time.replace(tzinfo=UTC)) if is_utc and record.time else record


class _Meter:
    """Passes blocks on, until too many have gone by without a record."""

    def __init__(self, blocks: Iterable[bytes]) -> None:
        self._blocks, self.since_record = blocks, 0

    def __iter__(self) -> Iterator[bytes]:
        for block in self._blocks:
            if self.since_record > MAX_RECORD:
                raise ValueError(f"a record is larger than the limit of {MAX_RECORD >> 20} MiB")
            self.since_record += len(block)
            yield block


def _lines(blocks: Iterable[bytes]) -> Iterator[str]:
    framer = Framer(lambda _: None)
    for block in blocks:
        yield from _split(framer.feed(block))
    yield from _split(framer.feed(b"", final=True))


def _split(text: str) -> list[str]:
    return [f"{line}\n" for line in text.replace("\r", "\n").split("\n") if line]


def _line_records(lines: Iterable[str]) -> Iterator[Record]:
    """A plain line continues the record before it, as the further lines of a message do in logcli's output."""
    latest = Record("", None, "", None)
    for line in lines:
        if record := record_in(line):
            latest = record
        yield record or latest._replace(text=line)


def _table_rows(lines: Iterable[str], layout: Layout) -> Iterator[Mapping[str, object]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    rows = csv.reader(
        dropwhile(lambda line: not header_delimiter(line), lines),
        delimiter=layout.delimiter,
        skipinitialspace=True,
    )
    try:
        header = next(rows, [])
        # Kibana writes a dash for a field that a record lacks.
        yield from (
            {key: cell for key, cell in zip(header, row, strict=False) if cell != "-"} for row in rows
        )
    except csv.Error:
        raise ValueError(
            f"a cell is larger than the limit of {MAX_LINE >> 20} MiB, or lacks its closing quote"
        ) from None


def _document_rows(blocks: Iterable[bytes], title: int) -> Iterator[Mapping[str, object]]:
    """Several documents may follow one another, as the pages of an answer do."""
    tokens, builder, decoder = ijson.sendable_list(), _Builder(), Decoder()
    parser = ijson.basic_parse_coro(tokens, multiple_values=True)
    try:
        for block in blocks:
            text = decoder.decode(block)
            text, title = text[title:], max(0, title - len(text))
            if text:
                parser.send(text.encode())
                yield from builder.take(tokens)
    except (ijson.JSONError, UnicodeError, ArithmeticError):
        yield from builder.take(tokens)
        raise ValueError("the JSON is damaged") from None
    finally:
        with suppress(ijson.JSONError):
            parser.close()
    if builder.is_open:
        raise ValueError("the JSON is cut short")


class _Builder:
    """Builds a document from its tokens, but gives each record away instead of adding it to its list."""

    def __init__(self) -> None:
        self._open: list[tuple[Container, str | None]] = []  # each with the key under which it stands
        self._key: str | None = None
        self._record_depth: int | None = None  # how many containers are around the record being built

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    def take(self, tokens: list[tuple[str, Any]]) -> Iterator[Mapping[str, object]]:
        for kind, value in tokens:
            if kind == "map_key":
                self._key = value
            elif kind in ("start_map", "start_array"):
                self._begin({} if kind == "start_map" else [])
            elif kind not in ("end_map", "end_array"):
                self._add(value, self._key)
            elif (fields := self._end()) is not None:
                yield fields
        tokens.clear()

    def _begin(self, container: Container) -> None:
        if len(self._open) >= MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        in_list = bool(self._open) and isinstance(self._open[-1][0], list)
        if in_list and self._record_depth is None and self._path() in _RECORD_LISTS:
            self._record_depth = len(self._open)
        self._open.append((container, self._key if self._open and not in_list else None))

    def _path(self) -> tuple[str, ...]:
        return tuple(key for _, key in self._open if key is not None)

    def _add(self, value: object, key: str | None) -> None:
        parent = self._open[-1][0] if self._open else None
        if isinstance(parent, dict):
            parent[key or ""] = value
        elif parent is not None and (self._record_depth is not None or isinstance(value, int)):
            parent.append(value)  # outside a record, only the bytes of a journald message are worth keeping

    def _end(self) -> Mapping[str, object] | None:
        container, key = self._open.pop()
        if len(self._open) == self._record_depth:
            self._record_depth = None
            around = self._open[-2][0] if len(self._open) > 1 else {}
            return _fields(container, around if isinstance(around, dict) else {})
        self._add(container, key)
        return container if not self._open and isinstance(container, dict) else None


def _fields(record: Container, around: Mapping[str, object]) -> Mapping[str, object]:
    """Gives a record's fields, with the labels that it shares with its list."""
    shared = {key: around[key] for key in ("stream", "logStream") if key in around}
    match record:
        case dict():
            return shared | record
        case [str(time), str(text), *_]:  # Loki
            return shared | {"tsNs": time, "textPayload": text}
    # Logs Insights
    return {str(cell.get("field")): cell.get("value") for cell in record if isinstance(cell, dict)}
