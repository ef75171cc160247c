"""Every kind of input gives the same result however it was saved, and names the limit that it passes."""

import gzip
import json
import re
from collections import Counter
from functools import cache
from random import Random

import msgspec
import pytest

from fabricwatch.archive import file as archive
from fabricwatch.archive.file import load_archive
from fabricwatch.baseline.compare import measure
from fabricwatch.config import Config, load_config
from fabricwatch.errors import FabricwatchError
from fabricwatch.parsing.job import plain_pickle
from fabricwatch.parsing.parser import Tally
from fabricwatch.simulate import Options, simulate
from fabricwatch.sources.switch.wiring import read_wiring
from support import sweeps
from support.logs import OOM, ROOT, WATCHDOG, analyse, coll, job, parser, read, verdict
from tests.drivers.test_analysis import FORMS, STAMP, each_line
from tests.parsing.switch import test_gnmic as gnmic
from tests.parsing.switch import test_switch_tools as switches
from tests.test_fuzz import tools

ARCHIVE = ROOT / "tests/data/baseline-v1.json"

# For any file.
SAVED = {name: FORMS[name] for name in ("crlf", "bom", "utf-16", "latin-1", "gzip", "title")} | {
    "padded": lambda text: bytes(999) + text.encode() + bytes(9999),
    "utf-16-le, no mark": lambda text: text.encode("utf-16-le"),
    "utf-16-be, no mark": lambda text: text.encode("utf-16-be"),
    "gzipped utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "blank rows": lambda text: text.replace("\n", "\n\n  \n").encode(),
    "markdown": lambda text: f"```\n{text}\n```\n".encode(),
}
# For what a program prints.
PRINTED = SAVED | {
    "nul holes": FORMS["nul holes"],
    "junk": lambda text: b"\n".join([Random(1).randbytes(3000), text.encode(), Random(2).randbytes(3000)]),
    "docker": FORMS["docker"],
    "cri": FORMS["cri"],
    "kubectl": each_line(lambda line: f"[pod/train-0/main] {STAMP} {line}"),
}


@cache
def recording(name):
    if name == "tools":
        indented = {
            f"indented-{path}": "".join(json.dumps(json.loads(line), indent=2) + "\n" for line in text.splitlines())
            for path, text in tools().items()
            if path.endswith(".json")
        }  # fmt: skip
        run = sweeps.times()
        return tools() | indented | {"a.log": sweeps.table(run), "b.json": sweeps.document(run, indent=1)}
    options = Options(hosts=3, gpus=1, dumps="json" if name == "collective_mismatch" else None)
    files = {path: data.decode() for path, data in simulate(name, options).files()}
    return {path: text for path, text in files.items() if not options.dumps or "flight-recorder" in path}


def result(folder, files, form):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(form(text))
    events, report = analyse(folder)
    kinds = Counter(type(event).__name__ for event in events)
    del kinds["Alert"]  # a wrapper lends its time to lines that had none
    return [(incident.cause, incident.culprit) for incident in report.incidents], kinds


@pytest.mark.parametrize(
    ("name", "forms"),
    [("rank_missing", PRINTED), ("pfc_storm", PRINTED), ("collective_mismatch", SAVED)],
    ids=["logs", "timings and counters", "dumps"],
)
def test_a_recording_gives_the_same_verdict_and_events_in_any_form(name, forms, tmp_path):
    expected = result(tmp_path, recording(name), str.encode)
    assert expected[0][0][0] == name
    found = {title: result(tmp_path, recording(name), form) for title, form in forms.items()}
    assert found == dict.fromkeys(forms, expected)


def test_tools_output_and_sweeps_give_the_same_events_in_any_form(tmp_path):
    expected = result(tmp_path, recording("tools"), str.encode)[1]
    assert expected.keys() >= {"Benchmark", "Buffer", "Counter", "GroupStatus", "Histogram", "Neighbour"}
    found = {title: result(tmp_path, recording("tools"), form)[1] for title, form in PRINTED.items()}
    assert found == dict.fromkeys(PRINTED, expected)


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("indent", [-1, 2])
def test_a_baseline_is_the_same_in_any_form(form, indent, tmp_path):
    (tmp_path / "saved").write_bytes(SAVED[form](msgspec.json.format(ARCHIVE.read_text(), indent=indent)))
    assert load_archive(tmp_path / "saved") == load_archive(ARCHIVE)


@pytest.mark.parametrize("form", sorted(SAVED.keys() - {"markdown"} | {"colour"}))
def test_a_wiring_file_is_the_same_in_any_form(form, tmp_path):
    text = "host,device,switch,port,note\nn1,mlx5_0,leaf1,swp3,café\n"
    (tmp_path / "saved").write_bytes((FORMS | SAVED)[form](text))
    cable, _ = read_wiring(tmp_path / "saved")
    assert (cable.remote_host, cable.remote_port, cable.switch, cable.port) == (
        "n1",
        "mlx5_0",
        "leaf1",
        "swp3",
    )


