"""Reads a log whose newest line is first from its end, so that its lines come in the order of time."""

import os
from collections.abc import Iterator

from fabricwatch.parsing.lines.framing import Framer
from fabricwatch.sources.logs.files import FileReader
from fabricwatch.sources.logs.inflate import Damaged
from fabricwatch.sources.logs.scratch import Scratch


class BackwardReader(FileReader):
    """Its path is the file's own, whose line numbers evidence keeps. It reads a copy of whole UTF-8 lines."""

    def __init__(self, path: str, copy: FileReader, lines: int) -> None:
        super().__init__(path)
        self.last_line, self.ends_in = lines, copy.ends_in
        self._copy, self._length = copy, copy.size() or 0
        self._start, self._cut = self._length, b""  # what lies before the start is unread

    def size(self) -> int:
        return self._length

    def reopen(self) -> FileReader:
        return BackwardReader(self.path, self._copy, self.last_line or 0)

    def _raw(self, size: int) -> bytes:
        while self._start:
            length = min(size, self._start)
            self._start -= length
            self.offset += length
            with open(self._copy.path, "rb", buffering=0) as file:
                lines = (os.pread(file.fileno(), length, self._start) + self._cut).split(b"\n")[:-1]
            self._cut = lines.pop(0) + b"\n" if self._start else b""
            if lines:
                return b"\n".join(reversed(lines)) + b"\n"
        return b""


def backwards(reader: FileReader, scratch: Scratch) -> FileReader:
    """Copies the file, which gives its number of lines and lets a compressed one be read from its end."""
    lines = 1
    damage: list[str] = []

    def whole_lines() -> Iterator[bytes]:
        nonlocal lines
        framer = Framer(lambda _: None)
        try:
            for block in reader.blocks():
                text = framer.feed(block)
                lines += text.count("\n")
                yield text.encode()
        except Damaged as error:
            damage.append(str(error))
        yield framer.feed(b"", final=True).encode() + b"\n"

    copy = scratch.keep(whole_lines())
    copy.ends_in = damage[0] if damage else None
    return BackwardReader(reader.path, copy, lines)
