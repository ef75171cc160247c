"""Follows one file.

Every read checks that the file's first bytes and the bytes before the cursor are still those that were
read. That catches truncation even when the file has grown past the cursor again, and a reused inode.
It cannot catch a rewrite with the very same bytes. What is written between the last read and a
truncation is lost.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress

from msgspec import Struct

from fabricwatch.sources.logs.tail_lines import WINDOW, Lines, Mark

NUL_WAIT = 2.0  # under the stall floor, so that waiting for NFS does not look like a hang
_GZIP = b"\x1f\x8b"

Key = tuple[int, int]


class Position(Struct, frozen=True):
    """Where to resume a file. A stored format: add fields with defaults, never rename."""

    path: str
    device: int  # with the inode, only a hint
    inode: int
    offset: int  # the start of the first line not yet returned
    line: int  # that line's number, from 1
    head: int  # CRC-32 of the first 1,024 bytes, or of all before the offset if those are fewer
    before: int  # CRC-32 of up to 1,024 bytes before the offset


class Chunk(Struct, frozen=True):
    source: str
    stream: int  # new whenever a file is read from its start again, or another file takes its name
    data: bytes  # whole lines, ending in \n or \r; only a last chunk may end otherwise
    first_line: int  # from 1, counting \n only
    backlog: bool  # the lines were complete before the first poll
    mtime: float
    last: bool = False


def key_of(status: os.stat_result) -> Key:
    return status.st_dev, status.st_ino


def printable(path: str) -> str:
    """A name that JSON can hold, whatever its bytes."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _open(path: str, key: Key) -> int | None:
    """None if the name has passed to another file since it was looked up."""
    try:
        # Should a FIFO have taken the name, opening it must not wait for a writer.
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except FileNotFoundError:
        return None
    wanted = False
    try:
        status = os.fstat(fd)
        wanted = stat.S_ISREG(status.st_mode) and key_of(status) == key
    finally:
        if not wanted:
            os.close(fd)
    return fd if wanted else None


