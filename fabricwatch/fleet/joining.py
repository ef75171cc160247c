"""Joins the shares of a job whose logs name no communicator: by their scheduler, or by what a host ran before.

Left apart, each node's share would be a job with a page of its own.
"""

import math

from fabricwatch.fleet.client import Prometheus, any_of
from fabricwatch.fleet.overview import JobView, Overview


class _Candidate:
    """A job, with what would be too slow to work out again for each of thousands of shares."""

    def __init__(self, view: JobView) -> None:
        self.view, self.ranks, self.size = view, view.ranks_seen, view.most("job_world_size") or math.inf
        self.start, self.end = min(view.times("start"), default=0.0), (view.end or (math.inf,))[0]
        # A native sidecar knows its pod's name, and only the scrape knows the namespace.
        names = view.labelled("workload")
        self.workload = (*names, *view.labelled("namespace")) if len(names) == 1 else ()

    def has_room_for(self, share: "_Candidate") -> bool:
        """Says whether a share can be this job's.

        A scheduler's name outlives an attempt, and one sidecar keeps its own jobs apart.
        """
        return (
            max(self.start, share.start) <= min(self.end, share.end)
            and self.ranks + share.ranks <= self.size
            and self.view.parts.keys().isdisjoint(share.view.parts)
        )


def join_nameless(server: Prometheus, overview: Overview) -> None:
    shares = sorted((_Candidate(view) for view in overview.jobs if view.is_nameless), key=lambda c: c.start)
    if not shares:
        return
    jobs = [_Candidate(view) for view in overview.jobs if not view.is_nameless]
    by_host = _earlier_jobs(server, overview.time, jobs, shares)
    by_workload: dict[tuple[str, ...], list[_Candidate]] = {}
    for job in jobs:
        by_workload.setdefault(job.workload, []).append(job)
    for share in shares:
        alike = by_workload.setdefault(share.workload, []) if share.workload else []
        known = {job for host in share.view.labelled("host") for job in by_host.get(host, ())}
        match [job for job in alike or known if job.has_room_for(share)]:
            case [job]:
                job.view.parts |= share.view.parts
                job.ranks += share.ranks
                if job.view.is_nameless:
                    job.view.id = "/".join(reversed(job.workload))
            case _:
                jobs.append(share)
                alike.append(share)
    overview.jobs = sorted((job.view for job in jobs), key=lambda view: view.id)


def _earlier_jobs(
    server: Prometheus, time: float, jobs: list[_Candidate], shares: list[_Candidate]
) -> dict[str, list[_Candidate]]:
    """Returns the jobs that each host ran lately.

    A sidecar that comes back after its logs were rotated no longer knows its job.
    """
    short = {job.view.id: job for job in jobs if job.ranks < job.size and not job.view.end}
    hosts = {host for share in shares for host in share.view.labelled("host")}
    found: dict[str, list[_Candidate]] = {}
    if short and hosts:
        series = f"fabricwatch_job_info{{{any_of('job_id', short)},{any_of('host', hosts)}}}"
        for row in server.instant(f"last_over_time({series}[1d])", time):
            if job := short.get(row.get("job_id") or ""):
                found.setdefault(row.get("host") or "", []).append(job)
    return found
