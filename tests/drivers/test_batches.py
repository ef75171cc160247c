"""COLL records that are kept in batches leave the state that single events would."""

from random import Random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabricwatch.config import Config
from fabricwatch.drivers import analysis, replay
from fabricwatch.events import Collective
from fabricwatch.state import call_recorder
from fabricwatch.state.call_order import KEPT
from support.logs import WATCHDOG, T, coll, info

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
RANKS = 4


def opening(rank, job):
    who = f"comm 0x55d0 rank {rank} nranks {RANKS} cudaDev 0 nvmlDev 0 busId 1b000 commId 0xabc{job}"
    return info(f"ncclCommInitRank {who} - Init COMPLETE", f"n{job}-{rank}")


def calls(rng, ranks=range(RANKS), job=0, stamped=True, count=500):
    """Yields a job's lines, with stamps a little out of order, Sends, and now and then a wrong size."""
    for rank in ranks:
        yield opening(rank, job)
    for number in range(count):
        for rank in ranks:
            op = ("AllReduce", "AllReduce", "Send", "Broadcast")[number % 4]
            size = 2048 if number % 4 == 1 or rng.random() < 0.002 else 1024
            stamp = f"[{T + number / 100 + rng.uniform(0, 0.02):.6f}] " * stamped
            yield stamp + coll(f"n{job}-{rank}", op=op, count=size, number=number)


def write(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def outcome(path, emit=None, cores=1):
    reading = analysis.Analysis(Config(timezone="UTC"), cores=cores)
    reading.read([path], emit)
    report, state = reading.report(), reading.engine.state
    for job in state.jobs.values():
        job.progress.steady = {}  # it moves by milliseconds with where blocks are cut
        for process in job.processes.values():
            del process.recent[:-KEPT]
        for group in job.groups.values():
            kept = [*group.window, *(member.last for member in group.members.values())]
            kept += [group.dispute.first, *group.dispute.others.values()] if group.dispute else []
            # Only a reader of events is given these two.
            for event in filter(None, kept):
                event.rank = event.comm_id = None
    return report, msgspec.to_builtins(state), vars(reading.tally)


@pytest.fixture
def batches(monkeypatch):
    counted, count = [], call_recorder._count
    monkeypatch.setattr(call_recorder, "_count", lambda *given: counted.append(1) or count(*given))
    return counted


@settings(max_examples=12)
@given(st.integers(0, 1 << 32), st.booleans(), st.sampled_from(["plain", "two jobs", "copy", "ended"]))
def test_any_log_leaves_the_same_state(tmp_path_factory, seed, stamped, twist):
    rng, folder = Random(seed), tmp_path_factory.mktemp("logs")
    lines = list(calls(rng, stamped=stamped))
    if twist == "two jobs":
        lines = [
            line for pair in zip(lines, calls(rng, job=1, stamped=stamped), strict=True) for line in pair
        ]
    if twist == "ended":
        lines.insert(100, "slurmstepd: error: *** JOB 7 ON n0-0 CANCELLED AT 2026-03-02T14:07:11 ***")
    if twist == "copy":
        write(folder / "copy.log", [line for line in lines if " n0-1:" in f" {line}"])
    write(folder / "job.log", [*lines[: rng.randrange(len(lines) - 50, len(lines))], WATCHDOG])
    assert outcome(folder) == outcome(folder, lambda events: None)


@pytest.mark.parametrize("stamped", [True, False])
def test_only_a_reader_of_events_gets_each_record(tmp_path, batches, stamped):
    log, seen = write(tmp_path / "job.log", calls(Random(1), stamped=stamped)), []
    outcome(log, seen.extend)
    assert sum(type(event) is Collective for event in seen) == 500 * RANKS
    assert not batches
    outcome(log)
    assert batches


def test_stamps_that_jump_to_another_zone_are_no_stall(tmp_path):
    lines = list(calls(Random(1), count=900))
    for at in range(1200, 1800):
        lines[at] = f"[{T + 3603.5:.6f}]" + lines[at].partition("]")[2]
    log = write(tmp_path / "job.log", lines)
    assert outcome(log)[0] == outcome(log, lambda events: None)[0]


def test_they_pass_between_processes(tmp_path, monkeypatch, batches):
    for rank in range(RANKS):
        write(tmp_path / f"{rank}.log", calls(Random(rank), [rank], count=1200 - 5 * (rank == 2)))
    alone = outcome(tmp_path)
    batches.clear()
    for name in "WORTH_SHARING", "LARGE_FILE":
        monkeypatch.setattr(replay, name, 1)
    assert outcome(tmp_path, cores=2) == alone
    assert batches
