"""The order in which the stages of a pipeline work: one microbatch forward, then one backward (1F1B)."""

from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple


class Work(NamedTuple):
    """What a stage does next. A handover goes with the next stage's, and blocks both."""

    stage: int
    kind: Literal["forward", "backward", "last backward", "down", "up", "both"]


def one_forward_one_backward(stages: int, microbatches: int) -> Iterator[Work]:
    """Yields every stage's work in an order in which it can happen. A handover names the earlier stage."""
    programs = [deque(_program(stage, stages, microbatches)) for stage in range(stages)]
    while any(programs):
        for stage, program in enumerate(programs):
            while program and program[0].stage == stage and program[0].kind not in ("down", "up", "both"):
                yield program.popleft()
            following = programs[stage + 1] if stage + 1 < stages else None
            if program and following and program[0] == following[0]:
                following.popleft()
                yield program.popleft()


def _program(stage: int, stages: int, microbatches: int) -> list[Work]:
    warm_up, before = min(stages - stage - 1, microbatches), stage - 1
    steady = microbatches - warm_up
    work = [Work(before, "down"), Work(stage, "forward"), Work(stage, "down")] * warm_up
    work += [Work(before, "down")] * bool(steady)
    for number in range(1, steady + 1):
        work += [Work(stage, "forward"), Work(stage, "both"), Work(stage, "backward")]
        work.append(Work(before, "both" if number < steady else "up"))
    work += [Work(stage, "up"), Work(stage, "backward"), Work(before, "up")] * warm_up
    work[-2] = Work(stage, "last backward")
    # The first stage has nobody before it, and the last nobody after.
    return [w for w in work if w.kind not in ("down", "up", "both") or 0 <= w.stage < stages - 1]
