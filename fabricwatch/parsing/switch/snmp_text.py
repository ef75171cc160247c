"""Saved SNMP walks: the output of ``snmpwalk``, with numbers or names, and ``.snmprec`` files."""

import re

from fabricwatch.events import Event, short_host
from fabricwatch.parsing.switch.rows import MAX_NAME, Origin
from fabricwatch.parsing.switch.snmp import Mibs, Value, Walk
from fabricwatch.parsing.tables import Tables

_RECORD = re.compile(r"\.?([01](?:\.\d{1,10}){3,127})\|(\d{1,3}x?)\|(.*)", re.ASCII)
_PRINTED = re.compile(
    r"(?:\.?([01])|(?:[\w-]{1,64}::)?([a-z][\w-]{0,63}))(\.\S{1,512}) = "
    r'(?:Wrong Type \(should be [^)]{1,64}\): )?(?:([A-Z][\w -]{1,24}): ?(.*)|""|No (?:Such|more) .*)',
    re.ASCII,
)
_INTEGER = re.compile(r"(?:[\w-]{1,64}\()?(-?\d{1,20})(?:\)|\s|$)", re.ASCII)
_MORE_HEX = re.compile(r"(?:[0-9A-F]{2} ?){1,32}")
# Without a column's MIB, snmpwalk starts from the nearest name that it knows.
_ROOTS = {
    "iso": "1",
    "org": "1.3",
    "mib-2": "1.3.6.1.2.1",
    "transmission": "1.3.6.1.2.1.10",
    "enterprises": "1.3.6.1.4.1",
}
_TAGS = {
    "2": "INTEGER",
    "4": "raw",
    "4x": "Hex-STRING",
    "65": "Counter32",
    "66": "Gauge32",
    "70": "Counter64",
}


def _data(kind: str, text: str) -> int | bytes | None:
    if kind == "raw":
        return text.encode()[:MAX_NAME]
    if kind == "STRING":
        if text.startswith('"'):
            text = re.sub(r"\\(.)", r"\1", text[1:].removesuffix('"'))
        return text.encode()[:MAX_NAME]
    if kind == "Hex-STRING":
        try:
            return bytes.fromhex(text)[:MAX_NAME]
        except ValueError:
            raise ValueError("an SNMP string is not hexadecimal") from None
    if kind not in ("INTEGER", "Counter32", "Counter64", "Gauge32"):
        return None
    if not (number := _INTEGER.match(text)) or (kind == "Counter32" and int(number[1]) >= 2**32):
        raise ValueError(f"an SNMP value is not a valid {kind}")
    return int(number[1])


class SavedWalks:
    """A value that comes a second time starts the next walk."""

    def __init__(self, tables: Tables, source: str, stem: str) -> None:
        self._mibs = Mibs(tables)
        self._walk = Walk(self._mibs)
        self._source, self._switch = source, stem
        self._ports: dict[str, str] = {}
        self._in_hex = False
        self._last: tuple[str, str] | None = None

    def line(self, text: str, number: int) -> list[Event] | None:
        text = text.strip()
        if self._in_hex and _MORE_HEX.fullmatch(text):
            self._extend(bytes.fromhex(text))
            return []
        self._in_hex, self._last = False, None
        if record := _RECORD.fullmatch(text):
            oid, kind, shown = record[1], _TAGS.get(record[2], ""), record[3]
        elif printed := _PRINTED.fullmatch(text):
            first, symbol, rest, kind, shown = printed.groups("")
            if not (start := first or self._mibs.symbols.get(symbol) or _ROOTS.get(symbol)):
                return [] if "::" in text.partition(" ")[0] else None
            oid, self._in_hex = start + rest, kind == "Hex-STRING"
        else:
            return None
        if not (place := self._mibs.split(oid)):
            return []
        column, index = place
        if len(index) > 128 or (data := _data(kind, shown)) is None or not self._mibs.fits(column, data):
            return []
        events = self.close() if index in self._walk.columns.get(column, ()) else []
        self._walk.add(column, index, Value(data, kind == "Counter32", number))
        self._last = place
        return events

    def _extend(self, more: bytes) -> None:
        if self._last:
            cells, index = self._walk.columns[self._last[0]], self._last[1]
            if isinstance(data := cells[index].data, bytes):
                cells[index] = cells[index]._replace(data=(data + more)[:MAX_NAME])

    def close(self) -> list[Event]:
        walk, self._walk, self._last = self._walk, Walk(self._mibs), None
        # A loop may ask for the names once, and then only for the counters.
        if (switch := short_host(walk.text("system_name")) or self._switch) != self._switch:
            self._switch, self._ports = switch, {}
        self._ports = walk.ports() or self._ports
        return walk.events(Origin(switch, self._source, 0, None), self._ports)
