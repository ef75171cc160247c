"""What was seen of a job, and what could not be. Blind is not healthy, so every verdict lists its blind spots."""

from collections.abc import Iterator

from fabricwatch.diagnosis import quiet
from fabricwatch.diagnosis.evidence.adapters import SOURCES
from fabricwatch.diagnosis.evidence.errors import is_outlived
from fabricwatch.diagnosis.evidence.standings import named
from fabricwatch.diagnosis.evidence.stored import StoredCase
from fabricwatch.diagnosis.settings import SOCKETS
from fabricwatch.events import GroupStatus
from fabricwatch.masking import mask
from fabricwatch.state.job import Job
from fabricwatch.state.scheduling import scheduling_of
from fabricwatch.state.state import State
from fabricwatch.verdict import JobSummary, listed

NO_PROGRESS = "nothing shows progress, so a hang would go unseen: add the trainer's output or COLL lines"
# The NCCL versions that brought these.
WITH_RAS, WITH_STAMPS, WITH_PROBE = (2, 24), (2, 26), (2, 27)
_SKIPPED = {
    "unread": "can no longer be read, so its positions are not used",
    "calls": "skipped calls past its limits, so its positions are not used",
    "communicators": "lacks some communicators, so its positions are not used",
    "network_work": "skipped connections past its limit, so a stuck or slow one may go unseen",
    "forwarded_work": "does not follow what it sends for other ranks (PXN), so a stuck or slow connection may go unseen",
    "timings": "could not time some calls",
    "records": "had timings that were overwritten or damaged before they were read",
}


def no_timing(can_load: bool = True) -> str:
    need = "load" if can_load else "upgrade to NCCL 2.27 or later and load"
    return f"no collective timing: {need} the probe (fabricwatch probe env) or Inspector to see stragglers and slow transfers"


def _values(job: Job, name: str) -> list[str]:
    return sorted({process.facts[name].value for process in job.processes.values() if name in process.facts})


def _nccl_has(job: Job, since: tuple[int, int]) -> bool:
    """Says whether the job's NCCL is at least that version.

    A job that printed no version is taken to have a recent one.
    """
    versions = [
        tuple(int(n) for n in text.split(".")[:2] if n.isdecimal()) for text in _values(job, "version")
    ]
    return max(versions, default=since) >= since


def signals(job: Job) -> list[str]:
    """Names the kinds of evidence that the job has given."""
    calls = any(member.last for group in job.groups.values() for member in group.members.values())
    present = {
        "steps": job.progress.last_step, "collectives": calls, "timing": job.latency.ranks,
        "traffic": job.progress.traffic.until, "probe": "probe" in job.progress.signals,
    }  # fmt: skip
    origins = {line.event.origin for line in job.statuses.values() if isinstance(line.event, GroupStatus)}
    reported = [
        source.signal for origin, source in reversed(SOURCES.items()) if origin in origins and source.signal
    ]
    return [name for name, seen in present.items() if seen] + reported


def state_of(case: StoredCase) -> str:
    outcome = case.course.outcome
    if outcome == "completed" and case.job.failure:
        return "failed"
    return outcome or ("stalled" if case.job.stalled_at else "running")


def summary(case: StoredCase) -> JobSummary:
    job, course, step = case.job, case.course, case.job.progress.last_step
    links = {entry.partition("/")[2] for devices in _values(job, "rdma_devices") for entry in devices.split()}
    networks = [
        f"{n} ({'/'.join(sorted(links))})" if n != SOCKETS and links - {n} else n
        for n in _values(job, "network")
    ]
    state, end_reason = state_of(case), course.end_reason
    if course.outcome == "completed" != state:
        stopped = course.cancellation and course.cancellation.event.reason
        end_reason = f"{stopped or 'a failure'}, though its output says that it completed"
    return JobSummary(
        job.id, state, sorted(job.hosts), case.ranks_seen, case.ranks_expected, _values(job, "version"), networks,
        signals(job), step.step if step else None, job.progress.step_seconds, job.progress.last or None,
        workload=scheduling_of(job).workload,
        sources=sorted(job.sources), started_at=job.first_seen or None,
        ended_at=(course.ended_at or job.last_active or None) if job.end else None, end_reason=end_reason and mask(end_reason),
        quiet=quiet.in_words(case),
    )  # fmt: skip


def job_blind_spots(case: StoredCase, finished: bool) -> Iterator[str]:
    job, seen, expected = case.job, case.ranks_seen, case.ranks_expected
    if expected and seen < expected:
        yield f"only {seen} of {expected} ranks are in view: give every rank's output"
    if all(process.probe and not process.log for process in job.processes.values()):
        yield "no NCCL output, so ranks are not tied to hosts or NICs: set NCCL_DEBUG=INFO"
    yield from _missing_signals(case)
    yield from _lost_lines(case, finished)
    yield from _gaps_of_probes(case, finished)
    if finished and not job.end and not job.failure:
        yield from _loose_ends(case)
    for fault in [error.event for error in case.errors if error.signature.shows == "not_finite"][:1]:
        yield f"its latest loss or gradient norm is NaN ({fault.source}:{fault.line}), which no verdict judges"
    for error in [error for error in case.every_error if error.signature.role == "link_down"][:1]:
        if is_outlived(error, case.course):
            fault = error.event
            at = f"{fault.host} ({fault.source}:{fault.line})"
            yield f"the job outlived a port error on {at}: that link's counters would say more"


