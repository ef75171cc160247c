"""The order of a process's latest calls, across its communicators.

Each call is kept as one small number, which says in which communicator it was made and in which line: among
the collectives, or the Sends to or Recvs from one peer. The wait graph needs no more than that.
"""

from collections.abc import Sequence

Line = int
COLLECTIVES: Line = 0
MEMBER_BITS = 12
MAX_MEMBER = (1 << MEMBER_BITS) - 1
KEPT = 256  # calls; the list grows to twice this before it is cut back


def sent_to(peer: int) -> Line:
    return 2 * peer + 1


def received_from(peer: int) -> Line:
    return 2 * peer + 2


def order_by_member(recent: Sequence[int]) -> dict[int, dict[Line, tuple[int, ...]]]:
    """Returns, for each member and line, how many calls the process has made since each of its calls there."""
    ages: dict[int, list[int]] = {}
    for age, code in enumerate(reversed(recent[-KEPT:])):
        ages.setdefault(code, []).append(age)
    found: dict[int, dict[Line, tuple[int, ...]]] = {}
    for code, own in ages.items():
        found.setdefault(code & MAX_MEMBER, {})[code >> MEMBER_BITS] = tuple(own)
    return found
