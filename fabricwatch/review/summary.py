"""Adds the attempts up into the review, with pandas."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, cast

import pandas as pd
from msgspec import structs

from fabricwatch.causes import Owner
from fabricwatch.masking import mask
from fabricwatch.review import goodput
from fabricwatch.review.attempts import Attempt, Finding
from fabricwatch.review.document import PARTS, CauseRow, CrashLoop, JobRow, Review, Split
from fabricwatch.review.hosts import against, host_rows
from fabricwatch.review.lemons import LEVEL
from fabricwatch.review.loops import LEAST_ATTEMPTS, error_of, mark_loops
from fabricwatch.review.words import counted

_NUMBERS = ("gpus", "started_at", "ended_at", "queued_seconds", "gpu_hours", "lost_gpu_hours", "goodput")


def summarise(attempts: list[Attempt], blind_spots: list[str], skipped: list[str]) -> Review:
    attempts = sorted(attempts, key=lambda attempt: attempt.started_at or 0)
    mark_loops(attempts)
    lengths = Counter(attempt.loop for attempt in attempts if attempt.loop is not None)
    loops = {loop for loop, length in lengths.items() if length >= LEAST_ATTEMPTS}
    splits = [goodput.split(attempt) for attempt in attempts]
    charged = [list(goodput.charges(*each)) for each in zip(attempts, splits, strict=True)]
    hosts = host_rows(attempts, charged)
    _charge_suspects(attempts, charged, {row.host for row in hosts if row.suspect and row.chance <= LEVEL})
    jobs = [_job_row(*each, each[0].loop in loops) for each in zip(attempts, splits, charged, strict=True)]
    totals = gpu_hours_by_part(jobs_frame(jobs)).sum()
    whole, causes = float(totals.sum()), _cause_rows(jobs, charged)
    lost, operators = (
        sum(getattr(row, name) for row in causes) for name in ("gpu_hours", "operator_gpu_hours")
    )
    return Review(
        started_at=min(filter(None, (job.started_at for job in jobs)), default=None),
        ended_at=max(filter(None, (job.ended_at for job in jobs)), default=None),
        goodput=_rounded(totals["productive"] / whole) if whole else None,
        gpu_hours=_rounded(whole),
        split=Split(*(_rounded(totals[part]) for part in PARTS)),
        owners={"job": _rounded(lost - operators), "operator": _rounded(operators)},
        causes=causes,
        crash_loops=_crash_loops(attempts, jobs),
        hosts=hosts,
        jobs=sorted(jobs, key=lambda job: (-(job.lost_gpu_hours or 0), job.cause is None)),
        blind_spots=[*blind_spots, *_blind_spots(attempts, jobs)],
        skipped=[mask(why) for why in skipped],
    )


def _charge_suspects(
    attempts: Sequence[Attempt], charged: Sequence[list[Finding]], suspects: set[str]
) -> None:
    """Makes a failure the operator's if it is one of those for which a host is suspected."""
    for attempt, findings in zip(attempts, charged, strict=True):
        for finding in findings:
            if suspects.intersection(against(attempt, finding)):
                finding.owner = "operator"


def jobs_frame(jobs: Sequence[JobRow]) -> pd.DataFrame:
    """Returns a row for each job, with a column such as ``hang_seconds`` for each part of its time."""
    columns: dict[str, Any] = {
        name: [getattr(job, name) for job in jobs] for name in JobRow.__struct_fields__ if name != "seconds"
    }
    parts = {f"{part}_seconds": [getattr(job.seconds, part) for job in jobs] for part in PARTS}
    return pd.DataFrame(columns | parts).astype(
        dict.fromkeys((*_NUMBERS, *parts), "float64") | {"gpus": "Int64"}
    )


def gpu_hours_by_part(frame: pd.DataFrame) -> pd.DataFrame:
    seconds = frame[[f"{part}_seconds" for part in PARTS]].set_axis(list(PARTS), axis="columns")
    return seconds.mul(frame["gpus"].fillna(0).astype(float) / 3600, axis="index")


def _rounded(value: float) -> float:
    return round(float(value), 4)


