"""Archives and compressed files give what their contents give, within the limits, and leave nothing behind."""

import bz2
import gzip
import io
import lzma
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from random import Random

import pytest

from fabricwatch.errors import FabricwatchError
from fabricwatch.sources.logs import inflate, unpack
from support.logs import COMMAND, ROOT, analyse, command, environment, job, verdict
from support.services import DEADLINE, wait_for
from tests.parsing.test_content import BINARIES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HANG = [("rank_missing", "critical", [2], ["gpu-a01"])]
LOG = job().encode()
COMPRESS = {"gzip": gzip.compress, "xz": lzma.compress, "bzip2": bz2.compress, "zstd": zstd.compress}


def tar(files, form=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", format=form) as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(content), 1_772_000_000
            archive.addfile(info, io.BytesIO(content))
    return data.getvalue()


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(data := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


PACK = {f"tar, {name}": lambda files, pack=pack: pack(tar(files)) for name, pack in COMPRESS.items()} | {
    "tar": tar,
    "gnu tar": lambda files: tar(files, tarfile.GNU_FORMAT),
    "zip": zipped,
    "gzipped zip": lambda files: gzip.compress(zipped(files, zipfile.ZIP_STORED)),
}


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def report_of(data, folder):
    (folder / "logs").write_bytes(data)
    return analyse(folder / "logs")[1]


def spots(report):
    return "\n".join(report.blind_spots)


@pytest.mark.parametrize("form", PACK)
def test_an_archive_gives_the_verdict_and_the_evidence_of_its_folder(form, tmp_path):
    folder = ROOT / "sample_logs/rank_missing"
    files = {
        f"./job/{path.relative_to(folder)}": path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }
    found, expected = report_of(PACK[form](files), tmp_path), analyse(folder)[1]
    assert verdict(found) == verdict(expected) != []
    assert [(item.source, item.line, item.text) for item in found.incidents[0].evidence] == [
        (item.source.replace(str(folder), f"{tmp_path}/logs/job"), item.line, item.text)
        for item in expected.incidents[0].evidence
    ]


@pytest.mark.parametrize("form", COMPRESS)
def test_compressed_files_are_read_in_any_number_and_in_several_members(form, tmp_path):
    for number in range(unpack.MAX_STREAMED + 2):
        (tmp_path / f"{number}.log").write_bytes(COMPRESS[form](b"nothing\n"))
    (tmp_path / "job.log").write_bytes(COMPRESS[form](LOG[:999]) + COMPRESS[form](LOG[999:]))
    assert verdict(analyse(tmp_path)[1]) == verdict(analyse(tmp_path / "job.log")[1]) == HANG


@pytest.mark.parametrize("form", ["tar, zstd", "zip"])
def test_an_archive_is_read_from_a_pipe(form):
    done = command("diagnose", data=PACK[form]({"job/out.log": LOG}))
    assert (done.returncode, b"<stdin>/job/out.log" in done.stdout) == (1, True)


def test_archives_inside_archives_are_read_up_to_a_depth(tmp_path):
    report = report_of(zipped({"node.tgz": gzip.compress(tar({"job.log.xz": lzma.compress(LOG)}))}), tmp_path)
    assert verdict(report) == HANG
    assert report.incidents[0].evidence[0].source == f"{tmp_path}/logs/node.tgz/job.log.xz"
    data = LOG
    for _ in range(unpack.MAX_NESTING + 1):
        data = zipped({"inner": data})
    assert "nested past the limit of 4 levels" in spots(report_of(data, tmp_path))


@pytest.mark.parametrize("pack", [tar, zipped])
def test_no_name_in_an_archive_becomes_a_path(pack, tmp_path, scratch):
    (inner := tmp_path / "a/b").mkdir(parents=True)
    report = report_of(
        pack({"../../up.log": LOG, f"{tmp_path}/absolute.log": b"x\n", "._up.log": LOG}), inner
    )
    assert {item.source for item in report.incidents[0].evidence} == {f"{inner}/logs/up.log"}
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["logs"]
    assert not list(scratch.parent.glob("up.log"))


def test_a_link_in_an_archive_is_not_followed(tmp_path):
    (tmp_path / "elsewhere.log").write_bytes(LOG)
    with tarfile.open(tmp_path / "logs", "w") as archive:
        info = tarfile.TarInfo("job.log")
        info.type, info.linkname = tarfile.SYMTYPE, str(tmp_path / "elsewhere.log")
        archive.addfile(info)
    with pytest.raises(FabricwatchError, match="a tar archive that holds no file"):
        analyse(tmp_path / "logs")


@pytest.mark.parametrize("ending", ["exit", signal.SIGTERM, signal.SIGINT])
def test_the_scratch_folder_is_removed(ending, scratch):
    options = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.DEVNULL,
        "env": environment(TMPDIR=str(scratch)),
    }
    with subprocess.Popen([*COMMAND, "diagnose"], **options) as process:
        process.stdin.write(tar({"job.log": LOG, "more.log": b"a line\n" * 100_000})[:-100_000])
        process.stdin.flush()
        wait_for(lambda: list(scratch.glob("*/0")), "the first member")
        if ending != "exit":
            process.send_signal(ending)
            process.wait(DEADLINE)
    assert list(scratch.iterdir()) == []


NOISE = Random(1).randbytes(40_000).hex().encode()
TWO = {"job.log": LOG, "z.log": NOISE}
DAMAGED = {
    "tar cut in a member": (tar(TWO)[:-40_000], "ends within it"),
    "tar cut between members": (tar({"job.log": LOG.ljust(1 << 16)})[: 512 + (1 << 16)], "cut short"),
    "tar with a bad header": (tar(TWO).replace(b"z.log", b"y.log"), "damaged"),
    "two tars": (tar({"job.log": LOG}) + tar({"z.log": LOG}), "more data follows"),
    "long header": (tar({"job.log": LOG, "n" * 300_000: b"x"}), "limit of 256 KiB"),
    "zip checksum": (zipped(TWO, zipfile.ZIP_STORED).replace(NOISE[:20], b"x" * 20), "Bad CRC"),
    "sysfs": (tar({"job.log": LOG, "infiniband/mlx5_0/ports/1/phys_state": b"5"}), "inside an archive"),
    "bzip2 in zip": (tar({"job.log": LOG, "z": zipped(TWO, zipfile.ZIP_BZIP2)}), "not packed with deflate"),
} | {
    f"{name} cut": (COMPRESS[name](tar(TWO))[:-20_000], f"{name} data is cut short")
    for name in ("gzip", "xz")
}


@pytest.mark.parametrize("name", DAMAGED)
def test_what_precedes_damage_stands_and_the_damage_is_told(name, tmp_path):
    data, why = DAMAGED[name]
    report = report_of(data, tmp_path)
    assert verdict(report) == HANG
    assert why in spots(report)


@pytest.mark.parametrize("form", ["tar, gzip", "tar, zstd", "tar", "zip"])
def test_any_damage_is_told_and_breaks_nothing(form, tmp_path):
    whole, random = PACK[form]({"job/a.log": LOG[:2000], "b.gz": gzip.compress(LOG[:2000])}), Random(1)
    for _ in range(60):
        data, at = bytearray(whole), random.randrange(min(len(whole), 4000))
        data[at : at + 2] = random.randbytes(2)
        (tmp_path / "logs").write_bytes(data)
        assert analyse(tmp_path)[1].blind_spots


WIDE = b"x" * (3 << 20)
BOMBS = {name: lambda pack=pack: pack(WIDE) for name, pack in COMPRESS.items() if name != "gzip"} | {
    "zip": lambda: zipped({"a": WIDE * 8}),
    "members that are each within the limit": lambda: tar({str(n): zstd.compress(WIDE) for n in range(40)}),
    "compressed twice": lambda: gzip.compress(gzip.compress(WIDE * 8)),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_bomb_is_stopped_at_the_limit(name, tmp_path, monkeypatch):
    monkeypatch.setattr(inflate, "EXPANSION_FROM", (4 if "members" in name else 1) << 20)
    assert "expands past the limit of 600 times" in spots(report_of(BOMBS[name](), tmp_path))


def test_an_archive_names_the_limit_on_its_members(tmp_path, monkeypatch):
    monkeypatch.setattr(unpack, "MAX_MEMBERS", 2)
    report = report_of(tar({"job.log": LOG, "x": b"x", "y": b"y"}), tmp_path)
    assert (verdict(report), "limit of 2 files" in spots(report)) == (HANG, True)


def test_checkpoints_are_skipped_and_told_once_for_each_form(tmp_path):
    files = {f"ckpt/{n}": BINARIES["safetensors"][0] for n in range(5)} | {
        "job.log": LOG,
        "m": BINARIES["torch"][0],
    }
    (tmp_path / "ckpt").mkdir()
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    for report in analyse(tmp_path)[1], analyse(*tmp_path.iterdir())[1], report_of(tar(files), tmp_path):
        assert verdict(report) == HANG
        assert sorted(spot.rpartition(": ")[2] for spot in report.blind_spots if "skipped" in spot) == [
            "a PyTorch checkpoint",
            "a safetensors checkpoint, and 4 more like it",
        ]
    with pytest.raises(FabricwatchError, match="m: a PyTorch checkpoint"):
        analyse(tmp_path / "m")


# The interpreter may lie where only root can read, so root is given up once everything is imported.
AS_NOBODY = """
import os, sys
from pathlib import Path
from support.logs import analyse, verdict
os.chdir(sys.argv[1])
analyse(Path("job.log"))
os.geteuid() or os.setuid(65534)
report = analyse(Path("."))[1]
print(verdict(report), *report.blind_spots, sep="\\n")
"""


def test_what_cannot_be_read_in_a_folder_is_a_blind_spot_and_the_rest_is_judged(tmp_path):
    (tmp_path / "job.log").write_bytes(LOG)
    modes = {"closed": 0o000, "listed": 0o444, "open": 0o755}
    for name, mode in modes.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "secret.log").touch(0o000)
        (tmp_path / name).chmod(mode)
    tmp_path.chmod(0o755)
    done = subprocess.run(
        [sys.executable, "-c", AS_NOBODY, tmp_path], env=environment(), capture_output=True, text=True
    )
    for name in modes:
        os.chmod(tmp_path / name, 0o755)
    assert done.stdout.startswith(str(HANG)), done.stderr
    assert "skipped ./closed: permission denied" in done.stdout.lower()
    assert "skipped ./open/secret.log: permission denied" in done.stdout.lower()
    assert "skipped ./listed: a folder whose files cannot be reached" in done.stdout
