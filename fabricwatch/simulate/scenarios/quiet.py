"""Healthy jobs that fall silent for over a minute, each for a reason that can be seen.

Their processes are seen to live, so a silence that nothing explained would page. What only a sidecar can see, the
state of a process and the answers of RAS, is written as the events that it would record.
"""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from fabricwatch.simulate.cluster import Rank
from fabricwatch.simulate.options import MAX_RANK_STEPS, Options
from fabricwatch.simulate.output import TRAIN_LOG, contained, whole
from fabricwatch.simulate.scene import ANY_SIZE, Scenario, Scene, Truth

_STATUS_EVERY = 10  # seconds between two of vLLM's status lines
_SHORT_WARM_UP = (
    12  # seconds; calls that go on for longer before a graph is captured look like a job that then hung
)


def _record(scene: Scene, rank: Rank, at: float, kind: str, source: str, /, **fields: object) -> None:
    """Writes an event as the sidecar of that rank's host would."""
    clock = round(at + rank.host.skew, 3)
    event = {
        "kind": kind,
        "time": clock,
        "host": rank.host.name,
        "source": source,
        "line": 0,
        "observed": clock,
    }
    scene.output.add(f"sidecar/{rank.host.name}.jsonl", at, rank.host, json.dumps(event | fields))


def _process(scene: Scene, rank: Rank, at: float, state: str | None = None) -> None:
    _record(scene, rank, at, "process", f"proc://{rank.host.name}", pid=rank.pid, alive=True, state=state)


def _every(seconds: float, start: float, end: float) -> Iterator[float]:
    return (start + seconds * number for number in range(math.ceil((end - start) / seconds)))


def _play(scene: Scene) -> None:
    scene.run()
    scene.record()
    for rank in scene.cluster.ranks:
        _process(scene, rank, scene.timeline.marks[0] + 0.5)


def _hold_up(scene: Scene, ranks: list[Rank]) -> tuple[float, float]:
    """Plays a job in which these ranks stay away from one step. Returns when they leave and come back."""
    step = scene.rng.randint(scene.steps - 5, scene.steps - 2)
    seconds = scene.rng.uniform(70, 130) + 4 * scene.options.step_seconds
    for rank in ranks:
        scene.plan.delays[step, rank.index] = seconds
    _play(scene)
    began = scene.timeline.marks[step - 1]
    return began, began + seconds


def _idle_server(scene: Scene) -> str:
    began, ended = _hold_up(scene, scene.cluster.ranks)
    first, marks, reported = scene.cluster.ranks[0], scene.timeline.marks, True
    scene.console.say(
        first, marks[0], "INFO [api_server.py:1880] Starting vLLM API server 0 on http://0.0.0.0:8000"
    )
    for at in _every(_STATUS_EVERY, marks[0] + _STATUS_EVERY, marks[-1]):
        tokens = 0 if began + _STATUS_EVERY < at < ended else scene.rng.uniform(200, 900)
        # After one line with no tokens, vLLM logs the rest at debug level.
        if tokens or reported:
            scene.console.say(
                first, at,
                f"INFO {whole(at + first.host.skew, '%m-%d %H:%M:%S')} [loggers.py:123] Engine 000: "
                f"Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: {tokens:.1f} tokens/s, "
                f"Running: {0 if began < at < ended else 8} reqs, Waiting: 0 reqs, GPU KV cache usage: 0.0%",
            )  # fmt: skip
        reported = bool(tokens)
    return "The server has no requests for a while, and says so."


def _bar(title: str, every_rank: bool) -> Callable[[Scene], str]:
    def build(scene: Scene) -> str:
        first = scene.cluster.ranks[0]
        began, ended = _hold_up(scene, scene.cluster.ranks if every_rank else [first])
        total = scene.rng.choice((16, 64, 256))
        shares = [0.0, *sorted(scene.rng.random() for _ in range(total - 1)), 1.0]
        for done, share in enumerate(shares):
            spent = share * (ended - began)
            rest = (
                f"{whole(spent / done * (total - done), '%M:%S')}, {spent / done:5.2f}s/it"
                if done
                else "?, ?it/s"
            )
            drawn = f"{100 * done // total:3}%|{'█' * (10 * done // total):10}| {done}/{total}"
            at = began + spent + 0.001
            text = f"{title}: {drawn} [{whole(spent, '%M:%S')}<{rest}]"
            scene.output.add(TRAIN_LOG, at, first.host, contained(at + first.host.skew, text, "stderr"))
        return "No step is made while a progress bar moves."

    return build


