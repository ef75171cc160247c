"""Damaged input of every format, through the parsers and the engine to each output.

FUZZ_ROUNDS=500 pytest tests/test_fuzz.py runs it for longer.
"""

import io
import json
import os
import re
from contextlib import suppress
from datetime import UTC
from functools import cache
from random import Random

import msgspec
import pytest

from fabricwatch.archive.file import Archive
from fabricwatch.baseline import show
from fabricwatch.baseline.compare import Comparison, compare
from fabricwatch.baseline.measured import Collector
from fabricwatch.baseline.record import record
from fabricwatch.breakdown.document import Breakdown
from fabricwatch.breakdown.ledger import Ledger
from fabricwatch.breakdown.summary import summarise
from fabricwatch.config import Config
from fabricwatch.drivers.analysis import Analysis
from fabricwatch.errors import FabricwatchError
from fabricwatch.parsing.recorded import parse_event
from fabricwatch.simulate import Options, simulate
from fabricwatch.sinks import breakdown as output
from fabricwatch.sinks.jsonl import encode
from fabricwatch.sinks.terminal import Terminal
from fabricwatch.verdict import Report
from support import sweeps
from support.fake_ras import communicator, json_report, text_report
from support.scenes import event
from tests.parsing.node import test_nic_tools as nics
from tests.parsing.switch import test_gnmic as gnmic
from tests.parsing.switch import test_switch_tools as switches
from tests.parsing.switch.test_sonic import DUMP
from tests.parsing.test_parser import LINES
from tests.parsing.test_ras import BROKEN_JOB

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "2"))
SCENARIOS = [
    "rank_missing", "collective_mismatch", "rank_crashed", "link_fault", "checkpoint", "misconfiguration",
    "compute_straggler", "network_congestion", "pfc_storm",
]  # fmt: skip

ESCAPES = "\x1b]0;x\x07\x9b2J\x1bc\u202e"
NUMBERS = [
    "0", "1", "-1", "9" * 7, "9" * 10, "9" * 15, "9" * 18, "9" * 19, "9" * 20, "9" * 400, "9" * 5000, "0.0",
    "1e-320", "1e-9", "1e15", "1e308", "1e999", "nan", "NaN", "inf", "-Inf", "٣", "²", "", "1.2.3", "0x",
]  # fmt: skip
WORDS = ["", " ", ".", "x", "²", "-1", "NaN", "x" * 300, "9" * 5000, ESCAPES, "[/b]{0}%s", "\ud800", "a\nb"]
VALUES = [
    None, True, 0, 1, -1, 0.5, 9_999_999, 9e9, 1e15, 2**63 - 2, 2**64, 10**400, 1e-320, 1e29, 1e308,
    float("nan"), float("inf"), [], {}, [None], [-1, 1e308], [[]], {"": {}}, {"x": -1}, *WORDS,
]  # fmt: skip
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_WORD = re.compile(r"[\w.-]+")


def tools():
    """What the simulator does not write."""
    documents = {
        "leaf1-otlp.json": [
            switches.histogram([9, n, 4, 0], n, aggregationTemporality=1 + n % 2) for n in range(4)
        ]
        + [
            switches.export("interface_sp_rx_pause_duration", switches.point(second=n, sp="3", asDouble=n * 9e5))
            for n in range(15)
        ],
        "leaf2_swp1.json": [switches.QOS],
        "leaf3.json": [DUMP],
        "leaf4.json": [gnmic.notification("qos/interfaces/interface[interface-id=Et9]/output/queues/queue[name=4]/state/ecn-marked-pkts", 4)],
        "rdma.json": [[{"ifname": "efa_0", "port": 1, "retrans_pkts": n}] for n in range(3)],
        "ras.json": [
            json_report(communicator([9, 9, 8, state]), timestamp=f"2026-05-11 09:3{n}:00")
            for n, state in enumerate([9, 9, "dead"])
        ],
    }  # fmt: skip
    texts = {name: "".join(f"{json.dumps(d)}\n" for d in found) for name, found in documents.items()}
    return texts | {
        "ras.txt": text_report([9, 9, 8, 9]) + BROKEN_JOB,
        "nics.txt": nics.CABLE + nics.perfquery(PortXmitWait=1) + nics.ethtool(rx_prio3_pause=4) + nics.UFM,
        "leaf5.walk": "IF-MIB::ifName.5 = STRING: Et5\nARISTA-PFC-MIB::aristaPfcPriorityRequests.5.3 = Counter64: 7\n",
        "leaf6.txt": "  Port Tx    PFC0    PFC3\n---------  ------  ------\nEthernet0     N/A   1,200\n",
    }


@cache
def clean(name):
    if name == "tools":
        return tools()
    if name == "messages":
        return {"job.log": "\n".join(LINES)}
    if name == "sweeps":
        run = sweeps.times()
        return {"a.log": sweeps.table(run), "b.json": sweeps.document(run, hosts=("a", "c"))}
    dumps = "json" if name == "collective_mismatch" else None
    recording = simulate(name, Options(hosts=3, gpus=1 + (name == "link_fault"), dumps=dumps))
    return {path: data.decode() for path, data in recording.files()}


