"""The encodings that people's files come in: UTF-8, and UTF-16 with or without its mark."""

import codecs
import re

SNIFF = 16  # bytes that decide

_LITTLE = re.compile(rb"\xff\xfe.{0,13}\0|(?:[\t\n\r -~]\0){4}", re.DOTALL)
_BIG = re.compile(rb"\xfe\xff.{0,13}\0|(?:\0[\t\n\r -~]){4}", re.DOTALL)
_BLOCK = 1 << 20


def is_undecided(head: bytes) -> bool:
    """Whether more bytes could change the decoder."""
    return len(head) < 2 or (len(head) < SNIFF and (b"\0" in head[:2] or head[0] >= 0xFE))


def decoder_for(head: bytes) -> codecs.IncrementalDecoder:
    """A mark is not enough, since the tailer has dropped the NULs after it. ASCII survives that."""
    encoding = "utf-16-le" if _LITTLE.match(head) else "utf-16-be" if _BIG.match(head) else "utf-8"
    return codecs.getincrementaldecoder(encoding)("replace")


def as_utf8(data: bytes) -> bytes:
    """Without marks and NULs, and with a question mark for what cannot be decoded."""
    if data.isascii() and b"\0" not in data:
        return data
    decoder = decoder_for(data)
    # By blocks, since one emoji would make the whole text four times as large.
    texts = (decoder.decode(data[at : at + _BLOCK]) for at in range(0, len(data), _BLOCK))
    return b"".join(t.replace("\ufeff", "").replace("\0", "").replace("\ufffd", "?").encode() for t in texts)
