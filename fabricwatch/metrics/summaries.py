"""What the fleet verdict needs to know of one node's share of a job. ``fleet/`` reads it back.

A rank is known by its ``slot``, its place among the job's processes on this sidecar: it may have no
global rank yet. What does not fit is left out whole and said so, since half a count would accuse.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

from fabricwatch import events as e
from fabricwatch.diagnosis import coverage
from fabricwatch.diagnosis.evidence.errors import Error, Wait
from fabricwatch.diagnosis.evidence.moments import CLOCK_SKEW
from fabricwatch.diagnosis.evidence.positions import PAIR
from fabricwatch.diagnosis.evidence.roster import Who
from fabricwatch.diagnosis.failure import busy_gpus
from fabricwatch.engine import Engine
from fabricwatch.metrics import call_signatures as signatures
from fabricwatch.metrics import probes
from fabricwatch.metrics.exposition import MAX_LABEL, Exposition
from fabricwatch.metrics.incidents import next_step_label
from fabricwatch.state.call_order import COLLECTIVES, received_from, sent_to
from fabricwatch.state.groups import Group, Member
from fabricwatch.state.job import Job
from fabricwatch.state.jobs import process_key
from fabricwatch.state.processes import Process
from fabricwatch.state.scheduling import scheduling_of
from fabricwatch.state.silence import Silence

Labels = Mapping[str, str | None]
Sample = tuple[str, float, Labels]

FACTS = ("version", "network", "bootstrap", "out_of_band", "ring_gpudirect")
# The parts of a message that the diagnosis reads. Each is a name, an address or a small number.
DETAILS = (
    "device", "peer", "local", "remote", "type", "xid", "pci", "netdev", "first", "second", "ranks", "joined",
    "expected", "uncaught", "waiter",
)  # fmt: skip
EVERY_PEER = "all"
UNKNOWN_COMM = "unknown"
MAX_FAULTS = 96
MAX_SUSPECTS = 32
MAX_HOSTS = 8
SAVES = 4
MAX_LOCATED = (
    512  # ranks; the cost of finding their NICs grows with the square, and more would not fit anyway
)
MAX_KERNEL_FAULTS, KERNEL_FAULT_LIFE = 16, 3600
NEXT_LINE = 0.02  # seconds


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def _names(names: list[str]) -> str:
    """Joins device names for a label, or gives none, since a name cut short would be another device's."""
    return joined if len(joined := " ".join(names)) <= MAX_LABEL else ""


def _gpudirect(process: Process) -> str | None:
    channel = process.rdma_channel
    return None if not channel else "on" if channel.gpudirect else "off"


def _phase(job: Job, silence: Silence | None) -> str:
    """Names what the job is doing. Most names tell the other nodes why they may hear nothing."""
    progress, excuse = job.progress, silence.excuse if silence else "paused"
    if excuse == "paused" and isinstance(progress.pause, e.Checkpoint):
        return "checkpoint"
    if excuse == "graphs" and job.is_polled:
        return "graphs"
    if not job.stalled_at:
        if excuse in ("saving", "suspended"):
            return "checkpoint" if excuse == "saving" else excuse
        if progress.is_server:
            return "serving"
        if excuse == "working" or (excuse == "paused" and progress.pause):
            return "evaluation"
    return (
        "finishing"
        if progress.is_finishing
        else "running"
        if progress.started or progress.is_server
        else "starting"
    )


