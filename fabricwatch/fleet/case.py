"""The case of a job that is spread over many sidecars, read from their summaries."""

from collections.abc import Iterator, Mapping
from copy import copy
from functools import cached_property
from typing import cast, get_args

from msgspec.structs import replace

from fabricwatch import events as e
from fabricwatch.config import Config
from fabricwatch.diagnosis.evidence.adapters.counts import Counted
from fabricwatch.diagnosis.evidence.adapters.probes import Probed, SlowWire
from fabricwatch.diagnosis.evidence.adapters.reports import Report
from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.course import Course, End
from fabricwatch.diagnosis.evidence.errors import Error, Wait
from fabricwatch.diagnosis.evidence.moments import Moment
from fabricwatch.diagnosis.evidence.ports import Fabric
from fabricwatch.diagnosis.evidence.roster import Roster, Who
from fabricwatch.diagnosis.evidence.timings import Steps, Timings
from fabricwatch.fleet.calls import Calls
from fabricwatch.fleet.client import Row
from fabricwatch.fleet.overview import JobView, Overview, Part
from fabricwatch.fleet.probes import POSITIONS, probes_of, slow_wires_of
from fabricwatch.fleet.ranks import Ranks
from fabricwatch.metrics.summaries import DETAILS, SAVES
from fabricwatch.parsing.tables import Signature, placeholders
from fabricwatch.state.job import few_steps
from fabricwatch.state.progress import Save, Traffic
from fabricwatch.verdict import Evidence, Incident

RANKS = ("rank_pid",)
MEMBERS = ("rank_calls",)
EVIDENCE = (
    "rank_gone_timestamp_seconds", "rank_transfers", "rank_call_order", "rank_dispute", "comm_signatures",
    "fault_timestamp_seconds", "timeout_timestamp_seconds", "timeout_waited_seconds", "timeout_position",
    "timeout_elements", "group_enqueued", "group_completed", "rank_stopped_timestamp_seconds", *POSITIONS,
)  # fmt: skip
_IDENTITY = ("slot", "rank", "stream", "group", "group_rank", "op")


def _saves(part: Part) -> list[Save]:
    times = [
        (part.events.get(f"save_begin_{ago}"), part.events.get(f"save_end_{ago}")) for ago in range(SAVES)
    ]
    return [
        Save(e.Checkpoint(began, None, part.sidecar.source, 0, "begin", "a checkpoint began"), began, ended)
        for began, ended in reversed(times)
        if began
    ]


def _ends(view: JobView) -> list[End]:
    """Returns the nodes' end markers.

    One node's word ends a job, and its processes' going does not, so only an ended job has any.
    """
    ends = []
    for part in view.parts.values() if view.end else ():
        if part.end and (part.end[1] != "exited" or part.end == view.end):
            outcome = cast(e.Outcome, part.end[1] if part.end[1] in get_args(e.Outcome) else "exited")
            text = "the job has ended" if outcome == "exited" else f"the job's output says: {outcome}"
            ends.append(
                End(e.JobEnd(part.end[0], None, part.sidecar.source, 0, outcome, text), Moment(part.end[0]))
            )
    return sorted(ends, key=lambda end: end.at.time)


def course_of(view: JobView, config: Config, now: float) -> Course:
    parts, step, ends = view.parts.values(), view.most("job_step_seconds"), _ends(view)
    first_seen, until = min(view.times("start"), default=0.0), ends[0].at.time if ends else view.watched
    carried = (
        Traffic(0, p.events["traffic"], p.events.get("traffic_watched", 0))
        for p in parts
        if "traffic" in p.events
    )
    # Each is as of its own node's scrape. The one that was idle for the shortest time speaks for the job.
    traffic = min(carried, key=lambda each: each.watched_until - each.until, default=Traffic())
    saves = next(filter(None, map(_saves, parts)), [])
    saving = next((own[-1] for part in parts if part.phase == "checkpoint" and (own := _saves(part))), None)
    return Course(
        now, first_seen, view.moved, step, few_steps(step), any(part.phase != "starting" for part in parts), bool(step),
        any(part.phase == "finishing" for part in parts), view.stalled_at(config.stall),
        until - (view.moved or first_seen or until), bool(view.most("job_alive")), traffic, ends,
        saving.event if saving else None, saving.began if saving else 0.0, saves,
        excuse="graphs" if view.may_run_graphs else None,
    )  # fmt: skip


def _moment(time: float, source: str) -> Moment:
    """Returns when a sample's line was read.

    A sidecar gives the lines of one stream rising times, so those are their order too.
    """
    return Moment(time, {source: round(time * 1000)})


def _stream(part: Part, row: Row) -> str:
    return f"{part.sidecar.source}, log {row.number('stream') or 0}"


def _identity(row: Row) -> tuple[str | None, ...]:
    return tuple(map(row.get, _IDENTITY))


def _values(part: Part, name: str) -> dict[tuple[str | None, ...], int]:
    return {_identity(row): round(row.value) for row in part.rows(name)}


