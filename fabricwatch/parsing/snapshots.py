"""Saved outputs whose paths say that they are of one thing at different times."""

import re

_EARLY = "before|pre|old|start|begin"
_LATE = "after|post|new|end"
_DATE = r"20\d\d-?[01]\d-?[0-3]\d(?:[T_-]?\d\d[:-]?\d\d(?:[:-]?\d\d)?Z?)?|1[5-9]\d{8}"
_WHEN = re.compile(rf"(?<![a-z0-9])(?:({_EARLY})|({_LATE})|{_DATE})(?![a-z0-9])", re.IGNORECASE | re.ASCII)


def series(path: str) -> str:
    """The path with ``*`` for the part that says when. Counters that name no host compare under it."""
    found = list(_WHEN.finditer(path))
    return f"{path[: found[-1].start()]}*{path[found[-1].end() :]}" if found else path


def order(path: str) -> str:
    """A sort key that puts "before" ahead of "after"."""
    return _WHEN.sub(lambda match: "0" if match[1] else "9" if match[2] else match[0], path)