def _missing_signals(case: StoredCase) -> Iterator[str]:
    job, present = case.job, set(signals(case.job))
    if job.excuse == "graphs" and not job.end:
        yield quiet.GRAPHS
    if job.progress.last or job.progress.traffic.until or job.progress.served_at:
        if job.stalled_at and not job.is_alive and not job.end and not case.timeouts:
            yield "nothing shows whether the job's processes are still there: a finished job is silent too"
    elif present & {"steps", "collectives"}:
        stamps = "set NCCL_DEBUG_TIMESTAMP_LEVELS=ALL, or " if _nccl_has(job, WITH_STAMPS) else ""
        yield f"progress lines have no times, so stalls cannot be timed: {stamps}read the log live"
    else:
        yield NO_PROGRESS
    has_positions = present & {"collectives", "probe", *(source.signal for source in SOURCES.values())}
    if not has_positions and not (job.failure and job.failure.culprit):
        ras = ", or use --ras localhost:28028" if _nccl_has(job, WITH_RAS) else ""
        yield f"no counts of collectives, so a hang's culprit cannot be named: set NCCL_DEBUG_SUBSYS=INIT,BOOTSTRAP,ENV,COLL{ras}"
    if "timing" not in present:
        yield no_timing(_nccl_has(job, WITH_PROBE))
    elif job.latency.rounds and not any(series.baseline for series in job.latency.series.values()):
        yield "too few steps of timing for a baseline; records of different ranks must come in time order"


def _lost_lines(case: StoredCase, finished: bool) -> Iterator[str]:
    job = case.job
    if any(
        member.last and not member.opened
        for group in job.groups.values()
        for member in group.members.values()
    ):
        yield "some logs were not read from their start, so their counts of collectives don't compare"
    if (finished or job.stalled_at) and (early := case.calls.cut_short):
        yield f"the log of {early} ends while its peers go on, so counts of collectives don't compare"
    for name, source in job.sources.items():
        if source.loss and source.loss.reason == "folded":
            yield f"Ray folded repeated lines in {name}, so ranks are missing from it: set RAY_DEDUP_LOGS=0"
        elif source.loss and source.loss.reason != "torn" and case.calls.has_lost_lines(name):
            yield f"lines of {name} may be lost, so counts of collectives don't compare: {source.loss.text}"
        elif source.loss and source.loss.reason == "torn":
            yield f"torn lines in {name} make its counts unreliable: set NCCL_DEBUG_FILE=nccl.%h.%p.log"


def _gaps_of_probes(case: StoredCase, finished: bool) -> Iterator[str]:
    for kind, words in _SKIPPED.items():
        if whom := [who for who, sample in case.probes if kind in sample.skipped]:
            yield f"the probe of {named(whom)} {words}"
    if finished and not case.job.failure and not case.course.completion:
        for who, _ in [probed for probed in case.probes if probed.sample.is_in_a_call][:1]:
            yield f"{who} was in a call at the end of its probe's file, and nothing shows for how long: add the job's output"


def _loose_ends(case: StoredCase) -> Iterator[str]:
    if behind := [lag.who for lag in case.waits.proved.values()]:
        yield f"the input ends with {named(behind)} behind, which is normal in a running job: if it is hung, look there first"
    for fault in [error.event for error in case.with_role("crash", "exception", "link_down")][:1]:
        yield f"no progress follows the error at {fault.source}:{fault.line}, but nothing shows a failure"


def fabric_blind_spots(state: State, live: bool) -> Iterator[str]:
    meters = [(port, meter) for port in state.ports.ports.values() for meter in port.meters.values()]
    compared = {meter.last.name for _, meter in meters if meter.samples > 1}
    if not meters:
        advice = "" if live else ": use fabricwatch run on the nodes"
        yield f"no NIC or switch counters, so pause frames and ECN marks are unknown{advice}"
    elif not compared:
        yield "only one sample of each counter: increases need two"
    else:
        if "pause_frames" not in compared:
            yield "no pause counters: RoCE has them in ethtool's statistics; InfiniBand and EFA have none"
        if not any(port.marking for port, _ in meters):
            yield "no ECN marking rate: it needs both marked and total packet counters"
    if stuck := sorted({f"{port.name} {meter.last.name}" for port, meter in meters if meter.saturated}):
        yield f"saturated counters show no further errors: {listed(stuck)}"
    for loss in state.unusable:
        yield f"skipped {loss.source}: {mask(loss.text)}"
    if state.dropped:
        yield f"{state.dropped} samples were dropped: too many ports, devices or kinds of collective"
