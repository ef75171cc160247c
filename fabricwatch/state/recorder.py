"""Applies events to the state. It only remembers: what the state means is for ``diagnosis`` to say."""

from collections.abc import Callable, Iterable
from typing import Any, get_args

from fabricwatch import events as e
from fabricwatch.config import Config
from fabricwatch.parsing.job.batches import CallBatch
from fabricwatch.parsing.tables import Tables
from fabricwatch.state import probes, stages
from fabricwatch.state.call_recorder import CallRecorder
from fabricwatch.state.fabric_recorder import FabricRecorder
from fabricwatch.state.job import CLOSED, GONE, Job, Recorded
from fabricwatch.state.jobs import Jobs, Membership
from fabricwatch.state.processes import Process
from fabricwatch.state.progress import RESOLUTION, START_UP_CALLS
from fabricwatch.state.state import State
from fabricwatch.state.step_recorder import StepRecorder
from fabricwatch.state.timing_recorder import TimingRecorder

MAX_EVIDENCE = 200_000  # of each kind, in one job
MAX_FACTS = 256
MAX_UNUSABLE = 100
MAX_RANK_DIGITS = 9
# These differ each time that one error is printed, and must not make it a new one.
_VOLATILE = ("message", "replaces")
_KINDS = {kind: str(kind.__struct_config__.tag) for kind in get_args(e.AnyEvent)}


