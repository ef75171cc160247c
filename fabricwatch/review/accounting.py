"""Joins the logs' attempts with the scheduler's records.

The record knows who ran the job, on what, and for how long. The log knows better why it ended: a batch script
exits 0 after a failed step. Either can be missing. One record can hold several attempts, as when torchrun restarts.

A log finds its record by the job's id in its name, its folder's name or Slurm's own lines, and failing that by
its hosts and times. If the log just stops, the record decides, and a long silence before a time limit is a
hang.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from fabricwatch.causes import CAUSES
from fabricwatch.diagnosis.evidence.course import OUTCOMES
from fabricwatch.review.attempts import Attempt, Finding
from fabricwatch.review.sacct import Record
from fabricwatch.review.words import counted
from fabricwatch.state import naming
from fabricwatch.verdict import Evidence, duration

SLACK = 300  # seconds by which a log may outlast its allocation
LATEST_RECORDS = 64  # of a host, among which a log with no id is looked for
_NUMBER = re.compile(r"(?<![\d.])\d{4,12}(?:_\d{1,12})?(?!\d)")

_CANCELLATIONS = {
    "TIMEOUT": "Slurm's time limit",
    "DEADLINE": "Slurm's deadline",
    "PREEMPTED": "preemption by Slurm",
    "REQUEUED": "a requeue by Slurm",
    "CANCELLED": "a cancellation through Slurm",
}
# All that a log shows of a job that was stopped from outside, if Slurm's own line is not in it.
_BY_A_SIGNAL = frozenset({"failed", "terminated", "killed"})
_FAILURES = {
    "FAILED": "a failure",
    "NODE_FAIL": "the failure of a node",
    "BOOT_FAIL": "a node's failure to boot",
    "OUT_OF_MEMORY": "Slurm's memory limit",
}


def with_records(attempts: list[Attempt], records: Sequence[Record]) -> tuple[list[Attempt], list[str]]:
    """Returns the attempts, with one more for each GPU job that has no log, and what did not fit."""
    records = list({(record.ids[0], record.start): record for record in records}.values())
    held: dict[int, list[Attempt]] = {}
    for attempt, at in _matches(attempts, records):
        held.setdefault(at, []).append(attempt)
    unmatched = len(attempts) - sum(map(len, held.values()))
    counts_gpus, unlogged, off_the_clock = any(record.gpus for record in records), [], 0
    for at, record in enumerate(records):
        if at not in held and (record.gpus or not counts_gpus):
            unlogged.append(Attempt(f"slurm-{record.ids[0]}", None, "running", None, [], None, None, None))
            held[at] = unlogged[-1:]
        if at in held:
            off_the_clock += not _take_in(held[at], record)
    spots = {
        "no row in the sacct export, so no user, for {}": unmatched if records else 0,
        "no log for {} of the sacct export, whose time is unexplained": len(unlogged),
        "the stamps of {} lie outside the times that sacct gives: check --timezone": off_the_clock,
    }
    return attempts + unlogged, [words.format(counted(n, "job")) for words, n in spots.items() if n]


def _matches(attempts: list[Attempt], records: list[Record]) -> Iterator[tuple[Attempt, int]]:
    """Yields each attempt that has a record, with the record's index."""
    by_id: dict[str, list[int]] = {}
    by_host: dict[str, list[int]] = {}
    for at in sorted(range(len(records)), key=lambda at: records[at].start or 0):
        for each in records[at].ids:
            by_id.setdefault(each, []).append(at)
        for host in records[at].hosts:
            by_host.setdefault(host, []).append(at)
    of_id: dict[str, list[Attempt]] = {}
    for attempt in attempts:
        if known := next((each for each in _ids(attempt) if each in by_id), None):
            of_id.setdefault(known, []).append(attempt)
        elif attempt.hosts and attempt.started_at and not (attempt.workload or "").startswith("slurm-"):
            found = _on_its_hosts(attempt, by_host.get(attempt.hosts[0], []), records)
            if len(found) == 1:
                yield attempt, found[0]
    for known, alike in of_id.items():
        places = by_id[known]
        for number, attempt in enumerate(alike):
            covering = (at for at in reversed(places) if _ran_in(records[at], attempt))
            # Without times they go by order. A requeue overwrites the log by default, so the last ones pair up.
            by_order = places[max(0, len(places) - len(alike) + number)]
            yield attempt, next(covering, by_order) if attempt.started_at else by_order


