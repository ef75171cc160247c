"""Decides whether a job has failed or stopped, and how severe that is. The judge decides why.

A job has failed once it shows a symptom: something that a running job never shows. Silence is no symptom. A
stall is an incident at once, but as a warning, until it is proved or has lasted while the job is known to be there.
"""

from collections.abc import Sequence
from enum import Enum, auto

from fabricwatch.causes import CAUSES
from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.errors import Error
from fabricwatch.diagnosis.evidence.moments import CLOCK_SKEW, earlier_by_time
from fabricwatch.diagnosis.evidence.positions import Lockstep
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.diagnosis.evidence.standings import standings
from fabricwatch.diagnosis.hypothesis import Ground, Hypothesis, detectors
from fabricwatch.diagnosis.judge import judge
from fabricwatch.events import Gpu, Severity
from fabricwatch.verdict import Incident, Suspects

BUSY = 0.9  # a GPU's utilisation while it spins in a collective
PATIENCE = 10  # the most seconds that a job gets to outlive a fatal error


class Symptom(Enum):
    LAUNCHER_SAYS_SO = auto()
    RANKS_GAVE_UP = auto()
    RANKS_DISAGREE = auto()
    POSITIONS_ARE_FROZEN = auto()
    FATAL_ERROR = auto()
    OUT_OF_TIME_WHILE_STUCK = auto()


def symptom(case: Case, settled_before: float) -> Symptom | None:
    """Returns what shows that the job has failed. Errors after ``settled_before`` may yet be outlived."""
    course = case.course
    if course.failure_report:
        return Symptom.LAUNCHER_SAYS_SO
    if case.giving_up:
        return Symptom.RANKS_GAVE_UP
    if case.with_role("mismatch", "absent"):
        return Symptom.RANKS_DISAGREE
    if any(_is_frozen(lockstep, bool(course.ends)) for lockstep in case.reported_positions):
        return Symptom.POSITIONS_ARE_FROZEN
    settled = (e for e in _fatal_errors(case) if course.ends or max(e.at.time, e.read_at) < settled_before)
    if any(settled):
        return Symptom.FATAL_ERROR
    if course.hit_time_limit and (_never_formed(case) or (course.completion and course.open_save)):
        return Symptom.OUT_OF_TIME_WHILE_STUCK
    return None


def _is_frozen(lockstep: Lockstep, has_ended: bool) -> bool:
    """Says whether ranks are shown to have stopped with a call unfinished. Ranks that leave go silent too."""
    if not has_ended and any(position.health == "dead" for position in lockstep.positions):
        return True
    still = [position for position in lockstep.positions if position.still]
    if any(p.waiting or (p.health == "silent" and not has_ended) for p in still):
        return True
    return len({(p.queued, frozenset((p.tally or {}).items())) for p in still if p.queued is not None}) > 1


def _fatal_errors(case: Case) -> list[Error]:
    completed = case.course.completion
    # A kernel's line with no time may be from any day, so it fails no job that is seen to run.
    of_gpus = [
        error
        for error, _ in case.failed_gpus()
        if error.at.time or not (case.course.moved or completed)
        if not (completed and (case.course.reached_last_step or earlier_by_time(completed.at, error.at)))
    ]
    return [error for error in (*case.errors, *of_gpus) if error.is_fatal]


def _never_formed(case: Case) -> bool:
    callers = [caller for comm in case.communicators.values() for caller in comm.callers.values()]
    return bool(callers) and all(caller.starting for caller in callers)


def busy_gpus(case: Case) -> list[Gpu]:
    """Returns the GPUs that have been fully busy since the last progress, if most of them have."""
    gpus = filter(None, map(case.gpu_of, case.roster.processes.values()))
    fresh = [gpu for gpu in gpus if (gpu.observed or gpu.time or 0) > case.course.moved + CLOCK_SKEW]
    busy = [gpu for gpu in fresh if (gpu.utilisation or 0) >= BUSY]
    return busy if 2 * len(busy) >= len(fresh) else []


