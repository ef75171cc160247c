"""JSON in the input, on one line or printed over many."""

import re
from collections.abc import Callable

import msgspec

from fabricwatch.events import Event
from fabricwatch.parsing.job.inspector import parse_record
from fabricwatch.parsing.job.nccl import Origin
from fabricwatch.parsing.job.nccl_tests_json import parse_sweep
from fabricwatch.parsing.job.ras import parse_ras_json
from fabricwatch.parsing.job.stacks import parse_stack_json
from fabricwatch.parsing.lines.json_text import MAX_DEPTH, TOO_DEEP, is_too_deep, nesting
from fabricwatch.parsing.lines.stamps import Stamps
from fabricwatch.parsing.recorded import parse_event
from fabricwatch.parsing.tool_output import FabricFormats

MAX_DOCUMENT = 32 << 20

_OPENS = re.compile(r'\s*(?:\{\s*(?:"|$)|\[\s*(?:\{|$))')
_CONTINUES = re.compile(r'\s*(?:["{}\],]|\[\s*(?:$|[{"\]])|(?:-?[\d.e+-]+|true|false|null)\s*(?:,|$))')
_ONLY_OPENS = re.compile(rf"(?:\s*+\[){{{MAX_DEPTH + 1}}}")
# Other programs' JSON is often torn too, and is no loss.
_KNOWN_KEY = re.compile(
    r'"(?:owns_gil|values|updates|communicators|resourceMetrics|ifname|COUNTERS[_:][^"]{1,64})"'
)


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
        self.first_line = self._depth = self._size = 0

    def is_torn_by(self, text: str) -> bool:
        """Whether this line shows that the open document will never end."""
        if not text.startswith(("{", "[")):
            return bool(text.strip()) and not _CONTINUES.match(text)
        first = self.open[0].rstrip()
        if len(first) > 1:  # one to a line, so the next begins alike
            anew = text.startswith(first.partition(":")[0])
        else:
            anew = text.rstrip() == first and self.open[-1].startswith((" ", "\t"))
        fits = _CONTINUES.match(text) and self.open[-1].rstrip().endswith(("[", ",", ":"))
        return anew or not fits or text.startswith(('{"header"', '{"kind"'))

    def close(self) -> list[Event] | None:
        """Reads the open document as it stands. Raises ValueError for a damaged one."""
        whole, self.open = "\n".join(self.open), []
        return self._document(whole, self.first_line)

    def parse(self, text: str, number: int) -> list[Event] | None:
        """None if the line is no part of a known document. Raises ValueError for a damaged one."""
        if self.open:
            return self._extend(text) if text.strip() else None
        if not _OPENS.match(text):
            if _ONLY_OPENS.match(text):
                raise ValueError(TOO_DEEP)
            # Behind a launcher's label, or the stamp that kubectl adds.
            start = text.find('{"header":{"id"')
            return [parse_record(text[start:], self._source, number)] if start > 0 else None
        if '"coll_perf"' in text or '"p2p_perf"' in text or text.startswith('{"header"'):
            return [parse_record(text, self._source, number)]
        if text.startswith(('{"kind":', '{"observed":')):
            return self._recorded(text)
        if text.rstrip().endswith((",", "{", "[")) and 0 < nesting(text) <= MAX_DEPTH:
            self.first_line, self._depth, self._size = number, 0, 0
            return self._extend(text)
        return self._document(text, number)

    def _extend(self, text: str) -> list[Event] | None:
        self.open.append(text)
        self._depth += nesting(text)
        # Lines, objects and items take far more memory than their text.
        self._size += len(text) + 64 + 40 * text.count("{") + 24 * text.count("[") + 8 * text.count(",")
        if self._size > MAX_DOCUMENT:
            self.open = []
            self._problem("large_document")
            return None
        if self._depth > MAX_DEPTH:
            self.open = []
            raise ValueError(TOO_DEEP)
        return None if self._depth > 0 else self.close()

    def _recorded(self, text: str) -> list[Event] | None:
        events = parse_event(text) if '"source"' in text else None
        for event in events or ():
            # A note that --tee leaves in a log cannot know the name that the log will be read by.
            event.source = event.source or self._source
        return events

    def _document(self, text: str, number: int) -> list[Event] | None:
        # First, so that the environment in a damaged file is not read as a log line.
        if (sweep := parse_sweep(text, self._source, number)) is not None:
            return sweep
        if is_too_deep(text):
            raise ValueError(TOO_DEEP)
        try:
            document = msgspec.json.decode(text)
        except msgspec.DecodeError as error:
            if _KNOWN_KEY.search(text):
                raise ValueError(str(error)) from None
            return None
        if (events := self._fabric.document(document, number)) is not None:
            return events
        if not isinstance(document, dict):
            return parse_stack_json(document, Origin(None, None, self._source, number))
        if {"kind", "source", "line"} <= document.keys():
            return self._recorded(text)
        if "coll_perf" in document or "p2p_perf" in document:
            return [parse_record(text, self._source, number)]
        stamp = self._stamps.find(str(document.get("timestamp", "")))
        statuses = parse_ras_json(document, self._source, number, stamp.time if stamp else None)
        return None if statuses is None else list(statuses)
