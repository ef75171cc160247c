"""Finds a pod's process among the host's. Its log has the pid of the pod's own namespace."""

import contextlib
import os
import re
import time
from pathlib import Path

RESCAN_AFTER = 10

_POD_LOG = re.compile(r"/pods/[^/_]+_[^/_]+_([0-9a-f-]{32,36})/")
_POD_CGROUP = re.compile(rb"pod([0-9a-f_-]{32,36})")  # systemd writes the dashes as underscores
_OWN_PID = re.compile(rb"^NSpid:.*\s(\d+)$", re.MULTILINE)


def pod_of(source: str) -> str | None:
    """The uid of the pod whose log this is."""
    return match[1] if (match := _POD_LOG.search(source)) else None


class PodPids:
    def __init__(self, proc: Path = Path("/proc")) -> None:
        self.proc = proc
        self._pids: dict[tuple[str, int], list[int]] = {}
        self._scanned = float("-inf")

    def find(self, pod: str, pid: int) -> list[int]:
        """Several if more than one of the pod's containers uses that pid."""
        found = self._pids.get((pod, pid), [])
        current = found and all((self.proc / str(each)).exists() for each in found)
        if not current and time.monotonic() - self._scanned >= RESCAN_AFTER:
            self._scan()
        return self._pids.get((pod, pid), [])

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
