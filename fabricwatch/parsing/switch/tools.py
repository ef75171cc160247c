"""Saved switch telemetry: OTLP JSON, NVUE JSON and SNMP walks."""

import re
from functools import cached_property
from pathlib import PurePath

from fabricwatch.events import Event, short_host
from fabricwatch.parsing.switch.nvue import NvueReader
from fabricwatch.parsing.switch.otlp import OtlpReader
from fabricwatch.parsing.switch.snmp_text import SavedWalks
from fabricwatch.parsing.tables import Tables

_WALK = re.compile(r"\s*+(?:[\d.]++\||[\w:-]*+\.\S++ = )")


class SwitchTools:
    """Every log's unclaimed lines come here, so a reader is built only for a line that may be its own."""

    def __init__(self, tables: Tables, source: str) -> None:
        self._tables, self._source = tables, source
        self._stem = PurePath(source.removesuffix(".gz")).stem or "switch"
        self._walks: SavedWalks | None = None

    @cached_property
    def _otlp(self) -> OtlpReader:
        return OtlpReader(self._tables, self._source)

    @cached_property
    def _nvue(self) -> NvueReader:
        return NvueReader(self._tables, self._source, self._stem)

    def line(self, text: str, number: int) -> list[Event] | None:
        if "nv show interface " in text:
            return self._nvue.command(text)
        if self._walks is None:
            if not _WALK.match(text):
                return None
            self._walks = SavedWalks(self._tables, self._source, short_host(self._stem))
        return self._walks.line(text, number)

    def document(self, document: object, number: int) -> list[Event] | None:
        if not isinstance(document, dict):
            return None
        if "resourceMetrics" in document:
            return self._otlp.document(document, self._stem, number)
        return self._nvue.document(document, number)

    def close(self) -> list[Event]:
        return self._walks.close() if self._walks else []