def _job_row(attempt: Attempt, seconds: Split, findings: list[Finding], is_in_loop: bool) -> JobRow:
    whole, main = sum(structs.astuple(seconds)), next(iter(findings), None)
    rate = attempt.gpus / 3600 if attempt.gpus and whole else None
    return JobRow(
        attempt.job_id, attempt.workload, attempt.user, attempt.state, attempt.end_reason,
        main.cause if main else None, main.reason if main else None, main.owner if main else None,
        attempt.hosts, attempt.gpus, attempt.started_at, attempt.ended_at, attempt.queued,
        rate and _rounded(rate * whole), rate and _rounded(rate * sum(each.seconds for each in findings)),
        _rounded(seconds.productive / whole) if whole else None,
        Split(*(round(float(part), 3) for part in structs.astuple(seconds))),
        goodput.is_assumed(attempt) and seconds.redone > 0, is_in_loop,
        sorted({host for finding in findings for host in against(attempt, finding)}), attempt.sources,
    )  # fmt: skip


def _cause_rows(jobs: Sequence[JobRow], charged: Sequence[list[Finding]]) -> list[CauseRow]:
    """Returns one row for each error, the dearest first."""
    pairs = [(at, finding) for at, findings in enumerate(charged) for finding in findings]
    frame = pd.DataFrame(
        [
            (
                error_of(each),
                at,
                each.seconds * (jobs[at].gpus or 0) / 3600,
                each.owner,
                each is charged[at][0],
            )
            for at, each in pairs
        ],
        columns=["error", "job", "gpu_hours", "owner", "is_main"],
    )
    rows = []
    for _, alike in frame.sort_values("gpu_hours", ascending=False, kind="stable").groupby("error"):
        worst, by_owner = pairs[alike.index[0]][1], alike.groupby("owner")["gpu_hours"].sum()
        ended = [jobs[at] for at in alike["job"][alike["is_main"]]]
        rows.append(
            CauseRow(
                worst.cause, worst.reason, alike["job"].nunique(), _rounded(by_owner.sum()),
                _rounded(by_owner.get("operator", 0)), cast(Owner, by_owner.idxmax()), worst.action,
                any(job.crash_loop for job in ended), any(job.assumed for job in ended),
                sorted({user for at in alike["job"] if (user := jobs[at].user)}),
                worst.summary, worst.message, worst.next_step, worst.evidence,
            )
        )  # fmt: skip
    return sorted(rows, key=lambda row: (-row.gpu_hours, -row.jobs))


def _crash_loops(attempts: Sequence[Attempt], jobs: Sequence[JobRow]) -> list[CrashLoop]:
    loops: dict[int | None, CrashLoop] = {}
    for attempt, job in zip(attempts, jobs, strict=True):
        if job.crash_loop and (failure := attempt.failure):
            first = CrashLoop(job.name, job.user, 0, failure.cause, failure.reason, failure.summary, 0.0)
            loop = loops.setdefault(attempt.loop, first)
            loop.attempts, loop.gpu_hours = loop.attempts + 1, _rounded(loop.gpu_hours + (job.gpu_hours or 0))
    return sorted(loops.values(), key=lambda loop: (-loop.gpu_hours, -loop.attempts))


def _blind_spots(attempts: Sequence[Attempt], jobs: Sequence[JobRow]) -> Iterator[str]:
    add = "set NCCL_DEBUG=INFO, or give --sacct"
    spots = {
        f"no count of GPUs for {{}}, which the GPU-hours leave out: {add}": sum(not job.gpus for job in jobs),
        "no times for {}, which the GPU-hours leave out: put stamps on the output, or give --sacct": sum(
            job.goodput is None for job in jobs
        ),
        "no clock for {}, so only the lengths that the lines state are counted: give --sacct": sum(
            job.goodput is not None and not attempt.span for attempt, job in zip(attempts, jobs, strict=True)
        ),
        "no timed step lines for {}, whose work is therefore unexplained": sum(
            bool(attempt.sources) and not attempt.worked and job.goodput is not None
            for attempt, job in zip(attempts, jobs, strict=True)
        ),
        "no checkpoint lines for {} that ended early: up to 30 minutes of work is assumed lost, and the rest is "
        "unexplained": sum(job.assumed for job in jobs),
        f"no list of hosts for {{}}, which the test of hosts leaves out: {add}": sum(
            not (attempt.hosts and attempt.lists_hosts) for attempt in attempts
        ),
        "no end for {}, whose work is counted as kept": sum(job.state == "running" for job in jobs),
    }
    return (words.format(counted(count, "job")) for words, count in spots.items() if count)
