"""What a single line of an error says: its exception, whose it is, and whether it is only quoted."""

import re
from functools import lru_cache
from typing import NamedTuple

from fabricwatch.events import short_host

# An exception with a conventional name. Ranks that write at once can double the name and the colon.
_NAME = r"(?:[A-Z]\w*?)?(?:Error|Exception|ExceptionGroup)|KeyboardInterrupt|SystemExit|StopIteration"
_EXCEPTION = rf"(?:[\w<>]+\.)*(?P<type>{_NAME})(?P=type)*(?:\([\w.]+\))?"
EXCEPTION = re.compile(rf"{_EXCEPTION}(?::(?: :)*(?: |$)|$)", re.ASCII)
_MENTIONED = re.compile(rf"(?<![\w./]){_EXCEPTION}(?<!\bError)(?<!\bException): ", re.ASCII)

_LIBRARY = re.compile(
    r"(?:site|dist)-packages[/\\]|[/\\]lib(?:64)?[/\\]python\d|^<|\.(?:pyx|pxi)$|/bin/[\w-]+$|/torchinductor_"
    r"|/torch/(?:_\w+|amp|autograd|cuda|distributed|multiprocessing|nn|optim|utils)/"
)
_ENTRIES = ("_run_module_as_main", "spawn_main")

# A string that is a value or an item, with the name that it is given.
_STRING = re.compile(
    r"""(?:(?P<key>\w{1,64})["']?\ ?[:=]|[\[{,>]|^|\b(?i:prompt|completion|sample|response))\ {0,4}[bu]?"""
    r"""(?P<string>"(?:[^"\\]|\\.)*+"?+|'(?:[^'\\]|\\.|(?<=\w)'(?=\w))*+'?+|“[^”]*+”?+)(?!:)""",
    re.ASCII,
)
_REPORTS = re.compile(r"(?i)err|exc|reason|fail|cause|^(?:message|msg|log)$")

_RANK = re.compile(
    r"\[rank:? ?(\d{1,7})\]|\b(?:Vllm)?Worker(?:_TP| rank=)(\d{1,7})\b|[\[ ]TP(\d{1,7})(?: EP\d+)?\]",
    re.I | re.A,
)
_OTHER_AXIS = re.compile(r"(?<![A-Za-z])[DP]P[1-9]", re.ASCII)
_RANK_AND_NODE = re.compile(r"\b[Rr]ank (\d{1,7}), (?:node|host) ([\w.-]{1,253})", re.ASCII)
_DEFAULT_GROUP = re.compile(r"\[PG (?:ID )?0 (?:PG GUID 0\S* )?Rank (\d{1,7})\]", re.ASCII)
_RAY_PROCESS = re.compile(r"\bpid=(\d{1,9}), ip=([\d.]{7,15})", re.ASCII)
_PDSH = re.compile(r"([A-Za-z][\w.-]*\d[\w.-]*): *$", re.ASCII)
_SPAWNED = re.compile(r"-- Process (\d{1,7}) terminated", re.ASCII)
_IN_GROUP = re.compile(r"\.cpp:|what\(\)|[Ww]atchdog")
_PEER = re.compile(r"\bby (?:remote )?peer \[?([\w.:-]+?)(?:\]:|<)\d", re.ASCII)


class Printed(NamedTuple):
    """Whose error it is, in the error's own words."""

    rank: int | None
    host: str | None
    pid: int | None
    details: dict[str, str]


def is_library(path: str) -> bool:
    """Whether a frame's file is an installed package's, the standard library's or generated."""
    return bool(_LIBRARY.search(path))


def is_entry(path: str, function: str | None) -> bool:
    """Whether a traceback that starts at this frame went all the way up, so that nobody caught it."""
    if function == "<module>":
        # A package that prints a failed import starts at its own top level too.
        return "-packages" not in path or path.endswith("__main__.py")
    return function in _ENTRIES or (function == "_bootstrap" and path.endswith("process.py"))


def is_quoted(text: str, at: int) -> bool:
    """Whether this position lies in a sample of text: a string that is not named as an error's report."""
    before = text[:at]
    if '"' not in before and "'" not in before and "“" not in before:
        return False
    for match in _STRING.finditer(text):
        start, end = match.span("string")
        if at < end:
            return start < at and not _REPORTS.search(match["key"] or "")
    return False


@lru_cache(maxsize=256)  # all ranks print much the same errors
def mentioned(text: str) -> re.Match[str] | None:
    """Finds an exception's name and colon, at the start of a line or after a logger's words."""
    return EXCEPTION.match(text) or (
        _MENTIONED.search(text) if "Error" in text or "Exception" in text else None
    )


def printed(heading: str, text: str) -> Printed:
    """Reads the rank, host, pid and peer that an error's line, or the heading of its report, names."""
    rank = host = pid = None
    details = {}
    both = f"{heading} {text}"
    if match := _RANK_AND_NODE.search(text):
        rank, host = int(match[1]), short_host(match[2].rstrip("."))
    elif match := _DEFAULT_GROUP.search(text):
        rank = int(match[1])
    elif (match := _RANK.search(both)) and not _OTHER_AXIS.search(both, 0, match.end() + 8):
        if match[0].startswith("[Rank") and _IN_GROUP.search(text):
            details["group_rank"] = match[1]  # PyTorch's C++ counts within a group
        else:
            rank = int(match[1] or match[2] or match[3])
    if match := _RAY_PROCESS.search(heading):
        pid, host = int(match[1]), match[2]
    elif match := _PDSH.match(heading):
        host = short_host(match[1])
    if match := _SPAWNED.search(heading):
        details["local_rank"] = match[1]
    if match := _PEER.search(text):
        details["peer"] = match[1]
    return Printed(rank, host, pid, details)
