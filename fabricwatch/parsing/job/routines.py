"""Remembers what lines of one shape came to, so that the next of that shape skips the parsers.

The first line of a shape is skipped if one scan finds no word in it that anything looks for.

A shape is a line with every digit made 0 (see ``word_index``). A line is routine if no parser claimed it,
no parser was in the middle of something, and it gave no fault. Then all that another line of its shape
can be is a progress line or nothing, unless one of the few tests that tell digits apart says otherwise.
Those are either kept in the routine and tried again, or they bar the shape from becoming one.
"""

import re
from functools import lru_cache

from msgspec import Struct

from fabricwatch.parsing.job import nccl, pytorch, ras, stacks, tracebacks
from fabricwatch.parsing.lines.labels import Labels, may_be_labelled_otherwise
from fabricwatch.parsing.lines.wrappers import is_wrapped, without_kubectl
from fabricwatch.parsing.tables import Tables
from fabricwatch.parsing.tool_output import TOOL_WORDS, may_be_telemetry, starts_like_telemetry
from fabricwatch.parsing.word_index import Plan, scanner, shape_of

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
        rows = [*tables.signatures.rows, *tables.progress.rows]
        self._scan = scanner([*_WORDS, *(word for row in rows for word in row.contains)])

    def has_no_word(self, line: str) -> bool:
        """Whether the line lacks every word that a parser or a table looks for."""
        return not self._scan.find_matches_as_indexes(shape_of(line))

    def learn(self, shape: bytes, line: str, labels: Labels, has_stamp: bool) -> None:
        """Notes a routine line. A shape is worked out when it comes again, since many never do."""
        if len(shape) > MAX_LINE:
            return
        routine = self._routine(line, labels, has_stamp) if shape in self.by_shape else SEEN
        if routine:
            self._keep(shape, routine)

    def learn_record(self, shape: bytes, message: str) -> None:
        """Notes an INFO message that gave no event, if none of its shape can."""
        # An address has letters too, so its shape seldom comes again.
        if len(shape) <= MAX_LINE and "0x" not in message and not nccl.may_set_up(message):
            plan = self._tables.signatures.plan(message.rstrip())
            self._keep(shape, _IDLE if all(spans is not None for _, spans in plan) else SEEN)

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
