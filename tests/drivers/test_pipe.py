import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabricwatch import events as e
from fabricwatch.config import Config
from fabricwatch.drivers.pipe import Stream
from fabricwatch.engine import Engine
from fabricwatch.parsing.parser import Tally
from support.logs import ROOT, T, analyse, coll, job, pieces, tables, verdict

LOGS = [job().encode(), job().encode("utf-16"), (ROOT / "sample_logs/hang.log").read_bytes()]


class Pipe:
    def __init__(self):
        config, self.events, self.wall = Config(timezone="UTC"), [], T
        self.engine = Engine(config, tables())
        self.stream = Stream(config, tables(), self.engine, Tally(), self.events.extend, T)

    def pour(self, chunks):
        for chunk in (*chunks, b""):
            self.stream.feed(chunk)
        return self.events, self.engine.report()

    def wait(self, seconds):
        for _ in range(round(seconds * 4)):
            self.wall += 0.25
            self.stream.wait(0.25, self.wall)

    def stalls(self):
        return [a.state for a in self.events if isinstance(a, e.Alert) and a.name == "SilentStall"]


@settings(max_examples=30)
@given(st.sampled_from(range(3)), st.lists(st.integers(0, 1 << 17), max_size=60) | st.just(range(600)))
def test_chunk_boundaries_change_no_event_alert_or_verdict(which, cuts):
    assert Pipe().pour(pieces(LOGS[which], cuts)) == Pipe().pour([LOGS[which]])


def test_a_piped_file_gives_the_verdict_of_the_file():
    assert verdict(Pipe().pour(LOGS[2:])[1]) == verdict(analyse(ROOT / "sample_logs/hang.log")[1]) != []


@pytest.mark.parametrize(
    "offset", [None, 0, -86400 * 400, 5 * 3600], ids=["unstamped", "now", "old", "ahead"]
)
def test_silence_raises_a_stall_and_progress_resolves_it(offset):
    pipe = Pipe()

    def steps(count):
        for _ in range(count):
            stamp = "" if offset is None else f"[{pipe.wall + offset:.6f}] "
            pipe.stream.feed(f"{stamp}{coll()}\n".encode())
            pipe.wait(1)

    steps(20)
    pipe.wait(3)
    assert pipe.stalls() == []
    pipe.wait(3)
    assert pipe.stalls() == ["firing"]
    steps(5)
    assert pipe.stalls() == ["firing", "resolved"]


def test_silence_after_the_end_is_no_stall():
    pipe = Pipe()
    pipe.stream.feed(job(late=None).encode() + b"Training completed\n")
    pipe.wait(120)
    assert pipe.stalls() == []