class FleetCase(Case):
    def __init__(
        self, view: JobView, overview: Overview, fabric: Fabric, storm: Incident | None,
        signatures: Mapping[str, Signature], config: Config,
    ) -> None:  # fmt: skip
        super().__init__(view.id, course_of(view, config, overview.time), fabric, storm, config)
        self.view, self._overview, self._signatures = view, overview, signatures
        self.ranks, self._timings, self._steps = Ranks(view), Timings(), Steps()

    def as_of(self, time: float, timings: Timings, steps: Steps) -> "FleetCase":
        """Returns the case with the job's speed at one moment."""
        then = copy(self)
        then.course, then._timings, then._steps = replace(self.course, now=time), timings, steps
        return then

    def after_silence(self, seconds: float) -> "FleetCase":
        """Returns the case as it will be if nothing changes until the job has been silent for that long."""
        later = copy(self)
        later.course = replace(self.course, silent_for=seconds)
        return later

    @property
    def is_still(self) -> bool:
        """Whether every node has been seen at rest. Until then, counts differ by when each was scraped."""
        return self.view.watched >= self.view.moved + self.config.stall.floor

    @property
    def roster(self) -> Roster:
        return self.ranks.roster

    @property
    def timings(self) -> Timings:
        return self._timings

    @property
    def steps(self) -> Steps:
        return self._steps

    @cached_property
    def communicators(self) -> Mapping[str, Counted]:
        calls = Calls(self.is_still)
        for part in self.view.parts.values():
            calls.add(part, self.ranks.slots(part))
        return calls.settle(self.view.id)

    def _error(self, row: Row, who: Who, time: float, source: str) -> Iterator[Error]:
        """Yields the error behind a sample, unless its signature is a newer sidecar's."""
        if signature := self._signatures.get(row.get("signature") or ""):
            details = {name: value for name in DETAILS if (value := row.get(name))}
            text = " ".join([signature.name, *(f"{name}={value}" for name, value in details.items())])
            # No label holds a part of a message.
            details = (
                dict.fromkeys(placeholders(signature.meaning + signature.next_step), "(see its log)")
                | details
            )
            fault = e.Fault(
                time or None, who.host, source, 0, signature.name, text, who.pid, who.rank, details
            )
            yield Error(fault, signature, who, _moment(time, source), uncaught="uncaught" in details)

    def _errors(self) -> list[Error]:
        errors = [
            error
            for part in self.view.parts.values()
            for row in part.rows("fault_timestamp_seconds")
            for error in self._error(
                row, self.ranks.writer_of(part, row), part.sidecar.time(row.value), _stream(part, row)
            )
        ]
        return sorted(errors, key=lambda error: error.at.time)

    def _kernel_errors(self) -> Iterator[Error]:
        for sidecar, row in self._overview.signs:
            if row.name == "kernel_fault_timestamp_seconds":
                who = Who(None, row.get("host") or sidecar.host)
                yield from self._error(row, who, sidecar.time(row.value), f"{sidecar.source}, kernel")

    def _timeouts(self) -> list[Wait]:
        waits: dict[object, Wait] = {}
        for part in self.view.parts.values():
            waited, numbers, sizes = (
                _values(part, f"timeout_{n}") for n in ("waited_seconds", "position", "elements")
            )
            for row in part.rows("timeout_timestamp_seconds"):
                who, source, key = self.ranks.writer_of(part, row), _stream(part, row), _identity(row)
                time, op = part.sidecar.time(row.value), row.get("op")
                text = f"the watchdog gave up on {op or 'a collective'} {numbers.get(key, '')}".rstrip()
                event = e.Timeout(
                    time, who.host, source, 0, who.rank, row.number("group_rank"), numbers.get(key), op, text
                )
                event.numel_in, event.waited, event.group = sizes.get(key), waited.get(key), row.get("group")
                # A job's console has every rank's line, and so may each rank's own node.
                waits[(source, key) if who.rank is None else who.rank] = Wait(
                    event, who, _moment(time, source)
                )
        return sorted(waits.values(), key=lambda wait: wait.at.time)

    def _reports(self) -> list[Report]:
        reports: dict[object, Report] = {}
        for part in self.view.parts.values():
            completed = _values(part, "group_completed")
            for row in part.rows("group_enqueued"):
                who, source, key = self.ranks.writer_of(part, row), _stream(part, row), _identity(row)
                group, enqueued = row.get("group") or "", round(row.value)
                status = e.GroupStatus(
                    None, who.host, source, 0, who.rank, group, row.number("group_rank"), enqueued, completed.get(key),
                    f"group {group}: {enqueued} enqueued, {completed.get(key)} completed",
                    signalled=row.get("reason") == "signal",
                )  # fmt: skip
                reports[group, (source, key) if who.rank is None else who.rank] = Report(status)
        return list(reports.values())

    @cached_property
    def probes(self) -> list[Probed]:
        parts = self.view.parts.values() if self.is_still else ()
        return [probed for part in parts for probed in probes_of(part, self.ranks.slots(part))]

    @property
    def slow_wires(self) -> list[SlowWire]:
        return [
            wire for part in self.view.parts.values() for wire in slow_wires_of(part, self.ranks.slots(part))
        ]

    def last_sign(self) -> Evidence | None:
        latest = max(self.view.parts.values(), key=lambda part: part.events.get("progress", 0))
        return Evidence(latest.sidecar.source, 0, "the job's latest progress on any node")

    def neighbours(self) -> Iterator[tuple[float, Evidence]]:
        for other in self._overview.jobs:
            if other is not self.view and (starts := other.times("start")):
                source = next(iter(other.parts.values())).sidecar.source
                yield min(starts), Evidence(source, 0, f"job {other.id} started", "as this one slowed")
