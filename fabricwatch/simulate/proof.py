"""What counts of queued calls prove about a hang, so that a label claims no more than that."""

from collections import Counter, defaultdict
from collections.abc import Collection

from fabricwatch.simulate.job import P2P, Timeline


def suspects(timeline: Timeline, absent: Collection[int] = ()) -> set[int]:
    """The ranks that are behind a peer and ahead of none, among those whose output exists."""
    # A queue is a communicator, or one direction between two of its ranks.
    queues: defaultdict[tuple[int, tuple[int, ...] | range], Counter[int]] = defaultdict(Counter)
    for rank, calls in enumerate(timeline.calls):
        for call in calls:
            members: tuple[int, ...] | range = call.comm.ranks
            if call.name in P2P:
                peer = call.comm.ranks[call.peer]
                members = (rank, peer) if call.name == "Send" else (peer, rank)
            queues[call.comm.number, members][rank] += 1
    behind: set[int] = set()
    waiting: set[int] = set()
    for (_, members), counts in queues.items():
        seen = {rank: counts[rank] for rank in members if rank not in absent}
        least, most = min(seen.values(), default=0), max(seen.values(), default=0)
        behind.update(rank for rank, count in seen.items() if count < most)
        waiting.update(rank for rank, count in seen.items() if count > least)
    return behind - waiting
