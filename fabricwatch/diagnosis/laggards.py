"""The ranks that the others wait for, for a live view. Only an incident names a culprit."""

from collections.abc import Sequence

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.lateness import Late
from fabricwatch.diagnosis.evidence.standings import describe_lag
from fabricwatch.verdict import MAX_LAGGARDS, Laggard


def laggards(case: Case, late: Sequence[Late]) -> list[Laggard]:
    if case.course.ends:
        return []
    # Ranks are read at different moments, so counts mean nothing until all have stopped.
    if case.course.stalled_at or case.timeouts:
        return _behind(case)[:MAX_LAGGARDS]
    found = []
    for finding in sorted(late, key=lambda finding: -finding.share)[:MAX_LAGGARDS]:
        who = case.roster.of_timed(finding.process).who
        text = f"arrives {finding.seconds * 1000:,.1f} ms after its peers in {finding.series.op}"
        text += (
            f", costing up to {finding.share:.0%} of a step" if finding.proved else "; it may wait elsewhere"
        )
        found.append(Laggard(who.rank, who.host, "late", text))
    return found


def _behind(case: Case) -> list[Laggard]:
    waits = case.waits
    return [
        Laggard(
            lag.who.rank, lag.who.host, "behind",
            describe_lag(lag) + ("; it may wait for a rank out of view" if key in waits.doubtful else ""),
        )
        for key, lag in (waits.proved | waits.likely | waits.doubtful).items()
    ]  # fmt: skip
