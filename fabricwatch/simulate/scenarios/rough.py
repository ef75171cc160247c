"""Slowdowns in jobs that are rough to begin with: noisy, overlapped, in pipelines or with experts.

Each fault is sized to cost between 5% and a third of the step, and the label gives the loss that it really had.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from random import Random
from statistics import median

from fabricwatch.simulate import job
from fabricwatch.simulate.cluster import Rank
from fabricwatch.simulate.job import NEVER, Plan, SlowLinks
from fabricwatch.simulate.options import Options
from fabricwatch.simulate.scenarios import needs
from fabricwatch.simulate.scene import ANY_SIZE, TWO_HOSTS, Scenario, Scene, Size, Truth
from fabricwatch.simulate.telemetry import Pressure

_LEAST_LOSS, _MOST_LOSS = 0.05, 0.33
_TRIAL_STEPS = 7
_SAVE_EVERY, _PERIOD = 45, 12

# Puts a fault of some size into a plan, for these steps.
Fault = Callable[[Plan, Sequence[int], float], None]


def _slow_compute(ranks: Iterable[Rank]) -> Fault:
    slowed = [rank.index for rank in ranks]
    return lambda plan, steps, factor: plan.pace.update({(s, r): factor for s in steps for r in slowed})


def _slow_links(ranks: Iterable[Rank]) -> Fault:
    slowed = frozenset(rank.index for rank in ranks)
    return lambda plan, steps, factor: plan.slow_links.append(
        SlowLinks(range(steps[0], steps[-1] + 1), slowed, factor)
    )


def _trial(scene: Scene, fault: Fault, factor: float) -> float:
    """Returns the usual step time of a short run with only this fault."""
    plan = Plan(_TRIAL_STEPS, scene.options.lookahead)
    fault(plan, range(1, _TRIAL_STEPS + 1), factor)
    marks = job.run(scene.cluster, scene.options, plan, Random(scene.options.seed), 0.0).marks
    return median(after - before for before, after in pairwise(marks))


def _inject(scene: Scene, fault: Fault, steps: Sequence[int], least: float = _LEAST_LOSS) -> float:
    """Sizes a fault to a random loss, and plans it. Returns the loss that trial runs give it."""
    duty = len(steps) / (scene.steps + 1 - steps[0])
    loss = math.exp(scene.rng.uniform(math.log(least), math.log(_MOST_LOSS)))
    usual, wanted, factor = _trial(scene, fault, 1), loss / (1 - loss) / duty, 1.5
    for _ in range(2):
        growth = max(_trial(scene, fault, factor) / usual - 1, 0.01)
        factor = min(1 + (factor - 1) * wanted / growth, 8)
    fault(scene.plan, steps, factor)
    return 1 - 1 / (1 + duty * (_trial(scene, fault, factor) / usual - 1))


def _from_part_way(scene: Scene) -> range:
    return range(scene.rng.randint(max(24, scene.steps // 3), scene.steps // 2), scene.steps + 1)


def _play(scene: Scene, involved: Iterable[Rank] = ()) -> list[float]:
    """Runs the job with saves and background marks, and perhaps without one innocent host's output."""
    rng, options, cluster = scene.rng, scene.options, scene.cluster
    for step in range(_SAVE_EVERY, scene.steps, _SAVE_EVERY):
        scene.plan.saves[step] = rng.uniform(5, 20)
    innocent = [host for host in cluster.hosts if all(rank.host != host for rank in involved)]
    if options.absent_ranks and options.hosts >= 4 * options.pp and innocent:
        scene.absent = {rank.index for rank in cluster.on(rng.choice(innocent))}
    marks = scene.run().marks
    scene.record()
    for rank in cluster.ranks:
        if rng.random() < 0.3:
            start = rng.uniform(marks[0] - 20, marks[-1])
            share = math.exp(rng.uniform(math.log(0.002), math.log(0.025)))
            end = start + rng.uniform(0.1, 0.6) * (marks[-1] - marks[0])
            scene.fabric.pressures.append(
                Pressure(rank.index, start, end, share, queue_bytes=int(share * 1e8))
            )
    return marks