def _places(value, path=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, below in inner:
        yield (*path, key)
        yield from _places(below, (*path, key))


def _field_damage(rng, document):
    *above, last = rng.choice([*_places(document)] or [("",)])
    value = rng.choice(VALUES)

    def damage(line):
        with suppress(ValueError, LookupError, TypeError):
            part = whole = json.loads(line)
            for key in above:
                part = part[key]
            part[last] = value
            return json.dumps(whole, separators=(",", ":"))
        return line

    return damage


def _damage(rng, line, lines):
    """A change to this line, which can be made to others like it."""
    at, choice = rng.randrange(len(line) + 1), rng.random()
    if choice < 0.7 and line.startswith(("{", "[{")):
        with suppress(ValueError):
            return _field_damage(rng, json.loads(line))
    if choice < 0.55 and (numbers := list(_NUMBER.finditer(line))):
        lead = line[: rng.choice(numbers).start()][-8:]
        pattern, new = re.compile(re.escape(lead) + _NUMBER.pattern), lead + rng.choice(NUMBERS)
        return lambda text: pattern.sub(lambda _: new, text, count=1)
    if choice < 0.85 and (words := _WORD.findall(line)):
        old, new = rng.choice(words), rng.choice([*WORDS, rng.choice(words)])
        return lambda text: text.replace(old, new)
    tail = rng.choice(["", rng.choice(lines), line[at + 1 :], line[at : at + 9] * 300, ESCAPES + line[at:]])
    return lambda text: text[:at] + tail


def damaged(rng, files):
    """Most lines stay whole, so that the damage reaches a verdict."""
    files = {name: text.split("\n") for name, text in files.items()}
    for _ in range(rng.choice([1, 3, 10])):
        lines = rng.choice(list(files.values()))
        # Rare lines, such as the one that tells the fault, are picked as often as common ones.
        shapes = {re.sub(r"[\d.]+|0x\w+", "", line)[:90]: at for at, line in enumerate(lines)}
        shape, at = rng.choice(list(shapes.items()))
        damage, share = _damage(rng, lines[at], lines), rng.choice([0, 0.05, 0.5, 1])
        lines[at] = damage(lines[at])
        for other in rng.choice([[lines], files.values()]):
            for at, line in enumerate(other):
                if rng.random() < share and (
                    share == 1 or re.sub(r"[\d.]+|0x\w+", "", line)[:30] == shape[:30]
                ):
                    other[at] = damage(line)
    return {name: "\n".join(lines) for name, lines in files.items()}


def _holds(document, kind):
    # NaN and infinity would be written as null, which most fields do not allow.
    assert msgspec.json.decode(msgspec.json.encode(document), type=kind) == document


def survives(folder, files):
    """Returns the events, as ``parse`` prints them."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode(errors="surrogatepass"))
    analysis, screen, events = Analysis(Config(timezone="UTC")), io.StringIO(), []
    terminal, ledger, collector = Terminal(screen, UTC), Ledger(analysis.engine.state), Collector()

    def emit(batch):
        for take in events.extend, terminal.events, ledger.add, collector.feed:
            take(batch)

    analysis.read([folder], emit)
    terminal.verdict(report := analysis.report(), analysis.recognised)
    _holds(report, Report)
    _holds(breakdown := summarise(ledger), Breakdown)
    screen.write(output.as_text(breakdown))
    with suppress(FabricwatchError):
        archive, _ = record(measured := collector.close(), 0.15, 0)
        msgspec.json.decode(msgspec.json.encode(archive), type=Archive)
        _holds(comparison := compare(archive, measured, 0.15), Comparison)
        screen.write(show.as_text(comparison))
    assert screen.getvalue().replace("\n", "").isprintable()
    printed = encode(events).decode()
    for line in printed.split("\n")[:-1]:
        parse_event(line)
    return printed


@pytest.mark.parametrize("name", [*SCENARIOS, "tools", "messages", "sweeps"])
def test_damaged_files_and_damaged_events_give_valid_output(name, tmp_path):
    printed = {"events": survives(tmp_path / "clean", clean(name))}
    assert printed["events"].count("\n") > 50
    for number in range(ROUNDS * (1 if name in SCENARIOS else 4)):
        rng = Random(f"{name} {number}")
        survives(tmp_path / f"files-{number}", damaged(rng, clean(name)))
        survives(tmp_path / f"events-{number}", damaged(rng, printed))


def test_a_recorded_fact_is_no_longer_than_a_message(tmp_path):
    """The engine reads numbers out of it, and Python refuses those of over 4,300 digits."""
    lines = [event("setup", 0, "n0", pid=1, name="version", value=value) for value in ("2.30.3", "9" * 5000)]
    assert survives(tmp_path, {"events": "\n".join(lines[::-1])}).count("\n") == 1


def test_a_direction_on_a_counter_of_traffic_is_harmless(tmp_path):
    lines = [
        event("counter", n, "n0", name="rx_bytes", value=n, device="d", direction="rx") for n in range(3)
    ]
    assert survives(tmp_path, {"events": "\n".join(lines)}).count("\n") == 3
