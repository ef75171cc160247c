"""The engine's state as Prometheus metrics."""

from fabricwatch.alerting.latency import host_of
from fabricwatch.alerting.pages import AFTERMATH
from fabricwatch.breakdown.metrics import Windows, as_families
from fabricwatch.diagnosis.evidence.findings import transfer_ratio
from fabricwatch.diagnosis.evidence.timings import samples_of
from fabricwatch.engine import Engine
from fabricwatch.metrics.exposition import MAX_LABEL, Exposition
from fabricwatch.metrics.incidents import add_pids, incident_labels
from fabricwatch.metrics.ports import add_fabric
from fabricwatch.metrics.summaries import Summary, add_kernel_faults
from fabricwatch.state.job import Job
from fabricwatch.state.scheduling import UNKNOWN, scheduling_of

MAX_JOB_SERIES = 5000
NODE_SERIES = 900  # for 8 ranks: with the daemon's own, under 1,000
LEAST_SUMMARY = 300  # whatever the ports have taken, as on a node that also polls switches
MOST_SERIES = 1000  # for 8 ranks, all told
LEAST_BREAKDOWN = 40  # a job's shares and its two worst operations


def add_engine(out: Exposition, engine: Engine) -> bool:
    """Adds all that the engine knows. Returns false if series had to be left out."""
    state = engine.state
    whole = add_fabric(out, engine)
    firing: dict[tuple[str, str], int] = {}
    for alert in (entry.alert for entry in state.alerts.firing.values()):
        firing[alert.name, alert.severity] = firing.get((alert.name, alert.severity), 0) + 1
    for (name, severity), count in firing.items():
        out.add("alerts_firing", count, {"name": name, "severity": severity})
    for kind, count in state.seen.items():
        out.add("events", count, {"kind": kind})
    jobs = [job for job in reversed(state.jobs.values()) if not engine.is_history(job)]
    running = [job for job in jobs if not job.end]
    ports = state.ports.ports.values()
    for signal, blind in {
        "everything": not state.seen,
        "progress": any(
            engine.silence(job) is None or job.excuse == "graphs" or engine.sight.lags(job) for job in running
        ),
        "backlog": engine.sight.is_behind,
        "timing": any(not job.latency.ranks for job in running),
        "pause": not any(
            meter.last.name == "pause_frames" for port in ports for meter in port.meters.values()
        ),
        "ecn": not any(port.marking for port in ports),
    }.items():
        out.add("blind", blind, {"signal": signal})
    limit = len(out) + MAX_JOB_SERIES
    for job in jobs:
        for incident in engine.open_incidents(job):
            scheduling = scheduling_of(job)
            out.add("incident", 1, incident_labels(incident, job.id, scheduling, incident.severity))
            add_pids(out, incident, job.id, scheduling)
    if state.storm:
        out.add("incident", 1, incident_labels(state.storm, "", UNKNOWN, state.storm.severity))
    for job in running:
        if len(out) < limit:
            _add_job(out, job, engine)
            _add_latency(out, job, engine, limit)
    add_kernel_faults(out, engine, engine.config.run.host)
    whole &= _add_summaries(out, engine, jobs, limit)
    return whole and len(out) < limit


def add_breakdown(out: Exposition, engine: Engine, windows: Windows) -> bool:
    """Adds the breakdown in the room that is left, since no verdict reads it. Returns false if that was too little."""
    running = [job for job in engine.state.jobs.values() if not job.end and not engine.is_history(job)]
    ids, nodes = {job.id[:MAX_LABEL] for job in running}, _nodes(running)
    samples = [sample for sample in windows.samples if sample.labels.get("job_id") in ids]
    room = int(max(MOST_SERIES * nodes - len(out), LEAST_BREAKDOWN * nodes))
    out.include(as_families(samples[:room]))
    return len(samples) <= room


def _nodes(running: list[Job]) -> float:
    return max(1.0, sum(len(job.processes) for job in running) / 8)


