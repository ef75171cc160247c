"""What it cost that a job stopped: the time for which it hung, and the work since its last checkpoint."""

from fabricwatch.diagnosis.evidence.case import STOP_SLACK, Case
from fabricwatch.verdict import Harm

# Seconds of work that a job is taken to lose if its log says nothing of checkpoints. It is the figure of
# "Revisiting Reliability in Large-Scale Machine Learning Research Clusters" (arXiv 2410.21680).
ASSUMED_LOSS = 1800


def harm_of_stop(case: Case, earlier: Harm | None = None) -> Harm | None:
    """Returns None if nothing shows a time. ``earlier`` may hold what the same fault cost as a slowdown."""
    stopped, hang = _stop(case)
    redone, assumed = _redone(case, stopped)
    if not (seconds := slowed_seconds(earlier) + hang + redone):
        return None
    gpus = case.ranks_expected or case.ranks_seen
    return Harm(
        1.0, round(seconds, 3), round(seconds * gpus / 3600, 4), round(hang, 3), round(redone, 3),
        assumed and bool(redone),
    )  # fmt: skip


def slowed_seconds(harm: Harm | None) -> float:
    """Returns the part of a harm that was lost while the job still ran."""
    return round(harm.seconds - harm.hang_seconds - harm.redone_seconds, 2) if harm else 0.0


def _stop(case: Case) -> tuple[float, float]:
    """Returns when the job stopped working, and for how many seconds it held its GPUs after that."""
    course = case.course
    last_work = course.moved and max(course.moved, course.timesheet.resumed_at)
    if course.stalled_at:  # else a server was idle, which is no harm
        last_work = max(last_work, course.served_at)
    end = max([course.ended_at or 0.0, *(wait.at.time for wait in case.timeouts)])
    if not end and course.stalled_at and (course.is_alive or not any(e.is_fatal for e in case.errors)):
        end = course.now
    began = case.began or end
    # A job works on between two of its lines, but no longer than usual.
    stopped = min(max(began, last_work), last_work + STOP_SLACK * course.gap) if last_work else began
    if stopped and (end or not case.timeouts):
        return stopped, max(0.0, (end or began) - stopped)
    return stopped, max((wait.event.waited or 0.0 for wait in case.timeouts), default=0.0)


def _redone(case: Case, stopped: float) -> tuple[float, bool]:
    """Returns the seconds of work that no checkpoint holds, and whether that is assumed. A server redoes none."""
    course, sheet, tally = case.course, case.course.timesheet, case.course.timesheet.main
    if course.served_at or (course.completion and course.reached_last_step and not course.open_save):
        return 0.0, False
    if tally.total:
        since = max(tally.last_at, sheet.resumed_at)
        unlogged = min(max(0.0, stopped - since), STOP_SLACK * course.gap) if tally.last_at else 0.0
        unsaved = max(0.0, tally.total - tally.saved) + unlogged
    else:
        since = (sheet.has_ended_a_save and sheet.resumed_at) or course.first_seen
        unsaved = max(0.0, stopped - since) if since else 0.0
    return (unsaved, False) if sheet.mentions_saves else (min(unsaved, ASSUMED_LOSS), True)