def _on_its_hosts(attempt: Attempt, places: list[int], records: list[Record]) -> list[int]:
    """Returns those of one host's records that held all of the attempt's hosts while it ran."""
    after = bisect_right(places, attempt.ended_at or math.inf, key=lambda at: records[at].start or 0)
    near = (at for at in places[max(0, after - LATEST_RECORDS) : after] if _ran_in(records[at], attempt))
    return [at for at in near if set(attempt.hosts) <= set(records[at].hosts)]


def _ids(attempt: Attempt) -> Iterator[str]:
    """Yields what may be its Slurm id, the likeliest first."""
    if attempt.workload:
        yield attempt.workload.removeprefix("slurm-")
    yield from filter(None, map(naming.job_number, attempt.sources))
    # A short number in a folder's name may be a year or a setting, and one in a rank's file is its pid.
    for name in reversed(
        attempt.sources[0].split("/")[:-1] if attempt.sources and not attempt.workload else []
    ):
        yield from (
            number for number in _NUMBER.findall(name) if naming.is_distinctive(number) or "job" in name
        )


def _holds(record: Record, time: float, slack: float = 1) -> bool:
    return (record.start or 0) - slack <= time <= (record.end or math.inf) + slack


def _ran_in(record: Record, attempt: Attempt) -> bool:
    started = attempt.started_at or 0
    return _holds(record, (started + (attempt.ended_at or started)) / 2)


def _take_in(attempts: list[Attempt], record: Record) -> bool:
    """Adds a record's facts to its attempts. Returns whether their clocks agree."""
    attempts.sort(key=lambda attempt: attempt.started_at or 0)
    for attempt in attempts:
        attempt.workload = f"slurm-{record.ids[0]}"
        attempt.user, attempt.job_name, attempt.partition = record.user, record.name, record.partition
        attempt.gpus = record.gpus or attempt.gpus
        _place(attempt, record.hosts)
    if record.eligible and record.start:
        attempts[0].queued = max(0.0, record.start - record.eligible)
    stamps = [time for each in attempts for time in (each.started_at, each.ended_at) if time]
    agree = all(_holds(record, time, SLACK) for time in stamps)
    _take_ending(attempts[-1], record, agree)
    if record.start:
        _share_time(attempts, record.start, record.end, agree)
    return agree


def _place(attempt: Attempt, nodes: list[str]) -> None:
    """Puts an attempt on Slurm's nodes. In a container, the log can have other names for them."""
    if not nodes:
        return
    attempt.hosts, attempt.lists_hosts = nodes, True
    for finding in filter(None, (attempt.failure, *attempt.others)):
        if finding.hosts and not set(finding.hosts) & set(nodes):
            finding.hosts = nodes if len(nodes) == 1 else []
            if finding.blame == "proved" and not finding.hosts:
                finding.blame = "unexplained" if finding is attempt.failure else "none"


