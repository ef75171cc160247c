"""The few series of every sidecar and job that say whether a closer look is needed."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from fabricwatch.config import Config, StallConfig
from fabricwatch.diagnosis.coverage import NO_PROGRESS, no_timing
from fabricwatch.diagnosis.evidence.course import OUTCOMES
from fabricwatch.fleet.client import Prometheus, Row, any_of, selector
from fabricwatch.state.latency import TRAITS
from fabricwatch.state.scheduling import Scheduling
from fabricwatch.verdict import JobSummary, listed

HEARTBEAT = "fabricwatch_last_evaluation_timestamp_seconds"
MAX_NAMED = 4  # sidecars whose hosts are looked up for a message
SKEW = 3  # a sidecar's clock that is further off than this is corrected
_OF_JOBS = (
    "job_info", "job_world_size", "job_watched_timestamp_seconds", "job_event_timestamp_seconds",
    "job_end_timestamp_seconds", "job_step_seconds", "job_step_baseline_seconds", "job_step_loss_ratio",
    "job_alive", "job_blind",
    "job_ranks", "job_stall_limit_seconds", "verdict_timestamp_seconds", "verdict_culprit",
)  # fmt: skip
_OF_NODES = (
    "build_info", "last_evaluation_timestamp_seconds", "port_sign_timestamp_seconds", "port_sign_level",
    "kernel_fault_timestamp_seconds",
)  # fmt: skip
_MISSING = {
    "everything": "have recognised nothing",
    "pause": "have no pause counters",
    "ecn": "have no ECN marking rate",
}
NAMELESS = "log-"  # begins the id of a job whose logs name no communicator
PAUSES = ("checkpoint", "evaluation")


@dataclass(slots=True)
class Sidecar:
    instance: str
    host: str
    scraped: float
    offset: float = 0.0

    @property
    def source(self) -> str:
        """Its name in evidence."""
        return f"sidecar {self.host}"

    def time(self, own: float) -> float:
        """Turns one of its times into Prometheus's."""
        return own + self.offset if own else 0.0


@dataclass(slots=True)
class Part:
    """One sidecar's share of a job."""

    sidecar: Sidecar
    job_id: str
    watched: float = 0.0
    phase: str = ""
    events: dict[str, float] = field(default_factory=dict)
    values: dict[str, float] = field(default_factory=dict)
    end: tuple[float, str] | None = None
    blind: set[str] = field(default_factory=set)
    infos: list[dict[str, str]] = field(default_factory=list)
    verdicts: list[Row] = field(default_factory=list)
    culprits: list[Row] = field(default_factory=list)
    details: dict[str, list[Row]] = field(default_factory=dict)  # by metric; fetched only where needed

    def rows(self, name: str) -> list[Row]:
        return self.details.get(name, [])

    def add_detail(self, row: Row) -> None:
        self.details.setdefault(row.name, []).append(row)

    def take(self, row: Row) -> None:
        time = self.sidecar.time(row.value)
        if row.name == "job_watched_timestamp_seconds":
            if time >= self.watched:
                self.watched, self.phase = time, row.get("phase") or ""
        elif row.name == "job_event_timestamp_seconds":
            self.events[row.get("event") or ""] = time
        elif row.name == "job_end_timestamp_seconds":
            if not self.end or self.end[1] == "exited":
                self.end = time, row.get("outcome") or "exited"
        elif row.name == "job_blind":
            self.blind.add(row.get("signal") or "")
        elif row.name == "job_info":
            self.infos.append(row.labels)
        elif row.name == "verdict_timestamp_seconds":
            self.verdicts.append(row)
        elif row.name == "verdict_culprit":
            self.culprits.append(row)
        else:
            self.values[row.name] = row.value