def failures(case: Case, settled_before: float, earlier: Sequence[Incident] = ()) -> list[Incident]:
    """Returns the incidents that stopped the job, the main one first. ``earlier`` is the previous answer."""
    course, shown = case.course, symptom(case, settled_before)
    if not shown and not course.stalled_at and not _ends_with_a_known_error(case):
        return []
    if not shown and course.completion and (course.reached_last_step or not case.ranks_differ):
        return []
    proposed = (found for propose in detectors("fabricwatch.diagnosis.stopped") for found in propose(case))
    winners = judge(case, proposed)
    had_paged = any(incident.severity == "critical" for incident in earlier)
    if not shown and _is_wrapping_up(case, winners[0]):
        return list(earlier) if had_paged else []
    busy = busy_gpus(case) if course.stalled_at and not course.ends else []
    severity = "critical" if shown or had_paged else _severity_of_stall(case, winners[0], bool(busy))
    incidents = [_incident(case, winner, severity) for winner in winners]
    if busy:
        least = min(gpu.utilisation or 0 for gpu in busy)
        incidents[0].summary += f"; {len(busy)} GPUs are {least:.0%} busy with no progress"
        incidents[0].evidence = [*incidents[0].evidence, quote(busy[0], "busy waiting")]
    return incidents


def _ends_with_a_known_error(case: Case) -> bool:
    """Says whether a file stops at an error that a job might have survived, as a pasted excerpt does."""
    known = [error for error in case.with_role("setup", "crash") if error.is_own]
    known += case.with_role("link_down", "connect")
    if not (case.course.has_steps or case.course.started):
        known += [error for error in case.errors if error.signature.secondhand]  # too early to be a shutdown
    return not case.course.ends and any(error.is_last and not error.steps_since for error in known)


def _is_final(winner: Hypothesis) -> bool:
    return CAUSES[winner.cause].is_final and winner.confidence == "proved"


def _is_wrapping_up(case: Case, winner: Hypothesis) -> bool:
    """Says whether a silence was only the job's ending.

    A job is silent before it ends too, so silence with no culprit is an incident only if it was cancelled for it.
    """
    course = case.course
    was_left_hanging = course.outcome == "cancelled" and course.has_been_silent_long(case.config.stall)
    return bool(course.ends) and not (winner.culprit or _is_final(winner) or was_left_hanging)


def _severity_of_stall(case: Case, winner: Hypothesis, gpus_are_busy: bool) -> Severity:
    is_still_there = case.course.is_alive or gpus_are_busy or bool(case.waits.behind)
    has_lasted = case.course.has_been_silent_long(case.config.stall)
    return "critical" if _is_final(winner) or (is_still_there and has_lasted) else "warning"


def _incident(case: Case, winner: Hypothesis, severity: Severity) -> Incident:
    incident = winner.incident()
    incident.severity, incident.started_at = severity, case.began
    if not incident.victims and winner.ground not in (Ground.SETUP_ERROR, Ground.SETTINGS):
        ranks = {key for key in case.gave_up if isinstance(key, int)} | case.roster.by_rank.keys()
        ranks -= {*incident.culprit.ranks, *(rank for lead in incident.leads for rank in lead.ranks)}
        if winner.ground == Ground.FATAL_ERROR and not incident.culprit.ranks:
            # Any rank may be the one that died, unless it is on another host or lived to time out.
            hosts = {None, *incident.culprit.hosts} if incident.culprit else None
            elsewhere = {
                rank for rank in ranks if hosts and case.roster.of_rank(rank, None).host not in hosts
            }
            ranks &= elsewhere | case.gave_up
        incident.victims = Suspects(sorted(ranks))
    if not incident.culprit and winner.ground > Ground.SETTINGS:
        incident.positions = standings(case.positions)
    return incident
