"""The diagnosis document. Its JSON is a public format (docs/diagnosis.md): add to it, never rename."""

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
    devices: list[str] = []
    switch_ports: list[str] = []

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

    why: str = ""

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
    where: str


class Evidence(Struct):
    source: str
    line: int
    text: str
    note: str = ""  # what it shows, where the text doesn't say

    def __post_init__(self) -> None:
        self.text = mask(self.text)


class Harm(Struct):
    step_share: float  # of the step time, lost; 1 for a job that stopped
    seconds: float
    gpu_hours: float  # 0 if the job's size is unknown
    # For a job that stopped, the parts of ``seconds``.
    hang_seconds: float = 0.0
    redone_seconds: float = 0.0
    assumed: bool = False  # the log says nothing of checkpoints, so the work redone is an estimate

    def __str__(self) -> str:
        cost = duration(self.seconds) + (f" and {self.gpu_hours:,.2f} GPU-hours" if self.gpu_hours else "")
        if not (self.hang_seconds or self.redone_seconds):
            return f"{self.step_share:.0%} of the step time; {cost} so far"
        parts = [f"{duration(self.hang_seconds)} without progress"] if self.hang_seconds else []
        if self.redone_seconds:
            work = "assumed lost, as no checkpoint is logged" if self.assumed else "that no checkpoint holds"
            parts.append(f"{duration(self.redone_seconds)} of work {work}")
        return f"{cost}: {', and '.join(parts)}"


class Incident(Struct):
    cause: str  # a key of CAUSES
    confidence: Confidence
    summary: str
    next_step: str
    evidence: list[Evidence]
    culprit: Suspects = field(default_factory=Suspects)
    victims: Suspects = field(default_factory=Suspects)
    severity: Severity = "critical"
    owner: Owner = "job"
    job_id: str = ""
    started_at: float | None = None
    resolved_at: float | None = None
    ranks_seen: int = 0
    ranks_expected: int | None = None
    harm: Harm | None = None
    network: str | None = None  # why it isn't the network, where that can be shown
    reason: str = ""
    action: Action | None = None  # never None once it is made
    leads: list[Lead] = []
    positions: list[Standing] = []
    message: str | None = None  # the job's own words, which the summary ends with
    processes: list[Accused] = []
    is_slowdown: bool = False  # the job goes on, so a later stop is a page of its own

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
    kind: Literal["behind", "late"]  # in counts of collectives, or by timing
    summary: str

    def __str__(self) -> str:
        who = Suspects([] if self.rank is None else [self.rank], [self.host] if self.host else [])
        return f"{who or 'a process'} {self.summary}"


class JobSummary(Struct):
    job_id: str
    state: str
    hosts: list[str]
    ranks_seen: int
    ranks_expected: int | None
    versions: list[str]
    networks: list[str]
    signals: list[str]
    step: int | None
    step_seconds: float | None
    last_progress: float | None
    laggards: list[Laggard] = []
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
    job_ids: list[str]
    causes: list[str]


class Report(Struct):
    schema: int = 1
    incidents: list[Incident] = []
    alerts: list[Alert] = []
    blind_spots: list[str] = []
    jobs: list[JobSummary] = []
    events: dict[str, int] = {}
    repeat_offenders: list[Offender] = []  # from Prometheus only

    def __post_init__(self) -> None:
        self.blind_spots = [mask(spot) for spot in self.blind_spots]
