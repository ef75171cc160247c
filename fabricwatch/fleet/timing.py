"""Slow jobs: the ranks' running totals of time, cut into rounds and judged as Inspector records are.

Nodes are scraped at different moments, so a round is each rank's mean since the last one. Lateness that
persists survives that, and lateness that rotates is smoothed away.

The past of every rank of a large job is too much to fetch, so of those only the nodes that communicate
least are judged, against a sample of their replicas.
"""

import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median, median_high

from fabricwatch.config import Config
from fabricwatch.diagnosis.evidence.findings import NOTICEABLE
from fabricwatch.diagnosis.evidence.timings import Latest, Samples, Steps, Team, Timings
from fabricwatch.fleet.case import FleetCase
from fabricwatch.fleet.client import Line, Prometheus, Row, any_of, selector
from fabricwatch.fleet.overview import HEARTBEAT
from fabricwatch.state.jobs import SHORT_ID
from fabricwatch.state.latency import SYMMETRIC
from fabricwatch.state.progress import LATEST_STEPS
from fabricwatch.verdict import Evidence

_SECONDS, _CALLS = "collective_duration_seconds_sum", "collective_duration_seconds_count"
_TOTAL, _RATIO = "rank_communication_seconds_total", "collective_transfer_ratio"
MAX_POINTS = 120
SUSPECTS, REPLICAS = 12, 32  # nodes. The replicas outnumber them, so that the median is a healthy one.

Column = list[float | None]


def scrape_interval(server: Prometheus, time: float) -> float:
    """Returns the time between scrapes. The heartbeat moves by about that much from one sample to the next."""
    rows = server.instant(f"quantile(0.5, idelta({HEARTBEAT}[5m]))", time)
    return round(rows[0].value) if rows else 0


def _window(config: Config, scrape: float) -> str:
    return f"[{max(config.prometheus.window, 4 * scrape):.0f}s]"


def _share(config: Config, scrape: float, matcher: str = "") -> str:
    return f"rate(fabricwatch_{_TOTAL}{{{matcher}}}{_window(config, scrape)})"


def _sample(shares: list[Row]) -> set[str]:
    """Picks the instances to judge. The replicas are the same from one verdict to the next, and from anywhere in the job."""
    by_comm: dict[str | None, list[tuple[str, float]]] = {}
    for row in shares:
        by_comm.setdefault(row.get("comm"), []).append((row.get("instance") or "", row.value))
    chosen, lowest = set(), dict[str, float]()
    for ranks in by_comm.values():
        usual = median(share for _, share in ranks)
        for instance, share in ranks:
            lowest[instance] = min(share - usual, lowest.get(instance, 1))
        instances = {instance for instance, _ in ranks}
        chosen |= set(sorted(instances, key=lambda instance: zlib.crc32(instance.encode()))[:REPLICAS])
    return chosen | set(sorted(lowest, key=lowest.__getitem__)[:SUSPECTS])


def suspected(server: Prometheus, config: Config, time: float, scrape: float) -> set[str]:
    """Returns the jobs in which replicas or communicators differ, or a collective is slow. It only saves work."""
    share, window = _share(config, scrape), _window(config, scrape)
    mean = f"rate(fabricwatch_{_SECONDS}{window}) / (rate(fabricwatch_{_CALLS}{window}) > 0)"
    transfer = f"min by (job_id, comm, op) ({mean})"
    query = f"""count by (job_id) (
        quantile by (job_id, comm) (0.75, {share}) - min by (job_id, comm) ({share})
            > {config.latency.incident_share / 2}
        or min by (job_id, comm, op) (fabricwatch_{_RATIO}) > {NOTICEABLE}
        or max by (job_id, op) ({transfer}) / min by (job_id, op) ({transfer}) > {config.latency.baseline_multiple}
    )"""
    return {row.get("job_id") or "" for row in server.instant(query, time)}


@dataclass
class _Rounds:
    """One communicator and operation."""

    ends: list[int]  # points of the grid; the first only opens a round
    means: list[dict[int, float]]
    seconds: dict[int, Column]
    calls: dict[int, Column]


def _cut(seconds: dict[int, Column], calls: dict[int, Column]) -> _Rounds:
    """Cuts running totals into rounds. A round closes once every rank has made a call in it."""
    rounds = _Rounds([], [], seconds, calls)
    before: dict[int, tuple[float, float]] = {}
    for point in range(len(next(iter(calls.values())))):
        now = {
            rank: (spent, count)
            for rank, column in calls.items()
            if (count := column[point]) is not None and (spent := seconds[rank][point]) is not None
        }
        if len(now) < len(calls):
            continue
        if not before or any(count < before[rank][1] for rank, (_, count) in now.items()):
            rounds = _Rounds([point], [], seconds, calls)  # the start, or a sidecar that lost its totals
        elif all(count > before[rank][1] for rank, (_, count) in now.items()):
            means = {r: (spent - before[r][0]) / (count - before[r][1]) for r, (spent, count) in now.items()}
            rounds.ends.append(point)
            rounds.means.append(means)
        else:
            continue
        before = now
    return rounds


