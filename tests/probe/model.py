"""The callbacks of a small job with four ranks on four hosts, with the oddities that real NCCL has shown.

Each step has an AllReduce round a ring of two channels, an AllGather in pairs, and a Send to a neighbour.
A fault strikes rank 2, or the connections around it, at the AllReduce of one step.
"""

import random
from collections import Counter

from tests.probe import playing as p

RANKS, CHANNELS, FAULTY, WORLD = 4, 2, 2, 0x1ABC0000DEADBEEF
START, STEP, TRANSFER_TIME, CHUNK_BYTES = 1_800_000_000.0, 0.5, 0.04, 1 << 19
CALLER, PROXY, PAIRS_PROXY, GRAPH_CALLBACK = range(4)
HANGS = ("gpu_stuck", "stops", "other_call", "dead_connection", "no_credit", "dead_nic")


class Rank(p.Script):
    def __init__(self, rank, seed, start, graphs):
        super().__init__(f"node-{rank}")
        self.rank, self.random, self.counts = rank, random.Random(seed * RANKS + rank), Counter()
        self.caller = GRAPH_CALLBACK if graphs else CALLER
        init = p.INIT_V5 if seed % 2 else p.INIT
        self.world = self.add(CALLER, start, init, WORLD, RANKS, RANKS, rank)
        self.pair = self.add(CALLER, start, init, 0xB0 + rank // 2, 2, 2, rank % 2)
        self.add(CALLER, start, init, 0xC0 + rank, 1, 1, 0)  # a communicator of one launches nothing

    def queue(self, time, comm, op, channels=1, peer=None):
        """Queues a call, whose handle NCCL stops at once and goes on using."""
        group = self.add(self.caller, time, p.GROUP, context=comm)
        kind, seq = p.COLLECTIVE if peer is None else p.TRANSFER, self.counts[op]
        call = self.add(
            self.caller, time, kind, 1 << 20, peer or 0, channels, seq, context=comm, parent=group, op=op,
            datatype="Unknown" if op == "AllGather" else "ncclBfloat16",
        )  # fmt: skip
        self.add(self.caller, time, p.STOP, handle=call)
        self.add(self.caller, time, p.STOP, handle=group)
        self.counts[op] += 1
        return call

    def chunk(self, time, call, channel, sends):
        """Posts the one chunk of a connection. NCCL can start a receive's event several times."""
        peer = (self.rank + (1 if sends else -1)) % RANKS
        work = self.add(PROXY, time, p.WORK, channel, peer, int(sends), context=self.world, parent=call)
        for _ in range(1 if sends else self.random.randint(1, 3)):
            chunk = self.add(PROXY, time, p.CHUNK, context=self.world, parent=work)
        self.move(time, chunk, 8 if sends else 10)
        return chunk

    def move(self, time, chunk, *states):
        """Gives a chunk these states, and ends it at None. Its size is stale except when it leaves or arrives."""
        for state in states:
            size = CHUNK_BYTES if state in (9, 11) else self.random.getrandbits(20)
            self.add(PROXY, time, *((p.STOP,) if state is None else (p.RECORD, state, size)), handle=chunk)

    def forward(self, time):
        """Sends for another process, as with PXN. The context and the parent are that one's."""
        context, parent = (self.add(PROXY, time, p.INVENT, self.random.getrandbits(64)) for _ in range(2))
        work = self.add(PROXY, time, p.WORK, 0, 1, 1, 1, context=context, parent=parent)
        self.move(time, self.add(PROXY, time, p.CHUNK, context=context, parent=work), 8, 20, 9, None)


class Model:
    def __init__(self, fault=None, seed=0, steps=24, bad_step=20, start=START, graphs=False, pairs=True):
        self.ranks = [Rank(rank, seed, start, graphs) for rank in range(RANKS)]
        self.time = start + 1
        for rank in () if pairs else self.ranks:
            rank.pair = rank.world
        for step in range(steps):
            if step == bad_step:
                self.fault_at = self.time
            present = fault if step >= bad_step else None
            self._step(present)
            if present in HANGS:
                break

    def _step(self, fault):
        ranks, now = self.ranks, self.time
        calling = [r for r in ranks if not (fault == "stops" and r.rank == FAULTY)]
        odd = FAULTY if fault == "other_call" else None
        # The CPU runs ahead: it queues the whole step before the GPU has begun.
        reduces = {
            r.rank: r.queue(now, r.world, "Reduce" if r.rank == odd else "AllReduce", CHANNELS)
            for r in calling
        }
        gathers = [r.queue(now, r.pair, "AllGather") for r in calling]
        transfers = [
            r.queue(now, r.world, "Recv" if r.rank % 2 else "Send", peer=r.rank ^ 1) for r in calling
        ]
        starts = {r.rank: now + STEP - 0.1 + r.random.uniform(0, 0.002) for r in calling}
        if fault == "gpu_stuck":
            del starts[FAULTY]
        if fault == "straggler":
            starts[FAULTY] += STEP / 2
        end = self._all_reduce(now, reduces, starts, fault)
        for rank, gather, transfer in zip(ranks, gathers, transfers, strict=True) if end else ():
            rank.kernel(end + 0.01, end + 0.02, rank.pair, gather, rank.random.randrange(4), PAIRS_PROXY)
            rank.kernel(end + 0.03, end + 0.04, rank.world, transfer, thread=PROXY)
            rank.forward(end)
        self.time = end and end + 0.06

    def _all_reduce(self, now, calls, starts, fault):
        """Returns when it ends, or None if it hangs."""
        ready = max(starts.values())
        ends = [ready + self._wire_time(sender, fault) for sender in range(RANKS)]
        end = None if fault in HANGS else max(ends) + 0.001
        for channel in range(CHANNELS):
            out = {r: self.ranks[r].chunk(now, call, channel, True) for r, call in calls.items()}
            into = {r: self.ranks[r].chunk(now, call, channel, False) for r, call in calls.items()}
            for sender, start in starts.items():
                rank, receiver = self.ranks[sender], (sender + 1) % RANKS
                rank.kernel(start, end, rank.world, calls[sender], channel, PROXY)
                rank.move(start, out[sender], *[20] * rank.random.randint(1, 3))
                if receiver not in calls or (fault, sender) == ("no_credit", FAULTY):
                    continue
                rank.move(ready, out[sender], 9)
                if ends[sender] < float("inf"):
                    rank.move(ends[sender], out[sender], None)
                    self.ranks[receiver].move(
                        ends[sender], into[receiver], 11, 12, *[None] * (receiver in starts)
                    )
        return end

    def _wire_time(self, sender, fault):
        is_hit = sender == FAULTY or (sender == FAULTY - 1 and fault in ("dead_nic", "slow_nic"))
        if is_hit and fault in ("dead_connection", "dead_nic"):
            return float("inf")
        return TRANSFER_TIME * (8 if is_hit and fault in ("slow_connection", "slow_nic") else 1)
