"""The diagnosis document. Its JSON is a public format (docs/reference/documents.md): add to it, never rename."""

from typing import Literal

from msgspec import Struct, field, structs

from fabricwatch.causes import CAUSES, Action, Owner
from fabricwatch.events import Alert, Severity
from fabricwatch.masking import mask

Confidence = Literal["proved", "likely", "unproven"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")
MAX_LAGGARDS = 16  # for each job
MAX_PROCESSES = 8  # named in one incident


def ranges(numbers: list[int], limit: int = 8) -> str:
    """Writes numbers as ranges, such as ``0-3, 7``."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return listed([str(a) if a == b else f"{a}-{b}" for a, b in runs], limit)


def listed(names: list[str], limit: int = 4) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if names[limit:] else "")


def duration(seconds: float) -> str:
    """Writes a length of time in the unit that suits it."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


class Suspects(Struct):
    ranks: list[int] = []
    hosts: list[str] = []
    devices: list[str] = []  # RDMA devices.
    switch_ports: list[str] = []  # Each is ``SWITCH:PORT``.

    def __bool__(self) -> bool:
        return bool(self.ranks or self.hosts or self.devices or self.switch_ports)

    def __str__(self) -> str:
        ranks = f"rank{'s' * (len(self.ranks) > 1)} {ranges(self.ranks)}" if self.ranks else ""
        owner = ranks or listed(self.devices)
        text = " on ".join(filter(None, (owner, listed(self.hosts))))
        rest = (listed(self.devices) if ranks else "", listed(self.switch_ports))
        return ", ".join(filter(None, (text, *rest)))


class Lead(Suspects):
    """Whom the evidence suggests and does not prove."""

    why: str = ""  # What suggests it.

    def __post_init__(self) -> None:
        self.why = mask(self.why)


class Accused(Struct):
    """One of the culprit's processes. In a pod, its pid is the one that it has there."""

    rank: int | None
    host: str | None
    pid: int


class Standing(Struct):
    """Ranks that stood at the same place when the job stopped."""

    ranks: list[int]
    hosts: list[str]
    where: str  # That place, in words.


class Evidence(Struct):
    source: str
    line: int
    text: str  # The line. A JSON record, and a COLL or counter line that was read live, is put into words.
    note: str = ""  # what it shows, where the text doesn't say

    def __post_init__(self) -> None:
        self.text = mask(self.text)


class Harm(Struct):
    step_share: float  # The share of the step time that was lost. It is 1 for a job that stopped.
    # The time lost. For a job that stopped, it is the sum of ``hang_seconds`` and ``redone_seconds``.
    seconds: float
    gpu_hours: float  # The same in GPU-hours, or 0 if the job's size is unknown.
    hang_seconds: float = 0.0  # From the stop to the end.
    redone_seconds: float = 0.0  # The work since the last checkpoint.
    assumed: bool = False  # No checkpoint is logged, so the work redone is an estimate of at most 30 minutes.

    def __str__(self) -> str:
        cost = duration(self.seconds) + (f" and {self.gpu_hours:,.2f} GPU-hours" if self.gpu_hours else "")
        if not (self.hang_seconds or self.redone_seconds):
            return f"{self.step_share:.0%} of the step time; {cost} so far"
        parts = [f"{duration(self.hang_seconds)} without progress"] if self.hang_seconds else []
        if self.redone_seconds:
            work = "assumed lost, as no checkpoint is logged" if self.assumed else "that no checkpoint holds"
            parts.append(f"{duration(self.redone_seconds)} of work {work}")
        if len(parts) == 1 and not self.gpu_hours and parts[0].startswith(f"{cost} "):
            return parts[0]
        return f"{cost}: {', and '.join(parts)}"


class Incident(Struct):
    cause: str  # One of the causes.
    confidence: Confidence  # How well the evidence shows it.
    summary: str
    next_step: str
    evidence: list[Evidence]  # The lines that prove it.
    culprit: Suspects = field(default_factory=Suspects)  # Only what the evidence proves.
    victims: Suspects = field(default_factory=Suspects)  # Those that waited for it.
    severity: Severity = "critical"  # A critical incident pages.
    owner: Owner = "job"
    job_id: str = ""
    started_at: float | None = None
    resolved_at: float | None = None  # Null while it is open.
    ranks_seen: int = 0
    ranks_expected: int | None = None
    harm: Harm | None = None  # What it cost, or null if nothing shows a time.
    network: str | None = None  # why it isn't the network, where that can be shown
    reason: str = ""  # A finer name within the cause, such as ``port_down``. Any release can add more.
    action: Action | None = None  # What to do. It is never null once the incident is made.
    leads: list[Lead] = []  # Suspects that are not proved.
    positions: list[Standing] = []  # Where the ranks stood, if no culprit is proved.
    # The job's own words for its error, which the summary ends with. Pages leave them out.
    message: str | None = None
    processes: list[Accused] = []  # Up to eight of the culprit's processes.
    is_slowdown: bool = False  # The job goes on, so a later stop is a page of its own.

    def __post_init__(self) -> None:
        """Masks secrets and fills in the cause's defaults, also for an incident that an earlier release stored."""
        # The message is masked by itself, so that the summary still holds it word for word.
        words = f": {self.message}" if self.message else ""
        around = self.summary.split(words) if words else [self.summary]
        self.message, self.next_step = self.message and mask(self.message), mask(self.next_step)
        self.summary = f": {self.message}".join(map(mask, around))
        self.reason = self.reason or self.cause
        self.action = self.action or CAUSES[self.cause].action
        if self.action == "drain" and not (self.confidence == "proved" and self.culprit.hosts):
            self.action = "investigate"

    def without_message(self) -> "Incident":
        """Returns a copy for readers who may not see the job's output."""
        if not self.message:
            return self
        return structs.replace(self, summary=self.summary.replace(f": {self.message}", ""), message=None)


class Laggard(Struct):
    """A rank that others wait for now. It is no accusation: only an incident has a culprit."""

    rank: int | None
    host: str | None
    kind: Literal["behind", "late"]  # It is behind in its count of collectives, or late by timing.
    summary: str

    def __str__(self) -> str:
        who = Suspects([] if self.rank is None else [self.rank], [self.host] if self.host else [])
        return f"{who or 'a process'} {self.summary}"


class JobSummary(Struct):
    job_id: str
    state: str  # ``running``, ``stalled``, ``completed``, ``cancelled``, ``failed`` or ``exited``.
    hosts: list[str]
    ranks_seen: int
    ranks_expected: int | None
    versions: list[str]  # NCCL's versions.
    networks: list[str]  # The networks that NCCL chose.
    signals: list[str]  # The kinds of evidence that the job gave.
    step: int | None
    step_seconds: float | None
    last_progress: float | None  # When it last moved.
    laggards: list[Laggard] = []  # Up to 16 ranks that others wait for now.
    workload: str | None = None
    sources: list[str] = []
    started_at: float | None = None
    ended_at: float | None = None
    end_reason: str | None = None
    quiet: str | None = None  # what explains its present silence

    @property
    def name(self) -> str:
        """What people call the job."""
        return self.workload or self.job_id


class Offender(Struct):
    """A host that was the culprit in several jobs."""

    host: str
    job_ids: list[str]  # Those jobs.
    causes: list[str]  # Their causes.


class Report(Struct):
    schema: int = 1
    incidents: list[Incident] = []  # One for each fault, the most severe first.
    alerts: list[Alert] = []  # Alert events, with the resolved ones.
    blind_spots: list[str] = []
    jobs: list[JobSummary] = []  # Each job that was found.
    events: dict[str, int] = {}  # Counts by kind. It is empty if nothing was recognised.
    repeat_offenders: list[Offender] = []  # Only with ``--prometheus``.

    def __post_init__(self) -> None:
        self.blind_spots = [mask(spot) for spot in self.blind_spots]
