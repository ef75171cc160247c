"""A hypothesis: one detector's explanation of a job's trouble, for the judge to weigh against the others."""

import pkgutil
from collections.abc import Callable, Iterable
from enum import IntEnum, auto
from functools import cache
from importlib import import_module
from typing import Any

from msgspec import Struct, field

from fabricwatch.causes import CAUSES, Action, Owner
from fabricwatch.diagnosis.evidence.errors import Error
from fabricwatch.diagnosis.evidence.moments import Moment
from fabricwatch.diagnosis.evidence.roster import Who, accused
from fabricwatch.diagnosis.step_growth import Cost
from fabricwatch.verdict import Confidence, Evidence, Incident, Lead, Suspects


class Ground(IntEnum):
    """What a hypothesis rests on. Where nothing shows which came first, the one listed first wins."""

    SETUP_ERROR = auto()  # a fatal message about how the job or a host is set up
    FATAL_ERROR = auto()  # a rank died of its own error, or its GPU or node did
    SETTINGS = auto()  # start-up facts with which ranks cannot connect
    DEAD_PORT = auto()
    STORM = auto()
    ENDPOINT = auto()  # the one end of all transfers that failed
    MISMATCH = auto()
    NETWORK_ERROR = auto()  # a transfer failed, in no proved place
    HALTED = auto()  # a rank's process is stopped
    SAVE = auto()  # one began and never ended
    POSITION = auto()  # a rank is behind
    SURVIVABLE = auto()  # a message that jobs often survive
    CIRCUMSTANCE = auto()  # a pattern that fits, and proves nothing
    HEARSAY = auto()  # what ranks print when a peer has failed
    NOTHING = auto()


class Hypothesis(Struct):
    cause: str
    confidence: Confidence
    summary: str
    evidence: list[Evidence]
    ground: Ground = Ground.NOTHING
    onset: Moment = field(default_factory=Moment)  # when the fault began, which can be long before its report
    reason: str = ""
    culprit: Suspects = field(default_factory=Suspects)
    victims: Suspects = field(default_factory=Suspects)
    leads: list[Lead] = []
    # These three are the cause's by default.
    next_step: str = ""
    owner: Owner | None = None
    action: Action | None = None
    message: str | None = None  # the job's own words in the summary
    share: float = 0.0  # of the step time that a slowdown costs
    cost: Cost | None = None  # in place of a share: an estimate, to be put to the step times

    # ---- For the judge
    whom: list[Who] = []  # the processes that it is about
    errors: list[Error] = []  # the messages that it rests on
    independent: bool = False  # no fault elsewhere can have caused it
    unanswered: set[str] | None = None  # for a failed transfer: the hosts whose silence a death would explain
    # Builds it again for more errors of the same kind, or with ranks that its own lines do not name.
    restate: Callable[[list[Error], list[Who]], "Hypothesis"] | None = None

    def incident(self) -> Incident:
        cause = CAUSES[self.cause]
        return Incident(
            self.cause, self.confidence, self.summary, self.next_step or cause.next_step, self.evidence,
            self.culprit, self.victims, owner=self.owner or cause.owner, reason=self.reason, action=self.action,
            leads=self.leads, message=self.message, processes=accused(self.whom, self.culprit),
        )  # fmt: skip


@cache
def detectors(package: str) -> list[Callable[..., Iterable[Hypothesis]]]:
    """Returns the ``propose`` of every module in a package, so that a new detector is only a new module."""
    found: Any = import_module(package)
    return [
        import_module(f"{package}.{module.name}").propose for module in pkgutil.iter_modules(found.__path__)
    ]
