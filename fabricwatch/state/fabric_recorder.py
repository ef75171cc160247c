"""Applies the events that belong to a host or a switch, and to whichever job is on it."""

from collections.abc import Callable
from typing import Any

from msgspec import structs

from fabricwatch import events as e
from fabricwatch.config import Config
from fabricwatch.parsing.tables import Tables
from fabricwatch.state import naming
from fabricwatch.state.job import Recorded
from fabricwatch.state.jobs import Jobs
from fabricwatch.state.state import State
from fabricwatch.state.topology import MAX_ENTRIES

MAX_HOST_FAULTS = 4096


class FabricRecorder:
    def __init__(self, state: State, jobs: Jobs, config: Config, tables: Tables) -> None:
        self._state, self._jobs, self._config = state, jobs, config
        rows = tables.signatures.rows
        self._of_hosts = {row.name for row in rows if row.role in ("gpu", "host_link_down")}
        self._by_xid = {xid: row for row in reversed(rows) for xid in row.xids}
        self.handlers: dict[type[e.Event], Callable[[Any, float], None]] = {
            e.Counter: self._counter, e.Buffer: self._buffer, e.Histogram: self._histogram, e.Link: self._link,
            e.Neighbour: self._neighbour, e.Gpu: self._gpu, e.Placement: self._placement,
        }  # fmt: skip

    def take_if_of_host(self, fault: e.Fault, key: str) -> bool:
        """Records a kernel's line. Returns false for any other, which is a job's."""
        if fault.name not in self._of_hosts:
            if fault.source == e.KERNEL:
                self._killed(fault, key)
            return fault.source == e.KERNEL
        state, faults = self._state, self._state.host_faults
        state.order += 1
        faults.pop(key, None)
        faults[key] = Recorded(fault, state.order, fault.observed or fault.time or 0.0)
        if len(faults) > MAX_HOST_FAULTS:
            del faults[next(iter(faults))]
        for job in self._jobs.active.values():
            job.revision += 1
        return True

    def _killed(self, fault: e.Fault, key: str) -> None:
        """Gives the kernel's line about a killed process to the job that it was in. Others' are dropped."""
        pod, time = (fault.details or {}).get("pod"), fault.observed or fault.time or 0.0
        for job in self._jobs.active.values():
            hosts = job.hosts_on(fault.host) if job.first_seen <= time else ()
            # A pid in a pod and one outside may be the same number.
            there = [p for p in job.processes.values() if p.host in hosts and naming.pod_uid(p.source) == pod]
            rank = next((process for process in there if process.pid == fault.pid), None)
            if rank or (there and pod):
                # A rank's death ends the job. Any other process of its pod may be one that it can do without.
                details = {"uncaught": "true"} if rank else None
                told = structs.replace(
                    fault, host=(rank or there[0]).host, pid=rank and rank.pid, details=details
                )
                self._state.order += 1
                calls = job.calls_by(rank) if rank else 0
                job.faults[key] = Recorded(told, self._state.order, time, 0, calls, self._state.now)
                job.last_seen, job.revision = max(job.last_seen, time), job.revision + 1

    def _counter(self, event: e.Counter, time: float) -> None:
        carried = self._state.ports.count(event, time or self._state.now, self._config)
        if carried and event.host:
            for job in self._jobs.active.values():
                if not job.end and (hosts := job.hosts_on(event.host)) and job.spans_nodes:
                    own = any(event.device in self._jobs.devices(job, host) for host in hosts)
                    job.progress.carried(*carried, own, self._config.stall)

    def _placement(self, event: e.Placement, time: float) -> None:
        # A source outlives a job, so the attempts before the latest are placed too.
        for job in self._jobs.all.values():
            if event.host and event.source in job.sources and event.host in job.hosts:
                job.placements[event.host] = event
                job.revision += 1

    def _buffer(self, event: e.Buffer, time: float) -> None:
        self._state.ports.fill(event, time or self._state.now, self._config)

    def _histogram(self, event: e.Histogram, time: float) -> None:
        self._state.ports.histogram(event, time or self._state.now)

    def _link(self, event: e.Link, time: float) -> None:
        self._state.topology.add(event)
        self._state.ports.link(event, time or self._state.now)

    def _neighbour(self, event: e.Neighbour, time: float) -> None:
        self._state.topology.add(event)

    def _gpu(self, event: e.Gpu, time: float) -> None:
        """Records a GPU's sample. A new Xid in it means what the kernel's line would."""
        topology, key = self._state.topology, f"{event.source}|{event.host}|{event.index}"
        known = topology.gpus.get(event.host or "", {}).get(str(event.index))
        topology.add(event)
        topology.note_throttling(event, known, time)
        if time and len(topology.gpus_since) < MAX_ENTRIES:
            topology.gpus_since.setdefault(key, time)
        if not known or not event.xid or event.xid == known.xid:
            return
        # The first sample's Xid may be weeks old. But an exporter can leave the series out until there is one.
        is_new = known.xid is not None or time > topology.gpus_since.get(key, time)
        if is_new and (row := self._by_xid.get(event.xid)) and (bus := event.bus_id or known.bus_id):
            text = f"GPU {event.index} of {event.host} reports Xid {event.xid}"
            fault = e.Fault(
                event.time, event.host, event.source, event.line, row.name, text, observed=event.observed
            )
            fault.details = {"pci": bus[:-1] or "0", "xid": str(event.xid)}
            self.take_if_of_host(fault, f"{key}|{event.xid}")
