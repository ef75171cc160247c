"""A process that is gone without a word, while the others are still there."""

from collections.abc import Iterator

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.moments import Moment
from fabricwatch.diagnosis.evidence.quotes import Quotable, quote
from fabricwatch.diagnosis.evidence.roster import Who, suspects
from fabricwatch.diagnosis.evidence.standings import named, verb
from fabricwatch.diagnosis.hypothesis import Ground, Hypothesis
from fabricwatch.events import GroupStatus

TOGETHER = 1  # seconds; a process that goes later than that was stopped by its launcher
NEXT_STEP = "Read the end of that rank's output, and look for oom-kill or Xid lines in its host's kernel log."


def propose(case: Case) -> Iterator[Hypothesis]:
    gone, went_at = _seen_to_go(case)
    # RAS cannot tell a process that is gone from one that is stopped, but its own host can.
    stopped = {
        p.who.key for p in case.roster.processes.values() if p.liveness and p.liveness.state == "stopped"
    }
    for lockstep in case.reported_positions:
        dead = (p for p in lockstep.positions if p.health == "dead" and p.who.key not in stopped)
        gone |= {p.who: p.shown_by for p in dead if p.shown_by}
    # A rank's own error says more than that it is gone.
    spoke = {error.who.key for error in case.with_role("setup", "crash", "exception") if error.is_fatal}
    whom = list({who.key: who for who in gone}.values())
    if whom and not spoke & {who.key for who in whom}:
        what = "gone or stopped" if all(isinstance(proof, GroupStatus) for proof in gone.values()) else "gone"
        summary = f"{named(whom)} {verb(whom, 'is', 'are')} {what}, and the other ranks are waiting"
        yield Hypothesis(
            "rank_crashed", "proved", summary, [quote(proof) for proof in gone.values()][:3], Ground.FATAL_ERROR,
            Moment(went_at), "process_gone", suspects(whom), next_step=NEXT_STEP, whom=whom,
        )  # fmt: skip


def _seen_to_go(case: Case) -> tuple[dict[Who, Quotable], float]:
    """Returns the first processes whose pids went away during a stall, and when."""
    course = case.course
    if course.ends or not course.stalled_at or case.timeouts:
        return {}, 0.0
    processes = case.roster.processes.values()
    gone = {p.who: p.liveness for p in processes if p.liveness and not p.liveness.alive}
    first = min((event.time or 0 for event in gone.values()), default=0.0)
    return {who: event for who, event in gone.items() if (event.time or 0) <= first + TOGETHER}, first
