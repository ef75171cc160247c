"""Step lines that are recorded together leave the state that they would one by one."""

from random import Random

import msgspec
import pytest

from fabricwatch import events as e
from fabricwatch.config import Config
from fabricwatch.parsing.tables import Tables
from fabricwatch.state.recorder import Recorder
from fabricwatch.state.state import State
from support.logs import T

TABLES = Tables()


def rough_log(rng, count=1500):
    """Yields steps that repeat, skip, start over and change their writer, amid saves and ends."""
    time, step, source, trainer, total = T, 0, "a.log", "generic", None
    dated, timed = rng.choice([0, 0.9, 1]), rng.choice([0, 0.9, 1])
    for line in range(1, count):
        seconds = rng.choice([0.01, 0.3, 0.3, 0.3]) * (1 + 2 * line // count)
        time += seconds if rng.random() > 0.01 else rng.uniform(-20, 20)
        at = time if rng.random() < dated else None, None, source, line
        if (odd := rng.random()) < 0.005:
            yield e.Checkpoint(*at, rng.choice(["begin", "end"]), "saving", rng.choice([None, step + 1]))
        elif odd < 0.007:
            yield e.JobEnd(*at, rng.choice(["completed", "failed"]), "over")
        elif odd < 0.015:
            source, trainer = rng.choice(["a.log", "b.log"]), rng.choice(["generic", "tqdm", e.PROFILER])
            total = rng.choice([None, step + 20])
        else:
            step = rng.choice([step + 1] * 100 + [step, step + 10, max(step - 1, 0), 0])
            number = step if odd < 0.99 else None
            yield e.Step(*at, trainer, number, total, seconds if rng.random() < timed else None)


def state_after(batches):
    recorder = Recorder(State(now=T + 5), Config(), TABLES)
    for batch in batches:
        recorder.record(batch)
    return msgspec.to_builtins(recorder.state)


@pytest.mark.parametrize("seed", range(30))
def test_any_lines_leave_the_same_state(seed):
    events = list(rough_log(Random(seed)))
    together = state_after([events])
    assert together == state_after([event] for event in events)
    assert together["seen"]["step"] == sum(type(event) is e.Step for event in events)