@dataclass(slots=True)
class JobView:
    id: str
    parts: dict[str, Part] = field(default_factory=dict)
    lost: list[str] = field(default_factory=list)  # sidecars that had a share of it and are out of view
    ranks_differ: bool = False  # worked out only where it decides whether a silence is excused

    @property
    def ids(self) -> set[str]:
        """What its sidecars call it."""
        return {part.job_id for part in self.parts.values()}

    @property
    def is_nameless(self) -> bool:
        return all(part.job_id.startswith(NAMELESS) for part in self.parts.values())

    def most(self, name: str) -> float:
        return max((part.values.get(name, 0) for part in self.parts.values()), default=0)

    def times(self, event: str) -> list[float]:
        return [part.events[event] for part in self.parts.values() if event in part.events]

    def labelled(self, name: str) -> list[str]:
        return sorted({info[name] for part in self.parts.values() for info in part.infos if name in info})

    @property
    def scheduling(self) -> Scheduling:
        workload, namespace, user = (
            next(iter(self.labelled(name)), None) for name in ("workload", "job_namespace", "user")
        )
        infos = [info for part in self.parts.values() for info in part.infos if "job_pod" in info]
        return Scheduling(
            workload, namespace, user, [(info.get("host", ""), info["job_pod"]) for info in infos]
        )

    @property
    def signals(self) -> set[str]:
        return {signal for text in self.labelled("signals") for signal in text.split()}

    @property
    def phases(self) -> set[str]:
        return {part.phase for part in self.parts.values() if not part.end}

    def _progress(self) -> list[float]:
        """Returns when each node last saw progress.

        A node that has only NCCL's lines lets traffic stand in for them. That no longer counts once another
        node, which sees more, has stalled in spite of its own traffic.
        """
        times = [part.events for part in self.parts.values()]
        if any(own.get("traffic", 0) > own.get("stall", math.inf) for own in times):
            return [own.get("logged") or own.get("progress", 0.0) for own in times]
        return [own.get("progress", 0.0) for own in times]

    @property
    def moved(self) -> float:
        return max(self._progress(), default=0.0)

    @property
    def watched(self) -> float:
        """The time up to which every node has been seen. Nodes are scraped at different moments."""
        return min(
            [p.watched for p in self.parts.values() if not p.end] or [p.watched for p in self.parts.values()]
        )

    @property
    def end(self) -> tuple[float, str] | None:
        """The time and outcome of its end.

        One node's word ends a job. Its processes' going does not, while most nodes still have theirs.
        """
        ends = sorted(part.end for part in self.parts.values() if part.end)
        # A script can say "completed" on one node after a failure on another.
        said = sorted((end for end in ends if end[1] != "exited"), key=lambda end: end[1] == "completed")
        return said[0] if said else ends[-1] if 2 * len(ends) > len(self.parts) else None

    @property
    def may_run_graphs(self) -> bool:
        """Whether only counts of calls show progress, and CUDA graphs may have frozen them."""
        only_began = self.phases == {"starting"} and self.signals == {"collectives"}
        return ("graphs" in self.phases or only_began) and not self.ranks_differ

    @property
    def is_serving(self) -> bool:
        """Whether it is a server that is at work or has no requests. Only one node has its status lines."""
        return "serving" in self.phases and not self.ranks_differ

    def limit(self, config: StallConfig) -> float:
        """Returns the tightest limit on silence, unless a node knows of a pause: often only one has the trainer's output."""
        own = [part.values.get("job_stall_limit_seconds") for part in self.parts.values()]
        limits = zip(own, self._progress(), strict=True)
        # A node whose signs of progress stopped long before another's sets no limit, as under CUDA graphs.
        moved = self.moved
        known = [limit for limit, last in limits if limit and moved - last <= limit] or [config.allowance]
        if self.phases & {*PAUSES, "finishing"}:
            return max(config.allowance, *known)
        return max(min(known), config.gap_multiple * self.most("job_step_seconds"))

    def stalled_at(self, config: StallConfig) -> float | None:
        if not (stalls := self.times("stall")) or ("finishing" in self.phases and not self.most("job_alive")):
            return None
        if self.is_serving:
            return None
        deadline = self.moved + self.limit(config) if self.moved else max(stalls)
        return max(deadline, min(stalls)) if self.watched >= deadline else None

    @property
    def ranks_seen(self) -> int:
        by_hosts = {}  # two sidecars may read the same files
        for part in self.parts.values():
            hosts = tuple(sorted((info.get("host", ""), info.get("pod", "")) for info in part.infos))
            by_hosts[hosts] = part.values.get("job_ranks", 0)
        return int(sum(by_hosts.values()))

    def summary(self, config: StallConfig) -> JobSummary:
        end = self.end
        state = end[1] if end else "stalled" if self.stalled_at(config) else "running"
        return JobSummary(
            self.id, state, self.labelled("host"), self.ranks_seen, int(self.most("job_world_size")) or None,
            self.labelled("version"), self.labelled("network"), sorted(self.signals - set(TRAITS)), None,
            self.most("job_step_seconds") or None, self.moved or None, workload=next(iter(self.labelled("workload")), None),
            sources=[part.sidecar.source for part in self.parts.values()], started_at=min(self.times("start"), default=None),
            ended_at=end[0] if end else None, end_reason=OUTCOMES.get(end[1], "its processes ended") if end else None,
        )  # fmt: skip

    def blind_spots(self) -> Iterator[str]:
        def hosts(signal: str) -> str:
            return listed(sorted({p.sidecar.host for p in self.parts.values() if signal in p.blind}))

        running, size, signals = not self.end, int(self.most("job_world_size")), self.signals
        if self.lost:
            yield f"the sidecar of {listed(self.lost)} is out of view, so its ranks are not judged"
        elif running and self.ranks_seen < size and not any(part.end for part in self.parts.values()):
            yield f"only {self.ranks_seen} of {size} ranks are in view: run a sidecar on each of its nodes"
        if running and not self.moved:
            yield NO_PROGRESS
        if running and "ras" not in signals and (uncounted := hosts("counts")):
            yield (
                f"no comparable counts of collectives on {uncounted}, so a hang's culprit may go unnamed: "
                "they need COLL lines that were read from their start, or RAS"
            )
        if running and "timing" not in signals:
            yield no_timing()
        if cut := hosts("summary"):
            yield f"the summary of {cut} is over its limit of series, so its counts are not compared"
        elif cut := hosts("evidence"):
            yield f"the summary of {cut} has no room for every error and timeout: diagnose the job's logs"


