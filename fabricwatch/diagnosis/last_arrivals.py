"""The ranks that came last to more calls than chance explains. In a few steps that is a lead, and no proof."""

from fabricwatch.state.job import Job
from fabricwatch.verdict import MAX_LAGGARDS, Laggard

DEVIATIONS = 3
LEAST_TIMES = 3


def often_last(job: Job) -> list[Laggard]:
    found = []
    for name, tally in sorted(job.ranked.arrivals.items(), key=lambda entry: -entry[1].seconds):
        deviation = (tally.by_chance * (1 - tally.by_chance / tally.calls)) ** 0.5
        if tally.times >= max(LEAST_TIMES, tally.by_chance + DEVIATIONS * deviation):
            process = job.timed(name)
            summary = (
                f"arrives last at {tally.times:,} of {tally.calls:,} collectives, and holds up all the others for "
                f"{tally.seconds * 1000:,.2f} ms in all; it may wait elsewhere"
            )
            found.append(Laggard(process.rank, process.host, "late", summary))
    return found[:MAX_LAGGARDS]
