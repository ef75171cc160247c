"""What /proc shows of a process that holds the job up: it is stopped, or it is still writing."""

from collections.abc import Iterator

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.diagnosis.evidence.roster import Who, suspects
from fabricwatch.diagnosis.evidence.standings import named, verb
from fabricwatch.diagnosis.hypothesis import Ground, Hypothesis
from fabricwatch.events import Liveness

CONTINUE_IT = (
    "Find out what stopped that process, such as a signal, a debugger or a frozen container. "
    "kill -CONT {pid} lets it go on."
)


def _in_state(case: Case, state: str) -> dict[Who, Liveness]:
    return {
        p.who: p.liveness for p in case.roster.processes.values() if p.liveness and p.liveness.state == state
    }


def propose(case: Case) -> Iterator[Hypothesis]:
    if stopped := _in_state(case, "stopped"):
        whom = list(stopped)
        yield Hypothesis(
            "rank_missing", "proved", f"{named(whom)} {verb(whom, 'is', 'are')} stopped, and the other ranks are waiting",
            [quote(seen) for seen in stopped.values()][:3], Ground.HALTED, case.stop, "process_stopped", suspects(whom),
            next_step=CONTINUE_IT.format(pid=whom[0].pid), whom=whom,
        )  # fmt: skip
    roots = case.waits.proved or case.waits.likely
    if writing := {who: seen for who, seen in _in_state(case, "writing").items() if who.key in roots}:
        whom = list(writing)
        yield Hypothesis(
            "checkpoint", "likely", f"{named(whom)} {verb(whom, 'is', 'are')} still writing, and probably saving",
            [quote(seen) for seen in writing.values()][:3], Ground.SAVE, reason="save_unannounced",
            culprit=suspects(whom), whom=whom,
        )  # fmt: skip
