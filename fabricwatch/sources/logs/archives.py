"""The files in a tar or zip archive, one after another, as names and functions that read them.

Nothing is written here. A member's name is only a label, so ``..`` and absolute paths in it do no harm.
"""

import io
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from typing import IO, Any, NamedTuple, cast

from fabricwatch.sources.logs.files import FileReader
from fabricwatch.sources.logs.inflate import Damaged, Expansion
from fabricwatch.text import printable

MAX_HEADERS = 256 << 10  # of one member of a tar archive
MAX_NAME = 4096
MAX_DIRECTORY = 16 << 20  # a zip archive's list of members, which is held in memory

_ZIP_METHODS = (
    zipfile.ZIP_STORED,
    zipfile.ZIP_DEFLATED,
)  # zipfile cannot bound what the others unpack at once
_ENCRYPTED = 1
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, OSError)
_TAR_ERRORS = (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError)
_CLUTTER = {"__MACOSX", ".git"}


class Member(NamedTuple):
    name: str
    mtime: float
    read: Callable[[int], bytes]  # of use until the next member is asked for; raises Damaged


def _label(name: str) -> str | None:
    """Gives a member's name as a relative path. None for hidden files, which folders do not show either."""
    if len(name) > MAX_NAME:
        raise Damaged(f"a member's name is longer than the limit of {MAX_NAME:,} characters")
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    if not parts or parts[-1].startswith(".") or _CLUTTER.intersection(parts):
        return None
    return printable("/".join(parts))


def _refuse(why: str, _size: int) -> bytes:
    raise Damaged(why)


class _Forward:
    """A reader as a file that can only move forward, which is all that tarfile needs for one pass."""

    def __init__(self, reader: FileReader) -> None:
        self.allowance: float = MAX_HEADERS  # tarfile reads a header whole, however long it claims to be
        self.latest = b""
        self._reader, self._position = reader, 0

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def seek(self, position: int) -> None:
        if position < self._position:
            raise Damaged("the tar archive is damaged (a member has a negative size)")
        self._reader.skip(position - self._position)
        self._position = position

    def read(self, size: int) -> bytes:
        self.allowance -= size
        if self.allowance < 0 or size < 0:
            raise Damaged(f"a tar header is larger than the limit of {MAX_HEADERS >> 10} KiB")
        self.latest = self._reader.peek(size)
        self._reader.skip(len(self.latest))
        self._position += len(self.latest)
        return self.latest


def tar_members(reader: FileReader) -> Iterator[Member]:
    """Raises Damaged where the rest of the archive cannot be read."""
    file = _Forward(reader)
    try:
        with tarfile.TarFile(fileobj=cast(IO[bytes], file), encoding="utf-8") as archive:
            while info := archive.next():
                cast(Any, archive).members.clear()  # it would keep every header
                if info.isfile() and info.size and (name := _label(info.name)):
                    file.allowance = float("inf")
                    yield Member(name, info.mtime, _tar_content(archive, info))
                file.allowance = MAX_HEADERS
    except _TAR_ERRORS as error:
        raise Damaged(reader.damage or f"the tar archive is damaged or cut short ({error})") from None
    # tarfile takes any header that it cannot read for the end.
    if file.latest != bytes(tarfile.BLOCKSIZE):
        raise Damaged(reader.damage or "the tar archive is damaged or cut short")
    while rest := reader.read(1 << 16):
        if rest.strip(b"\0"):
            raise Damaged("more data follows the end of the tar archive")


def _tar_content(archive: tarfile.TarFile, info: tarfile.TarInfo) -> Callable[[int], bytes]:
    if info.issparse():
        return partial(_refuse, "a sparse member of a tar archive: unpack it first")
    file, left = cast(_Forward, archive.fileobj), info.size

    def read(size: int) -> bytes:
        nonlocal left
        data = file.read(min(size, left))
        if left and not data:
            raise Damaged("the tar archive ends within it")
        left -= len(data)
        return data

    return read


class _Bounded(io.FileIO):
    def read(self, size: int | None = -1, /) -> bytes:
        if size and size > MAX_DIRECTORY:
            raise Damaged(
                f"the zip archive's directory is larger than the limit of {MAX_DIRECTORY >> 20} MiB"
            )
        return super().read(size)


def zip_members(path: str, expansion: Expansion, is_outermost: bool) -> Iterator[Member]:
    """Raises Damaged if the archive's directory cannot be read."""
    try:
        with _Bounded(path) as file, zipfile.ZipFile(file) as archive:
            # Members can be made to share their bytes, so together they get no more credit than the file's size.
            claimed = sum(info.compress_size for info in archive.infolist())
            credit = min(1, os.path.getsize(path) / max(claimed, 1)) * is_outermost
            if is_outermost:
                expansion.packed = 0  # its head has been read, to tell what it is
            for info in archive.infolist():
                if not info.is_dir() and info.file_size and (name := _label(info.filename)):
                    blocks = _zip_content(archive, info, expansion, credit)
                    yield Member(name, _zip_time(info), partial(_next_block, blocks))
    except _ZIP_ERRORS as error:
        raise Damaged(f"the zip archive is damaged or cut short ({error})") from None


def _next_block(blocks: Iterator[bytes], _size: int) -> bytes:
    return next(blocks, b"")


def _zip_content(
    archive: zipfile.ZipFile, info: zipfile.ZipInfo, expansion: Expansion, credit: float
) -> Iterator[bytes]:
    if info.flag_bits & _ENCRYPTED:
        raise Damaged("an encrypted member of a zip archive: unpack it first")
    if info.compress_type not in _ZIP_METHODS:
        raise Damaged("a member of a zip archive that is not packed with deflate: unpack it first")
    try:
        with archive.open(info) as file:
            while data := file.read(1 << 16):
                expansion.packed += credit * len(data) * info.compress_size / info.file_size
                expansion.add(data, "zip data")
                yield data
    except _ZIP_ERRORS as error:
        raise Damaged(f"the zip data is damaged ({error})") from None


def _zip_time(info: zipfile.ZipInfo) -> float:
    try:
        return datetime(*info.date_time).timestamp()
    except ValueError:
        return 0
