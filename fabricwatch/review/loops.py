"""Finds attempts that failed in the same way one after the other, with no progress kept between them.

The attempts share a scheduler's id or a file, or each is submitted within 30 minutes of the last one's end.
Failures with no known cause all look alike, so under new ids those must also have the same user, name and
hosts.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise

from fabricwatch.diagnosis.harm import ASSUMED_LOSS
from fabricwatch.review.attempts import Attempt, Finding
from fabricwatch.review.words import without_particulars

LEAST_ATTEMPTS = 3  # of what is called a crash loop
RESUBMITTED_WITHIN = 1800  # seconds

_ATTEMPT = re.compile(r"attempt[_-]?\d+")


def error_of(finding: Finding) -> str:
    """Returns what is the same for all jobs that had this error."""
    words = without_particulars(finding.message or "") if finding.is_generic else ""
    return f"{finding.cause}\n{finding.reason}\n{words}"


def mark_loops(attempts: Sequence[Attempt]) -> None:
    """Sets ``loop`` on each attempt that repeats another, or is repeated."""
    order = sorted(range(len(attempts)), key=lambda at: attempts[at].started_at or 0)
    previous: dict[int, int] = {}
    kinds: list[tuple[Callable[[Attempt], Hashable], Callable[[Attempt, Attempt], bool]]] = [
        (_run_of, _repeats),
        (_submission_of, _is_resubmitted),
    ]
    for key, follows in kinds:
        lines: dict[Hashable, list[int]] = {}
        for at in order:
            lines.setdefault(key(attempts[at]), []).append(at)
        lines.pop(None, None)
        for earlier, later in (pair for line in lines.values() for pair in pairwise(line)):
            if follows(attempts[earlier], attempts[later]):
                previous.setdefault(later, earlier)
    for at in order:
        if at in previous:
            earlier = previous[at]
            known = attempts[earlier].loop
            attempts[at].loop = attempts[earlier].loop = earlier if known is None else known


def _run_of(attempt: Attempt) -> Hashable:
    """Returns what its restarts share: a scheduler's id, or a file."""
    return attempt.workload or _ATTEMPT.sub("", attempt.sources[0])


def _submission_of(attempt: Attempt) -> Hashable:
    """Returns what the same job shares if it is submitted again under a new id, and fails again.

    Failures with no known cause all look alike, and to merge those of different jobs would hide a bad host.
    """
    if not (failure := attempt.failure):
        return None
    if failure.blame != "none":
        is_known = attempt.user and attempt.job_name
        return (attempt.user, attempt.job_name, *attempt.hosts) if is_known else None
    words = without_particulars(failure.message or "") if attempt.user else failure.message
    return (attempt.user, attempt.job_name, attempt.gpus, words) if attempt.user or words else None


def _repeats(earlier: Attempt, later: Attempt) -> bool:
    if not (earlier.failure and later.failure) or error_of(earlier.failure) != error_of(later.failure):
        return False
    # A long run that logs no checkpoint may have saved all the same, unless it began where the other did.
    is_new_work = (
        not later.mentions_saves and later.span > ASSUMED_LOSS and later.first_step != earlier.first_step
    )
    return not later.has_saved and not is_new_work


def _is_resubmitted(earlier: Attempt, later: Attempt) -> bool:
    if not (earlier.ended_at and later.started_at):
        return False
    return 0 <= later.started_at - earlier.ended_at <= RESUBMITTED_WITHIN and _repeats(earlier, later)
