"""Who ran what, where and when, and how each job ended. It writes no log, so thousands of weeks are cheap."""

import math
from dataclasses import dataclass, replace
from random import Random
from typing import Literal, NamedTuple

from fabricwatch.errors import FabricwatchError

MONDAY = 1772409600  # 2026-03-02 00:00 UTC
SECONDS = 7 * 86400
MAX_JOBS, MAX_HOSTS, MAX_GPUS = 50_000, 10_000, 16
BUSY = 0.6  # the share of host-hours that is asked for
LINE_GAP, LEAST_LINES = 240, 12  # seconds between step lines, at most; step lines of a whole run
LOOP_ATTEMPTS = 5
WATCHDOG, DYING = 600, 20  # seconds from the stop to the end

Fate = Literal[
    "completed", "slow", "time_limit", "preempted", "out_of_memory", "exception", "loop",
    "timeout", "cuda_error", "ecc_error", "node_failure",
]  # fmt: skip
OWN_ERRORS: tuple[Fate, ...] = ("out_of_memory", "exception", "loop")
UNEXPLAINED: tuple[Fate, ...] = ("timeout", "cuda_error")
PROVED: tuple[Fate, ...] = ("ecc_error", "node_failure")

_USERS = ("vision", "speech", "llm-pre", "llm-post", "robotics", "bio", "evals", "recsys")
_SIZES, _SIZE_WEIGHTS = (1, 2, 4, 8, 16), (30, 32, 22, 11, 5)
_FATES: dict[Fate, float] = {
    "completed": 76, "slow": 3, "time_limit": 6, "preempted": 3, "out_of_memory": 6, "exception": 6,
}  # fmt: skip
_SLOWER = 1.4


@dataclass(frozen=True)
class WeekOptions:
    seed: int = 0
    jobs: int = 400
    hosts: int = 64
    gpus: int = 8
    lemons: int = 1  # hosts that make half of their jobs fail, and leave no proof
    unexplained: float = 0.03  # the share of jobs that fail with no known cause on sound hosts
    packed: bool = False  # neighbours are allocated together, as by a scheduler that knows the topology
    log_bytes: int = 0  # NCCL's start-up lines fill each log to this size

    def check(self) -> None:
        for name, least, most in ("jobs", 1, MAX_JOBS), ("hosts", 4, MAX_HOSTS), ("gpus", 1, MAX_GPUS):
            if not least <= getattr(self, name) <= most:
                raise FabricwatchError(f"a week has from {least} to {most:,} {name}")


@dataclass
class Run:
    """One allocation. Its training is ``lines`` equal spans, each of which ends with a step line."""

    number: int
    user: str
    hosts: list[str]
    start: int
    queued: int
    startup: int
    step_seconds: float
    steps_per_line: int
    planned: int  # lines
    lines: int
    save_every: int  # lines
    save_seconds: int
    fate: Fate
    culprit: str

    def span(self, line: int) -> float:
        """Returns the seconds of training before a line, counted from 1."""
        is_slow = self.fate == "slow" and line > self.lines * 0.6
        return self.step_seconds * self.steps_per_line * (_SLOWER if is_slow else 1)

    def saves_after(self, line: int) -> bool:
        return line % self.save_every == 0 if line < self.lines else self.fate in ("completed", "slow")

    def seconds(self) -> dict[str, float]:
        """Returns where its time truly went."""
        span, is_whole = self.span(0), self.fate in ("completed", "slow")
        saves = (self.lines - 1) // self.save_every
        kept = self.lines if is_whole else saves * self.save_every
        return {
            "productive": kept * span,
            "startup": self.startup,
            "saves": (saves + is_whole) * self.save_seconds,
            "slowdown": (self.span(self.lines) - span) * (self.lines - math.floor(self.lines * 0.6)),
            "hang": (self.fate == "timeout") * WATCHDOG
            + (self.fate in (*OWN_ERRORS, *UNEXPLAINED, *PROVED)) * DYING,
            "redone": (self.lines - kept) * span,
        }

    @property
    def end(self) -> int:
        return self.start + math.ceil(sum(self.seconds().values())) + 1


class Week(NamedTuple):
    options: WeekOptions
    runs: list[Run]
    lemons: list[str]


