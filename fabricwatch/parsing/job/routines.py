"""Remembers what lines of one shape came to, so that the next of that shape skips the parsers.

The first line of a shape is skipped if one scan finds no word in it that a parser looks for, and no row
whose words it holds matches it.

A shape is a line with every digit made 0 (see ``word_index``). A line is routine if no parser claimed it,
no parser was in the middle of something, and it gave no fault. Then all that another line of its shape
can be is a progress line or nothing, unless one of the few tests that tell digits apart says otherwise.
Those are either kept in the routine and tried again, or they bar the shape from becoming one. A plain row of
nccl-tests is routine too.

What a line is to a traceback depends on the lines before it, so that is never remembered. A shape that may be
a fault or begin a report is only known to be of no interest to the other parsers.
"""

import re
from functools import lru_cache
from typing import Any

from ahocorasick_rs import BytesAhoCorasick
from msgspec import Struct

from fabricwatch.parsing.job import nccl, pytorch, ras, stacks, tracebacks
from fabricwatch.parsing.job.nccl_tests import PLAIN_ROW
from fabricwatch.parsing.job.trainers import Maker, maker
from fabricwatch.parsing.lines.labels import Labels, body_matters, first_word, prefix_matters
from fabricwatch.parsing.lines.stamps import Layout, layout_in, may_hold_stamp
from fabricwatch.parsing.lines.wrappers import is_wrapped, without_kubectl
from fabricwatch.parsing.tables import Tables
from fabricwatch.parsing.tool_output import TOOL_WORDS, may_be_telemetry, starts_like_telemetry
from fabricwatch.parsing.word_index import Plan, Table, shape_of, with_digits

MAX_LINE = 2048
MAX_BYTES = 3 << 20
MAX_MAKERS = 1024
_ENTRY_BYTES = 120  # what the dictionary and a key's header take

# Lines that change what a parser knows without being claimed, or that it may claim with other digits:
# a file's title, a field of torchrun's table and a row of nccl-tests.
_NOT_ROUTINE = re.compile(r"^==> |^ +\w+ +: |^\s*\d+\s+\d+\s+[a-z]", re.ASCII)
# This starts at the colon after the hour, since a pattern with a fixed first letter is found quickly.
_DATE = re.compile(r":(?<=\d{4}[-/]\d\d[-/]\d\d[T _]\d\d:)(?<![\w/.=-].{14})\d\d:\d\d", re.ASCII)
_EPOCH = re.compile(r"[12](?:(?<=\[.)\d{9}[.\]]|(?<=^.)\d{9}\.\d)", re.ASCII)
_STAMP_REACH = 67  # a stamp that ends later than this belongs to the message
# Lines that matter for how they start: the same three, a comment, and JSON.
_STARTS_TELL = re.compile(_NOT_ROUTINE.pattern + r'|#|\s*[{\[]\s*(?:["{\[]|$)', re.ASCII)
# Every other line that a parser with code of its own can claim holds one of these, or one of a traceback's.
_WORDS = (
    "NCCL ", "RCCL version", ": opCount ", " sendbuff ", "x across cluster]", '{"header"',
    *pytorch.WORDS, *ras.WORDS, *stacks.WORDS, *TOOL_WORDS,
)  # fmt: skip


class Routine(Struct, gc=False):
    """What is left to do for a line of one shape."""

    is_idle: bool = False  # nothing, beyond the next two
    is_known: bool = False  # a row that gives no event matches it
    lends_year: bool = False  # to later stamps that have none
    labelled: int = 0  # how long its labels are
    may_be_a_fault: bool = False  # so the tracebacks and the tables must see each line
    text: slice = slice(0)  # the part that the tables see
    has_doubts: bool = False  # one of the next four must be checked for each line
    # The labels may be read otherwise in another line, or teach something about ranks.
    prefix_matters: bool = False
    body_matters: bool = False
    first_word: str = ""  # which is a label in a source that has a host of that name
    signatures: Plan = []
    dated: bool = False  # it may hold a time stamp
    stamp: Layout | None = None  # where a full one stands
    progress: Plan = []
    make: Maker | None = None  # if the row that matches is known
    is_row: bool = False  # a whole row of nccl-tests, which is read by the source's latest heading