def _add_summaries(out: Exposition, engine: Engine, jobs: list[Job], limit: int) -> bool:
    ended = [
        job for job in jobs if job.end and (job.end.time or job.last_active) > engine.state.now - AFTERMATH
    ]
    running = [job for job in jobs if not job.end]
    nodes = _nodes(running)
    room = min(limit, int(max(NODE_SERIES * nodes, len(out) + LEAST_SUMMARY * nodes)))
    whole, done = True, set()
    # Attempts can share an id. The latest comes first, and speaks for it.
    for job in (*running, *sorted(ended, key=lambda job: not job.failure)):
        if job.id not in done and len(out) < (limit if not job.end else room + 20):
            done.add(job.id)
            whole &= Summary(out, engine, job).add(room) or bool(job.end and not job.failure)
    return whole


def _add_job(out: Exposition, job: Job, engine: Engine) -> None:
    labels = {"job_id": job.id}
    out.add("job_ranks", sum(bool(process.pid) for process in job.processes.values()), labels)
    if (silence := engine.silence(job)) and not (job.progress.is_finishing and not job.is_alive):
        seconds = max(0.0, engine.state.now - silence.since)
        # The engine discounts silence that it could not have seen, and the rule must too.
        out.add("job_silence_seconds", seconds if job.stalled_at else min(seconds, silence.limit), labels)
        out.add("job_stall_limit_seconds", silence.limit, labels)
    if step := job.progress.step_seconds:
        out.add("job_step_seconds", step, labels)
    if shares := [
        slow.harm.step_share for slow in job.step_times.incidents if slow.harm and not job.stalled_at
    ]:
        out.add("job_step_loss_ratio", max(shares), labels)
    out.add("drift_score", 0 if job.stalled_at else job.drift.score, labels)


def _add_latency(out: Exposition, job: Job, engine: Engine, limit: int) -> None:
    latency, job_id = job.latency, job.id
    if not latency.ranks:
        return
    out.add("slow_collectives", latency.slow, {"job_id": job_id})
    keys = job.timed_groups
    ratios: dict[tuple[str, str], float] = {}
    tails: dict[tuple[str, str], float] = {}
    comm_ranks: dict[tuple[str, str], int] = {}
    for series in latency.series.values():
        comm_ranks |= {(process, series.first.comm_id): rank for rank, process in series.members.items()}
        key = keys[series.first.comm_id], series.first.op
        if (
            ratio := transfer_ratio(samples_of(series, latency.elapsed), engine.config.latency)
        ) is not None and not job.stalled_at:
            ratios[key] = max(ratio, ratios.get(key, 0))
        if (share := series.tail.sure_share) is not None:
            tails[key] = max(share, tails.get(key, 0))
    for family, worst in ("collective_transfer_ratio", ratios), ("collective_tail_ratio", tails):
        for (comm, op), ratio in worst.items():
            if len(out) < limit:
                out.add(family, ratio, {"job_id": job_id, "comm": comm, "op": op})
    for process, rank in latency.ranks.items():
        # Only the communicator between nodes is of use to a rule that compares nodes.
        across = [(moved, comm) for comm, moved in rank.moved.items() if (process, comm) in comm_ranks]
        across = [entry for entry in across if latency.shapes[entry[1]][1] != 1]
        if not across or len(out) >= limit:
            continue
        comm = max(across, key=lambda entry: (entry[1] == rank.replicas, entry))[1]
        labels = {
            "job_id": job_id,
            "host": host_of(job, process),
            "comm": keys[comm],
            "rank": str(comm_ranks[process, comm]),
        }
        out.add("rank_communication_seconds", rank.communication, labels)
        for op, totals in rank.totals[comm].items():
            out.add("collective_duration_seconds", totals.seconds, labels | {"op": op}, "_sum")
            out.add("collective_duration_seconds", totals.calls, labels | {"op": op}, "_count")
