"""A job's state, as the engine would have it from all of the job's files, out of the sidecars' summaries."""

from typing import Literal, cast, get_args

from fabricwatch import events as e
from fabricwatch.config import Config
from fabricwatch.fleet.calls import Calls
from fabricwatch.fleet.client import Row
from fabricwatch.fleet.overview import JobView, Part
from fabricwatch.metrics.summaries import DETAILS, FACTS, SAVES
from fabricwatch.state.job import Job, Noted, Process, Source
from fabricwatch.state.jobs import process_key
from fabricwatch.state.progress import Pace, Save, Traffic

RANKS = ("rank_pid",)
MEMBERS = ("rank_calls",)
EVIDENCE = (
    "rank_gone_timestamp_seconds", "rank_transfers", "rank_dispute", "comm_signatures", "fault_timestamp_seconds",
    "timeout_timestamp_seconds", "timeout_waited_seconds", "timeout_position", "timeout_elements",
    "group_enqueued", "group_completed",
)  # fmt: skip


def source_of(part: Part) -> str:
    return f"sidecar {part.sidecar.host}"


def fault_of(row: Row, time: float, source: str, host: str | None, pid: int | None = None) -> e.Fault:
    name = row.get("signature") or ""
    details = {key: value for key in DETAILS if (value := row.get(key))}
    text = " ".join([name, *(f"{key}={value}" for key, value in details.items())])
    return e.Fault(time or None, host, source, 0, name, text, pid, row.number("rank"), details or None)


def rebuild(key: int, view: JobView, config: Config, counts_compare: bool) -> Job:
    job = Job(key, {f"#{key}": Source()})  # a job with no communicator takes its id from its first source
    _course(job, view, config)
    calls = Calls(job, counts_compare)
    evidence: list[tuple[Part, dict[str, list[Row]], dict[str, str]]] = []
    for part in view.parts.values():
        rows: dict[str, list[Row]] = {}
        for row in part.details:
            rows.setdefault(row.name, []).append(row)
        job.sources.setdefault(source := source_of(part), Source())
        slots = _processes(job, part, rows)
        calls.add(source, slots, rows, whole="summary" not in part.blind)
        evidence.append((part, rows, slots))
    calls.settle(view.id)
    for part, rows, slots in evidence:
        _evidence(job, part, rows, slots)
    for order, noted in enumerate(
        sorted((*job.faults.values(), *job.timeouts.values()), key=lambda n: n.time)
    ):
        noted.order = order
    job.hosts |= set(view.labelled("host"))
    job.nnodes = len(job.hosts)
    if view.most("job_alive") and not job.is_alive:
        job.processes["alive"] = Process(None, None, "", liveness=e.Liveness(None, None, "", 0, 0, True))
    return job


def _course(job: Job, view: JobView, config: Config) -> None:
    progress = job.progress
    job.first_seen = min(view.times("start"), default=0.0)
    job.stalled_at = view.stalled_at(config.stall)
    progress.started = any(part.phase != "starting" for part in view.parts.values())
    progress.finishing = "finishing" in view.phases
    if view.moved:
        progress.signals["fleet"] = Pace(view.moved)
    carried = (
        Traffic(until=part.events["traffic"], watched_until=part.events.get("traffic_watched", 0))
        for part in view.parts.values()
        if "traffic" in part.events
    )
    # Each by its own node's scrape. The one that was idle for the shortest time speaks for the job.
    progress.traffic = min(carried, key=lambda each: each.watched_until - each.until, default=Traffic())
    for part in view.parts.values():
        at = part.events.get("progress"), part.sidecar.host, source_of(part), 0
        if step := part.values.get("job_step_seconds"):
            progress.last_step = e.Step(*at, "", duration=step)
            progress.history.recent = [(view.moved, step)]
            progress.history.baseline = part.values.get("job_step_baseline_seconds")
            progress.history.learned_at = part.events.get("step_baseline", 0)
        saves = [
            Save(e.Checkpoint(began, None, source_of(part), 0, "begin", "a checkpoint began"), began, ended)
            for ago in reversed(range(SAVES))
            for began, ended in [(part.events.get(f"save_begin_{ago}"), part.events.get(f"save_end_{ago}"))]
            if began
        ]
        progress.saves = saves or progress.saves
        if saves and part.phase == "checkpoint":
            progress.pause, progress.paused_at = saves[-1].event, saves[-1].began
    if end := view.end:
        part = next(part for part in view.parts.values() if part.end == end)
        outcome = cast(e.Outcome, end[1] if end[1] in get_args(e.Outcome) else "exited")
        text = "the job has ended" if outcome == "exited" else f"the job's output says: {outcome}"
        job.end = Noted(e.JobEnd(end[0], None, source_of(part), 0, outcome, text), 1 << 62, end[0])


