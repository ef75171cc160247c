"""What job is simulated, and which of its sources are written."""

import math
from dataclasses import dataclass
from random import Random
from typing import Literal, Self

from fabricwatch.errors import FabricwatchError

MAX_RANKS = 1024
MAX_GPUS = 16
MAX_BUCKETS = 16
MAX_RANK_STEPS = 100_000
STEP_SECONDS = (0.05, 60.0)

# One release for each change of line format.
VERSIONS = (
    *("2.18.5", "2.20.5", "2.21.5", "2.22.3", "2.23.4", "2.25.1", "2.26.2", "2.27.7"),
    *("2.28.3", "2.28.9", "2.29.3", "2.30.3", "2.30.7"),
)
HOST_NAMES = ("gpu-{:02}", "node{:04}", "dgx-r4-n{}", "trainer-worker-{}", "ip-10-40-2-{}", "c{:03}")

Release = tuple[int, ...]


def release(version: str) -> Release:
    return tuple(int(part) for part in version.split("."))


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """A scenario turns on the sources without which its fault could not be seen at all."""

    seed: int = 0
    variant: str | None = None  # None is the scenario's first; "any" lets the seed choose
    hosts: int = 4
    gpus: int = 4
    tp: int | None = None  # None is a whole host, or 1 if there is only one host
    pp: int = 1
    experts: int = 1  # ranks that share one set of experts; more needs a rough job with no tp or pp
    steps: int | None = None  # None is as many as the scenario needs
    step_seconds: float = 1.0
    lookahead: int = 1  # calls that the CPU queues ahead of the GPU
    # Heavy-tailed noise, gradients reduced during the backward pass, 1F1B, and two leaves with uplinks.
    rough: bool = False
    buckets: int = 1  # calls of each gradient reduction, which are launched as one group; from NCCL 2.30
    byte_barrier: bool = False  # each step ends with a reduction of one uint8, and not of one float
    graphs: bool = False  # a rough job's steps are soon replayed from a CUDA graph

    nccl: str = "2.30.3"
    splits: bool = False  # groups are made by ncclCommSplit
    host_names: str = HOST_NAMES[0]
    clock_skew: float = 0.05  # the most by which two hosts disagree
    start: float | None = None  # Unix time; None is drawn from the seed
    zoneless: bool = False  # each program's own stamps, in UTC with no zone
    nccl_stamps: bool = True  # on INFO lines, from 2.26

    coll_lines: bool = True
    inspector: bool = True  # from 2.28
    inspector_interval: float = 0.25  # in steps
    trainer: bool = True
    nics: bool = True
    switches: bool = True
    noisy_fabric: bool = False  # harmless pauses and marks on innocent NICs
    absent_ranks: int = 0  # at most this many ranks have no output

    watchdog: bool = False  # a hang is followed to PyTorch's timeout
    dumps: Literal["json", "pickle"] | None = None  # Flight Recorder, on that timeout
    timeout: float = 600.0
    silence: float | None = None  # how long a hang is recorded; None is over a minute

    @property
    def ranks(self) -> int:
        return self.hosts * self.gpus

    @property
    def tensor(self) -> int:
        return self.tp if self.tp is not None else self.gpus if self.hosts > 1 else 1

    @property
    def data(self) -> int:
        return self.ranks // (self.tensor * self.pp)

    @property
    def release(self) -> Release:
        return release(self.nccl)

    @property
    def has_inspector(self) -> bool:
        return self.inspector and self.release >= (2, 28)

    @property
    def sampled(self) -> bool:
        """Inspector keeps only the latest collective of each communicator."""
        return self.release < (2, 30)

    @property
    def stamped(self) -> bool:
        return self.nccl_stamps and self.release >= (2, 26)

    @property
    def scrape_seconds(self) -> int:
        step = self.step_seconds
        return 1 if step < 0.5 else 5 if step <= 5 else 15 if step <= 15 else 30

    def check(self) -> None:
        """Raises FabricwatchError for a job that cannot exist or is too large."""
        low, high = STEP_SECONDS
        _require(self.hosts >= 1, "hosts should be at least 1")
        _require(1 <= self.gpus <= MAX_GPUS, f"gpus should be from 1 to {MAX_GPUS}")
        _require(2 <= self.ranks <= MAX_RANKS, f"hosts x gpus should be from 2 to {MAX_RANKS}")
        _require(low <= self.step_seconds <= high, f"a step should last from {low:g} to {high:g} seconds")
        _require(self.tensor >= 1 and self.gpus % self.tensor == 0, "tp should divide gpus")
        stages = self.pp == 1 or (self.pp > 1 and self.hosts % self.pp == 0 and self.hosts > self.pp)
        _require(stages, "pp should divide hosts, and leave two or more to a stage")
        fits = self.rough and self.data == self.ranks and self.experts > 1 and self.ranks % self.experts == 0
        _require(self.experts == 1 or fits, "experts should divide the ranks of a rough job with no tp or pp")
        _require(self.data >= 2, "the layout should leave two or more data-parallel replicas")
        _require(
            (self.steps or 0) * self.ranks <= MAX_RANK_STEPS,
            f"{self.ranks} ranks x {self.steps} steps is over the limit of {MAX_RANK_STEPS:,}",
        )
        _require(self.nccl in VERSIONS, f"nccl should be one of {', '.join(VERSIONS)}")
        _require(1 <= self.buckets <= MAX_BUCKETS, f"buckets should be from 1 to {MAX_BUCKETS}")
        _require(self.inspector_interval > 0, "inspector_interval should be above 0")
        _require(min(self.lookahead, self.absent_ranks) >= 0, "lookahead and absent_ranks cannot be negative")
        _require(0 < self.timeout <= 3600, "timeout should be above 0 and at most 3600")
        _require(0 <= (self.silence or 0) <= 3600, "silence should be from 0 to 3600")

    @classmethod
    def random(cls, seed: int, *, hosts: int | None = None, gpus: int | None = None) -> Self:
        """A job that suits every scenario: mostly small, at times 64 ranks."""
        rng = Random(f"options {seed}")
        large = rng.random() < 0.08
        size = (
            (rng.choice((4, 6, 8)), 8)
            if large
            else (rng.choice((2, 3, 4, 4, 4, 6)), rng.choice((2, 2, 4, 1)))
        )
        hosts = size[0] if hosts is None else hosts
        gpus = size[1] if gpus is None else gpus
        cls(hosts=hosts, gpus=gpus).check()
        tensors = [n for n in (1, 2, 4, 8, gpus, gpus) if gpus % n == 0 and hosts * gpus >= 2 * n]
        stages = [n for n in (1, 1, 2, 3, 4) if n == 1 or (hosts % n == 0 and hosts > n)]
        shortest, longest = (0.2, 2.0) if rng.random() < 0.7 else (2.0, 30.0)

        def chance(share: float) -> bool:
            return rng.random() < share

        return cls(
            seed=seed,
            variant="any",
            hosts=hosts,
            gpus=gpus,
            tp=rng.choice(tensors),
            pp=rng.choice(stages),
            step_seconds=round(math.exp(rng.uniform(math.log(shortest), math.log(longest))), 2),
            lookahead=rng.choice((0, 1, 2, 3)),
            nccl=rng.choice(VERSIONS[-5:] if chance(0.4) else VERSIONS),
            splits=chance(0.4),
            host_names=rng.choice(HOST_NAMES),
            clock_skew=rng.choice((0.0, 0.02, 0.2, 1.0)),
            zoneless=chance(0.5),
            nccl_stamps=chance(0.8),
            coll_lines=chance(0.75),
            inspector=chance(0.7),
            inspector_interval=rng.choice((0.05, 0.1, 0.25, 0.5, 1.0)),
            trainer=chance(0.8),
            nics=chance(0.8),
            switches=chance(0.6),
            noisy_fabric=chance(0.3),
            absent_ranks=rng.choice((1, 2)) if chance(0.15) else 0,
            watchdog=chance(0.3),
            dumps=("json" if chance(0.5) else "pickle") if chance(0.15) else None,
            buckets=rng.choice((1, 1, 1, 4)),
            byte_barrier=chance(0.2),
            graphs=chance(0.15),
        )


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise FabricwatchError(problem)