SEEN = Routine()  # stands for a shape that has come once
_IDLE = Routine(is_idle=True)
CHANNEL = Routine()  # for an INFO message that describes a channel, and in which no signature has a word


def has_year(labels: Labels) -> bool:
    """Whether a line has a stamp with a year, in its labels or at the start of its text."""
    start = labels.body[:_STAMP_REACH]
    return bool(labels.stamp or _DATE.search(start) or _EPOCH.search(start))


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
        owners = {**rows, **dict.fromkeys(map(shape_of, (*_WORDS, *tracebacks.WORDS)))}
        self._scan, self._owners = BytesAhoCorasick(list(owners)), list(owners.values())
        self._scan_for_parsers = BytesAhoCorasick(list(map(shape_of, _WORDS)))
        self._maker = lru_cache(MAX_MAKERS)(lambda row, spans: maker(tables.progress.rows[row], spans))

    def follow(self, plan: Plan, text: str) -> Maker | None:
        """Returns the maker of the first of a plan's progress rows that matches the text."""
        return self._maker(*found) if plan and (found := self._tables.progress.follow(plan, text)) else None

    def maker_for(self, text: str) -> Maker | None:
        """Returns the maker of the first of all progress rows that matches the text."""
        return self._maker(*found) if (found := self._tables.progress.find(text)) else None

    def is_a_fault(self, plan: Plan, text: str) -> bool:
        return bool(self._tables.signatures.follow(plan, text))

    def may_matter(self, line: str, text: str) -> bool:
        """Whether a parser looks for a word of the line, or a row matches the text that the tables see of it."""
        hits = self._scan.find_matches_as_indexes(shape_of(line), overlapping=True)
        for word in {hit[0] for hit in hits} if hits else ():
            if (rows := self._owners[word]) is None:
                return True
            for table, number in rows:
                if table.matches(number, text):
                    return True
        return False

    def is_plain(self, line: str, labels: Labels) -> bool:
        """Whether only a traceback or a table's row can claim a line of this shape."""
        if self._scan_for_parsers.find_matches_as_indexes(shape_of(line)) or pytorch.START.search(line):
            return False
        return starts_plainly(line, labels)

    def learn(self, shape: bytes, line: str, labels: Labels) -> None:
        """Notes a routine line. A shape is worked out when it comes again, since many never do."""
        if len(shape) > MAX_LINE:
            return
        routine = self._routine(line, labels) if shape in self.by_shape else SEEN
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

    def _routine(self, line: str, labels: Labels) -> Routine | None:
        body, tables = labels.body, self._tables
        is_row = bool(PLAIN_ROW.fullmatch(body))
        if (_NOT_ROUTINE.search(body) and not is_row) or may_be_telemetry(without_kubectl(line)):
            return None
        text, end, labelled = body.strip(), len(line.rstrip()), len(line) - len(body)
        signatures, progress = tables.signatures.plan(text), tables.progress.plan(text)
        is_sure = signatures and signatures[-1][1] is not None
        is_fault = bool(is_sure) and tables.signatures.rows[signatures.pop()[0]].role != "harmless"
        may_be_a_fault = is_fault or bool(tracebacks.find_openings(body))
        by_prefix, by_body, word = prefix_matters(labels), body_matters(labels), first_word(labels)
        has_doubts = bool(by_prefix or by_body or word or signatures)
        is_settled = len(progress) == 1 and progress[0][1] is not None
        is_known = is_settled and tables.progress.rows[progress[0][0]].kind == "ignore"
        if not (has_doubts or may_be_a_fault or is_row) and (is_known or not progress):
            return Routine(True, is_known, has_year(labels), labelled)
        return Routine(
            lends_year=has_year(labels),
            labelled=labelled,
            may_be_a_fault=may_be_a_fault,
            text=slice(end - len(text), end),
            has_doubts=has_doubts,
            prefix_matters=by_prefix,
            body_matters=by_body,
            first_word=word,
            signatures=signatures,
            dated=bool(progress) and may_hold_stamp(with_digits(body, "1")),
            stamp=layout_in(line, labelled) if progress else None,
            progress=progress,
            make=self.follow(progress, text) if is_settled else None,
            is_row=is_row,
        )


@lru_cache(maxsize=1)
def routines_of(tables: Tables) -> Routines:
    return Routines(tables)
