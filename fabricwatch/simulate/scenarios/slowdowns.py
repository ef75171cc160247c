"""Jobs that keep running, more slowly."""

from dataclasses import replace

from fabricwatch.simulate.cluster import Rank
from fabricwatch.simulate.job import NEVER, SlowLinks
from fabricwatch.simulate.options import Options
from fabricwatch.simulate.scenarios import needs
from fabricwatch.simulate.scene import ANY_SIZE, TWO_HOSTS, Scenario, Scene, Truth
from fabricwatch.simulate.telemetry import Pressure

_HEALTHY_STEPS = 30  # enough to learn a baseline from
_SAVE_STEPS, _SAVE_EVERY = 14, 26


def _onset(scene: Scene) -> int:
    return max(_HEALTHY_STEPS, scene.steps // 3) + scene.rng.randint(0, 3)


def _straggler(scene: Scene) -> Truth:
    options, rank = scene.options, scene.any_rank()
    first = 1 if scene.variant == "from_start" else _onset(scene)
    factor = scene.rng.uniform(1.3, 2)
    scene.plan.pace.update({(step, rank.index): factor for step in range(first, scene.steps + 1)})
    scene.lose_output(keep=scene.cluster.partners(rank))
    marks = scene.run().marks
    scene.record()
    return Truth(
        "compute_straggler",
        f"One rank computes {factor:.1f} times as long as its replicas, and transfer times are steady.",
        marks[first - 1],
        [rank],
        fire={"NodeLatencyVariance"} if options.hosts > 1 else set(),
        quiet={"CollectiveLatencyHigh", "SilentStall"},
    )


def _straggler_needs(options: Options) -> Options:
    options = needs.timing(options)
    # With neither a tensor group nor Send/Recv times, a whole pipeline looks equally late.
    if options.sampled and options.pp > 1 and options.tensor == 1:
        return replace(options, nccl="2.30.3")
    return options


def _slow_nic(scene: Scene, factor: float) -> tuple[Rank, list[Rank], float]:
    """Slows one NIC for the rest of the job. Returns it, the others on its ring, and the time."""
    rank, first = scene.any_rank(), _onset(scene)
    scene.plan.slow_links.append(SlowLinks(range(first, scene.steps + 1), frozenset({rank.index}), factor))
    scene.lose_output(keep=scene.cluster.partners(rank))
    marks = scene.run().marks
    scene.record()
    return rank, [peer for peer in scene.cluster.rail(rank) if peer is not rank], marks[first - 1]


def _congestion(scene: Scene) -> Truth:
    options, rng = scene.options, scene.rng
    rank, senders, at = _slow_nic(scene, rng.uniform(2.2, 4))
    scene.fabric.pressures += [
        Pressure(rank.index, at, NEVER, rng.uniform(0.04, 0.2), queue_bytes=rng.randint(6 << 20, 14 << 20)),
        *(Pressure(peer.index, at, NEVER, pause_rx=rng.uniform(0.01, 0.08)) for peer in senders),
    ]
    why = "Transfers slow down on one ring, and no counter says where."
    if options.nics or options.switches:
        why = "Transfers slow down on one ring, where the queue towards one receiver fills and marks packets."
    return Truth(
        "network_congestion",
        why,
        at,
        hosts=[rank.host] if options.nics or options.switches else [],
        # LLDP names the interface; only the NIC's own series tie that to an RDMA device.
        devices=[rank.device] if options.nics else [],
        switch_ports=[f"{rank.switch}:{rank.port}"] if options.switches else [],
        fire={"CollectiveLatencyHigh"},
        quiet={"SilentStall"},
    )


def _storm(scene: Scene) -> Truth:
    rng = scene.rng
    paused = rng.uniform(0.62, 0.85)
    rank, victims, at = _slow_nic(scene, 1 / (1 - paused))
    scene.fabric.pressures += [
        Pressure(rank.index, at, NEVER, rng.uniform(0.02, 0.1), 0, paused, rng.randint(8 << 20, 14 << 20)),
        *(Pressure(peer.index, at, NEVER, pause_rx=paused * rng.uniform(0.5, 0.95)) for peer in victims),
    ]
    why = "One NIC sends pause most of the time; the NICs that receive pause are its victims."
    fire = {"CollectiveLatencyHigh"} if scene.options.has_inspector else set()
    return Truth("pfc_storm", why, at, hosts=[rank.host], devices=[rank.device], fire=fire)


def _contention(scene: Scene) -> Truth:
    rng, everyone = scene.rng, frozenset(scene.cluster.world.ranks)
    saves = range(_HEALTHY_STEPS + rng.randint(0, 3), scene.steps - _SAVE_STEPS, _SAVE_EVERY)
    for step in saves:
        during = range(step + 1, step + _SAVE_STEPS + 1)
        scene.plan.slow_links.append(SlowLinks(during, everyone, rng.uniform(2.2, 3.5)))
    scene.lose_output()
    marks = scene.run().marks
    scene.record()
    for step in saves:
        began, ended = marks[step], marks[step + _SAVE_STEPS]
        scene.console.save(step, began, ended)
        scene.fabric.pressures += [
            Pressure(r, began, ended, rng.uniform(0.01, 0.03), rng.uniform(0.01, 0.05), 0, 2_500_000)
            for r in sorted(everyone)
        ]
    why = "Transfers are slow on every ring, but only while a checkpoint is being written."
    return Truth("checkpoint_contention", why, marks[saves[0]], fire={"CollectiveLatencyHigh"})


SCENARIOS = {
    "compute_straggler": Scenario(
        "One rank computes slowly, from the first step or from part-way",
        _straggler,
        steps=55,
        variants={"turns_slow": ANY_SIZE, "from_start": ANY_SIZE},
        needs=_straggler_needs,
        on_console=False,
    ),
    "network_congestion": Scenario(
        "The switch queue towards one NIC fills",
        _congestion,
        steps=58,
        seconds=25,
        variants={"default": TWO_HOSTS},
        needs=needs.timing,
        on_console=False,
    ),
    "pfc_storm": Scenario(
        "One NIC sends pause most of the time",
        _storm,
        steps=58,
        seconds=25,
        variants={"default": TWO_HOSTS},
        needs=lambda options: replace(needs.timing(options) if options.has_inspector else options, nics=True),
        on_console=False,
    ),
    "checkpoint_contention": Scenario(
        "Asynchronous saves share the training fabric",
        _contention,
        steps=_HEALTHY_STEPS + _SAVE_EVERY + _SAVE_STEPS + 4,
        variants={"default": TWO_HOSTS},
        needs=lambda options: replace(needs.timing(options), trainer=True),
        on_console=False,
    ),
}
