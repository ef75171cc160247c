"""Jobs that stop. The fault strikes in the last step."""

from collections.abc import Collection
from dataclasses import replace
from typing import Literal

from fabricwatch.simulate.cluster import Rank, Role
from fabricwatch.simulate.job import NEVER, Halt
from fabricwatch.simulate.nccl import RETRY_EXCEEDED
from fabricwatch.simulate.options import Options
from fabricwatch.simulate.proof import suspects
from fabricwatch.simulate.scenarios import needs
from fabricwatch.simulate.scene import ANY_SIZE, TWO_HOSTS, Scenario, Scene, Size, Truth

_STEPS = 14  # past the start-up, in which silence is allowed
_DRIFT_STEPS = 35
_CRASHES = {
    "oom": "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.75 GiB. GPU {gpu} has a total "
    "capacity of 79.11 GiB of which 612.50 MiB is free.",
    "ecc": "RuntimeError: CUDA error: uncorrectable ECC error encountered",
}


def _stop(scene: Scene, ranks: Collection[Rank]) -> None:
    """Runs the job until these ranks stop making calls."""
    # Several stop at the start of the step, so that none is first held up by another.
    roles: list[Role | None] = [None]
    if len(ranks) == 1:
        roles += [role for rank in ranks for role in rank.comms if role != "pp"]
    stopped = frozenset(rank.index for rank in ranks)
    scene.plan.halt = Halt("stop", stopped, scene.rng.choice(roles))
    if not set() < suspects(scene.run()) <= stopped:
        # Calls queued ahead can hide whom a victim waits for, and then counts single out nobody.
        scene.plan.lookahead = 0
        scene.options = replace(scene.options, lookahead=0)
        scene.run()


def _missing(scene: Scene, stopped: Collection[Rank]) -> Truth:
    options, timeline = scene.options, scene.timeline
    proved = suspects(timeline)
    if scene.variant == "absent_culprit":
        scene.absent = {rank.index for rank in stopped}
    else:
        scene.lose_output(keep=proved)
        if suspects(timeline, scene.absent) != proved:
            scene.absent = set()
    scene.record()
    scene.hang()
    truth = Truth("unknown", "", timeline.halted_at, fire={"SilentStall"})
    if scene.variant == "absent_culprit":
        truth.why = "The rank that stopped left no output, and its victims prove nothing about it."
    elif not (options.coll_lines or options.dumps):
        truth.why = "Progress stops, and no source counts the calls that each rank queued."
    else:
        truth.cause, truth.ranks = "rank_missing", [scene.cluster.ranks[r] for r in sorted(proved)]
        truth.why = "The culprit has queued fewer calls than its peers and waits for nobody."
    return truth


