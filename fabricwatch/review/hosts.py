"""The hosts' table: the faults that were proved on each, and the failures that nothing explains.

A job's own error counts against no host, and a crash loop counts once. A failure that names some of its hosts
counts only against those.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from fabricwatch.review.attempts import Attempt, Finding
from fabricwatch.review.document import HostRow
from fabricwatch.review.lemons import Standing, Trial, standings
from fabricwatch.review.words import counted
from fabricwatch.verdict import listed

_UNTESTED = Standing(0, 0, 0.0, 1.0, [], [])


@dataclass
class _Record:
    jobs: int = 0
    proved: dict[tuple[int, str], str] = field(default_factory=dict)  # each fault's reason, once for a loop
    users: set[str | None] = field(default_factory=set)  # of its unexplained failures
    gpu_hours: float = 0.0


def against(attempt: Attempt, finding: Finding) -> list[str]:
    """Returns the hosts that a finding counts against."""
    if finding.blame == "unexplained":
        return [host for host in finding.hosts if host in attempt.hosts] or attempt.hosts
    return finding.hosts if finding.blame == "proved" else []


def host_rows(attempts: Sequence[Attempt], charged: Sequence[list[Finding]]) -> list[HostRow]:
    """Returns the worst first. ``charged`` has each attempt's findings, with what they cost."""
    records: dict[str, _Record] = {}
    for at, (attempt, findings) in enumerate(zip(attempts, charged, strict=True)):
        for host in attempt.hosts:
            records.setdefault(host, _Record()).jobs += 1
        for finding in findings:
            for host in against(attempt, finding):
                record = records.setdefault(host, _Record())
                record.gpu_hours += finding.seconds * (attempt.gpus or 0) / 3600
                if finding.blame == "proved":
                    record.proved[at if attempt.loop is None else attempt.loop, finding.reason] = (
                        finding.reason
                    )
                else:
                    record.users.add(attempt.user)
    found = standings(list(_trials(attempts)))
    rows = [_row(host, record, found.get(host, _UNTESTED)) for host, record in records.items()]
    return sorted(
        rows,
        key=lambda row: (not row.suspect, -row.failures * row.suspect, row.chance, -row.failures, row.host),
    )


def _trials(attempts: Sequence[Attempt]) -> Iterator[Trial]:
    runs: dict[int, list[Attempt]] = {}
    for at, attempt in enumerate(attempts):
        # A log without NCCL's start-up lines names a host only when it fails there.
        if (
            attempt.hosts
            and attempt.lists_hosts
            and (not attempt.failure or attempt.failure.blame == "unexplained")
        ):
            runs.setdefault(at if attempt.loop is None else attempt.loop, []).append(attempt)
    for first, *repeats in runs.values():
        hosts = set(against(first, first.failure) if first.failure else first.hosts)
        # A failure that follows its job to other hosts is no fault of those that it left.
        hosts = hosts.intersection(*(repeat.hosts for repeat in repeats))
        hours = first.span / 3600 or None
        yield Trial(
            sorted(hosts), len(first.hosts), hours, first.failure is not None, first.user, first.partition,
            bool(first.sources),
        )  # fmt: skip


def _row(host: str, record: _Record, standing: Standing) -> HostRow:
    reasons, why = list(record.proved.values()), []
    if reasons:
        why.append(f"{counted(len(reasons), 'proved fault')}: {listed(sorted(set(reasons)))}")
    if standing.group:
        why.append(
            f"{standing.failures:,} of {counted(standing.trials, 'job')} failed with no known cause, "
            f"where its share would be {standing.expected:.1f}"
        )
        if others := [other for other in standing.group if other != host]:
            why.append(f"it ran them with {listed(others)}, so test them apart")
        if standing.close:
            why.append(f"most were shared with {listed(standing.close)}")
        if len(record.users) == 1 and (user := next(iter(record.users))):
            why.append(f"all were jobs of {user}, so look at that code too")
    return HostRow(
        host, record.jobs, len(reasons) + standing.failures, len(reasons), standing.failures,
        round(standing.expected, 2), float(f"{standing.chance:.2g}"), bool(reasons or standing.group),
        standing.group if standing.group[1:] else [], round(record.gpu_hours, 4), "; ".join(why),
    )  # fmt: skip
