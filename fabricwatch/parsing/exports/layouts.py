"""Tells from a file's head whether it is an export from a log store, and how its records are laid out."""

import csv
import re
from typing import Literal, NamedTuple

from fabricwatch.parsing.exports.records import (
    HALLMARKS,
    WEAK_HALLMARK,
    Record,
    line_record,
    meaning_of,
    record_of,
)
from fabricwatch.parsing.lines.json_text import nesting

MAX_TITLE_LINES = 8  # above a table's header, or above the lines that Grafana saves
MAX_TITLE = 512  # characters above JSON
MAX_HEADER = 16 << 10

_OPENS_OBJECT = re.compile(r'(?:\[\s*+){0,2}\{\s*+"')
_BELOW_TITLE = re.compile(rf"[\r\n](?={_OPENS_OBJECT.pattern})")
_LOGCLI = re.compile(r'(\d{4}-\d\d-\d\dT\S{9,25}) (\{(?:[\w.]++="(?:[^"\\]++|\\.)*+"(?:, )?)*+\}) *+(.*)')
_LOGCLI_LABEL = re.compile(r'([\w.]++)="((?:[^"\\]++|\\.)*+)"')
_GRAFANA = re.compile(r"(\d{13})\t\d{4}-\d\d-\d\dT[\d:.]++Z\t(.*)")
_COLUMN = re.compile(r'[\w@./" -]{0,200}')  # Google Cloud quotes parts of a name
_UNREAD = {
    r"---\r?\n(?:httpRequest|insertId):": "a Google Cloud export in YAML (save it with --format=json)",
    r"(?:\S++\t\S++\r?\n|\S++\r?\n)?EVENTS\t\d{13}": "a CloudWatch export in text (save it with --output json)",
    r'data: \{.*"__CURSOR"': "a journald export as server-sent events (save it with -o json)",
    r"__CURSOR=s=|\w{3} \d{4}-[^\n]{9,40} \[s=[0-9a-f]{32};": "a journald export in fields (save it with -o json)",
}


class Layout(NamedTuple):
    """``lines`` hold one record each and may be mixed with plain ones. ``unread`` is known, and is not read."""

    kind: Literal["lines", "document", "table", "unread"]
    name: str
    delimiter: str = ""
    title: int = 0  # characters above a document, such as the command that was typed


def layout_of(head: str) -> Layout | None:
    """None for anything that is not an export."""
    if _OPENS_OBJECT.match(bare := head.lstrip()):
        return _json_layout(bare)
    if layout := _titled_layout(head):
        return layout
    if name := next((name for start, name in _UNREAD.items() if re.match(start, bare)), None):
        return Layout("unread", name)
    for line in re.split(r"[\r\n]+", head, maxsplit=MAX_TITLE_LINES)[:-1]:
        if _LOGCLI.match(line) or _GRAFANA.match(line):
            return Layout("lines", "a Loki export")
        if delimiter := header_delimiter(line):
            return Layout("table", "a table of log records", delimiter)
    return None


def record_in(line: str) -> Record | None:
    """Reads one line of an export that has a record on each."""
    if match := _LOGCLI.match(line):
        return record_of(
            {**dict(_LOGCLI_LABEL.findall(match[2])), "timestamp": match[1], "textPayload": match[3]}
        )
    if match := _GRAFANA.match(line):
        return record_of({"timestamp": match[1], "line": match[2]})
    return line_record(line.removeprefix("\x1e"))  # which begins each record of a JSON sequence


def _titled_layout(head: str) -> Layout | None:
    """Only what is certainly an export may have a title, since a log can print any JSON near its start."""
    start = _BELOW_TITLE.search(head, 0, MAX_TITLE) if "{" in head else None
    if not start or " NCCL " in head[: start.end()]:
        return None
    layout = _json_layout(head[start.end() :])
    return layout._replace(title=start.end()) if layout and layout.name in HALLMARKS else None


def _json_layout(head: str) -> Layout | None:
    first, newline, _ = head.partition("\n")
    # After a whole first line, a log that merely begins with JSON goes on with other things.
    first_value = first if newline and nesting(first) <= 0 else head
    name = next((name for name, keys in HALLMARKS.items() if re.search(keys, first_value)), None)
    if record := line_record(first):
        # A trainer's own structured log names no writer, and is read where it stands.
        return Layout("lines", name or "an export") if name or record.stream or '"line"' in first else None
    if name:
        return Layout("document", name)
    is_list = head.startswith("[") and re.search(WEAK_HALLMARK, first_value) and 'timestamp"' in first_value
    return Layout("document", "a list of log records") if is_list else None


def header_delimiter(line: str) -> str | None:
    """Gives the delimiter, if this line is the header of a table that has a text and a time."""
    for delimiter in ",;\t":
        if delimiter in line and len(line) < MAX_HEADER:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if all(map(_COLUMN.fullmatch, cells)):
                meanings = {meaning[0] for cell in cells if (meaning := meaning_of(cell))}
                if meanings >= {"text", "time"}:
                    return delimiter
    return None