def _rank_missing(scene: Scene) -> Truth:
    count = min(scene.rng.randint(2, 3), scene.options.ranks // 2) if scene.variant == "several" else 1
    stopped = scene.rng.sample(scene.cluster.ranks, count)
    _stop(scene, stopped)
    return _missing(scene, stopped)


def _missing_needs(options: Options) -> Options:
    if options.variant == "dumps":
        options = _dumps(replace(options, coll_lines=False))
    elif options.variant == "default_logs":
        options = replace(options, coll_lines=False, inspector=False, dumps=None)
    return needs.silence(options)


def _dumps(options: Options) -> Options:
    return replace(options, dumps=options.dumps or ("json" if options.seed % 2 else "pickle"))


def _drift(scene: Scene) -> Truth:
    rng, culprit = scene.rng, scene.any_rank()
    first = scene.steps - _DRIFT_STEPS
    retries = {}
    for step in range(first, scene.steps):
        # Memory fragments: the allocator flushes its cache more often, and for longer.
        decay = (step - first + 1) / _DRIFT_STEPS
        if step == first or rng.random() < 0.3 + 0.5 * decay:
            retries[step] = 1 + int(3 * decay * rng.random())
            pause = scene.options.step_seconds * (0.04 + 0.2 * decay) * rng.uniform(0.6, 1.2)
            scene.plan.delays[step, culprit.index] = retries[step] * pause
    _stop(scene, [culprit])
    total = 0
    for step, count in retries.items():
        total += count
        scene.console.allocator_retries(culprit, scene.timeline.marks[step], total)
    truth = _missing(scene, [culprit])
    truth.fault_at = scene.timeline.marks[first - 1]
    truth.fire.add("DeviationRising")
    return truth


def _mismatch(scene: Scene) -> Truth:
    rank = scene.any_rank()
    comms = [comm for comm in rank.comms.values() if comm.role != "pp"]
    comm = scene.rng.choice([comm for comm in comms if len(comm.ranks) > 2] or comms)
    kind: Literal["size", "operation"] = "size" if scene.variant == "size" else "operation"
    scene.plan.halt = Halt(kind, frozenset({rank.index}), comm.role)
    scene.lose_output(keep=comm.ranks)
    at = scene.run().halted_at
    scene.record()
    scene.hang()
    minority = [rank] if len(comm.ranks) > 2 else []
    why = f"One of the {len(comm.ranks)} ranks of a group queues another {kind} at the same position."
    return Truth("collective_mismatch", why, at, minority, fire={"SilentStall"})


def _crashed(scene: Scene) -> Truth:
    rank, console = scene.any_rank(), scene.console
    _stop(scene, [rank])
    scene.lose_output(keep=[r.index for r in scene.cluster.on(rank.host)])
    scene.record()
    at = scene.timeline.halted_at
    dead = scene.cluster.on(rank.host)
    # The launcher acts once the process has gone; by then its neighbours are already stuck.
    gone = scene.timeline.quiet_at + scene.rng.uniform(1, 3)
    if scene.variant == "xid":
        console.xid(rank, at)
        dead = [rank]
    elif scene.variant == "signal":
        console.launcher(rank, gone, scene.rng.choice((-9, -11)))
    else:
        console.exception(rank, at, _CRASHES[str(scene.variant)].format(gpu=rank.local))
        console.launcher(rank, gone, 1)
    scene.hang(dead)
    return Truth("rank_crashed", "One rank has a fatal error of its own before the others stall.", at, [rank])


def _cut(scene: Scene, rank: Rank, peers: Collection[Rank]) -> float:
    """The paths between a NIC and its peers break, and both ends of each give up."""
    scene.plan.halt = Halt("cut", frozenset({rank.index}), "dp")
    scene.lose_output(keep=scene.cluster.partners(rank))
    at = scene.run().halted_at
    scene.record()
    reported: list[Rank] = []
    for reporter, peer in [*((peer, rank) for peer in peers), *((rank, peer) for peer in peers)]:
        when = at + scene.nccl.retry_seconds + scene.rng.uniform(0, 0.4)
        message = scene.nccl.completion_error(reporter, peer, when, RETRY_EXCEEDED)
        if reporter not in reported:
            scene.console.nccl_error(reporter, when + 0.5, scene.options.nccl, 6, message)
            reported.append(reporter)
    scene.hang(reported)
    return at


def _link_fault(scene: Scene) -> Truth:
    rank = scene.any_rank()
    at = _cut(scene, rank, list(dict.fromkeys(scene.cluster.neighbours(rank))))
    why = "One NIC is an end of every connection that ran out of retries."
    if scene.variant == "port_error":
        why = "One NIC reports a port error, and connections to it then run out of retries."
        scene.fabric.downs[rank.index] = at
        for listener in scene.cluster.on(rank.host):
            scene.nccl.async_event(listener, at, rank.device, "port error", 10)
    return Truth("link_fault", why, at, hosts=[rank.host], devices=[rank.device], fire={"SilentStall"})


def _transport_error(scene: Scene) -> Truth:
    rank = scene.any_rank()
    at = _cut(scene, rank, scene.cluster.neighbours(rank)[1:])
    why = "Two NICs cannot reach each other, and nothing says which end or what between them failed."
    return Truth("transport_error", why, at, fire={"SilentStall"})


def _checkpoint(scene: Scene) -> Truth:
    scene.plan.saves[scene.steps] = NEVER
    scene.plan.saves[scene.steps - 3] = scene.rng.uniform(2, 8)
    at = scene.run().marks[-1]
    scene.record()
    scene.hang()
    why = "Rank 0 begins a save and never ends it, and all other ranks time out in the barrier after it."
    return Truth("checkpoint", why, at, scene.cluster.ranks[:1])


SCENARIOS = {
    "rank_missing": Scenario(
        "A rank stops making calls, and the others wait for it",
        _rank_missing,
        _STEPS,
        {"one": ANY_SIZE, "several": Size("at least 4 ranks", lambda o: o.ranks >= 4), "dumps": ANY_SIZE},
        _missing_needs,
    ),
    "collective_mismatch": Scenario(
        "A rank queues another operation or size than its group",
        _mismatch,
        _STEPS,
        {"operation": ANY_SIZE, "size": ANY_SIZE},
        lambda options: needs.silence(options if options.coll_lines else _dumps(options)),
    ),
    "rank_crashed": Scenario(
        "A rank dies of CUDA OOM, an ECC error, an Xid or a signal",
        _crashed,
        _STEPS,
        dict.fromkeys(("oom", "ecc", "xid", "signal"), ANY_SIZE),
        needs.silence,
    ),
    "link_fault": Scenario(
        "A port goes down, or one NIC is common to all retry failures",
        _link_fault,
        _STEPS,
        {
            "port_error": TWO_HOSTS,
            "retries": Size("at least 3 hosts to a stage", lambda o: o.hosts >= 3 * o.pp),
        },
        needs.silence,
    ),
    "transport_error": Scenario(
        "A lone pair of NICs runs out of retries",
        _transport_error,
        _STEPS,
        {"default": TWO_HOSTS},
        needs.silence,
    ),
    "checkpoint": Scenario(
        "A save never ends, and the other ranks time out",
        _checkpoint,
        _STEPS,
        needs=lambda options: replace(options, trainer=True, watchdog=True),
    ),
    "unknown": Scenario(
        "A hang whose files prove no cause",
        _rank_missing,
        _STEPS,
        {"default_logs": ANY_SIZE, "absent_culprit": ANY_SIZE},
        _missing_needs,
    ),
    "drift_then_hang": Scenario(
        "Step-time variance, skew and allocator retries rise, then a rank goes missing",
        _drift,
        _DRIFT_STEPS + 30,
        needs=lambda options: needs.silence(
            needs.timing(replace(options, coll_lines=True, trainer=True, absent_ranks=0))
        ),
    ),
}
