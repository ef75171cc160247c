"""A job's roster out of the sidecars' summaries. Each sidecar knows its own ranks by slot."""

from collections import Counter

from fabricwatch import events as e
from fabricwatch.diagnosis.evidence.roster import Participant, Roster, Who
from fabricwatch.fleet.client import Row
from fabricwatch.fleet.overview import JobView, Part
from fabricwatch.metrics.summaries import FACTS
from fabricwatch.state.jobs import process_key
from fabricwatch.verdict import Evidence


class Ranks:
    def __init__(self, view: JobView) -> None:
        self._processes: dict[str, Participant] = {}
        self._devices: dict[tuple[str | None, int | None], list[str]] = {}
        self._keys: dict[tuple[str, str], str] = {}  # by sidecar and slot
        rows = [(part, row) for part in view.parts.values() for row in part.rows("rank_pid")]
        size = int(view.most("job_world_size"))
        # Two sidecars may read the same files, and two communicators of the largest size may not be one.
        claims = Counter(
            rank for rank, *_ in {_claim(row) for _, row in rows if row.number("rank_of") == size}
        )
        for part, row in rows:
            rank = row.number("rank")
            is_global = row.get("rank_of") == "job" or (row.number("rank_of") == size and claims[rank] == 1)
            self._add(part, row, Who(rank if is_global else None, row.get("host"), int(row.value)))
        for part in view.parts.values():
            self._add_activity(part)
        hosts = {p.who.host for p in self._processes.values() if p.who.host} | set(view.labelled("host"))
        self.roster = Roster(
            self._processes, hosts, size, len(hosts) > 1, lambda *key: self._devices.get(key, [])
        )

    def _add(self, part: Part, row: Row, who: Who) -> None:
        key, source = process_key(who.host, who.pid), part.sidecar.source
        if key in self._processes and self._processes[key].who != who:
            key += f"#{who.rank}"  # two pods of one node, each with its own pids
        self._keys[part.sidecar.instance, row.get("slot") or ""] = key
        facts = {
            n: e.Setup(None, who.host, source, 0, who.pid, n, row.labels[n]) for n in FACTS if n in row.labels
        }
        process = Participant(who, source, facts, row.number("gpu"), row.get("bus_id"))
        if gpudirect := row.get("gpudirect"):
            process.gpudirect = (
                gpudirect == "on",
                Evidence(source, 0, f"{who}: GPUDirect RDMA is {gpudirect}"),
            )
        self._processes.setdefault(key, process)
        self._devices[who.host, who.pid] = (row.get("device") or "").split()
        self._devices[who.host, None] = (row.get("host_devices") or "").split()

    def _add_activity(self, part: Part) -> None:
        for row in part.rows("rank_calls"):
            if key := self.key(part, row):
                self._processes[key].has_communicator = True
        for family, is_stopped in (
            ("rank_gone_timestamp_seconds", False),
            ("rank_stopped_timestamp_seconds", True),
        ):
            for row in part.rows(family):
                if seen := self._processes.get(self.key(part, row) or ""):
                    at = part.sidecar.time(row.value), seen.who.host, seen.source, 0
                    seen.liveness = e.Liveness(
                        *at, seen.who.pid or 0, is_stopped, "stopped" if is_stopped else None
                    )

    def key(self, part: Part, row: Row) -> str | None:
        return self._keys.get((part.sidecar.instance, row.get("slot") or ""))

    def slots(self, part: Part) -> dict[str, Who]:
        found = ((row.get("slot") or "", self.key(part, row)) for row in part.rows("rank_pid"))
        return {slot: self._processes[key].who for slot, key in found if key}

    def writer_of(self, part: Part, row: Row) -> Who:
        """Returns whom a sample is about. Its sidecar has worked out all that one node can."""
        if key := self.key(part, row):
            return self._processes[key].who
        rank = row.number("rank")
        return Who(None, row.get("host")) if rank is None else self.roster.of_rank(rank, row.get("host"))


def _claim(row: Row) -> tuple[int | None, str | None, float]:
    return row.number("rank"), row.get("host"), row.value
