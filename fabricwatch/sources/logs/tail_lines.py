"""Cuts a file's bytes into whole lines and remembers how far it has come. No I/O."""

import re
from collections.abc import Callable
from typing import NamedTuple
from zlib import crc32

MAX_LINE = 64 << 10
WINDOW = 1024  # part of the stored format: a change makes every saved position fail its check

_LINE_END = re.compile(rb"[\r\n]")


class Mark(NamedTuple):
    """A place in a file, with checksums of the file's first bytes and of the bytes just before it."""

    offset: int = 0
    head: int = 0
    before: int = 0


def _after_last_line(data: bytes, start: int, end: int) -> int:
    return max(data.rfind(b"\n", start, end), data.rfind(b"\r", start, end)) + 1


class Lines:
    """``cursor`` is the next byte to read. ``returned`` is the start of line ``line``, not yet given out."""

    def __init__(self, problem: Callable[[str], None], start: Mark, line: int) -> None:
        self.cursor = self.returned = start
        self.line = line
        self._problem = problem
        self._head = self._before = self._partial = b""

    def continues(self, head: bytes, before: bytes) -> bool:
        """Whether a file with these windows at the cursor is the one that was read so far."""
        whole = len(before) == min(WINDOW, self.cursor.offset)
        if not whole or (crc32(head), crc32(before)) != self.cursor[1:]:
            return False
        self._head, self._before = head, before
        return True

    def feed(self, raw: bytes) -> bytes:
        """Takes the bytes at the cursor and gives the lines that they complete, without NULs."""
        data = b""
        if end := _after_last_line(raw, 0, len(raw)):
            self._advance(raw[:end], end)
            data = self._capped(self._partial + raw[:end].replace(b"\0", b""))
            self._partial = b""
            self.returned = self.cursor
            self.line += data.count(b"\n")
        if rest := raw[end:]:
            self._advance(rest, len(rest))
            # One byte over the cap is kept, to tell a cut line from one that just fits.
            if (room := MAX_LINE + 1 - len(self._partial)) > 0:
                self._partial += rest.replace(b"\0", b"")[:room]
        return data

    def skip_hole(self, length: int) -> None:
        self._advance(bytes(min(length, WINDOW)), length)

    def flush(self) -> bytes:
        """The unterminated last line."""
        data, self._partial = self._capped(self._partial), b""
        return data

    def _advance(self, raw: bytes, length: int) -> None:
        self._head += raw[: WINDOW - len(self._head)]
        self._before = (self._before + raw[-WINDOW:])[-WINDOW:]
        self.cursor = Mark(self.cursor.offset + length, crc32(self._head), crc32(self._before))

    def _capped(self, data: bytes) -> bytes:
        pieces = []
        kept = start = 0
        while len(data) - start > MAX_LINE:
            if end := _after_last_line(data, start, start + MAX_LINE + 1):
                start = end
                continue
            self._problem("long_line")
            pieces.append(data[kept : start + MAX_LINE])
            found = _LINE_END.search(data, start + MAX_LINE)
            kept = start = found.start() if found else len(data)
        return b"".join([*pieces, data[kept:]])