@dataclass
class _Load:
    """One rank's communication outside the communicator whose times its sidecar exports."""

    replicas: str | None
    busy_share: float = 0.0
    excess: list[float] = field(default_factory=list)


class Speeds:
    """A job's recent past, on a grid of moments about a scrape or a step apart."""

    def __init__(self, server: Prometheus, config: Config, case: FleetCase, scrape: float) -> None:
        view, time = case.view, case.course.now
        self._case, self._config, self._view = case, config.latency, view
        self._step = max(scrape or config.fleet.interval, view.most("job_step_seconds"))
        self._step = round(max(self._step, self._config.critical_after / MAX_POINTS), 3)
        self._points = 3 * self._config.persist_steps + int(self._config.critical_after / self._step) + 1
        self._start = time - (self._points - 1) * self._step
        self._processes = {process.who: key for key, process in case.roster.processes.items()}
        self._whole_ids = {name[:SHORT_ID]: name for name in case.communicators}
        wanted = any_of("job_id", view.ids)

        def fetch(query: str) -> list[Line]:
            return server.over(query, self._start, time + 0.001, self._step)

        self._totals: dict[tuple[str, int], Column] = {}
        self._rounds: dict[tuple[str, str], _Rounds] = {}
        self._ratios: dict[tuple[str, str], Column] = {}
        self._steps: Column = []
        self._unfetched: Counter[str | None] = Counter()  # ranks in view, by communicator
        if "timing" in view.signals:
            matchers = [wanted]
            if len(view.parts) > SUSPECTS + REPLICAS:
                shares = server.instant(_share(config, scrape, wanted), time)
                shares = [row for row in shares if row.get("instance") in view.parts]
                matchers.append(any_of("instance", chosen := _sample(shares)))
                self._unfetched.update(
                    self._comm(row.get("comm")) for row in shares if row.get("instance") not in chosen
                )
            self._read(fetch(selector((_SECONDS, _CALLS, _TOTAL), *matchers)))
            for line in fetch(f"min by (comm, op) (fabricwatch_{_RATIO}{{{wanted}}})"):
                comm, op = self._comm(line.labels.get("comm")), line.labels.get("op", "")
                self._ratios[comm, op] = self._column(line)
        for line in fetch(f"max(fabricwatch_job_step_seconds{{{wanted}}})"):
            self._steps = self._column(line)

    def _comm(self, label: str | None) -> str:
        """Returns the name of the communicator that a timing is of. Inspector prints only the start of its id."""
        name = label or ""
        return name if name in self._case.communicators else self._whole_ids.get(name, name)

    def _column(self, line: Line) -> Column:
        column: Column = [None] * self._points
        for time, text in line.points:
            point = round((time - self._start) / self._step)
            if 0 <= point < self._points and text[-1:].isdigit():
                column[point] = float(text)
        return column

    def _read(self, lines: list[Line]) -> None:
        columns: dict[tuple[str, str, str], dict[int, Column]] = {}
        for line in lines:
            comm, rank = self._comm(line.labels.get("comm")), line.labels.get("rank", "")
            group = self._case.communicators.get(comm)
            if line.labels.get("instance", "") not in self._view.parts or not group or not rank.isdecimal():
                continue
            column = self._column(line)
            if int(rank) in group.callers and any(value is not None for value in column[-2:]):
                if line.name == _TOTAL:
                    self._totals[comm, int(rank)] = column
                elif (op := line.labels.get("op", "")) not in ("Send", "Recv"):
                    columns.setdefault((line.name, comm, op), {})[int(rank)] = column
        for (name, comm, op), calls in columns.items():
            seconds = columns.get((_SECONDS, comm, op), {})
            if name == _CALLS and (calls := {rank: c for rank, c in calls.items() if rank in seconds}):
                self._rounds[comm, op] = _cut(seconds, calls)

    def moments(self) -> Iterator[FleetCase]:
        """Yields the case as it was a while ago, and as it is. A slowdown pages only if it is heavy in both."""
        config, last = self._config, self._points - 1
        back = -int((config.persist_steps * self._step - config.critical_after) // self._step)
        for point in [last - back] * (back > 0) + [last]:
            time = self._case.course.now - (last - point) * self._step
            yield self._case.as_of(time, self._timings(point), self._step_lines(point))

    def _step_lines(self, point: int) -> Steps:
        view = self._view
        part = max(view.parts.values(), key=lambda part: part.values.get("job_step_seconds", 0))
        if not (seconds := part.values.get("job_step_seconds")):
            return Steps()
        proof = Evidence(part.sidecar.source, 0, f"a step takes {seconds:.3g} s")
        baseline, learned_at = (
            part.values.get("job_step_baseline_seconds"),
            part.events.get("step_baseline", 0),
        )
        # A sidecar gives the median of its latest steps, which shows a change after half of them.
        start = self._start - LATEST_STEPS / 2 * seconds
        recent = [(start + at * self._step, step) for at, step in enumerate(self._steps[: point + 1]) if step]
        return Steps(recent, seconds, baseline, learned_at, proof)

    def _timings(self, point: int) -> Timings:
        series, loads = [], dict[str, _Load]()
        busiest: dict[str, tuple[Samples, _Rounds, int, int]] = {}
        for (comm, op), rounds in self._rounds.items():
            if (count := sum(end <= point for end in rounds.ends) - 1) <= 0:
                continue
            first, last = rounds.ends[max(0, count - self._config.persist_steps)], rounds.ends[count]
            series.append(samples := self._samples(comm, op, rounds, count))
            samples.rate = median(_rise(c, first, last) for c in rounds.calls.values()) / (
                (last - first) * self._step
            )
            loads |= {process: _Load(comm) for process in samples.members.values()}
            if comm not in busiest or samples.rate > busiest[comm][0].rate:
                busiest[comm] = samples, rounds, first, last
        for comm, span in busiest.items():
            self._own_time(loads, comm, *span)
        signals = self._view.signals
        return Timings(
            self._step, series, self._teams(series), loads, "p2p" in signals, (), "all_to_all" in signals
        )

    def _members(self, comm: str) -> dict[int, str]:
        return {
            rank: self._processes[caller.who]
            for rank, caller in self._case.communicators[comm].callers.items()
        }

    def _teams(self, series: list[Samples]) -> list[Team]:
        """Lists who shares which timed communicator.

        The other timed communicators show who is whose partner. An untimed one hides who waits in it.
        """
        if not series:
            return []
        communicators, sampled = self._case.communicators, {samples.comm: samples for samples in series}
        timed = {
            row.get("comm")
            for part in self._view.parts.values()
            for row in part.rows("rank_calls")
            if "timed" in row.labels
        }
        return [
            Team(
                name,
                comm.nranks,
                (sampled[name].members if name in sampled else self._members(name)).values(),
            )
            for name, comm in communicators.items()
            if name in sampled or (name in timed and comm.nranks > 1)
        ]

    def _samples(self, comm: str, op: str, rounds: _Rounds, count: int) -> Samples:
        communicator, kept = (
            self._case.communicators[comm],
            slice(max(0, count - 3 * self._config.persist_steps), count),
        )
        whom = {rank: communicator.callers[rank].who for rank in rounds.calls}
        members = {rank: self._processes[who] for rank, who in whom.items()}
        means, ends = rounds.means[kept], rounds.ends[1:][kept]
        transfer, typical = (
            [min(each.values()) for each in means],
            [median_high(each.values()) for each in means],
        )
        compared = members if op in SYMMETRIC and len(members) > 1 else {}

        def latest() -> dict[int, Latest]:
            sources = {rank: self._case.roster.processes[key].source for rank, key in members.items()}
            return {
                rank: Latest(
                    mean,
                    Evidence(
                        sources[rank], 0, f"{op} of {comm}, rank {rank}: {mean * 1e6:.0f} us on average"
                    ),
                )
                for rank, mean in means[-1].items()
            }

        # A sample of the nodes stands for all that are in view. Sidecars export only communicators between nodes.
        nranks, nnodes = (
            communicator.nranks - self._unfetched[comm],
            max(2, len({who.host for who in whom.values()})),
        )
        return Samples(
            comm, op, 0, nranks, nnodes, members, len(means), [self._start + end * self._step for end in ends], transfer,
            typical,
            [sum(each.values()) / len(each) - min(each.values()) for each in means],
            {rank: [usual - each[rank] for usual, each in zip(typical, means, strict=True)] for rank in compared},
            0.0, self._baseline(comm, op, transfer, ends), latest, has_gaps="sampled" in self._view.signals,
        )  # fmt: skip

    def _baseline(self, comm: str, op: str, transfer: list[float], ends: list[int]) -> float | None:
        """Works the baseline out from the sidecars' ratios. The node that waits least has the lowest, and the truest.

        A ratio follows a change some steps late, so no single round gives the baseline.
        """
        if not (ratios := self._ratios.get((comm, op))):
            return None
        guesses = [
            time / ratio
            for time, end in zip(transfer, ends, strict=True)
            if (ratio := ratios[end]) and ratio > 0
        ]
        return median(guesses) if guesses else None

    def _own_time(
        self, loads: dict[str, _Load], comm: str, samples: Samples, rounds: _Rounds, first: int, last: int
    ) -> None:
        """Compares the ranks per call and at one rate, so that where a scrape happens to fall favours nobody."""
        own = [each for (name, _), each in self._rounds.items() if name == comm]
        shares = {}
        for rank, calls in rounds.calls.items():
            if (total := self._totals.get((comm, rank))) and None not in (total[first], total[last]):
                within = sum(_rise(each.seconds[rank], first, last) for each in own if rank in each.seconds)
                shares[rank] = (_rise(total, first, last) - within) / _rise(calls, first, last) * samples.rate
        usual = median(shares.values() or [0.0])
        for rank, share in shares.items():
            load = loads[samples.members[rank]]
            load.busy_share, load.excess = share, [usual - share]


def _rise(column: Column, first: int, last: int) -> float:
    return (column[last] or 0) - (column[first] or 0)
