"""A save that began and never ended, while the other ranks wait."""

from collections.abc import Iterator

from fabricwatch.diagnosis.evidence.case import Case
from fabricwatch.diagnosis.evidence.quotes import quote
from fabricwatch.diagnosis.evidence.roster import suspects
from fabricwatch.diagnosis.hypothesis import Ground, Hypothesis

SAVE_FASTER = (
    "Check the storage that the checkpoint goes to. Raise the process group's timeout above the time that a "
    "save takes, or save in shards or asynchronously."
)


def propose(case: Case) -> Iterator[Hypothesis]:
    if not (save := case.course.open_save):
        return
    silent, waits = case.silent_ranks, case.waits
    if case.timeouts and not silent and not waits.proved:
        return  # every rank reached a collective, so nobody is still writing
    is_proved = silent == [case.roster.writer_of(save).rank or 0]
    whom = [case.roster.of_rank(silent[0])] if is_proved else []
    summary = (
        f"{whom[0]} was still saving when all others timed out" if whom else "a save began and never ended"
    )
    evidence = [quote(save, "no line says that it ended"), *(quote(wait.event) for wait in case.timeouts[:2])]
    # Many trainers never say that a save has ended. So it explains a hang, and not a job that died.
    is_hang = bool(case.giving_up or case.course.stalled_at or waits.proved or case.course.hit_time_limit)
    yield Hypothesis(
        "checkpoint", "proved" if is_proved else "likely", summary, evidence,
        Ground.SAVE if is_hang else Ground.HEARSAY, reason="save_unfinished", culprit=suspects(whom),
        next_step=SAVE_FASTER, whom=whom,
    )  # fmt: skip
