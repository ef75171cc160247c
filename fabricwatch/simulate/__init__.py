"""Labelled recordings of simulated training jobs. Shares no code with the analyser that they test.

From Python, ``simulate("compute_straggler", Options(seed=3, tp=2, pp=2))`` returns a recording with its
``label`` and a ``write`` method. This interface is internal, for tests and benchmarks.

The model leaves out:

- Overlap of compute and communication, outside the rough scenarios. A step is 3 to 40 calls, each standing for
  many real ones, so messages are unrealistically large.
- Queueing. Congestion is a factor on transfer time, with counters set to match. The fabric is RoCE.
- Restarts, hosts of different sizes, buffered or torn output, nccl-tests, and trainers other than Megatron-LM.
- The failure to connect that usually follows when only one host falls back to sockets.
"""

import math
from dataclasses import replace
from random import Random

from fabricwatch.errors import FabricwatchError
from fabricwatch.simulate.label import label
from fabricwatch.simulate.options import MAX_RANK_STEPS, Options
from fabricwatch.simulate.recording import Recording
from fabricwatch.simulate.scenarios import ALIASES, SCENARIOS
from fabricwatch.simulate.scene import Scenario, Scene

__all__ = ["SCENARIOS", "Options", "Recording", "simulate"]


def simulate(scenario: str, options: Options | None = None) -> Recording:
    """The same scenario and options always give the same recording."""
    name, options = ALIASES.get(scenario, scenario), options or Options()
    if name not in SCENARIOS:
        raise FabricwatchError(f"unknown scenario {scenario!r}; choose from {', '.join(SCENARIOS)}")
    options.check()
    rng = Random(f"{name} {options.seed}")
    scene = Scene(_fitted(name, SCENARIOS[name], options, rng), rng)
    truth = SCENARIOS[name].build(scene)
    scene.finish()
    return Recording(label(name, scene, truth), scene.output, scene.until)


def _fitted(name: str, scenario: Scenario, options: Options, rng: Random) -> Options:
    """Settles the variant and the length, and turns on what the scenario needs."""
    variant, known = options.variant, scenario.variants
    if variant is None or variant == "any":
        possible = [v for v, size in known.items() if size.fits(options)] or list(known)
        variant = rng.choice(possible) if variant else possible[0]
    if variant not in known:
        raise FabricwatchError(f"{name} has no variant {variant!r}; choose from {', '.join(known)}")
    if not known[variant].fits(options):
        raise FabricwatchError(f"{name} ({variant}) needs {known[variant].description}")

    steps = options.steps
    if steps is None:
        wanted = max(scenario.steps + rng.randint(4, 12), math.ceil(scenario.seconds / options.step_seconds))
        steps = min(wanted, MAX_RANK_STEPS // options.ranks)
    if steps < scenario.steps:
        raise FabricwatchError(f"{name} needs at least {scenario.steps} steps")
    options = scenario.needs(replace(options, variant=variant, steps=steps, tp=options.tensor))
    options = replace(
        options, inspector=options.has_inspector, watchdog=options.watchdog or bool(options.dumps)
    )
    options.check()
    return options
