"""What holds for any input."""

import json
import re
from random import Random

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabricwatch.parsing.job.messages import MAX_MESSAGE
from fabricwatch.parsing.parser import Parser, Tally
from support.logs import OOM, T, analyse, coll, job, parser, pieces, read, record
from tests.parsing.general_path import by_the_general_path
from tests.parsing.test_prefixes import LABELS, UTC_STAMP, docker
from tests.parsing.test_progress_lines import ENDS, OTHERS, STEPS
from tests.parsing.test_signatures import SAMPLES

LINES = [
    *job(3).splitlines(), *(line for _, line in SAMPLES), *(case[0] for case in ENDS), *(step[0] for step in STEPS),
    *(line for lines in OTHERS.values() for line in lines), record(), record(1), docker(coll() + "\n"),
    docker(coll()[:40]), f"{UTC_STAMP} stdout F {coll()}", f"{UTC_STAMP} stdout F x\r{coll()}\r{coll()}",
    f"{UTC_STAMP} stderr P {OOM}\rstep 1 | ", "{", '"a": [', "}", "   1024   256   float   sum   -1  3.0  4.0  5.0  0",
    "#  Rank  0 Group  0 Pid   4120 on    gpu-a01 device  0", "\x1b[31m\ufeff\0€", "",
]  # fmt: skip
NUMBERS = ["0", "-1", "9" * 7, "9" * 19, "9" * 5000, "1e999", "nan", "٣", "²", "", "1.2.3"]


def mutated(rng, line):
    at = rng.randrange(len(line) + 1)
    match rng.randrange(8):
        case 0:
            return line[:at]
        case 1:
            return line[at:]
        case 2:
            other = rng.choice(LINES)
            return line[:at] + other[rng.choice([0, rng.randrange(len(other) + 1)]) :]
        case 3:
            return line[:at] + rng.choice('\r\0\x1b{}[]":. \\é7') + line[at + rng.randrange(2) :]
        case 4:
            return line[:at] + re.sub(r"\d+", rng.choice(NUMBERS), line[at:], count=1)
        case 5:
            return rng.choice(LABELS) + line
    return line


@given(
    st.lists(st.sampled_from(LINES), max_size=40),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-16"]),
    st.lists(st.integers(0, 1 << 16), max_size=30) | st.just(range(3000)),
)
def test_chunk_boundaries_change_nothing(lines, end, encoding, cuts):
    data, tallies = end.join(lines).encode(encoding), (Tally(), Tally())
    chunked = parser(tallies[0])
    events = [event for piece in pieces(data, cuts) for event in chunked.feed(piece)] + chunked.feed(
        b"", True
    )
    assert events == parser(tallies[1]).feed(data, final=True)
    assert vars(tallies[0]) == vars(tallies[1])


STAMPS = ["", "[{t:.6f}] ", "[{t:.0f}] ", "[{t:.3f}]", "{t:.3f}", "[2026-03-02 14:07:{s:06.3f}] ", "[2026-03-02T14:07:{s:09.6f}+0100] "]  # fmt: skip


@pytest.mark.parametrize("label", ["", *LABELS, "2026-03-02T14:07:{s:012.9f}Z stdout F "])
def test_the_cached_path_gives_what_the_general_path_gives(label):
    rng, logs = Random(label), []
    for stamp in STAMPS:
        logs.append([])
        for n in range(80):
            who = rng.choice([("gpu-a01", 4120), ("gpu-a01", 4121), ("gpu-a02", 4120)])
            op = rng.choice(["AllReduce", "Reduce", "ReduceScatter", "ReduceScatterV", "Send"])
            line = (label + stamp).format(t=T + n / 31, s=n / 31) + coll(*who, op, 8, n, rng.randrange(1, 30))
            line = mutated(rng, line) if n > 20 and rng.random() < 0.4 else line
            logs[-1].append(line[:MAX_MESSAGE])  # only the general path cuts a message there
    for lines in logs:
        assert read(*lines) == by_the_general_path(*lines)


@pytest.mark.parametrize(
    "label", ["", " 7: ", "[default3]:", "[1,7]<stdout>:", "gpu-a01: ", f"{UTC_STAMP} stdout F "]
)
@pytest.mark.parametrize("end", ["", "\r"])
def test_ordinary_lines_do_take_the_cached_path(label, end, monkeypatch):
    general, one = [], Parser._one
    monkeypatch.setattr(Parser, "_one", lambda *arguments: general.append(1) or one(*arguments))
    events = read(*(f"{label}[{T + n / 1000:.6f}] {coll(number=n, buffer=n + 1)}{end}" for n in range(50)))
    assert (len(events), len(general)) == (50, 1)


@pytest.mark.parametrize("seed", range(12))
def test_mutated_lines_are_analysed_and_can_be_read_back(seed, tmp_path):
    rng = Random(seed)
    lines = [mutated(rng, mutated(rng, rng.choice(LINES))) for _ in range(500)]
    (tmp_path / "job.log").write_bytes("\n".join(lines).encode() + rng.randbytes(2000))
    events, _ = analyse(tmp_path / "job.log")
    (tmp_path / "events").write_bytes(msgspec.json.Encoder().encode_lines(events))
    again, _ = analyse(tmp_path / "events")
    assert len(again) == len(events) > 100


HOSTILE = [None, -1, 0, 1, 9_999_999, 2**63, 10**400, 1e-320, 1e9, 1e29, 1e308, "", "x", "\x1b[2J", "²", [], {}, {"group_rank": "²"}]  # fmt: skip


@pytest.mark.parametrize("seed", range(12))
def test_hostile_values_in_recorded_events_never_raise(seed, tmp_path):
    rng = Random(seed)
    good = read(
        *job().splitlines(), *rng.sample(LINES, 30), *(record(n % 4, n // 4, T + n / 4) for n in range(80))
    )
    records = msgspec.to_builtins(good)
    for event, fields in zip(good, records, strict=True):
        if rng.random() < 0.5:
            fields[rng.choice(event.__struct_fields__)] = rng.choice(HOSTILE)
    (tmp_path / "events").write_text("\n".join(map(json.dumps, records)))
    events, report = analyse(tmp_path / "events")
    assert len(events) > 50
    assert any("bad lines" in spot for spot in report.blind_spots)


@pytest.mark.parametrize(
    "unit", ["1 ", "1", ".", " ", "[a] ", "step 1 ", "a:1:1 [0] NCCL INFO ", "0: ", '"', "\\", "a.", "= "]
)
def test_no_pattern_backtracks_without_end(unit):
    words = "step loss %| kernel: checkpoint Error training complete NVRM: Xid clients joined"
    assert read(unit * 1000 + words, words + unit * 100_000, coll())[-1].op == "AllReduce"


@pytest.mark.parametrize(
    "start", ['{"a":', '{"log":"x","a":', '{"header":{"a":', '{"kind":"step","source":"a","a":']
)
def test_deep_json_is_a_bad_line_that_names_the_limit(start):
    tally = Tally()
    assert len(read(start + "[" * 200_000, coll(), tally=tally)) == 1
    assert "limit of 100 levels" in tally.first_bad


def test_a_long_line_keeps_its_start_and_a_long_document_is_skipped():
    tally = Tally()
    events = read(OOM + "x" * (3 << 20), "[", *["{}," * 100_000] * 12, coll(), tally=tally)
    assert [event.line for event in events] == [1, 15]
    assert tally.problems == {"long_line": 1, "large_document": 1}
