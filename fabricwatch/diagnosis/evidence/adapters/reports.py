"""What an adapter is given."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fabricwatch.config import StallConfig
from fabricwatch.diagnosis.evidence.adapters.counts import Counted
from fabricwatch.diagnosis.evidence.course import Course
from fabricwatch.diagnosis.evidence.errors import Wait
from fabricwatch.diagnosis.evidence.roster import Key, Roster
from fabricwatch.events import GroupStatus


class Report(NamedTuple):
    """The latest word of one source on one rank in one group."""

    status: GroupStatus
    since: float = 0.0  # when it first said this
    repeats: int = 0  # later reports that said the same


class Context(NamedTuple):
    roster: Roster
    course: Course
    timeouts: list[Wait]
    gave_up: set[Key]  # the ranks that say that they timed out
    communicators: Mapping[str, Counted]
    config: StallConfig


def by_group(reports: Iterable[Report]) -> dict[str, list[Report]]:
    groups: dict[str, list[Report]] = {}
    for report in reports:
        groups.setdefault(report.status.group, []).append(report)
    return groups
