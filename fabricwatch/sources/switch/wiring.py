"""A wiring file: which NIC is plugged into which switch port, for fabrics without LLDP."""

import csv
from pathlib import Path

from fabricwatch.errors import FabricwatchError
from fabricwatch.events import Link, Neighbour, short_host
from fabricwatch.parsing.lines.framing import Framer
from fabricwatch.sources.logs.files import read_whole
from fabricwatch.text import decode

MAX_BYTES = 32 << 20
COLUMNS = ("host", "device", "switch", "port")


def read_wiring(path: Path) -> list[Link | Neighbour]:
    lines = Framer.clean(decode(read_whole(path, MAX_BYTES))).splitlines()
    try:
        for start, line in enumerate(lines[:50]):
            for delimiter in ",;\t":
                header = [cell.strip().lower() for cell in next(csv.reader([line], delimiter=delimiter), [])]
                if set(COLUMNS) <= set(header):
                    return _rows(path, lines, start + 1, delimiter, [header.index(name) for name in COLUMNS])
    except csv.Error as error:
        raise FabricwatchError(f"{path}: not valid CSV: {error}") from None
    raise FabricwatchError(f"{path}: needs a header row with the columns {', '.join(COLUMNS)}")


def _rows(
    path: Path, lines: list[str], start: int, delimiter: str, columns: list[int]
) -> list[Link | Neighbour]:
    events: list[Link | Neighbour] = []
    for number, row in enumerate(csv.reader(lines[start:], delimiter=delimiter), start + 1):
        if not "".join(row).strip() or row[0].startswith("#"):
            continue
        cells = [row[column].strip() if column < len(row) else "" for column in columns]
        if "" in cells:
            raise FabricwatchError(f"{path}:{number}: the {COLUMNS[cells.index('')]} is missing")
        host, device, switch, port = short_host(cells[0]), cells[1], short_host(cells[2]), cells[3]
        events.append(Neighbour(None, None, str(path), number, switch, port, host, device))
        events.append(Link(None, host, str(path), number, device))
    return events
