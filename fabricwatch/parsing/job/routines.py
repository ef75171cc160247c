"""Remembers what lines of one shape came to, so that the next of that shape skips the parsers.

The first line of a shape is skipped if one scan finds no word in it that a parser looks for, and no row
whose words it holds matches it.

A shape is a line with every digit made 0 (see ``word_index``). A line is routine if no parser claimed it,
no parser was in the middle of something, and it gave no fault. Then all that another line of its shape
can be is a progress line or nothing, unless one of the few tests that tell digits apart says otherwise.
Those are either kept in the routine and tried again, or they bar the shape from becoming one.
"""

import re
from functools import lru_cache
from typing import Any

from ahocorasick_rs import BytesAhoCorasick
from msgspec import Struct

from fabricwatch.parsing.job import nccl, pytorch, ras, stacks, tracebacks
from fabricwatch.parsing.lines.labels import Labels, may_be_labelled_otherwise
from fabricwatch.parsing.lines.wrappers import is_wrapped, without_kubectl
from fabricwatch.parsing.tables import Tables
from fabricwatch.parsing.tool_output import TOOL_WORDS, may_be_telemetry, starts_like_telemetry
from fabricwatch.parsing.word_index import Plan, Table, shape_of

MAX_LINE = 2048
MAX_BYTES = 3 << 20
_ENTRY_BYTES = 120  # what the dictionary and a key's header take

# Lines that change what a parser knows without being claimed, or that it may claim with other digits:
# a file's title, a field of torchrun's table and a row of nccl-tests.
_NOT_ROUTINE = re.compile(r"^==> |^ +\w+ +: |^\s*\d+\s+\d+\s+[a-z]", re.ASCII)
_DATED = re.compile(r"\d[T _]\d\d:\d\d:\d\d|\d{10}", re.ASCII)
_HAS_YEAR = re.compile(
    r"(?<![\w/.=-])\d{4}[-/]\d\d[-/]\d\d[T _]\d\d:\d\d:\d\d|\[[12]\d{9}[.\]]|^[12]\d{9}\.\d", re.ASCII
)
_STAMP_REACH = 67  # a stamp that ends later than this belongs to the message
# Lines that matter for how they start: the same three, a comment, and JSON.
_STARTS_TELL = re.compile(_NOT_ROUTINE.pattern + r'|#|\s*[{\[]\s*(?:["{\[]|$)', re.ASCII)
# Every other line that a parser with code of its own can claim holds one of these.
_WORDS = (
    "NCCL ", "RCCL version", ": opCount ", " sendbuff ", "x across cluster]", '{"header"',
    *pytorch.WORDS, *ras.WORDS, *stacks.WORDS, *tracebacks.WORDS, *TOOL_WORDS,
)  # fmt: skip


class Routine(Struct, gc=False):
    """What is left to do for a line of one shape."""

    is_idle: bool = False  # nothing, beyond the next two
    is_known: bool = False  # a row that gives no event matches it
    lends_year: bool = False  # to later stamps that have none
    labelled: int = 0  # how long its labels are
    checks_labels: bool = False  # they may be read otherwise in another line, or teach something about ranks
    dated: bool = False  # it may hold a time stamp
    text: slice = slice(0)  # the part that the tables see
    signatures: Plan = []
    progress: Plan = []


SEEN = Routine()  # stands for a shape that has come once
_IDLE = Routine(is_idle=True)
CHANNEL = Routine()  # for an INFO message that describes a channel, and in which no signature has a word


def has_year(labels: Labels) -> bool:
    """Whether a line has a stamp with a year, in its labels or at the start of its text."""
    return bool(labels.stamp or _HAS_YEAR.search(labels.body, 0, _STAMP_REACH))


def starts_plainly(line: str, labels: Labels) -> bool:
    """Whether nothing about the start of a line can make a parser take an interest in it."""
    bare = without_kubectl(line)
    if _STARTS_TELL.match(labels.body) or (bare != labels.body and _STARTS_TELL.match(bare)):
        return False
    return not (starts_like_telemetry(bare) or is_wrapped(line))


