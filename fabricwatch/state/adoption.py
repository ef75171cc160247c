"""Finds the job of a source that names no process: a trainer's log, a rank's stderr, a dump.

Such a source is an orphan. It joins a job that shares its scheduler's id or its name but for the ending. Failing
that, only circumstance ties them, so the nearest path wins among the jobs that nothing tells apart from it.
"""

import os
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from fabricwatch.events import Fault, GroupStatus, Timeout
from fabricwatch.state import naming
from fabricwatch.state.job import Job
from fabricwatch.state.jobs import Jobs

NEIGHBOURS = 32  # jobs tried on each side, in the order of their paths
APART = 60  # seconds between one job's end and another's start
START = 120  # from NCCL's first line to a communicator's
SILENT = 4 * 3600  # longer than any watchdog waits
STEPS_APART = 20  # between two ranks' logs of one job


class Pair(NamedTuple):
    """An orphan and a job near it. Pairs sort with the likeliest first."""

    unrelated_names: bool
    distance: int
    to_orphan: bool
    difference: int
    newest_first: int
    orphan: int

    @property
    def job(self) -> int:
        return -self.newest_first


def _is_orphan(job: Job) -> bool:
    """Says whether it has no communicator that others could share, as when a log was not read from its start."""
    return all(group.identity == "none" for group in job.groups.values())


def _is_starting(job: Job, now: float) -> bool:
    """Says whether its first communicator is about to show where it belongs, which beats any guess."""
    quiet = not (job.groups or job.faults or job.timeouts or job.end)
    return (
        quiet and now - job.last_seen < START and any("bootstrap" in p.facts for p in job.processes.values())
    )


def adopt(jobs: Jobs, now: float, own_errors: Collection[str]) -> None:
    """Merges each orphan into its job. ``own_errors`` names the signatures of what a rank fails of by itself."""
    if not jobs.unadopted:
        return
    settled = [job for job in jobs.active.values() if not _is_starting(job, now)]
    pairs = sorted(_pairs(settled))
    choices = _choices(jobs, pairs)
    jobs.unadopted = len(settled) < len(jobs.active) or None in choices.values()
    merged_into: dict[int, int] = {}
    refused: set[tuple[int, int]] = set()

    def current(key: int) -> Job:
        while key in merged_into:
            key = merged_into[key]
        return jobs.all[key]

    for pair in pairs:
        if choices.get(pair.orphan, pair.job) != pair.job or pair.job in choices:
            continue
        one, other = current(pair.orphan), current(pair.job)
        if one is other or (one.key, other.key) in refused:
            continue
        may_join = (_is_orphan(one) or _is_orphan(other)) and not jobs.are_strangers(one, other)
        if may_join and _could_be_one(one, other, not pair.unrelated_names, own_errors):
            kept = jobs.merge(one, other)
            merged_into[other.key if kept is one else one.key] = kept.key
        else:
            refused.add((one.key, other.key))


def _pairs(jobs: list[Job]) -> Iterator[Pair]:
    if not (orphans := {job.key for job in jobs if _is_orphan(job)}):
        return
    paths = sorted((source, job.key) for job in jobs for source in job.sources)
    for at, (path, key) in enumerate(paths):
        for near, other in paths[max(0, at - NEIGHBOURS) : at + NEIGHBOURS + 1] if key in orphans else ():
            if other != key and near != path and (related := _relation(path, near)) is not False:
                shared = os.path.commonprefix([path, near])  # noqa: RUF071 (similar names count too)
                yield Pair(not related, -shared.count("/"), other in orphans, -len(shared), -other, key)


def _relation(path: str, other: str) -> bool | None:
    """Says whether two names are of one job, or of two. Returns None if they do not show."""
    if naming.attempt(path) != naming.attempt(other):
        return False
    numbers = naming.job_number(path), naming.job_number(other)
    if numbers[0] and numbers[1] and (numbers[0] != numbers[1] or naming.is_distinctive(numbers[0])):
        return numbers[0] == numbers[1]
    return naming.stem(path) == naming.stem(other) or None


def _choices(jobs: Jobs, pairs: list[Pair]) -> dict[int, int | None]:
    """Picks the one job that a trainer's log can join, where it is equally near to jobs that run side by side.

    The wrong job's steps or bars would hide a hang. So a log joins none until only one job has kept pace with it.
    """
    nearest: dict[int, tuple[tuple[int, int], dict[str, Job]]] = {}
    for pair in pairs:
        log, job = jobs.all[pair.orphan], jobs.all[pair.job]
        shows_work = log.progress.last or log.progress.activity.moved_at
        if not pair.to_orphan and not log.processes and shows_work and job.spans_nodes:
            distance, near = nearest.setdefault(log.key, ((pair.distance, pair.difference), {}))
            if distance == (pair.distance, pair.difference):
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


