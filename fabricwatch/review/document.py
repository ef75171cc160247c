"""The review's document. Its JSON is a public format (docs/reference/documents.md): add to it, never rename."""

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

    # The time between step lines, less the parts below. Lines with no stamp count as long as they say.
    productive: float = 0.0
    # From the allocation's start, the first stamp or the previous attempt's end, to the first step.
    startup: float = 0.0
    # From the line that begins a save to the one that ends it. If steps go on meanwhile, or only one end is
    # logged, what the steps around it took in excess.
    saves: float = 0.0
    evaluation: float = 0.0  # The same for evaluations.
    slowdown: float = 0.0  # The harm of the job's slowdowns.
    hang: float = 0.0  # From a failed job's stop to its end.
    # The work since the last completed checkpoint, of a job that failed or was cancelled.
    redone: float = 0.0
    # All the rest: no log, no step lines, a pause that nothing announces, the time after the last step.
    unexplained: float = 0.0


PARTS: tuple[str, ...] = Split.__struct_fields__


class JobRow(Struct):
    """One attempt of a job."""

    job_id: str
    workload: str | None
    user: str | None
    state: str  # How it ended.
    end_reason: str | None
    cause: str | None
    reason: str | None
    owner: Owner | None
    hosts: list[str]
    # From the export's ``gres/gpu``, or else its ranks. A job without them is left out of the GPU-hours.
    gpus: int | None
    started_at: float | None
    ended_at: float | None
    queued_seconds: float | None  # Its wait in the queue.
    gpu_hours: float | None  # All that it held.
    lost_gpu_hours: float | None  # What failures and slowdowns cost it.
    goodput: float | None
    seconds: Split  # Its time, by part.
    assumed: bool  # its log says nothing of checkpoints, so the work redone is an estimate
    crash_loop: bool
    counts_against: list[str]  # The hosts that its failure counts against.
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
    jobs: int  # How many had it.
    gpu_hours: float  # What it cost: a failure's ``hang`` and ``redone``, or a slowdown's harm.
    operator_gpu_hours: float  # the part of them that is the operator's to win back
    owner: Owner  # Who owns the larger part.
    action: Action
    crash_loop: bool
    assumed: bool  # Some of the work lost is an estimate.
    users: list[str]  # Whose jobs they were.
    summary: str  # This and the rest are from the job that lost the most by it.
    message: str | None  # That job's own words.
    next_step: str
    evidence: Evidence | None  # A line of its log.


class HostRow(Struct):
    host: str
    jobs: int  # The jobs that ran on it.
    failures: int  # the sum of the next two
    proved: int  # Failures that are proved on it.
    unexplained: int  # Failures of its jobs with no known cause.
    expected: float  # The unexplained failures that a sound host with the same jobs would have.
    chance: float  # The probability that some sound host stands out as much.
    suspect: bool  # It has a proved fault, or at least three failures and a ``chance`` below 0.04.
    group: list[str]  # the suspects that cannot be told apart, with this one; empty if it stands alone
    gpu_hours: float  # What was lost in its failures.
    why: str  # The reason, in words.


class CrashLoop(Struct):
    name: str  # The job's name.
    user: str | None
    attempts: int  # How many failed in a row.
    cause: str
    reason: str
    summary: str
    gpu_hours: float  # all that its attempts held


class Review(Struct):
    schema: int = 1
    definition: str = DEFINITION  # Goodput's definition, in words.
    started_at: float | None = None
    ended_at: float | None = None
    goodput: float | None = None
    gpu_hours: float = 0.0  # All that the jobs held.
    split: Split = field(default_factory=Split)  # The GPU-hours by part.
    owners: dict[Owner, float] = {}  # The GPU-hours of ``causes``, by who can win them back.
    # One for each cause and reason. Exceptions with no signature get one for each type and message, whatever
    # the numbers and paths in it. Unsaved work of a job that was stopped has the cause ``cancelled``.
    causes: list[CauseRow] = []
    crash_loops: list[CrashLoop] = []  # Attempts that failed alike.
    hosts: list[HostRow] = []  # The hosts, the worst first.
    jobs: list[JobRow] = []  # One for each attempt.
    blind_spots: list[str] = []
    skipped: list[str] = []  # The files and rows that could not be used.
