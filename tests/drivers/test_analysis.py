"""Saved files, as people save them."""

import gzip
import json
import os
import weakref
from datetime import UTC, datetime
from random import Random

import msgspec
import pytest

from fabricwatch.errors import FabricwatchError
from fabricwatch.sources.logs import unpack
from support.logs import ROOT, T, analyse, command, job, verdict

HANG = [("rank_missing", "critical", [2], ["gpu-a01"])]
STAMP = datetime.fromtimestamp(T, UTC).strftime("%Y-%m-%dT%H:%M:%S.000000000Z")


def each_line(wrap):
    return lambda text: "".join(wrap(line) + "\n" for line in text.splitlines()).encode()


def docker(text):
    return json.dumps({"log": text, "stream": "stdout", "time": STAMP}, separators=(",", ":"))


FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "latin-1": lambda text: text.encode("latin-1"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip members": lambda text: gzip.compress(text[:999].encode()) + gzip.compress(text[999:].encode()),
    "title": lambda text: f"Job 12, exported today\n\n{text}\n\n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "nul holes": lambda text: b"\0" * 70_000 + text.encode().replace(b"\n", b"\n" + b"\0" * 999, 3),
    "junk": lambda text: text.encode().replace(b"\n", b"\n" + Random(1).randbytes(3000) + b"\n", 2),
    "pasted": lambda text: text.replace(" - ", " \u2013 ").replace(" ", "\xa0").encode(),
    "colour": each_line(lambda line: f"\x1b[1;32m{line}\x1b[0m"),
    "docker": each_line(lambda line: docker(line[:60]) + "\n" + docker(line[60:] + "\n")),
    "cri": each_line(lambda line: f"{STAMP} stdout P {line[:60]}\n{STAMP} stdout F {line[60:]}"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_log_gives_the_same_verdict_in_any_form(form, tmp_path):
    (tmp_path / "job.txt").write_bytes(FORMS[form](job()))
    assert verdict(analyse(tmp_path / "job.txt")[1]) == HANG


@pytest.mark.parametrize("form", ["utf-16", "title", "docker", "cri"])
def test_inspector_records_give_the_same_verdict_in_any_form(form, tmp_path):
    folder = ROOT / "sample_logs/compute_straggler/inspector"
    for path in folder.iterdir():
        (tmp_path / path.stem).write_bytes(FORMS[form](gzip.decompress(path.read_bytes()).decode()))
    assert verdict(analyse(tmp_path)[1]) == verdict(analyse(folder)[1]) != []


@pytest.mark.parametrize("sample", ["hang.log", "rank_missing", "compute_straggler", "network_congestion"])
def test_output_read_back_gives_the_same_events_alerts_and_verdict(sample, tmp_path):
    events, report = analyse(ROOT / "sample_logs" / sample)
    (tmp_path / "events").write_bytes(msgspec.json.Encoder().encode_lines(events))
    again, second = analyse(tmp_path / "events")
    assert verdict(second) == verdict(report) != []
    assert second.alerts == report.alerts
    assert again == events


def test_the_order_of_files_does_not_matter_and_none_is_read_twice():
    folder = ROOT / "sample_logs/rank_missing"
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    assert analyse(*paths) == analyse(*reversed(paths)) == analyse(folder, *paths)


def test_evidence_is_the_line_itself(tmp_path):
    (tmp_path / "job.log").write_bytes(FORMS["crlf"](job()))
    evidence = analyse(tmp_path / "job.log")[1].incidents[0].evidence
    assert evidence
    assert all(item.text in job().splitlines()[item.line - 1] for item in evidence)


@pytest.mark.parametrize(
    ("data", "note"),
    [
        (gzip.compress(job().encode())[:-8], "cut short"),
        (gzip.compress(job().encode()) + b"junk", "damaged"),
        (gzip.compress(job().encode()) + gzip.compress(b"\n" * (8 << 20)), "limit of 30 lines a byte"),
        (job().encode() + b'{"header":{"id"\n', "1 bad line, the first at"),
    ],
    ids=["cut", "junk", "bomb", "bad line"],
)
def test_what_precedes_damage_stands_and_the_damage_is_told(data, note, tmp_path):
    (tmp_path / "job.log").write_bytes(data)
    report = analyse(tmp_path / "job.log")[1]
    assert verdict(report) == HANG
    assert any(note in spot for spot in report.blind_spots)


def test_damage_that_may_hide_a_ranks_last_call_accuses_nobody(tmp_path):
    lines = job().splitlines(keepends=True)
    own = [line for line in lines if ":4122:" in line]
    (tmp_path / "rank2.log").write_bytes(gzip.compress("".join(own).encode())[:-8])
    (tmp_path / "others.log").write_text("".join(line for line in lines if line not in own))
    assert verdict(analyse(tmp_path)[1]) == [("unknown", "critical", [], [])]


def test_an_archive_that_is_not_read_is_refused_by_name_and_skipped_in_a_folder(tmp_path):
    (tmp_path / "logs.7z").write_bytes(b"7z\xbc\xaf" + bytes(99))
    (tmp_path / "job.log").write_text(job())
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "dangling").symlink_to("nowhere")
    assert verdict(analyse(tmp_path)[1]) == HANG
    with pytest.raises(FabricwatchError, match="7z archive: unpack it first"):
        analyse(tmp_path / "logs.7z")


def test_file_names_that_are_not_utf8_stay_apart_and_read_as_the_sidecars_do(tmp_path):
    for name in (b"\xfe.log", b"\xff.log"):
        (tmp_path / os.fsdecode(name)).write_text(f"{name!r}\n{job()}")
    events = map(json.loads, command("parse", tmp_path).stdout.splitlines())
    sources = {event["source"] for event in events if event["kind"] == "collective"}
    assert sources == {f"{tmp_path}/\\xfe.log", f"{tmp_path}/\\xff.log"}


def test_the_heads_of_many_files_are_not_held_at_once(tmp_path, monkeypatch):
    for rank in range(20):
        (tmp_path / f"{rank}.log").write_text(f"rank {rank} is ready\n")
    readers, held, open_one = weakref.WeakSet(), [], unpack._Unpacker.open

    def counted(unpacker, file):
        readers.add(file.reader)
        held.append(len(readers))
        return open_one(unpacker, file)

    monkeypatch.setattr(unpack._Unpacker, "open", counted)
    analyse(tmp_path)
    assert held == [1] * 20
