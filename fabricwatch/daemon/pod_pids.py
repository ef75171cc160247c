"""Finds a pod's process among the host's. Its log has the pid of the pod's own namespace."""

import contextlib
import os
import re
import time
from pathlib import Path

RESCAN_AFTER = 10
MAX_REMEMBERED = 4096

_POD_CGROUP = re.compile(rb"pod([0-9a-f_-]{32,36})")  # systemd writes the dashes as underscores
_OWN_PID = re.compile(rb"^NSpid:.*\s(\d+)$", re.MULTILINE)


class PodPids:
    def __init__(self, proc: Path = Path("/proc")) -> None:
        self.proc = proc
        self._pids: dict[tuple[str, int], list[int]] = {}
        self._scanned = float("-inf")
        self._inside: dict[
            int, tuple[str, int]
        ] = {}  # of the processes that were asked for, also once they are gone

    def find(self, pod: str, pid: int) -> list[int]:
        """Several if more than one of the pod's containers uses that pid."""
        found = self._pids.get((pod, pid), [])
        current = found and all((self.proc / str(each)).exists() for each in found)
        if not current and time.monotonic() - self._scanned >= RESCAN_AFTER:
            self._scan()
        found = self._pids.get((pod, pid), [])
        if len(found) == 1 and self._inside.get(found[0]) != (pod, pid):
            self._inside = dict(list(self._inside.items())[-MAX_REMEMBERED:]) | {found[0]: (pod, pid)}
        return found

    def inside(self, pid: int) -> tuple[str, int] | None:
        """Returns the pod of a rank that had this pid on the host, and its pid there."""
        return self._inside.get(pid)

    def _scan(self) -> None:
        self._pids, self._scanned = {}, time.monotonic()
        with contextlib.suppress(OSError):
            for name in filter(str.isdecimal, os.listdir(self.proc)):
                # Neither file needs a privilege, or waits for a process that is stuck in the kernel.
                with contextlib.suppress(OSError):
                    pod = _POD_CGROUP.search((self.proc / name / "cgroup").read_bytes())
                    if pod and (own := _OWN_PID.search((self.proc / name / "status").read_bytes())):
                        key = pod[1].decode().replace("_", "-"), int(own[1])
                        self._pids.setdefault(key, []).append(int(name))
