"""JSON in the input, on one line or printed over many."""

import re
from collections.abc import Callable

import msgspec

from fabricwatch.events import AnyEvent, Event
from fabricwatch.parsing.counter_names import CounterNames
from fabricwatch.parsing.fabric import FabricFormats
from fabricwatch.parsing.gnmic import parse_gnmic
from fabricwatch.parsing.inspector import parse_record
from fabricwatch.parsing.nccl_tests_json import parse_sweep
from fabricwatch.parsing.ras import parse_ras_json
from fabricwatch.parsing.stamps import Stamps

MAX_DOCUMENT = 32 << 20

_OPENS = re.compile(r'\s*(?:\{\s*(?:"|$)|\[\s*(?:\{|$))')
_CONTINUES = re.compile(r'\s*(?:["{}\],]|\[\s*(?:$|[{"\]])|(?:-?[\d.e+-]+|true|false|null)\s*(?:,|$))')
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_decode_event = msgspec.json.Decoder(AnyEvent).decode


def _nesting(text: str) -> int:
    bare = _STRING.sub("", text)
    return bare.count("{") + bare.count("[") - bare.count("}") - bare.count("]")


class Documents:
    def __init__(
        self,
        names: CounterNames,
        fabric: FabricFormats,
        stamps: Stamps,
        source: str,
        problem: Callable[[str], None],
    ):
        self._fabric = fabric
        self._names, self._stamps, self._source, self._problem = names, stamps, source, problem
        self.open: list[str] = []
        self._first_line = self._depth = self._size = 0

    def parse(self, text: str, number: int) -> list[Event] | None:
        """None if the line is no part of a known document. Raises ValueError for a damaged one."""
        if self.open:
            if _CONTINUES.match(text) and not text.startswith(('{"header"', '{"kind"')):
                return self._extend(text)
            self.open = []
        if not _OPENS.match(text):
            return None
        if '"coll_perf"' in text or '"p2p_perf"' in text or text.startswith('{"header"'):
            return [parse_record(text, self._source, number)]
        if text.startswith(('{"kind":', '{"observed":')):
            return self._recorded(text)
        if text.rstrip().endswith((",", "{", "[")) and _nesting(text) > 0:
            self._first_line, self._depth, self._size = number, 0, 0
            return self._extend(text)
        return self._document(text, number)

    def _extend(self, text: str) -> list[Event] | None:
        self.open.append(text)
        self._depth += _nesting(text)
        self._size += len(text) + 64
        if self._size > MAX_DOCUMENT:
            self.open = []
            self._problem("large_document")
        if self._depth > 0:
            return None
        whole, self.open = "\n".join(self.open), []
        return self._document(whole, self._first_line)

    def _recorded(self, text: str) -> list[Event] | None:
        try:
            event = _decode_event(text)
        except msgspec.DecodeError as error:
            if '"source":' not in text:
                return None
            raise ValueError(f"recorded event: {error}") from None
        # What the engine concluded is concluded again.
        return [] if event.__struct_config__.tag in ("alert", "slow_collective") else [event]

    def _document(self, text: str, number: int) -> list[Event] | None:
        if (sweep := parse_sweep(text, self._source, number)) is not None:
            return sweep
        try:
            document = msgspec.json.decode(text)
        except RecursionError:
            raise ValueError("JSON is nested too deeply") from None
        except msgspec.DecodeError as error:
            if '"values"' in text or '"communicators"' in text:
                raise ValueError(str(error)) from None
            return None
        if (events := self._fabric.document(document, number)) is not None:
            return events
        if (events := parse_gnmic(document, self._names, self._source, number)) is not None:
            return events
        if not isinstance(document, dict):
            return None
        if {"kind", "source", "line"} <= document.keys():
            return self._recorded(text)
        if "coll_perf" in document or "p2p_perf" in document:
            return [parse_record(text, self._source, number)]
        stamp = self._stamps.find(str(document.get("timestamp", "")))
        statuses = parse_ras_json(document, self._source, number, stamp.time if stamp else None)
        return None if statuses is None else list(statuses)
