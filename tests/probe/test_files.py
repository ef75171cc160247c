"""Reading the probe's files: live, saved and damaged."""

import gzip
import json
import os
import random
import shutil
import signal
import struct
import time
from pathlib import Path

import msgspec
import pytest

from fabricwatch import events as e
from fabricwatch.config import Config
from fabricwatch.drivers.analysis import Analysis
from fabricwatch.parsing.job import probe_file as layout
from fabricwatch.parsing.recorded import parse_event
from fabricwatch.sources.node.probe import KEPT, ProbeFolder
from tests.probe import playing as p
from tests.probe.model import FAULTY, START, Model

SAMPLE = Path(__file__).parents[1] / "data/probe-v1.probe.gz"
SAMPLED_AT = 1772460003
WHOLE = gzip.decompress(SAMPLE.read_bytes())


def analysed(*paths):
    analysis, events = Analysis(Config()), []
    analysis.read(list(paths), events.extend)
    return analysis.report(), events


def test_a_file_of_version_one_opens_whole():
    _, events = analysed(SAMPLE)
    *timings, sample = (event for event in events if event.source)
    assert [(t.op, t.seq, t.bytes, t.peer) for t in timings[-3:]] == [
        ("AllReduce", 1, 2 << 20, None), ("AllGather", 1, 1 << 20, None), ("Send", 1, 2 << 20, 3),
    ]  # fmt: skip
    assert (len(timings), timings[-1].duration, timings[-1].host) == (
        6,
        pytest.approx(0.01, rel=1e-3),
        "node-2",
    )
    world, pair, _ = sample.communicators
    assert (world.comm_id, world.comm_rank, world.nranks, pair.nranks) == ("0x1abc0000deadbeef", 2, 4, 2)
    assert (world.collectives, world.sends) == (e.CallCounts(3, 3, 2), {3: e.CallCounts(3, 2, 2)})
    assert world.calls[-1] == e.Call(3, "AllReduce", "2097152 bytes", False)
    assert {(c.peer, c.sends, c.posted, c.passed, c.done) for c in world.connections} == {
        (3, True, 3, 3, 2), (1, False, 3, 3, 3),
    }  # fmt: skip
    assert (sample.condition, sample.skipped) == ("gone", {"forwarded_work": 2})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (WHOLE[:100_000], "cut short, at 100,000 of its 1,589,760 bytes"),
        (WHOLE[:20], "cut short, at 20 of"),
        (WHOLE + b"more", "longer than"),
        (WHOLE[:8] + b"\2" + WHOLE[9:], "version 2, which is damaged or from a newer fabricwatch"),
        (WHOLE[:16] + b"\xff" * 8 + WHOLE[24:], "header is damaged"),
    ],
    ids=["cut", "stub", "long", "newer", "header"],
)
def test_a_damaged_cut_or_newer_file_is_named_and_harms_no_other(tmp_path, data, message):
    (tmp_path / "bad.probe").write_bytes(data)
    (tmp_path / "good.probe").write_bytes(WHOLE.replace(b"node-2", b"node-3"))
    report, saved = analysed(tmp_path)
    reader = ProbeFolder(tmp_path, {})
    for events, spots in ((saved, report.blind_spots), (reader.poll(SAMPLED_AT), list(reader.blind_spots()))):
        assert sum(isinstance(event, e.Timing) for event in events) == 6
        assert [spot for spot in spots if "bad.probe" in spot and message in spot]
    assert (tmp_path / "bad.probe").read_bytes() == data


def test_random_damage_gives_no_wrong_timing_and_no_crash(tmp_path):
    rng, right = random.Random(0), layout.parse_probe_file(WHOLE, "file")[:-1]
    used = [at for at, (word,) in enumerate(struct.iter_unpack("<Q", WHOLE)) if word and at >= 64]
    for _ in range(25):
        data = bytearray(WHOLE)
        for at in rng.sample(used, 12):
            struct.pack_into("<Q", data, 8 * at, rng.choice([0, 1, 2**64 - 1, rng.getrandbits(64)]))
        *timings, sample = events = layout.parse_probe_file(bytes(data), "file")
        assert all(timing in right for timing in timings)
        assert sample.skipped.get("records", 0) == len(right) - len(timings)
        sidecar = p.Sidecar(tmp_path, START)
        sidecar.engine.feed(events)
        sidecar.engine.finish(START + 1000)
        assert msgspec.json.encode([sidecar.engine.report(), sidecar.engine.state])


def test_a_sidecar_reads_no_timings_of_a_job_that_is_long_over(tmp_path):
    (tmp_path / "old.probe").write_bytes(WHOLE)
    assert [event.condition for event in ProbeFolder(tmp_path, {}).poll(SAMPLED_AT + 600)] == ["gone"]


def test_the_file_of_a_containers_earlier_run_does_not_end_its_present_one(build, tmp_path):
    with p.Run(build, tmp_path, Model().ranks) as run:
        run.until(START + 5)
        same_pid = struct.pack("<Q", run.players[2].process.pid)
        (tmp_path / "probe/earlier.probe").write_bytes(WHOLE[:16] + same_pid + WHOLE[24:])
        assert [job.state for job in run.until(START + 8).engine.report().jobs] == ["running"]


