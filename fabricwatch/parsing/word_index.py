"""Finds the row of a table that a text matches, at a cost that does not grow with the table.

One Aho-Corasick scan finds the rows whose words occur, and only their patterns are tried.

Logs repeat a few lines with other numbers in them. A line with every digit made 0 is its shape. Most
patterns cannot tell one digit from another, so they match all lines of a shape alike and in the same
places. A ``Plan`` keeps that result, and names the few rows that must be tried on each line.
"""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Generic, Protocol, TypeVar

from ahocorasick_rs import BytesAhoCorasick

ZEROS = bytes.maketrans(b"123456789", b"0" * 9)

# For messages with addresses, which have other letters each time.
HEX_ZEROS = bytes.maketrans(b"123456789abcdef", b"0" * 15)

# Where a pattern holds digits without looking for one of them: counts, the full range and groups' names.
_NO_DIGIT = re.compile(r"(?<!\\)\{\d*,?\d*\}|0-9|\(\?P<\w+>")
_ONE_DIGIT = re.compile(r"\d|\(\?P=")

_NOT_ZERO = "[1-9]"
_DIGIT = re.compile("[0-9]")

Spans = tuple[tuple[str, int, int], ...]  # where each named group matched
# The rows to try, in order. One that has the spans of its groups is known to match.
Plan = list[tuple[int, Spans | None]]


class Matchable(Protocol):
    contains: list[str]
    pattern: str
    also: list[str]


Row = TypeVar("Row", bound=Matchable)


def shape_of(text: str) -> bytes:
    """Returns a text as scans see it: in lower case, and with every digit made 0."""
    return text.lower().encode(errors="replace").translate(ZEROS)


def with_digits(text: str, digit: str) -> str:
    """Returns the text of the same shape in which every digit is this one."""
    return _DIGIT.sub(digit, text)


class _Patterns:
    """One row's tests."""

    def __init__(self, row: Matchable) -> None:
        self._main, *self._also = (re.compile(pattern, re.ASCII) for pattern in (row.pattern, *row.also))
        # The scan sees no difference between digits, so words that have any are looked for again.
        self._words = (
            [word.lower() for word in row.contains] if _ONE_DIGIT.search("".join(row.contains)) else []
        )
        written = _NO_DIGIT.sub("", " ".join((row.pattern, *row.also)))
        self.tells_digits_apart = bool(self._words or _ONE_DIGIT.search(written))
        self._only_minds_a_zero = not (self._words or _ONE_DIGIT.search(written.replace(_NOT_ZERO, "", 1)))
        self._named = lru_cache(maxsize=64)(self._name)

    def _name(self, *places: tuple[tuple[int, int], ...]) -> Spans:
        """Names the groups that are not empty, given the places of all groups in each pattern's match."""
        return tuple(
            (name, *found[number])
            for pattern, found in zip((*self._also, self._main), places, strict=True)
            for name, number in pattern.groupindex.items()
            if found and found[number][0] < found[number][1]
        )

    def spans(self, text: str) -> Spans | None:
        """Returns where the named groups matched, or None if the row does not match."""
        if self._words and not any(map(text.lower().__contains__, self._words)):
            return None
        if not (main := self._main.search(text)):
            return None
        if not self._also:
            return self._named(main.regs)
        return self._named(*[m.regs if (m := also.search(text)) else () for also in self._also], main.regs)

    def may_match_its_shape(self, text: str) -> bool:
        """Says whether a row that tells digits apart may match some text of this one's shape."""
        # A test for one digit that is not 0 passes most easily with all digits 1, and its negation with all 0.
        return not self._only_minds_a_zero or any(self._main.search(with_digits(text, each)) for each in "01")


class _Compiled(dict[int, _Patterns]):
    """The rows' tests by their number, each compiled when it is first asked for."""

    def __init__(self, rows: Sequence[Matchable]) -> None:
        self._rows = rows

    def __missing__(self, number: int) -> _Patterns:
        return self.setdefault(number, _Patterns(self._rows[number]))


class Table(Generic[Row]):
    """Rows of which the first that matches wins."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        self._patterns = _Compiled(rows)
        self.find = lru_cache(maxsize=256)(self._find)  # all ranks say much the same

    @cached_property
    def rows_by_word(self) -> dict[bytes, list[int]]:
        """The numbers of the rows that look for each word, by the word's shape."""
        rows: dict[bytes, list[int]] = {}
        for number, row in enumerate(self.rows):
            for word in row.contains:
                rows.setdefault(shape_of(word), []).append(number)
        return rows

    @cached_property
    def _index(self) -> tuple[BytesAhoCorasick, list[list[int]]]:
        """The scanner, and the rows of each of its words."""
        return BytesAhoCorasick(list(self.rows_by_word)), list(self.rows_by_word.values())

    def _candidates(self, text: str) -> Plan:
        """Returns the rows whose words a text holds."""
        scan, rows = self._index
        if not (hits := scan.find_matches_as_indexes(shape_of(text), overlapping=True)):
            return []
        return [(number, None) for number in sorted({number for word, _, _ in hits for number in rows[word]})]

    def matches(self, number: int, text: str) -> bool:
        """Says whether one row matches a text, if that holds one of the row's words."""
        return self._patterns[number].spans(text) is not None

    def _find(self, text: str) -> tuple[int, Spans] | None:
        """Returns the number of the first row that matches, and where it does."""
        return self.follow(self._candidates(text), text)

    def match(self, text: str) -> tuple[Row, dict[str, str]] | None:
        """Returns the first row that matches, and its named groups."""
        if not (found := self.find(text)):
            return None
        return self.rows[found[0]], {name: text[start:end] for name, start, end in found[1]}

    def plan(self, text: str) -> Plan:
        """Works out what is left of ``match`` for any text of this one's shape."""
        plan: Plan = []
        for number, _ in self._candidates(text):
            patterns = self._patterns[number]
            if patterns.tells_digits_apart:
                if patterns.may_match_its_shape(text):
                    plan.append((number, None))
            elif (spans := patterns.spans(text)) is not None:
                return [*plan, (number, spans)]
        return plan

    def follow(self, plan: Plan, text: str) -> tuple[int, Spans] | None:
        """Returns the number of the first of a plan's rows that matches the text, and where it does."""
        for number, known in plan:
            if (spans := self._patterns[number].spans(text) if known is None else known) is not None:
                return number, spans
        return None
