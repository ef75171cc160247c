"""A pause storm that has stopped the job. It stops transfers as a dead link does, until their retries run out."""

from collections.abc import Iterator

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.moments import Moment
from fabricwatch.diagnosis.hypothesis import Ground, Hypothesis
from fabricwatch.diagnosis.storms import as_hypothesis

SAMPLING_DELAY = 60  # seconds by which counters can show its start late


def propose(case: Case) -> Iterator[Hypothesis]:
    if (storm := case.storm) and storm.culprit:
        found = as_hypothesis(storm, "the job has stopped")
        # A job can limp through a storm for long, so one that began earlier stopped it no sooner than it stopped.
        began = max(storm.started_at or 0, case.stop.time)
        found.ground, found.onset = Ground.STORM, case.onset(Moment(began), SAMPLING_DELAY)
        yield found