def _share_time(attempts: list[Attempt], start: float, end: float | None, agree: bool) -> None:
    """Divides an allocation among its attempts. The time between two of them is the later one's start-up."""
    is_dated = agree and all(attempt.ended_at for attempt in attempts[:-1])
    if is_dated:
        edges = [
            start,
            *(attempt.ended_at or 0 for attempt in attempts[:-1]),
            end or attempts[-1].ended_at or start,
        ]
    elif end:
        weights = list(accumulate((max(each.span, each.worked) + 1 for each in attempts), initial=0.0))
        edges = [start + (end - start) * weight / weights[-1] for weight in weights]
    else:
        return
    for attempt, (first, last) in zip(attempts, pairwise(accumulate(edges, max)), strict=True):
        if is_dated and attempt.startup is not None and attempt.started_at:
            attempt.startup = max(0.0, attempt.startup + attempt.started_at - first)
        if is_dated and attempt.failure and attempt.moved_at and not attempt.is_finished:
            stopped = max(attempt.moved_at, (attempt.ended_at or 0) - attempt.hang)
            attempt.hang = max(attempt.hang, last - stopped)
        attempt.started_at, attempt.ended_at, attempt.span = first, last, last - first
        attempt.is_timed = end is not None


def _take_ending(attempt: Attempt, record: Record, agree: bool) -> None:
    """Adds what Slurm knows of how the allocation's last attempt ended."""
    if record.state in _FAILURES:
        _take_failure(attempt, record)
    elif record.state in _CANCELLATIONS and attempt.state != "completed":
        _take_cancellation(attempt, record, agree)
    elif record.state == "COMPLETED" and attempt.state in ("running", "exited"):
        attempt.state, attempt.end_reason = "completed", OUTCOMES["completed"]


def _take_failure(attempt: Attempt, record: Record) -> None:
    known, quote = attempt.failure, Evidence(record.source, record.line, record.text)
    if record.state in ("NODE_FAIL", "BOOT_FAIL") and not (known and known.blame == "proved"):
        hosts = [record.failed_host] if record.failed_host else record.hosts if len(record.hosts) == 1 else []
        attempt.failure = Finding(
            "rank_crashed", "node_failure", "operator", "drain" if hosts else "investigate",
            f"Slurm lost {hosts[0] if hosts else 'one of its nodes'}",
            "Read why with scontrol show node, and that node's console or BMC log.",
            "proved" if hosts else "unexplained", hosts, evidence=quote,
        )  # fmt: skip
    elif record.state == "OUT_OF_MEMORY" and (not known or known.blame == "unexplained"):
        attempt.failure = Finding(
            "rank_crashed", "host_out_of_memory", "job", "fix", "the job went over Slurm's memory limit",
            "Ask for more memory, or use fewer data loader workers.", evidence=quote,
        )  # fmt: skip
    elif known or attempt.state == "cancelled":
        return
    else:
        has_trained = attempt.state == "completed"
        attempt.failure = Finding(
            "unknown", "failed", "job", "investigate",
            f"Slurm says that the job failed{f' (exit code {record.exit_code})' * bool(record.exit_code)}"
            + (", after its training had completed" if has_trained else ", and no log says why"),
            "Read the end of the job's output.", "none" if has_trained else "unexplained", evidence=quote,
        )  # fmt: skip
        attempt.is_finished |= has_trained
    attempt.state, attempt.end_reason = "failed", _FAILURES[record.state]


def _take_cancellation(attempt: Attempt, record: Record, agree: bool) -> None:
    silence = record.end - attempt.moved_at if agree and record.end and attempt.moved_at else 0.0
    is_hung = silence > attempt.patience and attempt.state != "exited"
    # A script also requeues its job because it has failed.
    if (
        attempt.failure
        and attempt.failure.reason in _BY_A_SIGNAL
        and record.state != "REQUEUED"
        and not is_hung
    ):
        attempt.failure, attempt.hang = None, 0.0
    if attempt.failure:
        return
    attempt.state, attempt.end_reason = "cancelled", _CANCELLATIONS[record.state]
    attempt.hit_time_limit = record.state in ("TIMEOUT", "DEADLINE")
    if is_hung:
        attempt.state, attempt.failure = "failed", Finding(
            "unknown", "stall", "job", "investigate",
            f"the job made no progress in the {duration(silence)} before {attempt.end_reason}",
            CAUSES["unknown"].next_step, "unexplained", evidence=Evidence(record.source, record.line, record.text),
        )  # fmt: skip