class Routines:
    """The shapes of all sources that use the same tables."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self.by_shape: dict[bytes, Routine] = {}
        self._bytes = 0
        # For each word, the rows that have it, or None if a parser looks for it.
        rows: dict[bytes, list[tuple[Table[Any], int]]] = {}
        table: Table[Any]
        for table in tables.signatures, tables.progress:
            for word, numbers in table.rows_by_word.items():
                rows.setdefault(word, []).extend((table, number) for number in numbers)
        owners = {**rows, **dict.fromkeys(map(shape_of, _WORDS))}
        self._scan, self._owners = BytesAhoCorasick(list(owners)), list(owners.values())

    def may_matter(self, line: str, text: str) -> bool:
        """Whether a parser looks for a word of the line, or a row matches the text that the tables see of it."""
        for word in {hit[0] for hit in self._scan.find_matches_as_indexes(shape_of(line), overlapping=True)}:
            if (rows := self._owners[word]) is None:
                return True
            for table, number in rows:
                if table.matches(number, text):
                    return True
        return False

    def learn(self, shape: bytes, line: str, labels: Labels, has_stamp: bool) -> None:
        """Notes a routine line. A shape is worked out when it comes again, since many never do."""
        if len(shape) > MAX_LINE:
            return
        routine = self._routine(line, labels, has_stamp) if shape in self.by_shape else SEEN
        if routine:
            self._keep(shape, routine)

    def learn_record(self, shape: bytes, message: str) -> None:
        """Notes what is left to do for INFO messages of this one's shape."""
        if len(shape) > MAX_LINE:
            return
        plan = self._tables.signatures.plan(message.rstrip())
        if not nccl.may_set_up(message):
            is_idle = not plan or ("0x" not in message and self._is_harmless(plan))
            self._keep(shape, _IDLE if is_idle else SEEN)
        else:
            self._keep(shape, CHANNEL if message.startswith(nccl.CHANNEL_WORDS) and not plan else SEEN)

    def _is_harmless(self, plan: Plan) -> bool:
        return plan[0][1] is not None and self._tables.signatures.rows[plan[0][0]].role == "harmless"

    def _keep(self, shape: bytes, routine: Routine) -> None:
        self._bytes += len(shape) + _ENTRY_BYTES * (1 if routine is SEEN else 4)
        if self._bytes > MAX_BYTES:
            self.by_shape.clear()
            self._bytes = 0
        self.by_shape[shape] = routine

    def _routine(self, line: str, labels: Labels, has_stamp: bool) -> Routine | None:
        body, tables = labels.body, self._tables
        if _NOT_ROUTINE.search(body) or tracebacks.find_openings(body):
            return None
        if may_be_telemetry(without_kubectl(line)):
            return None
        text, end = body.strip(), len(line.rstrip())
        signatures, progress = tables.signatures.plan(text), tables.progress.plan(text)
        is_sure = signatures and signatures[-1][1] is not None
        if is_sure and tables.signatures.rows[signatures.pop()[0]].role != "harmless":
            return None
        checks_labels = may_be_labelled_otherwise(labels)
        is_known = any(
            spans is not None and tables.progress.rows[row].kind == "ignore" for row, spans in progress[:1]
        )
        if not (signatures or checks_labels) and (is_known or not progress):
            return Routine(True, is_known, has_year(labels))
        return Routine(
            lends_year=has_year(labels),
            labelled=len(line) - len(body),
            checks_labels=checks_labels,
            dated=has_stamp or bool(_DATED.search(body)),
            text=slice(end - len(text), end),
            signatures=signatures,
            progress=progress,
        )


@lru_cache(maxsize=1)
def routines_of(tables: Tables) -> Routines:
    return Routines(tables)