class Summary:
    def __init__(self, out: Exposition, engine: Engine, job: Job) -> None:
        self._out, self._engine, self._job = out, engine, job
        self._case = engine.case(job)
        self._nodes = job.nodes
        self._slots = {key: str(slot) for slot, key in enumerate(job.processes)}
        self._streams = {source: str(number) for number, source in enumerate(job.sources)}
        self._id = {"job_id": job.id}
        self._timed = set(job.timed_groups.values())
        self._counted = False

    def _node(self, host: str | None) -> str | None:
        return self._nodes.get(host or "", host)

    def _add(self, family: str, value: float, **labels: str | None) -> None:
        self._out.add(family, value, {**self._id, **labels})

    def _fits(self, samples: list[Sample], limit: int) -> bool:
        if len(self._out) + len(samples) > limit:
            return False
        for family, value, labels in samples:
            self._add(family, value, **labels)
        return True

    def add(self, limit: int) -> bool:
        """Adds the job's series, up to a limit on all series. Returns false if some did not fit."""
        job = self._job
        self._add_course()
        if job.end and not job.failure and job.outcomes != {"exited"}:
            return True
        self._add_info()
        self._add_verdicts()
        ranks = self._fits(list(self._ranks()), limit)
        faults, timeouts = self._evidence(limit) if ranks else ([], None)
        evidence = all(self._fits([fault], limit) for fault in faults)
        # Before the timeouts: a job's console has those of every node's ranks.
        probed = ranks and self._add_probes(limit)
        calls = ranks and self._add_calls(limit)
        evidence &= timeouts is not None and self._fits(timeouts, limit)
        probed &= ranks and self._add_connections(limit)
        seen = {"summary": calls, "evidence": evidence and probed, "counts": self._counted or job.end}
        seen["backlog"] = not self._engine.sight.lags(job)
        for signal in (signal for signal, whole in seen.items() if not whole):
            self._add("job_blind", 1, signal=signal)
        return calls and evidence and probed

    def _stalled_probes(self) -> dict[str, e.Probe]:
        """Returns the probes' samples by slot. Those of a running job are too far apart in time to compare."""
        job = self._job
        processes = job.processes.items() if job.stalled_at or self._case.timeouts else ()
        return {self._slots[key]: process.probe for key, process in processes if process.probe}

    def _add_probes(self, limit: int) -> bool:
        self._counted |= any(process.probe for process in self._job.processes.values())
        each = [list(probes.positions(slot, sample)) for slot, sample in self._stalled_probes().items()]
        return all(self._fits(samples, limit) for samples in each)

    def _add_connections(self, limit: int) -> bool:
        wires = {self._slots[key]: p.wires for key, p in self._job.processes.items() if p.wires}
        samples = [*probes.slow_wires(wires), *probes.chunks(self._stalled_probes())]
        return all(self._fits([sample], limit) for sample in samples)

    def _add_course(self) -> None:
        job, engine, progress = self._job, self._engine, self._job.progress
        silence = engine.silence(job)
        phase = _phase(job, silence)
        self._add(
            "job_watched_timestamp_seconds", engine.sight.watched_until(job, engine.state.now), phase=phase
        )
        logged = max(progress.last, progress.paused_at, progress.activity.moved_at)
        times = {
            "progress": silence.since if silence else progress.last,
            # This one is given only while traffic stands in for the logs.
            "logged": logged if silence and silence.since > logged else None,
            "stall": job.stalled_at,
            "start": job.first_seen,
            "step_baseline": progress.history.learned_at,
            "traffic": progress.traffic.until,
            "traffic_watched": progress.traffic.watched_until,
        }
        for ago, save in enumerate(reversed(progress.saves[-SAVES:])):
            times |= {f"save_begin_{ago}": save.began, f"save_end_{ago}": save.ended}
        for event, time in times.items():
            if time:
                self._add("job_event_timestamp_seconds", time, event=event)
        if job.end:
            outcome = coverage.state_of(self._case)
            self._add("job_end_timestamp_seconds", job.end.time or job.last_active, outcome=outcome)
        if job.size:
            self._add("job_world_size", job.size)
        if progress.history.baseline and not job.end:
            self._add("job_step_baseline_seconds", progress.history.baseline)
        if not job.end and (self._case.course.is_alive or (job.stalled_at and busy_gpus(self._case))):
            self._add("job_alive", 1)

    def _add_info(self) -> None:
        job, by_host = self._job, dict[str | None, list[Process]]()
        for process in job.processes.values():
            if process.pid:
                by_host.setdefault(process.host, []).append(process)
        signals = " ".join(coverage.signals(job) + job.latency.traits)
        workload, namespace, user, _ = scheduling_of(job)
        # Under Kubernetes a series without a namespace or a pod gets its scrape's, which may not be the job's.
        names = {"workload": workload, "namespace": namespace, "job_namespace": namespace, "user": user}
        if not by_host:
            self._add("job_info", 1, signals=signals, **names)
        for host, processes in list(by_host.items())[:MAX_HOSTS]:
            facts = {name: p.facts[name].value for p in processes for name in FACTS if name in p.facts}
            states = {_gpudirect(process) for process in processes} - {None}
            off = states == {"off"} or (not states and facts.get("ring_gpudirect") == "0")
            pod = placed.pod if (placed := job.placements.get(host or "")) else None
            self._add(
                "job_info", 1, host=self._node(host), signals=signals, version=facts.get("version"),
                network=facts.get("network"), gpudirect="off" if off else None, pod=pod, job_pod=pod, **names,
            )  # fmt: skip

    def _add_verdicts(self) -> None:
        """Adds what this sidecar can prove alone, as one with RAS can."""
        job, case = self._job, self._case
        slow = [s.incident for s in job.slowdowns.values() if s.incident.resolved_at is None and not job.end]
        slow += [] if job.end else job.step_times.incidents
        if not job.failure and not slow:
            return
        expected = case.ranks_expected
        seen = case.ranks_seen if job.failure else len(job.processes)
        whole = (expected and seen >= expected) or (job.failure and "ras" in coverage.signals(job))
        for incident in [job.failure] if job.failure else slow:
            self._add(
                "verdict_timestamp_seconds", incident.started_at or self._engine.state.now, cause=incident.cause,
                confidence=incident.confidence, severity=incident.severity, owner=incident.owner,
                # A step line speaks for the whole job, whichever node prints it.
                view="job" if whole or incident in job.step_times.incidents else "node",
                state="stopped" if job.failure else "slow",
                reason=incident.reason, action=incident.action, next_step=next_step_label(incident),
            )  # fmt: skip
            culprit = incident.culprit
            named = [
                *(("host", host) for host in culprit.hosts),
                *(("device", device) for device in culprit.devices),
                *(("switch_port", port) for port in culprit.switch_ports),
                *(("rank", str(rank)) for rank in culprit.ranks),
            ]
            for kind, name in named[:MAX_SUSPECTS]:
                self._add("verdict_culprit", 1, cause=incident.cause, kind=kind, name=name)

    def _ranks(self) -> Iterator[Sample]:
        job, devices = self._job, dict[str | None, str]()
        located = len(job.processes) <= MAX_LOCATED
        for key, process in job.processes.items():
            first, host, slot = process.first, process.host, self._slots[key]
            if located and host not in devices:
                devices[host] = _names(job.devices(host))
            labels = {
                "slot": slot,
                "host": self._node(host),
                "rank": None if process.several_ranks else _text(process.rank),
                "rank_of": "job" if process.rank_is_stated else str(process.world),
                "gpu": _text(first.gpu if first else None),
                "bus_id": first.bus_id if first else None,
                "device": _names(job.devices(host, process.pid, exact=True)) if located else None,
                "host_devices": devices.get(host),
                "gpudirect": _gpudirect(process),
                **{name: process.facts[name].value for name in FACTS if name in process.facts},
            }
            if process.pid:
                yield "rank_pid", process.pid, labels
            # One that closed its communicators first has merely finished.
            closed = process.comms and all(
                job.groups[group].members[rank].state == "closed" for group, rank in process.comms.values()
            )
            if process.liveness and not process.liveness.alive and not closed:
                yield "rank_gone_timestamp_seconds", process.liveness.time or 0, {"slot": slot}
            if process.liveness and process.state == "stopped":
                yield "rank_stopped_timestamp_seconds", process.liveness.time or 0, {"slot": slot}

    def _whose(self, event: e.Event, who: Who) -> dict[str, str | None]:
        job = self._job
        source = job.sources.get(event.source)
        hosts = (
            {job.processes[key].host or "" for key in source.processes if key in job.processes}
            if source
            else ()
        )
        return {
            "slot": self._slots.get(process_key(who.host, who.pid)) if who.pid else None,
            "rank": _text(who.rank),
            "host": self._node(who.host or (min(hosts) if len(hosts) == 1 and who.rank is None else None)),
            "stream": self._streams.get(event.source),
        }

    def _evidence(self, limit: int) -> tuple[list[Sample], list[Sample] | None]:
        """Returns the errors, and what the watchdogs said unless that cannot fit."""
        case = self._case
        standing = {id(error) for error in case.errors}
        errors = [
            error
            for error in case.every_error
            if id(error) in standing or error.signature.shows == "unusable_device"
        ]
        # Of thousands of errors the first say most, and their consequences least.
        errors = sorted(errors, key=lambda error: error.signature.role in ("consequence", "hint"))[
            :MAX_FAULTS
        ]
        times = _in_order([*errors, *case.timeouts])
        faults = [_fault(error, times[id(error)], self._whose(error.event, error.who)) for error in errors]
        if len(case.timeouts) >= limit:
            return faults, None
        samples: list[Sample] = []
        for wait in case.timeouts:
            event = wait.event
            labels = self._whose(event, wait.who) | {
                "group_rank": _text(event.group_rank),
                "op": event.op,
                "group": event.group,
            }
            values = {
                "timeout_timestamp_seconds": times[id(wait)], "timeout_waited_seconds": event.waited,
                "timeout_position": event.seq, "timeout_elements": event.numel_in,
            }  # fmt: skip
            samples += [(family, value, labels) for family, value in values.items() if value is not None]
        for status in (report.status for report in case.reports["pytorch"][:limit]):
            labels = self._whose(status, case.roster.writer_of(status))
            labels |= {"group": status.group, "group_rank": _text(status.group_rank)}
            labels["reason"] = "signal" if status.signalled else "timeout"
            counts = {"group_enqueued": status.enqueued, "group_completed": status.completed}
            samples += [(family, value, labels) for family, value in counts.items() if value is not None]
        return faults, samples

    def _add_calls(self, limit: int) -> bool:
        job, whole, unused = self._job, True, []
        groups = sorted(job.groups.values(), key=lambda group: (group.key != job.world, -group.nranks))
        compared = []
        for group in groups:
            members = group.members.values()
            if group.key != job.world and (group.nranks == 1 or all(m.state == "closed" for m in members)):
                continue
            countable = self._case.calls.is_countable(group)
            samples = [
                s for rank, m in group.members.items() for s in self._member(group, rank, m, countable)
            ]
            if group.key != job.world and not any(member.last for member in members):
                unused.append(samples)
            elif self._fits(samples, limit):
                compared += [group] * (countable and len(members) < group.nranks)
            else:
                whole = False
        words = {group.key: signatures.pack(group.window) for group in compared}
        for index in range(signatures.WORDS):
            latest = [(key, packed[index]) for key, packed in words.items() if index < len(packed)]
            self._fits(
                [("comm_signatures", w, {"comm": key, "word": str(index)}) for key, w in latest], limit
            )
        if job.stalled_at or self._case.timeouts:
            for process in job.processes.values():
                self._fits(list(self._order(process)), limit)
        for samples in unused:
            self._fits(samples, limit)
        return whole

    def _order(self, process: Process) -> Iterator[Sample]:
        """Yields the order of a process's latest calls. Half an order would mislead, so it fits whole or not at all."""
        for key, rank in process.comms.values():
            member = self._job.groups[key].members[rank]
            order = self._case.calls.order_of(member) if self._job.groups[key].identity != "none" else {}
            lines: dict[int, Labels] = {COLLECTIVES: {}}
            lines |= {sent_to(peer): {"direction": "send", "peer": str(peer)} for peer in member.sent}
            lines |= {
                received_from(peer): {"direction": "recv", "peer": str(peer)} for peer in member.received
            }
            for line, ages in order.items():
                labels = {"slot": self._slots[member.process], "comm": key, **lines.get(line, {})}
                for word, bits in signatures.pack_order(ages).items():
                    yield "rank_call_order", bits, labels | {"word": str(word)}

    def _member(self, group: Group, rank: int, member: Member, countable: bool) -> Iterator[Sample]:
        full = countable and self._case.calls.sees_all_of(member)
        self._counted |= full
        # An address in one process says nothing to another node, and its key here holds a pid.
        name = group.key if group.identity != "none" else UNKNOWN_COMM
        labels = {"slot": self._slots[member.process], "comm": name}
        yield "rank_calls", member.calls, labels | {
            "comm_rank": str(rank) if group.identity != "none" else None, "nranks": str(group.nranks),
            "state": member.state, "counted": "all" if full else "some" if member.last else "none",
            "timed": "yes" if group.key in self._timed else None,
        }  # fmt: skip
        if not full:
            return
        for direction, counts in (("send", member.sent), ("recv", member.received)):
            usual = None
            if len(counts) > PAIR and len(counts.keys() - {rank}) == group.nranks - 1:  # an all-to-all
                usual = Counter(counts.values()).most_common(1)[0][0]
                yield "rank_transfers", usual, labels | {"direction": direction, "peer": EVERY_PEER}
            for peer, count in counts.items():
                if count != usual and peer != rank:
                    yield "rank_transfers", count, labels | {"direction": direction, "peer": str(peer)}
        if (dispute := group.dispute) and member.calls > dispute.position:
            call = signatures.signature(dispute.others.get(rank, dispute.first))
            yield "rank_dispute", (member.calls - dispute.position) << signatures.BITS | call, labels