class Follower:
    def __init__(
        self, start: Position, streams: Iterator[int], problem: Callable[[str], None], *, backlog: bool
    ) -> None:
        self.source = start.path  # the last name under which it matched a glob
        self.first_name = start.path  # which it shares with the files that take that name after it
        self.location: str | None = None  # the name that opens it now, if one is known
        self.matched = False  # whether that name matches a glob
        self.key = (start.device, start.inode)
        self.fd: int | None = None
        self.compressed = False
        self.error: str | None = None
        self.behind = False
        self.read_at = self.active_at = float("-inf")
        self._streams = streams
        self._problem = problem
        self._stream = next(streams)
        self._announced = False
        self._lines = Lines(problem, Mark(start.offset, start.head, start.before), start.line)
        self._backlog_end = None if backlog else 0  # None until the size is known
        self._checked = False
        self._size = 0
        self._mtime = 0.0
        self._seen: tuple[int, int, int] | None = None
        self._changed = True
        self._nul_wait: tuple[float, int] | None = None  # until when, and the file's size when it began
        self._settled = 0  # NULs before this offset have had their time to be filled in

    @property
    def offset(self) -> int:
        return self._lines.cursor.offset

    @property
    def unread(self) -> bool:
        return self._size > self.offset and not self.compressed

    def position(self) -> Position:
        offset, head, before = self._lines.returned
        return Position(self.source, *self.key, offset, self._lines.line, head, before)

    def observe(self, status: os.stat_result) -> None:
        seen = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        self._changed |= seen != self._seen
        self._seen, self._size, self._mtime = seen, status.st_size, status.st_mtime
        if self._backlog_end is None:
            self._backlog_end = status.st_size

    def move(self, path: str, status: os.stat_result, *, matched: bool) -> None:
        if key_of(status) != self.key:
            self.close()
        self.location, self.key, self.matched = path, key_of(status), matched
        if matched:
            self.source = printable(path)
        self.observe(status)

    def due(self, now: float) -> bool:
        """Whether there may be something to read."""
        if self._changed or self.behind or self.error or self._nul_wait or not self.matched:
            return True
        if self.compressed:
            return False
        # NFS may report an old size for a minute, but opening the file asks the server. The longer a
        # file has been quiet, the less often that is worth it.
        return now - self.read_at >= min(max((now - self.active_at) / 30, 1), 60)

    def is_at(self, path: str, status: os.stat_result) -> bool:
        """Whether that file holds the bytes read so far."""
        fd = _open(path, key_of(status))
        if fd is None:
            return False
        try:
            return self._read_checked(fd, 0) is not None
        finally:
            os.close(fd)

    def read(self, now: float, budget: int, chunks: list[Chunk]) -> int:
        """Adds to ``chunks``, even if it then raises OSError. Gives the number of bytes read."""
        self.read_at, self.behind = now, False
        if self.fd is None or not self._changed:
            self._reopen()
        if self.fd is None:
            return 0
        self._changed = False
        spent = 0
        while spent < budget:
            old = max((self._backlog_end or 0) - self.offset, 0)
            wanted = min(old or budget, budget - spent)
            raw = self._read_checked(self.fd, wanted)
            if raw is None:
                self._problem("truncated")
                self._restart(chunks)
                self._size = os.fstat(self.fd).st_size
                continue
            self._checked = True
            spent += len(raw)
            self.compressed = self.offset == 0 and raw != b"" and _GZIP.startswith(raw[:2])
            if self.compressed:
                self.close()
                return spent
            usable = self._before_fresh_nuls(raw, now)
            if usable:
                self.active_at = now
                line = self._lines.line
                if data := self._lines.feed(usable):
                    self._announced = True
                    chunks.append(Chunk(self.source, self._stream, data, line, old > 0, self._mtime))
                if usable.endswith(b"\0"):
                    self._skip_hole(self.fd)
            if len(usable) < wanted:
                if len(raw) < wanted and old:  # it shrank, so the rest of the backlog is gone
                    self._backlog_end = self.offset
                return spent
        self.observe(os.fstat(self.fd))
        self.behind = self.unread
        self._changed = True  # the size may be stale, so look once more
        return spent

    def finish(self, chunks: list[Chunk]) -> None:
        """Ends the stream. One that gave nothing needs no last chunk."""
        data = self._lines.flush()
        if data or self._announced:
            old = self.offset <= (self._backlog_end or 0)
            chunks.append(Chunk(self.source, self._stream, data, self._lines.line, old, self._mtime, True))

    def close(self) -> None:
        fd, self.fd = self.fd, None
        if fd is not None:
            with suppress(OSError):
                os.close(fd)

    def _reopen(self) -> None:
        if self.location is None:
            return
        try:
            fd = _open(self.location, self.key)
        except OSError:
            if self.fd is None:
                raise
            return
        if fd is not None:
            self.close()
            self.fd = fd
            self.observe(os.fstat(fd))

    def _read_checked(self, fd: int, length: int) -> bytes | None:
        """The bytes at the cursor, or None if what came before them has changed."""
        window = min(WINDOW, self.offset)
        # One call for the window and the new bytes, so no truncation can slip between them.
        raw = os.pread(fd, window + length, self.offset - window)
        before = raw[:window]
        head = os.pread(fd, WINDOW, 0) if self.offset > WINDOW else before
        return raw[window:] if self._lines.continues(head, before) else None

    def _restart(self, chunks: list[Chunk]) -> None:
        self.finish(chunks)
        self._stream, self._announced = next(self._streams), False
        self._lines = Lines(self._problem, Mark(), 1)
        self._nul_wait, self._settled = None, 0
        if self._checked:  # otherwise it was rewritten while nobody was reading
            self._backlog_end = 0

    def _before_fresh_nuls(self, raw: bytes, now: float) -> bytes:
        """NFS shows NULs where another client's write has not arrived yet, so reading stops at them."""
        if self._nul_wait and now >= self._nul_wait[0] and raw.startswith(b"\0"):
            self._problem("nul_bytes")
            # One wait covers all that was there when it began, or a binary file would never end.
            self._settled, self._nul_wait = self._nul_wait[1], None
        nul = raw.find(b"\0", max(self._settled - self.offset, 0))
        if nul < 0:
            self._nul_wait = None
            return raw
        if self._nul_wait is None or nul > 0:
            self._nul_wait = (now + NUL_WAIT, max(self._size, self.offset + len(raw)))
        self.active_at = now
        return raw[:nul]

    def _skip_hole(self, fd: int) -> None:
        """Truncation under a writer that does not append leaves a hole as long as the old log."""
        try:
            end = os.lseek(fd, self.offset, os.SEEK_DATA)
        except OSError as error:
            end = os.fstat(fd).st_size if error.errno == errno.ENXIO else 0
        if (length := min(end, self._settled) - self.offset) > 0:
            self._lines.skip_hole(length)
