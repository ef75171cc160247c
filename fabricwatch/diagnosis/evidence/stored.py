"""The case of a job that this engine watches, read from its stored state."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from fabricwatch import events as e
from fabricwatch.config import Config
from fabricwatch.diagnosis.evidence.adapters.counts import Counted
from fabricwatch.diagnosis.evidence.adapters.probes import Probed, SlowWire
from fabricwatch.diagnosis.evidence.adapters.reports import Report
from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.course import Course, End
from fabricwatch.diagnosis.evidence.errors import OUTLIVING_STEPS, Error, Wait
from fabricwatch.diagnosis.evidence.moments import Moment
from fabricwatch.diagnosis.evidence.ports import CountedFabric
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.diagnosis.evidence.roster import Participant, Roster, Who
from fabricwatch.diagnosis.evidence.stored_calls import StoredCalls
from fabricwatch.diagnosis.evidence.timings import Steps, Timings, timings_of
from fabricwatch.parsing.tables import Signature
from fabricwatch.state.job import Job, Recorded
from fabricwatch.state.jobs import process_key
from fabricwatch.state.processes import Process, devices_of
from fabricwatch.state.state import State
from fabricwatch.verdict import Evidence

OUTLIVING_CALLS = 2048  # more than a rank can queue while its GPU is stuck
LAST_LINES = 30  # a backtrace can follow an error


def _moment(line: Recorded) -> Moment:
    return Moment(line.time, {line.event.source: line.order})


def course_of(job: Job, now: float, silent_since: float) -> Course:
    """Sums up how the job has run, up to the time until which it was watched."""
    progress = job.progress
    until = job.end.time if job.end and job.end.time else now
    return Course(
        now, job.first_seen, progress.last, job.normal_gap, job.few_steps, progress.started,
        progress.last_step is not None, progress.finishing, job.stalled_at,
        until - silent_since if silent_since else 0.0, job.is_alive or job.is_polled, progress.traffic,
        [End(end.event, _moment(end)) for end in job.every_end if isinstance(end.event, e.JobEnd)],
        progress.pause, progress.paused_at, progress.saves, job.timesheet, job.excuse, progress.served_at,
    )  # fmt: skip


class StoredCase(Case):
    def __init__(
        self, job: Job, state: State, course: Course, signatures: Mapping[str, Signature], config: Config
    ) -> None:
        super().__init__(job.id, course, CountedFabric(state.ports, state.topology), state.storm, config)
        self.job, self._state, self._signatures = job, state, signatures

    @cached_property
    def roster(self) -> Roster:
        job, nodes, by_host = self.job, self.job.nodes, dict[str | None, list[Process]]()
        for process in job.processes.values():
            by_host.setdefault(process.host, []).append(process)

        def devices(node: str | None, pid: int | None) -> list[str]:
            # Each pod numbers its devices by itself.
            pods = [by_host.get(host, []) for host in job.hosts_on(node)] or [by_host.get(node, [])]
            return list(
                dict.fromkeys(name for pod in pods for name in devices_of(pod, pid, exact=pid is not None))
            )

        return Roster(
            {key: self._participant(process, nodes) for key, process in job.processes.items()},
            {nodes.get(host, host) for host in job.hosts}, job.size or self._largest_timed(), job.spans_nodes, devices,
            {name: source.processes for name, source in job.sources.items()}, nodes,
            {name: self._participant(job.timed(name), nodes) for name in job.ranked.processes},
        )  # fmt: skip

    def _participant(self, process: Process, nodes: Mapping[str, str]) -> Participant:
        first, channel, node = process.first, process.rdma_channel, nodes.get(process.host or "")
        return Participant(
            Who(self.job.rank_of(process), node or process.host, process.pid), process.source, process.facts,
            first.gpu if first else None, first.bus_id if first else None, bool(process.comms),
            (bool(channel.gpudirect), channel) if channel else None, process.liveness, process.host if node else None,
        )  # fmt: skip

    @cached_property
    def calls(self) -> StoredCalls:
        return StoredCalls(self.job, self.roster)

    @cached_property
    def communicators(self) -> Mapping[str, Counted]:
        return {key: self.calls.counted(group) for key, group in self.job.groups.items()}

    def _largest_membership(self) -> int:
        # DeepSpeed times rank 0 alone, which says nothing of the job's size.
        timed = len(ranked) if len(ranked := self.job.ranked.processes) > 1 or self._largest_timed() else 0
        return max([timed, *(len(group.members) for group in self.job.groups.values())])

    def _largest_communicator(self) -> int:
        return max([self._largest_timed(), *(group.nranks for group in self.job.groups.values())])

    def _largest_timed(self) -> int:
        return max((group.nranks for group in self.job.ranked.groups.values()), default=0)

    @cached_property
    def timings(self) -> Timings:
        return timings_of(self.job.latency)

    @property
    def steps(self) -> Steps:
        progress, history = self.job.progress, self.job.progress.history
        return Steps(
            history.recent, progress.step_seconds, history.baseline, history.learned_at, progress.last_step
        )

    def _steps_since(self, line: Recorded) -> int:
        source = self.job.sources.get(line.event.source)
        return source.steps - line.steps if source else 0

    def _known(self, lines: Iterable[Recorded]) -> Iterator[tuple[Recorded, e.Fault, Signature]]:
        for line in sorted(lines, key=lambda line: line.order):
            if isinstance(line.event, e.Fault) and (signature := self._signatures.get(line.event.name)):
                yield line, line.event, signature

    def _errors(self) -> list[Error]:
        errors, is_all_read = [], all(source.lines for source in self.job.sources.values())
        for line, fault, signature in self._known(self.job.faults.values()):
            process = self.job.processes.get(process_key(fault.host, fault.pid))
            ran_on = process is not None and self.job.calls_by(process) > line.calls + OUTLIVING_CALLS
            who, uncaught = self.roster.writer_of(fault), "uncaught" in (fault.details or ())
            steps = self._steps_since(line)
            errors.append(
                Error(
                    fault, signature, who, _moment(line), steps, ran_on, line.read_at, uncaught, line.repeats
                )
            )
            source = self.job.sources.get(fault.source)
            errors[-1].is_last = (
                is_all_read
                and source is not None
                and source.lines <= max(fault.line, line.last_line) + LAST_LINES
            )
        return errors

    def _kernel_errors(self) -> Iterator[Error]:
        for line, fault, signature in self._known(self._state.host_faults.values()):
            # dmesg names no host, but its file often does.
            host = fault.host or max(
                (host for host in self.roster.hosts if host in fault.source), key=len, default=None
            )
            yield Error(fault, signature, Who(None, host), _moment(line))

    def _timeouts(self) -> Iterator[Wait]:
        for line in self.job.timeouts.values():
            if isinstance(event := line.event, e.Timeout):
                yield Wait(
                    event, self.roster.writer_of(event), _moment(line), self._steps_since(line), line.read_at
                )

    def _reports(self) -> Iterator[Report]:
        for line in self.job.statuses.values():
            if isinstance(line.event, e.GroupStatus):
                yield Report(line.event, line.time, line.repeats)

    @cached_property
    def probes(self) -> list[Probed]:
        """The probes' samples, but for those of files that were saved, or processes that left, while the job ran on."""
        samples = {key: process.probe for key, process in self.job.processes.items() if process.probe}
        saved_at = max((sample.time or 0 for sample in samples.values()), default=0)

        def is_stale(sample: e.Probe) -> bool:
            if not sample.observed:
                return self.course.moved_after(saved_at)
            return sample.condition == "gone" and self.course.moved_after(sample.observed)

        return [Probed(self.roster.processes[key].who, s) for key, s in samples.items() if not is_stale(s)]

    @property
    def slow_wires(self) -> list[SlowWire]:
        return [
            SlowWire(
                self.roster.processes[key].who, wire.comm_id, wire.peer, wire.ratio, process.probe.source
            )
            for key, process in self.job.processes.items()
            if process.probe and process.wires
            for wire in process.wires.slow
        ]

    def last_sign(self) -> Evidence | None:
        job = self.job
        events: list[e.Event | None] = [job.progress.last_step, job.progress.activity.served]
        events += [m.last or m.opened for group in job.groups.values() for m in group.members.values()]
        events += [event for series in job.latency.series.values() for event in series.latest.values()]
        events += [line.event for line in job.statuses.values()]
        last = max(filter(None, events), key=lambda event: event.observed or event.time or 0, default=None)
        return quote(last) if last else None

    def neighbours(self) -> Iterator[tuple[float, Evidence]]:
        for other in self._state.jobs.values():
            first = next((process.first for process in other.processes.values() if process.first), None)
            if first and other is not self.job:
                yield other.first_seen, quote(first, f"job {other.id} started as this one slowed")

    @property
    def lines_were_folded(self) -> bool:
        return any(source.loss and source.loss.reason == "folded" for source in self.job.sources.values())

    def unknown_warning(self) -> Evidence | None:
        line = self.job.warning
        if not line or self.course.moved_after(line.time) or self._steps_since(line) >= OUTLIVING_STEPS:
            return None
        return quote(line.event)
