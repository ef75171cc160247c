"""Finds whose a process is: its user, and the Slurm job that it runs in.

The process's environment would say too, but reading that blocks while the process is stuck in the kernel.
"""

import contextlib
import pwd
import re
import threading
from pathlib import Path
from typing import NamedTuple

MAX_REMEMBERED = 4096
MAX_ANCESTORS = 32

# From Slurm 26.05 a job's cgroup is named by its SLUID, and not by its number.
_SLURM_CGROUP = re.compile(r"slurm[^\n]*/(?:job_(?P<number>\d{1,10})|(?P<sluid>s[0-9A-Z]{13}))(?:/|$)", re.M)
_STEP_TITLE = re.compile(r"slurmstepd: \[(\d{1,10})\.")
_STATUS = re.compile(r"^(Name|PPid|Uid):\s+(\S+)", re.MULTILINE)


class Owner(NamedTuple):
    user: str | None
    workload: str | None


class Owners:
    """Looks owners up in the background, since a user's name may come from a directory server that is down."""

    def __init__(self, proc: Path = Path("/proc")) -> None:
        self._proc = proc
        self._found: dict[int, Owner | None] = {}

    def knows(self, job: int) -> bool:
        return self._found.get(job) is not None

    def of(self, job: int, pid: int) -> Owner | None:
        """Returns the owner of a job's process, or None while it is being looked up."""
        if job not in self._found:
            if len(self._found) >= MAX_REMEMBERED:
                self._found.clear()
            self._found[job] = None
            threading.Thread(target=self._look_up, args=(job, pid), name="owner", daemon=True).start()
        return self._found.get(job)

    def _look_up(self, job: int, pid: int) -> None:
        user = self._status(pid).get("Uid")
        if user:
            with contextlib.suppress(KeyError):
                user = pwd.getpwuid(int(user)).pw_name
        self._found[job] = Owner(user, self._slurm_job(pid))

    def _slurm_job(self, pid: int) -> str | None:
        if not (cgroup := _SLURM_CGROUP.search(self._read(pid, "cgroup"))):
            return None
        return f"slurm-{cgroup['number'] or self._number_in_title(pid) or cgroup['sluid']}"

    def _number_in_title(self, pid: int) -> str | None:
        """Returns the job's number from the title of the slurmstepd that started the process."""
        for _ in range(MAX_ANCESTORS):
            status = self._status(pid)
            if status.get("Name") == "slurmstepd":
                return title[1] if (title := _STEP_TITLE.match(self._read(pid, "cmdline"))) else None
            pid = int(status.get("PPid", 0))
        return None

    def _status(self, pid: int) -> dict[str, str]:
        return dict(_STATUS.findall(self._read(pid, "status")))

    def _read(self, pid: int, name: str) -> str:
        try:
            return (self._proc / str(pid) / name).read_text(errors="replace")
        except OSError:
            return ""
