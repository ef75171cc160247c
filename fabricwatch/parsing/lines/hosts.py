"""Keeps torn lines from inventing hosts.

Processes that share a stream or a file cut into each other's lines, so the name before ``:pid:tid`` can
have lost its start or gained the end of something else. Either way the real name and the torn one end
alike. That alone proves nothing, since containers on different hosts often have the same pids. So a name
is real after all if it is shaped like a known one, starts up as a process of its own, or keeps coming.
"""

import re
from typing import NamedTuple

MAX_ENTRIES = 500_000
MAX_NAME = 64  # Linux allows no more
RECURS, WITHIN = 3, 64  # no tear gives the same name this many times in so few lines

_DIGITS = re.compile(r"\d+")
# Each is printed once by a process.
OPENING = re.compile(r"cudaDriverVersion|Bootstrap ?: Using|[NR]CCL version|NCCL_SOCKET_IFNAME set")


class Sighting(NamedTuple):
    name: str
    pid: int
    line: int
    message: str  # its start
    follows_text: bool
    follows_record: bool  # or a piece of one, so the line is certainly torn


def _shape(name: str) -> str:
    return _DIGITS.sub("0", name)


class HostNames:
    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self.known: set[str] = set()
        self._starts: set[str] = set()
        self._shapes: set[str] = set()
        self._by_pid: dict[int, list[str]] = {}
        self._seen_once: set[str] = set()
        self._opened: set[tuple[str, int, str]] = set()
        self._suspects: dict[tuple[str, int], list[int]] = {}

    def add(self, name: str, pid: int) -> str:
        if len(self.known) + len(self._starts) + len(self._by_pid) + len(self._opened) > MAX_ENTRIES:
            self._forget()
        if name in self.known:
            self._seen_once.discard(name)
        else:
            self.known.add(name)
            self._seen_once.add(name)
            self._shapes.add(_shape(name))
            self._starts.update(name[:end] for end in range(1, min(len(name), MAX_NAME) + 1))
        if name not in (names := self._by_pid.setdefault(pid, [])) and len(names) < 8:
            names.append(name)
        return name

    def is_settled(self, name: str) -> bool:
        """Whether no later line can show that this name was a torn one."""
        return name in self.known and name not in self._seen_once

    def resolve(self, seen: Sighting) -> str | None:
        """The real host behind a printed name, or None if a torn one cannot be traced to any."""
        opening = match[0] if (match := OPENING.match(seen.message)) else ""
        host = seen.name if seen.name in self.known else self._unknown(seen, opening)
        if host:
            self.add(host, seen.pid)
            if ": opCount " in seen.message:
                self._seen_once.discard(host)  # later ones are cached, and never come here
            if opening:
                self.note_opening(host, seen.pid, opening)
        return host

    def note_opening(self, host: str, pid: int, opening: str) -> None:
        """Notes that a process has printed one of the lines that it starts with."""
        self._opened.update(((host, pid, opening), (host, pid, "any")))

    def _unknown(self, seen: Sighting, opening: str) -> str | None:
        name, same_pid = seen.name, self._by_pid.get(seen.pid, [])
        if not name:
            return same_pid[0] if len(same_pid) == 1 else None
        # Where start-up lines are in view, a real process would have begun with its own.
        abrupt = not opening and any((host, seen.pid, "any") in self._opened for host in same_pid)
        if _shape(name) in self._shapes and not abrupt and not (seen.follows_record and same_pid):
            return name
        if not (whole := self._mended(seen)):
            if seen.follows_record:
                return same_pid[0] if len(same_pid) == 1 else None
            return name
        if seen.follows_record:
            return whole
        if whole in self._seen_once and whole.endswith(name) and _shape(name) != _shape(whole):
            # It may as well be the earlier one that was torn.
            self.known.discard(whole)
            self._seen_once.discard(whole)
            same_pid[:] = [host for host in same_pid if host != whole]
            return name
        starts_anew = (whole, seen.pid, opening) in self._opened and not seen.follows_text
        return name if starts_anew or self._recurs(seen) else whole

    def _mended(self, seen: Sighting) -> str | None:
        name = seen.name
        cuts = range(max(1, len(name) - MAX_NAME), len(name))
        for host in self._by_pid.get(seen.pid, []):
            spliced = any(name[:cut] in self._starts and host.endswith(name[cut:]) for cut in cuts)
            if spliced or name.endswith(host) or host.endswith(name):
                return host
        ends = [name[cut:] for cut in cuts if seen.follows_text or name[:cut] in self._starts]
        known = next((end for end in ends if end in self.known), None)
        return known or next((end for end in ends if _shape(end) in self._shapes), None)

    def _recurs(self, seen: Sighting) -> bool:
        if len(self._suspects) > 4096:
            self._suspects.clear()
        earlier = self._suspects.get((seen.name, seen.pid), [])
        lines = self._suspects[seen.name, seen.pid] = [*earlier, seen.line][-RECURS:]
        return len(lines) == RECURS and seen.line - lines[0] <= WITHIN
