"""Unpacks gzip, xz, bzip2 and zstd data a block at a time, within limits on how far it may expand."""

import sys
import zlib
from typing import Protocol

from fabricwatch.parsing.forms import BZIP2, GZIP, XZ, ZSTD, Form, form_by_magic

# Logs of identical lines reach about 300 with gzip, whose own ceiling is about 1,030.
MAX_EXPANSION = 600
EXPANSION_FROM = 64 << 20
# Time goes by lines, and a bomb of very short ones has millions within that.
MAX_LINES_A_BYTE = 30
LINES_FROM = 100_000
MAX_WINDOW = 1 << 27  # what 'zstd --long' needs, and twice what 'xz -9' does
COMPRESSIONS = (GZIP, XZ, BZIP2, ZSTD)

_MAGIC_BYTES = 10  # bzip2's is the longest
_HELPING = 2 << 10  # earns fewer lines than LINES_FROM


class Damaged(Exception):
    """The rest of a file cannot be read. What came before it stands."""


class Expansion:
    """Counts what one file has unpacked to, with all that is packed inside it."""

    def __init__(self) -> None:
        self.packed = 0.0  # bytes of the outermost file that have been used
        self.exceeded: str | None = None  # which limit was passed, in words
        self._bytes = self._lines = 0

    def add(self, data: bytes, what: str) -> None:
        self._bytes += len(data)
        self._lines += data.count(b"\n") + data.count(b"\r")
        if self._bytes > max(EXPANSION_FROM, MAX_EXPANSION * self.packed):
            limit = f"{MAX_EXPANSION} times"
        elif self._lines > max(LINES_FROM, MAX_LINES_A_BYTE * self.packed):
            limit = f"{MAX_LINES_A_BYTE} lines a byte"
        else:
            return
        self.exceeded = f"{what} expands past the limit of {limit}"
        raise Damaged(self.exceeded)


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


class _Gzip:
    """Gives zlib the interface of the other decompressors."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(zlib.MAX_WBITS | 16)
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, max_length: int, /) -> bytes:
        stream = self._stream
        data = stream.decompress(stream.unconsumed_tail + data, max_length)
        self.eof, self.unused_data = stream.eof, stream.unused_data
        self.needs_input = not stream.unconsumed_tail and len(data) < max_length
        return data


def _decompressor(form: Form) -> tuple[_Decompressor, type[Exception]]:
    """Gives a new decompressor, and the error that it raises for damaged data."""
    if form is XZ:
        import lzma

        return lzma.LZMADecompressor(memlimit=MAX_WINDOW), lzma.LZMAError
    if form is BZIP2:
        import bz2

        return bz2.BZ2Decompressor(), OSError
    if form is ZSTD:
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        window = {int(zstd.DecompressionParameter.window_log_max): MAX_WINDOW.bit_length() - 1}
        return zstd.ZstdDecompressor(options=window), zstd.ZstdError
    return _Gzip(), zlib.error


class Inflater:
    """Passes bytes through, and unpacks them if they turn out to be compressed.

    ``within`` is the count of the file that holds these bytes, if another does.
    """

    def __init__(self, within: Expansion | None = None) -> None:
        self.expansion, self._is_outermost = within or Expansion(), within is None
        self.compression: Form | None = None
        self._decided = False
        self._input = b""
        self._stream: _Decompressor | None = None  # None between the members of a file
        self._error: type[Exception] = zlib.error

    def put(self, data: bytes) -> None:
        self._input += data

    def take(self, size: int, final: bool) -> bytes:
        """Gives the next bytes, or none if it needs more input. ``final`` says that there is no more."""
        if not self._decided:
            if len(self._input) < _MAGIC_BYTES and not final:
                return b""
            form = form_by_magic(self._input)
            self._decided, self.compression = True, form if form in COMPRESSIONS else None
        if self.compression is None:
            return self._consume(len(self._input))
        while self._is_ready(self.compression):
            if data := self._unpack(size, self.compression.name):
                return data
        if final and self._stream:
            raise Damaged(f"the {self.compression.name} is cut short")
        return b""

    def _consume(self, size: int) -> bytes:
        data, self._input = self._input[:size], self._input[size:]
        self.expansion.packed += len(data) * self._is_outermost
        return data

    def _is_ready(self, form: Form) -> bool:
        """Whether there is something to unpack."""
        if self._stream is None:
            self._input = self._input.lstrip(b"\0")  # tapes and xz pad between members
            if not self._input:
                return False
            self._stream, self._error = _decompressor(form)
        return bool(self._input) or not self._stream.needs_input

    def _unpack(self, size: int, what: str) -> bytes:
        stream = self._stream
        assert stream
        try:
            # Input is credited as it is handed over, so small helpings let a bomb be noticed early.
            data = stream.decompress(self._consume(_HELPING) if stream.needs_input else b"", size)
        except self._error as error:
            if "memory" in str(error).lower():
                raise Damaged(f"the {what} needs more than the limit of {MAX_WINDOW >> 20} MiB") from None
            raise Damaged(f"the {what} is damaged ({error})") from None
        if stream.eof:
            self._stream, self._input = None, stream.unused_data + self._input
            self.expansion.packed -= len(stream.unused_data) * self._is_outermost
        self.expansion.add(data, what)
        return data
