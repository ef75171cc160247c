"""Jobs with nothing wrong, each alarming in its own way."""

from dataclasses import replace

from fabricwatch.simulate.options import Options
from fabricwatch.simulate.scenarios import needs
from fabricwatch.simulate.scene import ANY_SIZE, TWO_HOSTS, Scenario, Scene, Size, Truth

_CALM = frozenset({"SilentStall", "NodeLatencyVariance", "CollectiveLatencyHigh", "DeviationRising"})


def _play(scene: Scene, closing: str | None = None) -> None:
    scene.lose_output()
    end = scene.run().quiet_at
    scene.record(finishes=closing is not None)
    if closing:
        scene.console.done(end + 0.1)
        for rank in scene.present:
            scene.nccl.close(rank, end + scene.rng.uniform(0.3, 0.8), closing)


def _healthy(scene: Scene) -> Truth:
    rng, options, plan = scene.rng, scene.options, scene.plan
    quiet = set(_CALM)
    for step in range(rng.randint(18, 26), scene.steps, 25):
        plan.saves[step] = rng.uniform(8, 30)
    pause = min(options.step_seconds * rng.uniform(8, 27), 40)
    if scene.variant == "long_step":
        plan.delays[rng.randint(scene.steps // 2, scene.steps - 2), scene.any_rank().index] = pause
    if scene.variant == "long_step" or not options.trainer:
        quiet.remove("SilentStall")  # Nothing announces the pause, so a warning is fair.
    _play(scene, "Abort")

    marks = scene.timeline.marks
    scene.fabric.resets[scene.any_rank().index] = rng.choice(marks[2:-2])
    for rank in scene.present:
        message = "NET/Plugin: Could not find: libnccl-net.so"
        scene.nccl.warn(rank, scene.start, "plugin/net.cc:118 ncclNetPluginLoad", message)
    noisy = rng.choice(scene.present)
    for at in rng.sample(marks[1:-2], 4):
        scene.nccl.async_event(noisy, at, noisy.device, "client reregistration", 17)
    return Truth("none", "Every pause ends, and training outlives every warning.", quiet=quiet)


def _finished(scene: Scene) -> Truth:
    _play(scene, "Destroy")
    options = scene.options
    after = max(120, 10 * options.step_seconds) if options.silence is None else options.silence
    scene.until = scene.output.end + after
    return Truth("none", "The job ends in order; only the counters go on.", quiet=set(_CALM))


def _cuda_graphs(scene: Scene) -> Truth:
    scene.graphs_from = scene.rng.randint(12, 16)
    _play(scene)
    return Truth("none", "COLL lines stop once the step is a CUDA graph, and steps go on.", quiet=set(_CALM))


def _busy_fabric(scene: Scene) -> Truth:
    _play(scene)
    scene.harmless_pressure(max(2, scene.options.ranks // 3))
    return Truth("none", "Pauses and marks occur, and no collective is slower for them.", quiet=set(_CALM))


def _imbalance(scene: Scene) -> Truth:
    options, rng = scene.options, scene.rng
    extra = rng.uniform(0.25, 0.6)
    stage = options.ranks // options.pp
    turns: list[int] = []
    for step in range(1, scene.steps + 1):
        # Every replica draws the longest batch once in a round, in a new order each round.
        turns = turns or rng.sample(range(options.data), options.data)
        heaviest = turns.pop()
        loads = [1 if replica == heaviest else rng.uniform(0, 0.5) for replica in range(options.data)]
        for r in range(options.ranks):
            load = (
                r >= options.ranks - stage if scene.variant == "stage" else loads[r % stage // options.tensor]
            )
            scene.plan.pace[step, r] = 1 + extra * load
    _play(scene)
    why = {
        "stage": "The last pipeline stage is the slow one in every replica.",
        "rotating": "The late replica changes from step to step.",
    }[str(scene.variant)]
    quiet = {"SilentStall", "CollectiveLatencyHigh", "DeviationRising"}
    return Truth(["none", "workload_imbalance"], why, quiet=quiet)


def _imbalance_needs(options: Options) -> Options:
    if options.variant == "stage" and options.pp == 1:
        options = replace(options, pp=_stages(options)[0])
    return needs.timing(options)


def _stages(options: Options) -> list[int]:
    return [n for n in range(2, options.hosts) if options.hosts % n == 0]


SCENARIOS = {
    "healthy": Scenario(
        "Checkpoints, a counter reset, harmless WARNs and an Abort at the end",
        _healthy,
        steps=40,
        variants={"steady": ANY_SIZE, "long_step": ANY_SIZE},
    ),
    "healthy_finished": Scenario(
        "The job ends and the counters outlast it",
        _finished,
        steps=20,
        needs=lambda options: replace(options, nics=True),
    ),
    "healthy_cuda_graphs": Scenario(
        "COLL lines stop while the steps go on",
        _cuda_graphs,
        steps=30,
        seconds=20,
        needs=lambda options: replace(options, coll_lines=True, trainer=True, inspector=False),
    ),
    "healthy_busy_fabric": Scenario(
        "Pause frames and ECN marks that cost nothing",
        _busy_fabric,
        steps=40,
        seconds=30,
        variants={"default": TWO_HOSTS},
        needs=lambda options: replace(options, nics=True),
        on_console=False,
    ),
    "workload_imbalance": Scenario(
        "Lateness that rotates, or sits at one pipeline stage of every replica",
        _imbalance,
        steps=40,
        variants={
            "rotating": ANY_SIZE,
            "stage": Size("hosts that split into equal stages of two or more", lambda o: bool(_stages(o))),
        },
        needs=_imbalance_needs,
        on_console=False,
    ),
}
