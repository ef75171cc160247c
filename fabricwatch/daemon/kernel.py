"""The worker for the kernel's log."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from fabricwatch.config import RunConfig
from fabricwatch.daemon.workers import Poller, Shared
from fabricwatch.events import Event, Fault
from fabricwatch.parsing.tables import Tables
from fabricwatch.sources.node.kernel_log import KernelLog

INTERVAL = 0.5  # well within the time that a verdict has to stand before it pages
_SYSTEM_LOG = re.compile(r"kern|dmesg|syslog|messages")


class KernelWorker(Poller):
    def __init__(self, path: Path, host: str, tables: Tables, shared: Shared) -> None:
        self._log = KernelLog(path, host, tables, shared.problems.problem)
        super().__init__("kernel", str(path), self._log.poll, INTERVAL, shared, close=self._log.close)

    def events(self, found: list[Event], now: float) -> list[Event]:
        """Keeps each line's own time, and gives a pod's process the pid that its log has."""
        for event in found:
            event.observed = event.time
            if isinstance(event, Fault) and event.pid and (inside := self._shared.pods.inside(event.pid)):
                event.details, event.pid = (event.details or {}) | {"pod": inside[0]}, inside[1]
            elif isinstance(event, Fault) and "pod" in (event.details or ()):
                event.pid = None
        return found


def blind_spots(run: RunConfig) -> Iterator[str]:
    """Says so if a sidecar that follows jobs reads no kernel log, by itself or as one of its logs."""
    if run.logs and not run.kernel_log and not any(map(_SYSTEM_LOG.search, map(os.path.basename, run.logs))):
        unseen = "OOM kills" if run.nvml else "Xids and OOM kills"
        yield f"the kernel's log is not read, so {unseen} go unseen: give --kernel-log /dev/kmsg"