def test_a_recorded_sample_with_an_impossible_size_is_refused():
    sample = layout.parse_probe_file(WHOLE, "file")[-1]
    sample.communicators[0].nranks = 10**18
    with pytest.raises(ValueError, match="out of range"):
        parse_event(msgspec.json.encode(sample).decode())


def test_a_slow_reader_loses_whole_records_and_counts_them(build, tmp_path):
    script, reader, read, total = p.Script(), ProbeFolder(tmp_path, {}), [], 0
    comm = script.add(0, START, p.INIT, 1, 1, 2, 0)
    with p.Player(build, tmp_path, script) as player:
        for burst, reads_meanwhile in ((10, 0), (layout.RECORDS + 500, 0), (layout.RECORDS + 500, 10)):
            for seq in range(total, total := total + burst):
                script.kernel(
                    START, START + 1e-3, comm, script.call(START, comm, size=seq, seq=seq), thread=0
                )
            script.lines = [(0, line) for _, line in script.lines]  # one after the other, and not by time
            sent = player.send()
            read += [event for _ in range(reads_meanwhile) for event in reader.poll(START)]
            player.wait(sent)
            read += reader.poll(START)
    timings = [event for event in read if isinstance(event, e.Timing)]
    assert all(timing.seq == timing.bytes == timing.line - 1 for timing in timings)
    assert len({timing.seq for timing in timings}) == len(timings) == total - reader.lost
    assert 500 <= reader.lost <= 1000


def test_a_file_that_is_damaged_under_the_sidecar_does_not_make_its_rank_look_behind(build, tmp_path):
    model = Model("gpu_stuck", steps=40, bad_step=35)
    with p.Run(build, tmp_path, model.ranks) as run:
        run.until(START + 5)
        (path,) = tmp_path.glob("probe/*node-0*")
        path.chmod(0o600)
        with path.open("r+b") as file:
            file.write(b"damage")
        report = run.until(model.fault_at + 10).engine.report()
    assert [incident.culprit.ranks for incident in report.incidents] == [[FAULTY]]
    assert (
        "the probe of rank 0 on node-0 can no longer be read, so its positions are not used"
        in report.blind_spots
    )


def test_a_dead_processs_file_is_removed_after_an_hour_and_a_copy_never(build, tmp_path):
    reader, (one, other, *_) = ProbeFolder(tmp_path, {}), Model(steps=1).ranks
    with p.Player(build, tmp_path, one) as living, p.Player(build, tmp_path, other) as dying:
        living.play()
        dying.play()
        dead = next(tmp_path.glob("*node-1*"))
        shutil.copy(dead, tmp_path / "copy.probe")
        dying.process.kill()
        dying.leave()
        conditions = {
            event.host: event.condition for event in reader.poll(START) if isinstance(event, e.Probe)
        }
        assert conditions == {"node-0": "running", "node-1": "gone"}
        reader.poll(START + KEPT - 1)
        assert dead.exists()
        reader.poll(START + KEPT + 1)
        assert (dead.exists(), len(os.listdir(tmp_path))) == (False, 2)
    reader.close()


def test_the_files_of_a_job_that_hangs_now_name_its_stuck_gpu_and_so_do_their_events(build, tmp_path):
    with p.Run(build, tmp_path, Model("gpu_stuck", start=time.time() - 100).ranks) as run:
        run.until(run.last + 1)
        report, events = analysed(tmp_path / "probe")
    (tmp_path / "events.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(events))
    for found in (report, analysed(tmp_path / "events.jsonl")[0]):
        assert [(i.reason, i.culprit.ranks, i.severity) for i in found.incidents] == [
            ("gpu_stuck", [FAULTY], "critical")
        ]


@pytest.mark.parametrize("has_log", [False, True])
def test_a_killed_jobs_files_accuse_only_once_something_shows_that_it_hung(build, tmp_path, has_log):
    model = Model("gpu_stuck")
    with p.Run(build, tmp_path, model.ranks) as run:
        run.until(run.last + 1)
        for player in run.players:
            player.process.send_signal(signal.SIGKILL)
    saved = shutil.copytree(tmp_path / "probe", tmp_path / "job")
    timeout = {
        "kind": "timeout",
        "time": model.fault_at + 600,
        "host": None,
        "source": "job.log",
        "line": 1,
        "rank": 0,
    }
    timeout |= {"group_rank": 0, "seq": 21, "op": "ALLREDUCE", "text": "timed out", "waited": 600}
    (saved / "job.log").write_text(json.dumps(timeout) + "\n" if has_log else "")
    report, _ = analysed(saved)
    assert [(i.reason, i.culprit.ranks) for i in report.incidents] == [("gpu_stuck", [FAULTY])] * has_log
    assert any("for how long" in spot for spot in report.blind_spots) != has_log


@pytest.mark.parametrize(("fault", "causes"), [(None, []), ("straggler", ["compute_straggler"])])
def test_saved_files_of_a_finished_job_give_its_timings(build, tmp_path, fault, causes):
    with p.Run(build, tmp_path, Model(fault, steps=60, bad_step=25, pairs=False).ranks) as run:
        run.until(run.last + 1)
    report, _ = analysed(tmp_path / "probe")
    assert [(i.cause, i.culprit.ranks) for i in report.incidents] == [(cause, [FAULTY]) for cause in causes]
    assert [(job.state, job.ranks_seen) for job in report.jobs] == [("exited", 4)]
