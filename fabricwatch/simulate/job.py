"""The mechanism: when each rank queues, starts and finishes each call.

A rank's GPU runs its calls in order, with compute between them. A call finishes on all of its ranks
at the last arrival plus the transfer time, so waiting is never put in by hand. A rank that stops
arrives at infinity, and the same rule then spreads the hang to whoever waits for it. The CPU queues
a few calls ahead of the GPU, and joins it at the end of each step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Literal

from fabricwatch.simulate.cluster import Cluster, Comm, Role
from fabricwatch.simulate.options import Options
from fabricwatch.simulate.schedule import one_forward_one_backward

NEVER = math.inf
UINT8, FLOAT32, BFLOAT16 = 1, 7, 9
_WIDTHS = {UINT8: 1, FLOAT32: 4, BFLOAT16: 2}
P2P = ("Send", "Recv")

# Shares of a healthy step.
_LAYERS, _OPTIMIZER, _GRADIENTS, _TENSOR, _HANDOVER = 0.68, 0.08, 0.09, 0.045, 0.004
_MICROBATCHES = 2
# Bytes per second, and seconds.
_NETWORK, _NVLINK, _LATENCY, _LAUNCH = 22e9, 160e9, 40e-6, 30e-6


@dataclass(slots=True)
class Call:
    comm: Comm
    name: str
    count: int
    datatype: int
    peer: int  # within the communicator, for Send and Recv
    step: int
    queued: float
    started: float
    finished: float = NEVER
    parts: int = 1  # equal calls that were launched as one group, and share its count

    @property
    def size(self) -> int:
        return self.count * _WIDTHS[self.datatype]

    @property
    def total_size(self) -> int:
        return self.size * (len(self.comm.ranks) if self.name in ("AllGather", "ReduceScatter") else 1)

    @property
    def wire_size(self) -> float:
        """The bytes that cross each link."""
        n = len(self.comm.ranks)
        if self.name in P2P:
            return self.size
        return self.total_size * (n - 1) / n * (2 if self.name == "AllReduce" else 1)


@dataclass(frozen=True, slots=True)
class SlowLinks:
    """Transfers between hosts take longer if they pass the NIC of one of these ranks."""

    steps: range
    ranks: frozenset[int]
    factor: float


@dataclass(frozen=True, slots=True)
class Halt:
    """What goes wrong in the last step, at the first call on ``role`` (None: on any)."""

    kind: Literal["stop", "cut", "operation", "size"]
    ranks: frozenset[int]
    role: Role | None = None


@dataclass(slots=True)
class Plan:
    steps: int
    lookahead: int
    pace: dict[tuple[int, int], float] = field(default_factory=dict)  # (step, rank): compute multiple
    delays: dict[tuple[int, int], float] = field(default_factory=dict)  # (step, rank): seconds
    lengths: dict[int, float] = field(default_factory=dict)  # step: multiple of the sequence length
    slow_links: list[SlowLinks] = field(default_factory=list)
    saves: dict[int, float] = field(default_factory=dict)  # step: rank 0's seconds, then a barrier
    halt: Halt | None = None


@dataclass(slots=True)
class Timeline:
    calls: list[list[Call]]  # by rank: those that were queued
    marks: list[float]  # the start, then the end of each finished step
    saved: dict[int, float] = field(default_factory=dict)  # step: when its save ended
    halted_at: float = NEVER

    @property
    def quiet_at(self) -> float:
        """When anything last moved."""
        times = (t for calls in self.calls for c in calls[-32:] for t in (c.queued, c.finished))
        return max((t for t in times if t < NEVER), default=self.marks[0])


def run(cluster: Cluster, options: Options, plan: Plan, rng: Random, start: float) -> Timeline:
    job = (_RoughJob if options.rough else _Job)(cluster, options, plan, rng, start)
    for step in range(1, plan.steps + 1):
        job.run_step(step)
    return job.timeline


class _Job:
    def __init__(self, cluster: Cluster, options: Options, plan: Plan, rng: Random, start: float) -> None:
        self.cluster, self.options, self.plan, self.rng = cluster, options, plan, rng
        self.everyone = cluster.world.ranks
        self.timeline = Timeline([[] for _ in self.everyone], [start])
        self.speed = [rng.uniform(0.997, 1.003) for _ in self.everyone]
        self.gpu = [start for _ in self.everyone]
        self.cpu = list(self.gpu)
        self.arrivals: list[list[float]] = []
        self.step = 0
        self.halt: Halt | None = None

    def run_step(self, step: int) -> None:
        self.step = step
        self.halt = self.plan.halt if step == self.plan.steps else None
        self._join({r: self.plan.delays.get((step, r), 0.0) for r in self.everyone})
        self._train()
        if self._barrier() < NEVER:
            self.timeline.marks.append(self.gpu[0])
        if step in self.plan.saves:
            self._join({0: self.plan.saves[step]})
            self.timeline.saved[step] = self._barrier()

    def _train(self) -> None:
        if self.options.pp == 1:
            for _ in range(3):
                self._layers(self.everyone, _LAYERS / 3, _TENSOR / 3)
        else:
            self._pipeline()
        self._on_groups("dp", self.everyone, "ReduceScatter", _GRADIENTS)
        self._compute(self.everyone, _OPTIMIZER)
        self._on_groups("dp", self.everyone, "AllGather", _GRADIENTS)

    def _join(self, delays: dict[int, float]) -> None:
        """The CPU waits for the GPU, then spends some time alone."""
        for r in self.everyone:
            self.cpu[r] = self.gpu[r] = self.gpu[r] + delays.get(r, 0.0) + 0.001
        self.arrivals = [[] for _ in self.everyone]

    def _pipeline(self) -> None:
        stages = self.options.pp
        width = len(self.everyone) // stages
        slots = _MICROBATCHES + stages - 1
        count = self._elements(_HANDOVER, _NETWORK)
        for direction, weight in ((1, 1 / 3), (-1, 2 / 3)):
            for _ in range(_MICROBATCHES):
                for stage in range(stages)[::direction]:
                    ranks = range(stage * width, (stage + 1) * width)
                    self._layers(ranks, _LAYERS * weight / slots, _TENSOR / (2 * slots))
                    if 0 <= stage + direction < stages:
                        for r in ranks:
                            pair = [(r, "Send", stage + direction), (r + direction * width, "Recv", stage)]
                            self._call(self.cluster.ranks[r].comms["pp"], pair, count, BFLOAT16)

    def _layers(self, ranks: range, compute: float, transfer: float) -> None:
        self._compute(ranks, compute)
        self._on_groups("tp", ranks, "AllReduce", transfer)

    def _compute(self, ranks: range, share: float) -> None:
        seconds = share * self.options.step_seconds
        for r in ranks:
            pace = self.plan.pace.get((self.step, r), 1.0)
            self.gpu[r] += seconds * pace * self.speed[r] * self.rng.gauss(1, 0.008)

    def _elements(self, share: float, rate: float) -> int:
        return max(1, round(share * self.options.step_seconds * rate / 2 / 65536)) * 65536

    def _on_groups(self, role: Role, ranks: range, name: str, share: float) -> None:
        for comm in self.cluster.comms:
            if comm.role == role and comm.ranks[0] in ranks:
                n = len(comm.ranks)
                spread = 2 * (n - 1) / n if name == "AllReduce" else n - 1
                count = self._elements(share / spread, _NETWORK if comm.nodes > 1 else _NVLINK)
                self._call(comm, [(r, name, 0) for r in comm.ranks], count, BFLOAT16)

    def _barrier(self) -> float:
        datatype = UINT8 if self.options.byte_barrier else FLOAT32
        self._call(self.cluster.world, [(r, "AllReduce", 0) for r in self.everyone], 1, datatype)
        return self.gpu[0]

    def _call(self, comm: Comm, members: Sequence[tuple[int, str, int]], count: int, datatype: int) -> None:
        halt = self.halt if self.halt and self.halt.role in (None, comm.role) else None
        calls = []
        stuck = False
        for r, name, peer in members:
            call = Call(comm, name, count, datatype, peer, self.step, NEVER, self.gpu[r])
            call.parts = self.options.buckets if name == "ReduceScatter" and not self.options.sampled else 1
            if halt and r in halt.ranks:
                stuck = True
                self._break(halt, r, call)
            arrivals = self.arrivals[r]
            arrivals.append(call.started)
            behind = len(arrivals) - 1 - self.plan.lookahead
            self.cpu[r] = call.queued = max(self.cpu[r], arrivals[behind] if behind >= 0 else 0) + _LAUNCH
            call.started = max(call.started, call.queued)
            if call.queued < NEVER:
                self.timeline.calls[r].append(call)
            calls.append(call)
        end = NEVER if stuck else max(call.started for call in calls) + self._transfer(calls[0], members)
        for (r, _, _), call in zip(members, calls, strict=True):
            call.finished = self.gpu[r] = end

    def _break(self, halt: Halt, r: int, call: Call) -> None:
        self.timeline.halted_at = min(self.timeline.halted_at, call.started)
        if halt.kind == "stop":
            self.cpu[r] = call.started = NEVER
        elif call.started == NEVER:
            return  # Only the first call is wrong; those queued behind it are in order.
        elif halt.kind == "operation":
            call.name = "AllGather" if call.name == "AllReduce" else "AllReduce"
        elif halt.kind == "size":
            call.count *= 2

    def _transfer(self, call: Call, members: Sequence[tuple[int, str, int]]) -> float:
        remote = call.comm.nodes > 1
        seconds = _LATENCY + call.wire_size / (_NETWORK if remote else _NVLINK)
        for slow in self.plan.slow_links if remote else ():
            if self.step in slow.steps and any(r in slow.ranks for r, _, _ in members):
                seconds *= slow.factor * self.rng.uniform(0.92, 1.12)
        return seconds * self.rng.gauss(1, 0.015)


class _RoughJob(_Job):
    """A job with heavy-tailed noise, whose first gradients are reduced while the backward pass goes on."""

    def __init__(self, cluster: Cluster, options: Options, plan: Plan, rng: Random, start: float) -> None:
        super().__init__(cluster, options, plan, rng, start)
        # These belong to the job and not to one run of it, so that trial runs share them.
        own = Random(f"model {options.seed}")
        self.speed = [own.gauss(1, 0.006) for _ in self.everyone]
        self.gradients, self.optimizer = own.uniform(0.03, 0.14), own.uniform(0.015, 0.05)
        self.loads = [own.gauss(0, 0.25) for _ in self.everyone]  # of each rank's experts, as a logarithm
        self.reducing = list(self.gpu)  # when each rank's second stream is free

    def _train(self) -> None:
        if self.options.pp > 1:
            self._pipeline()
        else:
            blocks = 2 if self.options.experts > 1 else 4
            for block in range(1, blocks + 1):
                self._layers(self.everyone, _LAYERS / blocks, _TENSOR / blocks)
                if block == blocks - 1:
                    self._reduce_aside(self.everyone)
        self._reduce_aside(self.everyone)
        self.gpu = list(map(max, self.gpu, self.reducing))
        self._on_groups("edp", self.everyone, "AllReduce", self.gradients / 2)
        self._compute(self.everyone, self.optimizer)
        self._on_groups("dp", self.everyone, "AllGather", self.gradients)
        # An expert stays popular for dozens of steps.
        self.loads = [0.97 * load + self.rng.gauss(0, 0.06) for load in self.loads]

    def _reduce_aside(self, ranks: range) -> None:
        computing = self.gpu
        self.gpu = list(map(max, computing, self.reducing))
        self._on_groups("dp", ranks, "ReduceScatter", self.gradients * 2 / 3)
        for r in ranks:
            self.reducing[r] = self.gpu[r]
        self.gpu = computing

    def _pipeline(self) -> None:
        stages = self.options.pp
        width, slots = len(self.everyone) // stages, 2 * stages - 1
        count, tensor = self._elements(_HANDOVER, _NETWORK), _TENSOR / (2 * slots)
        for stage, kind in one_forward_one_backward(stages, microbatches=stages):
            ranks = range(stage * width, (stage + 1) * width)
            # The last stage also computes the loss.
            third = _LAYERS / slots / 3 * (1.15 if stage == stages - 1 else 1)
            if kind == "last backward":
                self._layers(ranks, third, tensor)
                self._reduce_aside(ranks)
                self._layers(ranks, third, tensor)
            elif kind in ("forward", "backward"):
                self._layers(ranks, third * (1 if kind == "forward" else 2), tensor)
            else:
                for r in ranks:
                    down = [(r, "Send", stage + 1), (r + width, "Recv", stage)] * (kind != "up")
                    up = [(r, "Recv", stage + 1), (r + width, "Send", stage)] * (kind != "down")
                    self._call(self.cluster.ranks[r].comms["pp"], down + up, count, BFLOAT16)

    def _layers(self, ranks: range, compute: float, transfer: float) -> None:
        length = self.plan.lengths.get(self.step, 1.0)
        if self.options.experts == 1:
            super()._layers(ranks, compute * length, transfer * length)
            return
        self._compute(ranks, 0.7 * compute * length)
        self._exchange_tokens()
        for r in ranks:
            self._compute(range(r, r + 1), 0.3 * compute * length * math.exp(self.loads[r]))
        self._exchange_tokens()

    def _exchange_tokens(self) -> None:
        for comm in (comm for comm in self.cluster.comms if comm.role == "ep"):
            pairs = [(r, at) for r in comm.ranks for at, other in enumerate(comm.ranks) if other != r]
            members = [(r, name, peer) for r, peer in pairs for name in P2P]
            self._call(comm, members, self._elements(2 * _HANDOVER, _NETWORK), BFLOAT16)

    def _compute(self, ranks: range, share: float) -> None:
        super()._compute(ranks, share)
        for r in ranks:
            # Some rank or other stumbles in about one step of four.
            if self.rng.random() < 0.35 * share * self.options.pp / len(self.everyone):
                self.gpu[r] += self.options.step_seconds * min(0.04 * self.rng.paretovariate(1.1), 3)

    def _transfer(self, call: Call, members: Sequence[tuple[int, str, int]]) -> float:
        spike = self.rng.uniform(1.2, 2.5) if self.rng.random() < 0.02 else 1
        return super()._transfer(call, members) * self.rng.lognormvariate(0, 0.025) * spike
