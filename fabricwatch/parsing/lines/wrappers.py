"""Records that wrap a line: those of Kubernetes CRI and Docker, which split long lines, and of log stores."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC
from io import StringIO
from operator import add, attrgetter, itemgetter
from typing import NamedTuple

import msgspec

from fabricwatch.parsing.exports.records import as_printed, line_record, stamp_of
from fabricwatch.parsing.lines.framing import MAX_LINE
from fabricwatch.parsing.lines.stamps import Stamp, Stamps, last_seconds

_CRI = re.compile(
    r"(\d{4}-\d\d-\d\dT[\d:.]{8,18}(?:Z|[+-]\d\d:\d\d)) (stdout|stderr) ([FP])(?: |$)", re.ASCII
)
_LAST_DIGIT = len("2026-03-02T14:07:1")  # the place of the last digit of a stamp's whole seconds
_KUBECTL = re.compile(r"(?:\[pod/[^\]\s]{1,512}\] )?(?:\d{4}-\d\d-\d\dT[\d:.]{8,18}Z )?", re.ASCII)


def without_kubectl(line: str) -> str:
    """Without what ``kubectl logs`` and ``docker logs`` can put before it."""
    return _KUBECTL.sub("", line, count=1) if line.startswith(("[pod/", "2")) else line


def is_cri(line: str) -> bool:
    return bool(_CRI.match(line))


class _Docker(msgspec.Struct, gc=False):
    log: str
    stream: str = ""
    time: str = ""


class Unwrapped(NamedTuple):
    stamp: str
    text: str  # empty while the line is still incomplete


class _OnlyDocker(_Docker, gc=False):
    """Fails to decode a log shipper's record, which looks like Docker's but has labels under ``kubernetes``."""

    kubernetes: None = None


_decode_lines = msgspec.json.Decoder(_OnlyDocker).decode_lines


def is_wrapped(text: str) -> bool:
    """Whether the text starts as a container runtime's record does."""
    return text.startswith('{"log":') or (text[10:11] == "T" and bool(_CRI.match(text)))


def docker_records(block: str) -> tuple[list[str], str] | None:
    """Unwraps a block of Docker's records into their stamps and one text. Returns None unless each is one line."""
    if not block.startswith("{") or not block.endswith("\n") or "\r" in block:
        return None
    try:
        records = _decode_lines(block)
    except (msgspec.DecodeError, RecursionError):
        return None
    logs = list(map(attrgetter("log"), records))
    text = "".join(logs)
    is_line_for_line = block.count('}\n{"log":') + 1 == len(logs) == text.count("\n")
    if not is_line_for_line or "" in logs or set(map(itemgetter(-1), logs)) != {"\n"}:
        return None
    return list(map(attrgetter("time"), records)), text


def whole_records(lines: list[str]) -> tuple[list[str], list[str]]:
    """Unwraps many lines at once, into their stamps and their texts with line ends.

    A text is empty unless its record is exactly one line. Those others are for ``Wrappers.unwrap``.
    """
    block = "\n".join(lines)
    if not block.startswith("{"):
        matches = [None if "\r" in line else _CRI.match(line) for line in lines]
        texts = [f"{m.string[m.end() :]}\n" if m and m[3] == "F" else "" for m in matches]
        return [m[1] if m else "" for m in matches], texts
    records = []
    if "\r" not in block and block.count('\n{"log":') == len(lines) - 1:
        with suppress(msgspec.DecodeError, RecursionError):
            records = _decode_lines(block)
    if len(records) != len(lines):
        return [""] * len(lines), [""] * len(lines)
    texts = [log if (log := record.log).find("\n") == len(log) - 1 else "" for record in records]
    return [record.time for record in records], texts


class WrapperStamps:
    """The stamps that the wrappers had, while unwrapped text is read."""

    def __init__(self, stamps: Stamps) -> None:
        self._stamps = stamps
        self.first = 0  # the number of the text's first line
        self.texts: Sequence[str] = ()  # one for each line; none while text without wrappers is read

    def stamp(self, number: int) -> Stamp | None:
        return self._stamps.find(self.texts[number - self.first]) if self.texts else None

    def times(self) -> list[float | None]:
        """Returns the time of each line, and reads a stamp whole only once in ten seconds."""
        starts = list(map(itemgetter(slice(_LAST_DIGIT)), self.texts))
        seconds = last_seconds(list(map(itemgetter(slice(_LAST_DIGIT, -1)), self.texts)))
        if seconds and set(map(itemgetter(-1), self.texts)) == {"Z"}:
            found = {start: self._stamps.find(start + "0Z") for start in dict.fromkeys(starts)}
            wholes = {start: stamp.time for start, stamp in found.items() if stamp and stamp.zoned}
            if len(wholes) == len(found):
                return list(map(add, map(wholes.__getitem__, starts), seconds))
        return [stamp.time if stamp else None for stamp in map(self._stamps.find, self.texts)]


def _exported(line: str) -> Unwrapped | None:
    """Unwraps a log store's record where it stands, for a followed file, with its stream as the lines' label."""
    is_docker = line.startswith('{"log":') and '"kubernetes"' not in line
    if is_docker or line.startswith('{"kind":') or not (record := line_record(line)) or not record.time:
        return None
    label = f"[pod/{record.stream}] " if record.stream else ""
    text = "".join(label + piece + "\n" for piece in as_printed(record).splitlines())
    return Unwrapped(stamp_of(record.time, UTC), text)


class Wrappers:
    def __init__(self) -> None:
        self.partial: dict[str, tuple[str, StringIO]] = {}
        self._record: tuple[int, re.Match[str]] | None = None

    def unwrap(self, line: str, number: int) -> Unwrapped | None:
        """None if the line has no wrapper. Raises ValueError if it has a damaged one."""
        if line[:1] == "{" and (exported := _exported(line)):
            return exported
        if line.startswith('{"log":'):
            try:
                record = msgspec.json.decode(line, type=_Docker)
            except msgspec.DecodeError as error:
                if '"stream":' not in line and line.rstrip().endswith("}"):
                    return None  # some other program's JSON
                raise ValueError(f"Docker log record: {error}") from None
            stream = "stderr" if record.stream == "stderr" else "stdout"
            return self._join(stream, record.time, record.log, record.log.endswith(("\n", "\r")))
        if line[10:11] == "T" and (match := _CRI.match(line)):
            self._record = number, match
            if match[3] == "F" and match[2] not in self.partial:
                return Unwrapped(match[1], line[match.end() :])
            return self._join(match[2], match[1], line[match.end() :], match[3] == "F")
        if self._record and self._record[0] == number:
            # A progress bar's carriage return does not end the record.
            match = self._record[1]
            return self._join(match[2], match[1], "\r" + line, match[3] == "F")
        return None

    def _join(self, stream: str, stamp: str, text: str, complete: bool) -> Unwrapped:
        held = self.partial.pop(stream, ("", StringIO(newline="")))[1]
        end = len(text) if complete else max(text.rfind("\r"), text.rfind("\n")) + 1
        ready = ""
        if complete or end:
            ready, held = held.getvalue() + text[:end], StringIO(newline="")
        if not complete:
            held.write(text[end:][: MAX_LINE - held.tell()])
            self.partial[stream] = stamp, held
        return Unwrapped(stamp, ready)

    def close(self) -> list[Unwrapped]:
        """The lines that never ended."""
        partial, self.partial = self.partial, {}
        return [Unwrapped(stamp, held.getvalue()) for stamp, held in partial.values()]
