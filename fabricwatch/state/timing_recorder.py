"""Applies timing records to the state.

A job can write a hundred thousand a second, and a function call costs a tenth of what a record may. So one loop
does all that each record needs. What is needed once a call, a beat of progress or a round is done elsewhere.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Protocol

from fabricwatch import events as e
from fabricwatch.config import Config
from fabricwatch.state import ranked
from fabricwatch.state.job import Job
from fabricwatch.state.jobs import Jobs
from fabricwatch.state.latency import Destination, count_out_of_turn
from fabricwatch.state.processes import Process
from fabricwatch.state.progress import RESOLUTION
from fabricwatch.state.series import Join, Lookup, Series
from fabricwatch.state.state import State

MAX_FLAGGED = 10_000
MAX_DESTINATIONS = 65_536
CLOCK_SET_BACK = 900  # seconds; a record that much older than its round starts a new one


class Moved(Protocol):
    """Records a job's progress, and returns the time of the signal's latest beat."""

    def __call__(self, job: Job, signal: str, time: float, op: str, size: int) -> float: ...


class TimingRecorder:
    def __init__(self, state: State, jobs: Jobs, config: Config, moved: Moved) -> None:
        self._state, self._jobs, self._config, self._moved = state, jobs, config.latency, moved
        self.lookup: Lookup | None = None
        self.flagged: list[e.Event] = []

    def record(self, first: e.Timing, events: Iterator[e.Event]) -> e.Event | None:  # noqa: C901
        """Records ``first``, and the timings that follow it. Returns the first other event, if there is one."""
        find, timing, p2p_timing = self._jobs.destinations.get, e.Timing, e.P2pTiming
        # Between these stamps, a record of this job that was read at this moment needs no beat and no new round.
        job, observed, earliest, latest = None, None, 0.0, 0.0
        count = handovers = logged = 0
        other: e.Event | None = None
        for event in chain((first,), events):
            if type(event) is timing:
                count += 1
            elif type(event) is p2p_timing:
                handovers += 1
            elif type(event) is e.CallTiming:
                logged += 1
            else:
                other = event
                break
            key = (
                event.source,
                event.pid,
                event.comm_id,
                event.op,
                event.bytes,
                event.peer,
                event.comm_rank,
                event.clock,
            )
            owner, process, destination = find(key) or self._destination(event, key)
            event.rank = None if process.several_ranks else process.rank
            stamp = event.time or 0.0
            if stamp >= latest or stamp < earliest or owner is not job or event.observed != observed:
                if not (stamp := stamp or event.observed or 0.0):
                    job = None
                    continue
                job, observed = owner, event.observed
                earliest, latest = self._keep_time(job, event, stamp)
                _, _, destination = find(key) or self._destination(event, key)
            totals, series, duration = destination.totals, destination.series, event.duration
            if series is None:
                self._state.timings_dropped += not destination.add_alone(duration)
                continue
            if (number := event.seq) - totals.seq == 1:
                totals.seq = number
                totals.seconds += duration
                totals.calls += 1
                totals.bytes += event.bytes
            else:
                number = count_out_of_turn(totals, series, event)
            series.latest[rank := event.comm_rank] = event
            if (join := series.joining.get(number)) is None:
                join = owner.latency.open(series, destination.counter, number, event, stamp)
            elif duration > join.longest:
                join.longest = duration
            elif duration < join.fastest.duration:
                join.fastest = event
            join.durations[rank] = duration
            join.ranks = ranks = join.ranks + 1
            if ranks >= series.awaited and series.finish(number, self._config):
                self._flag(owner, series, join, event)
        seen = self._state.seen
        for kind, total in ("timing", count), ("p2p_timing", handovers), ("call_timing", logged):
            if total:
                seen[kind] = seen.get(kind, 0) + total
        return other

    def _keep_time(self, job: Job, event: e.Timing, stamp: float) -> tuple[float, float]:
        """Notes the job's progress, and closes its round if that is due. Returns the stamps between which neither is."""
        # A record that comes out of order still shows that the job is moving now.
        time, is_by_rank = event.observed or max(stamp, self._state.now), event.clock in e.BY_RANK
        if is_by_rank:
            ranked.record_timing(self._jobs, job, event, time)
        else:
            beat = self._moved(job, "timing", time, event.op, event.bytes)
        # Rounds follow the records' own time, which is steadier than when a batch of them is read.
        latency = job.latency
        if not -CLOCK_SET_BACK <= stamp - latency.round_started < latency.round_length:
            if latency.close_round(stamp, job.ranked.step or job.progress.step_seconds, self._config):
                self._jobs.destinations.clear()
            if latency.skew_share is not None and job.progress.steps_since_pause > 1:
                job.drift.add_skew(latency.skew_share)
        if is_by_rank:
            return 0.0, 0.0  # each of these must come here
        end = latency.round_started + latency.round_length
        return latency.round_started - CLOCK_SET_BACK, end if event.observed else min(end, beat + RESOLUTION)

    def _flag(self, job: Job, series: Series, join: Join, last: e.Timing) -> None:
        job.latency.slow += 1
        if len(self.flagged) >= MAX_FLAGGED:
            self._state.timings_dropped += 1
            return
        best = join.fastest
        self.flagged.append(
            e.SlowCollective(
                last.time, best.host, best.source, best.line,
                best.comm_id, best.op, best.seq, best.bytes, best.duration, series.baseline or 0.0,
            )
        )  # fmt: skip

    def _destination(self, event: e.Timing, key: tuple[object, ...]) -> tuple[Job, Process, Destination]:
        job, process, who = (
            ranked.place(self._jobs, event) if event.clock in e.BY_RANK else self._place(event)
        )
        found = job, process, job.latency.destination(event, who, self.lookup)
        if len(self._jobs.destinations) >= MAX_DESTINATIONS:
            self._jobs.destinations.clear()
        self._jobs.destinations[key] = found
        return found

    def _place(self, event: e.Timing) -> tuple[Job, Process, str]:
        """Returns the job and the process of a record, and its rank's name in the timings."""
        place = self._jobs.memberships.get((event.source, event.host, event.pid, event.comm_id))
        place = place or self._jobs.caller(event)
        job, process, group, member = place.job, place.process, place.group, place.member
        # One process can drive several GPUs.
        other = group.members.get(event.comm_rank)
        process.several_ranks |= other is None or (other is not member and other.process == member.process)
        who = f"{member.process}/{event.comm_rank}" if process.several_ranks else member.process
        return job, process, who
