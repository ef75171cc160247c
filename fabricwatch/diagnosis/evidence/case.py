"""A case: everything that is known about one job, which is all that a detector may read.

There are two kinds. ``stored.StoredCase`` reads the engine's state, and the fleet's reads sidecars' summaries.
Each supplies the raw evidence, and this class does the sifting that they share. Everything is worked out on
first use, since a healthy job needs little of it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from fabricwatch import events as e
from fabricwatch.config import Config
from fabricwatch.diagnosis.evidence.adapters import SOURCES, counts, probes
from fabricwatch.diagnosis.evidence.adapters.counts import Counted
from fabricwatch.diagnosis.evidence.adapters.probes import Probed, SlowWire
from fabricwatch.diagnosis.evidence.adapters.reports import Context, Report
from fabricwatch.diagnosis.evidence.course import Course
from fabricwatch.diagnosis.evidence.errors import (
    Error,
    Wait,
    before_own_deaths,
    date_by_exits,
    last_links,
    standing_errors,
    standing_waits,
)
from fabricwatch.diagnosis.evidence.moments import Moment, first_of
from fabricwatch.diagnosis.evidence.ports import Fabric
from fabricwatch.diagnosis.evidence.positions import Lockstep
from fabricwatch.diagnosis.evidence.roster import Key, Participant, Roster, Who
from fabricwatch.diagnosis.evidence.timings import Steps, Timings
from fabricwatch.diagnosis.evidence.waits import WaitGraph
from fabricwatch.parsing.tables import Role
from fabricwatch.verdict import Evidence, Incident

STOP_SLACK = 1.5  # normal gaps within which a job's true stop follows its last sign of progress
GPU_SAMPLE_LIFE = 300
# How long before a failure, or before a job that has not failed, and how long after its end a kernel's line counts.
KERNEL_BEFORE_FAILURE, KERNEL_BEFORE_JOB, KERNEL_AFTER_END = 1800, 600, 60


class Case(ABC):
    def __init__(
        self, job_id: str, course: Course, fabric: Fabric, storm: Incident | None, config: Config
    ) -> None:
        self.job_id, self.course, self.fabric, self.config = job_id, course, fabric, config
        self._storm = storm

    # ---- What each kind of case supplies

    @property
    @abstractmethod
    def roster(self) -> Roster: ...

    @property
    @abstractmethod
    def communicators(self) -> Mapping[str, Counted]: ...

    @property
    @abstractmethod
    def timings(self) -> Timings: ...

    @property
    @abstractmethod
    def steps(self) -> Steps: ...

    @abstractmethod
    def _errors(self) -> list[Error]:
        """Returns the job's own, in the order in which they were read."""

    @abstractmethod
    def _kernel_errors(self) -> Iterable[Error]: ...

    @abstractmethod
    def _timeouts(self) -> Iterable[Wait]: ...

    @abstractmethod
    def _reports(self) -> Iterable[Report]: ...

    @property
    @abstractmethod
    def probes(self) -> list[Probed]: ...

    @property
    @abstractmethod
    def slow_wires(self) -> list[SlowWire]: ...

    @abstractmethod
    def last_sign(self) -> Evidence | None:
        """Returns the last sign of progress."""

    @abstractmethod
    def neighbours(self) -> Iterable[tuple[float, Evidence]]:
        """Yields the start of each other job."""

    @property
    def lines_were_folded(self) -> bool:
        """Whether one line may stand for several ranks, so that no majority can be counted."""
        return False

    def unknown_warning(self) -> Evidence | None:
        """Returns NCCL's first warning since the last progress, if no signature knows it."""
        return None

    # ---- Errors and timeouts

    @cached_property
    def every_error(self) -> list[Error]:
        """Also those that the job outlived."""
        return before_own_deaths(last_links(self._errors()))

    @cached_property
    def errors(self) -> list[Error]:
        return date_by_exits(standing_errors(self.every_error, self.course), self.timeouts, self.course)

    @cached_property
    def timeouts(self) -> list[Wait]:
        return standing_waits(self._timeouts(), self.course)

    def with_role(self, *roles: Role) -> list[Error]:
        return [error for error in self.errors if error.signature.role in roles]

    def kernel(self, role: Role) -> list[Error]:
        """Returns the kernel's lines of any host, unless their time rules them out."""
        course = self.course
        earliest = self.began - KERNEL_BEFORE_FAILURE if self.began else course.first_seen - KERNEL_BEFORE_JOB
        latest = (course.ended_at or float("inf")) + KERNEL_AFTER_END
        return [
            error
            for error in self._kernel_errors()
            if error.signature.role == role
            if not error.at.time
            or (earliest <= error.at.time <= latest and not course.moved_after(error.at.time))
        ]

    @cached_property
    def giving_up(self) -> list[Wait | Error]:
        """The lines in which ranks say that they waited in vain."""
        return [*self.timeouts, *(error for error in self.with_role("stuck") if error.is_fatal)]

    @cached_property
    def gave_up(self) -> set[Key]:
        return {line.who.key for line in self.giving_up if line.who.is_one_process}

    @cached_property
    def silent_ranks(self) -> list[int]:
        """Those with no timeout of their own, where others have one. Their output may merely be absent."""
        timed_out = {key for key in self.gave_up if isinstance(key, int)}
        size = self.ranks_expected or max(timed_out, default=-1) + 1
        return [rank for rank in range(size) if rank not in timed_out] if timed_out else []

    # ---- When it stopped

    @cached_property
    def began(self) -> float | None:
        """When the trouble began, as near as is known."""
        waits = [wait.began for wait in self.timeouts if wait.began]
        stalled = self.course.moved if self.course.stalled_at and not waits else 0
        return min(filter(None, (*waits, *(error.at.time for error in self.errors), stalled)), default=None)

    @cached_property
    def stop(self) -> Moment:
        """When the ranks came to a halt. In a stream, that is no later than the first timeout."""
        course = self.course
        waited_from = min((wait.began for wait in self.timeouts if wait.event.waited), default=0.0)
        slack = STOP_SLACK * course.gap or course.few_steps
        # While it starts or saves a job can be silent for long, and still be running.
        if not self.timeouts and (not course.started or course.pause):
            slack = max(slack, self.config.stall.allowance)
        places = first_of(line.at for line in self.giving_up).places
        return Moment(max(course.moved, waited_from), places, slack)

    def onset(self, reported: Moment, delay: float) -> Moment:
        """Dates a fault that is reported late. If the job stopped within that delay, it began then."""
        stop = self.stop
        if not stop.time or not 0 < reported.time - stop.time <= delay:
            return reported
        return Moment(stop.time, reported.places, min(stop.slack, reported.time - stop.time))

    # ---- Positions

    @cached_property
    def reports(self) -> dict[str, list[Report]]:
        """What each source of positions says, unless the job has moved on since."""
        found: dict[str, list[Report]] = {origin: [] for origin in SOURCES}
        for report in self._reports():
            found.setdefault(report.status.origin, []).append(report)
        for origin, reports in found.items():
            # A dump's time is that of its last entry, which is early in a rank that stopped first.
            newest = max((report.status.observed or report.since for report in reports), default=0)
            found[origin] = [] if self.course.moved_after(newest) else reports
        return found

    @cached_property
    def reported_positions(self) -> list[Lockstep]:
        """The positions that ranks or their servers reported. These can show a hang by themselves."""
        if not self.timeouts and not any(self.reports.values()) and not self.probes:
            return []
        context = Context(
            self.roster, self.course, self.timeouts, self.gave_up, self.communicators, self.config.stall
        )
        reported = (
            ls for origin, row in SOURCES.items() for ls in row.adapter(self.reports[origin], context)
        )
        return [*probes.adapt(self.probes, context), *reported]

    @cached_property
    def positions(self) -> list[Lockstep]:
        counted = (ls for communicator in self.communicators.values() for ls in counts.adapt(communicator))
        return [*counted, *self.reported_positions]

    @cached_property
    def waits(self) -> WaitGraph:
        return WaitGraph(self.positions, self.gave_up)

    @cached_property
    def ranks_differ(self) -> bool:
        """Whether a rank is behind, or ranks disagree. A job that has completed or is idle leaves none in a call."""
        return bool(self.waits.behind) or any(comm.dispute for comm in self.communicators.values())

    # ---- Ranks and their hardware

    @cached_property
    def ranks_seen(self) -> int:
        statuses = [report.status for reports in self.reports.values() for report in reports]
        lines: list[e.Fault | e.Timeout | e.GroupStatus] = [
            *statuses,
            *(wait.event for wait in self.timeouts),
        ]
        lines += [error.event for error in self.errors]
        named = {line.rank for line in lines} | self.roster.by_rank.keys()
        listed = {status.group_rank for status in statuses if status.pid is not None}
        # Programs that run one after another, such as several sweeps, take the same ranks again.
        processes = len({process.who.key for process in self.roster.processes.values() if process.who.pid})
        return max(len(named - {None}), len(listed - {None}), processes, self._largest_membership())

    def _largest_membership(self) -> int:
        return max((len(communicator.callers) for communicator in self.communicators.values()), default=0)

    def _largest_communicator(self) -> int:
        return max((communicator.nranks for communicator in self.communicators.values()), default=0)

    @cached_property
    def ranks_expected(self) -> int | None:
        stated = (report.status.nranks or 0 for reports in self.reports.values() for report in reports)
        expected = max((*stated, self._largest_communicator()))
        return expected if expected and expected >= self.ranks_seen else None

    @property
    def storm(self) -> Incident | None:
        """The pause storm that reaches one of the job's hosts, if there is one."""
        storm = self._storm
        return storm if storm and self.roster.hosts & {*storm.culprit.hosts, *storm.victims.hosts} else None

    def gpu_of(self, process: Participant) -> e.Gpu | None:
        """Returns a recent sample of a process's GPU."""
        gpus = self.fabric.topology.gpus.get(process.who.host or "", {})
        by_bus = (gpu for gpu in gpus.values() if gpu.bus_id and gpu.bus_id == process.bus_id)
        gpu, now = next(by_bus, None) or gpus.get(str(process.gpu)), self.course.now
        return gpu if gpu and now - (gpu.observed or gpu.time or now) < GPU_SAMPLE_LIFE else None

    def failed_gpus(self) -> Iterator[tuple[Error, Who]]:
        """Yields the kernel's errors about a GPU that one of the job's ranks announced, with that rank."""
        for error in self.kernel("gpu"):
            bus = _as_number(f"{error.detail('pci') or 'unknown'}0")
            owners = [
                process.who
                for process in self.roster.processes.values()
                if error.who.host in (None, process.who.host)
                and process.bus_id
                and _as_number(process.bus_id) == bus
            ]
            if bus is not None and len({who.host for who in owners}) == 1:
                yield error, owners[0]
            elif not self.roster.processes and error.event.source in self.roster.writers:
                yield error, error.who  # nothing but their being in one file ties it to the job


def _as_number(address: str) -> int | None:
    """Reads a PCI address. NCCL prints the kernel's digits with the function added, and no separators."""
    try:
        return int(address.replace(":", ""), 16)
    except ValueError:
        return None
