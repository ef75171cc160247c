"""Where each rank stands: the one type that every source of positions becomes.

COLL lines, RAS reports, dumps, PyTorch's messages, stacks, the probe and sidecars' summaries each have an
adapter in ``adapters``. Nothing after the adapter asks where a position came from.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from msgspec import Struct

from fabricwatch.diagnosis.evidence.quotes import Quotable
from fabricwatch.diagnosis.evidence.roster import Who

PAIR = 2  # the ranks of a Send and its Recv, and the most among which there is no majority


class Call(NamedTuple):
    what: str  # the operation, and whatever else all ranks must agree on
    shown_by: Quotable | None
    # When one rank finishes such a call, every rank has had what it needs to finish it too.
    is_mutual: bool = False


class Position(Struct):
    who: Who
    shown_by: Quotable | None
    queued: int | None = None  # None where its count does not compare with its peers'
    finished: int | None = None  # None where the source cannot tell
    waiting: bool = False  # the source shows it waiting, here or elsewhere
    whole: bool = False  # the source shows all of this rank's unfinished work
    still: bool = False  # the source shows that it had stopped here, and was not just passing
    health: Literal["answers", "silent", "dead"] = "answers"
    calls: Mapping[int, Call] = {}  # by number from 1, where they are known
    tally: Mapping[str, int] | None = None  # calls by operation, where their order is not known
    # For its latest calls here, newest first: how many calls its process has made since, in any group.
    order: tuple[int, ...] = ()
    place: str | None = None  # where it stands, if no number says so
    started: int | None = (
        None  # on its GPU. Where this is known, ``waiting`` says that the GPU is in some call
    )
    is_counted: bool = True  # false where the source shows no call here, and ``queued`` is 0 only for that

    @property
    def at(self) -> int | None:
        """The number of the call that it is in or, if that is not known, of the last that it queued."""
        in_a_call = self.finished is not None and (self.queued is None or self.queued > self.finished)
        return (self.finished or 0) + 1 if in_a_call else self.queued


class Lockstep(Struct):
    """Ranks that must make the same calls: a group's members, or the two ends of a Send and its Recv."""

    name: str
    positions: list[Position]
    size: int | None = None
    complete: bool = True  # false if those that lead here may be waiting for a member out of view
    unit: Literal["collective", "transfer"] | None = "collective"  # None if the counts are only 0 and 1
    absent: tuple[int, ...] = ()  # ranks that should have reported too
    disputed_at: float = 0.0  # when ranks first called different things, if that is known