def plan(options: WeekOptions) -> Week:
    options.check()
    return _Planner(options).week()


class _Planner:
    def __init__(self, options: WeekOptions) -> None:
        self._options, self._rng = options, Random(f"week {options.seed}")
        self._names = [f"gpu-{n + 1:0{len(str(options.hosts))}}" for n in range(options.hosts)]
        self._faulty, *self._lemons = self._rng.sample(self._names, 1 + options.lemons)
        self._free = [MONDAY] * options.hosts  # when each host is next free
        self._sizes = [size for size in _SIZES if 3 * size <= options.hosts]
        self._weights = _SIZE_WEIGHTS[: len(self._sizes)]
        self._mean_size = sum(s * w for s, w in zip(self._sizes, self._weights, strict=True)) / sum(
            self._weights
        )
        self._mean_length = min(86400, BUSY * SECONDS * options.hosts / options.jobs / self._mean_size)

    def week(self) -> Week:
        jobs, runs = self._options.jobs, []
        loops = set(self._rng.sample(range(jobs), min(jobs, 1 + jobs // 500)))
        for job in range(jobs):
            run = self._run(job)
            runs += self._loop(run) if job in loops else [self._ended(run)]
            for host in run.hosts:
                self._free[int(host.rpartition("-")[2]) - 1] = runs[-1].end
        return Week(self._options, runs, sorted(self._lemons))

    def _run(self, job: int) -> Run:
        """Places a job that would complete."""
        rng = self._rng
        size, submitted = (
            rng.choices(self._sizes, self._weights)[0],
            MONDAY + job * SECONDS // self._options.jobs,
        )
        places = self._places(size, submitted)
        start = max(submitted, *(self._free[place] for place in places)) + rng.randint(5, 60)
        length, step = self._mean_length * rng.lognormvariate(-0.18, 0.6), round(rng.uniform(1, 12), 1)
        per_line = max(1, int(min(LINE_GAP, length / LEAST_LINES) / step))
        lines = max(LEAST_LINES, round(length / (per_line * step)))
        hosts = [self._names[place] for place in places]
        return Run(
            410000 + job, rng.choice(_USERS), hosts, start, start - submitted, rng.randint(90, 420), step, per_line,
            lines, lines, rng.randint(8, 30), rng.randint(30, 150), "completed", rng.choice(hosts),
        )  # fmt: skip

    def _places(self, size: int, now: int) -> list[int]:
        """Picks hosts that are free, or will be first, from a sample of the cluster."""
        rng, free = self._rng, self._free
        near = rng.sample(range(len(free)), min(len(free), 16 * size))
        if not self._options.packed:
            return sorted(sorted(near, key=lambda place: max(free[place], now))[:size])
        firsts = (min(place - place % size, len(free) - size) for place in near)
        first = min(firsts, key=lambda first: max(now, *free[first : first + size]))
        return list(range(first, first + size))

    def _ended(self, run: Run) -> Run:
        """Gives a job its fate. On sound hosts, a third of the risk is each job's, and the rest its host-hours'."""
        rng = self._rng
        exposure = len(run.hosts) * run.lines * run.span(0) / (self._mean_size * self._mean_length)
        lemon = next((host for host in run.hosts if host in self._lemons and rng.random() < 0.5), None)
        if lemon or rng.random() < 1 - math.exp(-self._options.unexplained * (1 + 2 * exposure) / 3):
            run.fate, run.culprit = rng.choices(UNEXPLAINED, (4, 1))[0], lemon or run.culprit
        elif self._faulty in run.hosts and rng.random() < 0.12:
            run.fate, run.culprit = rng.choice(PROVED), self._faulty
        else:
            run.fate = rng.choices(list(_FATES), list(_FATES.values()))[0]
        if run.fate not in ("completed", "slow"):
            run.lines = rng.randint(3, run.planned - 1)
        return run

    def _loop(self, run: Run) -> list[Run]:
        """Requeues a job that fails at the same step each time."""
        runs = [replace(run, fate="loop", lines=3)]
        while len(runs) < LOOP_ATTEMPTS:
            runs.append(replace(runs[-1], start=runs[-1].end + 125, queued=5))
        return runs
