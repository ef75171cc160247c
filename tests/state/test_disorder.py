"""Whatever order and mixture events come in, the engine gives a verdict."""

import random

import pytest

from fabricwatch import events as e
from fabricwatch.config import Config
from fabricwatch.engine import Engine
from fabricwatch.parsing.tables import Tables
from fabricwatch.state import latency, topology
from support.scenes import T0

TABLES, CONFIG = Tables([]), Config()


def anything(rng, time):
    """Few names, so that ids, pids and addresses collide as they do across restarts."""
    at = time, f"n{rng.randrange(2)}", f"{rng.randrange(3)}.log", 1
    pid, address, nranks = rng.randrange(1, 4), f"0x{rng.randrange(2)}", rng.choice([2, 4])
    rank, comm_id = rng.randrange(nranks), rng.choice([None, "0xa", "0xb"])
    op = rng.choice(["AllReduce"] * 6 + ["Broadcast", "Send", "Recv"])
    kinds = {
        25: e.Collective(*at, pid, op, 8, "int8", 8, 0, address, nranks),
        8: e.Communicator(
            *at, pid, rng.choice(["starting", "ready", "ready", "aborted"]), address, rank, nranks, comm_id
        ),
        3: e.Timing(
            *at, pid, comm_id or "0xc", rank, nranks, 2, op, rng.randrange(9), 8, rng.random(), "gpu"
        ),
        1: e.Timeout(*at, rank, rank, 3, "ALLREDUCE", "timed out"),
        0.5: e.Setup(*at, pid, "bootstrap", "eth0"),
    }
    return rng.choices(list(kinds.values()), list(kinds))[0]


@pytest.mark.parametrize("seed", range(4))
def test_colliding_jobs_lose_no_event_and_raise_nothing(seed):
    rng = random.Random(seed)
    for _ in range(60):
        engine = Engine(CONFIG, TABLES)
        for second in range(12):
            engine.feed([anything(rng, T0 + second) for _ in range(12)])
            engine.tick(T0 + second + 1)
            if rng.random() < 0.2:
                engine.tidy()
        engine.finish(T0 + 100)
        assert sum(engine.report().events.values()) == 144


def test_a_dispute_whose_ranks_were_replaced_in_a_merge_accuses_nobody():
    engine = Engine(CONFIG, TABLES)
    for rank, op in enumerate(["AllReduce", "Broadcast"]):
        at = T0, "n0", "job.log", 1, 100 + rank
        engine.feed(
            [
                e.Communicator(*at, "ready", "0x1", rank, 2, "0xa"),
                e.Collective(*at, op, 8, "int8", 8, 0, "0x1", 2),
            ]
        )
    (job,) = engine.state.jobs.values()
    for member in job.groups["0xa"].members.values():
        member.opened = None
    engine.feed([e.Timeout(T0, "n0", "job.log", 2, 0, 0, 1, "ALLREDUCE", "timed out")])
    engine.finish(T0 + 1)
    assert [incident.culprit.ranks for incident in engine.report().incidents] == [[]]


def test_what_a_limit_keeps_out_is_counted_and_told(monkeypatch):
    monkeypatch.setattr(latency, "MAX_SERIES", 1)
    monkeypatch.setattr(topology, "MAX_ENTRIES", 1)
    engine, at = Engine(CONFIG, TABLES), (T0, "n0", "job.log", 1)
    engine.feed([e.Timing(*at, 1, "0xa", 0, 2, 2, "AllReduce", 0, 1 << n, 0.1, "gpu") for n in range(3)])
    engine.feed([e.Link(*at, f"mlx5_{n}") for n in range(4)])
    assert any(spot.startswith("5 samples were dropped") for spot in engine.report().blind_spots)