def _processes(job: Job, part: Part, rows: dict[str, list[Row]]) -> dict[str, str]:
    """Returns their keys by slot."""
    slots, source = {}, source_of(part)
    for row in sorted(rows.get("rank_pid", ()), key=lambda row: row.number("slot") or 0):
        host, pid, rank = row.get("host"), int(row.value), row.number("rank")
        key = process_key(host, pid)
        if key in job.processes and job.processes[key].rank != rank:
            key += f"#{rank}"  # two pods of one node, each with its own pids
        slots[row.get("slot") or ""] = key
        if key in job.processes:
            continue
        at = None, host, source, 0, pid
        process = job.processes[key] = Process(host, pid, source, rank, row.number("rank_of") or 0)
        process.rank_is_stated = row.get("rank_of") == "job"
        process.facts = {name: e.Setup(*at, name, row.labels[name]) for name in FACTS if name in row.labels}
        if (gpu := row.number("gpu")) is not None:
            bus = row.get("bus_id") or ""
            process.first = e.Communicator(*at, "ready", "", rank or 0, process.world, gpu=gpu)
            process.first.bus_id = bus if bus and not bus.strip("0123456789abcdefABCDEF") else None
        _devices(process, row)
        job.hosts |= {host} if host else set()
    for row in rows.get("rank_gone_timestamp_seconds", ()):
        if gone := job.processes.get(slots.get(row.get("slot") or "", "")):
            gone.liveness = e.Liveness(
                part.sidecar.time(row.value), gone.host, source, 0, gone.pid or 0, False
            )
    return slots


def _devices(process: Process, row: Row) -> None:
    at = None, process.host, process.source, 0, process.pid
    names = (row.get("host_devices") or "").split()
    if names:
        process.facts["rdma_devices"] = e.Setup(*at, "rdma_devices", " ".join(names))
    if gpudirect := row.get("gpudirect"):
        indexes = [names.index(name) for name in (row.get("device") or "").split() if name in names]
        for index in indexes or [len(names)]:
            rank = process.rank or 0
            process.channels[str(index)] = e.Channel(*at, "NET", rank, rank, None, index, gpudirect == "on")


def _evidence(job: Job, part: Part, rows: dict[str, list[Row]], slots: dict[str, str]) -> None:
    def whose(row: Row) -> tuple[str, str | None, int | None]:
        process = job.processes.get(slots.get(row.get("slot") or "", ""))
        return (
            f"{source_of(part)}, log {row.number('stream') or 0}",
            row.get("host"),
            process.pid if process else None,
        )

    def identity(row: Row) -> tuple[str | None, ...]:
        return tuple(row.get(name) for name in ("slot", "rank", "stream", "group", "group_rank", "op"))

    def values(name: str) -> dict[tuple[str | None, ...], int]:
        return {identity(row): round(row.value) for row in rows.get(name, ())}

    for row in rows.get("fault_timestamp_seconds", ()):
        time = part.sidecar.time(row.value)
        fault = fault_of(row, time, *whose(row))
        job.faults[f"{fault.text}|{fault.source}|{fault.pid}|{fault.rank}"] = Noted(fault, 0, time)
    waited, positions, sizes = (
        values(f"timeout_{name}") for name in ("waited_seconds", "position", "elements")
    )
    for row in rows.get("timeout_timestamp_seconds", ()):
        (source, host, _), key, time = whose(row), identity(row), part.sidecar.time(row.value)
        text = f"the watchdog gave up on {row.get('op') or 'a collective'} {positions.get(key, '')}".rstrip()
        timeout = e.Timeout(
            time, host, source, 0, row.number("rank"), row.number("group_rank"), positions.get(key), row.get("op"),
            text, sizes.get(key), waited=waited.get(key),
        )  # fmt: skip
        job.timeouts[row.get("rank") or f"{source}|{key}"] = Noted(timeout, 0, time)
    completed = values("group_completed")
    origin: Literal["pytorch"] = "pytorch"
    for row in rows.get("group_enqueued", ()):
        (source, host, _), key, group = whose(row), identity(row), row.get("group") or ""
        text = f"group {group}: {round(row.value)} enqueued, {completed.get(key)} completed"
        status = e.GroupStatus(
            None, host, source, 0, row.number("rank"), group, row.number("group_rank"), round(row.value),
            completed.get(key), text + " at a dump signal" * (row.get("reason") == "signal"), origin,
        )  # fmt: skip
        job.statuses[f"{origin}|{group}|{row.get('rank') or (source, key)}"] = Noted(status, 0, 0)
