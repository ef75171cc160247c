"""Saved files and folders. A file is read a block at a time, and unpacked if it is compressed."""

import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path

from fabricwatch.errors import FabricwatchError, reason
from fabricwatch.parsing.forms import Form
from fabricwatch.sources.logs.inflate import Damaged, Expansion, Inflater
from fabricwatch.text import printable

HEAD = 4096
BLOCK = 1 << 16
MAX_FILES = 200_000


class Unreadable(FabricwatchError):
    """The system refuses to open or read a file."""

    def __init__(self, path: str, why: str) -> None:
        super().__init__(f"cannot read {printable(path)}: {why}")
        self.why = why


def expand(paths: Sequence[Path]) -> dict[str, bool]:
    """Lists each file once, in an order that does not depend on the arguments'. True if it was named itself.

    A subfolder that cannot be listed stands in the list as a file, so that reading it tells why.
    """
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
    for path, status in _entries(folder):
        if stat.S_ISREG(status.st_mode):
            yield path, status
        elif stat.S_ISDIR(status.st_mode) and (status.st_dev, status.st_ino) not in visited:
            visited.add((status.st_dev, status.st_ino))
            try:
                yield from _walk(path, visited)
            except OSError:
                yield path, status


def _entries(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: (entry.is_symlink(), entry.name))
    for entry in entries:
        if entry.name.startswith("."):
            continue
        try:
            yield entry.path, entry.stat()
        except FileNotFoundError:
            pass
        except OSError:
            if not entry.is_symlink():
                raise


class FileReader:
    """Reads a file or a pipe. It holds no descriptor between reads of a file, so thousands can be merged.

    ``taken`` is what has already been read from the pipe.
    """

    host: str | None = None  # where all of it was written, if an export says so
    node: str | None = None  # the machine that its errors are put down to, if that host is a pod
    last_line: int | None = None  # the number of the line that is read first, if the file is read backwards
    ends_in: str | None = None  # the damage that cut the original short, if this is a copy
    is_text: bool = False  # its head has been looked at, and is that of a log
    keeps: object = None  # whatever must live for as long as the file is needed

    def __init__(self, path: str, descriptor: int | None = None, taken: bytes = b"") -> None:
        self.path = path
        self.offset = len(taken)
        self.damage: str | None = None  # what has been met, even by ``peek``
        self._pipe = descriptor
        self._inflater = Inflater()
        self._inflater.put(taken)
        self._ended = False
        self._peeked = b""

    @property
    def compression(self) -> Form | None:
        """Known once something has been read."""
        return self._inflater.compression

    @property
    def expansion(self) -> Expansion:
        return self._inflater.expansion

    def is_plain_file(self) -> bool:
        """Whether the bytes that it gives are those at its path. Known once something has been read."""
        return self._pipe is None and not self.compression

    def size(self) -> int | None:
        """Where ``offset`` will end. None for a pipe."""
        try:
            status = os.stat(self.path if self._pipe is None else self._pipe)
        except OSError:
            return None
        return {stat.S_IFREG: status.st_size, stat.S_IFDIR: 0}.get(stat.S_IFMT(status.st_mode))

    def mtime(self) -> float:
        return os.stat(self.path if self._pipe is None else self._pipe).st_mtime

    def reopen(self) -> "FileReader | None":
        """Gives a fresh reader from the start. None for a pipe, which can be read only once."""
        if self._pipe is not None or not os.path.isfile(self.path):
            return None
        fresh = FileReader(self.path)
        fresh.host, fresh.node, fresh.ends_in, fresh.keeps = self.host, self.node, self.ends_in, self.keeps
        return fresh

    def peek(self, size: int) -> bytes:
        """Gives the next bytes and leaves them to be read. Fewer at the end, or before damage."""
        with suppress(Damaged):
            while len(self._peeked) < size and (data := self._next(max(size - len(self._peeked), HEAD))):
                self._peeked += data
        return self._peeked[:size]

    def tail(self, size: int, after: int) -> bytes:
        """Gives the last bytes that lie past an offset, or none if that would take reading all the others."""
        if self.peek(1) and self.is_plain_file():
            start = max(after, (self.size() or 0) - size)
            with suppress(OSError), open(self.path, "rb") as file:
                return os.pread(file.fileno(), size, start)
        return b""

    def read(self, size: int) -> bytes:
        """Gives the next bytes, about as many as were asked for, and none at the end. Raises Damaged."""
        data, self._peeked = self._peeked, b""
        return data or self._next(size)

    def blocks(self) -> Iterator[bytes]:
        while block := self.read(BLOCK):
            yield block

    def skip(self, size: int) -> None:
        while size > len(self._peeked):
            size, self._peeked = size - len(self._peeked), b""
            if self.is_plain_file():
                self.offset = min(self.offset + size, self.size() or 0)
                return
            if not self.peek(BLOCK):
                return
        self._peeked = self._peeked[size:]

    def _next(self, size: int) -> bytes:
        if self.damage:
            raise Damaged(self.damage)
        try:
            while not (data := self._inflater.take(size, self._ended)) and not self._ended:
                raw = self._raw(size)
                self._inflater.put(raw)
                self._ended = not raw
            if not data and self.ends_in:
                raise Damaged(self.ends_in)
        except Damaged as error:
            self.damage = str(error)
            raise
        return data

    def _raw(self, size: int) -> bytes:
        try:
            if self._pipe is None:
                descriptor = os.open(self.path, os.O_RDONLY)
                if stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFREG, stat.S_IFDIR):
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
        except IsADirectoryError:
            raise Unreadable(self.path, "a folder whose files cannot be reached") from None
        except OSError as error:
            raise Unreadable(self.path, reason(error)) from None


class InnerReader(FileReader):
    """Reads something inside another file, once. What it unpacks counts towards that file's limits."""

    def __init__(self, read: Callable[[int], bytes], outer: FileReader, mtime: float = 0) -> None:
        super().__init__(outer.path)
        self._read, self._outer, self._mtime = read, outer, mtime
        self._inflater = Inflater(within=outer.expansion)

    def is_plain_file(self) -> bool:
        return False

    def mtime(self) -> float:
        return self._mtime or self._outer.mtime()

    def reopen(self) -> None:
        return None

    def _raw(self, size: int) -> bytes:
        return self._read(size)


class SkippedFile(FileReader):
    """Stands for a file that is of no use. Reading it raises Damaged, which says why."""

    def __init__(self, path: str, why: str, is_binary: bool = False) -> None:
        super().__init__(path)
        self.ends_in, self.is_binary = why, is_binary

    def size(self) -> int:
        return 0

    def reopen(self) -> FileReader:
        return SkippedFile(self.path, self.ends_in or "", self.is_binary)

    def _raw(self, size: int) -> bytes:
        return b""


def read_whole(path: Path, limit: int) -> bytes:
    """Reads a file that is of no use in part, unpacked if it is compressed."""
    reader, data = FileReader(str(path)), BytesIO()
    try:
        while block := reader.read(1 << 20):
            data.write(block)
            if data.tell() > limit:
                raise Damaged(f"larger than the limit of {limit >> 20} MiB")
    except Damaged as error:
        raise FabricwatchError(f"{printable(str(path))}: {error}") from None
    return data.getvalue()
