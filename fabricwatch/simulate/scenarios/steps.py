"""Slowdowns in a job that has no collective timing, so that only its step lines show them."""

from dataclasses import replace
from itertools import pairwise
from statistics import fmean, median

from fabricwatch.simulate.job import SlowLinks
from fabricwatch.simulate.scene import ANY_SIZE, TWO_HOSTS, Scenario, Scene, Truth

_PLAIN_LOSS = 0.08  # a smaller one can be lost in the noise of the steps


def _slow_steps(scene: Scene) -> Truth:
    rng, plan, rank = scene.rng, scene.plan, scene.any_rank()
    steps = range(rng.randint(scene.steps * 3 // 10, scene.steps * 4 // 10), scene.steps + 1)
    if scene.variant == "spikes":
        for step in steps[:: rng.randint(6, 11)]:
            plan.delays[step, scene.any_rank().index] = scene.options.step_seconds * rng.uniform(3, 6)
    elif scene.variant == "half_speed":
        plan.slow_links.append(SlowLinks(steps, frozenset({rank.index}), 2))
    else:
        factor = rng.uniform(1.3, 2.5)
        plan.pace.update({(step, rank.index): factor for step in steps})
    marks = scene.run().marks
    scene.record()
    at, lengths = marks[steps[0] - 1], [after - before for before, after in pairwise(marks)]
    loss = 1 - median(lengths[: steps[0] - 1]) / (fmean if scene.variant == "spikes" else median)(
        lengths[steps[0] - 1 :]
    )
    if scene.variant != "half_speed":
        why = "Steps take longer, and nothing shows which rank holds them up."
        return Truth("unexplained_slowdown", why, at, fire={"StepTimeHigh"}, step_share=loss)
    scene.fabric.halved[rank.index] = at
    why = "Steps take longer from the moment when one link falls to half its speed."
    truth = Truth("link_fault", why, at, hosts=[rank.host], devices=[rank.device], step_share=loss)
    return truth if loss >= _PLAIN_LOSS else replace(truth, cause=["none", "link_fault"], fault_at=None)


SCENARIOS = {
    "slow_steps": Scenario(
        "Steps become slower or have spikes, and no collective is timed",
        _slow_steps,
        steps=130,
        seconds=130,
        variants={"lasting": ANY_SIZE, "spikes": ANY_SIZE, "half_speed": TWO_HOSTS},
        needs=lambda options: replace(
            options,
            rough=True,
            inspector=False,
            trainer=True,
            nics=options.nics or options.variant == "half_speed",
        ),
    ),
}
