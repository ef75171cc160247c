"""What is known about one communicator: its ranks, and the calls that they are compared on."""

from typing import Literal

from msgspec import Struct

from fabricwatch.events import Collective, Communicator
from fabricwatch.structs import often_set

WINDOW = 1024  # calls kept for comparison: NCCL's launch queue lets no rank run further ahead


@often_set
class Member(Struct):
    """One rank of a communicator."""

    process: str
    opened: Communicator | None = None  # its Init line; without it, counts of calls don't compare
    state: Literal["starting", "ready", "closed"] = "ready"
    calls: int = 0  # Send and Recv are counted apart, by peer
    sent: dict[int, int] = {}
    received: dict[int, int] = {}
    last: Collective | None = None
    number: int = 0  # stands for it in its process's order of calls; 0 until it has called


class Dispute(Struct):
    """The first position at which ranks called different things."""

    position: int
    first: Collective
    others: dict[int, Collective] = {}


@often_set
class Group(Struct):
    """A communicator."""

    key: str
    nranks: int
    identity: Literal["printed", "guessed", "none"]
    nnodes: int = 0
    members: dict[int, Member] = {}
    window: list[Collective] = []  # the first call seen at each position from ``base``
    base: int = 0
    dispute: Dispute | None = None

    def disagree(self, position: int, rank: int, call: Collective) -> None:
        if self.dispute is None or position < self.dispute.position:
            self.dispute = Dispute(position, self.window[position - self.base])
        if position == self.dispute.position:
            self.dispute.others[rank] = call

    def forget_before(self, position: int) -> None:
        if position > self.base:
            del self.window[: position - self.base]
            self.base = position
