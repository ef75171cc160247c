"""Applies events to the state."""

from collections.abc import Callable, Iterable
from typing import Any, get_args

from msgspec import Struct, field

from fabricwatch import events as e
from fabricwatch.config import Config
from fabricwatch.parsing.tables import Tables
from fabricwatch.state.alerts import Alerts
from fabricwatch.state.job import WINDOW, Job, Noted, Process
from fabricwatch.state.jobs import Jobs, Slot
from fabricwatch.state.latency import Lane, Lookup
from fabricwatch.state.ports import Ports
from fabricwatch.state.progress import RESOLUTION
from fabricwatch.state.topology import Topology
from fabricwatch.verdict import Incident

MAX_EVIDENCE = 200_000  # of each kind, in one job
MAX_FACTS = 256
MAX_HOST_FAULTS = 4096
MAX_FLAGGED = 10_000
MAX_LANES = 65_536
AFTER_END = 10  # seconds in which buffered lines may still follow a job's end


class State(Struct):
    now: float = 0.0  # 0 until something has a time
    order: int = 0
    jobs: dict[int, Job] = {}
    ports: Ports = field(default_factory=Ports)
    host_faults: dict[str, Noted] = {}  # the kernel's: they belong to a host, and to whichever job is on it
    unusable: list[e.Loss] = []
    seen: dict[str, int] = {}  # events by kind
    topology: Topology = field(default_factory=Topology)
    storm: Incident | None = None
    storm_seen: float = 0.0
    past_storms: list[Incident] = []
    alerts: Alerts = field(default_factory=Alerts)
    timings_dropped: int = 0  # past the limits on series and on flagged collectives

    @property
    def dropped(self) -> int:
        return self.timings_dropped + self.ports.dropped + self.topology.dropped


