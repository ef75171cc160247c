"""Divides one attempt's time among the parts of goodput, and charges what was lost to its causes."""

from collections.abc import Iterator

from msgspec import structs

from fabricwatch.diagnosis.harm import ASSUMED_LOSS
from fabricwatch.review.attempts import Attempt, Finding
from fabricwatch.review.document import Split


def is_cut_short(attempt: Attempt) -> bool:
    """Says whether it ended with work that has to be done again. Of a cancelled job, only logged steps count."""
    is_cancelled = attempt.state == "cancelled" and attempt.worked > 0
    return not attempt.is_finished and (attempt.failure is not None or is_cancelled)


def is_assumed(attempt: Attempt) -> bool:
    return is_cut_short(attempt) and not attempt.mentions_saves


def split(attempt: Attempt) -> Split:
    """Returns its seconds. The parts never add up to more than the job lasted."""
    redone = attempt.unsaved if is_cut_short(attempt) else 0.0
    if is_assumed(attempt) and not attempt.worked:
        redone = max(redone, min(attempt.span - attempt.hang, ASSUMED_LOSS))
    slowdown = sum(finding.seconds for finding in filter(None, (attempt.failure, *attempt.others)))
    # The longest spikes were never counted as work, so they are not taken from it again.
    spikes = min(
        attempt.outliers, sum(each.seconds for each in attempt.others if each.reason == "step_spikes")
    )
    # With no checkpoint line, nothing shows that the earlier work was kept.
    kept = 0.0 if is_assumed(attempt) else max(0.0, attempt.worked + spikes - redone - slowdown)
    parts = {
        "hang": attempt.hang, "redone": redone, "startup": attempt.startup or 0.0, "saves": attempt.saves,
        "evaluation": attempt.evaluation, "slowdown": slowdown, "productive": kept,
    }  # fmt: skip
    # A log with few stamps or none can still state how long its steps and its wait took.
    left = attempt.span if attempt.is_timed else max(attempt.span, sum(parts.values()), attempt.worked)
    for name, seconds in parts.items():
        parts[name] = max(0.0, min(seconds, left))
        left -= parts[name]
    return Split(**parts, unexplained=left)


def charges(attempt: Attempt, seconds: Split) -> Iterator[Finding]:
    """Yields each of its findings with the seconds that it cost, the one that ended it first."""
    claimed = sum(finding.seconds for finding in filter(None, (attempt.failure, *attempt.others)))
    scale, stop = seconds.slowdown / claimed if claimed else 0.0, seconds.hang + seconds.redone
    if ending := attempt.failure or (_cancellation(attempt) if stop else None):
        yield structs.replace(ending, seconds=stop + scale * ending.seconds)
    for finding in attempt.others:
        yield structs.replace(finding, seconds=scale * finding.seconds)


def _cancellation(attempt: Attempt) -> Finding:
    summary = (
        f"the job was ended by {attempt.end_reason or 'a cancellation'}, with work that it had not saved"
    )
    if attempt.hit_time_limit:
        advice = "Save before the limit: sbatch --signal tells the job that it is near."
        return Finding("cancelled", "time_limit", "job", "requeue", summary, advice)
    if "preempt" in (attempt.end_reason or ""):
        advice = "Give preempted jobs the time to save, and have them save on the signal."
        return Finding("cancelled", "preempted", "operator", "requeue", summary, advice)
    return Finding("cancelled", "cancelled", "job", "investigate", summary, "Save a job before stopping it.")