def _could_be_one(one: Job, other: Job, has_related_name: bool, own_errors: Collection[str]) -> bool:
    if one.sources.keys() & other.sources.keys():
        return False  # they are attempts in one stream
    if _run_apart(one, other, has_related_name) or _run_apart(other, one, has_related_name):
        return False
    if has_related_name:
        return True
    if one.workload and other.workload and one.workload != other.workload:
        return False
    differences: list[Callable[[Job, Job], bool]] = [
        _have_other_shapes,
        _have_other_hosts,
        _have_other_steps,
        _report_one_rank_twice,
        _time_one_rank_twice,
    ]
    if any(differ(one, other) for differ in differences):
        return False
    return not (_is_orphan(one) and _is_orphan(other) and _tell_other_stories(one, other, own_errors))


def _run_apart(early: Job, late: Job, has_related_name: bool) -> bool:
    """Says whether one began after the other was over.

    A job's two streams can have stamps in different zones, and a script's "completed" may have a wrong one."""
    if not late.first_seen:
        return False
    has_ended = early.end and early.end.time and not (has_related_name or late.timeouts)
    if has_ended and early.end and late.first_seen > max(early.end.time, early.last_active) + APART:
        return True
    return bool(early.last_active) and late.first_seen > early.last_active + SILENT and not has_related_name


def _have_other_shapes(one: Job, other: Job) -> bool:
    """Says whether both make calls, in other folders and in communicators of other sizes."""
    if not all(any(group.members for group in job.groups.values()) for job in (one, other)):
        return False
    folders = [{os.path.dirname(source) for source in job.sources} for job in (one, other)]
    sizes = [{group.nranks for group in job.groups.values()} for job in (one, other)]
    return folders[0].isdisjoint(folders[1]) and sizes[0].isdisjoint(sizes[1])


def _have_other_hosts(one: Job, other: Job) -> bool:
    """Says whether they share no host, although a stream that gathers several hosts' lines is a launcher's.

    Two such streams are two jobs. One is enough where the NCCL versions differ too, since joining them by a
    guess would accuse a sound host of running the wrong version.
    """
    if not one.hosts.isdisjoint(other.hosts):
        return False
    writers = (
        {(p.source, p.host) for p in job.processes.values() if p.pid and p.host} for job in (one, other)
    )
    gathers = [len(pairs) > len({source for source, _ in pairs}) for pairs in writers]
    return all(gathers) or (any(gathers) and _have_other_versions(one, other))


def _have_other_versions(one: Job, other: Job) -> bool:
    mine, theirs = (
        {p.facts["version"].value for p in job.processes.values() if "version" in p.facts}
        for job in (one, other)
    )
    return bool(mine and theirs) and mine.isdisjoint(theirs)


def _have_other_steps(one: Job, other: Job) -> bool:
    mine, theirs = one.progress.last_step, other.progress.last_step
    if not mine or not theirs:
        return False
    apart = abs(mine.time - theirs.time) if mine.time and theirs.time else 0
    is_level = abs((mine.step or 0) - (theirs.step or 0)) <= STEPS_APART and apart <= one.few_steps / 2
    return mine.trainer != theirs.trainer or not is_level


def _report_one_rank_twice(one: Job, other: Job) -> bool:
    """Says whether both have a timeout or a dump of one rank. The same line twice is only a copy."""
    small, large = sorted((one, other), key=lambda job: len(job.timeouts) + len(job.statuses))
    for key, line in small.timeouts.items():
        event, twin = line.event, large.timeouts.get(key, line).event
        if (
            isinstance(event, Timeout)
            and isinstance(twin, Timeout)
            and event.rank is not None
            and event.text != twin.text
        ):
            return True
    return any(
        key in large.statuses and isinstance(line.event, GroupStatus) and line.event.calls is not None
        for key, line in small.statuses.items()
    )


def _time_one_rank_twice(one: Job, other: Job) -> bool:
    """Says whether both have a trace or a dump of one rank. Those of one job were joined as they were read."""
    twins = one.ranked.processes.keys() & other.ranked.processes.keys()
    return bool(twins) and all(
        any(group.nranks for group in job.ranked.groups.values()) for job in (one, other)
    )


def _tell_other_stories(one: Job, other: Job, own_errors: Collection[str]) -> bool:
    """Says whether two logs each tell of an end of their own, and are not named as the parts of one job."""
    errors = [
        {
            (line.event.rank, line.event.text)
            for line in job.faults.values()
            if isinstance(line.event, Fault) and line.event.name in own_errors
        }
        for job in (one, other)
    ]
    ranks = [{rank for rank, _ in own} - {None} for own in errors]
    if errors[0] & errors[1] and ranks[0] & ranks[1]:
        return False  # one repeats the other
    has_trouble = [
        bool(own or job.timeouts or "failed" in job.outcomes)
        for own, job in zip(errors, (one, other), strict=True)
    ]
    is_fine = [bool(job.end) and not trouble for job, trouble in zip((one, other), has_trouble, strict=True)]
    if ranks[0] & ranks[1]:
        return True
    if naming.are_parts(min(one.sources), min(other.sources)):
        return False
    both_failed = all(errors) or all("failed" in job.outcomes for job in (one, other))
    return both_failed or (any(is_fine) and any(has_trouble))