class Recorder:
    def __init__(self, state: State, config: Config, tables: Tables) -> None:
        self.state, self.jobs = state, Jobs(state.jobs)
        self._latency_config = config.latency
        self.lookup: Lookup | None = None
        self.flagged: list[e.Event] = []
        self._config, self._signatures = config, tables.signatures
        self._host_level = {
            row.name for row in tables.signatures.rows if row.role in ("gpu", "host_link_down")
        }
        self._handlers: dict[type[e.Event], Callable[[Any, float], None]] = {
            e.Communicator: self._communicator, e.Setup: self._setup, e.Channel: self._channel,
            e.NcclWarning: self._warning, e.Fault: self._fault, e.Timeout: self._timeout,
            e.GroupStatus: self._status, e.Loss: self._loss, e.AllocatorRetries: self._retries,
            e.Step: self._step, e.Checkpoint: self._pause, e.Evaluation: self._pause, e.JobEnd: self._end,
            e.Liveness: self._liveness, e.P2pTiming: self._timing,
            e.Benchmark: self._benchmark, e.Counter: self._counter, e.Buffer: self._buffer,
            e.Histogram: self._histogram, e.Link: self._link, e.Neighbour: self._neighbour, e.Gpu: self._gpu,
        }  # fmt: skip

    def record(self, events: Iterable[e.Event]) -> None:
        slots, now, seen = self.jobs.slots, self.state.now, self.state.seen
        collective, timing, add_timing = e.Collective, e.Timing, self._timing
        collectives = timings = 0
        job, beat_at = None, 0.0
        for event in events:
            # A line that comes out of order still shows that the job is moving now.
            if not (time := event.observed) and (time := event.time) and time < now:
                time = now
            if type(event) is not collective:
                if type(event) is timing:
                    timings += 1
                    add_timing(event, time or 0.0)
                    continue
                kind = _KINDS[type(event)]
                seen[kind] = seen.get(kind, 0) + 1
                if handler := self._handlers.get(type(event)):
                    handler(event, time or 0.0)
                continue
            collectives += 1
            slot = slots.get((event.source, event.host, event.pid, event.comm)) or self.jobs.caller(event)
            owner, process, group, member = slot.job, slot.process, slot.group, slot.member
            member.last = event
            if group.identity == "printed":
                event.comm_id = group.key
            if not process.several_ranks:
                event.rank = process.rank
            op = event.op
            if op == "Send":
                member.sent[event.root] = member.sent.get(event.root, 0) + 1
            elif op == "Recv":
                member.received[event.root] = member.received.get(event.root, 0) + 1
            else:
                position, window = member.calls, group.window
                member.calls, at = position + 1, position - group.base
                if 0 <= at < len(window):
                    first = window[at]
                    if (
                        first.bytes != event.bytes or first.op != op or first.root != event.root
                    ) and member.opened:
                        group.disagree(position, slot.rank, event)
                elif at == len(window):
                    window.append(event)
                    if at >= 2 * WINDOW:
                        group.forget_before(member.calls - WINDOW)
            if not time:
                owner.progress.undated += 1
            elif owner is not job or time - beat_at >= RESOLUTION:
                job, beat_at = owner, self._moved(owner, "collective", time, op, event.count)
        for kind, count in ("collective", collectives), ("timing", timings):
            if count:
                seen[kind] = seen.get(kind, 0) + count

    def _moved(self, job: Job, signal: str, time: float, op: str, size: int) -> float:
        """Returns the time of the signal's latest beat."""
        progress = job.progress
        if (pace := progress.signals.get(signal)) and time - pace.last < RESOLUTION:
            return pace.last
        progress.beat(signal, time)
        job.out_of_sight, job.first_seen = False, job.first_seen or time
        # Start-up is full of broadcasts and barriers.
        if not progress.started and op != "Broadcast" and size > 1:
            progress.recur(f"{signal}/{op}/{size}", time, self._config.stall)
        return time

    def _touch(self, job: Job, time: float) -> None:
        job.first_seen, job.last_seen = job.first_seen or time, max(job.last_seen, time)
        job.out_of_sight = False
        job.revision += 1

    def _noted(self, job: Job, event: Any, time: float, process: Process | None = None) -> Noted:
        self._touch(job, time)
        self.jobs.unadopted |= not job.groups
        self.state.order += 1
        job.progress.undated = 0
        source = job.sources.get(event.source)
        calls = job.calls_by(process) if process else 0
        return Noted(event, self.state.order, time, source.steps if source else 0, calls, self.state.now)

    def _communicator(self, event: e.Communicator, time: float) -> None:
        if (slot := self.jobs.communicator(event)) is None:
            return
        job = slot.job
        self._touch(job, time)
        if event.state == "layout":
            slot.group.nnodes = event.nnodes or 0
            job.nnodes = max(job.nnodes, slot.group.nnodes)
        elif event.state in ("starting", "ready"):
            slot.member.state = "starting" if event.state == "starting" else "ready"
            if job.last_words == _CLOSED:
                job.end = None
        else:
            slot.member.state = "closed"
            self._end_if_closed(slot, event, time)

    def _end_if_closed(self, slot: Slot, event: e.Communicator, time: float) -> None:
        members = slot.group.members
        if slot.group.nranks < slot.job.size or slot.job.end:
            return
        # Ranks mostly close in order, so the last is the quickest to rule out.
        if all(member.state == "closed" for member in reversed(members.values())):
            self._end(
                e.JobEnd(event.time, event.host, event.source, event.line, "exited", _CLOSED), time, slot.job
            )

    def _setup(self, event: e.Setup, time: float) -> None:
        job, process = self.jobs.process(event, event.pid) if event.pid else self._versioned(event)
        if event.name == "bootstrap" and "bootstrap" in process.facts:
            job, process = self.jobs.restart(job, process, event)
        if event.name == "rank" and event.value.isdecimal() and len(event.value) < 10:
            process.several_ranks |= process.rank_is_stated and process.rank != int(event.value)
            process.rank, process.rank_is_stated = int(event.value), True
        key = f"{event.name}/{event.value}" if event.name == "gpudirect_disabled" else event.name
        # One ring with GPUDirect shows that it works.
        if len(process.facts) < MAX_FACTS and not (
            key == "ring_gpudirect" and event.value == "0" and key in process.facts
        ):
            process.facts[key] = event
        self._touch(job, time)

    def _versioned(self, event: e.Setup) -> tuple[Job, Process]:
        """A bare banner has no pid: it is about the latest process of its host in that source."""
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
            return
        job, _ = self.jobs.process(event, event.pid)
        known, source = job.warning, job.sources.get(event.source)
        steps = source.steps if source else 0
        stale = not known or steps > known.steps or 0 < known.time < job.progress.last
        if stale and not self._signatures.match(event.text):
            job.warning = Noted(event, self.state.order, time, steps)

    def _fault(self, event: e.Fault, time: float) -> None:
        key = f"{event.name}|{event.host}|{event.pid}|{event.rank}|{event.details}|{event.source}"
        if event.name in self._host_level:
            faults = self.state.host_faults
            self.state.order += 1
            faults.pop(key, None)
            faults[key] = Noted(event, self.state.order, event.observed or event.time or 0.0)
            if len(faults) > MAX_HOST_FAULTS:
                del faults[next(iter(faults))]
            for job in self.jobs.all.values():
                job.revision += 1
            return
        job, process = self.jobs.of_event(event, event.pid)
        noted = self._noted(job, event, time, process)
        earlier = job.faults.get(key)
        # The first report says most, unless the job has moved since.
        moved = earlier and (noted.steps, noted.calls) != (earlier.steps, earlier.calls)
        if not earlier or moved or 0 < earlier.time < job.progress.last:
            _keep(job.faults, key, noted)

    def _timeout(self, event: e.Timeout, time: float) -> None:
        job = self.jobs.of_source(event.source)
        who = event.rank if event.rank is not None else f"{event.source}|{event.host}|{event.group_rank}"
        noted, earlier = self._noted(job, event, time), job.timeouts.get(str(who))
        if not earlier or noted.steps > earlier.steps + 1:
            _keep(job.timeouts, str(who), noted)

    def _status(self, event: e.GroupStatus, time: float) -> None:
        job = self.jobs.of_source(event.source)
        if event.origin != "ras":
            who = event.rank if event.rank is not None else f"{event.source}|{event.group_rank}"
            _keep(job.statuses, f"{event.origin}|{event.group}|{who}", self._noted(job, event, time))
            return
        owner = self.jobs.of_group(event.group)
        if owner and owner is not job:
            # One address answers for whichever job is on the node now.
            job = self.jobs.merge(job, owner) if not job.groups and not job.end else owner
            self.jobs.assign(event.source, job)
        elif job.end and event.observed:
            job = self.jobs.start(event.source)
        # The text report has one operation to a line, and only where ranks differ: it shows no progress.
        operations = "" if len(event.counts or ()) != 1 else next(iter(event.counts or ()))
        who = f"{event.host}:{event.pid}" if event.condition and not event.group else str(event.group_rank)
        key = f"ras|{event.group}|{operations}|{who}"
        earlier, noted = job.statuses.get(key), self._noted(job, event, time)
        if earlier and isinstance(before := earlier.event, e.GroupStatus) and event.enqueued is not None:
            noted.following(earlier)
            if before.enqueued not in (None, event.enqueued) and not operations:
                self._moved(job, "ras", time, "ras", 2)
        elif event.enqueued and event.observed and not operations and "ras" not in job.progress.signals:
            job.progress.beat("ras", time)
        # Start-up is mostly broadcasts.
        if (
            event.observed
            and not operations
            and (event.enqueued or 0) - (event.counts or {}).get("Broadcast", 0) > 100
        ):
            job.progress.started |= not job.progress.last_step
        _keep(job.statuses, key, noted)

    def _loss(self, event: e.Loss, time: float) -> None:
        if event.reason == "unreadable":
            self.state.unusable = [*self.state.unusable[-99:], event]
        else:
            source = self.jobs.of_source(event.source).sources[event.source]
            source.loss = source.loss or event

    def _retries(self, event: e.AllocatorRetries, time: float) -> None:
        job = self.jobs.of_source(event.source)
        new = event.count
        if event.cumulative:
            new, job.retries = (
                event.count - (event.count if job.retries is None else job.retries),
                event.count,
            )
        if new > 0:
            job.drift.add_retries(new)

    def _step(self, event: e.Step, time: float) -> None:
        job = self.jobs.of_source(event.source)
        if job.end and job.last_words != _CLOSED:
            last = job.progress.trainers.get(event.trainer)
            again = last is not None and (event.step or 0) < (last.step or 0)
            if not again and not (job.end.time and time > job.end.time + AFTER_END):
                return
            job = self.jobs.start(event.source)
        job.sources[event.source].steps += 1
        job.out_of_sight, job.first_seen = False, job.first_seen or time
        duration = job.progress.step(event, time, self._config.stall)
        # A bar's rate is smoothed, and two trainers' lines would count each step twice.
        if duration and event.trainer != "tqdm" and (job.drift_trainer or event.trainer) == event.trainer:
            job.drift_trainer = event.trainer
            job.drift.add_step(duration)

    def _benchmark(self, event: e.Benchmark, time: float) -> None:
        self.jobs.of_source(event.source).sources[event.source].steps += event.duration is not None

    def _pause(self, event: e.Checkpoint | e.Evaluation, time: float) -> None:
        job = self.jobs.of_source(event.source)
        job.progress.announce(event, time or self.state.now)
        self._touch(job, time)

    def _end(self, event: e.JobEnd, time: float, job: Job | None = None) -> None:
        job = job or self.jobs.of_source(event.source)
        if not job.end or (job.outcome == "exited" and event.outcome != "exited"):
            job.end = self._noted(job, event, time)

    def _liveness(self, event: e.Liveness, time: float) -> None:
        job, process = self.jobs.process(event, event.pid)
        process.liveness = event
        job.revision += 1
        if not job.is_alive:
            self._end(e.JobEnd(event.time, event.host, event.source, 0, "exited", _GONE), time, job)

    def _timing(self, event: e.Timing, time: float) -> None:
        key = (
            event.source,
            event.pid,
            event.comm_id,
            event.op,
            event.bytes,
            event.peer,
            event.host,
            event.comm_rank,
            event.clock,
        )
        job, process, lane = self.jobs.lanes.get(key) or self._lane(event, key, time)
        event.rank = None if process.several_ranks else process.rank
        if not time:
            return
        if not (pace := job.progress.signals.get("timing")) or time - pace.last >= RESOLUTION:
            self._moved(job, "timing", time, event.op, event.bytes)
        # Rounds follow the records' own time, which is steadier than when a batch of them is read.
        latency, stamp, config = job.latency, event.time or time, self._latency_config
        if not -900 <= stamp - latency.round_started < latency.round_length:
            known = len(latency.series)
            latency.close_round(stamp, job.progress.step_seconds, config)
            if latency.skew_share is not None and job.progress.steps_since_pause > 1:
                job.drift.add_skew(latency.skew_share)
            if len(latency.series) < known:
                self.jobs.lanes.clear()
        if (slow := latency.add(event, lane, stamp, config)) and len(self.flagged) < MAX_FLAGGED:
            self.flagged.append(slow)
        elif slow or (lane.series is None and event.peer is None):
            self.state.timings_dropped += 1

    def _lane(self, event: e.Timing, key: tuple[object, ...], time: float) -> tuple[Job, Process, Lane]:
        slot = self.jobs.slots.get((event.source, event.host, event.pid, event.comm_id))
        slot = slot or self.jobs.caller(event)
        job, process, group, member = slot.job, slot.process, slot.group, slot.member
        # One process can drive several GPUs.
        other = group.members.get(event.comm_rank)
        process.several_ranks |= other is None or (other is not member and other.process == member.process)
        who = f"{member.process}/{event.comm_rank}" if process.several_ranks else member.process
        found = job, process, job.latency.lane(event, who, event.time or time, self.lookup)
        if len(self.jobs.lanes) >= MAX_LANES:
            self.jobs.lanes.clear()
        self.jobs.lanes[key] = found
        return found

    def _counter(self, event: e.Counter, time: float) -> None:
        carried = self.state.ports.count(event, time or self.state.now, self._config)
        if carried and event.host:
            for job in self.jobs.all.values():
                if event.host in job.hosts and job.spans_nodes and not job.end:
                    own = event.device in self.jobs.devices(job, event.host)
                    job.progress.carried(*carried, own, self._config.stall)

    def _buffer(self, event: e.Buffer, time: float) -> None:
        self.state.ports.fill(event, time or self.state.now, self._config)

    def _histogram(self, event: e.Histogram, time: float) -> None:
        self.state.ports.histogram(event, time or self.state.now)

    def _link(self, event: e.Link, time: float) -> None:
        self.state.topology.add(event)
        self.state.ports.link(event, time or self.state.now)

    def _neighbour(self, event: e.Neighbour, time: float) -> None:
        self.state.topology.add(event)

    def _gpu(self, event: e.Gpu, time: float) -> None:
        known = self.state.topology.gpus.get(event.host or "", {}).get(str(event.index))
        self.state.topology.add(event)
        # The first sample's Xid may be weeks old. A new one means what the kernel's line would.
        if (
            event.xid
            and known
            and known.xid not in (None, event.xid)
            and (bus := event.bus_id or known.bus_id)
        ):
            line = f"NVRM: Xid (PCI:{bus[:-1] or 0}): {event.xid}"
            if found := self._signatures.match(line):
                text = f"GPU {event.index} of {event.host} reports Xid {event.xid}"
                fault = e.Fault(
                    event.time, event.host, event.source, event.line, found[0].name, text, details=found[1]
                )
                fault.observed = event.observed
                self._fault(fault, time)


_KINDS = {kind: str(kind.__struct_config__.tag) for kind in get_args(e.AnyEvent)}
_CLOSED = "every rank closed its communicator"
_GONE = "the job's processes are gone"


def _keep(store: dict[str, Noted], key: str, noted: Noted) -> None:
    if key not in store and len(store) >= MAX_EVIDENCE:
        del store[next(iter(store))]
    store[key] = noted
