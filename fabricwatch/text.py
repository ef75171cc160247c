"""Turns the bytes of people's files into text. No other module knows about encodings.

A file is UTF-8 unless a byte-order mark says UTF-16. Bytes that cannot be decoded become U+FFFD.
"""

import os

import webencodings

_BLOCK = 1 << 20


class Decoder:
    """Decodes one file, in pieces that may be cut anywhere."""

    def __init__(self) -> None:
        self._decoder = webencodings.IncrementalDecoder("utf-8")

    def decode(self, data: bytes, final: bool = False) -> str:
        text: str = self._decoder.decode(data, final)
        # Files joined by cat keep their marks, and a file truncated under its writer has a hole of NULs.
        return (text.replace("\0", "") if "\0" in text else text).replace("\ufeff", "")


def decode(data: bytes) -> str:
    """Decodes a whole file."""
    return Decoder().decode(data, final=True)


def as_utf8(data: bytes) -> bytes:
    """Recodes a whole file for a JSON decoder, with a question mark for what cannot be decoded."""
    decoder = Decoder()
    # By blocks, since one emoji would make the whole text four times as large.
    starts = range(0, len(data), _BLOCK)
    texts = (decoder.decode(data[at : at + _BLOCK], at == starts[-1]) for at in starts)
    return b"".join(text.replace("\ufffd", "?").encode() for text in texts)


def printable(path: str) -> str:
    """A file's name as text that JSON can hold. Bytes that are not UTF-8 are escaped, so names stay apart."""
    return os.fsencode(path).decode(errors="backslashreplace")
