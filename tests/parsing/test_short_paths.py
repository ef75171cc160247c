"""The short paths give the events of the general one, and ordinary lines do take them."""

import json
import re
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabricwatch.events import Fault
from fabricwatch.parsing.job import routines
from fabricwatch.parsing.job.repeats import Repeats
from fabricwatch.parsing.parser import Parser, Tally
from fabricwatch.parsing.tables import ProgressLine
from fabricwatch.parsing.word_index import Table
from support.logs import ROOT, WATCHDOG, coll, info, read, record, tables
from tests.parsing.general_path import by_the_general_path
from tests.parsing.test_parser import LINES, mutated
from tests.parsing.test_prefixes import LABELS
from tests.parsing.test_stacks import MAIN, as_text
from tests.parsing.test_tracebacks import EXIT, LOGGED, trace

INFO = [
    "Channel 00/0 : 1[1] -> 2[2] [send] via NET/IB/0/GDRDMA", "Connected all trees", "Using network IB",
    "Bootstrap: Using eth0:10.0.0.1<0>", "NCCL_ALGO set by environment to Ring", "NCCL version 2.27.5",
    "cudaDriverVersion 12040", "NET/Plugin: Loaded net plugin NCCL RDMA Plugin v8 (v8)",
]  # fmt: skip
ROW = "     1048576        262144     float     sum      -1    61.25   17.12   32.10      0    60.80   17.25   32.34    N/A"
HEADINGS = [
    "#  size  count  type  redop  root" + columns
    for columns in (
        "  time  algbw  busbw #wrong" * 2,
        "  time  algbw  busbw #wrong",
        " time algbw busbw #wrong i_min" * 2,
    )
]
STEP = "iteration 12/ 500 | elapsed time per iteration (ms): 71.5 | lm loss: 2.5"
WARNINGS = ["NET/IB : Got async event : port error", "Cuda failure 2 'out of memory'", "Something new on 12"]


def warn(message, host="gpu-a01"):
    return info(message, host).replace("NCCL INFO", "transport/net_ib.cc:115 NCCL WARN")


PASSAGES = [
    *([line] for line in LINES), *([info(message, host)] for message in INFO for host in ("gpu-a01", "n2")),
    *([warn(message)] for message in WARNINGS), [info(INFO[1], "wandb")], ["n2: step 12 | loss 2.5"],
    ["nothing to see in part 12"], ["wandb: 12 files"], ["==> a.log <==", "NCCL version 2.27.5"],
    ["2019-05-06 07:08:09 begun"], [f"[E302 14:07:11.4 a.cpp:6] {WATCHDOG}"], ["[rank3]: ready"],
    ["RANK=3 LOCAL_RANK=3"], ["Setting OMP_NUM_THREADS environment variable"], ['{"step": 12, "loss": 2.5}'],
    [LOGGED], [EXIT.format(1)], [LOGGED, EXIT.format(1)], trace(), trace("Boom"), as_text({"MainThread": MAIN}),
    ["  host      : n2", "  rank      : 1 (local_rank: 1)", "  exitcode  : 1 (pid: 7)"],
    ["1772460431", "root@n2:~# ethtool -S eth0", "NIC statistics:", "     rx_prio3_pause: 5", "done"],
    [STEP] * 12, [LOGGED, *[STEP] * 8, EXIT.format(1)], [ROW] * 3, [ROW[:60], ROW], [LOGGED, ROW, EXIT.format(1)], *([heading, ROW, ROW] for heading in HEADINGS),
    ["Communicators... (0.00s)", "1 job process is considered dead"], ["PEER_DEAD: Process 7 on node n2"],
]  # fmt: skip
CLOCKS = ["", "", "[1772460431.250] ", "2026-03-02 14:07:11,250 ", "[2026-03-02T14:07:11.250+0100] "]


def wrapped(rng, wrapper, line):
    stamp = f"2026-03-02T14:07:{rng.randrange(10, 12)}.{rng.randrange(10**9)}Z"
    whole = rng.random() < 0.95
    if wrapper == "docker":
        return json.dumps({"log": line + "\n" * whole, "stream": "stdout", "time": stamp}, separators=",:")
    return f"{stamp} stdout {'PF'[whole]} {line}" if wrapper == "cri" else line


def made_up_log(rng, wrapper):
    """A few kinds of line, many times over with other digits."""
    prefixes = [rng.choice(["", "", *LABELS]) + rng.choice(CLOCKS) for _ in range(2)]
    passages = rng.sample(PASSAGES, 7)
    lines = []
    for _ in range(80):
        prefix = rng.choice(prefixes)
        prefix = re.sub(r"\d(?=\]?:(?!\d))", lambda _: rng.choice("0137"), prefix)
        for line in rng.choice(passages):
            line = prefix + re.sub(r"\d", lambda m: rng.choice(m[0] * 12 + "0129"), line)
            lines.append(wrapped(rng, wrapper, mutated(rng, line)[:1500] if rng.random() < 0.05 else line))
    return lines


