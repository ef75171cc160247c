"""What a job is called by its scheduler, and whose it is."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from fabricwatch.state import naming
from fabricwatch.state.job import Job


class Scheduling(NamedTuple):
    workload: str | None = None
    namespace: str | None = None
    user: str | None = None
    pods: Sequence[tuple[str, str]] = ()  # each with its node first

    def pods_on(self, nodes: Collection[str | None]) -> list[str]:
        return sorted({pod for node, pod in self.pods if node in nodes})


UNKNOWN = Scheduling()


def scheduling_of(job: Job) -> Scheduling:
    """Returns what a sidecar found out about the job's processes, or else what its logs and their paths say."""
    placed = [job.placements[host] for host in sorted(job.placements)]
    pod = next(filter(None, map(naming.pod, sorted(job.sources))), {})
    workload = job.workload or naming.without_role(pod.get("pod", "")) or None
    return Scheduling(
        next((each.workload for each in placed if each.workload), workload),
        next((each.namespace for each in placed if each.namespace), pod.get("namespace")),
        next((each.user for each in placed if each.user), None),
        [(each.node or each.host or "", each.pod) for each in placed if each.pod],
    )