@pytest.mark.parametrize("form", sorted(SAVED.keys() - {"gzip", "gzipped utf-16", "title", "markdown"}))
def test_settings_are_the_same_in_any_form_that_an_editor_saves(form, tmp_path):
    (tmp_path / "saved").write_bytes(SAVED[form]("# café\n[stall]\nfloor = 7.5\n"))
    assert load_config(tmp_path / "saved").stall.floor == 7.5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_marked_file_keeps_other_scripts_wherever_it_is_cut(encoding):
    line, reader = f"{OOM} 上 é", parser()
    events = [event for byte in f"\ufeff{line}\n".encode(encoding) for event in reader.feed(bytes([byte]))]
    assert [event.text for event in events] == [line]


def test_a_utf_16_file_lends_its_year_to_the_others(tmp_path):
    (tmp_path / "a.log").write_bytes(f"[2021-03-02 14:07:11] {coll()}\n".encode("utf-16"))
    (tmp_path / "b.log").write_text(f"[E302 14:17:11.408271257 ProcessGroupNCCL.cpp:616] {WATCHDOG}\n")
    first, second = [event.time for event in analyse(tmp_path)[0] if event.line]
    assert second - first == 600


def test_a_wrapped_message_is_joined_across_padding():
    message = (
        "[PG 0 Rank 1] Timeout at NCCL work: 9, last enqueued NCCL work: 9, last completed NCCL work: 8."
    )
    cut = message.index("queued")
    assert [event.enqueued for event in read(message[:cut] + "   ", "  ", message[cut:])] == [9]


def test_a_log_that_prints_a_dump_is_still_a_log(tmp_path):
    first, rest = job().split("\n", 1)
    (tmp_path / "job.log").write_text(f'{first}\n{{"pg_config": {{}}, "entries": []}}\n{rest}')
    assert verdict(analyse(tmp_path)[1])[0][:3] == ("rank_missing", "critical", [2])


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "document",
    [
        switches.export("interface_if_in_discards", switches.point(asDouble=1)),
        gnmic.event({gnmic.QUEUE + "ecn-marked-pkts": 42, gnmic.QUEUE + "other": 1}),
        [{"ifname": "efa_0", "port": 1, "retrans_pkts": 4}],
    ],
    ids=["otlp", "gnmic", "rdma"],
)
def test_a_torn_document_is_one_bad_line_and_takes_no_other_with_it(document, indent):
    whole = json.dumps(document, indent=indent)
    known = re.search('"(resourceMetrics|values|ifname)"', whole).end()
    for cut in [mark.end() for mark in re.finditer(r"[,{[]|\w\w\w\b", whole) if mark.end() > known]:
        for lines, count in ([whole[:cut], whole, whole], 2), ([whole, whole[:cut]], 1):
            tally = Tally()
            assert (len(read(*lines, tally=tally)), tally.problems) == (count, {"bad_line": 1}), whole[:cut]


def test_another_programs_torn_json_is_no_bad_line():
    tally = Tally()
    assert (len(read("{", '  "lr": 0.1,', coll(), tally=tally)), tally.problems) == (1, {})


DUMP = b'{"pg_config":{},"entries":['
PICKLE = b"\x80\x04\x8c\x07entries"
TOO_MUCH = {
    "long line": (b"x" * (2 << 20), "limit of 1 MiB"),
    "deep arrays": (b"[" * 100_000, "limit of 100 levels"),
    "deep lines": (b"[\n" * 200, "limit of 100 levels"),
    "deep dump": (DUMP + b"[" * 100_000, "limit of 100 levels"),
    "wide dump": (DUMP + b"{}," * 200_000, "expands past the limit of 16 MiB"),
    "pickle": (PICKLE + b"}" * 200_000, "expands past the limit of 16 MiB"),
    "gzipped pickle": (gzip.compress(PICKLE) + gzip.compress(b"]" * 2**20) * 99, "limit of 32 MiB"),
    "gzipped lines": (gzip.compress(b"\n" * 2**20), "limit of 30 lines a byte"),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_the_verdict_and_the_baseline_name_the_limit(name, tmp_path, monkeypatch):
    monkeypatch.setattr(plain_pickle, "MAX_MEMORY", 16 << 20)
    data, limit = TOO_MUCH[name]
    (tmp_path / "rank_0").write_bytes(data)
    assert limit in " ".join(analyse(tmp_path)[1].blind_spots)
    with pytest.raises(FabricwatchError, match=limit):
        measure([tmp_path], Config())


@pytest.mark.parametrize(
    ("data", "limit"),
    [
        (gzip.compress(b" " * (2 << 20)), "limit of 1 MiB"),
        (b'{"format":"fabricwatch-baseline","a":' + b"[" * 100_000, "limit of 100 levels"),
    ],
    ids=["gzip", "deep"],
)
def test_an_archive_names_the_limit(data, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_BYTES", 1 << 20)
    (tmp_path / "archive").write_bytes(data)
    with pytest.raises(FabricwatchError, match=limit):
        load_archive(tmp_path / "archive")
