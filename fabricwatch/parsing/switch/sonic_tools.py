"""What people save from a SONiC switch: database dumps, gNMI values, ``show`` tables and syslog."""

import re
from typing import Any

from fabricwatch.events import Event, short_host
from fabricwatch.parsing.lines.stamps import Stamps
from fabricwatch.parsing.switch.sonic_db import (
    FACT_TABLES,
    FIELD_STARTS,
    NAME_MAPS,
    At,
    sonic_fields,
    switch_of,
)
from fabricwatch.parsing.switch.sonic_show import ShowTables
from fabricwatch.parsing.tables import Tables

_PROMPT = re.compile(r"[\w.-]{1,32}@([\w.-]{1,255}):\S{0,255}[$#] (?:sudo )?(?:show |sonic-db-dump )")
_STORM = re.compile(
    r"PFC Watchdog (detected PFC storm|storm restored) on port ([\w./-]{1,64}), queue index (\d{1,3})\b"
)
_SYSLOG_HOST = re.compile(r"\d\d:\d\d:\d\d\S* ([\w.-]{1,255}) ")
_YEAR_FIRST = re.compile(r"^(\d{4}) (\w{3} +\d\d? \d\d:\d\d:\d\d)")
_FACT_KEYS = tuple(f"{table}:" for table in FACT_TABLES)


class SonicTools:
    def __init__(self, tables: Tables, source: str, stamps: Stamps) -> None:
        self._fields = sonic_fields(tables.user_folders)
        self._stamps, self._shown = stamps, ShowTables()
        self._at = At(None, source, 0, switch_of(source))

    def line(self, text: str, number: int) -> list[Event] | None:
        if len(text) > 4096:
            return None
        if "PFC Watchdog " in text and (storm := _STORM.search(text)):
            stamp = self._stamps.find(_YEAR_FIRST.sub(r"[\2 \1]", text))
            host = _SYSLOG_HOST.search(text, 0, storm.start())
            switch = short_host(host[1]) if host and host[1] not in ("NOTICE", "PFC") else self._at.switch
            at = At(stamp.time if stamp else None, self._at.source, number, switch)
            return [at.link(storm[2], storm[3], stormed=storm[1] != "storm restored")]
        if "@" in text and (prompt := _PROMPT.match(text)):
            self._at = self._at._replace(switch=short_host(prompt[1]))
        return self._shown.parse(text, At(None, self._at.source, number, self._at.switch))

    def document(self, document: object, number: int) -> list[Event] | None:
        if not isinstance(document, dict) or not document:
            return None
        at = self._at._replace(line=number)
        if any(key in NAME_MAPS or key.startswith(_FACT_KEYS) for key in document):
            return list(self._fields.dump({key: _hash(value) for key, value in document.items()}, at))
        if _has_counters(document):
            # The answer for a single port does not say which.
            return self._fields.counters("unknown", document, at)
        if any(key.startswith("COUNTERS:oid:") for key in document):
            raise ValueError("a SONiC dump needs its COUNTERS_*_NAME_MAP keys")
        if any(map(_has_counters, document.values())):
            return [
                e for key, value in document.items() for e in self._fields.counters(key, _hash(value), at)
            ]
        return None

    def close(self) -> list[Event]:
        return []


def _has_counters(fields: object) -> bool:
    return isinstance(fields, dict) and any(
        field.startswith(FIELD_STARTS) and isinstance(value, str | int) for field, value in fields.items()
    )


def _hash(value: object) -> dict[str, Any]:
    """A hash as it is, or as sonic-db-dump wraps it. Keys of other types hold no counters."""
    if isinstance(value, dict) and value.get("type") == "hash":
        value = value.get("value")
    return value if isinstance(value, dict) else {}
