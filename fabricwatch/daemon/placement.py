"""Tells the engine where a job's processes run, and whose they are.

In a pod NCCL prints the pod's name, while counters and kernel lines carry the node's. Only the sidecar knows
that they are one place. It says so in events, so that a replay of its events joins them too.
"""

import os
import socket
from collections.abc import Iterable, Iterator

from msgspec import structs

from fabricwatch.config import RunConfig
from fabricwatch.daemon.owners import Owners
from fabricwatch.events import Placement, short_host
from fabricwatch.state import naming
from fabricwatch.state.job import Job
from fabricwatch.state.processes import Process


class Placer:
    def __init__(self, run: RunConfig, owners: Owners | None = None) -> None:
        self.own_name = short_host(socket.gethostname())
        self._in_kubernetes = "KUBERNETES_SERVICE_HOST" in os.environ
        # In a pod the sidecar's own name is no node's.
        self._node = short_host(run.host) if run.host else None if self._in_kubernetes else self.own_name
        self._namespace, self._owners = run.namespace, owners or Owners()
        self._looked_at: dict[int, tuple[int, bool, bool]] = {}

    def changes(self, jobs: Iterable[Job], now: float) -> Iterator[Placement]:
        """Yields the placements that are new or have changed. A job that has not changed costs next to nothing."""
        before, self._looked_at = self._looked_at, {}
        for job in jobs:
            shape = self._looked_at[job.key] = len(job.processes), job.is_alive, self._owners.knows(job.key)
            if before.get(job.key) != shape:
                yield from self._changes_of(job, now)

    def _changes_of(self, job: Job, now: float) -> Iterator[Placement]:
        by_host: dict[str, list[Process]] = {}
        for process in job.processes.values():
            if process.host:
                by_host.setdefault(process.host, []).append(process)
        for host, processes in by_host.items():
            blank = Placement(None, host, processes[0].source, 0)
            known = structs.replace(job.placements.get(host, blank), time=None, source=blank.source)
            found = self._in_a_pod(job, blank) or self._outside_pods(job, known, processes)
            if found != known:
                yield structs.replace(found, time=now)

    def _in_a_pod(self, job: Job, blank: Placement) -> Placement | None:
        """Places a name that is a pod's. Logs on a shared disk may be any node's, so that takes a reason."""
        host = blank.host or ""
        if pod := naming.pod(blank.source):
            writers = {p.host for p in job.processes.values() if p.source == blank.source and p.host}
            # A launcher's log holds the output of workers on other nodes.
            is_own = f"{pod['pod']}-".startswith((f"{host}-", f"{host}.")) or (
                writers == {host} and "launcher" not in pod["pod"]
            )
            return structs.replace(
                blank, node=self._node if is_own else None, pod=pod["pod"] if is_own else None,
                namespace=pod["namespace"], workload=naming.without_role(pod["pod"]),
            )  # fmt: skip
        if self._in_kubernetes and host != self._node and (host == self.own_name or len(job.hosts) == 1):
            return structs.replace(
                blank,
                node=self._node,
                pod=host,
                namespace=self._namespace,
                workload=naming.without_role(host),
            )
        return None

    def _outside_pods(self, job: Job, known: Placement, processes: list[Process]) -> Placement:
        """Names the owner of processes that were seen alive. Any other pid may be another host's."""
        node = self._node if known.host == self.own_name != self._node else None
        found = Placement(None, known.host, known.source, 0, node, namespace=self._namespace)
        alive = next((p.pid for p in processes if p.liveness and p.liveness.alive), None)
        if owner := alive and self._owners.of(job.key, alive):
            return structs.replace(found, workload=owner.workload, user=owner.user)
        return found if known.pod else structs.replace(found, workload=known.workload, user=known.user)
