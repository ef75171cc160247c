"""The review's document. Its JSON is a public format (docs/review.md): add to it, never rename."""

import os

from msgspec import Struct, field

from fabricwatch.causes import Action, Owner
from fabricwatch.verdict import Evidence

DEFINITION = (
    "Goodput is the share of the GPU-hours held by jobs that went into steps which the logs show, and which no "
    "failure undid. Time in the queue and idle GPUs are left out. What the logs do not show is unexplained, and "
    "never productive."
)


class Split(Struct):
    """Where time went. The parts add up to the whole."""

    productive: float = 0.0
    startup: float = 0.0
    saves: float = 0.0
    evaluation: float = 0.0
    slowdown: float = 0.0
    hang: float = 0.0
    redone: float = 0.0
    unexplained: float = 0.0


PARTS: tuple[str, ...] = Split.__struct_fields__


class JobRow(Struct):
    """One attempt of a job."""

    job_id: str
    workload: str | None
    user: str | None
    state: str
    end_reason: str | None
    cause: str | None
    reason: str | None
    owner: Owner | None
    hosts: list[str]
    gpus: int | None
    started_at: float | None
    ended_at: float | None
    queued_seconds: float | None
    gpu_hours: float | None
    lost_gpu_hours: float | None
    goodput: float | None
    seconds: Split
    assumed: bool  # its log says nothing of checkpoints, so the work redone is an estimate
    crash_loop: bool
    counts_against: list[str]  # hosts
    sources: list[str]

    @property
    def name(self) -> str:
        """The scheduler's name for it, or else what its files' paths begin with."""
        shared = os.path.commonprefix(self.sources)  # noqa: RUF071 (job.out and job.err share a part of a name)
        return self.workload or shared + "*" * (len(self.sources) > 1)


class CauseRow(Struct):
    """One error or ending, over all the jobs that had it."""

    cause: str
    reason: str
    jobs: int
    gpu_hours: float
    operator_gpu_hours: float  # the part of them that is the operator's to win back
    owner: Owner  # of the larger part
    action: Action
    crash_loop: bool
    assumed: bool
    users: list[str]
    # These are from the job that lost the most by it.
    summary: str
    message: str | None
    next_step: str
    evidence: Evidence | None


class HostRow(Struct):
    host: str
    jobs: int
    failures: int  # the sum of the next two
    proved: int
    unexplained: int
    expected: float  # unexplained failures, for a sound host with the same jobs
    chance: float  # that some sound host stands out as much
    suspect: bool
    group: list[str]  # the suspects that cannot be told apart, with this one; empty if it stands alone
    gpu_hours: float  # lost in its failures
    why: str


class CrashLoop(Struct):
    name: str
    user: str | None
    attempts: int
    cause: str
    reason: str
    summary: str
    gpu_hours: float  # all that its attempts held


class Review(Struct):
    schema: int = 1
    definition: str = DEFINITION
    started_at: float | None = None
    ended_at: float | None = None
    goodput: float | None = None
    gpu_hours: float = 0.0
    split: Split = field(default_factory=Split)  # in GPU-hours
    owners: dict[Owner, float] = {}  # the GPU-hours of ``causes``
    causes: list[CauseRow] = []
    crash_loops: list[CrashLoop] = []
    hosts: list[HostRow] = []
    jobs: list[JobRow] = []
    blind_spots: list[str] = []
    skipped: list[str] = []
