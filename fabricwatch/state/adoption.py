"""Finds the job of a source that names no process: a trainer's log, a rank's stderr, a dump.

Nothing but circumstance ties them, so the nearest path wins among the jobs that it could be part of.
"""

import os
import re

from fabricwatch.events import GroupStatus, Timeout
from fabricwatch.state.job import Job
from fabricwatch.state.jobs import Jobs

NEIGHBOURS = 32  # jobs tried on each side, in the order of their paths
APART = 60  # seconds between one job's end and another's start
START = 120  # from NCCL's first line to a communicator's
SILENT = 4 * 3600  # longer than any watchdog waits

Pair = tuple[int, bool, int, int, int]  # an orphan and a job, in an order that puts the likeliest first

_ATTEMPT = re.compile(r"attempt[_-]?(\d+)")


def _is_orphan(job: Job) -> bool:
    """A log that was not read from its start names processes, but no communicator that they share."""
    return all(group.identity == "none" for group in job.groups.values())


def _is_starting(job: Job, now: float) -> bool:
    """Its first communicator is about to show where it belongs, which beats any guess."""
    quiet = not (job.groups or job.faults or job.timeouts or job.end)
    return (
        quiet and now - job.last_seen < START and any("bootstrap" in p.facts for p in job.processes.values())
    )


def adopt(jobs: Jobs, now: float) -> None:
    if not jobs.unadopted:
        return
    settled = [job for job in jobs.all.values() if not _is_starting(job, now)]
    jobs.unadopted = len(settled) < len(jobs.all)
    paths = sorted((source, job.key) for job in settled for source in job.sources)
    orphans = {job.key for job in settled if _is_orphan(job)}
    pairs: list[Pair] = []
    for at, (path, key) in enumerate(paths):
        if key in orphans:
            for near, other_key in paths[max(0, at - NEIGHBOURS) : at + NEIGHBOURS + 1]:
                if other_key != key and near != path:
                    shared = os.path.commonprefix([path, near])  # noqa: RUF071 (similar names count too)
                    if _ATTEMPT.findall(path) == _ATTEMPT.findall(near) or "attempt" not in path + near:
                        newest = -other_key
                        pairs.append((-shared.count("/"), other_key in orphans, -len(shared), newest, key))
    merged_into: dict[int, int] = {}
    refused: set[tuple[int, int]] = set()

    def current(key: int) -> Job:
        while key in merged_into:
            key = merged_into[key]
        return jobs.all[key]

    pairs.sort()
    choices = _choices(jobs, pairs)
    jobs.unadopted |= None in choices.values()
    for *_, other_key, key in pairs:
        if choices.get(key, -other_key) != -other_key or -other_key in choices:
            continue
        one, other = current(key), current(-other_key)
        if one is other or (one.key, other.key) in refused:
            continue
        if (_is_orphan(one) or _is_orphan(other)) and _could_be_one(one, other):
            kept = jobs.merge(one, other)
            merged_into[other.key if kept is one else one.key] = kept.key
        else:
            refused.add((one.key, other.key))


def _choices(jobs: Jobs, pairs: list[Pair]) -> dict[int, int | None]:
    """For trainers' logs that are equally near to jobs running side by side, the one job that each can join.

    The wrong job's steps would hide a hang. So a log joins none until only one job has kept pace with it.
    """
    nearest: dict[int, tuple[tuple[int, int], dict[str, Job]]] = {}
    for depth, to_orphan, length, other_key, key in pairs:
        log, job = jobs.all[key], jobs.all[-other_key]
        if not to_orphan and not log.processes and log.progress.last and job.spans_nodes:
            distance, near = nearest.setdefault(key, ((depth, length), {}))
            if distance == (depth, length):
                near[job.id] = job
    choices: dict[int, int | None] = {}
    for key, (_, near) in nearest.items():
        log = jobs.all[key]
        running = [job for job in near.values() if job.progress.last > log.first_seen - APART]
        if len(running) > 1:
            in_step = [
                job.key for job in running if abs(job.progress.last - log.progress.last) <= log.few_steps
            ]
            choices[key] = in_step[0] if len(in_step) == 1 else None
    return choices


def _could_be_one(one: Job, other: Job) -> bool:
    if one.sources.keys() & other.sources.keys():
        return False  # attempts in one stream
    callers = [any(group.members for group in job.groups.values()) for job in (one, other)]
    if all(callers) and _folders(one).isdisjoint(_folders(other)) and _sizes(one).isdisjoint(_sizes(other)):
        return False
    for early, late in ((one, other), (other, one)):
        ended = early.end.time if early.end else 0
        if late.first_seen and ended and late.first_seen > max(ended, early.last_active) + APART:
            return False
        if late.first_seen and early.last_active and late.first_seen > early.last_active + SILENT:
            return False
    if {one.outcome, other.outcome} == {"completed", "failed"}:
        return False
    for done, stuck in ((one, other), (other, one)):
        if done.outcome == "completed" and stuck.timeouts and not _same_stem(done, stuck):
            return False
    steps = one.progress.last_step, other.progress.last_step
    if steps[0] and steps[1]:
        alike = (
            steps[0].trainer == steps[1].trainer and abs((steps[0].step or 0) - (steps[1].step or 0)) <= 20
        )
        apart = abs(steps[0].time - steps[1].time) if steps[0].time and steps[1].time else 0
        if not ((alike and apart <= one.few_steps / 2) or _same_stem(one, other)):
            return False
    small, large = sorted((one, other), key=lambda job: len(job.timeouts) + len(job.statuses))
    for key, noted in small.timeouts.items():
        if key in large.timeouts and isinstance(noted.event, Timeout) and noted.event.rank is not None:
            return False
    return not any(
        key in large.statuses and isinstance(noted.event, GroupStatus) and noted.event.origin == "dump"
        for key, noted in small.statuses.items()
    )


def _folders(job: Job) -> set[str]:
    return {os.path.dirname(source) for source in job.sources}


def _sizes(job: Job) -> set[int]:
    return {group.nranks for group in job.groups.values()}


def _same_stem(one: Job, other: Job) -> bool:
    """Such as job.out and job.err."""

    def stems(job: Job) -> set[str]:
        return {re.sub(r"(?:std)?(?:out|err)(?:\.\w+)*$", "", source) for source in job.sources}

    return not stems(one).isdisjoint(stems(other))
