"""The ranks that the others wait for, for a live view. Only an incident names a culprit."""

from collections.abc import Sequence

from fabricwatch.alerting.latency import Late
from fabricwatch.diagnosis.case import Case
from fabricwatch.diagnosis.waits import Waits
from fabricwatch.verdict import MAX_LAGGARDS, Laggard


def laggards(case: Case, late: Sequence[Late]) -> list[Laggard]:
    job, found = case.job, []
    if job.end:
        return []
    # Ranks are read at different moments, so counts mean nothing until all have stopped.
    if job.stalled_at or case.timeouts:
        waits = Waits(case)
        proved, doubtful = waits.roots()
        for key, lag in (proved | doubtful).items():
            doubt = "; it may wait for a rank out of view" * (key in doubtful)
            who = waits.whom[key]
            found.append(Laggard(who.rank, who.host, "behind", lag.description + doubt))
        return found[:MAX_LAGGARDS]
    for finding in sorted(late, key=lambda finding: -finding.share)[:MAX_LAGGARDS]:
        if process := job.processes.get(finding.process.partition("/")[0]):
            text = f"arrives {finding.seconds * 1000:,.1f} ms after its peers in {finding.series.first.op}"
            text += (
                f", costing {finding.share:.0%} of a step" if finding.proved else "; it may wait elsewhere"
            )
            found.append(Laggard(job.rank_of(process), process.host, "late", text))
    return found