class Recorder:
    def __init__(self, state: State, config: Config, tables: Tables) -> None:
        self.state, self.jobs = state, Jobs(state.jobs)
        self.calls = CallRecorder(state, self.jobs, self._moved)
        self.timings = TimingRecorder(state, self.jobs, config, self._moved)
        self._steps = StepRecorder(state, self.jobs, config, tables, self._heard_from)
        self._config, self._signatures = config, tables.signatures
        self._fabric = FabricRecorder(state, self.jobs, config, tables)
        self._handlers: dict[type[e.Event], Callable[[Any, float], None]] = {
            e.Communicator: self._communicator, e.Setup: self._setup, e.Channel: self._channel,
            e.NcclWarning: self._warning, e.Fault: self._fault, e.Timeout: self._timeout,
            e.GroupStatus: self._status, e.Loss: self._loss, e.AllocatorRetries: self._retries,
            e.Checkpoint: self._pause, e.Evaluation: self._pause, e.JobEnd: self._end,
            e.Liveness: self._liveness, e.Benchmark: self._benchmark,
            e.Probe: self._probe, e.Bar: self._bar, e.Serving: self._serving, **self._fabric.handlers,
        }  # fmt: skip

    def record(self, events: Iterable[e.Event]) -> None:
        """Records a batch of events. The kinds that come by the million are recorded in runs."""
        now, seen, rest = self.state.now, self.state.seen, iter(events)
        event = next(rest, None)
        while event is not None:
            if handler := self._handlers.get(type(event)):
                # A line that comes out of order still shows that the job is moving now.
                if not (time := event.observed) and (time := event.time) and time < now:
                    time = now
                handler(event, time or 0.0)
            elif type(event) is e.Step:
                event = self._steps.record(event, rest)
                continue
            elif type(event) is e.Collective:
                event = self.calls.record(event, rest)
                continue
            elif type(event) is CallBatch:
                self.calls.record_batch(event)
                event = next(rest, None)
                continue
            elif isinstance(event, e.Timing):
                event = self.timings.record(event, rest)
                continue
            kind = _KINDS[type(event)]
            seen[kind] = seen.get(kind, 0) + 1
            event = next(rest, None)

    def _heard_from(self, job: Job, time: float) -> None:
        job.out_of_sight, job.rests_at, job.first_seen = False, -1, job.first_seen or time
        self.jobs.active[job.key] = job

    def _moved(self, job: Job, signal: str, time: float, op: str, size: int) -> float:
        """Records progress. Returns the time of the signal's latest beat, or 0 if the next call matters too."""
        progress, config = job.progress, self._config.stall
        if not (pace := progress.signals.get(signal)) or time - pace.last >= RESOLUTION:
            progress.beat(signal, time)
            self._heard_from(job, time)
            if job.end:
                stages.note_progress(job, signal, time, config)
            # Start-up is full of broadcasts and barriers.
            if not progress.started and op != "Broadcast" and size > 1:
                progress.recur(f"{signal}/{op}/{size}", time, config)
        if not progress.started:
            if op == "Broadcast":
                return 0.0  # many jobs begin each step with one
            progress.keep_on(signal, time, config)
        return progress.signals[signal].last

    def _touch(self, job: Job, time: float) -> None:
        """Notes evidence that could change the job's verdict."""
        self._heard_from(job, time)
        if time > job.last_seen:
            job.last_seen = time
        job.revision += 1

    def _recorded(self, job: Job, event: Any, time: float, process: Process | None = None) -> Recorded:
        self._touch(job, time)
        self.jobs.unadopted |= not job.groups
        self.state.order += 1
        job.progress.undated = 0
        source = job.sources.get(event.source)
        calls = job.calls_by(process) if process else 0
        return Recorded(event, self.state.order, time, source.steps if source else 0, calls, self.state.now)

    def _communicator(self, event: e.Communicator, time: float) -> None:
        if (found := self.jobs.communicator(event)) is None:
            return
        job = found.job
        self._touch(job, time)
        if event.state == "layout":
            found.group.nnodes = event.nnodes or 0
            job.nnodes = max(job.nnodes, found.group.nnodes)
        elif event.state in ("starting", "ready"):
            found.member.state = "starting" if event.state == "starting" else "ready"
            if job.end:
                stages.note_communicator(job, found.process, time, self._config.stall)
        else:
            found.member.state = "closed"
            self._end_if_closed(found, event, time)

    def _end_if_closed(self, found: Membership, event: e.Communicator, time: float) -> None:
        if found.group.nranks < found.job.size or found.job.end:
            return
        # Ranks mostly close in order, so the last is the quickest to rule out.
        groups = found.group, found.job.groups[found.job.world or found.group.key]
        if all(member.state == "closed" for group in groups for member in reversed(group.members.values())):
            self._end(
                e.JobEnd(event.time, event.host, event.source, event.line, "exited", CLOSED), time, found.job
            )

    def _setup(self, event: e.Setup, time: float) -> None:
        job, process = self._writer_of(event)
        earlier = process.facts.get(event.name)
        if event.name == "bootstrap" and earlier and event.source not in process.copies:
            if earlier.time == event.time and (earlier.source != event.source or not process.comms):
                return  # a copy of the log or of the line, whose Init line is still to come
            job, process = self.jobs.restart(job, process, event)
        if event.name == "rank" and event.value.isdecimal() and len(event.value) <= MAX_RANK_DIGITS:
            process.several_ranks |= process.rank_is_stated and process.rank != int(event.value)
            process.rank, process.rank_is_stated = int(event.value), True
        key = f"{event.name}/{event.value}" if event.name == "gpudirect_disabled" else event.name
        # One ring with GPUDirect shows that it works.
        says_less = key == "ring_gpudirect" and event.value == "0" and earlier
        if len(process.facts) < MAX_FACTS and not says_less:
            process.facts[key] = event
        self._touch(job, time)

    def _writer_of(self, event: e.Setup) -> tuple[Job, Process]:
        if event.name == "rank":
            # torchrun names its ranks' hosts and pids only after it has reported the failure.
            return self.jobs.process(event, event.pid, is_afterword=True)
        if event.pid:
            return self.jobs.starting(event, event.pid)
        # A bare banner has no pid. It is about the latest process of its host in that source.
        job = self.jobs.of_source(event.source)
        for process in reversed(job.processes.values()):
            if process.host == event.host and process.source == event.source:
                return job, process
        return self.jobs.process(e.Event(event.time, None, event.source, event.line), None)

    def _channel(self, event: e.Channel, time: float) -> None:
        if event.device_index is not None and event.pid is not None:
            job, process = self.jobs.process(event, event.pid)
            if len(process.channels) < MAX_FACTS:
                process.channels.setdefault(
                    f"{event.transport}/{event.device_index}/{event.gpudirect}", event
                )
            self._touch(job, time)

    def _warning(self, event: e.NcclWarning, time: float) -> None:
        if event.pid is None:
            job = self.jobs.of_source(event.source)
        else:
            job, _ = self.jobs.process(event, event.pid, is_afterword=True)
        known, source = job.warning, job.sources.get(event.source)
        steps = source.steps if source else 0
        stale = not known or steps > known.steps or 0 < known.time < job.progress.last
        if stale and not self._signatures.match(event.text):
            job.warning = Recorded(event, self.state.order, time, steps)

    def _fault(self, event: e.Fault, time: float) -> None:
        details = {name: name in _VOLATILE or value for name, value in (event.details or {}).items()}
        key = f"{event.name}|{event.host}|{event.pid}|{event.rank}|{details or None}|{event.source}"
        if self._fabric.take_if_of_host(event, key):
            return
        job, process = self.jobs.of_event(event, event.pid)
        line, earlier = self._recorded(job, event, time, process), job.faults.get(key)
        # The first report says most, unless the job has moved since.
        moved = earlier and (
            (line.steps, line.calls) != (earlier.steps, earlier.calls) or 0 < earlier.time < job.progress.last
        )
        if earlier and not moved:
            earlier.repeat(event)
        else:
            _keep(job.faults, key, line)

    def _timeout(self, event: e.Timeout, time: float) -> None:
        job = self.jobs.of_source(event.source)
        who = event.rank if event.rank is not None else f"{event.source}|{event.host}|{event.group_rank}"
        line, earlier = self._recorded(job, event, time), job.timeouts.get(str(who))
        if not earlier or line.steps > earlier.steps + 1:
            _keep(job.timeouts, str(who), line)

    def _status(self, event: e.GroupStatus, time: float) -> None:
        job = self.jobs.of_source(event.source)
        if event.origin == "ras":
            self._ras_status(job, event, time)
            return
        unranked = f"{event.source}|{event.group_rank}" if event.pid is None else f"{event.host}:{event.pid}"
        key = f"{event.origin}|{event.group}|{unranked if event.rank is None else event.rank}"
        if event.observed and key in job.statuses and self.jobs.has_successor(job):
            job = self.jobs.start(event.source)  # every job on a node writes its dumps to the same paths
        line, earlier = self._recorded(job, event, time), job.statuses.get(key)
        _keep(job.statuses, key, line.following(earlier) if earlier and event.enqueued is None else line)

    def _ras_status(self, job: Job, event: e.GroupStatus, time: float) -> None:
        """Records one rank of a RAS report, whose counts are a sign of progress too."""
        owner = self.jobs.of_group(event.group)
        if owner and owner is not job:
            # One address answers for whichever job is on the node now.
            job = self.jobs.merge(job, owner) if not job.groups and not job.end else owner
            self.jobs.assign(event.source, job)
        elif job.end and event.observed:
            job = self.jobs.start(event.source)
        # The text report has one operation to a line, and only where ranks differ, so it shows no progress.
        operation = next(iter(event.counts)) if event.counts and len(event.counts) == 1 else ""
        who = f"{event.host}:{event.pid}" if event.condition and not event.group else str(event.group_rank)
        key = f"ras|{event.group}|{operation}|{who}"
        earlier, line = job.statuses.get(key), self._recorded(job, event, time)
        if not operation:
            before = earlier.event if earlier and isinstance(earlier.event, e.GroupStatus) else None
            self._ras_progress(job, event, before, time)
        _keep(job.statuses, key, line.following(earlier) if earlier else line)

    def _ras_progress(
        self, job: Job, event: e.GroupStatus, before: e.GroupStatus | None, time: float
    ) -> None:
        if before and before.enqueued is not None and event.enqueued not in (None, before.enqueued):
            self._moved(job, "ras", time, "Broadcast" if _work(event) == _work(before) else "ras", 2)
        elif event.enqueued and event.observed and "ras" not in job.progress.signals:
            job.progress.beat("ras", time)
        if event.observed and _work(event) > START_UP_CALLS:
            job.progress.started |= not job.progress.last_step

    def _loss(self, event: e.Loss, time: float) -> None:
        if event.reason == "unreadable":
            self.state.unusable = [*self.state.unusable[1 - MAX_UNUSABLE :], event]
        # The loss of a whole file is no news of a job, and that of a file that outlived its job changes nothing.
        is_in_stream = event.reason in ("torn", "folded")
        job = self.jobs.of_source(event.source) if is_in_stream else self.jobs.find(event.source)
        if job and (is_in_stream or not job.end or event.reason == "unreadable"):
            source = job.sources[event.source]
            if not source.loss or source.loss.reason == "truncated" != event.reason:
                source.loss = event
                job.revision += 1

    def _retries(self, event: e.AllocatorRetries, time: float) -> None:
        job, new = self.jobs.of_source(event.source), event.count
        if event.cumulative:
            new, job.retries = 0 if job.retries is None else event.count - job.retries, event.count
        if new > 0:
            job.drift.add_retries(new)

    def _benchmark(self, event: e.Benchmark, time: float) -> None:
        self.jobs.of_source(event.source).sources[event.source].steps += event.duration is not None

    def _pause(self, event: e.Checkpoint | e.Evaluation, time: float) -> None:
        job = self.jobs.of_source(event.source)
        job.timesheet.announce(event, time)
        job.progress.announce(event, time or self.state.now)
        job.step_times.pause(event)
        self._touch(job, time)

    def _bar(self, event: e.Bar, time: float) -> None:
        self.jobs.of_source(event.source).progress.draw(event, time or self.state.now)

    def _serving(self, event: e.Serving, time: float) -> None:
        job = self.jobs.of_source(event.source)
        job.progress.serve(event, time or self.state.now)
        self._heard_from(job, time)

    def _end(self, event: e.JobEnd, time: float, job: Job | None = None) -> None:
        job = job or self.jobs.of_source(event.source)
        job.add_end(self._recorded(job, event, time))
        job.workload = job.workload or event.workload

    def _liveness(self, event: e.Liveness, time: float) -> None:
        job, process = self.jobs.process(event, event.pid)
        if "writing" in (process.state, event.state):
            process.wrote_at = job.progress.explained_at = time
        process.liveness, self.jobs.active[job.key] = event, job
        job.note_states(time)
        job.revision += 1
        if not job.is_alive:
            self._end(e.JobEnd(event.time, event.host, event.source, 0, "exited", GONE), time, job)

    def _probe(self, event: e.Probe, time: float) -> None:
        job, process = probes.place(self.jobs, event)
        if job.has_only_closed and probes.opens_a_communicator(event, process.probe):
            job.reopen()  # the next stage has begun
        has_moved, is_news = probes.keep(job, process, event)
        moved_at = min(event.moved_at, time)
        self._heard_from(job, moved_at)
        if has_moved:
            job.progress.beat("probe", moved_at)
            stages.note_progress(job, "probe", moved_at, self._config.stall)
            job.progress.started |= probes.is_past_start_up(job, event)
        if is_news:
            self._touch(job, time if event.observed else moved_at)
            job.note_states(time)
        if event.observed and event.condition == "gone":
            self._liveness(e.Liveness(time, event.host, event.source, 0, event.pid, False), time)
        elif not job.end and probes.have_all_left(job):
            why = GONE if event.condition == "gone" else CLOSED
            self._end(e.JobEnd(event.time, event.host, event.source, 0, "exited", why), time, job)


def _work(status: e.GroupStatus) -> int:
    """Counts a rank's collectives in a RAS report, but for the broadcasts that start-up is full of."""
    return (status.enqueued or 0) - (status.counts or {}).get("Broadcast", 0)


def _keep(store: dict[str, Recorded], key: str, line: Recorded) -> None:
    if key not in store and len(store) >= MAX_EVIDENCE:
        del store[next(iter(store))]
    store[key] = line
