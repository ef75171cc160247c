"""Operations that were queued and have not finished, by the best source that shows them."""

from collections.abc import Iterator

from fabricwatch.breakdown.document import Outstanding
from fabricwatch.events import Call, GroupStatus
from fabricwatch.parsing.job.torch_names import element_bytes
from fabricwatch.state.groups import Group
from fabricwatch.state.job import Job


def outstanding(job: Job) -> list[Outstanding]:
    """The sources name communicators differently, so mixing them would count an operation twice."""
    statuses = [noted.event for noted in job.statuses.values() if isinstance(noted.event, GroupStatus)]
    # Counts of launches differ in any running job, and in any set of logs cut at different moments.
    stopped = bool(job.failure or job.stalled_at)
    for found in (
        [_unfinished(status) for status in statuses if status.origin == "dump"],
        [_not_matched(group) for group in job.groups.values() if stopped],
        [_unfinished(status) for status in statuses if status.origin == "pytorch"],
        list(_ras(statuses)) if stopped else [],
    ):
        rows = sorted(filter(None, found), key=lambda row: (row.operations, row.bytes or 0))
        if worst := {row.communicator: row for row in rows if row.operations > 0}:
            return sorted(
                worst.values(), key=lambda row: (-row.operations, -(row.bytes or 0), row.communicator)
            )
    return []


def _unfinished(status: GroupStatus) -> Outstanding | None:
    if status.origin == "dump":
        sizes = [_bytes(call) for call in status.calls or () if not call.done]
        known = len(sizes) == status.unfinished and None not in sizes
        return Outstanding(
            status.group, "dump", status.unfinished, sum(filter(None, sizes)) if known else None
        )
    if status.enqueued is None or status.completed is None:
        return None
    return Outstanding(status.group, "pytorch", status.enqueued - max(status.completed, 0), None)


def _bytes(call: Call) -> int | None:
    counts, _, datatype = call.size.partition(" ")
    parts = counts.split("+")
    if not (width := element_bytes(datatype)) or not all(
        part.isdecimal() and len(part) < 20 for part in parts
    ):
        return None
    return sum(map(int, parts)) * width


def _not_matched(group: Group) -> Outstanding | None:
    """A collective cannot finish before every rank has queued it."""
    counts = [member.calls for member in group.members.values() if member.opened and member.last]
    if group.identity == "none" or len(counts) < 2:
        return None
    least, most = min(counts), max(counts)
    sizes = [call.bytes for call in group.window[least - group.base : most - group.base]]
    known = least >= group.base and len(sizes) == most - least and None not in sizes
    return Outstanding(group.key, "log", most - least, sum(filter(None, sizes)) if known else None)


def _ras(statuses: list[GroupStatus]) -> Iterator[Outstanding]:
    counts: dict[tuple[str, tuple[str, ...]], list[int]] = {}
    for status in statuses:
        if status.origin == "ras" and status.enqueued is not None:
            counts.setdefault((status.group, tuple(status.counts or ())), []).append(status.enqueued)
    for (group, _), launched in counts.items():
        yield Outstanding(group, "ras", max(launched) - min(launched), None)
