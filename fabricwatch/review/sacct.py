"""Reads Slurm's accounting, as ``sacct --parsable2`` prints it or a spreadsheet saves it again."""

import csv
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime, tzinfo
from typing import NamedTuple

from fabricwatch.errors import FabricwatchError
from fabricwatch.events import short_host
from fabricwatch.hostlists import expand
from fabricwatch.review.words import counted

COMMAND = (
    "sacct -a -X -D --parsable2 -S START -E END -o "
    "JobID,JobIDRaw,JobName,User,Partition,State,ExitCode,NodeList,FailedNode,AllocTRES,Eligible,Start,End,Elapsed"
)
MAX_BYTES = 256 << 20
TITLE_LINES = 20  # that may stand above the header
MAX_PLACES = 20_000_000  # hosts, summed over all jobs

_SEPARATORS = "|\t;,"
_NO_VALUE = frozenset({"", "unknown", "none", "none assigned", "(null)"})
_NEVER_RAN = frozenset({"PENDING", "REVOKED"})
_GPUS = re.compile(r"(?:^|,)gres/gpu(:[^=,]*)?=(\d{1,9})")
_ELAPSED, _UNITS = re.compile(r"(?:(\d{1,4})-)?(\d\d):(\d\d):(\d\d)"), (86400, 3600, 60, 1)
# A spreadsheet names its separator, and a copy from a terminal begins with the prompt and the command.
_ABOVE_HEADER = re.compile(r'\A\s*(?:(?:"?sep=|(?:[^\n]{0,100}[$#%>] ?)?sacct -)[^\n]*\s*)?')
_ID = re.compile(r"\d{1,12}(?:[_+]\d{1,12})?")


class Record(NamedTuple):
    """One allocation. A job that was requeued has several."""

    ids: tuple[str, ...]  # as people write it, such as 123_4, and the plain number
    name: str | None
    user: str | None
    partition: str | None
    state: str
    exit_code: str | None
    hosts: list[str]
    failed_host: str | None
    gpus: int | None
    eligible: float | None
    start: float | None
    end: float | None
    source: str
    line: int
    text: str


class Export(NamedTuple):
    records: list[Record]
    skipped: list[str]


def is_export(head: str) -> bool:
    """Says whether a text begins with the header of a parsable export. A job's log may quote one further down."""
    return _is_header(_ABOVE_HEADER.sub("", head).partition("\n")[0])


def _is_header(line: str) -> bool:
    names = set(_names(line.split(_separator(line))))
    return "state" in names and bool(names & {"jobid", "jobidraw"})


def _separator(header: str) -> str:
    return max(_SEPARATORS, key=header.count)


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r'[\s"_]', "", cell).lower() for cell in cells]


def read_export(text: str, source: str, zone: tzinfo | None) -> Export:
    """Raises FabricwatchError if the text is no export, or if none of its rows can be read."""
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    first = next((at for at, line in enumerate(lines[:TITLE_LINES]) if _is_header(line)), None)
    if first is None:
        raise FabricwatchError(f"{source}: no header with JobID and State. Export it with: {COMMAND}")
    records, problems, places = [], [], 0
    hostlists: dict[str, list[str]] = {}
    for line, cells, row in _rows(lines, first):
        try:
            if record := _record(row, zone, hostlists, (source, line, "|".join(cells)[:400])):
                records.append(record)
                places += len(record.hosts)
        except FabricwatchError as error:
            problems.append(f"{source}:{line}: {error}")
        if places > MAX_PLACES:
            raise FabricwatchError(
                f"{source}: its jobs list more than the limit of {MAX_PLACES:,} hosts in all"
            )
    if problems and not records:
        raise FabricwatchError(problems[0])
    if not records:
        problems.append(f"{source}: it lists no job that ran")
    more = f" (and {counted(len(problems) - 1, 'more row')})" if problems[1:] else ""
    return Export(records, [problem + more for problem in problems[:1]])


def _rows(lines: list[str], first: int) -> Iterator[tuple[int, list[str], dict[str, str] | None]]:
    """Yields each row's line number, its cells, and those by column if they fit the header."""
    header = lines[first]
    separator = _separator(header)
    names = _names(header.split(separator))
    # sacct itself quotes nothing, so a quote in its output is a part of a job's name.
    is_quoted = separator != "|" or '"' in header
    for number, line in enumerate(lines[first:], first + 1):
        cells = line.split(separator)
        if is_quoted:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        cells = [cell.strip() for cell in cells]
        if not any(cells) or separator not in line or line == header:
            continue
        if (extra := len(cells) - len(names)) > 0 and "jobname" in names:
            at = names.index("jobname")
            cells[at : at + extra + 1] = [separator.join(cells[at : at + extra + 1])]
        yield number, cells, dict(zip(names, cells, strict=True)) if len(cells) == len(names) else None


def _record(
    row: Mapping[str, str] | None,
    zone: tzinfo | None,
    hostlists: dict[str, list[str]],
    place: tuple[str, int, str],
) -> Record | None:
    """Returns None for a job's step, and for a job that never ran."""
    if row is None:
        raise FabricwatchError("the row has other columns than the header")
    values = {name: text for name, text in row.items() if text.lower() not in _NO_VALUE}
    ids = tuple(dict.fromkeys(values[name] for name in ("jobid", "jobidraw") if name in values))
    state = values.get("state", "").partition(" ")[0].rstrip("+").upper()
    if state in _NEVER_RAN or any("." in each or "[" in each for each in ids):
        return None
    if not ids or not state or not all(map(_ID.fullmatch, ids)):
        raise FabricwatchError("the row has no job id or no state")
    eligible, start, end = (_time(values.get(name), zone) for name in ("eligible", "start", "end"))
    if any(name in row and name not in values for name in ("start", "nodelist")):
        return None
    if start and not end and (elapsed := _ELAPSED.fullmatch(values.get("elapsed", ""))):
        end = start + sum(int(part) * unit for part, unit in zip(elapsed.groups("0"), _UNITS, strict=True))
    if start and end and end < start:
        raise FabricwatchError("the job ends before it starts")
    if (nodes := values.get("nodelist", "")) not in hostlists:
        hostlists[nodes] = list(dict.fromkeys(map(short_host, expand(nodes)))) if nodes else []
    failed = values.get("failednode")
    return Record(
        ids, values.get("jobname"), values.get("user"), values.get("partition"), state, values.get("exitcode"),
        hostlists[nodes], failed and short_host(failed), _gpus(values.get("alloctres", "")), eligible, start, end,
        *place,
    )  # fmt: skip


def _gpus(resources: str) -> int | None:
    """Reads the count of all GPUs, which the typed counts beside it repeat."""
    counts = {kind: int(count) for kind, count in _GPUS.findall(resources)}
    return counts.get("") or sum(counts.values()) or None


def _time(text: str | None, zone: tzinfo | None) -> float | None:
    if text is None:
        return None
    if re.fullmatch(r"[12]\d{9}", text):
        return float(text)
    try:
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
    except (ValueError, OverflowError, OSError):
        raise FabricwatchError(
            f"{text[:40]!r} is no time such as 2026-03-02T14:07:11: export it with SLURM_TIME_FORMAT=standard"
        ) from None
