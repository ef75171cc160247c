"""Saved files and folders, plain or gzipped, read a block at a time."""

import os
import stat
import zlib
from collections.abc import Iterator, Sequence
from io import BytesIO
from pathlib import Path

from fabricwatch.errors import FabricwatchError, reason

HEAD = 4096
MAX_FILES = 200_000
# Logs of identical lines reach about 300. Deflate's own ceiling is about 1,030.
MAX_EXPANSION = 600
EXPANSION_FROM = 64 << 20
# Time goes by lines, and a bomb of very short ones has millions within that.
MAX_LINES_A_BYTE = 30
LINES_FROM = 100_000


class Damaged(Exception):
    """The rest of a file cannot be read. What came before it stands."""


def printable(path: str) -> str:
    return path.encode(errors="surrogateescape").decode(errors="replace")


def expand(paths: Sequence[Path]) -> dict[str, bool]:
    """Each file once, in an order that does not depend on the arguments'. True if it was named itself."""
    found: dict[tuple[int, int], tuple[str, bool]] = {}
    try:
        for path in sorted(paths):
            status = path.stat()
            if not stat.S_ISDIR(status.st_mode):
                found[status.st_dev, status.st_ino] = str(path), True
                continue
            for name, inner in _walk(str(path), {(status.st_dev, status.st_ino)}):
                found.setdefault((inner.st_dev, inner.st_ino), (name, False))
                if len(found) > MAX_FILES:
                    raise FabricwatchError(f"{path}: more than the limit of {MAX_FILES:,} files")
    except OSError as error:
        raise FabricwatchError(f"cannot read {error.filename}: {reason(error)}") from None
    return dict(sorted(found.values()))


def _walk(folder: str, visited: set[tuple[int, int]]) -> Iterator[tuple[str, os.stat_result]]:
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: (entry.is_symlink(), entry.name))
    for entry in entries:
        if entry.name.startswith(".") or not os.path.exists(entry.path):
            continue
        status = entry.stat()
        if stat.S_ISREG(status.st_mode):
            yield entry.path, status
        elif stat.S_ISDIR(status.st_mode) and (status.st_dev, status.st_ino) not in visited:
            visited.add((status.st_dev, status.st_ino))
            yield from _walk(entry.path, visited)


class Inflater:
    """Passes bytes through, and unpacks them if they turn out to be gzip."""

    def __init__(self) -> None:
        self._input = b""
        self._gzip: bool | None = None
        self._stream = zlib.decompressobj(31)
        self._between = False
        self._read = self._written = self._lines = 0

    def put(self, data: bytes) -> None:
        self._input += data
        self._read += len(data)

    def take(self, size: int, final: bool) -> bytes:
        """Empty when it needs more input."""
        if self._gzip is None and (len(self._input) >= 2 or final):
            self._gzip = self._input.startswith(b"\x1f\x8b")
        if not self._gzip:
            data, self._input = (b"", self._input) if self._gzip is None else (self._input, b"")
            return data
        while True:
            if self._between:
                self._input = self._input.lstrip(b"\0")
                if not self._input:
                    return b""
                self._stream, self._between = zlib.decompressobj(31), False
            try:
                data = self._stream.decompress(self._input, size)
            except zlib.error as error:
                raise Damaged(f"the gzip data is damaged ({error})") from None
            self._between = self._stream.eof
            self._input = self._stream.unused_data if self._between else self._stream.unconsumed_tail
            self._written += len(data)
            self._lines += data.count(b"\n") + data.count(b"\r")
            used = self._read - len(self._input)
            if self._written > max(EXPANSION_FROM, MAX_EXPANSION * used):
                raise Damaged(f"gzip data expands past the limit of {MAX_EXPANSION} times")
            if self._lines > max(LINES_FROM, MAX_LINES_A_BYTE * used):
                raise Damaged(f"gzip data expands past the limit of {MAX_LINES_A_BYTE} lines a byte")
            if data or not self._between:
                break
        if not data and final:
            raise Damaged("the gzip data is cut short")
        return data


class FileReader:
    """Holds no descriptor between reads of a regular file, so thousands can be merged."""

    def __init__(self, path: str, descriptor: int | None = None) -> None:
        self.path = path
        self.offset = 0
        self._pipe = descriptor
        self._inflater = Inflater()
        self._ended = False
        self._peeked = b""

    def size(self) -> int | None:
        """Where ``offset`` will end. None for a pipe."""
        try:
            status = os.stat(self.path if self._pipe is None else self._pipe)
        except OSError:
            return None
        return {stat.S_IFREG: status.st_size, stat.S_IFDIR: 0}.get(stat.S_IFMT(status.st_mode))

    def reopen(self) -> "FileReader | None":
        """Gives a fresh reader from the start. None for a pipe, which can be read only once."""
        return FileReader(self.path) if self._pipe is None and os.path.isfile(self.path) else None

    def peek(self, size: int) -> bytes:
        try:
            while len(self._peeked) < size and (data := self._next(size)):
                self._peeked += data
        except Damaged:
            pass  # read() meets it again
        return self._peeked[:size]

    def read(self, size: int) -> bytes:
        """Empty at the end."""
        data, self._peeked = self._peeked, b""
        return data or self._next(size)

    def _next(self, size: int) -> bytes:
        while not (data := self._inflater.take(size, self._ended)) and not self._ended:
            raw = self._raw(size)
            self._inflater.put(raw)
            self._ended = not raw
        return data

    def _raw(self, size: int) -> bytes:
        try:
            if self._pipe is None:
                descriptor = os.open(self.path, os.O_RDONLY)
                if stat.S_ISREG(os.fstat(descriptor).st_mode):
                    try:
                        data = os.pread(descriptor, size, self.offset)
                    finally:
                        os.close(descriptor)
                    self.offset += len(data)
                    return data
                self._pipe = descriptor
            data = os.read(self._pipe, size)
            self.offset += len(data)
            return data
        except OSError as error:
            raise FabricwatchError(f"cannot read {printable(self.path)}: {reason(error)}") from None


def read_whole(path: Path, limit: int) -> bytes:
    """A file that is of no use in part, unpacked if it is gzip."""
    reader, data = FileReader(str(path)), BytesIO()
    try:
        while block := reader.read(1 << 20):
            data.write(block)
            if data.tell() > limit:
                raise Damaged(f"larger than the limit of {limit >> 20} MiB")
    except Damaged as error:
        raise FabricwatchError(f"{printable(str(path))}: {error}") from None
    return data.getvalue()