def _straggler(scene: Scene) -> Truth:
    rng, rank, steps = scene.rng, scene.any_rank(), list(_from_part_way(scene))
    ranks = scene.cluster.on(rank.host) if scene.variant == "host" else [rank]
    if scene.variant == "bursts":
        length = rng.randint(3, 6)
        steps = [step for step in steps if (step - steps[0]) % _PERIOD < length]
    loss = _inject(scene, _slow_compute(ranks), steps)
    at = _play(scene, ranks)[steps[0] - 1]
    why = "These ranks compute for longer than their replicas, and all others wait."
    return Truth("compute_straggler", why, at, ranks, step_share=loss)


def _congest(scene: Scene, rank: Rank, at: float) -> Truth:
    rng, options = scene.rng, scene.options
    sender, _ = scene.cluster.neighbours(rank)
    scene.fabric.pressures += [
        Pressure(rank.index, at, NEVER, rng.uniform(0.05, 0.13), queue_bytes=rng.randint(6 << 20, 14 << 20)),
        Pressure(sender.index, at, NEVER, pause_rx=rng.uniform(0.003, 0.02)),
    ]
    return Truth(
        "network_congestion", "Transfers are slow on one ring, and the queue towards one receiver fills.", at,
        hosts=[rank.host], devices=[rank.device], switch_ports=[f"{rank.switch}:{rank.port}"] * options.switches,
    )  # fmt: skip


def _uplink(scene: Scene) -> Truth:
    rng, cluster, steps, sender = scene.rng, scene.cluster, _from_part_way(scene), scene.any_rank()
    crossing = [rank for rank in cluster.ranks if rank.uplink == sender.uplink]
    loss = _inject(scene, _slow_links(crossing), steps)
    at, marked = _play(scene)[steps[0] - 1], rng.uniform(0.03, 0.08)
    scene.fabric.uplinks[sender.switch, sender.uplink] = Pressure(0, at, NEVER, marked, queue_bytes=11 << 20)
    scene.fabric.pressures += [
        Pressure(rank.index, at, NEVER, pause_rx=0.01)
        if rank.switch == sender.switch
        else Pressure(rank.index, at, NEVER, marked_upstream=marked * rng.uniform(0.8, 1.5))
        for rank in crossing
    ]
    why = "Packets reach several NICs marked, and only the uplink that they share has a full queue."
    return Truth(
        "network_congestion", why, at, switch_ports=[f"{sender.switch}:{sender.uplink}"], step_share=loss
    )


def _network(scene: Scene) -> Truth:
    if scene.variant == "uplink":
        return _uplink(scene)
    rng, rank, from_start = scene.rng, scene.any_rank(), scene.variant == "from_start"
    steps = range(1, scene.steps + 1) if from_start else _from_part_way(scene)
    loss = _inject(scene, _slow_links([rank]), steps)
    at = _play(scene, [rank])[steps[0] - 1]
    if scene.variant in ("port", "from_start"):
        truth = _congest(scene, rank, at)
        if from_start and scene.options.tensor == scene.options.pp == 1:
            truth.cause, truth.fault_at = (
                ["none", "network_congestion"],
                None,
            )  # it has no sibling to compare with
    elif scene.variant == "half_speed":
        scene.fabric.halved[rank.index] = at
        truth = Truth(
            "link_fault", "One link falls to half its speed.", at, hosts=[rank.host], devices=[rank.device]
        )
    else:
        lost, (before, after) = rng.uniform(3e-4, 2e-3), scene.cluster.neighbours(rank)
        scene.fabric.pressures += [
            Pressure(rank.index, at, NEVER, damaged=lost, resent=lost, gaps=lost),
            Pressure(before.index, at, NEVER, resent=lost),
            Pressure(after.index, at, NEVER, gaps=lost),
        ]
        why = "One link damages packets, so its NIC and the one before it send again."
        truth = Truth("link_fault", why, at, hosts=[rank.host], devices=[rank.device])
    truth.step_share = loss
    return truth