@dataclass(slots=True)
class Overview:
    time: float
    sidecars: dict[str, Sidecar] = field(default_factory=dict)
    jobs: list[JobView] = field(default_factory=list)
    signs: list[tuple[Sidecar, Row]] = field(default_factory=list)  # of ports and kernels
    blind_spots: list[str] = field(default_factory=list)
    out_of_view: int = 0


def _instances(rows: list[Row]) -> set[str]:
    return {row.get("instance") or "" for row in rows}


def read_overview(server: Prometheus, config: Config, time: float) -> Overview:
    overview, stale_after = Overview(time), config.fleet.stale_after
    # VictoriaMetrics' timestamp() alone would look past the end of a series.
    latest = server.instant(f"timestamp({HEARTBEAT}) and {HEARTBEAT}", time)
    scraped = {row.get("instance") or "": row.value for row in latest}
    recent = f"{HEARTBEAT}[{round(stale_after * 1000)}ms]"
    stuck = _instances(server.instant(f"changes({recent}) == 0 and count_over_time({recent}) > 2", time))
    old = {instance for instance, at in scraped.items() if at < time - stale_after}
    for instance in scraped.keys() - stuck - old:
        overview.sidecars[instance] = Sidecar(instance, instance, scraped[instance])
    for row in server.instant(selector(_OF_NODES), time):
        if not (sidecar := overview.sidecars.get(row.get("instance") or "")):
            continue
        if row.name == "build_info":
            sidecar.host = row.get("host") or sidecar.host
        elif row.name != "last_evaluation_timestamp_seconds":
            overview.signs.append((sidecar, row))
        elif abs(sidecar.scraped - row.value) > SKEW:
            sidecar.offset = sidecar.scraped - row.value
    _sort_into_jobs(overview, server.instant(selector(_OF_JOBS), time))
    job = json.dumps(config.prometheus.job, ensure_ascii=False)
    down = _instances(server.instant(f"up{{job=~{job}}} == 0", time)) - overview.sidecars.keys()
    overview.out_of_view = len(down | stuck | old)
    for instances, what in (
        (down, "cannot be scraped"),
        (old - down, f"has had no sample for over {stale_after:g} s"),
        (stuck - old, "has stopped evaluating"),
    ):
        if instances:
            names = listed(sorted(hosts_of(server, sorted(instances)[:MAX_NAMED], time)), MAX_NAMED)
            more = f" and {len(instances) - MAX_NAMED} more" if len(instances) > MAX_NAMED else ""
            overview.blind_spots.append(f"the sidecar of {names}{more} {what}: blind there, and not accused")
    overview.blind_spots += _missing_signals(server, overview)
    return overview


def hosts_of(server: Prometheus, instances: list[str], time: float) -> list[str]:
    """Looks up the hosts of sidecars that no longer say it themselves."""
    query = f"last_over_time(fabricwatch_build_info{{{any_of('instance', instances)}}}[1h])"
    hosts = {row.get("instance"): row.get("host") for row in server.instant(query, time)}
    return [f"{hosts[instance]} ({instance})" if hosts.get(instance) else instance for instance in instances]


def _sort_into_jobs(overview: Overview, rows: list[Row]) -> None:
    jobs: dict[tuple[str, str], JobView] = {}
    for row in rows:
        instance, job_id = row.get("instance") or "", row.get("job_id")
        if job_id and (sidecar := overview.sidecars.get(instance)):
            # Such an id comes from a path, which other nodes may have too, for other jobs.
            key = job_id, instance if job_id.startswith(NAMELESS) else ""
            job = jobs.get(key) or jobs.setdefault(key, JobView(job_id))
            (job.parts.get(instance) or job.parts.setdefault(instance, Part(sidecar, job_id))).take(row)
    for job in jobs.values():
        job.parts = {instance: part for instance, part in sorted(job.parts.items()) if part.phase}
    overview.jobs = [job for _, job in sorted(jobs.items()) if job.parts]


def _missing_signals(server: Prometheus, overview: Overview) -> Iterator[str]:
    query = "count by (signal) (fabricwatch_blind == 1) or count by (source) (fabricwatch_source_up == 0)"
    for row in server.instant(query, overview.time):
        what = f"cannot read their {row.get('source')} source" if row.get("source") else None
        if what := what or _MISSING.get(row.get("signal") or ""):
            yield f"{row.value:.0f} of {max(len(overview.sidecars), int(row.value))} sidecars {what}"
