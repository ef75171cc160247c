"""Remembers whose records start with which text, so that a known process's next record needs no cutting up.

A record's head is all that precedes its level: labels, perhaps a stamp, and ``host:pid:thread [device]``.
"""

import re

from fabricwatch.parsing.job.calls import PlainRecord
from fabricwatch.parsing.job.tracebacks import CLOCK

MAX_HEAD = 512
MAX_KNOWN = 100_000

_THREAD = re.compile(r"\d{1,9} \[-?\d{1,10}\]", re.ASCII)

# The host, the pid, the length of the head from the host on, and whether it may hold a stamp.
Head = tuple[str, int | None, int, bool]


class Heads:
    def __init__(self) -> None:
        self.unstamped: dict[str, Head] = {}
        self._processes: dict[str, Head] = {}  # by what precedes the thread, less its clock

    def remember(self, head: str, record: PlainRecord) -> None:
        process, _, thread = head.rpartition(":")
        key = CLOCK.sub("", process) if record.stamp else process
        start = max(process.rfind(f"{record.host}:"), process.rfind(f"{record.host}."))
        # Not where the name was mended, or where the stamp touches it.
        is_whole = start >= 0 and not process[start - 1 : start].isalnum() and key.endswith(process[start:])
        if is_whole and _THREAD.fullmatch(thread) and len(head) < MAX_HEAD:
            _keep(self._processes, key, (record.host, record.pid, len(process) - start, bool(record.stamp)))

    def find(self, head: str) -> Head | None:
        process, _, thread = head.rpartition(":")
        exact = self._processes.get(process)
        known = exact or self._processes.get(CLOCK.sub("", process))
        if not known or not _THREAD.fullmatch(thread):
            return None
        host, pid, width, dated = known
        found = host, pid, width + 1 + len(thread), dated or not exact
        if exact and not dated:
            _keep(self.unstamped, head, found)
        return found


def _keep(known: dict[str, Head], key: str, head: Head) -> None:
    if len(known) >= MAX_KNOWN:
        known.clear()
    known[key] = head