def _two_faults(scene: Scene) -> Truth:
    slow, congested, steps = scene.any_rank(), scene.any_rank(), _from_part_way(scene)
    _inject(scene, _slow_compute([slow]), steps, least=0.15)
    _inject(scene, _slow_links([congested]), steps, least=0.15)
    marks = _play(scene, [slow, congested])
    lengths = [after - before for before, after in pairwise(marks)]
    loss = 1 - median(lengths[: steps[0] - 1]) / median(lengths[steps[0] - 1 :])
    at, why = marks[steps[0] - 1], "One rank computes slowly, and one port is congested."
    return Truth("compute_straggler", why, at, [slow], step_share=loss, also=[_congest(scene, congested, at)])


def _healthy(scene: Scene) -> Truth:
    quiet = {"NodeLatencyVariance"}
    if scene.variant != "ramp":
        _play(scene)
        return Truth("none", "Stages and experts wait for each other, as they always do.", quiet=quiet)
    first, top = scene.steps // 3, scene.rng.uniform(1.5, 2.5)
    for step in range(first, scene.steps + 1):
        scene.plan.lengths[step] = min(top, 1 + (top - 1) * ((step - first) // 8 * 8) / first)
    _play(scene)
    return Truth(["none", "unexplained_slowdown"], "Sequences grow longer, on every rank alike.", quiet=quiet)


def _stages(options: Options) -> int | None:
    return next((n for n in (4, 3, 2) if options.hosts % n == 0 and options.hosts > n), None)


def _experts(options: Options) -> int | None:
    return next((n for n in (4, 2) if options.ranks % n == 0 and options.ranks > n), None)


def _needs(options: Options) -> Options:
    """Settles the layout. Unlike the plain scenarios, it leaves a sampled Inspector as sparse as it really is."""
    interval, variant = min(options.inspector_interval, 0.5), options.variant
    options = replace(needs.timing(options), inspector_interval=interval, rough=True, nics=True)
    if variant == "pipeline" and options.pp == 1:
        options = replace(options, pp=_stages(options) or 1)
    elif variant == "from_start":
        options = replace(options, tp=options.gpus)
    elif variant == "experts" or (options.tensor == options.pp == 1 and options.seed % 2):
        options = replace(options, tp=1, pp=1, experts=_experts(options) or 1)
    return replace(options, switches=options.switches or variant == "uplink")


_PIPELINE = Size("hosts that split into equal stages of two or more", lambda options: bool(_stages(options)))
_EXPERTS = Size("an even number of ranks, 4 or more", lambda options: bool(_experts(options)))

SCENARIOS = {
    "healthy_rough": Scenario(
        "Heavy-tailed noise and background marks, with a pipeline, experts or growing sequences",
        _healthy,
        steps=60,
        variants={"steady": ANY_SIZE, "pipeline": _PIPELINE, "experts": _EXPERTS, "ramp": ANY_SIZE},
        needs=_needs,
        on_console=False,
    ),
    "rough_straggler": Scenario(
        "A rank or a host computes slowly, in a noisy job",
        _straggler,
        steps=100,
        variants={
            "steady": ANY_SIZE, "pipeline": _PIPELINE, "experts": _EXPERTS, "bursts": ANY_SIZE, "host": TWO_HOSTS,
        },
        needs=_needs,
        on_console=False,
    ),
    "rough_network": Scenario(
        "A port, an uplink or a NIC is slow, among background marks",
        _network,
        steps=64,
        seconds=25,
        variants=dict.fromkeys(("port", "from_start", "uplink", "half_speed", "lossy"), TWO_HOSTS),
        needs=_needs,
        on_console=False,
    ),
    "two_faults": Scenario(
        "A slow rank and a congested port at once",
        _two_faults,
        steps=70,
        seconds=25,
        variants={"default": TWO_HOSTS},
        needs=_needs,
        on_console=False,
    ),
}  # fmt: skip
