"""What was seen, and what could not be."""

from collections.abc import Iterator

from fabricwatch.diagnosis.case import Case, suspects
from fabricwatch.diagnosis.waits import Waits
from fabricwatch.state.job import Job
from fabricwatch.state.recorder import State
from fabricwatch.verdict import JobSummary, listed


def _values(job: Job, name: str) -> list[str]:
    return sorted({process.facts[name].value for process in job.processes.values() if name in process.facts})


def signals(job: Job) -> list[str]:
    calls = any(member.last for group in job.groups.values() for member in group.members.values())
    origins = {getattr(noted.event, "origin", "") for noted in job.statuses.values()}
    present = {
        "steps": job.progress.last_step, "collectives": calls, "timing": job.latency.ranks,
        "traffic": job.progress.traffic.until, "ras": "ras" in origins, "dumps": "dump" in origins,
    }  # fmt: skip
    return [name for name, seen in present.items() if seen]


def summary(case: Case) -> JobSummary:
    job, step = case.job, case.job.progress.last_step
    links = {entry.partition("/")[2] for devices in _values(job, "rdma_devices") for entry in devices.split()}
    networks = [
        f"{n} ({'/'.join(sorted(links))})" if n != "Socket" and links - {n} else n
        for n in _values(job, "network")
    ]
    state = job.outcome or ("stalled" if job.stalled_at else "running")
    return JobSummary(
        job.id, state, sorted(job.hosts), case.ranks_seen(), case.ranks_expected(), _values(job, "version"),
        networks, signals(job), step.step if step else None, job.progress.step_seconds, job.progress.last or None,
    )  # fmt: skip


def job_blind_spots(case: Case, finished: bool) -> Iterator[str]:
    job, seen, expected = case.job, case.ranks_seen(), case.ranks_expected()
    present = signals(job)
    version = tuple(
        int(part) for part in max(_values(job, "version"), default="2.99").split(".")[:2] if part.isdecimal()
    )
    if expected and seen < expected:
        yield f"only {seen} of {expected} ranks are in view: give every rank's output"
    if not job.processes:
        yield "no NCCL output, so ranks are not tied to hosts or NICs: set NCCL_DEBUG=INFO"
    if not job.progress.last and not job.progress.traffic.until:
        if {"steps", "collectives"} & set(present):
            stamps = "set NCCL_DEBUG_TIMESTAMP_LEVELS=ALL, or " if version >= (2, 26) else ""
            yield f"progress lines have no times, so stalls cannot be timed: {stamps}read the log live"
        else:
            yield "nothing shows progress, so a hang would go unseen: add the trainer's output or COLL lines"
    elif job.stalled_at and not job.is_alive and not job.end and not case.timeouts:
        yield "nothing shows whether the job's processes are still there: a finished job is silent too"
    if not {"collectives", "ras", "dumps"} & set(present) and not (job.failure and job.failure.culprit):
        ras = ", or use --ras localhost:28028" if version >= (2, 24) else ""
        yield f"no counts of collectives, so a hang's culprit cannot be named: set NCCL_DEBUG_SUBSYS=INIT,BOOTSTRAP,ENV,COLL{ras}"
    if "timing" not in present:
        need = "load" if version >= (2, 28) else "upgrade to NCCL 2.28 or later and load"
        yield f"no collective timing: {need} the Inspector plugin to see stragglers and slow transfers"
    elif job.latency.rounds and not any(series.baseline for series in job.latency.series.values()):
        yield "too few steps of timing for a baseline; records of different ranks must come in time order"
    members = [member for group in job.groups.values() for member in group.members.values()]
    if any(member.last and not member.opened for member in members):
        yield "some logs were not read from their start, so their counts of collectives don't compare"
    if (finished or job.stalled_at) and (early := case.cut_short):
        yield f"the log of {case.of_process(early)} ends while its peers go on, so counts of collectives don't compare"
    for name, source in job.sources.items():
        if source.loss and source.loss.reason == "folded":
            yield f"Ray folded repeated lines in {name}, so ranks are missing from it: set RAY_DEDUP_LOGS=0"
        elif source.loss:
            yield f"torn lines in {name} make its counts unreliable: set NCCL_DEBUG_FILE=nccl.%h.%p.log"
    if finished and not job.end and not job.failure:
        yield from _loose_ends(case)
    for clue in case.all_named("port_error")[:1]:
        if case.outlived(clue.noted):
            at = f"{clue.fault.source}:{clue.fault.line}"
            yield f"the job outlived a port error on {clue.fault.host} ({at}): that link's counters would say more"


def _loose_ends(case: Case) -> Iterator[str]:
    waits = Waits(case)
    if behind := waits.roots()[0]:
        who = suspects(waits.whom[key] for key in behind)
        yield f"the input ends with {who} behind, which is normal in a running job: if it is hung, look there first"
    for clue in case.with_role("exception", "link_down")[:1]:
        yield f"no progress follows the error at {clue.fault.source}:{clue.fault.line}, but nothing shows a failure"


def fabric_blind_spots(state: State, live: bool) -> Iterator[str]:
    meters = [(port, meter) for port in state.ports.ports.values() for meter in port.meters.values()]
    compared = {meter.last.name for _, meter in meters if meter.samples > 1}
    if meters and not compared:
        yield "only one sample of each counter: increases need two"
    elif not meters:
        advice = "" if live else ": use fabricwatch run on the nodes"
        yield f"no NIC or switch counters, so pause frames and ECN marks are unknown{advice}"
    else:
        if "pause_frames" not in compared:
            yield "no pause counters: RoCE has them in ethtool's statistics; InfiniBand and EFA have none"
        if not any(port.marking for port, _ in meters):
            yield "no ECN marking rate: it needs both marked and total packet counters"
    if stuck := sorted({f"{port.name} {meter.last.name}" for port, meter in meters if meter.saturated}):
        yield f"saturated counters show no further errors: {listed(stuck)}"
    for loss in state.unusable:
        yield f"skipped {loss.source}: {loss.text}"
    if state.dropped:
        yield f"{state.dropped} samples were dropped: too many ports, devices or kinds of collective"
