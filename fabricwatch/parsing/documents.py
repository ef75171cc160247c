"""JSON in the input, on one line or printed over many."""

import re
from collections.abc import Callable
from itertools import accumulate

import msgspec

from fabricwatch.events import Event
from fabricwatch.parsing.fabric import FabricFormats
from fabricwatch.parsing.inspector import parse_record
from fabricwatch.parsing.nccl_tests_json import parse_sweep
from fabricwatch.parsing.ras import parse_ras_json
from fabricwatch.parsing.recorded import parse_event
from fabricwatch.parsing.stamps import Stamps

MAX_DOCUMENT = 32 << 20
MAX_DEPTH = 100
TOO_DEEP = f"JSON is nested past the limit of {MAX_DEPTH} levels"

_OPENS = re.compile(r'\s*(?:\{\s*(?:"|$)|\[\s*(?:\{|$))')
_CONTINUES = re.compile(r'\s*(?:["{}\],]|\[\s*(?:$|[{"\]])|(?:-?[\d.e+-]+|true|false|null)\s*(?:,|$))')
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_BRACKET = re.compile(r"[][{}]")


def _nesting(text: str) -> int:
    bare = _STRING.sub("", text)
    return bare.count("{") + bare.count("[") - bare.count("}") - bare.count("]")


def _is_too_deep(text: str) -> bool:
    if text.count("{") + text.count("[") <= MAX_DEPTH:
        return False
    steps = (1 if bracket[0] in "{[" else -1 for bracket in _BRACKET.finditer(_STRING.sub("", text)))
    return any(depth > MAX_DEPTH for depth in accumulate(steps))


class Documents:
    def __init__(
        self,
        fabric: FabricFormats,
        stamps: Stamps,
        source: str,
        problem: Callable[[str], None],
    ):
        self._fabric = fabric
        self._stamps, self._source, self._problem = stamps, source, problem
        self.open: list[str] = []
        self._first_line = self._depth = self._size = 0

    def parse(self, text: str, number: int) -> list[Event] | None:
        """None if the line is no part of a known document. Raises ValueError for a damaged one."""
        if self.open:
            if _CONTINUES.match(text) and not text.startswith(('{"header"', '{"kind"')):
                return self._extend(text)
            self.open = []
        if not _OPENS.match(text):
            # Behind a launcher's label, or the stamp that kubectl adds.
            start = text.find('{"header":{"id"')
            return [parse_record(text[start:], self._source, number)] if start > 0 else None
        if '"coll_perf"' in text or '"p2p_perf"' in text or text.startswith('{"header"'):
            return [parse_record(text, self._source, number)]
        if text.startswith(('{"kind":', '{"observed":')):
            return self._recorded(text)
        if text.rstrip().endswith((",", "{", "[")) and 0 < _nesting(text) <= MAX_DEPTH:
            self._first_line, self._depth, self._size = number, 0, 0
            return self._extend(text)
        return self._document(text, number)

    def _extend(self, text: str) -> list[Event] | None:
        self.open.append(text)
        self._depth += _nesting(text)
        # Lines, objects and items take far more memory than their text.
        self._size += len(text) + 64 + 24 * (text.count("{") + text.count("[")) + 8 * text.count(",")
        if self._size > MAX_DOCUMENT:
            self.open = []
            self._problem("large_document")
            return None
        if self._depth > 0:
            return None
        whole, self.open = "\n".join(self.open), []
        return self._document(whole, self._first_line)

    def _recorded(self, text: str) -> list[Event] | None:
        return parse_event(text) if '"source"' in text else None

    def _document(self, text: str, number: int) -> list[Event] | None:
        if (sweep := parse_sweep(text, self._source, number)) is not None:
            return sweep
        if _is_too_deep(text):
            raise ValueError(TOO_DEEP)
        # Before decoding, so that the environment in a damaged file is not read as a log line.
        if (sweep := parse_sweep(text, self._source, number)) is not None:
            return sweep
        try:
            document = msgspec.json.decode(text)
        except msgspec.DecodeError as error:
            if '"values"' in text or '"communicators"' in text:
                raise ValueError(str(error)) from None
            return None
        if (events := self._fabric.document(document, number)) is not None:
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
