"""The built plugin, called from several threads under AddressSanitizer and ThreadSanitizer."""

import gzip
import json
import random
from collections import Counter
from pathlib import Path

import pytest

from fabricwatch import events as e
from tests.probe import playing as p
from tests.probe.model import FAULTY, START, Model

RECORDED = Path(__file__).parents[3] / "shared/corpus/nccl-callbacks"


def latest_samples(sidecar):
    return {event.pid: event for event in sidecar.events if isinstance(event, e.Probe)}.values()


def totals(sample):
    """Calls queued, started and finished."""
    lines = [
        n for c in sample.communicators for n in (c.collectives, *c.sends.values(), *c.receives.values())
    ]
    return tuple(sum(getattr(n, state) for n in lines) for state in ("queued", "started", "finished"))


@pytest.mark.parametrize(("seed", "graphs"), [(0, False), (1, True)])
def test_a_healthy_job_is_quiet_and_every_call_and_chunk_is_counted(sanitized, tmp_path, seed, graphs):
    with p.Run(sanitized, tmp_path, Model(seed=seed, graphs=graphs).ranks) as run:
        sidecar = run.until(run.last + 2)
    assert not sidecar.alerts
    assert not sidecar.incidents
    assert [totals(sample) for sample in latest_samples(sidecar)] == [(72, 72, 72)] * 4
    timings = [event for event in sidecar.events if isinstance(event, e.Timing)]
    assert Counter((t.op, t.bytes) for t in timings) == {
        ("AllReduce", 2 << 20): 96, ("AllGather", 1 << 20): 96, ("Send", 2 << 20): 48, ("Recv", 2 << 20): 48,
    }  # fmt: skip
    assert all(0.04 < t.duration < 0.044 for t in timings if t.op == "AllReduce")
    for sample in latest_samples(sidecar):
        assert sample.skipped == {"forwarded_work": 24}
        links = sample.communicators[0].connections
        assert [(link.posted, link.passed, link.done, link.bytes) for link in links] == [
            (24, 24, 24, 24 << 19)
        ] * 4
        for link in (link for link in links if link.sends):
            assert link.wire_seconds == pytest.approx(24 * 0.04, rel=0.01)
            assert link.gpu_seconds == pytest.approx(24 * 0.4, rel=0.01)
            assert link.credit_seconds < 24 * 0.002


@pytest.mark.parametrize(("fault", "reason"), [("gpu_stuck", "gpu_stuck"), ("stops", "rank_behind")])
def test_a_stuck_gpu_and_a_rank_that_stops_are_named_within_ten_seconds(sanitized, tmp_path, fault, reason):
    model = Model(fault, seed=3, graphs=fault == "stops")
    with p.Run(sanitized, tmp_path, model.ranks) as run:
        (incident,) = run.until(model.fault_at + 10).incidents
    assert (incident.cause, incident.reason, incident.confidence) == ("rank_missing", reason, "proved")
    assert (incident.culprit.ranks, incident.culprit.hosts) == ([FAULTY], [f"node-{FAULTY}"])


def test_callbacks_in_any_order_with_any_arguments_return_success(sanitized, tmp_path):
    script, rng = p.Script(), random.Random(1)
    known = [0, *(script.add(0, START, p.INVENT, rng.getrandbits(64)) for _ in range(200))]
    comms = [script.add(0, START, p.INIT, 1, 1, 2, 0)]
    for _ in range(20_000):
        thread, values = (
            rng.randrange(8),
            [rng.choice([0, 1, 8, 9, 11, 22, rng.getrandbits(64)]) for _ in range(3)],
        )
        verb = rng.choices([1, 2, 4, 8, 16, 64, 3, p.STOP, p.RECORD, p.INIT, p.FINALIZE], [20] * 9 + [1, 1])[
            0
        ]
        context, other = (
            rng.choice([*comms[-4:], rng.choice(known)]),
            rng.choice(known[-rng.choice([5, 50, 0]) :]),
        )
        if verb in (p.STOP, p.RECORD):
            script.add(thread, START, verb, *values, handle=other)
        elif verb == p.INIT:
            comms.append(script.add(0, START, verb, *values))
        elif verb == p.FINALIZE:
            script.add(thread, START, verb, context=context)
        else:
            op, datatype = (
                rng.choice(["null", "Send", "AllReduce", "New"]),
                rng.choice(["null", "ncclInt32", "x"]),
            )
            known.append(
                script.add(
                    thread, START, verb, *values, context=context, parent=other, op=op, datatype=datatype
                )
            )
    with p.Run(sanitized, tmp_path, [script]) as run:
        assert run.until(START + 20).engine.report().jobs


def recorded(path):
    """Reads the callbacks that real NCCL made in one process. Returns them, and the calls that they queue."""
    host, pid = path.name.split(".")[:2]
    script, threads, calls = p.Script(host), {}, 0
    for row in map(json.loads, gzip.decompress(path.read_bytes()).splitlines()):
        at, get = (threads.setdefault(row["tid"], len(threads)), row["ns"] / 1e9), row.get
        if row["call"] == "init":
            script.add(
                *at,
                p.INIT,
                int(row["hash"], 16),
                row["nodes"],
                row["ranks"],
                row["rank"],
                handle=row["context"],
            )
        elif row["call"] == "start":
            values = {
                p.COLLECTIVE: (get("count"), get("root"), get("channels"), get("seq")),
                p.WORK: (get("channel"), get("peer"), get("send"), int(get("pid") != int(pid))),
                p.KERNEL: (get("channel"), get("timer")),
            }.get(row["type"], ())
            names = {"op": get("func", "null"), "datatype": get("datatype", "null")}
            script.add(
                *at,
                row["type"],
                *values,
                handle=row["handle"],
                context=row["context"],
                parent=row["parent"],
                **names,
            )
            calls += row["type"] == p.COLLECTIVE
        elif row["call"] == "state":
            script.add(*at, p.RECORD, row["state"], get("timer", get("bytes", 0)), handle=row["handle"])
        else:
            script.add(
                *at,
                p.STOP if row["call"] == "stop" else p.FINALIZE,
                handle=get("handle", 0),
                context=get("context", 0),
            )
    return script, calls


@pytest.mark.parametrize("folder", sorted(RECORDED.glob("*/")), ids=lambda folder: folder.name)
def test_callbacks_recorded_from_real_nccl(sanitized, tmp_path, folder):
    scripts, calls = zip(*map(recorded, sorted(folder.glob("*.jsonl.gz"))), strict=True)
    reason = {"gpu-stuck": "gpu_stuck", "rank-stops": "rank_behind"}.get(folder.name)
    with p.Run(sanitized, tmp_path, scripts) as run:
        sidecar = run.until(run.last + (9 if reason else 2))
    counted = [totals(sample) for sample in latest_samples(sidecar)]
    assert sorted(queued for queued, _, _ in counted) == sorted(calls)
    if reason:
        assert [(i.cause, i.reason, i.culprit.ranks) for i in sidecar.incidents] == [
            ("rank_missing", reason, [3])
        ]
        return
    assert not sidecar.alerts
    assert not sidecar.incidents
    # The wheels' kernels reported nothing.
    timed = sum(isinstance(event, e.Timing) for event in sidecar.events)
    assert (
        timed == sum(finished for _, _, finished in counted) == (0 if "wheel" in folder.name else sum(calls))
    )
