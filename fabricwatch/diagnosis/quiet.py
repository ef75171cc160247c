"""Decides whether something explains a job's silence, so that it is no stall.

``state.silence`` goes by times alone. The explanations here also need the job's processes or its ranks'
positions, and each has a condition that keeps it from hiding a hang:

- Suspended: all of its processes that are in view are stopped. One stopped among running ones is a fault.
- Saving: a rank writes fast, and no other rank holds the job up. It gets the allowance of an announced save.
- Idle: it is a server with no requests, and its ranks stand level.
- CUDA graphs: only counts of calls show progress, and they stand level. NCCL counts no call that a graph replays,
  so this cannot be told from a hang. After steady calls it is a stall that stays a warning.

The result depends only on the state and the time.
"""

from collections.abc import Callable
from typing import NamedTuple

from fabricwatch.config import StallConfig
from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.standings import named, verb
from fabricwatch.diagnosis.evidence.stored import StoredCase
from fabricwatch.state.job import Job
from fabricwatch.state.silence import Silence, silence_of, silence_under_graphs

GRAPHS = (
    "counts of collectives stand still and level, as they do under CUDA graphs, so a hang would not page: "
    "add the trainer's output"
)
_WORDS = {
    "suspended": "it is suspended: all of its processes on this host are stopped",
    "idle": "it is a server with no requests",
    "working": "a progress bar or a server shows work other than steps",
    "graphs": "its calls may be replayed from CUDA graphs, which NCCL does not count",
}


class Ranks(NamedTuple):
    """What the ranks' positions say about a silence."""

    are_level: bool
    holding_up: frozenset[str]  # the processes that are behind and wait for nobody


def ranks_of(case: Case) -> Ranks:
    roots = case.waits.behind.keys() - case.waits.waiting
    holding_up = frozenset(key for key, process in case.roster.processes.items() if process.who.key in roots)
    return Ranks(not case.ranks_differ, holding_up)


def measure(
    job: Job, now: float, blind_until: float, config: StallConfig, ranks: Callable[[], Ranks]
) -> Silence | None:
    """Measures a job's silence against its limit. ``ranks`` is called only once the limit has passed."""
    progress = job.progress
    if not (silence := silence_of(progress, now, config, blind_until)):
        return None
    if job.is_suspended:
        return silence._replace(overdue_at=None, excuse="suspended")
    if not silence.overdue_at:
        return silence
    if wrote_at := _saving_until(job, silence.since + config.floor / 2, now, ranks):
        deadline = max(
            silence.overdue_at, min(silence.since + config.allowance, wrote_at + config.critical_after)
        )
        return Silence(
            silence.since,
            max(silence.limit, config.allowance),
            deadline if deadline <= now else None,
            "saving",
        )
    if progress.is_idle_server and ranks().are_level:
        return silence._replace(overdue_at=None, excuse="idle")
    if progress.could_run_graphs and ranks().are_level:
        return silence_under_graphs(progress, now, config, blind_until)
    return silence


def _saving_until(job: Job, after: float, now: float, ranks: Callable[[], Ranks]) -> float:
    """Returns the latest time at which a rank that may hold the others up wrote fast. 0 if none did."""
    times = {key: now if p.state == "writing" else p.wrote_at for key, p in job.processes.items()}
    writers = {key: time for key, time in times.items() if time > after}
    if writers and (holding_up := ranks().holding_up):
        writers = {key: time for key, time in writers.items() if key in holding_up}
    return max(writers.values(), default=0.0)


def in_words(case: StoredCase) -> str | None:
    """Says why a running job is silent, if something explains it."""
    job = case.job
    if job.end or (job.stalled_at and job.excuse != "graphs"):
        return None
    if job.excuse != "saving":
        return _WORDS.get(job.excuse or "")
    whom = [
        case.roster.processes[key].who
        for key, process in job.processes.items()
        if process.state == "writing" or process.wrote_at > job.progress.last
    ]
    return (
        f"{named(whom)} {verb(whom, 'is', 'are')} writing fast, and probably saving a checkpoint"
        if whom
        else None
    )
