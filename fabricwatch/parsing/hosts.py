"""Keeps torn lines from inventing hosts.

Processes that share a stream or a file cut into each other's lines, so the name before ``:pid:tid`` can
have lost its start or gained the end of something else. Either way the real name and the torn one end
alike. That alone proves nothing, since containers on different hosts often have the same pids.
"""

MAX_NAMES = 100_000


class HostNames:
    def __init__(self) -> None:
        self.known: set[str] = set()
        self._starts: set[str] = set()
        self._by_pid: dict[int, list[str]] = {}

    def add(self, name: str, pid: int | None = None) -> str:
        if len(self.known) + len(self._by_pid) > MAX_NAMES:
            self.known, self._starts, self._by_pid = set(), set(), {}
        if name not in self.known:
            self.known.add(name)
            self._starts.update(name[:end] for end in range(1, len(name) + 1))
        if pid is not None and name not in (names := self._by_pid.setdefault(pid, [])) and len(names) < 8:
            names.append(name)
        return name

    def resolve(self, name: str, pid: int, follows_text: bool, follows_record: bool) -> str | None:
        """The real host behind a printed name, or None if a torn one cannot be traced to any."""
        if name in self.known:
            return self.add(name, pid)
        same_pid = self._by_pid.get(pid, [])
        for host in same_pid:
            if name.endswith(host) or (host.endswith(name) and (name or len(same_pid) == 1)):
                return host
        for cut in range(1, len(name)):
            if name[cut:] in self.known and (follows_text or name[:cut] in self._starts):
                return self.add(name[cut:], pid)
        if follows_record or not name:
            return same_pid[0] if len(same_pid) == 1 else None
        return self.add(name, pid)