def _cuda_graphs(scene: Scene) -> str:
    scene.graphs_from = scene.rng.randint(3, 12)
    _play(scene)
    marks, ranks, world = scene.timeline.marks, scene.cluster.ranks, scene.cluster.world
    for at in _every(max(1.0, scene.options.step_seconds), marks[0] + 1, marks[-1]):
        count = sum(mark <= at for mark in marks[1 : scene.graphs_from])
        for rank in ranks:
            _record(
                scene, ranks[0], at, "group_status", "ras://localhost:28028", host=rank.host.address, origin="ras",
                group=hex(world.id), rank=None, group_rank=rank.index, nranks=len(ranks), pid=rank.pid, enqueued=count,
                completed=None, counts={"Broadcast": 0, "AllReduce": count}, text=f"has launched {count} AllReduce",
            )  # fmt: skip
    return "The step is replayed from a CUDA graph, so COLL lines and the counts of RAS stand still."


def _suspended(scene: Scene) -> str:
    began, ended = _hold_up(scene, [scene.any_rank()])
    for rank in scene.cluster.ranks:
        _process(scene, rank, began + scene.options.step_seconds + scene.rng.uniform(0, 0.5), "stopped")
        _process(scene, rank, ended + scene.rng.uniform(0, 0.5))
    return "Every process is stopped for a while, with one rank a call behind."


def _unannounced_save(scene: Scene) -> str:
    first = scene.cluster.ranks[0]
    began, ended = _hold_up(scene, [first])
    _process(scene, first, began + 2, "writing")
    _process(scene, first, ended - scene.rng.uniform(0, 10))
    return "Rank 0 writes a checkpoint without a word, and the others wait."


def _varied_sizes(scene: Scene) -> str:
    compiling = scene.rng.uniform(70, 130)
    for rank in scene.cluster.ranks:
        scene.plan.delays[1, rank.index] += compiling
    for calls in scene.run().calls:
        for call in calls:
            call.count += 8 * call.step
    scene.record()
    for rank in scene.cluster.ranks:
        _process(scene, rank, scene.timeline.marks[0] + 0.5)
    return "After a long compilation, no size of a call ever comes again, and no step is printed."


_KINDS = {
    "idle_server": _idle_server,
    "evaluation_bar": _bar("Evaluating", every_rank=False),
    "rollout_bar": _bar("Processed prompts", every_rank=True),
    "cuda_graphs": _cuda_graphs,
    "suspended": _suspended,
    "unannounced_save": _unannounced_save,
    "varied_sizes": _varied_sizes,
}


def _quiet(scene: Scene) -> Truth:
    why = _KINDS[str(scene.variant)](scene)
    is_late_graph = (
        scene.variant == "cuda_graphs"
        and scene.timeline.marks[int(scene.graphs_from)] > scene.start + _SHORT_WARM_UP
    )
    return Truth(["none", "unknown"] if is_late_graph else "none", why, quiet={"TrainingIncident"})


def _needs(options: Options) -> Options:
    if options.variant == "cuda_graphs":
        steps = max(
            options.steps or 0,
            min(math.ceil(90 / options.step_seconds) + 12, MAX_RANK_STEPS // options.ranks),
        )
        return replace(options, inspector=False, steps=steps)
    if options.variant in ("idle_server", "varied_sizes"):
        return replace(options, trainer=False, coll_lines=True, inspector=False)
    return options


SCENARIOS = {
    "healthy_quiet": Scenario(
        "A long silence that an idle server, a bar, a graph, a suspension or a save explains",
        _quiet,
        steps=16,
        seconds=20,
        variants=dict.fromkeys(_KINDS, ANY_SIZE),
        needs=_needs,
        on_console=False,
    )
}
