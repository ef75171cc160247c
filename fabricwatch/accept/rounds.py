"""Which pairs of nodes to test, and when. The pairs of one round share no node, so they can run at once."""

from collections import Counter
from collections.abc import Iterator, Sequence

from fabricwatch.baseline.pairs import Outcomes
from fabricwatch.events import short_host

Pair = tuple[str, str]
MAX_RETESTS = 3  # of one node: as many unfinished sweeps as prove it bad


def planned(hosts: Sequence[str], limit: int | None) -> Iterator[list[Pair]]:
    """Yields the first rounds of a tournament in which every node meets every other once.

    One node stays in place and the others move round it. With an odd number, one sits out each round.
    """
    fixed, *circle = [None] * (len(hosts) % 2) + list[str | None](hosts)
    for turn in range(len(circle) if limit is None else min(limit, len(circle))):
        seats = [fixed, *circle[turn:], *circle[:turn]]
        facing = ((seats[at], seats[-1 - at]) for at in range(len(seats) // 2))
        yield [(one, other) for one, other in facing if one and other]


def retests(hosts: Sequence[str], outcomes: Outcomes, retested: Counter[str]) -> list[Pair]:
    """Pairs each node that is neither cleared nor proved bad with a sound one that it has not met.

    Adds them to ``retested``. Returns nothing once no further test could decide anything.
    """
    cleared, bad = outcomes.cleared, set(outcomes.bad_nodes)
    met = outcomes.good | outcomes.slow | outcomes.incomplete
    troubles = Counter(host for pair in outcomes.slow | outcomes.incomplete for host in pair)
    sound = sorted((h for h in hosts if short_host(h) in cleared), key=lambda h: troubles[short_host(h)])
    pairs = []
    for suspect in hosts:
        if (name := short_host(suspect)) in cleared or name in bad or retested[suspect] >= MAX_RETESTS:
            continue
        if partner := next((h for h in sound if tuple(sorted((name, short_host(h)))) not in met), None):
            sound.remove(partner)
            retested[suspect] += 1
            pairs.append((suspect, partner))
    return pairs
