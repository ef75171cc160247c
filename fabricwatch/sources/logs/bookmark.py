"""Remembers how far a followed file has been read, and where to go on after a restart. No I/O."""

from typing import NamedTuple
from zlib import crc32

WINDOW = 1024  # part of the stored format: a change makes every saved position fail its check


class Mark(NamedTuple):
    """A place in a file, with checksums of the file's first bytes and of the bytes just before it."""

    offset: int = 0
    head: int = 0
    before: int = 0


class Bookmark:
    """``cursor`` is the next byte to read, on line ``line``.

    ``resume`` is just after the last line end. The parser holds what follows it only in memory, so that part
    is read again after a restart.
    """

    def __init__(self, start: Mark, line: int) -> None:
        self.cursor = self.resume = start
        self.line = line
        self._head = self._before = b""

    def continues(self, head: bytes, before: bytes) -> bool:
        """Whether a file with these windows at the cursor is the one that was read so far."""
        whole = len(before) == min(WINDOW, self.cursor.offset)
        if not whole or (crc32(head), crc32(before)) != self.cursor[1:]:
            return False
        self._head, self._before = head, before
        return True

    def pass_lines(self, raw: bytes) -> None:
        """Moves over the bytes at the cursor of a log."""
        if end := max(raw.rfind(b"\n"), raw.rfind(b"\r")) + 1:
            self.pass_whole(raw[:end])
            self.line += raw.count(b"\n")
        self._advance(raw[end:], len(raw) - end)

    def pass_whole(self, raw: bytes) -> None:
        """Moves over bytes of which none need be read again."""
        self._advance(raw, len(raw))
        self.resume = self.cursor

    def skip_hole(self, length: int) -> None:
        self._advance(bytes(min(length, WINDOW)), length)

    def _advance(self, raw: bytes, length: int) -> None:
        self._head += raw[: WINDOW - len(self._head)]
        self._before = (self._before + raw[-WINDOW:])[-WINDOW:]
        self.cursor = Mark(self.cursor.offset + length, crc32(self._head), crc32(self._before))
