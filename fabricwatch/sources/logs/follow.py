"""Follows one file.

Every read checks that the file's first bytes and the bytes before the cursor are still those that were
read. That catches truncation even when the file has grown past the cursor again, and a reused inode.
It cannot catch a rewrite with the very same bytes. What is written between the last read and a
truncation is lost, and the stream's last chunk says so.

A dump is of no use in part, so it is given whole once it has stopped changing, and again after any change.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from fabricwatch.parsing.forms import DUMP, HEAD, TEXT, Form, form_of
from fabricwatch.parsing.job.flight_recorder import MAX_DUMP_BYTES
from fabricwatch.sources.logs.bookmark import WINDOW, Bookmark, Mark
from fabricwatch.text import printable

NUL_WAIT = 2.0  # under the stall floor, so that waiting for NFS does not look like a hang
DUMP_WAIT = 1.0  # seconds without a change, after which a dump is taken to be complete

Key = tuple[int, int]
# How lines may have been lost: only what is written from about now on, or lines of any age.
Lost = Literal["truncated", "skipped"]
_Version = tuple[int, int, int]  # a file's size and its two times of change


class Position(Struct, frozen=True):
    """Where to resume a file. A stored format: add fields with defaults, never rename."""

    path: str
    device: int  # with the inode, only a hint
    inode: int
    offset: int  # the start of the first line that has not ended, or the end of a dump
    line: int  # that line's number, from 1
    head: int  # CRC-32 of the first 1,024 bytes, or of all before the offset if those are fewer
    before: int  # CRC-32 of up to 1,024 bytes before the offset


class Chunk(Struct, frozen=True):
    source: str
    stream: int  # new whenever a file is read from its start again, or another file takes its name
    data: bytes  # as it stands in the file, so it may begin and end within a line
    offset: int
    first_line: int  # from 1, counting \n only
    backlog: bool  # the bytes were there before the first poll
    mtime: float
    last: bool = False
    lost: Lost | None = None


def key_of(status: os.stat_result) -> Key:
    return status.st_dev, status.st_ino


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
        self.form: Form = TEXT
        self.error: str | None = None
        self.behind = False
        self.has_gap = False  # lines of the log are known to be out of reach
        self.read_at = self.active_at = float("-inf")
        self._streams = streams
        self._problem = problem
        self._stream = next(streams)
        self._announced = False
        self._is_log = False  # whether the file is long enough for its form to be certain, and is text
        self._dump_version: _Version | None = None  # the one that was given
        self._dump_wait: tuple[float, _Version | None] | None = None  # until when, and for which
        self._bookmark = Bookmark(Mark(start.offset, start.head, start.before), start.line)
        self._backlog_end = None if backlog else 0  # None until the size is known
        self._checked = False
        self._size = 0
        self.mtime = 0.0
        self._seen: _Version | None = None
        self._changed = True
        self._nul_wait: tuple[float, int] | None = None  # until when, and the file's size when it began
        self._settled = 0  # NULs before this offset have had their time to be filled in

    @property
    def offset(self) -> int:
        return self._bookmark.cursor.offset

    @property
    def skipped(self) -> bool:
        """Whether the file is of a form that is not followed."""
        return self.form not in (TEXT, DUMP)

    @property
    def unread(self) -> bool:
        return self._size > self.offset and self.form is TEXT

    @property
    def in_backlog(self) -> bool:
        """Whether bytes that were there before the first poll lie unread."""
        return self.behind and self.offset < (self._backlog_end or 0)

    @property
    def is_at_rest(self) -> bool:
        """Whether nothing is left to do until the file changes."""
        return self.matched and not (
            self._changed or self.behind or self.error or self._nul_wait or self._dump_wait
        )

    def position(self) -> Position:
        offset, head, before = self._bookmark.resume
        return Position(self.source, *self.key, offset, self._bookmark.line, head, before)

    def observe(self, status: os.stat_result) -> None:
        seen = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        self._changed |= seen != self._seen
        self._seen, self._size, self.mtime = seen, status.st_size, status.st_mtime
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
        if not self.is_at_rest:
            return True
        if self.skipped:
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
        was_behind, self.read_at, self.behind = self.behind, now, False
        if self.fd is None or not self._changed:
            self._reopen()
        if self.fd is None:
            return 0
        self._changed = False
        spent = 0
        while spent < budget:
            if not self._is_log and self._read_form(self.fd) is not TEXT:
                return spent + self._read_other(self.fd, now, chunks)
            old = max((self._backlog_end or 0) - self.offset, 0)
            wanted = min(old or budget, budget - spent)
            raw = self._read_checked(self.fd, wanted)
            if raw is None:
                self._problem("truncated")
                self._restart(chunks, "truncated" if self._checked and not was_behind else "skipped")
                self._size = os.fstat(self.fd).st_size
                continue
            self._checked = True
            spent += len(raw)
            if usable := self._before_fresh_nuls(raw, now):
                self.active_at, self._announced = now, True
                chunks.append(self._chunk(usable, backlog=old > 0, lost="skipped" if self.has_gap else None))
                self.has_gap = False
                self._bookmark.pass_lines(usable)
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

    def finish(self, chunks: list[Chunk], lost: Lost | None = None) -> None:
        """Ends the stream. One that gave nothing and lost nothing needs no last chunk."""
        lost, self.has_gap = "skipped" if self.has_gap else lost, False
        if self._announced or (lost and self.offset):
            backlog = self.offset <= (self._backlog_end or 0)
            chunks.append(self._chunk(b"", backlog=backlog, last=True, lost=lost))

    def let_go(self, chunks: list[Chunk], is_continued: bool) -> None:
        """Ends the stream of a file that was rotated or deleted. ``is_continued`` says that its log goes on in another."""
        if self.unread or not self._checked:
            self.finish(chunks, "skipped")
        else:
            # NCCL never opens its file again, so it may go on writing to this one.
            self.finish(chunks, None if is_continued and self.fd is not None else "truncated")
        self.close()

    def close(self) -> None:
        fd, self.fd = self.fd, None
        if fd is not None:
            with suppress(OSError):
                os.close(fd)

    def _chunk(self, data: bytes, *, backlog: bool, last: bool = False, lost: Lost | None = None) -> Chunk:
        line = self._bookmark.line
        return Chunk(self.source, self._stream, data, self.offset, line, backlog, self.mtime, last, lost)

    def _read_form(self, fd: int) -> Form:
        head = os.pread(fd, HEAD, 0)
        self.form = form_of(head)
        self._is_log = self.form is TEXT and len(head) == HEAD
        if self.form is not DUMP:
            self._dump_wait = None
        return self.form

    def _read_other(self, fd: int, now: float, chunks: list[Chunk]) -> int:
        """Deals with a file that is no log. Gives the number of bytes read."""
        if self.skipped:
            if self.offset:
                self._restart(chunks)
            if self.location is not None:
                self.close()
            return HEAD
        self.observe(os.fstat(fd))
        if not self._is_new_dump(fd) or not self._dump_is_quiet(now):
            return 0
        backlog = self._size == self._backlog_end and not self._checked
        data = os.pread(fd, min(self._size, MAX_DUMP_BYTES + 1), 0)
        self._restart(chunks)
        chunks.append(self._chunk(data, backlog=backlog, last=True))
        self._bookmark.pass_whole(data)
        self._dump_version, self._dump_wait, self._checked, self.active_at = self._seen, None, True, now
        return len(data)

    def _is_new_dump(self, fd: int) -> bool:
        if not self._checked and self.offset == self._size and self._read_checked(fd, 0) is not None:
            self._dump_version, self._checked = self._seen, True  # it was given before the restart
        return self._dump_version != self._seen

    def _dump_is_quiet(self, now: float) -> bool:
        if not self._checked and self._size == self._backlog_end:
            return True  # the logs of the backlog are being judged now, and should not be without it
        if not self._dump_wait or self._dump_wait[1] != self._seen:
            self._dump_wait, self.active_at = (now + DUMP_WAIT, self._seen), now
        return now >= self._dump_wait[0]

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
        return raw[window:] if self._bookmark.continues(head, before) else None

    def _restart(self, chunks: list[Chunk], lost: Lost | None = None) -> None:
        self.finish(chunks, lost)
        self._stream, self._announced = next(self._streams), False
        self._bookmark, self._is_log = Bookmark(Mark(), 1), False
        self._nul_wait, self._settled = None, 0
        if self._checked:  # otherwise it was rewritten while nobody was reading
            self._backlog_end = 0

    def _before_fresh_nuls(self, raw: bytes, now: float) -> bytes:
        """NFS shows NULs where another client's write has not arrived yet, so reading stops at them."""
        if self._nul_wait and now >= self._nul_wait[0] and raw.startswith(b"\0"):
            self._problem("nul_bytes")
            self.has_gap = True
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
            self._bookmark.skip_hole(length)