def _in_order(lines: list[Error | Wait]) -> dict[int, float]:
    """Gives each line a time. Those that were read together have one, so each gets a little more than the last."""
    times, latest = {}, dict[str, float]()
    for line in sorted(lines, key=lambda line: line.at.places[line.event.source]):
        time, after = line.at.time or line.read_at, latest.get(line.event.source, 0) + NEXT_LINE
        times[id(line)] = latest[line.event.source] = after if after - CLOCK_SKEW < time < after else time
    return times


def _fault(error: Error, time: float, whose: Labels) -> Sample:
    details = {name: error.detail(name) for name in DETAILS} | {
        "uncaught": "true" if error.uncaught else None
    }
    return "fault_timestamp_seconds", time, {"signature": error.event.name, **details, **whose}


def add_kernel_faults(out: Exposition, engine: Engine, host: str | None) -> None:
    """Adds the kernel's latest errors, which belong to the host and to whichever job is on it."""
    for line in list(engine.state.host_faults.values())[-MAX_KERNEL_FAULTS:]:
        if isinstance(fault := line.event, e.Fault) and line.time > engine.state.now - KERNEL_FAULT_LIFE:
            details = {name: (fault.details or {}).get(name) for name in DETAILS}
            labels = {"signature": fault.name, "host": fault.host or host, **details}
            out.add("kernel_fault_timestamp_seconds", line.time, labels)
