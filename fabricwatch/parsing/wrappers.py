"""Container runtimes' log files: Kubernetes CRI and Docker's json-file. Both split long lines."""

import re
from typing import NamedTuple

import msgspec

from fabricwatch.parsing.framing import MAX_LINE

_CRI = re.compile(
    r"(\d{4}-\d\d-\d\dT[\d:.]{8,18}(?:Z|[+-]\d\d:\d\d)) (stdout|stderr) ([FP])(?: |$)", re.ASCII
)


class _Docker(msgspec.Struct):
    log: str
    stream: str = ""
    time: str = ""


class Unwrapped(NamedTuple):
    stamp: str
    text: str  # empty while the line is still incomplete


class Wrappers:
    def __init__(self) -> None:
        self.partial: dict[str, Unwrapped] = {}

    def unwrap(self, line: str) -> Unwrapped | None:
        """None if the line has no wrapper. Raises ValueError if it has a damaged one."""
        if line.startswith('{"log":'):
            try:
                record = msgspec.json.decode(line, type=_Docker)
            except msgspec.DecodeError as error:
                raise ValueError(f"Docker log record: {error}") from None
            stream = "stderr" if record.stream == "stderr" else "stdout"
            return self._join(stream, record.time, record.log, record.log.endswith(("\n", "\r")))
        if line[10:11] == "T" and (match := _CRI.match(line)):
            return self._join(match[2], match[1], line[match.end() :], match[3] == "F")
        return None

    def _join(self, stream: str, stamp: str, text: str, complete: bool) -> Unwrapped:
        if earlier := self.partial.pop(stream, None):
            text = (earlier.text + text)[:MAX_LINE]
        if complete:
            return Unwrapped(stamp, text)
        self.partial[stream] = Unwrapped(stamp, text)
        return Unwrapped(stamp, "")
