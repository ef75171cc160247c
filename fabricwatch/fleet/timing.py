"""Slow jobs: the ranks' running totals of time, cut into rounds and judged as Inspector records are.

Nodes are scraped at different moments, so a round is each rank's mean since the last one. Lateness that
persists survives that, and lateness that rotates is smoothed away.

The past of every rank of a large job is too much to fetch, so of those only the nodes that communicate
least are judged, against a sample of their replicas.
"""

import zlib
from collections import Counter
from dataclasses import dataclass
from statistics import median

from fabricwatch import events as e
from fabricwatch.alerting.latency import Findings, findings_of
from fabricwatch.config import Config
from fabricwatch.diagnosis import slowdown
from fabricwatch.fleet.client import Line, Prometheus, Row, any_of, selector
from fabricwatch.fleet.overview import HEARTBEAT, JobView
from fabricwatch.state.job import Job
from fabricwatch.state.latency import SYMMETRIC, Latency, RankTimes, Series, peers_median
from fabricwatch.state.recorder import State

_SECONDS, _CALLS = "collective_duration_seconds_sum", "collective_duration_seconds_count"
_TOTAL, _RATIO = "rank_communication_seconds_total", "collective_transfer_ratio"
MAX_POINTS = 120
SUSPECTS, REPLICAS = 12, 32  # nodes. The replicas outnumber them, so that the median is a healthy one.

Column = list[float | None]


def scrape_interval(server: Prometheus, time: float) -> float:
    """The heartbeat moves by about that much from one sample to the next."""
    rows = server.instant(f"quantile(0.5, idelta({HEARTBEAT}[5m]))", time)
    return round(rows[0].value) if rows else 0


def _share(config: Config, scrape: float, matcher: str = "") -> str:
    return f"rate(fabricwatch_{_TOTAL}{{{matcher}}}[{max(config.prometheus.window, 4 * scrape):.0f}s])"


def _sample(shares: list[Row]) -> set[str]:
    """Instances. The replicas are the same from one verdict to the next, and from anywhere in the job."""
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
    """The jobs in which replicas differ, or every node finds a collective slow. Loose: it only saves work."""
    share = _share(config, scrape)
    query = f"""count by (job_id) (
        quantile by (job_id, comm) (0.75, {share}) - min by (job_id, comm) ({share})
            > {config.latency.incident_share / 2}
        or min by (job_id, comm, op) (fabricwatch_{_RATIO}) > {config.latency.baseline_multiple}
    )"""
    return {row.get("job_id") or "" for row in server.instant(query, time)}


@dataclass
class _Rounds:
    """One communicator and operation."""

    ends: list[int]  # points of the grid; the first only opens a round
    means: list[dict[int, float]]
    lateness: list[dict[int, float]]
    calls: dict[int, Column]


def _cut(seconds: dict[int, Column], calls: dict[int, Column], symmetric: bool) -> _Rounds:
    """A round closes once every rank has made a call in it."""
    rounds = _Rounds([], [], [], calls)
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
            rounds = _Rounds([point], [], [], calls)  # the start, or a sidecar that lost its totals
        elif all(count > before[rank][1] for rank, (_, count) in now.items()):
            means = {r: (spent - before[r][0]) / (count - before[r][1]) for r, (spent, count) in now.items()}
            peers = peers_median(means) if symmetric and len(means) > 1 else {}
            rounds.ends.append(point)
            rounds.means.append(means)
            rounds.lateness.append({rank: peer - means[rank] for rank, peer in peers.items()})
        else:
            continue
        before = now
    return rounds


