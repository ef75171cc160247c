"""What can be told about JSON without decoding it."""

import re
from itertools import accumulate

from fabricwatch.text import as_utf8

MAX_DEPTH = 100
TOO_DEEP = f"JSON is nested past the limit of {MAX_DEPTH} levels"
MARGIN = 4096  # bytes before and after a file's one object

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_BRACKET = re.compile(r"[][{}]")
_START = re.compile(rb'(?<![^\r\n])[ \t]*+(?=(?:\[\s*+)?\{\s*+")')
_END = re.compile(rb'[]}"\s\del][]}](?=[ \t]*+(?:[\r\n]|\Z))')
_BYTES_EACH = {b"{": 184, b"[": 88, b'"': 25, b",": 40, b":": 16}


def nesting(text: str) -> int:
    """How many more brackets it opens than it closes."""
    bare = _STRING.sub("", text)
    return bare.count("{") + bare.count("[") - bare.count("}") - bare.count("]")


def is_too_deep(text: str) -> bool:
    if text.count("{") + text.count("[") <= MAX_DEPTH:
        return False
    steps = (1 if bracket[0] in "{[" else -1 for bracket in _BRACKET.finditer(_STRING.sub("", text)))
    return any(depth > MAX_DEPTH for depth in accumulate(steps))


def decoded_size(data: bytes) -> int:
    """About the most memory that it can take as Python's objects."""
    text = len(data) * (1 if data.isascii() and b"\\u" not in data else 4)
    return text + sum(data.count(mark) * size for mark, size in _BYTES_EACH.items())


def title_length(data: bytes) -> int:
    """Of the lines above the first that opens an object."""
    return match.end() if (match := _START.search(data, 0, MARGIN)) else 0


def lone_document(data: bytes) -> bytes:
    """The JSON of a file that holds one document, as UTF-8, without the title and notes around it."""
    data = as_utf8(data)
    ends = [match.end() for match in _END.finditer(data, max(0, len(data) - MARGIN))]
    return data[title_length(data) : ends[-1] if ends else len(data)]