@given(st.integers(0, 1 << 32), st.sampled_from(["", "", "docker", "cri"]))
def test_any_log_gives_the_same_events_without_them(seed, wrapper):
    lines, tallies = made_up_log(Random(seed), wrapper), (Tally(), Tally())
    assert read(*lines, tally=tallies[0]) == by_the_general_path(*lines, tally=tallies[1])
    assert vars(tallies[0]) == vars(tallies[1])


SAMPLE_FILES = [path for path in sorted((ROOT / "sample_logs").rglob("*.*")) if "week" not in path.parts[-3:]]


@pytest.mark.parametrize("path", SAMPLE_FILES, ids=lambda path: path.name)
def test_so_do_the_samples(path):
    lines = path.read_text(errors="replace").split("\n")[:1500]
    assert read(*lines) == by_the_general_path(*lines)


@pytest.mark.parametrize("wrapper", ["", "docker", "cri"])
@pytest.mark.parametrize(
    "line",
    [
        "2026-03-02 14:07:{0} INFO step {0} | loss 2.{0}",
        " 3: loaded shard {0} of the checkpoint list",
        "a sample that never comes again: {1}",
        "[default3]:" + info("Channel {0}/0 : 1[1] -> 2[2] via P2P/IPC"),
        "[1772460431.0{0}] " + info("Connected to proxy {0}"),
        "[2026-03-02 14:07:{0}] " + warn("Something new on {0}"),
        "wandb: step {0} | loss 2.{0}",
        " 1: " + ROW.replace("25", "{0}"),
        info("NET/Plugin: Loaded net plugin NCCL RDMA Plugin v{0}"),
        info("cudaDriverVersion 120{0}"),
        "[2026-03-02 14:07:11.0{0}] " + coll(),
        coll(),
    ],
)
def test_ordinary_lines_take_them(wrapper, line, monkeypatch):
    general, one = [], Parser._one
    monkeypatch.setattr(Parser, "_one", lambda *arguments: general.append(1) or one(*arguments))
    lines = [wrapped(Random(0), wrapper, line.format(n, "x" * n)) for n in range(10, 60)]
    events = read(*lines)
    assert len(general) <= 3
    assert events == by_the_general_path(*lines)


@pytest.mark.parametrize("label", ["", " {0}: ", "[rank{0}]: "])
@pytest.mark.parametrize("clock", ["", "2026-03-02 14:0{0}:{1},250 ", "[2026-03-02T14:0{0}:{1}.250+0100] "])
def test_a_stream_of_steps_is_followed_across_minutes_and_writers(label, clock, monkeypatch):
    singly, line = [], Repeats.line
    monkeypatch.setattr(Repeats, "line", lambda *arguments: singly.append(1) or line(*arguments))
    lines = [
        label.format(n // 100) + clock.format(n // 60, f"{n % 60:02}") + STEP.replace("12", str(100 + n))
        for n in range(300)
    ]
    events = read(*lines)
    assert len(singly) < 50
    assert [event.step for event in events] == list(range(100, 400))
    assert events == by_the_general_path(*lines)


@pytest.mark.parametrize("label", ["", " 7: ", "[rank{0}]: ", "[default{0}]:"])
def test_so_do_the_tracebacks_of_many_ranks_and_the_steps_between(label, monkeypatch):
    general, one = [], Parser._one
    monkeypatch.setattr(Parser, "_one", lambda *arguments: general.append(1) or one(*arguments))
    passage = [*trace(), "step 12 | loss 2.5"]
    lines = [label.format(rank) + line for rank in range(10, 60) for line in passage]
    events = read(*lines)
    assert len(general) <= 2 * len(passage)
    assert sum(isinstance(event, Fault) for event in events) == 50
    assert events == by_the_general_path(*lines)


@pytest.mark.parametrize(
    "odd",
    [
        "",
        record()[:90],
        record() + record(1),
        record(9),
        coll(),
        record(2) + "\r",
        " ",
        record(1).replace("AllReduce", "Novel"),
    ],
)
def test_a_block_of_inspectors_records(odd):
    lines = [record(0), odd or record(1), record(2, seq=8)]
    events = read(*lines)
    assert events == by_the_general_path(*lines)
    assert (events[-1].line, events[-1].seq) == (3, 8)


@pytest.mark.parametrize(
    ("words", "pattern"), [("tick", r"tick (?P<step>[1-4])"), ("tick 1", ""), ("tick", r"(\d) \1")]
)
def test_a_row_that_tells_digits_apart_is_tried_on_every_line(words, pattern):
    table = Table([ProgressLine(trainer="ours", kind="step", contains=[words], pattern=pattern)])
    plan = table.plan("tick 5 6")
    assert table.follow(plan, "tick 1 1")
    assert not table.follow(plan, "tick 7 8")


def test_every_shipped_pattern_compiles():
    rows = [*tables().signatures.rows, *tables().progress.rows]
    assert all(re.compile(pattern, re.ASCII) for row in rows for pattern in (row.pattern, *row.also))


def test_shapes_are_forgotten_at_a_limit(monkeypatch):
    monkeypatch.setattr(routines, "MAX_BYTES", 10_000)
    read(*(f"sample {'x' * n}" for n in range(500)))
    assert 0 < sum(map(len, routines.routines_of(tables()).by_shape)) < 10_000