class Timings:
    def __init__(
        self, server: Prometheus, config: Config, view: JobView, job: Job, time: float, scrape: float
    ) -> None:
        self._job, self._config, self._view = job, config.latency, view
        self._step = max(scrape or config.fleet.interval, view.most("job_step_seconds"))
        self._step = round(max(self._step, self._config.critical_after / MAX_POINTS), 3)
        self._points = 3 * self._config.persist_steps + int(self._config.critical_after / self._step) + 1
        self._start = time - (self._points - 1) * self._step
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
                self._unfetched.update(row.get("comm") for row in shares if row.get("instance") not in chosen)
            self._read(fetch(selector((_SECONDS, _CALLS, _TOTAL), *matchers)))
            for line in fetch(f"min by (comm, op) (fabricwatch_{_RATIO}{{{wanted}}})"):
                self._ratios[line.labels.get("comm", ""), line.labels.get("op", "")] = self._column(line)
        else:
            for line in fetch(f"max(fabricwatch_job_step_seconds{{{wanted}}})"):
                self._steps = self._column(line)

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
            comm, rank = line.labels.get("comm", ""), line.labels.get("rank", "")
            group = self._job.groups.get(comm)
            if line.labels.get("instance", "") not in self._view.parts or not group or not rank.isdecimal():
                continue
            column = self._column(line)
            if int(rank) in group.members and any(value is not None for value in column[-2:]):
                if line.name == _TOTAL:
                    self._totals[comm, int(rank)] = column
                elif (op := line.labels.get("op", "")) not in ("Send", "Recv"):
                    columns.setdefault((line.name, comm, op), {})[int(rank)] = column
        for (name, comm, op), calls in columns.items():
            seconds = columns.get((_SECONDS, comm, op), {})
            if name == _CALLS and (calls := {rank: c for rank, c in calls.items() if rank in seconds}):
                self._rounds[comm, op] = _cut(seconds, calls, op in SYMMETRIC)

    def judge(self, state: State) -> None:
        """Twice: a slowdown is critical only if it was as heavy a while ago."""
        config, now, last = self._config, state.now, self._points - 1
        back = -int((config.persist_steps * self._step - config.critical_after) // self._step)
        findings = Findings([], [], [])
        for point in [last - back] * (back > 0) + [last]:
            state.now = now - (last - point) * self._step
            self._job.latency = self._latency(point)
            recent = self._steps[max(0, point + 1 - config.persist_steps) : point + 1]
            if self._steps:
                self._job.progress.history.recent = [(state.now, step) for step in recent if step]
                self._job.latency.rounds = 1
            findings = findings_of(self._job.latency, config, findings)
            slowdown.track(self._job, state, findings, config)
        self._job.slowdowns = {key: slow for key, slow in self._job.slowdowns.items() if slow.updated == now}

    def _latency(self, point: int) -> Latency:
        job, time = self._job, self._start + point * self._step
        # With a second elapsed, a series' calls are its rate.
        latency = Latency(round_started=time, round_length=self._step, elapsed=1.0)
        latency.pipelined = "p2p" in self._view.signals
        spans: dict[str, list[tuple[Series, _Rounds, int, int]]] = {}
        for (comm, op), rounds in self._rounds.items():
            count = sum(end <= point for end in rounds.ends) - 1
            if count > 0:
                first, last = rounds.ends[max(0, count - self._config.persist_steps)], rounds.ends[count]
                series = latency.series[f"{comm}/{op}"] = self._series(comm, op, rounds, count)
                series.calls = median(_rise(c, first, last) for c in rounds.calls.values())
                series.calls /= (last - first) * self._step
                series.pace.learn((last - first) * self._step / min(count, self._config.persist_steps), time)
                series.pace.gaps *= 3
                if ratios := self._ratios.get((comm, op)):
                    self._set_baseline(series, ratios, rounds.ends[: count + 1])
                spans.setdefault(comm, []).append((series, rounds, first, last))
                latency.shapes[comm] = job.groups[comm].nranks, series.first.nnodes
                latency.rounds = max(latency.rounds, count)
                latency.ranks |= {process: RankTimes(replicas=comm) for process in series.members.values()}
        for comm, found in spans.items():
            self._own_time(latency, comm, *max(found, key=lambda span: span[0].calls))
        # The other timed communicators show who is whose partner. An untimed one hides who waits in it.
        rows = (row for part in self._view.parts.values() for row in part.details)
        timed = {row.get("comm") for row in rows if "timed" in row.labels}
        for key, group in job.groups.items() if latency.series else ():
            if key in timed and key not in spans and group.nranks > 1:
                latency.shapes[key] = group.nranks, 0
                members = {rank: member.process for rank, member in group.members.items()}
                example = e.Timing(None, None, "", 0, 0, key, 0, group.nranks, 0, "", 0, 0, 0, "")
                latency.series[key] = Series(example, members)
        return latency

    def _series(self, comm: str, op: str, rounds: _Rounds, count: int) -> Series:
        group, kept = self._job.groups[comm], slice(max(0, count - 3 * self._config.persist_steps), count)
        processes = {rank: self._job.processes[group.members[rank].process] for rank in rounds.calls}
        nnodes = max(2, len({process.host for process in processes.values()}))
        nranks = group.nranks - self._unfetched[comm]  # a sample stands for all that are in view
        means, lateness = rounds.means[kept], rounds.lateness[kept]
        latest = {
            rank: e.Timing(
                None, p.host, p.source, 0, p.pid or 0, comm, rank, nranks, nnodes, op,
                int(rounds.calls[rank][rounds.ends[count]] or 0), 0, means[-1][rank], "",
            )
            for rank, p in processes.items()
        }  # fmt: skip
        series = Series(next(iter(latest.values())), {r: group.members[r].process for r in processes}, latest)
        series.samples = len(means)
        series.times = [self._start + end * self._step for end in rounds.ends[1:][kept]]
        series.transfer = [min(each.values()) for each in means]
        series.typical = [median(each.values()) for each in means]
        series.waiting = [sum(each.values()) / len(each) - min(each.values()) for each in means]
        series.lateness = {rank: [each[rank] for each in lateness] for rank in lateness[-1]}
        return series

    def _set_baseline(self, series: Series, ratios: Column, ends: list[int]) -> None:
        """Each sidecar has learned its own. The node that waits least has the lowest ratio, and the truest.

        A ratio follows a change some steps late, so no single round gives the baseline.
        """
        rounds = zip(series.transfer, ends[-len(series.transfer) :], strict=True)
        guesses = [transfer / ratio for transfer, end in rounds if (ratio := ratios[end]) and ratio > 0]
        series.baseline = median(guesses) if guesses else None

    def _own_time(
        self, latency: Latency, comm: str, series: Series, rounds: _Rounds, first: int, last: int
    ) -> None:
        """Per call and at one rate for all, so that where a scrape happens to fall favours nobody."""
        shares = {
            rank: _rise(total, first, last) / _rise(calls, first, last) * series.calls
            for rank, calls in rounds.calls.items()
            if (total := self._totals.get((comm, rank))) and None not in (total[first], total[last])
        }
        for rank, peers in peers_median(shares).items() if len(shares) > 1 else ():
            times = latency.ranks[series.members[rank]]
            times.busy_share, times.excess = shares[rank], [peers - shares[rank]]


def _rise(column: Column, first: int, last: int) -> float:
    return (column[last] or 0) - (column[first] or 0)
