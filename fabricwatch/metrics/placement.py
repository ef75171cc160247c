"""Where a rank runs: the node that one would drain, and what its scheduler calls the job."""

import os
import re
import socket
from pathlib import Path

from fabricwatch.events import short_host
from fabricwatch.state import naming
from fabricwatch.state.job import Job, Process

_SLURM_CGROUP = re.compile(r"slurm[^\n]*/job_(\d{1,10})(?!\d)")


class Placement:
    """``node`` is ``run.host``. Without it, hosts keep the names that NCCL printed."""

    def __init__(self, node: str | None = None, proc: Path = Path("/proc")) -> None:
        self._node, self._proc = short_host(node) if node else None, proc
        self._own_name = short_host(socket.gethostname())
        self._in_kubernetes = "KUBERNETES_SERVICE_HOST" in os.environ

    def nodes(self, job: Job) -> dict[str, str]:
        """Maps pods' names to this node's. Logs on a shared disk may be any node's, so it takes a reason."""
        if not self._node:
            return {}
        alone = self._in_kubernetes and len(job.hosts) == 1
        return {
            process.host: self._node
            for process in job.processes.values()
            if process.host and process.host != self._node
            if alone or process.host == self._own_name or naming.pod(process.source)
        }

    def names(self, job: Job, process: Process | None, is_pod: bool = False) -> dict[str, str]:
        """Returns labels: ``workload``, the scheduler's name for the job, and for a pod ``pod`` and ``namespace``."""
        paths = [process.source, *job.sources] if process else job.sources
        own = {"pod": process.host} if is_pod and process and process.host else None
        if pod := next(filter(None, map(naming.pod, paths)), own):
            return pod | {"workload": naming.without_role(pod["pod"])}
        # Its environment would say too, but reading that blocks while the process is stuck in the kernel.
        match = _SLURM_CGROUP.search(self._cgroup(process))
        workload = f"slurm-{match[1]}" if match else job.workload
        return {"workload": workload} if workload else {}

    def _cgroup(self, process: Process | None) -> str:
        if not (process and process.liveness and process.liveness.alive):
            return ""
        try:
            return (self._proc / str(process.pid) / "cgroup").read_text(errors="replace")
        except OSError:
            return ""
